"""`nn.MultiheadAttention` on the kernels gives what PyTorch's gives."""

import copy

import pytest
import torch
from torch import nn

import nki_kernels.torch as nkt
from tests.torch.helpers import assert_close, random_tensors

HIDDEN = torch.ones(3, 3, dtype=torch.bool).triu(1)
PADDING = torch.tensor([[False, False, False], [False, False, True]])
NOISE, ROW_NOISE = random_tensors((4, 3, 3), (2, 3))


def twins(**options):
    torch.manual_seed(0)
    stock = nn.MultiheadAttention(8, 2, **options)
    for weight in stock.parameters():
        nn.init.normal_(weight, std=0.3)
    return nkt.use_kernels(copy.deepcopy(stock)), stock


@pytest.mark.parametrize("need_weights", [False, True])
@pytest.mark.parametrize(
    ("options", "shapes", "call"),
    [
        ({}, [(3, 2, 8)], {"attn_mask": HIDDEN, "key_padding_mask": PADDING, "is_causal": True}),
        ({"add_zero_attn": True}, [(3, 2, 8)], {"attn_mask": HIDDEN, "is_causal": True}),
        ({"bias": False}, [(3, 2, 8)] * 3, {"attn_mask": NOISE, "key_padding_mask": ROW_NOISE}),
        ({"kdim": 4, "vdim": 6}, [(3, 8), (5, 4), (5, 6)], {"average_attn_weights": False}),
        (
            {"batch_first": True, "add_bias_kv": True, "add_zero_attn": True},
            [(2, 3, 8)],
            {"attn_mask": HIDDEN, "key_padding_mask": PADDING},
        ),
    ],
)
def test_values_weights_and_gradients(options, shapes, call, need_weights):
    inputs, results = (random_tensors(*shapes) * 3)[:3], []
    for layer in twins(**options):
        with nkt.profile() as launches:
            made = [x for x in layer(*inputs, need_weights=need_weights, **call) if x is not None]
        assert bool(launches.count) == (type(layer) is not nn.MultiheadAttention)
        loss = sum(x.sin().sum() for x in made)
        results.append([*made, *torch.autograd.grad(loss, list(layer.parameters()))])
    for found, expected in zip(*results, strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("need_weights", [False, True])
def test_dropout_only_in_training(need_weights):
    (layer, stock), (x,) = twins(dropout=0.5), random_tensors((3, 2, 8))
    plain = stock.eval()(x, x, x)[0]
    assert not torch.allclose(layer(x, x, x, need_weights=need_weights)[0], plain)
    assert_close(layer.eval()(x, x, x, need_weights=need_weights)[0], plain)


def test_a_mask_of_the_wrong_shape_is_refused():
    (x,) = random_tensors((4, 2, 8))
    with pytest.raises(ValueError, match=r"attn_mask has shape \(3, 3\)"):
        twins()[0](x, x, x, attn_mask=HIDDEN)


def test_replace_linears_leaves_it_alone_and_says_so():
    with pytest.warns(UserWarning, match="MultiheadAttention"):
        assert type(nkt.replace_linears(twins()[1])) is nn.MultiheadAttention
