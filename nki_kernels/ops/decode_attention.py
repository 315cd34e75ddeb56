"""`nk.decode_attention`."""

from typing import Any

import numpy as np

from nki_kernels.arrays import Array
from nki_kernels.ops import attention_options, checks, decode_checks
from nki_kernels.ops.decode_launch import DecodeCall, run_decode
from nki_kernels.runtime.launches import note_work
from nki_kernels.sharding.decode import sharded_decode
from nki_kernels.sharding.mesh import check_mesh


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
    q, k_cache, v_cache = decode_checks.check_operands(q, k_cache, v_cache, block_table is not None)
    batch, heads, tokens, dim = q.shape
    left, _ = attention_options.check_window(window)
    if left is not None and left >= decode_checks.MAX_CAPACITY:
        left = None
    span = None if left is None else left + tokens
    lengths, block_table = decode_checks.check_places(lengths, block_table, batch, k_cache, span)
    scale = attention_options.check_scale(scale, dim)
    options: dict[str, Any] = {
        "block_table": block_table,
        "scale": scale,
        "left": left,
        "softcap": attention_options.check_softcap(softcap, scale),
        "sinks": attention_options.check_sinks(sinks, heads),
        "splits": None if splits is None else checks.integer("splits", splits),
    }
    return_lse = checks.flag("return_lse", return_lse)
    check_mesh(mesh, "decode_attention")
    call = DecodeCall(q, k_cache, v_cache, lengths, **options)
    _note_work(call)
    if mesh is None:
        out, lse = run_decode(call, q.dtype.name, "lse" if return_lse else None)
    else:
        out, lse = sharded_decode(_run_shard, q, k_cache, v_cache, lengths, mesh, **options)
    return (out, lse) if return_lse else out


def _run_shard(*arrays: Array, partial: bool = False, **fields: Any) -> tuple[Array, Array]:
    call = DecodeCall(*arrays, **fields)
    return (
        run_decode(call, "float32", "row_stats")
        if partial
        else run_decode(call, call.q.dtype.name, "lse")
    )


def _note_work(call: DecodeCall) -> None:
    """Only the keys that some token sees count. Lengths that can't be read count as full."""
    batch, heads, tokens, dim = call.q.shape
    kv_heads, v_dim = call.v_cache.shape[1], call.v_cache.shape[3]
    known = isinstance(call.lengths, np.ndarray)
    lengths = call.lengths.astype(np.int64) if known else np.array([call.capacity])
    repeats = 1 if known else batch
    window = call.capacity if call.left is None else call.left + 1
    pairs = np.clip(lengths[:, None] - np.arange(tokens), 0, window).sum()
    keys = np.minimum(lengths, window + tokens - 1).sum()
    rows = repeats * int(keys) * kv_heads + batch * heads * tokens
    note_work(
        flops=2 * repeats * int(pairs) * heads * (dim + v_dim),
        hbm_bytes=rows * (dim + v_dim) * call.q.dtype.itemsize,
        dtype=call.q.dtype.name,
    )
