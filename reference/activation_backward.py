"""The gradient through an activation in float64, from differences of the activation itself."""

from typing import Any

import numpy as np

from .matmul import ACTIVATIONS
from .rounding import ROUNDOFF, TABLE_ERROR, function_error, with_rounding

SLOPE_ERROR = TABLE_ERROR
"""What each function that a slope is made of may be off by on a chip, relative to its value."""


def activation_backward(
    x: np.ndarray, d_out: np.ndarray, activation: str, *, out_dtype: Any = None
) -> np.ndarray:
    """`d_out` times the slope of `activation` at `x`. relu's slope at 0 is 0."""
    wide, function = x.astype(np.float64), ACTIVATIONS[activation]
    step = 1e-5 * np.maximum(np.abs(wide), 1)
    slope = (function(wide + step) - function(wide - step)) / (2 * step)
    return d_out.astype(np.float64) * (wide > 0 if activation == "relu" else slope)


def activation_backward_tolerance(
    x: np.ndarray,
    d_out: np.ndarray,
    activation: str,
    *,
    out_dtype: Any = None,
    chip_errors: bool = True,
) -> np.ndarray:
    """The error of a slope that is made of two functions, and one rounding of the result."""
    exact = activation_backward(x, d_out, activation)
    error = np.zeros(exact.shape)
    if activation != "relu":
        # Where the slope crosses 0 its parts cancel, and they are at most a half.
        parts = 2 * np.abs(exact) + np.abs(d_out.astype(np.float64)) / 2
        error = (function_error(chip_errors) + 4 * ROUNDOFF) * parts
    return with_rounding(error, exact, d_out.dtype if out_dtype is None else out_dtype)
