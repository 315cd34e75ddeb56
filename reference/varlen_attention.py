"""Attention within each of several sequences, whose tokens lie end to end or in pages."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .attention import attention, attention_tolerance
from .rounding import Bounds


def varlen_attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    **options: Any,
) -> Any:
    """The result in float64, with the options of `nk.varlen_attention`."""
    return _by_sequence(attention, q, k, v, cu_seqlens_q, cu_seqlens_k, **options)


def varlen_attention_tolerance(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    **options: Any,
) -> Any:
    """The absolute error allowed in each element: that of `attention` on the same sequence."""
    found = _by_sequence(attention_tolerance, q, k, v, cu_seqlens_q, cu_seqlens_k, **options)
    return (found[0].view(Bounds), found[1]) if isinstance(found, tuple) else found.view(Bounds)


def _by_sequence(
    function: Callable[..., Any],
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    cu_seqlens_q: Any,
    cu_seqlens_k: Any,
    *,
    block_table: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    cache_layout: str = "HND",
    max_seqlen_q: Any = None,
    max_seqlen_k: Any = None,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """The rows after the last sequence are one more, which has no keys."""
    cu_q, cu_k = (np.asarray(x).tolist() for x in (cu_seqlens_q, cu_seqlens_k))
    cu_q, cu_k = [*cu_q, len(q)], [*cu_k, cu_k[-1]]
    out, lse = np.empty((*q.shape[:2], v.shape[-1])), np.empty(q.shape[1::-1])
    window = options.get("window")
    left = window[0] if isinstance(window, tuple | list) else window and window - 1
    for sequence in np.flatnonzero(np.diff(cu_q)).tolist():
        rows, start, stop = slice(*cu_q[sequence : sequence + 2]), *cu_k[sequence : sequence + 2]
        first = start if left is None else max(start, stop - (rows.stop - rows.start) - left)
        if block_table is None:
            keys = [x[first:stop] for x in (k, v)]
        else:
            pages = np.asarray(block_table)[sequence : sequence + 1].ravel()
            seen = np.arange(first - start, stop - start)
            keys = [_cached(*x, cache_layout, pages, seen) for x in ((k, k_scale), (v, v_scale))]
        operands = (x.swapaxes(0, 1)[None] for x in (q[rows], *keys))
        found = function(*operands, origin=(rows.start, first), return_lse=True, **options)
        out[rows], lse[:, rows] = found[0][0].swapaxes(0, 1), found[1][0]
    return (out, lse) if return_lse else out


def _cached(
    pool: np.ndarray, scale: Any, layout: str, pages: np.ndarray, keys: np.ndarray
) -> np.ndarray:
    """(keys, heads, dim) of one sequence. Those of an fp8 pool are multiplied by their scale."""
    pool = pool.swapaxes(1, 2) if layout == "HND" else pool
    entries, slots = np.divmod(keys, max(pool.shape[1], 1))
    rows = pool[pages[entries], slots]
    if pool.itemsize > 1:
        return rows
    factor = np.float32(1 if scale is None else scale).reshape(-1, 1)
    return rows.astype(np.float64) * factor
