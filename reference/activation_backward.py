"""The gradient through an activation in float64, from differences of the activation itself."""

from typing import Any

import numpy as np

from .matmul import ACTIVATIONS, rounding_error

SLOPE_ERROR = 1e-5
"""What a slope, which is at most about 1, may be off by in float32."""


def activation_backward(
    x: np.ndarray, d_out: np.ndarray, activation: str, *, out_dtype: Any = None
) -> np.ndarray:
    """`d_out` times the slope of `activation` at `x`. relu's slope at 0 is 0."""
    wide, function = x.astype(np.float64), ACTIVATIONS[activation]
    step = 1e-5 * np.maximum(np.abs(wide), 1)
    slope = (function(wide + step) - function(wide - step)) / (2 * step)
    return d_out.astype(np.float64) * (wide > 0 if activation == "relu" else slope)


def activation_backward_tolerance(
    x: np.ndarray, d_out: np.ndarray, activation: str, *, out_dtype: Any = None
) -> np.ndarray:
    """The error of the slope, and one rounding of the result."""
    error = SLOPE_ERROR * np.abs(d_out.astype(np.float64))
    largest = np.abs(activation_backward(x, d_out, activation)) + error
    return error + rounding_error(largest, d_out.dtype if out_dtype is None else out_dtype)
