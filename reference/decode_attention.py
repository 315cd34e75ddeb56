"""Decoding as causal attention over the keys that each sequence has in its cache."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .attention import attention, attention_tolerance


def decode_attention(
    q: np.ndarray, k_cache: np.ndarray, v_cache: np.ndarray, lengths: Any, **options: Any
) -> Any:
    """The result in float64. `options` are `block_table`, and those of `attention`."""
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
    block_table: Any = None,
    window: Any = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Apply `function` to the slots that each sequence's tokens see."""
    out, lse = np.empty((*q.shape[:3], v_cache.shape[3])), np.empty(q.shape[:3])
    left = window[0] if isinstance(window, tuple | list) else window and window - 1
    for sequence, length in enumerate(np.asarray(lengths).tolist()):
        row = slice(sequence, sequence + 1)
        first = 0 if left is None else max(0, length - q.shape[2] - left)
        if block_table is None:
            k, v = k_cache[row, :, first:length], v_cache[row, :, first:length]
        else:
            entries, slots = np.divmod(np.arange(first, length), max(1, k_cache.shape[2]))
            pages = np.asarray(block_table)[sequence, entries]
            k, v = (cache[pages, :, slots].swapaxes(0, 1)[None] for cache in (k_cache, v_cache))
        out[row], lse[row] = function(
            q[row], k, v, causal=True, window=window, return_lse=True, **options
        )
    return (out, lse) if return_lse else out
