"""`nk.attention_backward`: validate, plan, launch."""

import functools
from collections.abc import Collection
from dataclasses import replace
from typing import Any, NamedTuple

from nki_kernels.arrays import Array, as_dtype
from nki_kernels.ops import checks
from nki_kernels.ops.attention_call import check_attention
from nki_kernels.ops.mosaic import Mosaic
from nki_kernels.plan.attention import AttentionPlan
from nki_kernels.plan.attention_backward import (
    UNPINNED,
    AttentionBackwardPlan,
    BackwardLaunch,
    Blocking,
    Box,
    launch_box,
    legal_plans,
    sinks_box,
)
from nki_kernels.plan.attention_call import ALL, AttentionCall
from nki_kernels.plan.attention_problem import AttentionProblem, Band
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.launches import note_work
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.attention import sharded_attention_backward
from nki_kernels.sharding.mesh import Mesh, check_mesh
from nki_kernels.tuning.lookup import tuned


class Gradients(NamedTuple):
    """Each has the shape of its input. `dbias` and `dsinks` are None where there is none."""

    dq: Array
    dk: Array
    dv: Array
    dbias: Array | None = None
    dsinks: Array | None = None


class _Upstream(NamedTuple):
    """The forward pass's results and their gradients: everything that has a row for each query."""

    out: Array
    lse: Array
    d_out: Array
    d_lse: Array | None

    def part(self, *slices: slice) -> tuple[Array | None, ...]:
        return tuple(None if array is None else array[slices] for array in self)


def attention_backward(
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    d_out: Array,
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
    d_lse: Array | None = None,
    bias_grad: bool = True,
    grad_dtype: Any = None,
    plan: AttentionBackwardPlan | AttentionPlan | None = None,
    mesh: Mesh | None = None,
) -> Gradients:
    """The gradients of `attention`, recomputed from `lse`. They repeat bit for bit.

    Args:
        q, k, v: as given to `attention`, and so are the options from `scale` to `transpose_v`.
        out, lse: what `attention` returned with `return_lse=True`. If k and v are a slice of the
            keys, pass those of the whole rows: dq is then this slice's share, and dk and dv final.
        d_out: the gradient of `out`, with its shape and q's dtype.
        d_lse: the float32 gradient of `lse`, if the loss depends on it.
        bias_grad: False leaves out dbias, which a bias that only masks doesn't need.
        grad_dtype: the dtype of every gradient, if not that of its input. With "float32",
            partial gradients can be added up before they are rounded.
        plan: an `AttentionBackwardPlan` with the fields to pin. The forward's `AttentionPlan` is
            taken too, so that one set of options serves both calls, and pins nothing here.
        mesh: devices to share the work, over "batch", "heads" and "keys".
    """
    call = check_attention(
        q, k, v, scale=scale, causal=causal, window=window, softcap=softcap, bias=bias, mask=mask,
        segment_ids=segment_ids, sinks=sinks, transpose_v=transpose_v,
    )  # fmt: skip
    problem = call.problem
    upstream = _check_upstream(problem, out, lse, d_out, d_lse)
    bias_grad = checks.flag("bias_grad", bias_grad) and call.bias is not None
    if grad_dtype is not None:
        grad_dtype = checks.dtype_name("grad_dtype", grad_dtype, checks.FLOATS)
    if not isinstance(plan, AttentionBackwardPlan | AttentionPlan | None):
        raise TypeError(
            f"plan={plan!r} is not a plan for this op: pass an nk.AttentionBackwardPlan"
        )
    pins = plan if isinstance(plan, AttentionBackwardPlan) else UNPINNED
    check_mesh(mesh, "attention")

    _note_work(call, upstream, bias_grad, grad_dtype)
    run = functools.partial(run_attention_backward, bias_grad=bias_grad, pins=pins)
    arguments = {**upstream._asdict(), "grad_dtype": grad_dtype}
    if mesh is None or _is_empty(problem):
        gradients = run(call, **arguments)
    else:
        parts = sharded_attention_backward(run, call, mesh, bias_grad=bias_grad, **arguments)
        gradients = Gradients(**parts)
    if gradients.dbias is None:
        return gradients
    return gradients._replace(dbias=gradients.dbias.reshape(checks.array("bias", bias).shape))


def run_attention_backward(
    call: AttentionCall,
    *,
    out: Array,
    lse: Array,
    d_out: Array,
    d_lse: Array | None = None,
    grad_dtype: str | None = None,
    unrounded: Collection[str] = (),
    bias_grad: bool = True,
    pins: AttentionBackwardPlan = UNPINNED,
) -> Gradients:
    """The gradients of a checked call on one device, in as many launches as it takes.

    Those named in `unrounded` are float32, whatever `grad_dtype` says.
    """
    problem, upstream = call.problem, _Upstream(out, lse, d_out, d_lse)
    mosaics = {
        name: Mosaic(source, "float32" if name in unrounded else grad_dtype or source.dtype.name)
        for name, source in _sources(call, bias_grad).items()
    }
    if not _is_empty(problem):
        plan = _choose_plan(problem, "dbias" in mosaics, pins)
        box = launch_box(problem, plan, current().chip, current().lnc, "dbias" in mosaics)
        dtypes = {name: mosaic.dtype for name, mosaic in mosaics.items()}
        record = _launch_record(problem, plan, box, dtypes)
        for slices in box.slices(problem):
            partials = _launch(call.part(*slices), upstream.part(*slices[:3]), record)
            for name, place in _places(problem, *slices).items():
                if name in mosaics:
                    mosaics[name].add(place, partials.get(name, []))
    if call.sinks is not None and lse.size:
        _add_sinks_gradient(mosaics["dsinks"], problem, call.sinks, upstream)
    return Gradients(**{name: mosaic.whole() for name, mosaic in mosaics.items()})


def _sources(call: AttentionCall, bias_grad: bool) -> dict[str, Array]:
    """The inputs whose gradients are wanted, by the gradients' names."""
    inputs = (call.q, call.k, call.v, call.bias if bias_grad else None, call.sinks)
    return {name: x for name, x in zip(Gradients._fields, inputs, strict=True) if x is not None}


def _check_upstream(
    problem: AttentionProblem, out: Any, lse: Any, d_out: Any, d_lse: Any
) -> _Upstream:
    def check(name: str, value: Any, dtypes: set[str], *last_axis: int) -> Array:
        if value is None:
            raise TypeError(
                f"{name} is None: get out and lse from attention(..., return_lse=True), "
                "and pass the gradient of out as d_out"
            )
        array, shape = checks.array(name, value, sorted(dtypes)), (*rows, *last_axis)
        if tuple(array.shape) != shape:
            axes = "batch, heads, queries" + ", v's dim" * len(last_axis)
            raise ValueError(f"{name} has shape {tuple(array.shape)}: pass ({axes}), {shape}")
        return array

    rows = (problem.batch, problem.heads, problem.queries)
    return _Upstream(
        check("out", out, {problem.dtype, "float32"}, problem.v_dim),
        check("lse", lse, {"float32"}),
        check("d_out", d_out, {problem.dtype}, problem.v_dim),
        None if d_lse is None else check("d_lse", d_lse, {"float32"}),
    )


def _note_work(
    call: AttentionCall, upstream: _Upstream, bias_grad: bool, grad_dtype: str | None
) -> None:
    """Five matmuls within the band, and every operand and gradient moved once."""
    problem = call.problem
    pairs = problem.batch * problem.heads * problem.visible_pairs
    moved = call.nbytes + sum(array.nbytes for array in upstream if array is not None)
    for source in _sources(call, bias_grad).values():
        moved += source.size * as_dtype(grad_dtype or source.dtype).itemsize
    flops = 2 * pairs * (3 * problem.dim + 2 * problem.v_dim)
    note_work(flops=flops, hbm_bytes=moved, dtype=problem.dtype)


def _is_empty(problem: AttentionProblem) -> bool:
    return problem.batch * problem.heads * problem.queries * problem.keys == 0


def _choose_plan(
    problem: AttentionProblem, bias_grad: bool, pins: AttentionBackwardPlan
) -> Blocking:
    plans = legal_plans(problem, current().chip, current().lnc, bias_grad, pins)
    return tuned("attention_backward", (problem, bias_grad, pins), plans[0], lambda: plans)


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
    call: AttentionCall, upstream: tuple[Array | None, ...], record: BackwardLaunch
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
    kv_heads = slice(heads.start // problem.group, -(-heads.stop // problem.group))
    dk = (batch, kv_heads, keys, ALL)
    dv = (batch, kv_heads, ALL, keys) if problem.transpose_v else dk
    dq, dbias = (batch, heads, queries, ALL), (batch, heads, queries, keys)
    return {"dq": dq, "dk": dk, "dv": dv, "dbias": dbias}


def _add_sinks_gradient(
    dsinks: Mosaic, problem: AttentionProblem, sinks: Array, upstream: _Upstream
) -> None:
    kernel = load("nki_kernels.kernels.attention.backward_sinks:sinks_gradient_kernel")
    rows = replace(problem, kv_heads=problem.heads, keys=1)
    box = sinks_box(rows, current().lnc)
    has_all_rows = (box.batch, box.queries) == (problem.batch, problem.queries)
    dtype = dsinks.dtype if has_all_rows else "float32"
    for batch, heads, queries, _ in box.slices(rows):
        partial = kernel(*upstream.part(batch, heads, queries), sinks[heads], dtype)
        dsinks.add((heads,), [partial.reshape(-1)])
