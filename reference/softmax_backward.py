"""The gradient through a softmax in float64."""

from typing import Any

import numpy as np

from .elementwise import elementwise
from .rounding import ROUNDOFF, sum_error, underflow, with_rounding


def softmax_backward(out: np.ndarray, d_out: np.ndarray, *, mesh: Any = None) -> np.ndarray:
    """`out * (d_out - sum(out * d_out))`, with the sum over the last axis."""
    return elementwise(_gradient, out, d_out, _row_dots(out, d_out))


def softmax_backward_tolerance(
    out: np.ndarray, d_out: np.ndarray, *, mesh: Any = None, chip_errors: bool = True
) -> np.ndarray:
    """The error of the row's sum, times the weight; then two operations and a rounding."""
    columns, delta = out.shape[-1], _row_dots(out, d_out)
    delta_error = sum_error(columns + 1, _row_dots(np.abs(out), np.abs(d_out)), delta)
    delta_error += columns * underflow(np.float32)

    def bound(p: np.ndarray, d_p: np.ndarray, delta: np.ndarray, off: np.ndarray) -> np.ndarray:
        exact = _gradient(p, d_p, delta)
        return with_rounding(np.abs(p) * off + 2 * ROUNDOFF * np.abs(exact), exact, out.dtype)

    return elementwise(bound, out, d_out, delta, delta_error)


def _gradient(p: np.ndarray, d_p: np.ndarray, delta: np.ndarray) -> np.ndarray:
    return p * (d_p - delta)


def _row_dots(x: np.ndarray, y: np.ndarray) -> np.ndarray:
    return np.einsum("...i,...i->...", x, y, dtype=np.float64)[..., None]
