"""The forward kernels make the reference's mask, however the work is divided."""

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.runtime.launches import recording
from nki_kernels_reference.dropout import dropout_mask
from tests.attention_backward.helpers import MACHINES, operands
from tests.checks.helpers import checked

DROPOUT = {"dropout": 0.25, "seed": 7}


@pytest.mark.parametrize(("target", "lnc"), MACHINES)
def test_every_chip(target, lnc):
    q, k, v, _ = operands(2, 2, 1, 140, 150, 16, dtype="bfloat16")
    with nk.using(target=target, lnc=lnc):
        checked(nk.attention, q, k, v, return_lse=True, **DROPOUT)


def test_blocks_that_are_computed_again():
    q, k, v, _ = operands(1, 2, 1, 140, 150, 16, dtype="bfloat16")
    checked(nk.attention, q, k, v, scale=30.0, causal=True, **DROPOUT)


@pytest.mark.parametrize(
    ("division", "limits"),
    [
        ({}, {}),
        ({"plan": {"exact": True, "query_block": 128, "key_block": 128}}, {}),
        ({}, {"max_instructions": 300}),
        ({"mesh": nk.Mesh(batch=2, heads=2, keys=2)}, {}),
    ],
)
def test_the_output_shows_the_mask_whatever_the_division(division, limits):
    q, k, v, _ = operands(2, 2, 1, 140, 160, 8, 160, "bfloat16")
    v[:] = np.eye(160)
    with nk.using(**limits):
        out = nk.attention(q, k, v, **DROPOUT, **division)
    assert np.array_equal(out != 0, dropout_mask(out.shape, **DROPOUT))


def test_a_rate_of_1_gives_zeros_and_no_keys_are_no_trouble():
    q, k, v, _ = operands(1, 1, 1, 9, 9, 8)
    assert not nk.attention(q, k, v, dropout=1, seed=0).any()
    assert not nk.attention(q, k[:, :, :0], v[:, :, :0], **DROPOUT).any()


def test_without_a_seed_each_call_has_a_new_mask():
    arrays = operands(1, 1, 1, 30, 30, 8)[:3]
    assert not np.array_equal(*(nk.attention(*arrays, dropout=0.5) for _ in range(2)))


def test_a_new_seed_needs_no_new_kernel():
    def compiled(seed):
        with recording() as record:
            nk.attention(*operands(1, 1, 1, 9, 9, 8)[:3], dropout=0.5, seed=seed)
        (launch,) = record.calls
        return [getattr(x, "shape", x) for x in launch.arguments.values()]

    assert compiled(1) == compiled(2)
