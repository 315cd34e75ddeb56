"""The launches of the backward pass on one device, for a call that has been checked."""

from collections.abc import Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nki_kernels.arrays import Array
from nki_kernels.ops.mosaic import Mosaic
from nki_kernels.plan.arithmetic import ceil_div
from nki_kernels.plan.attention_backward import (
    UNPINNED,
    AttentionBackwardPlan,
    BackwardLaunch,
    Blocking,
    launch_box,
    legal_plans,
    sinks_box,
)
from nki_kernels.plan.attention_backward_boxes import Box
from nki_kernels.plan.attention_call import ALL, AttentionCall
from nki_kernels.plan.attention_problem import AttentionProblem
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current
from nki_kernels.tuning.lookup import tuned


class Gradients(NamedTuple):
    """Each has the shape of its input. `dbias` and `dsinks` are None where there is none."""

    dq: Array
    dk: Array
    dv: Array
    dbias: Array | None = None
    dsinks: Array | None = None


class Upstream(NamedTuple):
    """What has a row for each query: the forward's results, their gradients, and `row_sums`."""

    out: Array
    lse: Array
    d_out: Array
    d_lse: Array | None
    row_sums: Array | None = None

    def part(self, *slices: slice) -> "Upstream":
        return Upstream._make(None if array is None else array[slices] for array in self)


def run_attention_backward(
    call: AttentionCall,
    *,
    out: Array,
    lse: Array,
    d_out: Array,
    d_lse: Array | None = None,
    row_sums: Array | None = None,
    grad_dtype: str | None = None,
    unrounded: Collection[str] = (),
    bias_grad: bool = True,
    pins: AttentionBackwardPlan = UNPINNED,
) -> Gradients:
    """The gradients of a checked call on one device, in as many launches as it takes.

    Those named in `unrounded` are float32, whatever `grad_dtype` says.
    """
    problem, upstream = call.problem, Upstream(out, _with_last_axis(lse), d_out, d_lse, row_sums)
    mosaics = {
        name: Mosaic(source, "float32" if name in unrounded else grad_dtype or source.dtype.name)
        for name, source in sources_of(call, bias_grad).items()
    }
    if not is_empty(problem):
        plan, box = _choose_plan(problem, "dbias" in mosaics, pins)
        dtypes = {name: mosaic.dtype for name, mosaic in mosaics.items()}
        record = _launch_record(problem, plan, box, dtypes)
        for slices in box.slices(problem, pins != UNPINNED):
            partials = _launch(call.part(*slices), upstream.part(*slices[:3]), record)
            for name, place in _places(problem, *slices).items():
                if name in mosaics:
                    mosaics[name].add(place, partials.get(name, []))
    if call.sinks is not None and lse.size:
        _add_sinks_gradient(mosaics["dsinks"], problem, call.sinks, upstream)
    return Gradients(**{name: mosaic.whole() for name, mosaic in mosaics.items()})


def run_row_sums(
    call: AttentionCall,
    *,
    lse: Array,
    d_out: Array | None,
    bias_grad: bool,
    pins: AttentionBackwardPlan,
) -> Array:
    """The first pass on one device, in the second's steps. With `d_out` it serves delta too."""
    shape = (*lse.shape, 1 if d_out is None else 2)
    sums = Mosaic(np.broadcast_to(lse.reshape(*lse.shape, 1), shape), "float32")
    plan, box = _choose_plan(call.problem, bias_grad, pins)
    record = _launch_record(call.problem, plan, box, dict.fromkeys(("dq", "dk", "dv"), "float32"))
    kernel = load("nki_kernels.kernels.attention.backward_row_sums:row_sums_kernel")
    for batch, heads, queries, keys in box.slices(call.problem, pins != UNPINNED):
        part, rows = call.part(batch, heads, queries, keys), (batch, heads, queries)
        v, d_out_part = (None, None) if d_out is None else (part.v, d_out[rows])
        sinks = part.sinks if keys.start == 0 else None
        options = (sinks, part.bias, part.mask_bytes, part.q_ids, part.k_ids)
        band = replace(record, low=part.problem.low, high=part.problem.high)
        terms = []
        if band.low <= band.high or sinks is not None:
            terms = [
                kernel(part.q, part.k, v, _with_last_axis(lse[rows]), d_out_part, *options, band)
            ]
        sums.add((*rows, ALL), terms)
    return sums.whole()


def sources_of(call: AttentionCall, bias_grad: bool) -> dict[str, Array]:
    """The inputs whose gradients are wanted, by the gradients' names."""
    inputs = (call.q, call.k, call.v, call.bias if bias_grad else None, call.sinks)
    return {name: x for name, x in zip(Gradients._fields, inputs, strict=True) if x is not None}


def is_empty(problem: AttentionProblem) -> bool:
    return problem.batch * problem.heads * problem.queries * problem.keys == 0


def _with_last_axis(lse: Array) -> Array:
    return lse if lse.ndim == 4 else lse.reshape(*lse.shape, 1)


def _choose_plan(
    problem: AttentionProblem, bias_grad: bool, pins: AttentionBackwardPlan
) -> tuple[Blocking, Box]:
    plans = legal_plans(problem, current().chip, current().lnc, bias_grad, pins)
    plan = tuned("attention_backward", (problem, bias_grad, pins), plans[0], lambda: plans)
    return plan, launch_box(problem, plan, current().chip, current().lnc, bias_grad)


def _launch_record(
    problem: AttentionProblem, plan: Blocking, box: Box, dtypes: dict[str, str]
) -> BackwardLaunch:
    """What every launch is told. A gradient that is still to be summed leaves it as float32."""
    has_all_keys = box.keys == problem.keys
    has_all_queries = box.queries == problem.queries and box.heads >= problem.group
    dbias_dtype = dtypes.get("dbias", "")
    scores = (problem.batch, problem.heads, problem.queries, problem.keys)
    return BackwardLaunch(
        block=plan.block,
        resident=plan.resident,
        split_queries=plan.split_queries,
        stack=plan.stack,
        scale=problem.scale,
        softcap=problem.softcap,
        low=problem.low,
        high=problem.high,
        transpose_v=problem.transpose_v,
        dq_dtype=dtypes["dq"] if has_all_keys else "float32",
        dk_dtype=dtypes["dk"] if has_all_queries else "float32",
        dv_dtype=dtypes["dv"] if has_all_queries else "float32",
        dbias_dtype="float32" if dbias_dtype and problem.bias_shape != scores else dbias_dtype,
    )


def _launch(
    call: AttentionCall, upstream: Upstream, record: BackwardLaunch
) -> dict[str, list[Array]]:
    """The partials of dq, dk, dv and dbias from one launch: none, if no query sees a key."""
    problem = call.problem
    if problem.low > problem.high:
        return {}
    kernel = load("nki_kernels.kernels.attention.backward:attention_backward_kernel")
    options = (call.bias, call.mask_bytes, call.q_ids, call.k_ids)
    record = replace(record, low=problem.low, high=problem.high)
    dq, dk, dv, *dbias = kernel(call.q, call.k, call.v, *upstream, *options, record)
    by_core = [parts[core] for parts in dbias for core in range(parts.shape[0])]
    return {"dq": [dq], "dk": [dk], "dv": [dv], "dbias": by_core}


def _places(
    problem: AttentionProblem, batch: slice, heads: slice, queries: slice, keys: slice
) -> dict[str, tuple[slice, ...]]:
    """Where a launch's dq, dk, dv and dbias belong."""
    kv_heads = slice(heads.start // problem.group, ceil_div(heads.stop, problem.group))
    dk = (batch, kv_heads, keys, ALL)
    dv = (batch, kv_heads, ALL, keys) if problem.transpose_v else dk
    dq, dbias = (batch, heads, queries, ALL), (batch, heads, queries, keys)
    return {"dq": dq, "dk": dk, "dv": dv, "dbias": dbias}


def _add_sinks_gradient(
    dsinks: Mosaic, problem: AttentionProblem, sinks: Array, upstream: Upstream
) -> None:
    kernel = load("nki_kernels.kernels.attention.backward_sinks:sinks_gradient_kernel")
    rows = replace(problem, kv_heads=problem.heads, keys=1, low=1 - problem.queries, high=0)
    box = sinks_box(rows, current().lnc)
    has_all_rows = (box.batch, box.queries) == (problem.batch, problem.queries)
    dtype = dsinks.dtype if has_all_rows else "float32"
    for batch, heads, queries, _ in box.slices(rows):
        partial = kernel(*upstream.part(batch, heads, queries), sinks[heads], dtype)
        dsinks.add((heads,), [partial.reshape(-1)])
