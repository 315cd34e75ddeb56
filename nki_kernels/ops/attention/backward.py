"""`nk.attention_backward`, and its description."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.chips import PARTITIONS
from nki_kernels.core.axes import Axes, in_layout
from nki_kernels.core.op import Arrays, Call, Op, Planner, Work
from nki_kernels.ops.attention import (
    backward_launch,
    backward_plan,
    backward_skipping,
    cases,
    description,
)
from nki_kernels.ops.attention.backward_checks import check_plan, check_upstream, gradient_dtypes
from nki_kernels.ops.attention.backward_plan import AttentionBackwardPlan
from nki_kernels.ops.attention.dropout import require_seed
from nki_kernels.ops.attention.forward_plan import AttentionPlan
from nki_kernels.ops.attention.options import check_attention
from nki_kernels.ops.attention.problem import AttentionProblem, Band
from nki_kernels.ops.attention.spans import as_masks, check_spans
from nki_kernels.ops.rows.sums import SUM
from nki_kernels.runtime.settings import using
from nki_kernels.sharding.mesh import Mesh, check_mesh
from nki_kernels.sharding.run import run_on


class Gradients(NamedTuple):
    """Each has the shape of its input. `dbias` and `dsinks` are None where there is none."""

    dq: Array
    dk: Array
    dv: Array
    dbias: Array | None = None
    dsinks: Array | None = None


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
    sorted_segments: bool = False,
    key_spans: Array | None = None,
    query_offset: int | Array | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    transpose_v: bool = False,
    out_layout: str = "HND",
    d_lse: Array | None = None,
    bias_grad: bool = True,
    grad_dtype: Any = None,
    renormalize: bool | None = None,
    plan: AttentionBackwardPlan | AttentionPlan | Mapping[str, Any] | None = None,
    mesh: Mesh | int | None = None,
) -> Gradients:
    """The gradients of `attention`, recomputed from `lse`. They repeat bit for bit.

    Args:
        q, k, v: as given to `attention`, and so are the options from `scale` to `out_layout`.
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
    call = _call(locals())
    if renormalize is not None:
        renormalize = checks.flag("renormalize", renormalize)
    check_mesh(mesh, ATTENTION_BACKWARD)
    if 0 in call.sizes.values():
        results = backward_launch.without_scores(call)
    else:
        with using(max_instructions=call.pins.max_instructions):
            call = call.given(**_row_sums(call, renormalize, mesh))
            results = run_on(mesh, backward_skipping.chosen(call, mesh))
    if "dbias" in results:
        results["dbias"] = results["dbias"].reshape(checks.array("bias", bias).shape)
    return Gradients(**results)


def _call(given: Mapping[str, Any]) -> Call:
    arguments = check_attention(given)
    arguments |= check_spans(given, arguments)
    require_seed(arguments["dropout"], given.get("seed"))
    rows = dict(zip(description.ROWS, arguments["q"].shape, strict=False))
    v_dim = arguments["v"].shape[2 if arguments["transpose_v"] else 3]
    is_row_stats = getattr(given["lse"], "shape", ())[3:] == (2,)
    out = dict(in_layout((*rows.items(), ("v's dim", v_dim)), arguments["out_layout"]))
    arguments |= check_upstream(given, arguments, out, rows, is_row_stats)
    arguments["bias_grad"] = checks.flag("bias_grad", given.get("bias_grad", True))
    arguments["bias_grad"] &= arguments["bias"] is not None
    inputs = ["q", "k", "v", *["bias"] * arguments["bias_grad"], "sinks"]
    dtypes = gradient_dtypes(arguments, inputs, given.get("grad_dtype"))
    return Call(ATTENTION_BACKWARD, arguments, dtypes, check_plan(given.get("plan"), AttentionPlan))


def _row_sums(call: Call, renormalize: bool | None, mesh: Mesh | int | None) -> Arrays:
    """The rows' sums, where they matter. A 16-bit call under a bias needs only the weights'."""
    d_out = call.d_out if renormalize or call.q.dtype.name == "float32" else None
    if renormalize is False or call.lse.ndim == 4 or (d_out is None and call.bias is None):
        return {}
    arguments = as_masks(call.arguments) | {"out": None, "d_out": d_out, "d_lse": None}
    return run_on(mesh, Call(call.op, arguments, {"row_sums": "float32"}, call.pins))


def _operands(arguments: Mapping[str, Any]) -> Axes:
    return {**description.operands(arguments), **backward_launch.upstream_axes(arguments)}


def _results(arguments: Mapping[str, Any]) -> Axes:
    """The gradients. Without `out` the call is the first pass, which makes only the rows' sums."""
    axes = description.operands(arguments)
    if arguments.get("out") is None:
        return {"row_sums": (*description.ROWS, 1 if arguments["d_out"] is None else 2)}
    return {name: axes[name[1:]] for name in Gradients._fields}


def _work(call: Call) -> Work | None:
    """The first pass only repeats some of it."""
    pairs = call.problem.batch * call.problem.visible_pairs
    return None if call.out is None else backward_launch.work(call, pairs)


ATTENTION_BACKWARD = Op(
    function=attention_backward,
    operands=_operands,
    results=_results,
    groups=description.GROUPS,
    positions=description.POSITIONS,
    reduction=SUM,
    mesh=description.MESH,
    cuts=[{"batch": 1}, {"heads": 1}, {"keys": PARTITIONS, "queries": PARTITIONS}],
    work=_work,
    plans=Planner(AttentionProblem.of, backward_plan.plans),
    launch=backward_launch.launch,
    schema=(
        "(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse=None, "
        "Tensor? bias=None, Tensor? mask=None, Tensor? segment_ids=None, Tensor? sinks=None, "
        "SymInt? low=None, SymInt? high=None, float? scale=None, float? softcap=None, "
        "bool bias_grad=False, Tensor? seed=None, float dropout=0.0, "
        "Tensor? key_spans=None, Tensor? query_offset=None, bool sorted_segments=False, "
        'str out_layout="HND") '
        "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    ),
    on_host=("key_spans", "query_offset"),
    cases=cases.BACKWARD,
)
