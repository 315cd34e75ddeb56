"""The planner's bounds against what the kernel really takes, and problems over one launch."""

from dataclasses import asdict

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nki_kernels as nk
from nki_kernels.chips import CHIPS, MAX_INSTRUCTIONS
from nki_kernels.kernels.attention.records import Diagonals
from nki_kernels.kernels.spans import span
from nki_kernels.ops.attention import forward_cost, forward_plan
from nki_kernels.ops.attention.problem import Band
from nki_kernels.sharding.run import call_of
from tests.attention.helpers import TARGETS, assert_matches_reference, calls, operands, plans
from tests.core.helpers import launches


def specs(heads, kv_heads, length, dim=128, dtype="bfloat16", queries=None):
    kv = nk.Spec((1, kv_heads, length, dim), dtype)
    return nk.Spec((1, heads, queries or length, dim), dtype), kv, kv


def problems(*arrays, **options):
    """The problem of each launch."""
    return [call.problem for call, _ in launches(nk.attention, *arrays, **options)]


def check_bounds(q, k, v, options, pins, target):
    chip, lnc = CHIPS[target[0]], target[1]
    options = options | {"plan": pins, "return_lse": True, "out_dtype": "float32"}
    with nk.using(target=chip.name, lnc=lnc), nk.worst_case():
        report = nk.profile(nk.attention, q, k, v, **options)
        ((call, plan),) = launches(nk.attention, q, k, v, **options)
    assert report.instructions <= forward_cost.instructions(call.problem, chip, lnc, plan)
    assert report.peak_sbuf_bytes <= forward_cost.sbuf_bytes(call.problem, chip, plan)


@given(st.integers(-9, 9), st.integers(-9, 9), st.integers(1, 6), st.integers(1, 6))
def test_geometry_agrees_with_the_mask(low, high, rows, columns):
    ahead = np.arange(columns) - np.arange(rows)[:, None]
    seen = (low <= ahead) & (ahead <= high)

    def where(flags):
        return np.flatnonzero(flags.any(axis=0)).tolist()

    band, queries, keys = Diagonals(low, high), span(0, rows), span(0, columns)
    parts = (band.visible(queries, keys), *band.edges(queries, keys))
    assert [[*range(columns)[part.slice]] for part in parts] == [
        where(seen),
        where(ahead < low),
        where(ahead > high),
    ]
    assert band.has_empty_rows(queries, columns) == (not seen.any(axis=1).all())
    call = call_of(nk.attention, *specs(1, 1, columns, queries=rows), window=Band(low, high))
    assert call.problem.visible_pairs == seen.sum()


@given(calls(values=False), st.none() | plans(), st.sampled_from(TARGETS))
def test_the_planners_bounds_hold(call, pins, target):
    check_bounds(*call, pins, target)


@pytest.mark.slow
@settings(max_examples=150)
@given(calls(longest=7000, values=False), st.none() | plans(), st.sampled_from(TARGETS))
def test_the_planners_bounds_hold_for_long_sequences(call, pins, target):
    check_bounds(*call, pins, target)


@pytest.mark.parametrize("target", ["trn1", "trn2"])
def test_the_hungriest_options_fit(target):
    q, k, v = specs(2, 1, 5000, 256, "float32", queries=600)
    options = {
        "softcap": 9.0,
        "bias": nk.Spec((600, 5000), "float32"),
        "mask": nk.Spec((600, 5000), "bool"),
        "segment_ids": (nk.Spec((600,), "int32"), nk.Spec((5000,), "int32")),
    }
    check_bounds(q, k, v, options, None, (target, 1))


def test_pins_are_kept_and_the_rest_is_chosen():
    problem = call_of(nk.attention, *specs(8, 2, 4096)).problem
    pins = nk.AttentionPlan(key_block=640, piece=512)
    priced = list(forward_plan.plans(problem, CHIPS["trn2"], 1, pins))
    assert [each.ns for each in priced] == sorted(each.ns for each in priced)
    for plan, *_ in priced:
        assert (plan.key_block, plan.piece) == (640, 512)
        assert None not in asdict(plan).values()


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (32, 8)])
def test_sbuf_does_not_grow_with_length(heads, kv_heads):
    """Of every legal plan, since which of them is cheapest may change with the length."""

    def planned_bytes(length):
        problem = call_of(nk.attention, *specs(heads, kv_heads, length), causal=True).problem
        plans = [
            each.plan for each in forward_plan.plans(problem, CHIPS["trn2"], 2, nk.AttentionPlan())
        ]
        return {p: forward_cost.sbuf_bytes(problem, CHIPS["trn2"], p) for p in plans}

    assert planned_bytes(2**20) == planned_bytes(2**14)


def test_a_plans_sbuf_is_the_same_for_any_keys():
    plan = nk.AttentionPlan(key_block=512)
    short, long = (
        nk.profile(nk.attention, *specs(1, 1, keys, queries=256), plan=plan).peak_sbuf_bytes
        for keys in (4096, 32768)
    )
    assert long == short


def test_a_group_loads_its_keys_once():
    q, k, v = specs(8, 2, 1024)
    assert nk.profile(nk.attention, q, k, v).hbm_bytes == 2 * q.nbytes + k.nbytes + v.nbytes


def test_a_broadcast_bias_is_not_copied_out():
    q, k, v = operands(6, 9, heads=3)
    bias = np.broadcast_to(k[..., 0], (1, 3, 6, 9))
    assert_matches_reference(q, k, v, bias=bias)
    assert problems(q, k, v, bias=bias)[0].bias_shape == (1, 1, 1, 9)


def test_two_cores_share_one_causal_head_evenly():
    def scalar_us(lnc):
        with nk.using(target="trn2", lnc=lnc):
            return nk.profile(nk.attention, *specs(1, 1, 4096), causal=True).busy_us["scalar"]

    assert scalar_us(2) < 0.55 * scalar_us(1)


@pytest.mark.parametrize("options", [{}, {"causal": True}, {"window": 100}])
@pytest.mark.parametrize(
    ("batch", "heads", "kv_heads", "length"), [(7, 1, 1, 200), (1, 10, 5, 200), (1, 3, 1, 900)]
)
def test_launches_join_to_the_whole(options, batch, heads, kv_heads, length):
    q, k, v = operands(length, length, 8, batch=batch, heads=heads, kv_heads=kv_heads)
    bias = np.random.default_rng(0).standard_normal((batch, heads, 1, length), np.float32)
    terms = {"bias": bias, "sinks": bias[0, :, 0, 0]}
    with nk.using(max_instructions=200):
        assert_matches_reference(q, k, v, **terms, **options)
        launched = problems(q, k, v, **terms, **options)
    assert len(launched) > 1
    assert options or len(set(launched)) == 1


def test_rows_too_long_for_a_launch_are_merged():
    options = {"causal": True, "sinks": np.array([7], np.float32)}
    with nk.using(max_instructions=120):
        assert_matches_reference(*operands(3, 9000, 8), **options)
        launched = problems(*operands(3, 9000, 8), **options)
    assert sum(problem.keys for problem in launched) == 9000 > launched[0].keys


@pytest.mark.parametrize(("length", "bias"), [(2048, -200), (1900, 0)])
def test_a_long_causal_head_is_cut_into_squares(length, bias):
    """The first rows have one term and the last many, under a maximum far below 0."""
    q, k, v = operands(length, length, 8)
    options = {"causal": True, "bias": np.float32([bias]), "sinks": np.float32([-199])}
    with nk.using(target="trn2", lnc=1, max_instructions=200):
        assert_matches_reference(q, k, v, **options)
        launched = problems(q, k, v, causal=True)
    assert len(set(launched)) <= 4 < len(launched)


@pytest.mark.parametrize(("length", "lnc"), [(2**17, 1), (2**18, 2)])
def test_long_causal_heads_need_two_kernels_of_attention(length, lnc):
    with nk.using(target="trn2", lnc=lnc):
        assert len(set(problems(*specs(1, 1, length), causal=True))) == 2


def test_a_call_near_the_limit_on_launches_does_without_the_guard():
    with nk.using(target="trn2", lnc=1, max_launches=4):
        launched = launches(nk.attention, *specs(4, 4, 32768), causal=True)
    assert [plan.exact for _, plan in launched] == [True] * 4


def test_a_bias_whose_rows_span_4_gib_is_cut():
    bias = nk.Spec((128, 2**23 + 1024), "float32")
    launched = problems(*specs(1, 1, bias.shape[1], queries=128), bias=bias, window=256)
    assert max(problem.keys for problem in launched) <= 512


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("target", TARGETS[:3])
def test_32_heads_of_32k_are_planned_under_the_cap(target, causal):
    chip, lnc = CHIPS[target[0]], target[1]
    with nk.using(target=chip.name, lnc=lnc):
        launched = launches(nk.attention, *specs(32, 8, 32768), causal=causal)
    counts = {
        call.problem: forward_cost.instructions(call.problem, chip, lnc, plan)
        for call, plan in launched
    }
    assert max(counts.values()) <= MAX_INSTRUCTIONS
    assert len(counts) <= (4 if lnc == 1 else 1)


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS[:3])
def test_32_heads_of_32k_unroll_under_the_cap(target):
    with nk.using(target=target[0], lnc=target[1]), nk.worst_case():
        report = nk.profile(nk.attention, *specs(32, 32, 32768), causal=True)
    assert report.launches > 1
    assert report.instructions <= MAX_INSTRUCTIONS
