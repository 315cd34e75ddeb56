"""`left[rows].T @ right[rows]` for the rows of each group, in float64, and the error allowed."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from .grouped_matmul import group_rows
from .matmul import matmul, matmul_tolerance


def grouped_outer(left: np.ndarray, right: np.ndarray, group_sizes: Any, **_: Any) -> np.ndarray:
    """What `nk.grouped_outer` computes, before its one rounding."""
    return _by_group(matmul, left, right, group_sizes)


def grouped_outer_tolerance(
    left: np.ndarray, right: np.ndarray, group_sizes: Any, **options: Any
) -> np.ndarray:
    """That of each group's matmul. A group without rows is exactly 0."""
    return _by_group(partial(matmul_tolerance, **options), left, right, group_sizes)


def _by_group(
    function: Callable[..., np.ndarray], left: np.ndarray, right: np.ndarray, group_sizes: Any
) -> np.ndarray:
    out = np.zeros((len(group_sizes), left.shape[1], right.shape[1]))
    for group, rows in enumerate(group_rows(group_sizes)):
        if rows.stop > rows.start:
            out[group] = function(left[rows], right[rows], transpose_a=True)
    return out
