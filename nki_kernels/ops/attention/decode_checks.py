"""Checks of the cache, the lengths and the block table of `decode_attention`."""

from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.core.op import Call
from nki_kernels.core.split import MAX_BYTES
from nki_kernels.ops.attention import options
from nki_kernels.ops.attention.decode_plan import MAX_CAPACITY, MAX_HEADS, MAX_TOKENS


def check_operands(q: Any, k_cache: Any, v_cache: Any, paged: bool) -> tuple[Array, Array, Array]:
    q = checks.array("q", q)
    k_cache, v_cache = checks.array("k_cache", k_cache), checks.array("v_cache", v_cache)
    checks.same_dtype(q=q, k_cache=k_cache, v_cache=v_cache)
    checks.rank("q", q, "batch", "heads", "new tokens", "dim")
    axes = ("pages", "kv_heads", "page_size") if paged else ("batch", "kv_heads", "capacity")
    checks.rank("k_cache", k_cache, *axes, "dim")
    checks.rank("v_cache", v_cache, *axes, "dim")
    batch, heads, tokens, dim = q.shape
    if k_cache.shape[:3] != v_cache.shape[:3]:
        raise ValueError(
            f"v_cache has shape {v_cache.shape} and k_cache {k_cache.shape}: "
            f"give them the same {', '.join(axes)}"
        )
    if k_cache.shape[3] != dim:
        raise ValueError(
            f"k_cache has shape {k_cache.shape} and q {q.shape}: give them the same head dim"
        )
    if not paged and k_cache.shape[0] != batch:
        raise ValueError(
            f"k_cache has shape {k_cache.shape} and q {q.shape}: give them the same batch, "
            "or pass a block_table if the cache is paged"
        )
    if tokens > MAX_TOKENS:
        raise ValueError(
            f"q has {tokens} new tokens, and decode takes at most {MAX_TOKENS}: "
            "use nk.attention with causal=True"
        )
    options.check_heads(heads, k_cache.shape[1])
    options.check_dim("q", dim)
    options.check_dim("v_cache", v_cache.shape[3])
    return q, k_cache, v_cache


def check_places(
    lengths: Any, block_table: Any, batch: int, k_cache: Array, span: int | None
) -> tuple[Array, Array | None]:
    """`lengths` and `block_table` as int32. The new tokens see the last `span` keys, or all."""
    lengths = _integers("lengths", lengths)
    if lengths.shape != (batch,):
        raise ValueError(
            f"lengths has shape {lengths.shape}: pass one for each sequence, ({batch},)"
        )
    table, capacity, room = None, k_cache.shape[2], "the cache's capacity"
    if block_table is not None:
        table = _integers("block_table", block_table)
        if table.ndim != 2 or table.shape[0] != batch:
            raise ValueError(
                f"block_table has shape {table.shape}: pass a row of pages for each sequence, "
                f"({batch}, pages a sequence)"
            )
        room = f"block_table's {table.shape[1]} pages of {capacity} slots"
        capacity *= table.shape[1]
    if capacity > MAX_CAPACITY:
        raise ValueError(
            f"a sequence has {capacity} slots ({room}): slice it to at most {MAX_CAPACITY}"
        )
    if isinstance(lengths, np.ndarray):
        _check_lengths(lengths, capacity, room)
        lengths = lengths.astype(np.int32)
    if isinstance(table, np.ndarray):
        if isinstance(lengths, np.ndarray):
            _check_pages(table, lengths, k_cache.shape[0], k_cache.shape[2], span)
        table = table.astype(np.int32)
    return lengths, table


def _integers(name: str, value: Any) -> Array:
    """An array of any integers. One whose values the host can't read has to be int32 already."""
    if isinstance(value, list | tuple) and not value:
        return np.zeros(0, np.int32)
    value = checks.array(name, value, options.INTEGERS)
    return value if isinstance(value, np.ndarray) else checks.array(name, value, ["int32"])


def check_share(call: Call) -> None:
    """The limits on one device's share, since a mesh may divide the heads of a larger call."""
    if (heads := call.sizes["heads"]) > MAX_HEADS:
        raise ValueError(
            f"q has {heads} heads on one device: pass at most {MAX_HEADS}, or use a mesh over heads"
        )
    for name, pool in (("k_cache", call.k_cache), ("v_cache", call.v_cache)):
        if call.block_table is not None and pool.nbytes > MAX_BYTES:
            raise ValueError(
                f"{name} is a pool of {pool.nbytes / 2**30:.1f} GiB on one device, and a gather "
                "reaches less than 4 GiB: keep a pool for each layer, or use a mesh over heads"
            )


def _check_lengths(lengths: np.ndarray, capacity: int, room: str) -> None:
    for sequence, length in enumerate(lengths.tolist()):
        if not 0 <= length <= capacity:
            raise ValueError(
                f"lengths[{sequence}] is {length}, outside the cache: it must be from 0 to "
                f"{capacity} ({room}), counting the new tokens"
            )


def _check_pages(
    table: np.ndarray, lengths: np.ndarray, pages: int, page_size: int, span: int | None
) -> None:
    """Only entries that hold a key which some token sees have to name a page."""
    starts = np.arange(table.shape[1]) * page_size
    used = starts < lengths[:, None]
    if span is not None:
        used &= starts + page_size > lengths[:, None] - span
    wrong = np.argwhere(used & ((table < 0) | (table >= pages)))
    if len(wrong):
        sequence, entry = wrong[0]
        raise ValueError(
            f"block_table[{sequence}, {entry}] is {table[sequence, entry]}, outside the cache's "
            f"{pages} pages, yet lengths[{sequence}] = {lengths[sequence]} uses that entry: "
            f"list a page from 0 to {pages - 1}"
        )
