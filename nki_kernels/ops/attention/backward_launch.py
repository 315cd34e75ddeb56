"""The launches of the backward pass: the rows' sums, the gradients, and that of the sinks."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from nki_kernels.arrays import Array
from nki_kernels.core.axes import Axes
from nki_kernels.core.op import Arrays, Call, Op, Priced, Work
from nki_kernels.core.run import run
from nki_kernels.kernels.attention.backward_records import (
    BackwardBlocking,
    BackwardLaunch,
    BiasSharing,
)
from nki_kernels.kernels.spans import ceil_div
from nki_kernels.ops.attention import backward_cost as costs
from nki_kernels.ops.attention.backward_bias import sharing
from nki_kernels.ops.attention.backward_plan import BLOCKS
from nki_kernels.ops.attention.description import ROWS
from nki_kernels.ops.attention.problem import AttentionProblem, mask_bytes
from nki_kernels.ops.rows.sums import SUM, sum_partials
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current


def upstream_axes(arguments: Mapping[str, Any]) -> Axes:
    """What has a row for each query: the forward's results, their gradients, and `row_sums`."""
    rows = ("batch", "queries", "heads") if _is_by_token(arguments) else ROWS
    return {
        "out": (*rows, "v_dim"),
        "lse": (*ROWS, 2) if arguments["lse"].ndim == 4 else ROWS,
        "d_out": (*rows, "v_dim"),
        "d_lse": ROWS,
        "row_sums": (*ROWS, 2),
    }


def _is_by_token(arguments: Mapping[str, Any]) -> bool:
    return arguments.get("out_layout") == "NHD"


def launch(call: Call, plan: BackwardBlocking) -> Arrays:
    problem = call.problem
    record = record_of(problem, plan, call.dtypes, sharing(problem, plan, current().lnc))
    record = replace(record, out_by_token=_is_by_token(call.arguments))
    options: tuple = (call.bias, mask_bytes(call.mask), call.q_ids, call.k_ids)
    options += (call.seed, call.q_codes, call.k_codes)
    is_hidden = problem.low > problem.high
    if "row_sums" in call.dtypes:
        if is_hidden and call.sinks is None:
            return {}
        kernel = load("nki_kernels.kernels.attention.backward_row_sums:row_sums_kernel")
        tensors = (call.q, call.k, None if call.d_out is None else call.v, _lse(call), call.d_out)
        return {"row_sums": kernel(*tensors, call.sinks, *options, record)}
    if is_hidden:
        return sinks_gradient(call)
    kernel = load("nki_kernels.kernels.attention.backward:attention_backward_kernel")
    dq, dk, dv, *dbias = kernel(call.q, call.k, call.v, *upstream(call), *options, record)
    results = {"dq": dq, "dk": dk, "dv": dv} | sinks_gradient(call)
    for by_core in dbias:
        terms, dtype = [by_core[core] for core in range(by_core.shape[0])], call.dtypes["dbias"]
        is_done = len(terms) == 1 and record.dbias_dtype == dtype
        results["dbias"] = terms[0] if is_done else sum_partials(terms, out_dtype=dtype)
    return results


def work(call: Call, pairs: int) -> Work:
    """Five matmuls over so many scores of each head, through the batch."""
    heads, dim, v_dim = (call.sizes[axis] for axis in ("heads", "dim", "v_dim"))
    return Work(2 * pairs * heads * (3 * dim + 2 * v_dim), call.q.dtype.name)


def without_scores(call: Call) -> Arrays:
    """The gradients of a call with an empty axis: zeros, though the sinks may still have one."""
    zeros = {name: call.zeros(result.shape, result.dtype) for name, result in call.results.items()}
    return zeros | (sinks_gradient(call) if call.lse.size else {})


def record_of(
    p: AttentionProblem, plan: BackwardBlocking, dtypes: dict[str, str], shared: BiasSharing
) -> BackwardLaunch:
    dtypes = dict.fromkeys(("dq", "dk", "dv"), "float32") | dtypes
    if "dbias" in dtypes and shared.copies > 1:
        dtypes["dbias"] = "float32"
    return BackwardLaunch(
        **vars(plan),
        scoring=p.scoring,
        band=p.band,
        transpose_v=p.transpose_v,
        dq_dtype=dtypes["dq"],
        dk_dtype=dtypes["dk"],
        dv_dtype=dtypes["dv"],
        dbias_dtype=dtypes.get("dbias"),
        sharing=shared,
    )


def _lse(call: Call) -> Array:
    return call.lse if call.lse.ndim == 4 else call.lse.reshape(*call.lse.shape, 1)


def upstream(call: Call) -> tuple[Array | None, ...]:
    return call.out, _lse(call), call.d_out, call.d_lse, call.row_sums


def sinks_gradient(call: Call) -> Arrays:
    """`dsinks`, if the call wants it. Its kernel reads no key.

    If the call has the `places` of its queries, those from its `end` on count for nothing.
    """
    if "dsinks" not in call.dtypes:
        return {}
    return run(Call(_SINKS_GRADIENT, call.arguments, {"dsinks": call.dtypes["dsinks"]}))


def _sinks_plan(call: Call) -> Priced:
    batch, heads, queries = (call.sizes[axis] for axis in ROWS)
    each = costs.SINKS_PER_HEAD + batch * ceil_div(queries, BLOCKS[0]) * costs.SINKS_PER_BLOCK
    return Priced(None, 0, ceil_div(heads, current().lnc) * each)


def _launch_sinks(call: Call, plan: None) -> Arrays:
    kernel = load("nki_kernels.kernels.attention.backward_sinks:sinks_gradient_kernel")
    spare = map(call.arguments.get, ("places", "end"))
    options = _is_by_token(call.arguments), call.dtypes["dsinks"]
    return {"dsinks": kernel(*upstream(call), call.sinks, *spare, *options)}


_SINKS_GRADIENT = Op(
    function=sinks_gradient,
    operands=lambda arguments: {
        **upstream_axes(arguments),
        "sinks": ("heads",),
        "places": ("queries",),
    },
    results=lambda _: {"dsinks": ("heads",)},
    reduction=SUM,
    cuts=[{"heads": 1}, {"batch": 1}, {"queries": BLOCKS[0]}],
    plans=_sinks_plan,
    launch=_launch_sinks,
)
