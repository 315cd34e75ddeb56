"""Draws aimed at the paths that few calls reach, and at the planner's estimates."""

from dataclasses import replace

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

import nki_kernels as nk
from nki_kernels.chips import CHIPS
from nki_kernels.core.plans import cheapest
from nki_kernels.core.split import typical_launch
from nki_kernels.ops.matmul.schedule import layout_of
from nki_kernels.ops.rows.activation_backward import ACTIVATIONS
from nki_kernels.sharding.run import call_of
from tests.matmul.helpers import LAYOUTS, MACHINES, checked_matmul, operands, random

FLOATS = ["bfloat16", "float16", "float32"]
NARROW = ["int8", "float8_e4m3", ("bfloat16", "float8_e4m3"), ("float8_e5m2", "float16")]
sizes = st.sampled_from([1, 2, 127, 128, 129, 256, 257, 511, 513, 640]) | st.integers(1, 700)
machines = st.sampled_from(MACHINES)
layouts = st.sampled_from(LAYOUTS)
floats = st.sampled_from(FLOATS)
plans = st.builds(
    nk.MatmulPlan,
    block_m=st.sampled_from([None, 64, 128, 200, 256, 512]),
    block_n=st.sampled_from([None, 100, 128, 512, 640]),
    block_k=st.sampled_from([None, 100, 128, 256, 384]),
    resident=st.sampled_from([None, "none", "a", "b"]),
    prefetch=st.sampled_from([None, 1, 2, 3]),
    split_k=st.sampled_from([None, None, 1, 2, 3, 5]),
    transpose_engine=st.sampled_from([None, None, None, "vector"]),
)
batches = st.sampled_from(
    [((3,), (3,)), ((3,), ()), ((), (2,)), ((2, 1), (3,)), ((1, 2), (2, 2)), ((2, 1, 2), (2, 1))]
)
precisions = st.sampled_from(
    [(dtype, None) for dtype in (*FLOATS, "int8", "float8_e4m3", "float8_e5m2")]
    + [("float32", compute) for compute in ("bfloat16", "float16", "tfloat32")]
    + [(("float8_e4m3", "float8_e5m2"), None), (("bfloat16", "float8_e4m3"), None)]
    + [(("float16", "bfloat16"), None), (("float32", "bfloat16"), "bfloat16")]
)


@st.composite
def epilogues(draw, m, n, batch=()):
    def term(*shapes):
        shape = draw(st.sampled_from([None, *shapes]))
        return None if shape is None else random(shape, draw(floats), seed=2)

    scale = term((m, 1), (1, n), (*batch, m, 1), (*batch, 1, n), (1, 1))
    return {
        "scale": draw(st.sampled_from([None, -0.03])) if scale is None else scale,
        "bias": term((n,), (m, 1), (*batch, 1, n)),
        "activation": draw(st.sampled_from([None, None, *ACTIVATIONS])),
        "residual": term((m, n), (*batch, m, n)),
        "out_dtype": draw(floats),
    }


@st.composite
def calls(draw):
    """Every option at once."""
    batch_shapes = draw(st.just(((), ())) | batches)
    m, k, n = (min(draw(sizes), 300 if any(batch_shapes) else 700) for _ in range(3))
    dtype, compute_dtype = draw(precisions)
    a, b, options = operands(m, k, n, dtype, draw(layouts), batch_shapes)
    batch = np.broadcast_shapes(*batch_shapes)
    options |= draw(st.just({}) | epilogues(m, n, batch))
    return a, b, options | {"compute_dtype": compute_dtype, "plan": draw(plans)}


def on(machine):
    return nk.using(target=machine[0], lnc=machine[1])


def check_estimates(a, b, options, machine):
    with on(machine):
        report = nk.profile(nk.matmul, a, b, **options)
        launch, _ = typical_launch(call_of(nk.matmul, a, b, **options))
        plan, _, instructions = cheapest(launch)
    assert report.instructions <= instructions
    assert report.peak_sbuf_bytes <= layout_of(launch.problem, CHIPS[machine[0]], plan).sbuf_bytes


@given(sizes, st.integers(129, 2500), sizes, st.integers(2, 9), layouts, machines)
def test_split_k_is_right_and_repeats_bit_for_bit(m, k, n, split_k, layout, machine):
    a, b, options = operands(m, k, n, "bfloat16", layout)
    options |= {"split_k": split_k, "out_dtype": "float32"}
    with on(machine):
        assert checked_matmul(a, b, **options).tobytes() == nk.matmul(a, b, **options).tobytes()


@settings(max_examples=2 * settings.default.max_examples)
@given(st.data(), st.integers(2, 9), st.integers(2, 5), precisions, layouts, machines)
def test_stacks_of_small_matrices(data, items, block_items, precision, layout, machine):
    m, k, n = (data.draw(st.integers(1, limit)) for limit in (150, 270, 140))
    shapes = data.draw(st.sampled_from([((items,), (items,)), ((), (items,)), ((items,), ())]))
    a, b, options = operands(m, k, n, precision[0], layout, shapes)
    options |= data.draw(st.just({}) | epilogues(m, n, (items,)))
    plan = nk.MatmulPlan(block_items=block_items)
    check_estimates(a, b, options | {"compute_dtype": precision[1], "plan": plan}, machine)
    with on(machine):
        checked_matmul(a, b, compute_dtype=precision[1], plan=plan, **options)


@given(sizes, st.integers(1, 6), sizes, st.sampled_from(NARROW), layouts, plans, machines)
def test_8_bit_operands_in_pairs(m, pairs, n, dtype, layout, plan, machine):
    a, b, options = operands(m, 256 * pairs, n, dtype, layout)
    options["plan"] = replace(plan, block_k=None, transpose_engine=None)
    check_estimates(a, b, options, machine)
    with on(machine):
        checked_matmul(a, b, **options)


@given(st.data(), sizes, st.integers(1, 2500), sizes, layouts, plans, machines)
def test_int8_is_exact(data, m, k, n, layout, plan, machine):
    a, b, options = operands(m, k, n, "int8", layout)
    for name, shapes in (("bias", [(n,), (m, 1)]), ("residual", [(m, n)])):
        shape = data.draw(st.sampled_from([None, *shapes]))
        options[name] = None if shape is None else random(shape, "int32")
    with on(machine):
        checked_matmul(
            a, b, activation=data.draw(st.sampled_from([None, "relu"])), plan=plan, **options
        )


@settings(max_examples=2 * settings.default.max_examples)
@given(calls(), machines)
def test_the_planner_never_underestimates_instructions_or_sbuf(call, machine):
    check_estimates(*call, machine)
