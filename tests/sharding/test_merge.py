"""The two merge kernels, against their formulas."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nki_kernels as nk
from nki_kernels.chips import MAX_INSTRUCTIONS
from nki_kernels.ops.attention.merge import merge_attention
from nki_kernels.ops.rows.sums import sum_partials
from nki_kernels.runtime.launches import recording
from tests.sharding.helpers import MACHINES, normal

SHAPES = [(1,), (300,), (1, 1), (3, 2100), (130, 5), (700, 64), (2, 3, 129, 7), (128, 2, 1024)]


@given(
    st.sampled_from(SHAPES), st.integers(1, 5), st.sampled_from(["float32", "bfloat16"]), MACHINES
)
def test_parts_are_added_in_order_and_rounded_once(shape, count, out_dtype, machine):
    parts = list(normal(0, (count, *shape)) * 1000)
    with nk.using(**machine):
        total = sum_partials(parts, out_dtype=out_dtype)
    np.testing.assert_array_equal(total, sum(parts[1:], parts[0]).astype(out_dtype), strict=True)


def test_sixteen_bit_parts_are_summed_in_float32():
    parts = [np.full((2, 2), value, ml_dtypes.bfloat16) for value in (256, 1, -256)]
    np.testing.assert_array_equal(sum_partials(parts), np.ones((2, 2), np.float32), strict=True)


def test_integers_are_exact_beyond_float32():
    parts = [np.full((130, 3), value, np.int32) for value in (2**30 + 1, 2, -(2**25) - 7)]
    np.testing.assert_array_equal(sum_partials(parts, out_dtype="int32"), sum(parts), strict=True)


@pytest.mark.parametrize("cap", [MAX_INSTRUCTIONS, 40])
@pytest.mark.parametrize("scale_shape", [(), (260, 1), (2, 1, 33)])
def test_the_epilogue_follows_the_sum(scale_shape, cap):
    parts = list(normal(0, (3, 2, 260, 33)))
    scale, bias, residual = normal(1, scale_shape), normal(2, (33,)), normal(3, (260, 33))
    with nk.using(max_instructions=cap):
        got = sum_partials(parts, scale=scale, bias=bias, activation="relu", residual=residual)
    expected = np.maximum(scale * sum(parts) + bias, 0) + residual
    np.testing.assert_allclose(got, expected, atol=1e-5)


@given(
    st.sampled_from([(1, 1), (2, 3, 5, 64), (300, 80), (1500, 3), (129, 256)]),
    st.integers(1, 5),
    st.sampled_from([1.0, 300.0]),
    MACHINES,
)
def test_attention_merges_by_log_sum_exp(shape, count, spread, machine):
    outs, lses = normal(0, (count, *shape)), normal(1, (count, *shape[:-1])) * np.float32(spread)
    empty = normal(2, lses.shape) > 0.3
    outs[empty], lses[empty] = 0, -np.inf
    with nk.using(**machine):
        out, lse = merge_attention(list(outs), list(lses))
    expected_lse = np.logaddexp.reduce(lses.astype(np.float64), axis=0)
    weights = np.exp(lses - np.where(empty.all(axis=0), 0, expected_lse))
    np.testing.assert_allclose(lse, expected_lse, rtol=1e-6, atol=1e-6)
    np.testing.assert_allclose(out, (weights[..., None] * outs).sum(axis=0), atol=1e-5)


def test_the_lowest_float32_is_still_a_weight():
    lowest = np.finfo(np.float32).min
    outs = [np.full((1, 1), value, np.float32) for value in (1, 3, 0)]
    out, lse = merge_attention(outs, [np.float32([value]) for value in (lowest, lowest, -np.inf)])
    assert (out.item(), lse.item()) == (2, lowest)


def test_many_rows_take_several_launches():
    outs, lses = list(normal(0, (2, 600, 4))), [np.zeros(600, np.float32)] * 2
    with nk.using(max_instructions=100), recording() as record:
        out, _ = merge_attention(outs, lses)
    assert len(record.calls) > 1
    np.testing.assert_allclose(out, sum(outs) / 2, atol=1e-6)


def test_mismatched_parts_are_refused():
    one, other = np.ones((2, 3), np.float32), np.ones((2, 4), np.float32)
    for parts in ([], [one, other], [one, one.astype(np.float16)]):
        with pytest.raises(ValueError, match="one shape and dtype"):
            sum_partials(parts)
    with pytest.raises(ValueError, match=r"lses must be 1 arrays of shape \(2,\)"):
        merge_attention([one], [one])
