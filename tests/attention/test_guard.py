"""Attention without row maxima: what its guard lets through, and what it computes again."""

import numpy as np
import pytest

import nki_kernels as nk
from bench.recomputed import recomputed_parts
from nki_kernels.ops.attention import forward_cost
from tests.attention.helpers import BF16, assert_matches_reference, operands

GUARDED = {"exact": False}


@pytest.fixture(autouse=True, params=[1, 2])
def lnc(request):
    with nk.using(mode="simulator", target="trn2", lnc=request.param):
        yield request.param


def column(*values):
    return np.array(values, np.float32).astype(BF16).reshape(1, 1, -1, 1)


def recomputed(q, k, v, plan=GUARDED, **options):
    """Hold a call to the reference, and count the parts that it computed again."""
    with recomputed_parts() as counts:
        assert_matches_reference(q, k, v, plan=plan, **options)
    return counts.again


@pytest.mark.parametrize("c", [300, -300, 80, -80, 0])
def test_two_keys_far_from_zero(c):
    """bfloat16 can't hold 301, so the second key's 1 is in another term of the product."""
    q, k = np.ones((1, 1, 1, 2), BF16), np.array([[[[c, 0], [c, 1]]]], BF16)
    options = {"scale": 1, "return_lse": True, "out_dtype": "float32", "plan": GUARDED}
    out, lse = nk.attention(q, k, column(0, 1), **options)
    np.testing.assert_allclose([out.item(), lse.item() - c], [0.731059, 1.313262], atol=2**-8)


def test_rows_of_different_sizes_in_one_block():
    q, k = np.array([[[[1, 1], [-1, -1]]]], BF16), np.array([[[[300, 0], [300, 1]]]], BF16)
    out = nk.attention(q, k, column(0, 1), scale=1, plan=GUARDED)
    np.testing.assert_allclose(out.astype(float).ravel(), [0.731059, 0.268941], atol=2**-8)


@pytest.mark.parametrize(("score", "again"), [(-120, 1), (-60, 0), (0, 0), (60, 0), (90, 1)])
def test_only_scores_out_of_range_are_computed_again(score, again):
    assert recomputed(column(1), column(score, score - 2), column(1, 3), scale=1) == again


@pytest.mark.parametrize(("score", "value"), [(50, 1e30), (-55, 1e-30), (-30, 1e-37)])
def test_values_count_towards_the_range(score, value):
    v = np.array([[[[1, value], [2, 3 * value]]]], np.float32).astype(BF16)
    assert recomputed(column(1), column(score, score - 2), v, scale=1) == 1


@pytest.mark.parametrize(("high", "low"), [(-30, -110), (-55, -110), (-60, -125)])
@pytest.mark.parametrize("place", [1, 1100])
def test_a_weight_that_underflows_may_carry_a_huge_value(high, low, place):
    k, v = column(high, *[low] * place), column(1, *[0] * (place - 1), 3 * np.exp(high - low))
    out = nk.attention(column(1), k, v, scale=1, plan=GUARDED)
    np.testing.assert_allclose(out.astype(float), 4, rtol=2**-6)


def test_values_of_zero_are_no_underflow():
    q, k, v = operands(130, 130)
    assert recomputed(q, k, np.zeros_like(v), causal=True) == 0


@pytest.mark.parametrize(("sink", "again"), [(-np.inf, 0), (30, 0), (200, 1)])
def test_a_sink_counts_towards_the_range(sink, again):
    assert recomputed(*operands(5, 9), sinks=np.float32([sink])) == again


def test_nan_in_masked_keys_costs_nothing():
    q, k, v = operands(40, 200)
    mask = np.arange(200) % 7 != 3
    k[:, :, ~mask] = np.nan
    with recomputed_parts() as counts:
        assert np.isfinite(nk.attention(q, k, v, mask=mask, plan=GUARDED)).all()
    assert (counts.again, counts.parts) == (0, 1)


def test_left_padding_costs_nothing(lnc):
    options = {"causal": True} if lnc == 1 else {"window": (20, 3)}
    mask = np.arange(530) >= np.array([0, 1, 520, 530]).reshape(4, 1, 1, 1)
    q, k, v = operands(530, 530, 2, batch=4, heads=2)
    assert recomputed(q, k, v, mask=mask, **options) == 0
    assert_matches_reference(
        q[2:], k[2:], v[2:], GUARDED, mask=mask[2:], mesh=nk.Mesh(keys=2), **options
    )


def test_left_padding_of_a_long_row_costs_nothing():
    mask = np.arange(2100) >= 1931
    assert recomputed(*operands(2100, 2100, 2), mask=mask, window=3) == 0


@pytest.mark.parametrize("heads", [1, 2])
def test_rows_that_a_full_mask_leaves_empty_cost_nothing(heads):
    mask = np.random.default_rng(0).random((heads, 140, 140)) < 0.02
    assert recomputed(*operands(140, 140, 8, heads=2), mask=mask, causal=True) == 0


def test_padding_with_an_id_of_its_own_costs_nothing():
    ids = np.arange(40) // 15
    assert recomputed(*operands(40, 40, 8, heads=2), segment_ids=ids, mask=ids < 2) == 0


@pytest.mark.parametrize("head", [0, 1])
def test_a_masked_row_that_underflows_is_not_taken_for_empty(head):
    q, mask = np.concatenate([column(0, 0)] * 2, axis=1), np.array([[True, True], [False, False]])
    q[0, head] = 1
    assert recomputed(q, column(-200, -201), column(1, 3), scale=1, mask=mask) == 1


@pytest.mark.parametrize("bias", [0, -30])
def test_a_huge_value_alone_costs_nothing(bias):
    q, k, v = operands(40, 200)
    v[0, 0, 7, 3] = 2.0**40
    assert recomputed(q, k, v, bias=np.float32([bias])) == 0


@pytest.mark.parametrize("head", [0, 5])
def test_short_heads_that_are_checked_together_each_count(head):
    """The weighted values overflow, though the weights and the answer don't."""
    q, k, v = operands(3, 5, heads=6, kv_heads=6)
    v[0, head, 4] = 1e33
    assert recomputed(q, k, v, GUARDED | {"head_block": 6}) == 1


@pytest.mark.parametrize(("planes", "queries", "keys"), [(1, 259, 130), (5, 3, 128), (5, 130, 9)])
def test_a_masks_bytes_travel_in_pairs_of_any_count(planes, queries, keys):
    mask = np.random.default_rng(0).random((planes, queries, keys)) < 0.3
    mask[0, 1] = False
    assert recomputed(*operands(queries, keys, 8, heads=5), mask=mask) == 0


@pytest.mark.parametrize("heads", [[0], [5], [1, 2]])
def test_only_the_parts_that_fail_are_computed_again(monkeypatch, lnc, heads):
    monkeypatch.setattr(forward_cost, "PART_NS", 1)
    q, k, v = operands(130, 140, heads=6, kv_heads=6)
    q[0, heads, 129] *= 100
    plan = GUARDED | {"head_block": 1, "query_block": 256}
    assert recomputed(q, k, v, plan, causal=True) == len(heads)


def test_partial_results_of_either_path_merge():
    q, k, v = operands(20, 300)
    k[:, :, :100] *= 60
    assert_matches_reference(q, k, v, plan=GUARDED, mesh=nk.Mesh(keys=3))


def test_a_profile_says_what_it_assumes():
    x = nk.Spec((1, 2, 512, 64), "bfloat16")
    usual, exact = (nk.profile(nk.attention, x, x, x, plan={"exact": e}) for e in (False, True))
    with nk.worst_case():
        worst = nk.profile(nk.attention, x, x, x, plan=GUARDED)
    assert "the usual case" in usual.assumptions[0]
    assert "assumed" in str(usual)
    assert (usual.iterations, worst.iterations, exact.assumptions) == (0, 1, ())
    assert worst.latency_us > usual.latency_us + 10
