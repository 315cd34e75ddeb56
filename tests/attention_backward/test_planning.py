"""Launches, on-chip memory and the planner's closed forms, against traces of the kernels."""

import dataclasses

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nki_kernels as nk
from nki_kernels.chips import MAX_INSTRUCTIONS, TRN2, chip_named
from nki_kernels.ops.attention import backward_cost as costs
from nki_kernels.ops.attention import backward_plan as planner
from nki_kernels.ops.attention.backward_plan import AttentionBackwardPlan
from nki_kernels.ops.attention.problem import Band
from nki_kernels.runtime.launches import recording
from nki_kernels.runtime.profiling import launches_of, summary_of
from nki_kernels.sharding.run import call_of
from tests.attention_backward.helpers import MACHINES, arguments, check, normal, operands, specs
from tests.core import helpers


def profile(*sizes, target="trn2", lnc=1, **options):
    with nk.using(target=target, lnc=lnc):
        return nk.profile(nk.attention_backward, *specs(*sizes), **options)


@st.composite
def shapes_and_options(draw):
    length = st.one_of(
        st.integers(1, 1700), st.integers(1, 512), st.sampled_from([512, 1024, 2560, 2561])
    )
    dim = st.sampled_from([1, 64, 128, 130, 256, 576])
    batch, heads, kv_heads = draw(st.sampled_from([(1, 1, 1), (1, 3, 1), (2, 2, 2)]))
    queries, keys = draw(length), draw(length)
    batch *= 11 if max(queries, keys) <= 512 else 1
    dtype = draw(st.sampled_from(["bfloat16", "float32"]))
    scores = [draw(st.sampled_from([size, 1])) for size in (batch, heads, queries, keys)]
    side = st.none() | st.integers(-1000, 1000)
    options = {
        "window": Band(draw(side), draw(side)),
        "softcap": 5.0,
        "bias": nk.Spec(scores, "float32"),
        "mask": nk.Spec(scores, "bool"),
        "segment_ids": (nk.Spec((queries,), "int32"), nk.Spec((keys,), "int32")),
        "sinks": nk.Spec((heads,), "float32"),
        "d_lse": nk.Spec((batch, heads, queries), "float32"),
        "dropout": 0.1,
    }
    options = {name: value for name, value in options.items() if draw(st.booleans())} | {"seed": 0}
    return (batch, heads, kv_heads, queries, keys, draw(dim), draw(dim), dtype), options


def check_bounds(drawn, machine, cap, data):
    (sizes, options), (target, lnc) = drawn, machine
    problem = call_of(nk.attention_backward, *specs(*sizes), **options).problem
    pins = AttentionBackwardPlan(max_instructions=cap)
    plans = [each.plan for each in planner.plans(problem, chip_named(target), lnc, pins)]
    plan = data.draw(st.sampled_from(plans))
    pins = AttentionBackwardPlan(**dataclasses.asdict(plan))
    with nk.using(target=target, lnc=lnc):
        launches = launches_of(nk.attention_backward, *specs(*sizes), plan=pins, **options).calls
    for summary in (summary_of(call) for call in launches if "q" in call.arguments):
        assert summary.instructions <= cap
        assert summary.peak_sbuf_bytes <= costs.sbuf_bytes(problem, plan)
        # The compiler may keep a bank for itself, to make DMA transposes on the tensor engine.
        assert summary.peak_psum_bytes <= 7 * 2048


@pytest.mark.simulator_only
@settings(max_examples=8)
@given(shapes_and_options(), st.sampled_from(MACHINES), st.integers(700, 6000), st.data())
def test_every_legal_plan_keeps_within_its_bounds(drawn, machine, cap, data):
    check_bounds(drawn, machine, cap, data)


@pytest.mark.slow
@pytest.mark.simulator_only
@settings(max_examples=300)
@given(shapes_and_options(), st.sampled_from(MACHINES), st.integers(700, 6000), st.data())
def test_many_more_plans_keep_within_their_bounds(drawn, machine, cap, data):
    check_bounds(drawn, machine, cap, data)


@pytest.mark.slow
def test_32_heads_of_32k_tokens_stay_under_the_cap():
    report = profile(1, 32, 8, 32768, 32768, 128, causal=True)
    assert report.launches > 1
    assert MAX_INSTRUCTIONS / 4 < report.instructions <= MAX_INSTRUCTIONS


@pytest.mark.slow
@pytest.mark.parametrize(("target", "lnc"), MACHINES[:3])
def test_32_heads_of_32k_tokens_with_no_mask(target, lnc):
    sinks = nk.Spec((32,), "float32")
    report = profile(1, 32, 32, 32768, 32768, 128, target=target, lnc=lnc, sinks=sinks)
    assert report.instructions <= MAX_INSTRUCTIONS


def test_on_chip_memory_does_not_grow_with_length():
    short, long = (profile(1, 1, 1, size, size, 128) for size in (4096, 8192))
    assert long.peak_sbuf_bytes <= short.peak_sbuf_bytes
    assert long.peak_psum_bytes <= short.peak_psum_bytes


def test_the_boxes_of_a_window_grow_with_the_length_and_not_its_square():
    def count(length):
        with nk.using(max_instructions=1000):
            arrays = specs(1, 1, 1, length, length, 8)
            return len(helpers.launches(nk.attention_backward, *arrays, window=100))

    assert 10 < count(2**15) <= 4.5 * count(2**13)


def test_short_heads_share_their_dma_instructions():
    sizes = (2, 12, 12, 197, 197, 64)
    alone = profile(*sizes, plan=AttentionBackwardPlan(stack=1))
    assert profile(*sizes).instructions < 0.6 * alone.instructions


def test_a_16_bit_call_without_a_bias_is_one_launch():
    assert profile(1, 1, 1, 300, 300, 64).launches == 1
    assert profile(1, 1, 1, 300, 300, 64, 64, "float32", renormalize=False).launches == 1


def test_blocks_off_the_band_are_skipped():
    full, causal, window = (
        profile(1, 1, 1, 8192, 8192, 128, plan={"transposed_sums": True}, **options).instructions
        for options in ({}, {"causal": True}, {"window": 512})
    )
    assert causal < 0.6 * full
    assert window < 0.2 * full


@pytest.mark.parametrize("heads", [1, pytest.param(3, marks=pytest.mark.slow)])
def test_two_cores_share_causal_work_evenly(heads):
    def on(lnc):
        plan = {"split_queries": lnc == 2, "transposed_sums": True}
        return profile(1, heads, heads, 4096, 4096, 128, causal=True, lnc=lnc, plan=plan)

    one, two = on(1), on(2)
    assert two.instructions < 0.58 * one.instructions


@pytest.mark.parametrize(
    ("lnc", "bias_shape"),
    [
        (2, (260, 300)),
        pytest.param(1, (2, 4, 260, 300), marks=pytest.mark.slow),
        pytest.param(1, (300,), marks=pytest.mark.slow),
        pytest.param(2, (260, 1), marks=pytest.mark.slow),
    ],
)
def test_launches_cut_along_every_axis(lnc, bias_shape):
    q, k, v, d_out = operands(2, 4, 2, 260, 300, 16, dtype="bfloat16")
    plan = AttentionBackwardPlan(block=128, split_queries=lnc == 2, max_instructions=200)
    with nk.using(lnc=lnc), recording() as record:
        check(q, k, v, d_out, plan=plan, window=100, bias=normal(bias_shape, "bfloat16"))
    launched = [call.arguments for call in record.calls if "q" in call.arguments]
    assert all(0 < x < y for x, y in zip(launched[0]["q"].shape[:3], q.shape, strict=False))
    assert launched[0]["k"].shape[2] < 300


@pytest.mark.parametrize("axis", ["heads", "keys"])
def test_sums_between_launches_are_rounded_once(axis):
    # Partials of 257 and -256, of which bfloat16 holds only the second.
    terms = np.zeros(2048)
    terms[[0, 1, -1]] = 256, 1, -256
    if axis == "heads":
        q, k, v, d_out = operands(1, 2, 1, 1024, 1, 1, dtype="bfloat16")
        d_out[:] = terms.reshape(d_out.shape)
    else:
        q, k, v, d_out = operands(1, 1, 1, 1, 2048, 1, dtype="bfloat16")
        q[:], k[:], v[:], d_out[:] = 0, 2048, (terms / 2).reshape(v.shape), 2
    q, k, v, out, lse, d_out = arguments(q, k, v, d_out)
    plan = AttentionBackwardPlan(block=128, resident=4, max_instructions=700)
    with nk.using(lnc=1), recording() as record:
        found = nk.attention_backward(q, k, v, np.zeros_like(out), lse, d_out, plan=plan)
    assert len(record.calls) > 2
    assert (found.dv if axis == "heads" else found.dq).item() == 1


def test_dsinks_is_summed_over_launches():
    with nk.using(lnc=1, max_instructions=300), recording() as record:
        check(*operands(2, 2, 1, 1100, 9, 8), sinks=normal(2))
    assert sum({"sinks", "out"} <= set(call.arguments) for call in record.calls) > 4


@pytest.mark.slow
@pytest.mark.parametrize("lnc", [1, 2])
@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((1, 4, 1, 2048, 2048, 128), {"causal": True}),
        ((1, 3, 3, 1500, 1500, 64), {}),
        ((1, 2, 2, 3072, 3072, 128), {"window": 256}),
        ((2, 2, 1, 100, 3000, 256), {}),
        ((4, 12, 12, 197, 197, 64), {}),
    ],
)
def test_the_planner_is_near_the_best_legal_plan(sizes, options, lnc):
    problem = call_of(nk.attention_backward, *specs(*sizes), **options).problem
    pins = [
        AttentionBackwardPlan(**dataclasses.asdict(plan))
        for plan, *_ in planner.plans(problem, TRN2, lnc, AttentionBackwardPlan())
    ]
    times = [profile(*sizes, lnc=lnc, plan=plan, **options).latency_us for plan in pins]
    assert times[0] <= 1.04 * min(times)


def test_a_pinned_stack_that_fits_a_call_fits_its_parts():
    sizes = {"block": 512, "query_block": 512, "resident": 128, "max_instructions": 700}
    plan = AttentionBackwardPlan(**sizes, stack=2, split_queries=False, transposed_sums=False)
    ids = nk.Spec((385,), "int32")
    options = {"mask": nk.Spec((11, 3, 385, 385), "bool"), "segment_ids": (ids, ids), "seed": 0}
    with nk.using(target="trn3", lnc=1, max_instructions=700):
        arrays = specs(11, 3, 1, 385, 385, 1, 130, "float32")
        launched = helpers.launches(nk.attention_backward, *arrays, plan=plan, **options)
    assert {(call.problem.heads, used.stack) for call, used in launched} == {(2, 2), (1, 1)}
