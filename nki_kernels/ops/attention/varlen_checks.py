"""Checks of the arguments of `varlen_attention`, which its backward pass shares."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.core.axes import Axes
from nki_kernels.kernels.attention.varlen_entries import MAX_KEYS
from nki_kernels.ops.attention import cache, options
from nki_kernels.ops.attention.dropout import TERMS, check_dropout

MAX_UNREAD_SEQUENCES = 2048
"""A kernel that builds its own table holds all the lengths on each partition."""


def operands(arguments: Mapping[str, Any]) -> Axes:
    """Only heads can be cut, since the lengths count along all the tokens."""
    slots: tuple[str, ...] = ("keys", "kv_heads")
    if arguments.get("block_table") is not None:
        slots = cache.cache_axes(arguments)["k_cache"][:3]  # type: ignore[assignment]
    return {
        "q": ("queries", "heads", "dim"),
        "k": (*slots, "dim"),
        "v": (*slots, "v_dim"),
        "cu_seqlens_q": ("bounds",),
        "cu_seqlens_k": ("bounds",),
        "block_table": ("sequences", "entries"),
        "sinks": ("heads",),
        "k_scale": ("kv_heads",),
        "v_scale": ("kv_heads",),
        "seed": (1, "heads", TERMS),
        "q_codes": (TERMS, "queries"),
        "k_codes": (TERMS, "keys"),
    }


def check_varlen(given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments, checked and in one form.

    `causal` and `window` become `left` and `right`: the keys that a query sees before and after
    its own, or None. `max_seqlen_q` and `max_seqlen_k` are rounded up to one of a few values.
    """
    q = checks.array("q", given["q"])
    checks.rank("q", q, "tokens", "heads", "dim")
    options.check_dim("q", q.shape[2])
    cu_q, cu_k = _check_bounds(given["cu_seqlens_q"], given["cu_seqlens_k"])
    is_paged = given.get("block_table") is not None
    keys = _check_pool(given, q, cu_q.shape[0] - 1) if is_paged else _check_packed(given, q)
    k, room = keys["k"], keys.pop("capacity")
    if k.shape[-1] != q.shape[2]:
        raise ValueError(f"k has shape {k.shape} and q {q.shape}: give them the same head dim")
    kv_heads = k.shape[1 if keys["cache_layout"] == "HND" else -2]
    layout = "(tokens, heads, dim)" + f", {cache.axes_of(given)}" * is_paged
    options.check_heads(q.shape[1], kv_heads, layout)
    if (tokens := max(q.shape[0], room)) >= MAX_KEYS:
        raise ValueError(f"there are {tokens:,} tokens: pass fewer than {MAX_KEYS:,} in a call")
    left, right = options.check_window(given.get("window"))
    right = 0 if checks.flag("causal", given.get("causal", False)) else right
    q_lengths = _check_lengths("cu_seqlens_q", cu_q, q.shape[0], "q")
    k_lengths = _check_lengths("cu_seqlens_k", cu_k, 2**31 - 1 if is_paged else room, "k")
    most_q = _check_longest("max_seqlen_q", given.get("max_seqlen_q"), q_lengths)
    most_k = _check_longest("max_seqlen_k", given.get("max_seqlen_k"), k_lengths)
    if most_k is None and k_lengths is not None:
        most_k = _rounded_up(int(k_lengths.max(initial=0)))
    if is_paged:
        keys["block_table"] = _check_pages(keys, room, q_lengths, k_lengths, left)
    # A table that the host holds can be widened, so its width needn't choose the kernel.
    if isinstance(keys["block_table"], np.ndarray) and most_k is not None:
        room = max(room, min(k.size // max(k.shape[-1] * kv_heads, 1), MAX_KEYS // 2))
    heads_first = q[None].transpose(0, 2, 1, 3)
    return {
        "q": q,
        **keys,
        "cu_seqlens_q": cu_q if q_lengths is None else cu_q.astype(np.int32),
        "cu_seqlens_k": cu_k if k_lengths is None else cu_k.astype(np.int32),
        "max_seqlen_q": min(most_q or q.shape[0], q.shape[0]),
        "max_seqlen_k": min(most_k or room, room),
        "left": left,
        "right": right,
        **options.check_scoring(given, heads_first),
        **check_dropout(given, heads_first, 0 if is_paged else room),
    }


def _check_bounds(cu_q: Any, cu_k: Any) -> tuple[Array, Array]:
    cu_q, cu_k = cache.integers("cu_seqlens_q", cu_q), cache.integers("cu_seqlens_k", cu_k)
    if cu_q.ndim != 1 or cu_q.size == 0 or cu_q.shape != cu_k.shape:
        raise ValueError(
            f"cu_seqlens_q has shape {cu_q.shape} and cu_seqlens_k {cu_k.shape}: "
            "pass both as (sequences + 1,), a 0 and then where each sequence ends"
        )
    is_read = isinstance(cu_q, np.ndarray) and isinstance(cu_k, np.ndarray)
    if not is_read and cu_q.size - 1 > MAX_UNREAD_SEQUENCES:
        raise ValueError(
            f"there are {cu_q.size - 1:,} sequences whose lengths the host can't read: "
            f"pass at most {MAX_UNREAD_SEQUENCES:,} in a call"
        )
    return cu_q, cu_k


def _check_packed(given: Mapping[str, Any], q: Array) -> dict[str, Any]:
    k, v = checks.array("k", given["k"]), checks.array("v", given["v"])
    checks.same_dtype(q=q, k=k, v=v)
    for name, array in (("k", k), ("v", v)):
        if array.ndim != 3:
            raise ValueError(
                f"{name} has shape {array.shape}: reshape it to (tokens, kv_heads, dim), "
                "or pass a block_table if it is a pool of pages"
            )
    if k.shape[:2] != v.shape[:2]:
        raise ValueError(
            f"v has shape {v.shape} and k {k.shape}: give them the same tokens and heads"
        )
    options.check_dim("v", v.shape[2])
    unused = dict.fromkeys(("block_table", "k_scale", "v_scale"))
    for name in unused:
        if given.get(name) is not None:
            raise ValueError(
                f"{name} is for a paged fp8 cache: pass its block_table, or leave it out"
            )
    checks.choice("cache_layout", given.get("cache_layout", "HND"), ("HND", "NHD"))
    return {"k": k, "v": v, "cache_layout": "NHD", "capacity": k.shape[0]} | unused


def _check_pool(given: Mapping[str, Any], q: Array, sequences: int) -> dict[str, Any]:
    if given.get("dropout"):
        raise ValueError("dropout is for training, which takes no cache: leave block_table out")
    pool = cache.check_cache(given, sequences, q.dtype, names=("k", "v"))
    del pool["lead"]
    return {name.removesuffix("_cache"): value for name, value in pool.items()}


def _check_lengths(name: str, bounds: Array, most: int, whose: str) -> np.ndarray | None:
    """Each sequence's length, if the host can read them."""
    if not isinstance(bounds, np.ndarray):
        return None
    if bounds[0] != 0:
        raise ValueError(
            f"{name} starts at {bounds[0]}: pass a 0, and then where each sequence ends"
        )
    for index in np.flatnonzero(bounds[1:] < bounds[:-1])[:1]:
        raise ValueError(
            f"{name} falls from {bounds[index]} to {bounds[index + 1]} at index {index + 1}: "
            "pass cumulative lengths, which never decrease"
        )
    if int(bounds[-1]) > most:
        raise ValueError(f"{name} ends at {bounds[-1]}, past the {most:,} tokens of {whose}")
    return np.diff(bounds.astype(np.int64))


def _check_longest(name: str, value: Any, lengths: np.ndarray | None) -> int | None:
    if value is None:
        return None
    most = checks.integer(name, value, 0)
    if lengths is not None and lengths.max(initial=0) > most:
        raise ValueError(
            f"{name} is {most}, but sequence {lengths.argmax()} has {lengths.max()} tokens: "
            "raise it, or leave it out"
        )
    return _rounded_up(most)


def _check_pages(
    keys: Mapping[str, Any],
    room: int,
    q_lengths: np.ndarray | None,
    k_lengths: np.ndarray | None,
    left: int | None,
) -> Array:
    """Only the entries of keys that some query sees have to name a page."""
    pool, first, stop = {**keys, "k_cache": keys["k"]}, None, None
    if k_lengths is not None and k_lengths.max(initial=0) > room:
        raise ValueError(
            f"cu_seqlens_k gives sequence {k_lengths.argmax()} {k_lengths.max()} keys, and it has "
            f"room for {room} ({cache.room_of(pool)}): list more pages"
        )
    if q_lengths is not None and k_lengths is not None:
        stop = k_lengths * (q_lengths > 0)
        first = (k_lengths - q_lengths - min(room if left is None else left, room)).clip(min=0)
    return cache.check_pages(pool, first, stop)


def _rounded_up(count: int) -> int:
    """To a power of two, or above 4,096 also to one and a half times one."""
    power = 1 << (max(count, 1) - 1).bit_length()
    return 3 * power // 4 if 4096 < count <= 3 * power // 4 else power
