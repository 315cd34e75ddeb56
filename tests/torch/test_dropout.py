"""`dropout_p`: PyTorch's generator chooses the mask, and the backward pass makes the same one."""

import numpy as np
import pytest
import torch
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import nki_kernels.torch as nkt
from nki_kernels_reference.dropout import dropout_mask

RATE, KEYS = 0.25, 24


def dropped(q, k, v):
    return nkt.scaled_dot_product_attention(q, k, v, dropout_p=RATE)


def inputs():
    """V is an identity, so the output is the weights."""
    q, k = torch.randn(2, 2, 2, KEYS, 8, generator=torch.Generator().manual_seed(0))
    return [x.clone().requires_grad_() for x in (q, k, torch.eye(KEYS).expand(2, 2, -1, -1))]


def seeded(function, seed):
    torch.manual_seed(seed)
    return function(*inputs())


def assert_is_autograd_under_its_own_mask(function):
    q, k, v = tensors = inputs()
    out = function(*tensors)
    keep = out.detach() != 0
    assert abs(keep.float().mean() - (1 - RATE)) < 0.06
    expected = ((q @ k.mT / 8**0.5).softmax(-1) * keep / (1 - RATE)) @ v
    upstream = torch.randn_like(out)
    assert_close(out, expected)
    assert_close(*(torch.autograd.grad(x, tensors, upstream) for x in (out, expected)))


@pytest.mark.parametrize("function", [dropped, lambda *x: nkt.attention(*x, dropout_p=RATE)])
def test_it_follows_manual_seed(function):
    first = seeded(function, 1)
    assert not torch.equal(first, function(*inputs()))
    assert not torch.equal(first, seeded(function, 2))
    assert torch.equal(first, seeded(function, 1))
    assert_is_autograd_under_its_own_mask(function)


def test_a_rate_of_0_leaves_the_generator_alone():
    tensors, state = inputs(), torch.get_rng_state()
    nkt.scaled_dot_product_attention(*tensors, dropout_p=0.0)
    assert torch.equal(state, torch.get_rng_state())


def test_a_seed_gives_the_mask_that_it_does_on_arrays():
    keep = nkt.attention(*inputs(), dropout=RATE, seed=5) != 0
    assert np.array_equal(keep, dropout_mask(keep.shape, RATE, 5))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_repeats_the_mask(reentrant):
    def gradients(function):
        tensors = inputs()
        torch.manual_seed(3)
        function(*tensors).square().sum().backward()
        return [x.grad for x in tensors]

    again = gradients(lambda *x: checkpoint(dropped, *x, use_reentrant=reentrant))
    assert_close(again, gradients(dropped), rtol=0, atol=0)


def checkpointed(*tensors):
    return checkpoint(dropped, *tensors, use_reentrant=False)


@pytest.mark.parametrize("function", [dropped, pytest.param(checkpointed, marks=pytest.mark.slow)])
def test_a_compiled_graph_draws_anew_in_each_call(function):
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    first = seeded(compiled, 1)
    assert not torch.equal(first, compiled(*inputs()))
    assert torch.equal(first, seeded(compiled, 1))
    assert_is_autograd_under_its_own_mask(compiled)


def test_a_compiled_graph_takes_any_seeds():
    def layers(seed, *tensors):
        return [nkt.attention(*tensors, dropout=RATE, seed=seed + layer) for layer in range(2)]

    compiled = torch.compile(layers, fullgraph=True, backend="aot_eager")
    for seed in (1, 2, 2**40 + 3):
        for layer, out in enumerate(compiled(seed, *inputs())):
            assert np.array_equal(out != 0, dropout_mask(out.shape, RATE, seed + layer))
