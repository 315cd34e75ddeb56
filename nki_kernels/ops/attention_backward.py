"""`nk.attention_backward`: validate, plan, launch."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from nki_kernels.arrays import Array, as_dtype
from nki_kernels.ops import checks
from nki_kernels.ops.attention_backward_run import (
    Gradients,
    Upstream,
    is_empty,
    run_attention_backward,
    run_row_sums,
    sources_of,
)
from nki_kernels.ops.attention_call import check_attention
from nki_kernels.plan.attention import AttentionPlan
from nki_kernels.plan.attention_backward import (
    UNPINNED,
    AttentionBackwardPlan,
)
from nki_kernels.plan.attention_call import AttentionCall
from nki_kernels.plan.attention_problem import AttentionProblem, Band
from nki_kernels.runtime.launches import note_work
from nki_kernels.sharding.attention import sharded_attention_backward, sharded_row_sums
from nki_kernels.sharding.mesh import Mesh, check_mesh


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
    renormalize: bool | None = None,
    plan: AttentionBackwardPlan | AttentionPlan | Mapping[str, Any] | None = None,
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
        renormalize: whether a first pass over the scores recovers what the rounding of `lse` and
            `out` has lost. By default it does in float32, and for `lse` alone under a bias.
        plan: an `AttentionBackwardPlan` or a dict with the fields to pin. The forward's plan is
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
    if renormalize is not None:
        renormalize = checks.flag("renormalize", renormalize)
    pins = _check_plan(plan)
    check_mesh(mesh, "attention")

    _note_work(call, upstream, bias_grad, grad_dtype)
    if renormalize is not False and upstream.lse.ndim == 3 and not is_empty(problem):
        first_pass = functools.partial(run_row_sums, bias_grad=bias_grad, pins=pins)
        upstream = _renormalized(upstream, call, first_pass, bool(renormalize), mesh)
    run = functools.partial(run_attention_backward, bias_grad=bias_grad, pins=pins)
    arguments = {**upstream._asdict(), "grad_dtype": grad_dtype}
    if mesh is None or is_empty(problem):
        gradients = run(call, **arguments)
    else:
        parts = sharded_attention_backward(run, call, mesh, bias_grad=bias_grad, **arguments)
        gradients = Gradients(**parts)
    if gradients.dbias is None:
        return gradients
    return gradients._replace(dbias=gradients.dbias.reshape(checks.array("bias", bias).shape))


def _renormalized(
    upstream: Upstream,
    call: AttentionCall,
    first_pass: Callable[..., Array],
    is_asked_for: bool,
    mesh: Mesh | None,
) -> Upstream:
    """Add the rows' sums where they matter. A 16-bit call under a bias needs only the totals."""
    d_out = upstream.d_out if is_asked_for or call.problem.dtype == "float32" else None
    if d_out is None and call.bias is None:
        return upstream
    if mesh is not None:
        first_pass = functools.partial(sharded_row_sums, first_pass, mesh=mesh)
    return upstream._replace(row_sums=first_pass(call, lse=upstream.lse, d_out=d_out))


def _check_plan(plan: Any) -> AttentionBackwardPlan:
    names = set(plan) if isinstance(plan, Mapping) else set()
    is_forwards = names <= set(vars(AttentionPlan())) and not names <= set(vars(UNPINNED))
    if is_forwards or isinstance(plan, AttentionPlan):
        return UNPINNED
    return checks.plan(plan, AttentionBackwardPlan)


def _check_upstream(
    problem: AttentionProblem, out: Any, lse: Any, d_out: Any, d_lse: Any
) -> Upstream:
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
    return Upstream(
        check("out", out, {problem.dtype, "float32"}, problem.v_dim),
        check("lse", lse, {"float32"}, *[2] * (getattr(lse, "shape", ())[3:] == (2,))),
        check("d_out", d_out, {problem.dtype}, problem.v_dim),
        None if d_lse is None else check("d_lse", d_lse, {"float32"}),
    )


def _note_work(
    call: AttentionCall, upstream: Upstream, bias_grad: bool, grad_dtype: str | None
) -> None:
    """Five matmuls within the band, and every operand and gradient moved once."""
    problem = call.problem
    pairs = problem.batch * problem.heads * problem.visible_pairs
    moved = call.nbytes + sum(array.nbytes for array in upstream if array is not None)
    for source in sources_of(call, bias_grad).values():
        moved += source.size * as_dtype(grad_dtype or source.dtype).itemsize
    flops = 2 * pairs * (3 * problem.dim + 2 * problem.v_dim)
    note_work(flops=flops, hbm_bytes=moved, dtype=problem.dtype)
