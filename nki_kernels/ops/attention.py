"""`nk.attention`: validate, plan, launch."""

import functools
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from nki_kernels.arrays import Array, as_dtype
from nki_kernels.chips import PARTITIONS
from nki_kernels.kernels.attention.geometry import columns_to_visit
from nki_kernels.ops import checks
from nki_kernels.ops.attention_call import check_attention
from nki_kernels.ops.attention_options import without_repeats
from nki_kernels.ops.slices import in_equal_slices
from nki_kernels.plan.attention import AttentionPlan, blocking, legal_plans, plan_attention
from nki_kernels.plan.attention_call import AttentionCall
from nki_kernels.plan.attention_cost import instructions, pipeline_lag
from nki_kernels.plan.attention_launches import (
    AXES,
    MAX_KEYS,
    Cut,
    cut_for_instructions,
    cut_for_size,
)
from nki_kernels.plan.attention_problem import AttentionProblem, Band
from nki_kernels.plan.launch_limit import MAX_LAUNCHES, check_launches
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.launches import note_work
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.attention import sharded_attention
from nki_kernels.sharding.merge import merge_attention
from nki_kernels.sharding.mesh import Mesh, check_mesh
from nki_kernels.tuning.lookup import tuned


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | tuple[int | None, int | None] | Band | None = None,
    softcap: float | None = None,
    bias: Array | None = None,
    mask: Array | None = None,
    segment_ids: Array | tuple[Array, Array] | None = None,
    sinks: Array | None = None,
    transpose_v: bool = False,
    return_lse: bool = False,
    out_dtype: Any = None,
    plan: AttentionPlan | dict[str, int] | None = None,
    mesh: Mesh | int | None = None,
) -> Any:
    """softmax(scores) @ v, where the scores are q @ k.T scaled, capped, biased and then masked.

    Args:
        q: (batch, heads, queries, dim) in bfloat16, float16 or float32, with dim from 1 to 256.
        k: (batch, kv_heads, keys, dim). Each key head serves heads / kv_heads query heads in a row.
        v: (batch, kv_heads, keys, v_dim), or (batch, kv_heads, v_dim, keys) with `transpose_v`.
        scale: multiplies q . k. The default is dim ** -0.5.
        causal: hides the keys after a query's own. The last query's own key is the last key.
        window: w keeps a query's own key and the w - 1 before it. (left, right) keeps that many
            before and after it, and None on a side keeps all.
        softcap: c turns a score s into c * tanh(s / c).
        bias: added to the scores. It broadcasts to (batch, heads, queries, keys).
        mask: boolean, and True keeps. It broadcasts like `bias`.
        segment_ids: integers (batch, length), or a tuple (query_ids, key_ids). A query sees only
            the keys with its own id.
        sinks: (heads,) scores that join the denominator and have no value.
        return_lse: also return the log of each denominator, float32 (batch, heads, queries).
        out_dtype: the output's dtype, if not q's.
        plan: an `AttentionPlan`, or a dict, with the fields to pin.
        mesh: devices to share the work, over "batch", "heads" and "keys".

    Returns:
        (batch, heads, queries, v_dim), or that and lse. A row with no key has zeros, and an lse of
        -inf or of its sink.
    """
    call = check_attention(
        q, k, v, scale=scale, causal=causal, window=window, softcap=softcap, bias=bias, mask=mask,
        segment_ids=segment_ids, sinks=sinks, transpose_v=transpose_v,
    )  # fmt: skip
    return_lse = checks.flag("return_lse", return_lse)
    call = replace(call, bias=without_repeats(call.bias))
    problem = call.problem
    out_dtype = problem.dtype if out_dtype is None else out_dtype
    out_dtype = checks.dtype_name("out_dtype", out_dtype, checks.FLOATS)
    plan = None if plan is None else checks.plan(plan, AttentionPlan)
    check_mesh(mesh, "attention")

    rows = problem.batch * problem.heads * problem.queries
    result_bytes = rows * (problem.v_dim * as_dtype(out_dtype).itemsize + 4 * return_lse)
    note_work(flops=problem.flops, hbm_bytes=call.nbytes + result_bytes, dtype=problem.dtype)
    if mesh is None or rows == 0:
        results = run_attention(call, plan, out_dtype, "lse" if return_lse else None)
    else:
        run = functools.partial(run_attention, plan=plan)
        results = sharded_attention(run, call, mesh, out_dtype)
    return results if return_lse else results[0]


def run_attention(
    call: AttentionCall,
    plan: AttentionPlan | None = None,
    out_dtype: str | None = None,
    statistics: str | None = "lse",
) -> tuple[Array, ...]:
    """(out, lse), or (out,), of a checked call on one device, in as many launches as it takes."""
    problem = call.problem
    out_dtype = out_dtype or problem.dtype
    if problem.batch * problem.heads * problem.queries == 0:
        rows = call.q.shape[:3]
        out = np.zeros_like(call.q, dtype=as_dtype(out_dtype), shape=(*rows, problem.v_dim))
        return (out, np.zeros_like(call.q, dtype=np.float32, shape=rows))[: 1 + bool(statistics)]
    if problem.keys == 0:
        call = _with_a_hidden_key(call)
    elif problem.keys > MAX_KEYS:
        call = _trimmed(call)
    sizes = " x ".join(f"{getattr(problem, axis):,}" for axis in AXES)
    check_launches(_launch_count(call.specs(), plan), f"attention of {sizes} scores", bool(plan))
    return _run(call, plan, out_dtype, statistics)


def _run(
    call: AttentionCall, pins: AttentionPlan | None, out_dtype: str, statistics: str | None
) -> tuple[Array, ...]:
    if (folded := _folded(call)) is not None:
        results = _run(folded, pins, out_dtype, statistics)
        return tuple(x.reshape(*call.q.shape[:3], *x.shape[3:]) for x in results)
    cut = _next_cut(call.problem, pins)
    if cut is None:
        return _launch(call, _choose_plan(call.problem, pins), out_dtype, statistics)
    if AXES[cut.axis] != "keys":
        return in_equal_slices(
            cut.length,
            cut.size,
            lambda part: _run(_part(call, cut, part.start), pins, out_dtype, statistics),
            cut.axis,
        )
    calls = [_part(call, cut, start) for start in range(0, cut.length, cut.size)]
    calls[1:] = [replace(part, sinks=None) for part in calls[1:]]
    outs, lses = zip(*(_run(part, pins, "float32", "row_stats") for part in calls), strict=True)
    merged = merge_attention(outs, lses, out_dtype=out_dtype, statistics=statistics or "lse")
    return merged[: 1 + bool(statistics)]


def _launch_count(call: AttentionCall, pins: AttentionPlan | None) -> int:
    """The launches of `_run`, taking all slices of a cut as the most of its ends and its middle."""
    if (folded := _folded(call)) is not None:
        return _launch_count(folded, pins)
    cut = _next_cut(call.problem, pins)
    if cut is None:
        return 1
    if cut.parts > MAX_LAUNCHES:
        return cut.parts
    starts = (0, (cut.parts - 1) // 2 * cut.size, cut.length - cut.size)
    distinct = {part.problem: part for part in (_part(call, cut, start) for start in starts)}
    return cut.parts * max(_launch_count(part, pins) for part in distinct.values())


def _next_cut(problem: AttentionProblem, pins: AttentionPlan | None) -> Cut | None:
    if (cut := cut_for_size(problem)) is not None:
        return cut
    plan = blocking(_choose_plan(problem, pins))
    return cut_for_instructions(problem, instructions(problem, current().chip, current().lnc, plan))


def _part(call: AttentionCall, cut: Cut, start: int) -> AttentionCall:
    return _trimmed(call.part(**{AXES[cut.axis]: slice(start, start + cut.size)}))


@dataclass(frozen=True)
class _KernelPlan(AttentionPlan):
    """A plan and the options that are compiled in."""

    lag: int = 0
    scale: float = 1.0
    softcap: float = 0.0
    low: int = 0
    high: int = 0
    transpose_v: bool = False
    out_dtype: str = ""
    statistics: str | None = None

    def __post_init__(self) -> None:
        """The plan's fields have been checked."""


def _choose_plan(problem: AttentionProblem, pins: AttentionPlan | None) -> AttentionPlan:
    arguments = (problem, current().chip, current().lnc, pins)
    planned = plan_attention(*arguments)
    return tuned(
        "attention", (problem, pins), planned, lambda: [p for p, _ in legal_plans(*arguments)]
    )


def _launch(
    call: AttentionCall, plan: AttentionPlan, out_dtype: str, statistics: str | None
) -> tuple[Array, ...]:
    problem = call.problem
    record = _KernelPlan(
        **asdict(plan), scale=problem.scale, softcap=problem.softcap, low=problem.low,
        high=problem.high, transpose_v=problem.transpose_v, out_dtype=out_dtype,
        statistics=statistics, lag=pipeline_lag(current().chip, blocking(plan).step),
    )  # fmt: skip
    kernel = load("nki_kernels.kernels.attention.forward:attention_kernel")
    options = (call.bias, call.mask_bytes, call.q_ids, call.k_ids, call.sinks)
    results = kernel(call.q, call.k, call.v, *options, record)
    if statistics == "lse":
        return results[0], results[1].reshape(call.q.shape[:3])
    return tuple(results) if statistics else (results,)


def _folded(call: AttentionCall) -> AttentionCall | None:
    """The same work with an axis of q merged into the next, if no option tells them apart."""
    problem = call.problem
    shapes = [x.shape for x in (call.bias, call.mask) if x is not None]
    if call.sinks is not None or any(shape[1] > 1 for shape in shapes):
        return None
    shapes += [x.shape for x in (call.q_ids, call.k_ids) if x is not None]
    if problem.batch > 1 and all(shape[0] == 1 for shape in shapes):
        # Short heads are loaded several at a time, and now from any batch entries.
        q, k, v = (x.reshape(1, -1, *x.shape[2:]) for x in (call.q, call.k, call.v))
        return replace(call, q=q, k=k, v=v)
    are_alike = not (problem.is_banded or problem.has_segments or any(s[2] > 1 for s in shapes))
    if are_alike and problem.group > 1 and problem.queries % PARTITIONS:
        # A group's heads share tiles, which a few queries each would leave mostly empty.
        q = call.q.reshape(problem.batch, problem.kv_heads, -1, problem.dim)
        return replace(call, q=q, band=Band())
    return None


def _trimmed(call: AttentionCall) -> AttentionCall:
    """The call without the keys that no query sees. A window's slices then have one shape."""
    problem = call.problem
    seen = columns_to_visit(problem.low, problem.high, 0, problem.queries, problem.keys, PARTITIONS)
    return call.part(keys=slice(*seen))


def _with_a_hidden_key(call: AttentionCall) -> AttentionCall:
    """A call with no keys as one that the kernel can take, since tensors can't be empty."""
    problem = call.problem
    heads = (problem.batch, problem.kv_heads)
    return replace(
        call,
        k=np.zeros_like(call.k, shape=(*heads, 1, problem.dim)),
        v=np.zeros_like(call.v, shape=(*heads, 1, problem.v_dim)),
        band=Band(1, 0),
        bias=None,
        mask=None,
        q_ids=None,
        k_ids=None,
        transpose_v=False,
    )
