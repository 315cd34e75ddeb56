"""`softmax` and `matmul_chain` on tensors, whose ops come from their descriptions."""

import pytest
import torch

import nki_kernels.torch as nkt
from tests.torch.helpers import random_tensors, value_and_gradients


@pytest.mark.parametrize("shape", [(7,), (3, 2, 130), (0, 4)])
def test_softmax_and_its_gradient_are_pytorchs(shape):
    tensors = random_tensors(shape)
    expected = value_and_gradients(lambda x: x.softmax(-1), tensors)
    torch.testing.assert_close(value_and_gradients(nkt.softmax, tensors), expected)


@pytest.mark.parametrize("activation", [None, "tanh"])
@pytest.mark.parametrize(
    "shapes", [[(6,), (6, 9), (9, 4)], [(2, 5, 6), (6, 9), (9, 4)], [(6,), (3, 6, 9), (2, 1, 9, 4)]]
)
def test_the_chain_and_its_gradients_are_pytorchs(shapes, activation):
    def stock(a, b0, b1):
        middle = (a[None] if a.ndim == 1 else a) @ b0
        out = (middle.tanh() if activation else middle) @ b1
        return out.squeeze(-2) if a.ndim == 1 else out

    tensors = random_tensors(*shapes)
    found = value_and_gradients(lambda *x: nkt.matmul_chain(*x, activation=activation), tensors)
    torch.testing.assert_close(found, value_and_gradients(stock, tensors), atol=1e-4, rtol=1e-4)


def test_only_the_gradients_that_are_needed_are_computed():
    a, b0, b1 = random_tensors((5, 6), (6, 9), (9, 4))
    out = nkt.matmul_chain(a, b0, b1.requires_grad_())
    with nkt.profile() as launches:
        out.sum().backward()
    assert launches.count == 2
    torch.testing.assert_close(b1.grad, (a @ b0).T @ torch.ones(5, 4))


@pytest.mark.slow
def test_opcheck():
    a, b0, b1 = (x.requires_grad_() for x in random_tensors((2, 5, 6), (6, 9), (9, 4)))
    ops = torch.ops.nki_kernels
    for op, arguments in ((ops.softmax, (a,)), (ops.matmul_chain, (a, b0, b1, "silu"))):
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def test_autocast_lowers_the_chain_and_leaves_softmax_alone():
    a, b0, b1 = random_tensors((5, 6), (6, 9), (9, 4))
    with torch.autocast("cpu", torch.bfloat16):
        assert nkt.matmul_chain(a, b0, b1).dtype == torch.bfloat16
        assert nkt.softmax(a).dtype == a.softmax(-1).dtype == torch.float32


def test_softmax_keeps_only_its_result_for_the_backward():
    (x,) = random_tensors((3, 5))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.data_ptr()), id):
        out = nkt.softmax(x.requires_grad_())
    assert saved == [out.data_ptr()]


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_chain_is_checked_without_values_too(device):
    a, b = torch.ones(5, 6, device=device), torch.ones(6, 6, device=device)
    with pytest.raises(ValueError, match="b0 has shape"):
        nkt.matmul_chain(a, a, b)
    with pytest.raises(ValueError, match="activation"):
        nkt.matmul_chain(a, b, b, activation="foo")
    with pytest.raises(TypeError, match=r"torch\.autocast"):
        nkt.matmul_chain(a, b, b.half())
