"""The gradient through a softmax in float64."""

from typing import Any

import numpy as np

from .rounding import ROUNDOFF, sum_error, underflow, with_rounding


def softmax_backward(out: np.ndarray, d_out: np.ndarray, *, mesh: Any = None) -> np.ndarray:
    """`out * (d_out - sum(out * d_out))`, with the sum over the last axis."""
    p, d_p = out.astype(np.float64), d_out.astype(np.float64)
    return p * (d_p - (p * d_p).sum(axis=-1, keepdims=True))


def softmax_backward_tolerance(
    out: np.ndarray, d_out: np.ndarray, *, mesh: Any = None, chip_errors: bool = True
) -> np.ndarray:
    """The error of the row's sum, times the weight; then two operations and a rounding."""
    terms, exact = out.astype(np.float64) * d_out.astype(np.float64), softmax_backward(out, d_out)
    magnitudes, delta = (x.sum(axis=-1, keepdims=True) for x in (np.abs(terms), terms))
    delta_error = sum_error(out.shape[-1] + 1, magnitudes, delta)
    delta_error += out.shape[-1] * underflow(np.float32)
    error = np.abs(out.astype(np.float64)) * delta_error + 2 * ROUNDOFF * np.abs(exact)
    return with_rounding(error, exact, out.dtype)
