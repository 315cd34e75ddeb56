"""Writing new keys and values into copies of a KV cache."""

from typing import Any

import ml_dtypes
import numpy as np


def append_kv(
    k_cache: np.ndarray,
    v_cache: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    positions: Any,
    *,
    block_table: Any = None,
    k_scale: Any = None,
    v_scale: Any = None,
    cache_layout: str = "HND",
    **speed_only: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """The two caches in float64, with the new tokens unrounded. The arguments stay as they are."""
    results = []
    for cache, new, scale in ((k_cache, k, k_scale), (v_cache, v, v_scale)):
        new = new.astype(np.float64)
        if cache.itemsize == 1:
            largest = float(ml_dtypes.finfo(cache.dtype).max)
            new = np.clip(new / by_head(scale), -largest, largest)
        results.append(
            _written(cache.astype(np.float64), new, positions, block_table, cache_layout)
        )
    return results[0], results[1]


def append_kv_tolerance(
    k_cache: np.ndarray,
    v_cache: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    positions: Any,
    *,
    chip_errors: bool = False,
    **options: Any,
) -> tuple[np.ndarray, ...]:
    """No error, but in the new slots of an fp8 cache: half a step, and float32's division."""
    if k_cache.itemsize > 1:
        return np.zeros(k_cache.shape), np.zeros(v_cache.shape)
    kind, blank = ml_dtypes.finfo(k_cache.dtype), (np.zeros_like(k_cache), np.zeros_like(v_cache))
    bounds = []
    for new in map(np.abs, append_kv(*blank, k, v, positions, **options)):
        power = 2.0 ** np.floor(np.log2(np.maximum(new, float(kind.smallest_normal))))
        bounds.append(np.where(new > 0, power * float(kind.eps) / 2 + new * 2.0**-21, 0))
    return tuple(bounds)


def by_head(scale: Any) -> np.ndarray:
    """A cache's scale, to broadcast over (..., kv_heads, slots, dim)."""
    return np.asarray(1.0 if scale is None else scale, np.float64).reshape(-1, 1, 1)


def _written(
    cache: np.ndarray, new: np.ndarray, positions: Any, block_table: Any, layout: str
) -> np.ndarray:
    by_slot = cache if layout == "NHD" else cache.swapaxes(1, 2)
    for sequence, position in enumerate(np.asarray(positions).tolist()):
        pages, slots = sequence, position + np.arange(new.shape[2])
        if block_table is not None:
            entries, slots = np.divmod(slots, max(1, by_slot.shape[1]))
            pages = np.asarray(block_table)[sequence, entries]
        by_slot[pages, slots] = new[sequence].swapaxes(0, 1)
    return cache
