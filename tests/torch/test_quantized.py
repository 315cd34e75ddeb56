"""Weights in 8 bits as tensors, in layers, and in state dicts."""

import copy
import io

import pytest
import safetensors.torch
import torch
from torch import nn

import nki_kernels as nk
import nki_kernels.torch as nkt
from tests.torch.helpers import assert_close, random_tensors, value_and_gradients

BF16 = torch.bfloat16
FORMATS = [("fp8", None), ("int8", 128)]


def layers(seed=0, device="cpu"):
    torch.manual_seed(seed)
    linears = nkt.Linear(140, 130, activation="silu"), nn.Linear(130, 20)
    return nn.Sequential(*linears).to(device, BF16)


def assert_same_as_dequantized(function, x, w):
    found = value_and_gradients(lambda x: function(x, w), [x])
    expected = value_and_gradients(lambda x: x @ w.float().dequantize().double().T, [x.double()])
    for ours, exact in zip(found, expected, strict=True):
        assert_close(ours, exact)


@pytest.mark.parametrize(("dtype", "block"), FORMATS)
@pytest.mark.parametrize(
    "function",
    [nkt.linear, nn.functional.linear, lambda x, w: x @ w.T, lambda x, w: nkt.matmul(x, w.mT)],
)
def test_the_input_has_a_gradient_through_a_frozen_weight(function, dtype, block):
    x, w = random_tensors((2, 3, 140), (130, 140), dtype=BF16)
    assert_same_as_dequantized(function, x, nkt.quantize(w, dtype, block=block))


@pytest.mark.parametrize(("dtype", "block"), FORMATS)
def test_under_torch_compile(dtype, block):
    x, w = random_tensors((3, 140), (130, 140), dtype=BF16)
    compiled = torch.compile(nkt.linear, backend="aot_eager", fullgraph=True)
    assert_same_as_dequantized(compiled, x, nkt.quantize(w, dtype, block=block))


def test_views_have_the_values_of_the_same_views():
    w = nkt.quantize(random_tensors((2, 260, 140))[0], "int8", block=128)
    views = (
        lambda x: x[1, 100:250, 30:],
        lambda x: x.mT[:, 7:, 129:],
        lambda x: x.reshape(4, 130, 140)[None],
        lambda x: x.chunk(3, 1)[2].clone(),
    )
    for view in views:
        assert torch.equal(view(w).dequantize(), view(w.dequantize()))


def test_autocast_and_inference_mode_copy_nothing():
    x, w = random_tensors((3, 140), (130, 140))
    w = nkt.quantize(w, "fp8")
    with torch.inference_mode(), torch.autocast("cpu", BF16):
        assert_close(nkt.linear(x, w), x @ w.dequantize().T, BF16)
    assert w.half().codes.data_ptr() == w.codes.data_ptr()


def test_on_a_device_pytorch_copies_nothing():
    model = nkt.quantize_linears(layers(device="meta"), "fp8", block=128)
    x = torch.empty(3, 140, dtype=BF16, device="meta")
    with nkt.profile() as seen:
        assert model(x).shape == (3, 20)
    assert (seen.count, seen.pytorch) == (2, [])


def test_an_adapter_trains_on_a_quantized_model():
    model, adapter = nkt.quantize_linears(layers(), "int8"), nkt.Linear(140, 140, dtype=BF16)
    (x,) = random_tensors((4, 140), dtype=BF16)
    model(adapter(x)).sum().backward()
    assert adapter.weight.grad.abs().max() > 0
    assert [layer.weight.grad for layer in model] == [None, None]


@pytest.mark.parametrize(("dtype", "block"), FORMATS)
def test_state_dicts_save_and_load(dtype, block):
    model = nkt.quantize_linears(layers(), dtype, block=block)
    state = safetensors.torch.load(safetensors.torch.save(model.state_dict()))
    assert f"0.weight_scale{'_inv' if block else ''}" in state
    file = io.BytesIO()
    torch.save(dict(model.named_parameters()), file)
    file.seek(0)
    for saved, device in ((state, "meta"), (state, "cpu"), (torch.load(file), "cpu")):
        other = nkt.quantize_linears(layers(1, device), dtype, block=block)
        other.load_state_dict(saved, assign=device == "meta")
        assert torch.equal(other[0].weight.dequantize(), model[0].weight.dequantize())
    other = nkt.quantize_linears(layers(1, "meta"), dtype, block=block).to_empty(device="cpu")
    other.load_state_dict(layers().state_dict())
    assert torch.equal(copy.deepcopy(other)[1].weight.codes, model[1].weight.codes)


@pytest.mark.parametrize(
    ("block", "view", "fits"),
    [
        (None, lambda w: w[10:210, 7:], True),
        (128, lambda w: w[128:290, :200], True),
        (128, lambda w: w[10:50], True),
        (128, lambda w: w[10:210], False),
        (128, lambda w: w[:, 100:], False),
        (128, lambda w: w.view(2, 150, 300)[1], False),
        (128, lambda w: w.T, False),
        (None, lambda w: w.T, False),
    ],
)
def test_a_view_is_saved_with_its_values_or_not_at_all(block, view, fits):
    weight = view(nkt.quantize(random_tensors((300, 300))[0], "int8", block=block))
    layer, other = (
        nkt.quantize_linears(nn.Linear(*weight.shape[::-1]), "int8", block=block) for _ in range(2)
    )
    layer.weight = nn.Parameter(weight, requires_grad=False)
    if fits:
        other.load_state_dict(layer.state_dict())
        assert torch.equal(other.weight.float().dequantize(), weight.float().dequantize())
    else:
        with pytest.raises(ValueError, match="weight is transposed, or begins or is cut within"):
            layer.state_dict()


def test_a_published_checkpoint_loads():
    codes = (random_tensors((130, 140))[0] * 200).clamp(-448, 448).round().to(torch.float8_e4m3fn)
    scales = torch.tensor([[1.0, 2.0], [0.5, 0.25]])
    layer = nkt.quantize_linears(nn.Linear(140, 130, False), torch.float8_e4m3fn, block=128)
    layer.load_state_dict({"weight": codes, "weight_scale_inv": scales})
    each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:130, :140]
    assert torch.equal(layer.weight.dequantize(), codes.float() * each)
    with pytest.raises(ValueError, match="the checkpoint has no weight_scale or weight_scale_inv"):
        layer.load_state_dict({"weight": codes})
    with pytest.raises(ValueError, match="pass 'int8' to quantize_linears"):
        layer.load_state_dict({"weight": codes.view(torch.int8), "weight_scale_inv": scales})


def test_skipped_layers_and_tied_embeddings_keep_their_floats():
    model = nn.ModuleDict({"embed": nn.Embedding(20, 130), "body": layers()})
    model.embed.weight = model.body[1].weight
    nkt.quantize_linears(model, "int8", skip=["body.0"])
    kinds = [isinstance(layer.weight, nkt.Quantized) for layer in (model.embed, *model.body)]
    assert kinds == [False, False, True]
    with pytest.raises(ValueError, match="no module's name ends so"):
        nkt.quantize_linears(model, "int8", skip=["head"])


def test_a_model_that_can_not_be_quantized_is_left_as_it_was():
    model = layers()
    model[1].weight.data[0, 0] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        nkt.quantize_linears(model, "fp8")
    assert not isinstance(model[0].weight, nkt.Quantized)


def test_quantized_layers_stay_as_they_are():
    model = nkt.quantize_linears(layers(), "int8", skip=["1"])
    nkt.quantize_linears(model, "fp8").requires_grad_(True)
    assert [layer.weight.format.dtype for layer in model] == ["int8", "float8_e4m3"]
    assert [each.requires_grad for each in model.parameters()] == [False, True] * 2
    with pytest.raises(ValueError, match="quantized already"):
        nkt.quantize_linears(model, "int8")
    with pytest.raises(NotImplementedError, match="merge its adapters before"):
        model[0].weight.data += 1


@pytest.mark.parametrize("dtype", [torch.float32, BF16])
def test_a_float32_model_is_told_to_convert_both(dtype):
    with pytest.raises(TypeError, match="give both bfloat16"):
        nkt.linear(torch.ones(2, 8, dtype=dtype), nkt.quantize(torch.ones(8, 8), "int8"))


def test_the_two_kinds_of_quantized_weight_are_told_apart():
    x = torch.ones(8, 8, dtype=torch.float16)
    with pytest.raises(TypeError, match=r"use nkt\.quantize"):
        nkt.linear(x, nk.quantize(x.numpy(), "int8"))
    with pytest.raises(TypeError, match=r"use nk\.quantize"):
        nk.gated_mlp(x.numpy(), *[nkt.quantize(x, "int8")] * 3)


def test_nothing_dequantizes_silently():
    w = nkt.quantize(torch.ones(8, 8, dtype=BF16), "fp8")
    with pytest.raises(NotImplementedError, match="dequantize"):
        w + 1
    with pytest.raises(TypeError, match="only as a weight"):
        nkt.linear(w, torch.ones(8, 8, dtype=BF16))
    with pytest.raises(TypeError, match="can't be copied"):
        w.copy_(torch.ones(8, 8))


def projected(x, *weights, **options):
    return nkt.qkv_projection(x[None], *weights, head_dim=64, **options)[0]


def cached(x, *weights):
    """It gives what was written to the cache, through which no gradient passes."""
    k, v = (x.new_zeros(1, 1, 8, 64) for _ in "kv")
    positions = torch.zeros(1, dtype=torch.int32, device=x.device)
    projected(x.detach(), *weights, k_cache=k, v_cache=v, positions=positions)
    return k[0, 0, :4] + x[:, :64]


def routed(x, *weights):
    ids = torch.tensor([[0, 1]] * 4, dtype=torch.int32, device=x.device)
    return nkt.moe(x, *weights, ids, x.new_ones(4, 2))


def grouped(x, w):
    return nkt.grouped_matmul(x, w, torch.tensor([1, 3], device=x.device), transpose_b=True)


def loss(x, w):
    return nkt.linear_cross_entropy(x, w, torch.arange(4, device=x.device), reduction="none")


PROJECTIONS = [(192, 140), (64, 140), (64, 140)]
LAYERS = [
    (nkt.gated_mlp, [(130, 140), (130, 140), (140, 130)]),
    (projected, PROJECTIONS),
    (cached, PROJECTIONS),
    (routed, [(2, 2 * 72, 140), (2, 140, 72)]),
    (grouped, [(2, 130, 140)]),
    (loss, [(200, 140)]),
]


@pytest.mark.parametrize(("layer", "shapes"), LAYERS)
@pytest.mark.parametrize(
    ("dtype", "block", "compiled"),
    [("fp8", 128, False), pytest.param("int8", None, True, marks=pytest.mark.slow)],
)
def test_every_layer_takes_them(layer, shapes, dtype, block, compiled):
    x, *floats = random_tensors((4, 140), *shapes, dtype=BF16)
    weights = [nkt.quantize(w / 8, dtype, block=block) for w in floats]
    ours = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
    found = value_and_gradients(lambda x: ours(x, *weights), [x])
    expected = value_and_gradients(lambda x: layer(x, *(w.dequantize() for w in weights)), [x])
    for each, plain in zip(found, expected, strict=True):
        assert_close(each, plain, BF16)


@pytest.mark.parametrize(("layer", "shapes"), LAYERS)
def test_no_layer_copies_their_codes(layer, shapes):
    x, *floats = (torch.empty(shape, dtype=BF16, device="meta") for shape in [(4, 140), *shapes])
    weights = [nkt.quantize(w, "fp8", block=128) for w in floats]
    with nkt.profile() as seen:
        layer(x.requires_grad_(), *weights).sum().backward()
    moved = [each.nbytes for each in seen.pytorch if each.kind == "indices"]
    assert sum(moved) < min(w.numel() for w in weights)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama"])
def test_a_model_of_transformers_gives_the_logits_of_its_values(kind):
    transformers = pytest.importorskip("transformers")
    sizes = {"vocab_size": 200, "hidden_size": 136, "intermediate_size": 144, "head_dim": 32}
    sizes |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    sizes |= {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 72}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **sizes, initializer_range=0.1)
    stock = transformers.AutoModelForCausalLM.from_config(config, dtype=BF16).eval()
    ours = nkt.quantize_linears(nkt.use_kernels(copy.deepcopy(stock)), "fp8", block=128)
    weights = {name: w for name, w in ours.named_parameters() if isinstance(w, nkt.Quantized)}
    assert any("down_proj" in name for name in weights)
    stock.load_state_dict({name: w.dequantize() for name, w in weights.items()}, strict=False)
    tokens = torch.arange(6)[None]
    with torch.no_grad():
        assert_close(ours(tokens).logits, stock.float()(tokens).logits, BF16)


@pytest.mark.parametrize(
    ("block", "view", "allowed"),
    [
        (None, lambda w: w[3:70], True),
        (None, lambda w: w[:, :4], False),
        (None, lambda w: w.T[:4].T[:9].detach(), False),
        (128, lambda w: w[128:, :128], True),
        (128, lambda w: w[:64], False),
        (128, lambda w: w[:, 100:], False),
        (128, lambda w: w.split(150)[1], False),
        (128, lambda w: w.view(2, 150, 140)[0], False),
    ],
)
def test_a_copy_into_a_view_changes_nothing_outside_it(block, view, allowed):
    old, new = random_tensors((300, 140), (300, 140))
    w, source = nkt.quantize(old, "int8", block=block), nkt.quantize(9 * new, "int8", block=block)
    expected = w.dequantize()
    if allowed:
        view(w).copy_(view(source))
        view(expected).copy_(view(source).dequantize())
    else:
        with pytest.raises(ValueError, match="shares scales"):
            view(w).copy_(view(source))
    assert torch.equal(w.dequantize(), expected)


def test_a_copy_that_is_asked_for_has_storage_of_its_own():
    w = nkt.quantize(torch.ones(4, 4), "int8")
    w.to(copy=True).copy_(nkt.quantize(torch.zeros(4, 4), "int8"))
    assert w.dequantize().all()


def test_addmm_with_a_factor_says_what_to_do():
    w = nkt.quantize(torch.ones(4, 4), "int8")
    with pytest.raises(NotImplementedError, match="dequantize"):
        torch.addmm(torch.ones(4), torch.ones(2, 4), w.T, beta=2)
