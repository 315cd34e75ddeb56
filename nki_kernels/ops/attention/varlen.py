"""`nk.varlen_attention`, and its description."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.core.op import Arrays, Call, Op, Planner, Work
from nki_kernels.kernels.spans import ceil_div
from nki_kernels.ops.attention import cache, cases, varlen_description, varlen_launch, varlen_plan
from nki_kernels.ops.attention.description import GROUPS
from nki_kernels.ops.attention.merge import LOG_SUM_EXP
from nki_kernels.ops.attention.varlen_backward import VARLEN_ATTENTION_BACKWARD
from nki_kernels.ops.attention.varlen_checks import check_varlen, operands
from nki_kernels.ops.attention.varlen_launch import Rows
from nki_kernels.ops.attention.varlen_plan import VarlenPlan
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.run import run_on

FEWEST_PAGED_KEYS = 2048


def varlen_attention(
    q: Array,
    k: Array,
    v: Array,
    cu_seqlens_q: Array,
    cu_seqlens_k: Array,
    *,
    block_table: Array | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: int | tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    dropout: float = 0.0,
    seed: int | Array | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    cache_layout: str = "HND",
    return_lse: bool = False,
    out_dtype: Any = None,
    plan: VarlenPlan | dict[str, int] | None = None,
    mesh: Mesh | int | None = None,
) -> Any:
    """`attention` within each of several sequences, whose tokens lie end to end.

    The time follows the lengths, which are read at run time: a new batch needs no new kernel.
    The options that aren't listed here mean what they do in `attention`, for each sequence.

    Args:
        q: (tokens, heads, dim).
        k: (tokens, kv_heads, dim), or with a `block_table` a pool of pages, which may be fp8.
        v: like k, with any head dim.
        cu_seqlens_q: (sequences + 1,) integers: a 0, and then where each sequence's queries end.
        cu_seqlens_k: the same for the keys. With a `block_table` they only give the lengths.
        block_table: (sequences, pages a sequence) integers: each sequence's pages, in order.
        max_seqlen_q: a bound on a sequence's queries.
        max_seqlen_k: one on its keys. It keeps the kernel small if the lengths are on a device.
        k_scale: an fp8 pool holds k / k_scale. A number, or one for each key head.
        v_scale: the same for v.
        cache_layout: "HND" for pools of (pages, kv_heads, page_size, dim), or "NHD" for
            (pages, page_size, kv_heads, dim).
        plan: a `VarlenPlan`, or a dict, with the fields to pin.
        mesh: devices to share the heads.

    Returns:
        (tokens, heads, v_dim), or that and a float32 lse of (heads, tokens). A row with no key,
        as those after the last sequence are, has zeros, and an lse of -inf or of its sink.
    """
    results = run_on(mesh, _call(locals()))
    return (results["out"], results["lse"]) if return_lse else results["out"]


def _call(given: Mapping[str, Any]) -> Call:
    arguments = check_varlen(given)
    out_dtype = arguments["q"].dtype if given["out_dtype"] is None else given["out_dtype"]
    dtypes = {"out": checks.dtype_name("out_dtype", out_dtype, checks.FLOATS)}
    if checks.flag("return_lse", given["return_lse"]):
        dtypes["lse"] = "float32"
    return Call(VARLEN_ATTENTION, arguments, dtypes, checks.plan(given["plan"], VarlenPlan))


def _simplified(call: Call) -> Call:
    """The lengths and the block table in one of a few shapes, so that batches share a kernel."""
    if 0 in (call.k.size, call.max_seqlen_k):
        call = _with_a_hidden_key(call)
    call = varlen_description.bucketed(call)
    if (table := call.block_table) is None:
        return call
    most, entries = call.max_seqlen_k, table.shape[1]
    if isinstance(table, np.ndarray):
        pages, _, page_size, _ = cache.by_head(call.k.shape, call.cache_layout)
        most = max(most, min(FEWEST_PAGED_KEYS, pages * page_size))
        entries = ceil_div(most, page_size)
    if (rows := call.cu_seqlens_q.shape[0] - 1) * entries > cache.MAX_INDEX:
        raise ValueError(
            f"block_table, filled up to {rows:,} sequences of {entries:,} pages, has over "
            f"{cache.MAX_INDEX:,} entries: use larger pages, or pass fewer sequences in a call"
        )
    table = cache.padded(table[:, :entries], (rows, entries))
    return call.given(block_table=table, max_seqlen_k=most)


def _with_a_hidden_key(call: Call) -> Call:
    """A kernel takes no empty tensor, yet the sinks still decide `lse`."""
    heads = call.sizes["kv_heads"]
    k, v = (call.zeros((1, heads, call.sizes[dim]), call.q.dtype) for dim in ("dim", "v_dim"))
    unused = dict.fromkeys(("block_table", "k_scale", "v_scale", "seed", "q_codes", "k_codes"))
    empty = {"cu_seqlens_k": np.zeros_like(call.cu_seqlens_k), "max_seqlen_k": 1, "dropout": 0.0}
    return call.given(k=k, v=v, cache_layout="NHD", **unused, **empty)


def _launch(call: Call, plan: VarlenPlan) -> Arrays:
    on_host = varlen_launch.can_read(call.cu_seqlens_q, call.cu_seqlens_k)
    lengths = varlen_description.lengths_of(call)
    k, v = (Rows(x if lengths.is_paged else x[None], call.cache_layout) for x in (call.k, call.v))
    return varlen_launch.launch(call, plan, Rows(call.q[None], "NHD"), k, v, lengths, on_host)


def _work(call: Call) -> Work:
    """Only the scores in the band count, and the keys that are in use."""
    pairs, used = varlen_description.pairs_and_keys(call)
    sizes, dims = call.sizes, call.sizes["dim"] + call.sizes["v_dim"]
    nbytes = used * sizes["kv_heads"] * call.k.dtype.itemsize
    nbytes += call.q.shape[0] * sizes["heads"] * call.q.dtype.itemsize
    return Work(2 * pairs * sizes["heads"] * dims, call.q.dtype.name, nbytes * dims)


VARLEN_ATTENTION = Op(
    function=varlen_attention,
    operands=operands,
    results=lambda arguments: varlen_description.RESULTS,
    groups=GROUPS,
    reduction=LOG_SUM_EXP,
    mesh=("heads",),
    cuts=[{"heads": 1}],
    gathered=("pages",),
    on_host=("cu_seqlens_q", "cu_seqlens_k", "block_table", "k_scale", "v_scale"),
    work=_work,
    simplified=_simplified,
    plans=Planner(varlen_description.problem, varlen_plan.plans),
    launch=_launch,
    schema=(
        "(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, "
        "Tensor? sinks=None, Tensor? seed=None, Tensor? block_table=None, Tensor? k_scale=None, "
        "Tensor? v_scale=None, SymInt? left=None, SymInt? right=None, SymInt? max_seqlen_q=None, "
        "SymInt? max_seqlen_k=None, float? scale=None, float? softcap=None, float dropout=0.0, "
        'str cache_layout="HND") -> (Tensor, Tensor)'
    ),
    autocast=True,
    backward=VARLEN_ATTENTION_BACKWARD,
    cases=cases.VARLEN,
)
