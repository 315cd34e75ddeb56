"""`activation(a @ b0) @ b1` in float64, and the error allowed around it."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from .matmul import SUMMATION_ERROR as SUMMATION_ERROR
from .matmul import matmul, matmul_tolerance
from .rounding import overflowed, sum_error, with_rounding

MIDDLE_AT_ONCE = 2**19
"""Elements of `a @ b0`, which may be far larger than the operands and the result."""


def matmul_chain(
    a: np.ndarray,
    b0: np.ndarray,
    b1: np.ndarray,
    *,
    activation: str | None = None,
    mesh: Any = None,
) -> np.ndarray:
    """Neither the middle nor the result is rounded, but the middle may overflow."""
    rows, out = np.atleast_2d(a), np.zeros(())
    for first, second in _panels(rows, b0, b1):
        with np.errstate(all="ignore"):
            middle = overflowed(matmul(rows, first, activation=activation), a.dtype)
            out = out + matmul(middle, second)
    return out[..., 0, :] if a.ndim == 1 else out


def matmul_chain_tolerance(
    a: np.ndarray,
    b0: np.ndarray,
    b1: np.ndarray,
    *,
    activation: str | None = None,
    mesh: Any = None,
    chip_errors: bool = True,
) -> np.ndarray:
    """The error of one matmul in the middle, carried through b1, and that of a second matmul."""
    rows, terms = np.atleast_2d(a), b1.shape[-2] + 1
    out = error = np.zeros(())
    with np.errstate(all="ignore"):
        for first, second in _panels(rows, b0, b1):
            middle = matmul(rows, first, activation=activation)
            off = matmul_tolerance(
                rows, first, activation=activation, expected=middle, chip_errors=chip_errors
            )
            out = out + matmul(middle, second)
            error = error + matmul(off + sum_error(terms, abs(middle) + off, 0), np.abs(second))
        error = with_rounding(error + sum_error(terms, 0, out), out, a.dtype)
    return error[..., 0, :] if a.ndim == 1 else error


def _panels(
    a: np.ndarray, b0: np.ndarray, b1: np.ndarray
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The weights, for some columns of the middle at a time."""
    rows = math.prod(np.broadcast_shapes(a.shape[:-2], b0.shape[:-2])) * a.shape[-2]
    step = max(MIDDLE_AT_ONCE // max(rows, 1), min(b0.shape[-2], b1.shape[-1]), 1)
    for start in range(0, max(b0.shape[-1], 1), step):
        yield b0[..., start : start + step], b1[..., start : start + step, :]
