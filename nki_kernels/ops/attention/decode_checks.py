"""Checks of the queries, the lengths and the mask of `decode_attention`."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.core.op import Call
from nki_kernels.ops.attention import cache, options

MAX_TOKENS = 16
MAX_HEADS = 1024


def check_operands(given: Mapping[str, Any]) -> dict[str, Any]:
    """q, and the arguments of the cache."""
    q = checks.array("q", given["q"])
    checks.rank("q", q, "batch", "heads", "new tokens", "dim")
    batch, heads, tokens, dim = q.shape
    if tokens > MAX_TOKENS:
        raise ValueError(
            f"q has {tokens} new tokens, and decode takes at most {MAX_TOKENS}: "
            "use nk.attention with causal=True, or nk.varlen_attention"
        )
    options.check_dim("q", dim)
    arguments = cache.check_cache(given, batch, q.dtype)
    _, kv_heads, _, k_dim = cache.by_head(arguments["k_cache"].shape, arguments["cache_layout"])
    if k_dim != dim:
        raise ValueError(
            f"k_cache has a head dim of {k_dim} and q {dim}: give them the same head dim"
        )
    options.check_heads(heads, kv_heads, f"(batch, heads, new tokens, dim), {cache.axes_of(given)}")
    return {"q": q} | arguments


def check_keys(
    given: Mapping[str, Any], arguments: Mapping[str, Any], left: int | None
) -> dict[str, Any]:
    """Which keys each sequence has. No length is past `limit`."""
    batch, _, tokens, _ = arguments["q"].shape
    limit, room = arguments["capacity"], cache.room_of(arguments)
    if (most := given.get("max_length")) is not None and checks.integer(
        "max_length", most, 0
    ) < limit:
        limit, room = int(most), "max_length"
    why = f"it must be from 0 to {limit} ({room})"
    lengths = cache.check_slots(
        "lengths", given["lengths"], batch, limit, f"{why}, counting the new tokens"
    )
    starts = first = np.broadcast_to(np.int32(0), (batch,))
    if given.get("starts") is not None:
        starts = first = cache.check_slots(
            "starts", given["starts"], batch, arguments["capacity"], why
        )
    if left is not None and isinstance(lengths, np.ndarray) and isinstance(starts, np.ndarray):
        first = np.maximum(starts, lengths - tokens - left)
    return {
        "lengths": lengths,
        "starts": starts if given.get("starts") is not None or arguments["lead"] else None,
        "limit": limit,
        "block_table": cache.check_pages(arguments, first, lengths),
        "mask": _check_mask(given.get("mask"), batch, arguments),
    }


def _check_mask(value: Any, batch: int, arguments: Mapping[str, Any]) -> Array | None:
    """In a paged cache it gets an axis for the pages, along which launches are cut."""
    if value is None:
        return None
    mask, shape = checks.array("mask", value, ("bool",)), (batch, arguments["capacity"])
    if mask.shape not in (shape, (1, shape[1]), shape[1:]):
        raise ValueError(
            f"mask has shape {mask.shape}: pass a flag for each slot of each sequence, {shape}"
        )
    mask = np.broadcast_to(mask, shape)
    if (table := arguments["block_table"]) is None:
        return mask
    return mask.reshape(*table.shape, shape[1] // max(1, table.shape[1]))


def check_share(call: Call) -> None:
    """The limit on one device's share, since a mesh may divide the heads of a larger call."""
    if (heads := call.sizes["heads"]) > MAX_HEADS:
        raise ValueError(
            f"q has {heads} heads on one device: pass at most {MAX_HEADS}, or use a mesh over heads"
        )
