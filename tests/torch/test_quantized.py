"""Weights in 8 bits as tensors, in layers, and in state dicts."""

import copy
import io

import pytest
import safetensors.torch
import torch
from torch import nn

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


def test_a_published_checkpoint_loads():
    codes = (random_tensors((130, 140))[0] * 200).clamp(-448, 448).round().to(torch.float8_e4m3fn)
    scales = torch.tensor([[1.0, 2.0], [0.5, 0.25]])
    layer = nkt.quantize_linears(nn.Linear(140, 130, False), torch.float8_e4m3fn, block=128)
    layer.load_state_dict({"weight": codes, "weight_scale_inv": scales})
    each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:130, :140]
    assert torch.equal(layer.weight.dequantize(), codes.float() * each)
    with pytest.raises(ValueError, match=r"weight doesn't load into .* pass its scales"):
        layer.load_state_dict({"weight": codes})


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


def test_nothing_dequantizes_silently():
    w = nkt.quantize(torch.ones(8, 8, dtype=BF16), "fp8")
    with pytest.raises(NotImplementedError, match="dequantize"):
        w + 1
    with pytest.raises(TypeError, match="only as a weight"):
        nkt.linear(w, torch.ones(8, 8, dtype=BF16))
    with pytest.raises(TypeError, match="can't be copied"):
        w.copy_(torch.ones(8, 8))
