"""The backward kernels make the reference's mask, however the work is divided."""

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels_reference.attention import attention
from nki_kernels_reference.attention_backward import attention_backward
from nki_kernels_reference.dropout import dropout_mask
from tests.attention_backward.helpers import MACHINES, arguments, check, normal, operands

DROPOUT = {"dropout": 0.25, "seed": 7}


@pytest.mark.parametrize(("target", "lnc"), MACHINES)
def test_every_chip(target, lnc):
    with nk.using(target=target, lnc=lnc):
        check(*operands(2, 2, 1, 140, 150, 16, dtype="bfloat16"), causal=True, **DROPOUT)


def test_with_every_option_and_the_first_pass():
    options = {"softcap": 3.0, "bias": normal((130, 70)), "sinks": normal(2), "window": (50, 9)}
    check(*operands(1, 2, 2, 130, 70, 16), d_lse=normal((1, 2, 130)), **options, **DROPOUT)


@pytest.mark.parametrize(
    "division",
    [
        {"plan": {"block": 128, "transposed_sums": True}},
        {"plan": {"stack": 2}},
        {"plan": {"block": 128, "max_instructions": 250}},
        {"mesh": nk.Mesh(batch=2, heads=2, keys=2)},
    ],
)
def test_dv_shows_the_mask_whatever_the_division(division):
    """With equal weights and an identity as d_out, dv is the mask's transpose."""
    q, k, v, d_out = operands(2, 2, 2, 140, 260, 8, 140, "bfloat16")
    q[:], d_out[:] = 0, np.eye(140)
    dv = nk.attention_backward(*arguments(q, k, v, d_out, **DROPOUT), **DROPOUT, **division).dv
    assert np.array_equal(dv.swapaxes(2, 3) != 0, dropout_mask((2, 2, 140, 260), **DROPOUT))


def test_the_formula_is_the_derivative_of_the_forward_formula():
    *inputs, d_out = (x.astype(np.float64) for x in operands(1, 2, 1, 9, 11, 4))
    gradients = attention_backward(*inputs, None, None, d_out, **DROPOUT)
    for index, x in enumerate(inputs):
        step = 1e-6 * normal(x.shape, seed=index).astype(np.float64)
        above, below = (
            attention(*inputs[:index], x + side, *inputs[index + 1 :], **DROPOUT)
            for side in (step, -step)
        )
        expected = np.sum((above - below) * d_out) / 2
        assert np.sum(gradients[index] * step) == pytest.approx(expected, rel=1e-6)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"dropout": 0.1}, ValueError, "give both passes one seed"),
        ({"dropout": -0.1, "seed": 0}, ValueError, "from 0 to 1"),
        ({"dropout": 10, "seed": 0}, ValueError, "from 0 to 1"),
        ({"dropout": "0.1", "seed": 0}, TypeError, "dropout"),
        ({"dropout": 0.1, "seed": -1}, ValueError, "seed is -1"),
        ({"dropout": 0.1, "seed": 1.5}, TypeError, "pass an integer"),
        ({"dropout": 0.1, "seed": np.array(1.5)}, TypeError, "pass an integer"),
        ({"dropout": 0.1, "seed": np.array([3])}, ValueError, "pass an integer"),
        ({"dropout": 0.1, "seed": np.ones(3, np.float32)}, ValueError, r"\(1, 1, 64\)"),
        ({"dropout": 0.1, "seed": np.zeros((1, 1, 64), np.float32)}, ValueError, "other values"),
    ],
)
def test_bad_arguments(options, error, message):
    with pytest.raises(error, match=message):
        nk.attention_backward(*arguments(*operands(1, 1, 1, 4, 4, 4)), **options)


def test_a_seed_read_from_a_file_is_its_integer():
    x = np.random.default_rng(0).standard_normal((1, 1, 8, 4), np.float32)
    loaded, plain = (nk.attention(x, x, x, dropout=0.5, seed=seed) for seed in (np.array(3), 3))
    assert np.array_equal(loaded, plain)
