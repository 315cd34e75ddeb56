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
from nki_kernels.ops.attention import cases, decode_checks, decode_plan
from nki_kernels.ops.attention.decode_plan import DecodePins, DecodeProblem, filled, slots_a_key
from nki_kernels.ops.attention.description import GROUPS, MESH
from nki_kernels.ops.attention.merge import LOG_SUM_EXP, row_results
from nki_kernels.ops.attention.options import check_scoring, check_window
from nki_kernels.sharding.run import run_on

_ROWS = ("batch", "heads", "tokens")


def decode_attention(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    lengths: Array,
    *,
    block_table: Array | None = None,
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
            (pages, kv_heads, page_size, dim).
        v_cache: like `k_cache`, with any head dim.
        lengths: (batch,) integers: the keys of each sequence, counting the new tokens. They are
            read at run time, so one compiled kernel serves a whole bucket of them.
        block_table: (batch, pages a sequence) integers: each sequence's pages, in order.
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
    table, splits = given.get("block_table"), given.get("splits")
    caches = given["k_cache"], given["v_cache"]
    q, k_cache, v_cache = decode_checks.check_operands(given["q"], *caches, table is not None)
    left, _ = check_window(given.get("window"))
    if left is not None and left >= decode_plan.MAX_CAPACITY:
        left = None
    span = None if left is None else left + q.shape[2]
    lengths, table = decode_checks.check_places(given["lengths"], table, q.shape[0], k_cache, span)
    arrays = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "lengths": lengths}
    options = {"block_table": table, "left": left, "first_key": 0, "row_stats": False}
    dtypes = {"out": q.dtype.name}
    if checks.flag("return_lse", given.get("return_lse", False)):
        dtypes["lse"] = "float32"
    pins = DecodePins(None if splits is None else checks.integer("splits", splits))
    return Call(DECODE_ATTENTION, arrays | options | check_scoring(given, q), dtypes, pins)


def _operands(arguments: Mapping[str, Any]) -> Axes:
    """With a paged cache "keys" counts pages. The pool is cut by heads alone."""
    is_paged = arguments.get("block_table") is not None
    slots = ("pages", "kv_heads", "page_size") if is_paged else ("batch", "kv_heads", "keys")
    return {
        "q": (*_ROWS, "dim"),
        "k_cache": (*slots, "dim"),
        "v_cache": (*slots, "v_dim"),
        "lengths": ("batch",),
        "block_table": ("batch", "keys"),
        "sinks": ("heads",),
    }


def _shifted(call: Call, spans: Spans) -> dict[str, Any]:
    return {"first_key": call.first_key + spans["keys"].start * slots_a_key(call)}


def _reach(call: Call, spans: Spans) -> range:
    """Several sequences keep their unused slots, since leaving those out would copy the cache."""
    if len(spans["batch"]) > 1:
        return call.whole["keys"]
    return range(ceil_div(filled(call.part(spans)), slots_a_key(call)))


def _shares(call: Call, count: int) -> list[Spans]:
    """Even shares up to the longest length, as a power of two so that few shapes are compiled."""
    used = call.sizes["keys"]
    if isinstance(call.lengths, np.ndarray):
        longest = round_up(max(1, int(call.lengths.max())), PARTITIONS)
        used = min(used, 1 << (ceil_div(longest, slots_a_key(call)) - 1).bit_length())
    *cuts, last = filter(None, split(range(used), count))
    return [{"keys": cut} for cut in (*cuts, range(last.start, call.sizes["keys"]))]


def _simplified(call: Call) -> Call:
    decode_checks.check_share(call)
    if call.k_cache.size and call.sizes["keys"]:
        return call
    # A kernel takes no empty tensor, yet the sinks still decide `lse`.
    slot = (call.sizes["batch"], call.sizes["kv_heads"], 1)
    k, v = (call.zeros((*slot, call.sizes[dim]), call.q.dtype) for dim in ("dim", "v_dim"))
    return call.given(k_cache=k, v_cache=v, lengths=np.zeros_like(call.lengths), block_table=None)


def _work(call: Call) -> Work:
    """Only the keys that some token sees count. Lengths that can't be read count as full."""
    batch, heads, tokens, dim = call.q.shape
    capacity, dims = call.sizes["keys"] * slots_a_key(call), dim + call.sizes["v_dim"]
    lengths, repeats = np.array([capacity]), batch
    if isinstance(call.lengths, np.ndarray):
        lengths, repeats = call.lengths.astype(np.int64), 1
    window = capacity if call.left is None else call.left + 1
    pairs = repeats * int(np.clip(lengths[:, None] - np.arange(tokens), 0, window).sum())
    keys = repeats * int(np.minimum(lengths, window + tokens - 1).sum())
    rows = keys * call.sizes["kv_heads"] + batch * heads * tokens
    return Work(2 * pairs * heads * dims, call.q.dtype.name, rows * dims * call.q.dtype.itemsize)


DECODE_ATTENTION = Op(
    function=decode_attention,
    operands=_operands,
    results=lambda arguments: row_results(_ROWS, arguments),
    groups=GROUPS,
    positions=Positions(("keys",), _shifted, _reach, _shares, once=("sinks",)),
    reduction=LOG_SUM_EXP,
    mesh=MESH,
    cuts=[{"batch": 1}, {"keys": 1}],
    longest={"batch": decode_plan.MAX_SEQUENCES},
    work=_work,
    simplified=_simplified,
    plans=Planner(DecodeProblem.of, decode_plan.plans),
    launch=decode_plan.launch,
    schema=(
        "(Tensor q, Tensor k_cache, Tensor v_cache, Tensor lengths, Tensor? block_table=None, "
        "Tensor? sinks=None, SymInt? window=None, float? scale=None, float? softcap=None) "
        "-> (Tensor, Tensor)"
    ),
    autocast=True,
    cases=cases.DECODE,
)
BACKWARD_SCHEMA = (
    "(Tensor q, Tensor k_cache, Tensor v_cache, Tensor lengths, Tensor? block_table, "
    "Tensor? sinks, Tensor out, Tensor lse, Tensor d_out, Tensor? d_lse, SymInt? window, "
    "float? scale, float? softcap) -> (Tensor, Tensor, Tensor, Tensor)"
)
"""Only PyTorch has that op, which it puts together from `attention_backward`."""
