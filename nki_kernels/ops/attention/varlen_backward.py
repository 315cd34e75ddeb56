"""`nk.varlen_attention_backward`, and its description."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from nki_kernels.arrays import Array
from nki_kernels.core.axes import Axes
from nki_kernels.core.op import Arrays, Call, Op, Priced
from nki_kernels.core.run import run
from nki_kernels.ops.attention import (
    backward_launch,
    cases,
    varlen_backward_launch,
    varlen_backward_plan,
    varlen_description,
)
from nki_kernels.ops.attention.backward_checks import check_plan, check_upstream, gradient_dtypes
from nki_kernels.ops.attention.backward_plan import AttentionBackwardPlan
from nki_kernels.ops.attention.description import GROUPS
from nki_kernels.ops.attention.dropout import require_seed
from nki_kernels.ops.attention.varlen_backward_plan import RaggedPlan
from nki_kernels.ops.attention.varlen_checks import MAX_UNREAD_SEQUENCES, check_varlen, operands
from nki_kernels.ops.attention.varlen_plan import VarlenPlan
from nki_kernels.ops.rows.sums import SUM
from nki_kernels.runtime.settings import current, using
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.run import run_on

BY_TOKEN = ("q", "k", "v", "out", "d_out")


class VarlenGradients(NamedTuple):
    """Each has the shape of its input. `dsinks` is None where there are no sinks."""

    dq: Array
    dk: Array
    dv: Array
    dsinks: Array | None = None


def varlen_attention_backward(
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    d_out: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    *,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: int | tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    d_lse: Array | None = None,
    grad_dtype: Any = None,
    plan: AttentionBackwardPlan | VarlenPlan | Mapping[str, Any] | None = None,
    mesh: Mesh | int | None = None,
) -> VarlenGradients:
    """The gradients of `varlen_attention` on packed keys. They repeat bit for bit.

    The time follows the lengths, which are read at run time: a new batch needs no new kernel.
    The rows after the last sequence get zeros, and count for nothing, whatever they hold.

    Args:
        q, k, v: as given to `varlen_attention`, and so are the arguments up to `seed`.
        out, lse: what it returned with `return_lse=True`.
        d_out: the gradient of `out`, with its shape and q's dtype.
        d_lse: the float32 gradient of `lse`, if the loss depends on it.
        grad_dtype: the dtype of every gradient, if not that of its input.
        plan: an `AttentionBackwardPlan` or a dict, which may pin `block`, `stack`,
            `transposed_sums` and `max_instructions`. The forward's plan pins nothing here.
        mesh: devices to share the heads.
    """
    call = _call(locals())
    with using(max_instructions=call.pins.max_instructions):
        return VarlenGradients(**run_on(mesh, call))


def _call(given: Mapping[str, Any]) -> Call:
    arguments = check_varlen(given)
    require_seed(arguments["dropout"], given.get("seed"))
    tokens, heads, _ = arguments["q"].shape
    out = {"tokens": tokens, "heads": heads, "v's dim": arguments["v"].shape[2]}
    arguments |= check_upstream(given, arguments, out, {"heads": heads, "tokens": tokens})
    dim = max(arguments[name].shape[2] for name in "qv")
    count, most = max(tokens, arguments["k"].shape[0]), varlen_backward_plan.most_rows(dim)
    if count > most:
        raise ValueError(f"there are {count:,} tokens: at this head dim pass at most {most:,}")
    pins = check_plan(given["plan"], VarlenPlan)
    for name in varlen_backward_plan.foreign_pins(pins):
        raise ValueError(f"plan has {name}, which only attention_backward takes: leave it unpinned")
    dtypes = gradient_dtypes(arguments, ("q", "k", "v", "sinks"), given["grad_dtype"])
    return Call(VARLEN_ATTENTION_BACKWARD, arguments, dtypes, pins)


def _operands(arguments: Mapping[str, Any]) -> Axes:
    out, lse = varlen_description.RESULTS.values()
    return {**operands(arguments), "out": out, "lse": lse, "d_out": out, "d_lse": lse}


def _plan(call: Call) -> Priced:
    if 0 in (call.q.size, call.k.size):
        return Priced(None, 0, 0)
    problem, settings = varlen_description.problem(call), current()
    return varlen_backward_plan.priced(problem, settings.chip, settings.lnc, call.pins)


def _launch(call: Call, plan: RaggedPlan | None) -> Arrays:
    if plan is None:
        return _sinks_gradient(call) if call.q.size else {}
    if call.cu_seqlens_q.shape[0] - 1 > MAX_UNREAD_SEQUENCES:
        parts = [run(part) for part in _by_sequences(call)]
        made = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    else:
        lengths = varlen_description.lengths_of(varlen_description.bucketed(call))
        made = varlen_backward_launch.launch(_as_a_batch(call), plan, lengths, BY_TOKEN)
    return made | _sinks_gradient(call)


def _as_a_batch(call: Call) -> Call:
    arrays = {name: call.arguments[name] for name in (*BY_TOKEN, "lse", "d_lse")}
    return call.given(**{name: x[None] for name, x in arrays.items() if x is not None})


def _sinks_gradient(call: Call) -> Arrays:
    end = varlen_description.lengths_of(call).cu_seqlens_q[:, -1:]
    places = np.arange(call.q.shape[0], dtype=np.int32)
    spare = _as_a_batch(call).given(out_layout="NHD", places=places, end=end)
    return backward_launch.sinks_gradient(spare)


def _by_sequences(call: Call) -> Iterator[Call]:
    """Parts with as many sequences as a kernel can hold the lengths of. The host can read these."""
    count = len(call.cu_seqlens_q) - 1
    for first in range(0, count, MAX_UNREAD_SEQUENCES):
        spans, bounds, last = {}, {}, first + MAX_UNREAD_SEQUENCES
        for axis, name, tokens in (("queries", "q", call.q), ("keys", "k", call.k)):
            some = call.arguments[f"cu_seqlens_{name}"][first : last + 1]
            spans[axis] = slice(some[0], some[-1] if last < count else tokens.shape[0])
            bounds[f"cu_seqlens_{name}"] = some - some[0]
        arrays = {
            name: call.arguments[name][tuple(spans.get(str(axis), slice(None)) for axis in axes)]
            for name, axes in _operands(call.arguments).items()
            if name in call.operands
        }
        yield call.given(**arrays | bounds).part({}, without=("dsinks",))


VARLEN_ATTENTION_BACKWARD = Op(
    function=varlen_attention_backward,
    operands=_operands,
    results=lambda arguments: {x: operands(arguments)[x[1:]] for x in VarlenGradients._fields},
    groups=GROUPS,
    reduction=SUM,
    mesh=("heads",),
    cuts=[{"heads": 1}],
    on_host=("cu_seqlens_q", "cu_seqlens_k"),
    work=lambda call: backward_launch.work(call, varlen_description.pairs_and_keys(call)[0]),
    plans=_plan,
    launch=_launch,
    schema=(
        "(Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor d_out, Tensor cu_seqlens_q, "
        "Tensor cu_seqlens_k, Tensor? d_lse=None, Tensor? sinks=None, Tensor? seed=None, "
        "SymInt? left=None, SymInt? right=None, SymInt? max_seqlen_q=None, "
        "SymInt? max_seqlen_k=None, float? scale=None, float? softcap=None, float dropout=0.0) "
        "-> (Tensor, Tensor, Tensor, Tensor)"
    ),
    cases=cases.VARLEN_BACKWARD,
)
