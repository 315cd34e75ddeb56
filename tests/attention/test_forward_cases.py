"""Small inputs of the kinds that have broken other attention kernels, with their right answers."""

import numpy as np
import pytest

import nki_kernels as nk
from tests.attention.helpers import BF16, DTYPES, TARGETS, assert_matches_reference, operands

LOWEST = np.finfo(np.float32).min
STREAMED = nk.AttentionPlan(key_block=128)


@pytest.fixture(autouse=True, params=[TARGETS[0], TARGETS[2]], ids=["trn1", "trn2"])
def _target(request):
    with nk.using(target=request.param[0], lnc=request.param[1]):
        yield


def column(values, dim=1, dtype=np.float32):
    """One head whose token j has values[j] in every place."""
    return np.repeat(np.array(values, dtype)[None, None, :, None], dim, axis=3)


def attend(queries, keys, values=None, **options):
    """With q = 0 each query averages the values that it sees. By default, value j is j."""
    v = column(range(keys) if values is None else values)
    out, lse = nk.attention(
        column([0] * queries), column([1] * keys), v, return_lse=True, **options
    )
    return out.ravel(), lse.ravel()


def assert_close(got, want):
    np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-6, equal_nan=False)


def test_the_second_half_of_a_wide_head_counts():
    q, k = column([0], 256), column([0, 0], 256)
    q[..., 255], k[0, 0, 1, 255] = 16, 1
    out, lse = nk.attention(q, k, column([0, 1], 256), scale=1 / 16, return_lse=True)
    assert_close(out, 0.731059)
    assert_close(lse, 1.313262)


def test_lse_has_no_hidden_shift():
    assert_close(attend(1, 4)[1], np.log(4))


def test_a_fully_masked_row_is_zero():
    out, lse = attend(4, 4, mask=np.arange(4)[:, None] != 3)
    assert_close(out, [1.5, 1.5, 1.5, 0])
    assert_close(lse, [np.log(4)] * 3 + [-np.inf])


def test_a_row_biased_by_the_lowest_float_is_uniform():
    bias = np.zeros((4, 4), np.float32)
    bias[0] = LOWEST
    out, lse = attend(4, 4, bias=bias)
    assert_close(out, 1.5)
    assert_close(lse, [LOWEST] + [np.log(4)] * 3)


def test_the_lowest_bias_still_outranks_a_hidden_key():
    out, _ = attend(300, 300, bias=np.full((1, 1), LOWEST), causal=True, plan=STREAMED)
    assert_close(out, np.arange(300) / 2)


def test_a_bias_of_minus_infinity_hides():
    bias = np.full((3, 300), -np.inf, np.float32)
    bias[0, 7] = bias[1, 299] = 0
    out, lse = attend(3, 300, bias=bias, plan=STREAMED)
    assert_close(out, [7, 299, 0])
    assert_close(lse, [0, 0, -np.inf])


def test_causal_with_fewer_queries_aligns_the_ends():
    assert_close(attend(2, 5, causal=True)[0], [1.5, 2])


def test_causal_with_more_queries_leaves_the_first_empty():
    out, lse = attend(5, 2, [1, 2], causal=True)
    assert_close(out, [0, 0, 0, 1, 1.5])
    assert_close(lse, [-np.inf] * 3 + [0, np.log(2)])


def test_padding_does_not_leak_into_low_scores():
    q, k, v = column([1], 64), column([-4] * 197, 64), column(range(197), 64)
    out, lse = nk.attention(q, k, v, scale=1 / 8, return_lse=True)
    assert_close(out, 98)
    assert_close(lse, -26.716796)


def test_a_window_counts_the_query_itself():
    assert_close(attend(8, 8, causal=True, window=4)[0], [0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5])


def test_softcap_does_not_revive_a_hidden_key():
    assert_close(attend(2, 2, [0, 100], causal=True, softcap=1)[0], [0, 50])


@pytest.mark.parametrize(
    ("sink", "out", "lse"),
    [
        (0, [0, 3], [0, np.log(2)]),
        (-np.inf, [0, 6], [-np.inf, 0]),
        (1e30, [0, 0], [1e30, 1e30]),
        (-1e30, [0, 6], [-1e30, 0]),
    ],
)
def test_a_sink_joins_only_the_denominator(sink, out, lse):
    assert_close(attend(2, 1, [6], causal=True, sinks=np.array([sink], np.float32)), [out, lse])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("options", [{}, {"causal": True}, {"softcap": 3.0}])
def test_nan_in_a_masked_key_has_no_effect(dtype, options):
    q, k, v = operands(40, 200, dtype=dtype)
    mask = np.arange(200) % 7 != 3
    clean = nk.attention(q, k, v, mask=mask, **options)
    k[:, :, ~mask] = np.nan
    k[:, :, 3] = np.inf
    assert np.isfinite(clean).all()
    np.testing.assert_array_equal(nk.attention(q, k, v, mask=mask, **options), clean)


@pytest.mark.parametrize("scale", [0.7, -0.7])
@pytest.mark.parametrize("dtype", [BF16, np.float32])
@pytest.mark.parametrize("size", [1e3, 1e12, 3e38])
def test_huge_logits_pick_the_best_visible_key(dtype, scale, size):
    """Scores rise with the key, from -size to size, so every hidden key beats the visible ones."""
    q = column([np.sign(scale)] * 200, dtype=dtype)
    k = column(np.linspace(-size, size, 200), dtype=dtype)
    v = column(range(200), dtype=dtype)
    out, lse = nk.attention(q, k, v, scale=scale * 1.3, causal=True, plan=STREAMED, return_lse=True)
    np.testing.assert_allclose(out.ravel().astype(float), np.arange(200), atol=1e-2)
    np.testing.assert_allclose(lse.ravel(), k.ravel().astype(float) * 0.91, rtol=1e-6, atol=1e-2)


def test_float16_products_may_exceed_float16():
    q, k = column([6e4], 8, np.float16), column([6e4, -6e4, 5e4], 8, np.float16)
    assert_close(nk.attention(q, k, column([3, 4, 5], 8, np.float16)), 3)


@pytest.mark.parametrize("scale", [0.0, -0.5, 1e-38, 1e-45, -1e-20, 4.0])
@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_odd_scales_keep_the_causal_mask(scale, dtype):
    assert_matches_reference(*operands(140, 140, dtype=dtype), scale=scale, causal=True)


@pytest.mark.parametrize("scale", [1.0, -1.0, 1e-30])
def test_the_widest_gap_keeps_a_key_hidden(scale):
    q, k = column([np.sign(scale)] * 2, dtype=BF16), column([-3.3e38, 3.3e38], dtype=BF16)
    out = nk.attention(q, k, column([3, 5], dtype=BF16), scale=scale, causal=True)
    assert out.ravel().tolist() == [3, 5]
