"""`grouped_matmul` and `grouped_outer` on tensors."""

import pytest
import torch

import nki_kernels.torch as nkt
from tests.torch.helpers import (
    assert_same_function,
    plain_grouped_matmul,
    random_tensors,
    value_and_gradients,
)

SIZES = torch.tensor([130, 0, 7])


@pytest.mark.parametrize(
    ("dtype", "bias", "flipped"),
    [(torch.float32, (3, 6), False), (torch.bfloat16, (6,), True), (torch.float32, (3, 1), True)],
)
def test_the_gradients_are_pytorchs(dtype, bias, flipped):
    def ours(a, b, bias):
        b = b.mT.contiguous() if flipped else b
        return nkt.grouped_matmul(a, b, SIZES, transpose_b=flipped, bias=bias, activation="tanh")

    assert_same_function(
        ours,
        lambda a, b, bias: plain_grouped_matmul(a, b, SIZES, bias, "tanh"),
        [x / 2 for x in random_tensors((140, 9), (3, 9, 6), bias, dtype=dtype)],
    )


def test_the_outer_product_has_gradients_too():
    def stock(left, right):
        groups = zip(left[:137].split([130, 0, 7]), right[:137].split([130, 0, 7]), strict=True)
        return torch.stack([x.T @ y for x, y in groups])

    sides = random_tensors((140, 9), (140, 6))
    assert_same_function(lambda *sides: nkt.grouped_outer(*sides, SIZES), stock, sides)


def test_a_quantized_weight_passes_on_the_gradient():
    a, weight = random_tensors((140, 9), (3, 6, 9), dtype=torch.bfloat16)
    weight = nkt.quantize(weight, "int8")
    assert_same_function(
        lambda a: nkt.grouped_matmul(a, weight, SIZES, transpose_b=True),
        lambda a: plain_grouped_matmul(a, weight.dequantize().double().mT, SIZES),
        [a],
    )


def layer(a, weight):
    return nkt.grouped_matmul(a, weight.mT, SIZES)


@pytest.mark.slow
def test_it_compiles_and_follows_autocast():
    tensors = random_tensors((140, 9), (3, 6, 9))
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with torch.autocast("cpu"):
        found, expected = (value_and_gradients(f, tensors) for f in (compiled, layer))
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert [each.dtype for each in found] == [torch.bfloat16, torch.float32, torch.float32]


def test_on_a_device_no_weight_is_copied():
    a, weight = (x.requires_grad_() for x in random_tensors((140, 9), (3, 6, 9)))
    d_out = torch.ones(140, 6)
    with nkt.profile() as launches:
        torch.autograd.grad(layer(a, weight), [a, weight], d_out)
    assert launches.count == 3
    assert [each for each in launches.pytorch if each.kind != "indices"] == []


def test_meta_tensors_give_shapes_and_errors():
    a, b, sizes = (x.to("meta") for x in (*random_tensors((140, 9), (3, 9, 6)), SIZES))
    assert nkt.grouped_matmul(a, b, sizes).shape == (140, 6)
    assert nkt.grouped_outer(a, a, sizes).shape == (3, 9, 9)
    with pytest.raises(ValueError, match="b has 3 matrices"):
        nkt.grouped_matmul(a, b, sizes[:2])


@pytest.mark.slow
def test_opcheck():
    a, b = (x.requires_grad_() for x in random_tensors((140, 9), (3, 9, 6)))
    ops = torch.ops.nki_kernels
    for op, arguments in {ops.grouped_matmul: (a, b), ops.grouped_outer: (a, a)}.items():
        assert set(torch.library.opcheck(op.default, (*arguments, SIZES)).values()) == {"SUCCESS"}
