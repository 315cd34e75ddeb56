"""`nk.varlen_attention`, and its description."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array, Spec
from nki_kernels.core.op import Arrays, Call, Op, Planner, Work
from nki_kernels.kernels.attention.varlen_entries import Lengths
from nki_kernels.kernels.spans import ceil_div
from nki_kernels.ops.attention import cache, cases, varlen_launch, varlen_plan
from nki_kernels.ops.attention.description import GROUPS
from nki_kernels.ops.attention.merge import LOG_SUM_EXP
from nki_kernels.ops.attention.varlen_checks import check_varlen, operands
from nki_kernels.ops.attention.varlen_launch import Rows
from nki_kernels.ops.attention.varlen_plan import VarlenPlan, VarlenProblem
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.run import run_on

FEWEST_SEQUENCES = 64
"""Smaller batches are filled up with empty sequences, and so share a kernel."""
FEWEST_PAGED_KEYS = 1024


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
        cu_seqlens_k: the same for the keys. With a `block_table` only their differences count.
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
    sequences = max(
        1 << (max(call.cu_seqlens_q.shape[0] - 1, 1) - 1).bit_length(), FEWEST_SEQUENCES
    )
    names = ("cu_seqlens_q", "cu_seqlens_k")
    call = call.given(
        **{name: cache.padded(call.arguments[name], (sequences + 1,)) for name in names}
    )
    if (table := call.block_table) is None:
        return call
    most, entries = call.max_seqlen_k, table.shape[1]
    if isinstance(table, np.ndarray):
        pages, _, page_size, _ = cache.by_head(call.k.shape, call.cache_layout)
        most = max(most, min(FEWEST_PAGED_KEYS, pages * page_size))
        entries = ceil_div(most, page_size)
    table = cache.padded(table[:, :entries], (sequences, entries))
    return call.given(block_table=table, max_seqlen_k=most)


def _with_a_hidden_key(call: Call) -> Call:
    """A kernel takes no empty tensor, yet the sinks still decide `lse`."""
    heads = call.sizes["kv_heads"]
    k, v = (call.zeros((1, heads, call.sizes[dim]), call.q.dtype) for dim in ("dim", "v_dim"))
    unused = dict.fromkeys(("block_table", "k_scale", "v_scale", "seed", "q_codes", "k_codes"))
    empty = {"cu_seqlens_k": np.zeros_like(call.cu_seqlens_k), "max_seqlen_k": 1, "dropout": 0.0}
    return call.given(k=k, v=v, cache_layout="NHD", **unused, **empty)


def _problem(call: Call) -> VarlenProblem:
    keys = call.k.shape[0] if call.block_table is None else call.max_seqlen_k
    longest = max(call.max_seqlen_q, 1), call.max_seqlen_k
    return varlen_launch.problem_of(
        call, (1, call.q.shape[0], keys), longest, (call.left, call.right)
    )


def _launch(call: Call, plan: VarlenPlan) -> Arrays:
    given = call.cu_seqlens_q, call.cu_seqlens_k
    on_host = varlen_launch.can_read(*given)
    cu_q, cu_k = (_even(call)[n] if isinstance(x, Spec) else x for n, x in enumerate(given))
    is_paged = call.block_table is not None
    lengths = Lengths(cu_q[None], cu_k[None], None, None, None, None, is_paged)
    k, v = (Rows(x if is_paged else x[None], call.cache_layout) for x in (call.k, call.v))
    return varlen_launch.launch(call, plan, Rows(call.q[None], "NHD"), k, v, lengths, on_host)


def _even(call: Call) -> tuple[np.ndarray, np.ndarray]:
    """What stands for lengths that have no values: as few sequences as their bounds allow."""
    count, keys = np.arange(call.cu_seqlens_q.shape[0]), call.max_seqlen_k
    tokens = call.q.shape[0]
    each = min(call.max_seqlen_q, max(keys, ceil_div(tokens, count[-1] or 1)))
    cu_q = (count * each).clip(max=tokens)
    cu_k = (count * keys).clip(max=call.k.shape[0] if call.block_table is None else 2**31 - 1)
    return cu_q.astype(np.int32), cu_k.astype(np.int32)


def _work(call: Call) -> Work:
    """Only the scores in the band count, and the keys that are in use."""
    given = call.cu_seqlens_q, call.cu_seqlens_k
    bounds: tuple[Any, Any] = given if varlen_launch.can_read(*given) else _even(call)
    queries, keys = (np.diff(x).astype(np.int64) for x in bounds)
    each = np.repeat(keys, queries)
    own = np.arange(len(each)) + np.repeat(keys - bounds[0][1:], queries)
    left, right = (2**32 if side is None else min(side, 2**32) for side in (call.left, call.right))
    pairs = int(((own + right + 1).clip(0, each) - (own - left).clip(0, each)).sum())
    used = int(np.minimum(keys, queries + left)[queries > 0].sum())
    sizes, dims = call.sizes, call.sizes["dim"] + call.sizes["v_dim"]
    nbytes = used * sizes["kv_heads"] * call.k.dtype.itemsize
    nbytes += call.q.shape[0] * sizes["heads"] * call.q.dtype.itemsize
    return Work(2 * pairs * sizes["heads"] * dims, call.q.dtype.name, nbytes * dims)


VARLEN_ATTENTION = Op(
    function=varlen_attention,
    operands=operands,
    results=lambda arguments: {"out": ("queries", "heads", "v_dim"), "lse": ("heads", "queries")},
    groups=GROUPS,
    reduction=LOG_SUM_EXP,
    mesh=("heads",),
    cuts=[{"heads": 1}],
    gathered=("pages",),
    on_host=("cu_seqlens_q", "cu_seqlens_k", "block_table", "k_scale", "v_scale"),
    work=_work,
    simplified=_simplified,
    plans=Planner(_problem, varlen_plan.plans),
    launch=_launch,
    schema=(
        "(Tensor q, Tensor k, Tensor v, Tensor cu_seqlens_q, Tensor cu_seqlens_k, "
        "Tensor? sinks=None, Tensor? seed=None, Tensor? block_table=None, Tensor? k_scale=None, "
        "Tensor? v_scale=None, SymInt? left=None, SymInt? right=None, SymInt? max_seqlen_q=None, "
        "SymInt? max_seqlen_k=None, float? scale=None, float? softcap=None, float dropout=0.0, "
        'str cache_layout="HND") -> (Tensor, Tensor)'
    ),
    autocast=True,
    cases=cases.VARLEN,
)
