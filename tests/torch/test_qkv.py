"""`qkv_projection` on tensors."""

import pytest
import torch

import nki_kernels.torch as nkt
from tests.qkv.helpers import EVERY_TERM
from tests.torch.helpers import (
    assert_close,
    assert_only_kernels,
    assert_same_function,
    plain_qkv,
    qkv_tensors,
    random_tensors,
    value_and_gradients,
)

COS, SIN = random_tensors((2, 5, 4), (2, 5, 4))
TABLES = {"cos": COS, "sin": SIN}


def joined(projection, *names, **options):
    """As a function of `qkv_tensors` with one result."""

    def call(*tensors):
        terms = dict(zip(names, tensors[4:], strict=True))
        results = projection(*tensors[:4], head_dim=8, **terms, **options)
        return torch.cat([result.flatten() for result in results])

    return call


@pytest.mark.parametrize(
    ("terms", "options", "dtype"),
    [
        (EVERY_TERM, TABLES | {"norm_offset": 1.0, "return_x": True}, torch.float32),
        (("norm_weight",), TABLES | {"out_layout": "NHD"}, torch.bfloat16),
        (("norm_weight", "k_norm_weight"), {"out_layout": "NHD"}, torch.float16),
        ((), {"return_x": True}, torch.float32),
    ],
)
def test_it_and_its_gradients_are_pytorchs(terms, options, dtype):
    pair = (joined(each, *terms, **options) for each in (nkt.qkv_projection, plain_qkv))
    assert_same_function(*pair, qkv_tensors((2, 5, 12), 4, 2, 8, *terms, dtype=dtype))


def test_no_tokens_give_gradients_of_zero():
    tensors = qkv_tensors((2, 0, 12), 4, 2, 8, *EVERY_TERM)
    _, *found = value_and_gradients(joined(nkt.qkv_projection, *EVERY_TERM), tensors)
    torch.testing.assert_close(found, [torch.zeros_like(x) for x in tensors])


def test_kernels_compute_the_gradients_and_add_the_two_of_x():
    projection = joined(nkt.qkv_projection, *EVERY_TERM, **TABLES, return_x=True)
    assert_only_kernels(projection, qkv_tensors((2, 5, 12), 4, 2, 8, *EVERY_TERM))


def test_weights_in_8_bits_pass_a_gradient_to_x():
    x, *weights = qkv_tensors((2, 5, 12), 4, 2, 8, dtype=torch.bfloat16)
    codes = [nkt.quantize(weight, "int8") for weight in weights]
    values = [weight.dequantize().double() for weight in codes]
    ours, stock = (joined(each, **TABLES) for each in (nkt.qkv_projection, plain_qkv))
    assert_same_function(lambda x: ours(x, *codes), lambda x: stock(x, *values), [x])


def test_autocast_lowers_the_products_and_leaves_the_residual():
    x, *weights = (each.requires_grad_() for each in qkv_tensors((2, 5, 12), 4, 2, 8))
    with torch.autocast("cpu", torch.bfloat16):
        q, _, _, residual = nkt.qkv_projection(x, *weights, head_dim=8, return_x=True)
    assert (q.dtype, residual.dtype) == (torch.bfloat16, torch.float32)
    expected = torch.autograd.grad(plain_qkv(x, *weights, 8)[0].sum(), x)
    assert_close(torch.autograd.grad(q.sum(), x)[0], expected[0], torch.bfloat16)


def test_under_autocast_a_kernel_adds_the_gradients_of_x_in_float32():
    projection = joined(nkt.qkv_projection, "norm_weight", return_x=True)
    x, *others = qkv_tensors((2, 5, 12), 4, 2, 8, "norm_weight")
    assert_only_kernels(torch.autocast("cpu", torch.bfloat16)(projection), [x, *others])
    with torch.autocast("cpu", torch.bfloat16):
        *_, residual = nkt.qkv_projection(
            x.requires_grad_(), *others[:3], head_dim=8, return_x=True
        )
    assert torch.equal(torch.autograd.grad(residual, x, x)[0], x)


def test_the_custom_op_has_gradients_too():
    def ours(*tensors):
        made = torch.ops.nki_kernels.qkv_projection(*tensors, COS, SIN, 8)
        return torch.cat([result.flatten() for result in made])

    stock = joined(plain_qkv, *EVERY_TERM, **TABLES)
    assert_same_function(ours, stock, qkv_tensors((2, 5, 12), 4, 2, 8, *EVERY_TERM))


@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_k_and_v_go_to_the_cache(compiled):
    tensors = qkv_tensors((2, 5, 12), 4, 2, 8)
    found, expected = torch.zeros(2, 2, 2, 2, 9, 8)

    def step(k_cache, v_cache, positions):
        cache = {"k_cache": k_cache, "v_cache": v_cache, "positions": positions}
        return nkt.qkv_projection(*tensors, head_dim=8, **TABLES, **cache)

    caches = [each.clone() for each in found]
    run = torch.compile(step, fullgraph=True, backend="aot_eager") if compiled else step
    _, k, v = run(*caches, torch.tensor([4, 1]))
    nkt.append_kv(*expected, k, v, [4, 1])
    assert k.any()
    assert torch.equal(torch.stack(caches), expected)
    tensors[1].requires_grad_()
    with pytest.raises(ValueError, match="no_grad"):
        step(*caches, [0, 0])


def test_on_a_chip_no_weight_or_cache_is_copied():
    x, *weights = qkv_tensors((2, 1, 12), 4, 2, 8, dtype=torch.bfloat16)
    weights[0] = nkt.quantize(weights[0], "fp8")
    k_cache, v_cache = (torch.zeros(3, 2, 4, 8, dtype=torch.bfloat16) for _ in "kv")
    cache = {"positions": torch.tensor([5, 0]), "block_table": torch.tensor([[0, 2], [1, 1]])}
    with nkt.profile() as seen:
        _, k, _ = nkt.qkv_projection(
            x, *weights, head_dim=8, k_cache=k_cache, v_cache=v_cache, **cache
        )
    assert seen.count == 1
    assert [each for each in seen.pytorch if each.kind != "indices"] == []
    assert torch.equal(k_cache[2, :, 1], k[0, :, 0])


def test_meta_tensors_give_shapes():
    tensors = [x.to("meta") for x in qkv_tensors((2, 5, 12), 4, 1, 8)]
    q, k, v = nkt.qkv_projection(*tensors, head_dim=8, out_layout="NHD")
    assert (q.shape, k.shape, v.shape) == ((2, 5, 4, 8), (2, 5, 1, 8), (2, 5, 1, 8))
    with pytest.raises(ValueError, match="head_dim=5"):
        nkt.qkv_projection(*tensors, head_dim=5)


@pytest.mark.slow
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles(dynamic):
    torch.compiler.reset()
    projection = joined(nkt.qkv_projection, *EVERY_TERM, **TABLES, return_x=True)
    compiled = torch.compile(projection, fullgraph=True, backend="aot_eager", dynamic=dynamic)
    tensors = qkv_tensors((2, 5, 12), 4, 2, 8, *EVERY_TERM)
    found, expected = (value_and_gradients(f, tensors) for f in (compiled, projection))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.slow
def test_it_compiles_when_k_and_v_share_a_weight():
    def shared(projection):
        return lambda x, wq, wk: joined(projection, cos=COS, sin=COS)(x, wq, wk, wk)

    torch.compiler.reset()
    compiled = torch.compile(shared(nkt.qkv_projection), fullgraph=True, backend="aot_eager")
    assert_same_function(compiled, shared(plain_qkv), qkv_tensors((2, 5, 12), 4, 2, 8)[:3])


def layer(x, wq, wk, wv, norm, wo, w_gate, w_up, w_down):
    options = {"head_dim": 8, "norm_weight": norm, "return_x": True}
    q, k, v, x = nkt.qkv_projection(x, wq, wk, wv, **options, **TABLES)
    heads = nkt.attention(q, k, v, causal=True, out_layout="NHD")
    x = nkt.linear(heads.flatten(2), wo, residual=x)
    return nkt.gated_mlp(x, w_gate, w_up, w_down, norm_weight=norm, residual=x)


def test_a_layer_is_four_launches_and_leaves_pytorch_nothing():
    others = random_tensors((12, 32), (20, 12), (20, 12), (12, 20))
    x, *weights = (
        t.bfloat16() for t in (*qkv_tensors((2, 5, 12), 4, 2, 8, "norm_weight"), *others)
    )
    with nkt.profile() as forward:
        out = layer(x.requires_grad_(), *weights)
    with nkt.profile() as backward:
        torch.autograd.grad(out, x, out.detach())
    assert forward.count == 4
    assert [*forward.pytorch, *backward.pytorch] == []
