"""A matmul for the rows of each group, in float64, and the error allowed: that of each matmul."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .matmul import matmul, matmul_tolerance


def group_rows(group_sizes: Any) -> list[slice]:
    stops = np.cumsum(group_sizes, dtype=np.int64).tolist()
    return [slice(start, stop) for start, stop in zip([0, *stops], stops, strict=False)]


def grouped_matmul(a: np.ndarray, b: np.ndarray, group_sizes: Any, **options: Any) -> np.ndarray:
    """What `nk.grouped_matmul` computes, before its one rounding."""
    return _by_group(matmul, a, b, group_sizes, **options)


def grouped_matmul_tolerance(
    a: np.ndarray, b: np.ndarray, group_sizes: Any, *, chip_errors: bool = True, **options: Any
) -> np.ndarray:
    """The error allowed in each element. Rows past the last group are exactly 0."""
    return _by_group(
        partial(matmul_tolerance, chip_errors=chip_errors), a, b, group_sizes, **options
    )


def _by_group(
    function: Callable[..., np.ndarray], a: np.ndarray, b: Any, group_sizes: Any, **options: Any
) -> np.ndarray:
    out = np.zeros((len(a), b.shape[1 if options.get("transpose_b") else 2]))
    by_row = (
        ["residual", "scale"] if np.shape(options.get("scale", 1)) == (len(a), 1) else ["residual"]
    )
    names = [name for name in ("scale", "bias", "residual") if np.ndim(options.get(name, 0))]
    for group, rows in enumerate(group_rows(group_sizes)):
        terms = {
            name: options[name][rows]
            if name in by_row
            else np.broadcast_to(options[name], (len(group_sizes), out.shape[1]))[group]
            for name in names
        }
        out[rows] = function(a[rows], b[group], **options | terms)
    return out
