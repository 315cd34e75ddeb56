"""The gradients through RMSNorm in float64, and the errors allowed around them."""

import math
from typing import Any

import numpy as np

from .rms_norm import inverse_rms, inverse_rms_error
from .rounding import ROUNDOFF, sum_error, underflow, with_rounding


def rms_norm_backward(
    x: np.ndarray,
    weight: np.ndarray,
    d_out: np.ndarray,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    d_residual: np.ndarray | None = None,
    mesh: Any = None,
) -> tuple[np.ndarray, np.ndarray]:
    """`r * (g - unit * mean(g * unit)) + d_residual`, and the sum of `d_out * unit` over the rows.

    Here r is the row's factor, `unit = x * r` and `g = d_out * (offset + weight)`.
    """
    r = inverse_rms(x, eps)
    unit, g = x * r, d_out * (offset + weight.astype(np.float64))
    dx = r * (g - unit * _row_means(g * unit))
    return dx if d_residual is None else dx + d_residual.astype(np.float64), _column_sums(
        d_out * unit
    )


def rms_norm_backward_tolerance(
    x: np.ndarray,
    weight: np.ndarray,
    d_out: np.ndarray,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    d_residual: np.ndarray | None = None,
    mesh: Any = None,
    chip_errors: bool = True,
) -> tuple[np.ndarray, np.ndarray]:
    """Each term has the error of r as often as it has r, and each sum has its own."""
    dx, dweight = rms_norm_backward(x, weight, d_out, eps=eps, offset=offset, d_residual=d_residual)
    rows, columns, r = math.prod(x.shape[:-1]), x.shape[-1], inverse_rms(x, eps)
    relative, tiny = inverse_rms_error(columns, chip_errors) + 4 * ROUNDOFF, underflow(np.float32)
    unit, g = x * r, d_out * (offset + weight.astype(np.float64))
    g_error = ROUNDOFF * np.abs(offset * d_out.astype(np.float64)) + tiny
    mean = _row_means(g * unit)
    mean_error = sum_error(columns + 2, _row_means(np.abs(g * unit)), mean) + tiny * r
    mean_error += _row_means(g_error * np.abs(unit)) + 3 * relative * np.abs(mean)
    dx_error = r * (relative * np.abs(g) + g_error + np.abs(unit) * mean_error) + tiny
    dx_error += 0 if d_residual is None else ROUNDOFF * np.abs(dx)
    magnitudes = _column_sums(np.abs(d_out * unit))
    dweight_error = relative * magnitudes + sum_error(rows + 1, magnitudes, dweight) + rows * tiny
    return with_rounding(dx_error, dx, x.dtype), with_rounding(dweight_error, dweight, weight.dtype)


def _row_means(terms: np.ndarray) -> np.ndarray:
    return terms.sum(axis=-1, keepdims=True) / max(terms.shape[-1], 1)


def _column_sums(terms: np.ndarray) -> np.ndarray:
    return terms.sum(axis=tuple(range(terms.ndim - 1)))
