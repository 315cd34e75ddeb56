"""`gated_mlp`, `gated_activation` and `linear`'s residual on tensors."""

import functools

import pytest
import torch
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import nki_kernels.torch as nkt
from tests.torch.helpers import (
    ACTIVATIONS,
    assert_close,
    assert_only_kernels,
    assert_same_function,
    mlp_tensors,
    plain_gating,
    plain_mlp,
    random_tensors,
    value_and_gradients,
    with_terms,
)

GPT_OSS = {"limit": 0.7, "alpha": 1.702, "up_offset": 1.0}
EVERY_TERM = ("norm_weight", "residual", "gate_bias", "up_bias", "down_bias")
layer = with_terms(nkt.gated_mlp, "norm_weight", adds_x=True)


@pytest.mark.parametrize(
    ("shape", "dtype", "terms", "options"),
    [
        ((2, 70, 24), torch.bfloat16, ("norm_weight",), {"adds_x": True}),
        ((3, 24), torch.float32, EVERY_TERM, GPT_OSS | {"norm_offset": 1.0, "eps": 0.1}),
        ((24,), torch.float16, ("down_bias",), {"adds_x": True, "activation": "gelu_tanh"}),
        ((2, 0, 24), torch.float32, EVERY_TERM, {}),
    ],
)
def test_the_mlp_and_its_gradients_are_pytorchs(shape, dtype, terms, options):
    ours, stock = (with_terms(f, *terms, **options) for f in (nkt.gated_mlp, plain_mlp))
    tensors = mlp_tensors(shape, 140, *terms, dtype=dtype)
    assert_same_function(ours, stock, tensors)
    assert_only_kernels(ours, tensors)


@pytest.mark.parametrize(("learner", "launches"), [(0, 4), (1, 3), (3, 2), (4, 4)])
def test_only_the_gradients_that_are_needed_are_computed(learner, launches):
    tensors = mlp_tensors((3, 8), 12, "norm_weight")
    expected = value_and_gradients(layer, tensors)[1 + learner]
    tensors[learner].requires_grad_()
    out = layer(*tensors)
    with nkt.profile() as seen:
        out.backward((torch.arange(24.0) % 5 - 1.5).reshape(3, 8))
    assert torch.equal(tensors[learner].grad, expected)
    assert seen.count == launches


def test_inference_is_one_launch_that_saves_nothing():
    tensors = [x.requires_grad_() for x in mlp_tensors((3, 8), 12, "norm_weight")]
    with torch.no_grad(), nkt.profile() as seen:
        layer(*tensors)
    (row,) = seen.rows
    assert (seen.count, row.report.least_hbm_bytes) == (1, 4 * (3 * 24 + 3 * 96 + 8))


def test_autocast_keeps_a_float32_residual_stream():
    tensors = mlp_tensors((3, 8), 12, "norm_weight")
    lowered = torch.autocast("cpu", torch.bfloat16)
    stock = with_terms(plain_mlp, "norm_weight", adds_x=True)
    found, expected = (value_and_gradients(f, tensors) for f in (lowered(layer), stock))
    for result, wanted in zip(found, expected, strict=True):
        assert result.dtype == torch.float32
        assert_close(result, wanted, torch.bfloat16)
    x, weight = tensors[0], tensors[3][:, :8]
    assert lowered(nkt.gated_mlp)(*tensors[:4]).dtype == torch.bfloat16
    assert lowered(nkt.linear)(x, weight, residual=x).dtype == torch.float32


@pytest.mark.parametrize("terms", [(), ("norm_weight",)])
def test_under_autocast_a_kernel_adds_the_gradients_of_x_in_float32(terms):
    lowered = torch.autocast("cpu", torch.bfloat16)(with_terms(nkt.gated_mlp, *terms, adds_x=True))
    x, *others = mlp_tensors((3, 8), 12, *terms)
    assert_only_kernels(lowered, [x, *others])
    out = lowered(x.requires_grad_(), *map(torch.zeros_like, others))
    assert torch.equal(torch.autograd.grad(out, x, x)[0], x)


@pytest.mark.parametrize("save", [False, True])
def test_the_custom_op_has_gradients_too(save):
    def ours(*tensors):
        out, gate, up = torch.ops.nki_kernels.gated_mlp(*tensors, save=save)
        assert (gate.requires_grad, up.requires_grad) == (False, False)
        return out

    assert_same_function(ours, plain_mlp, mlp_tensors((2, 3, 8), 12, *EVERY_TERM))


@pytest.mark.slow
def test_opcheck():
    tensors = tuple(x.requires_grad_() for x in mlp_tensors((3, 8), 12, "norm_weight"))
    checks = torch.library.opcheck(torch.ops.nki_kernels.gated_mlp.default, tensors)
    assert set(checks.values()) == {"SUCCESS"}


def three_ops(x, w_gate, w_up, w_down, norm_weight):
    x = nkt.gated_mlp(x, w_gate, w_up, w_down, norm_weight=norm_weight, residual=x)
    middle = nkt.gated_activation(nkt.linear(x, w_gate), nkt.linear(x, w_up), limit=1.0)
    return nkt.linear(middle, w_down, residual=x)


@pytest.mark.parametrize(
    "wrap",
    [
        functools.partial(torch.compile, fullgraph=True, backend="aot_eager"),
        pytest.param(
            functools.partial(torch.compile, fullgraph=True, backend="aot_eager", dynamic=True),
            marks=pytest.mark.slow,
        ),
        lambda function: functools.partial(checkpoint, function, use_reentrant=False),
    ],
)
def test_compiling_or_checkpointing_changes_nothing(wrap):
    torch.compiler.reset()
    tensors = mlp_tensors((2, 3, 8), 12, "norm_weight")
    found = value_and_gradients(wrap(three_ops), tensors)
    torch.testing.assert_close(found, value_and_gradients(three_ops, tensors))


def test_a_tensor_may_serve_twice():
    def tied(x, weight, mlp=nkt.gated_mlp):
        return mlp(x, weight, weight, weight)

    torch.compiler.reset()
    compiled = torch.compile(tied, fullgraph=True, backend="aot_eager")
    tensors = random_tensors((3, 8), (8, 8))
    assert_same_function(compiled, functools.partial(tied, mlp=plain_mlp), tensors)
    assert_only_kernels(tied, tensors)


def test_meta_tensors_give_shapes():
    tensors = [x.to("meta") for x in mlp_tensors((2, 3, 8), 12, "norm_weight")]
    shapes = [x.shape for x in value_and_gradients(three_ops, tensors)]
    assert shapes == [x.shape for x in (tensors[0], *tensors)]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_bad_arguments_are_named(device):
    x, w_gate, w_up, w_down = (each.to(device) for each in mlp_tensors((3, 8), 12))
    with pytest.raises(ValueError, match=r"w_down has shape \(12, 8\).*as \(out, in\)"):
        nkt.gated_mlp(x, w_gate, w_up, w_down.T)
    with pytest.raises(TypeError, match=r"torch\.float32 and torch\.float16"):
        nkt.gated_mlp(x, w_gate, w_up.half(), w_down)
    with pytest.raises(ValueError, match="activation='swish' is unknown"):
        nkt.gated_mlp(x, w_gate, w_up, w_down, activation="swish")
    with pytest.raises(ValueError, match=r"up has shape \(1, 8\)"):
        nkt.gated_activation(x, x[:1])
    with pytest.raises(ValueError, match=r"residual has shape \(3, 8\)"):
        nkt.linear(x, w_up, residual=x)


@pytest.mark.parametrize("options", [{"activation": "gelu"}, GPT_OSS])
def test_the_gating_alone_is_pytorchs(options):
    def of_halves(function):
        return lambda both: function(*both.chunk(2, -1), **options)

    tensors = random_tensors((2, 5, 60))
    assert_same_function(of_halves(nkt.gated_activation), of_halves(plain_gating), tensors)
    assert_only_kernels(nkt.gated_activation, random_tensors((4, 3), (4, 3)))


@pytest.mark.parametrize(
    ("shapes", "activation"),
    [
        (((2, 5, 7), (3, 7), (3,), (2, 5, 3)), "gelu"),
        (((2, 5, 7), (3, 7), (5, 3), (5, 1)), None),
        (((7,), (3, 7), (3,), (3,)), None),
        (((5, 7), (7,), (), (5,)), None),
    ],
)
def test_linear_adds_its_residual_last(shapes, activation):
    def ours(x, weight, bias, residual):
        return nkt.linear(x, weight, bias, activation=activation, residual=residual)

    def stock(x, weight, bias, residual):
        return ACTIVATIONS[activation](functional.linear(x, weight) + bias) + residual

    assert_same_function(ours, stock, random_tensors(*shapes))
    assert_only_kernels(ours, random_tensors(*shapes))


def test_weights_in_8_bits_pass_the_gradient_of_x():
    x, *weights, norm_weight = mlp_tensors((5, 24), 140, "norm_weight", dtype=torch.bfloat16)
    narrow = [nkt.quantize(weight, "int8") for weight in weights]
    stock = with_terms(plain_mlp, "norm_weight", adds_x=True)
    assert_same_function(
        lambda x, norm_weight: layer(x, *narrow, norm_weight),
        lambda x, norm_weight: stock(x, *(w.dequantize().double() for w in narrow), norm_weight),
        [x, norm_weight],
    )


def test_a_device_copies_nothing():
    tensors = [x.to("meta").requires_grad_() for x in mlp_tensors((2, 3, 8), 12, "norm_weight")]
    d_out = torch.empty_like(tensors[0])
    with nkt.profile() as seen:
        torch.autograd.grad(layer(*tensors), tensors, d_out)
    assert (seen.count, list(seen.pytorch)) == (9, [])
