"""`nk.decode_attention`, and its description."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.chips import PARTITIONS
from nki_kernels.core.axes import Axes, Spans
from nki_kernels.core.op import Call, Op, Planner, Positions, Work
from nki_kernels.core.partition import split
from nki_kernels.kernels.spans import ceil_div, round_up
from nki_kernels.ops.attention import cache, cases, decode_checks, decode_plan
from nki_kernels.ops.attention.decode_launch import launch
from nki_kernels.ops.attention.decode_problem import (
    MAX_SEQUENCES,
    DecodePins,
    bucket,
    longest,
    slots_a_key,
)
from nki_kernels.ops.attention.description import GROUPS, MESH
from nki_kernels.ops.attention.merge import LOG_SUM_EXP, row_results
from nki_kernels.ops.attention.options import check_scoring, check_window
from nki_kernels.sharding.run import run_on

_ROWS = ("batch", "heads", "tokens")
_LATER_ARGUMENTS = (
    "Tensor? starts=None, Tensor? mask=None, Tensor? k_scale=None, Tensor? v_scale=None, "
    'str cache_layout="HND"'
)


def decode_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    lengths: Array,
    *,
    starts: Array | None = None,
    mask: Array | None = None,
    max_length: int | None = None,
    block_table: Array | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    cache_layout: str = "HND",
    scale: float | None = None,
    window: int | tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    splits: int | None = None,
    return_lse: bool = False,
    mesh: Any = None,
) -> Any:
    """Attention of 1 to 16 new tokens of each sequence over its KV cache.

    The new tokens are the last of their sequence, are in the cache already, and are causal among
    themselves. A slot or table entry that no token sees may hold anything, NaN included.

    Args:
        q: (batch, heads, new tokens, dim), in bfloat16, float16 or float32.
        k_cache: (batch, kv_heads, capacity, dim), or with a `block_table`
            (pages, kv_heads, page_size, dim). It has q's dtype, or is fp8. A view is not copied.
        v_cache: like `k_cache`, with any head dim.
        lengths: (batch,) integers: the keys of each sequence, counting the new tokens. They are
            read at run time, so one compiled kernel serves a whole bucket of them.
        starts: (batch,) integers: each sequence's first key. The slots before it are skipped.
        mask: (batch, capacity) booleans. False hides a key, which is still read.
        max_length: what no length exceeds, for when the host can't read them.
        block_table: (batch, pages a sequence) integers: each sequence's pages, in order.
        k_scale: a number, or one for each key head. An fp8 cache holds `k / k_scale`.
        v_scale: the same for the values.
        cache_layout: "HND" as above, or "NHD" if the caches have slots before heads.
        scale: what the products are multiplied by; `dim ** -0.5` by default.
        window: a token sees its own key and the `window - 1` before it. Of a pair
            (left, right) only `left` matters, since no token sees a later one.
        softcap: scores become `softcap * tanh(scores / softcap)`.
        sinks: (heads,) scores that join each softmax's denominator.
        splits: how many parts the keys are cut into. The planner chooses by default.
        return_lse: also return the float32 log-sum-exp, (batch, heads, new tokens).
        mesh: devices to shard the batch, heads or keys over.

    Returns:
        (batch, heads, new tokens, V's dim) in q's dtype, or that and `lse`. A token that sees no
        key gets zeros, and without a sink an `lse` of -inf.
    """
    results = run_on(mesh, _call(locals()))
    return (results["out"], results["lse"]) if return_lse else results["out"]


def _call(given: Mapping[str, Any]) -> Call:
    """The checked call of `decode_attention`'s arguments.

    `left` counts the keys before its own that a token sees. Slot 0 holds key `first_key` of each
    sequence, while `lengths` always count from key 0.
    """
    arguments, splits = decode_checks.check_operands(given), given.get("splits")
    q, (left, _) = arguments["q"], check_window(given.get("window"))
    if left is not None and left >= cache.MAX_CAPACITY:
        left = None
    arguments |= decode_checks.check_keys(given, arguments, left) | check_scoring(given, q)
    arguments |= {"left": left, "first_key": -arguments["lead"], "row_stats": False}
    dtypes = {"out": q.dtype.name}
    if checks.flag("return_lse", given.get("return_lse", False)):
        dtypes["lse"] = "float32"
    pins = DecodePins(None if splits is None else checks.integer("splits", splits))
    return Call(DECODE_ATTENTION, arguments, dtypes, pins)


def _operands(arguments: Mapping[str, Any]) -> Axes:
    is_by_page = getattr(arguments.get("mask"), "ndim", 0) == 3
    slots = "keys" if arguments.get("block_table") is None else "slots"
    return {
        "q": (*_ROWS, "dim"),
        **cache.cache_axes(arguments),
        "lengths": ("batch",),
        "starts": ("batch",),
        "mask": ("batch", "keys", "page_size") if is_by_page else ("batch", slots),
        "sinks": ("heads",),
    }


def _shifted(call: Call, spans: Spans) -> dict[str, Any]:
    return {"first_key": call.first_key + spans["keys"].start * slots_a_key(call)}


def _reach(call: Call, spans: Spans) -> range:
    """Several sequences keep their unused slots, since leaving those out would copy the cache."""
    if len(spans["batch"]) > 1:
        return call.whole["keys"]
    filled = bucket(longest(call.part(spans)))
    return range(min(call.sizes["keys"], ceil_div(filled, slots_a_key(call))))


def _shares(call: Call, count: int) -> list[Spans]:
    """Even shares up to the longest length, as a power of two so that few shapes are compiled."""
    filled = round_up(max(1, longest(call)), PARTITIONS)
    used = min(call.sizes["keys"], 1 << (ceil_div(filled, slots_a_key(call)) - 1).bit_length())
    *cuts, last = filter(None, split(range(used), count))
    return [{"keys": cut} for cut in (*cuts, range(last.start, call.sizes["keys"]))]


def _simplified(call: Call) -> Call:
    decode_checks.check_share(call)
    if call.k_cache.size and call.sizes["keys"]:
        return call
    # A kernel takes no empty tensor, yet the sinks still decide `lse`.
    slot = (call.sizes["batch"], call.sizes["kv_heads"], 1)
    k, v = (call.zeros((*slot, call.sizes[dim]), call.q.dtype) for dim in ("dim", "v_dim"))
    absent = dict.fromkeys(("block_table", "starts", "mask", "k_scale", "v_scale"))
    empty = {"k_cache": k, "v_cache": v, "lengths": np.zeros_like(call.lengths)}
    return call.given(**absent, **empty, cache_layout="HND")


def _work(call: Call) -> Work:
    """Only the keys that some token sees count. Lengths that can't be read count as full."""
    batch, heads, tokens, dim = call.q.shape
    lengths, repeats = np.array([call.limit]), batch
    if isinstance(call.lengths, np.ndarray):
        starts = call.starts if isinstance(call.starts, np.ndarray) else 0
        lengths, repeats = np.maximum(call.lengths.astype(np.int64) - starts, 0), 1
    window, dims = call.limit if call.left is None else call.left + 1, dim + call.sizes["v_dim"]
    pairs = repeats * int(np.clip(lengths[:, None] - np.arange(tokens), 0, window).sum())
    keys = repeats * int(np.minimum(lengths, window + tokens - 1).sum())
    nbytes = keys * call.sizes["kv_heads"] * call.k_cache.dtype.itemsize
    nbytes += batch * heads * tokens * call.q.dtype.itemsize
    return Work(2 * pairs * heads * dims, call.q.dtype.name, nbytes * dims)


DECODE_ATTENTION = Op(
    function=decode_attention,
    operands=_operands,
    results=lambda arguments: row_results(_ROWS, arguments),
    groups=GROUPS,
    positions=Positions(("keys",), _shifted, _reach, _shares, once=("sinks",)),
    reduction=LOG_SUM_EXP,
    mesh=MESH,
    cuts=[{"batch": 1}, {"keys": 1}],
    longest={"batch": MAX_SEQUENCES},
    work=_work,
    simplified=_simplified,
    plans=Planner(decode_plan.problem_of, decode_plan.plans),
    launch=launch,
    gathered=("pages",),
    on_host=("lengths", "starts", "block_table", "k_scale", "v_scale"),
    schema=(
        "(Tensor q, Tensor k_cache, Tensor v_cache, Tensor lengths, Tensor? block_table=None, "
        "Tensor? sinks=None, SymInt? window=None, float? scale=None, float? softcap=None, "
        f"{_LATER_ARGUMENTS}, SymInt? max_length=None) -> (Tensor, Tensor)"
    ),
    autocast=True,
    cases=cases.DECODE,
)
BACKWARD_SCHEMA = (
    "(Tensor q, Tensor k_cache, Tensor v_cache, Tensor lengths, Tensor? block_table, "
    "Tensor? sinks, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, SymInt? window, "
    f"float? scale, float? softcap, {_LATER_ARGUMENTS}) -> (Tensor, Tensor, Tensor, Tensor)"
)
"""Only PyTorch has that op, which it puts together from `attention_backward`."""
