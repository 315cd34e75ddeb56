"""Bad calls are refused before any work, with the argument and the remedy."""

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.ops.attention.backward_plan import AttentionBackwardPlan
from tests.attention_backward.helpers import arguments, operands, specs

NAMES = ("q", "k", "v", "out", "lse", "d_out")
GOOD = dict(zip(NAMES, arguments(*operands(1, 2, 1, 5, 7, 8, 4)), strict=True))


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"out": GOOD["q"]}, ValueError, r"out has shape \(1, 2, 5, 8\).*\(1, 2, 5, 4\)"),
        ({"d_out": GOOD["d_out"][0]}, ValueError, "d_out has shape"),
        ({"lse": GOOD["lse"][..., None]}, ValueError, r"lse has shape.*\(batch, heads, queries\)"),
        ({"d_lse": GOOD["lse"][:, :1]}, ValueError, "d_lse has shape"),
        ({"lse": GOOD["lse"].astype(np.float16)}, TypeError, "lse has dtype float16.*float32"),
        ({"d_out": GOOD["d_out"].astype(np.float64)}, TypeError, "d_out has dtype float64"),
        ({"out": GOOD["out"].astype(np.float16)}, TypeError, "out has dtype float16"),
        ({"lse": None}, TypeError, "return_lse=True"),
        ({"window": 0}, ValueError, "window is 0"),
        ({"grad_dtype": "int8"}, TypeError, "grad_dtype='int8'"),
        ({"bias_grad": "no"}, TypeError, "bias_grad='no'"),
        ({"plan": 128}, TypeError, "AttentionBackwardPlan"),
        ({"plan": AttentionBackwardPlan(max_instructions=5)}, ValueError, "max_instructions=5"),
    ],
)
def test_bad_arguments(change, error, message):
    with pytest.raises(error, match=message):
        nk.attention_backward(**GOOD | change)


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"block": 100}, ValueError),
        ({"block": 128.0}, TypeError),
        ({"resident": 0}, ValueError),
        ({"resident": True}, TypeError),
        ({"split_queries": 1}, TypeError),
        ({"max_instructions": 100_001}, ValueError),
    ],
)
def test_bad_plan_fields(fields, error):
    with pytest.raises(error, match=next(iter(fields))):
        AttentionBackwardPlan(**fields)


def test_splitting_queries_takes_two_cores():
    with nk.using(lnc=1), pytest.raises(ValueError, match="LNC 2"):
        nk.attention_backward(**GOOD, plan=AttentionBackwardPlan(split_queries=True))


def test_a_plan_too_large_for_sbuf():
    plan = AttentionBackwardPlan(block=512, resident=64)
    with pytest.raises(ValueError, match=r"SBUF.*lower block, resident"):
        nk.profile(nk.attention_backward, *specs(1, 1, 1, 65536, 1024, 128), plan=plan)


@pytest.mark.parametrize(
    ("length", "pins"), [(513, {}), (200, {"block": 128}), (9, {"resident": 1})]
)
def test_a_stack_of_heads_that_are_not_one_step(length, pins):
    plan = AttentionBackwardPlan(stack=2, **pins)
    with pytest.raises(ValueError, match=r"stack=2.*leave it unpinned"):
        nk.profile(nk.attention_backward, *specs(1, 4, 2, length, length, 8), plan=plan)


@pytest.mark.parametrize(
    ("sizes", "options"),
    [
        ((64, 64, 64, 10**6, 10**6), {}),
        ((1, 1, 1, 10**7, 10**7), {"causal": True}),
        ((10**9, 1, 1, 128, 128), {}),
        ((1, 1, 1, 10**10, 10**10), {"window": 128}),
        ((1, 1, 1, 1, 10**13), {}),
    ],
)
def test_work_past_the_launch_limit_is_refused(sizes, options):
    with pytest.raises(ValueError, match="more than 4,096 launches"):
        nk.profile(nk.attention_backward, *specs(*sizes, 128), **options)


def test_renormalize_is_a_flag():
    with pytest.raises(TypeError, match="renormalize"):
        nk.attention_backward(**GOOD, renormalize="no")


def test_a_dict_pins_as_a_plan_does():
    with pytest.raises(ValueError, match="block=100"):
        nk.attention_backward(**GOOD, plan={"block": 100})


@pytest.mark.parametrize(
    "plan", [nk.AttentionPlan(key_block=128), {"key_block": 128}, {"query_block": 2048}]
)
def test_the_forwards_plan_is_taken_and_pins_nothing(plan):
    found = nk.attention_backward(**GOOD, plan=plan)
    np.testing.assert_array_equal(found.dq, nk.attention_backward(**GOOD).dq)
