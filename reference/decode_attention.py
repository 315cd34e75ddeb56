"""Decoding as causal attention over the keys that each sequence has in its cache."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .append_kv import by_head
from .attention import attention, attention_tolerance


def decode_attention(
    q: np.ndarray, k_cache: np.ndarray, v_cache: np.ndarray, lengths: Any, **options: Any
) -> Any:
    """The result in float64. `options` are those of the cache, and those of `attention`."""
    return _by_sequence(attention, q, k_cache, v_cache, lengths, **options)


def decode_attention_tolerance(
    q: np.ndarray, k_cache: np.ndarray, v_cache: np.ndarray, lengths: Any, **options: Any
) -> Any:
    """The absolute error allowed in each element: that of `attention` on the same keys."""
    return _by_sequence(attention_tolerance, q, k_cache, v_cache, lengths, **options)


def _by_sequence(
    function: Callable[..., Any],
    q: np.ndarray,
    k_cache: np.ndarray,
    v_cache: np.ndarray,
    lengths: Any,
    *,
    starts: Any = None,
    mask: Any = None,
    max_length: int | None = None,
    block_table: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    cache_layout: str = "HND",
    window: Any = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Apply `function` to the slots that each sequence's tokens see."""
    if cache_layout == "NHD":
        k_cache, v_cache = k_cache.swapaxes(1, 2), v_cache.swapaxes(1, 2)
    out, lse = np.empty((*q.shape[:3], v_cache.shape[3])), np.empty(q.shape[:3])
    left = window[0] if isinstance(window, tuple | list) else window and window - 1
    for sequence, length in enumerate(np.asarray(lengths).tolist()):
        row = slice(sequence, sequence + 1)
        first = 0 if left is None else max(0, length - q.shape[2] - left)
        if starts is not None:
            first = min(length, max(first, int(starts[sequence])))
        if block_table is None:
            k, v = k_cache[row, :, first:length], v_cache[row, :, first:length]
        else:
            entries, slots = np.divmod(np.arange(first, length), max(1, k_cache.shape[2]))
            pages = np.asarray(block_table)[sequence, entries]
            k, v = (cache[pages, :, slots].swapaxes(0, 1)[None] for cache in (k_cache, v_cache))
        if k.itemsize == 1:
            k, v = k.astype(np.float64) * by_head(k_scale), v.astype(np.float64) * by_head(v_scale)
        if mask is not None:
            kept = np.broadcast_to(mask, (len(q), np.shape(mask)[-1]))[sequence, first:length]
            k, v = (np.where(kept[:, None], x, x.dtype.type(0)) for x in (k, v))
            options["mask"] = kept
        out[row], lse[row] = function(
            q[row], k, v, causal=True, window=window, return_lse=True, **options
        )
    return (out, lse) if return_lse else out
