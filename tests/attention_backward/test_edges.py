"""Small inputs of the kinds that have broken other attention kernels."""

import numpy as np
import pytest

import nki_kernels as nk
from tests.attention_backward.helpers import MACHINES, check, normal, operands

LOWEST = np.finfo(np.float32).min


def through_both_passes(q, k, v, d_out, **options):
    out, lse = nk.attention(q, k, v, return_lse=True, **options)
    return nk.attention_backward(q, k, v, out, lse, d_out, **options)


def counting(queries, keys, dim=8):
    """q = 0, so that every visible key weighs the same, V[j] = j, and d_out = 1."""
    q = np.zeros((1, 1, queries, dim), np.float32)
    v = np.arange(keys, dtype=np.float32).repeat(dim).reshape(1, 1, keys, dim)
    return q, normal((1, 1, keys, dim)), v, np.ones_like(q)


def assert_finite(gradients):
    for gradient in gradients:
        assert gradient is None or np.isfinite(gradient.astype(np.float32)).all()


@pytest.mark.parametrize("hidden_by", ["mask", "bias", "segment_ids"])
def test_a_row_with_no_key_adds_nothing(hidden_by):
    keep = np.arange(4)[:, None] < 3
    hiding = {
        "mask": keep,
        "bias": np.where(keep, 0, -np.inf).astype(np.float32),
        "segment_ids": (np.array([0, 0, 0, 1]), np.zeros(4, int)),
    }
    found = through_both_passes(*counting(4, 4), **{hidden_by: hiding[hidden_by]})
    assert_finite(found)
    assert not found.dq[0, 0, 3].any()
    np.testing.assert_allclose(found.dv, 0.75, rtol=1e-6)


def test_causal_with_more_queries_than_keys():
    found = through_both_passes(*counting(5, 2), causal=True)
    assert not found.dq[0, 0, :4].any()
    np.testing.assert_allclose(found.dv[0, 0, :, 0], [1.5, 0.5], rtol=1e-6)


def test_causal_with_fewer_queries_aligns_the_ends():
    found = through_both_passes(*counting(2, 5), causal=True)
    np.testing.assert_allclose(found.dv[0, 0, :, 0], [0.45] * 4 + [0.2], rtol=1e-6)


def test_a_window_is_not_off_by_one():
    found = through_both_passes(*counting(8, 8), causal=True, window=4)
    shares = [
        1 + 1 / 2 + 1 / 3 + 1 / 4,
        1 / 2 + 1 / 3 + 2 / 4,
        1 / 3 + 3 / 4,
        1,
        1,
        0.75,
        0.5,
        0.25,
    ]
    np.testing.assert_allclose(found.dv[0, 0, :, 0], shares, rtol=1e-6)


def test_softcap_does_not_bring_hidden_keys_back():
    found = through_both_passes(*counting(2, 2), causal=True, softcap=1.0)
    np.testing.assert_allclose(found.dv[0, 0, :, 0], [1.5, 0.5], rtol=1e-6)


@pytest.mark.parametrize("lnc", [1, 2])
def test_whole_blocks_that_see_nothing_get_zeros(lnc):
    with nk.using(lnc=lnc):
        late = check(*operands(1, 1, 1, 1100, 20, 8), causal=True, bias=normal((1100, 20)))
        early = check(*operands(1, 1, 1, 20, 1100, 8), window=5, bias=normal((20, 1100)))
    assert not late.dq[:, :, :1080].any()
    assert not early.dk[:, :, :1076].any()
    assert not early.dv[:, :, :1076].any()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("causal", [False, True])
def test_a_bias_of_float32s_minimum_stays_finite(dtype, causal):
    bias = np.zeros((4, 4), np.float32)
    bias[0] = bias[2, 0] = LOWEST
    q, k, v, d_out = operands(1, 1, 1, 4, 4, 8, dtype=dtype)
    found = through_both_passes(q, k, v, d_out, bias=bias, causal=causal)
    assert_finite(found)
    assert found.dbias[2, 0] == 0


@pytest.mark.parametrize(("target", "lnc"), MACHINES)
@pytest.mark.parametrize("softcap", [None, 2.0])
def test_what_a_hidden_key_holds_has_no_effect(target, lnc, softcap):
    q, k, v, d_out = operands(1, 2, 1, 130, 140, 16, dtype="bfloat16")
    hidden = [3, 64, 139]
    options = {"mask": ~np.isin(np.arange(140), hidden), "softcap": softcap}
    spoilt = k.copy()
    spoilt[0, 0, hidden] = np.array([np.nan, np.inf, -np.inf])[:, None]
    with nk.using(target=target, lnc=lnc):
        clean = check(q, k, v, d_out, **options)
        found = check(q, spoilt, v, d_out, **options)
    for ours, expected in zip(found[:3], clean[:3], strict=True):
        np.testing.assert_array_equal(ours.astype(np.float32), expected.astype(np.float32))
    assert not found.dk[0, 0, hidden].astype(np.float32).any()


def test_nan_in_a_key_that_is_seen_is_not_hidden():
    q, k, v, d_out = operands(1, 1, 1, 6, 6, 8)
    k[0, 0, 2, 0] = np.nan
    found = through_both_passes(q, k, v, d_out, mask=np.arange(6) < 5)
    assert np.isnan(found.dq).all()


def test_nothing_leaks_from_past_a_ragged_end():
    q, k = np.ones((1, 1, 1, 64), np.float32), np.full((1, 1, 197, 64), -16, np.float32)
    _, _, v, d_out = counting(1, 197, 64)
    found = through_both_passes(q, k, v, d_out, scale=0.125)
    assert_finite(found)
    np.testing.assert_allclose(found.dv, 1 / 197, rtol=1e-4)


def test_the_far_half_of_a_head_of_256_counts():
    q, k, v, d_out = counting(1, 2, 256)
    k[:] = 0
    q[..., 255], k[0, 0, 1, 255] = 16, 1
    found = through_both_passes(q, k, v, d_out, scale=1 / 16)
    slope = 256 * 0.7310586 * (1 - 0.7310586)
    np.testing.assert_allclose(found.dq[0, 0, 0, 255], slope / 16, rtol=1e-5)
    np.testing.assert_allclose(found.dk[0, 0, :, 255], [-slope, slope], rtol=1e-5)


@pytest.mark.parametrize(
    ("dtype", "size"),
    [("bfloat16", 30), ("bfloat16", 1e6), ("float16", 1e4), ("float32", 1e9), ("float32", 1e25)],
)
def test_large_logits_stay_finite(dtype, size):
    q, k, v, d_out = operands(1, 1, 1, 200, 700, 64, dtype=dtype)
    found = through_both_passes((size * q).astype(q.dtype), k, v, d_out, causal=True, scale=0.3)
    assert_finite(found)


@pytest.mark.parametrize("size", [2.0**30, 2.0**100])
def test_huge_logits_send_each_gradient_to_one_key(size):
    # One product a score, so that no order of summation can tell the two passes apart.
    q, _, v, d_out = operands(1, 1, 1, 40, 200, 1, 8)
    k = np.linspace(-1, 1, 200, dtype=np.float32).reshape(1, 1, 200, 1)
    found = through_both_passes(size * q, k, v, d_out, scale=0.3)
    expected = np.zeros((200, 8))
    np.add.at(expected, np.where(q[0, 0, :, 0] > 0, 199, 0), d_out[0, 0])
    assert_finite(found)
    np.testing.assert_allclose(found.dv[0, 0], expected, atol=1e-5)


def test_a_sink_of_minus_infinity_has_no_gradient():
    sinks = np.array([-np.inf, 0.5], np.float32)
    found = through_both_passes(*operands(1, 2, 1, 5, 3, 8), causal=True, sinks=sinks)
    assert_finite(found)
    assert found.dsinks[0] == 0 != found.dsinks[1]


@pytest.mark.parametrize(
    "sizes", [(0, 2, 1, 3, 4), (1, 0, 0, 3, 4), (1, 2, 1, 0, 4), (1, 2, 1, 3, 0)]
)
def test_empty_axes_give_zeros(sizes):
    q, k, v, d_out = operands(*sizes, 8)
    bias, sinks = normal((sizes[3], sizes[4])), normal(sizes[1])
    found = through_both_passes(q, k, v, d_out, bias=bias, sinks=sinks)
    for gradient, source in zip(found, (q, k, v, bias, sinks), strict=True):
        assert gradient.shape == source.shape
        assert not gradient.any()
