"""Small inputs of the kinds that have broken other attention kernels."""

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.arrays import as_dtype
from tests.attention_backward.helpers import MACHINES, check, normal, operands

LOWEST = np.finfo(np.float32).min


def through_both_passes(q, k, v, d_out, **options):
    out, lse = nk.attention(q, k, v, return_lse=True, **options)
    return nk.attention_backward(q, k, v, out, lse, d_out, **options)


@pytest.mark.parametrize(("tokens", "dtype"), [(200, "bfloat16"), (256, "float16")])
def test_a_16_bit_bias_gives_float32_inputs_the_gradients_of_its_values(tokens, dtype):
    arrays, bias = operands(1, 2, 2, tokens, tokens, 64), normal((1, 2, tokens, tokens), dtype)
    found = check(*arrays, bias=bias)
    assert found.dq.all()
    assert found.dk.all()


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


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
@pytest.mark.parametrize("fill", [LOWEST, -1e9])
@pytest.mark.parametrize(
    "how",
    [{}, {"mesh": nk.Mesh(keys=2)}, {"plan": nk.AttentionBackwardPlan(128, max_instructions=250)}],
    ids=["whole", "mesh", "launches"],
)
def test_a_row_that_a_huge_bias_fills_weighs_its_keys_alike(dtype, fill, how):
    q, k, v, d_out = operands(1, 1, 1, 3, 600, 8, dtype=dtype)
    bias = np.zeros((3, 600), np.float32)
    bias[1], d_out[0, 0] = fill, np.array([0, 1, 0])[:, None]
    out, lse = nk.attention(q, k, v, bias=bias, causal=True, return_lse=True)
    found = nk.attention_backward(q, k, v, out, lse, d_out, bias=bias, causal=True, **how)
    expected = np.append(np.full(599, 1 / 599), 0)
    np.testing.assert_allclose(found.dv[0, 0, :, 0].astype(np.float64), expected, rtol=2**-8)


@pytest.mark.parametrize(("dtype", "how"), [("float32", None), ("bfloat16", True)])
def test_a_single_key_gives_its_score_no_gradient(dtype, how):
    q, k, v, d_out = operands(1, 2, 1, 130, 1, 64, dtype=dtype)
    out, lse = nk.attention(q, k, v, return_lse=True)
    # Without renormalizing, delta would inherit this error of out.
    found = nk.attention_backward(q, k, v, out * out.dtype.type(1.01), lse, d_out, renormalize=how)
    assert np.abs(found.dq.astype(np.float32)).max() < 1e-5


def test_float32_does_not_inherit_the_rounding_of_lse():
    # Exact scores near 4,096, where lse is off by up to 2e-4.
    q, _, v, d_out = counting(1, 3, 1)
    k = np.array([4096, 4095, 4094], np.float32).reshape(1, 1, 3, 1)
    weights = np.exp([0.0, -1, -2]) / np.exp([0.0, -1, -2]).sum()
    found = through_both_passes(q + 1, k, v, d_out, scale=1.0)
    np.testing.assert_allclose(found.dv.ravel(), weights, rtol=5e-7)


def test_renormalizing_leaves_a_slice_of_the_keys_its_share():
    q, k, v, d_out = counting(3, 8)
    out, lse = nk.attention(q, k, v, return_lse=True)
    found = nk.attention_backward(q, k[:, :, :2], v[:, :, :2], out, lse, d_out, renormalize=True)
    np.testing.assert_allclose(found.dv, 3 / 8, rtol=1e-6)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("ulps", [-2, 0, 2])
def test_a_huge_score_that_the_passes_round_differently_keeps_its_weight(dtype, ulps):
    q, k, v, d_out = (x.astype(as_dtype(dtype)) for x in counting(1, 2, 1))
    q[:], k[0, 0, :, 0] = 1, (1, -1)
    out, lse = nk.attention(q, k, v, scale=1e12, return_lse=True)
    found = nk.attention_backward(q, k, v, out, lse + ulps * np.spacing(lse), d_out, scale=1e12)
    assert_finite(found)
    weights = [1 if dtype == "float32" else np.exp(-ulps), 0]
    np.testing.assert_allclose(found.dv.astype(np.float64).ravel(), weights, rtol=2**-8)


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
    [
        ("bfloat16", 30),
        ("bfloat16", 1e6),
        ("bfloat16", 1e12),
        ("bfloat16", 1e30),
        ("float16", 1e4),
        ("float32", 1e9),
        ("float32", 1e25),
    ],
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
