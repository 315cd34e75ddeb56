"""The gradient through an activation in float64, from differences of the activation itself."""

from typing import Any

import numpy as np

from .elementwise import elementwise
from .matmul import ACTIVATIONS
from .rounding import ROUNDOFF, TABLE_ERROR, function_error, with_rounding

SLOPE_ERROR = TABLE_ERROR
"""What each function that a slope is made of may be off by on a chip, relative to its value."""


def activation_backward(
    x: np.ndarray, d_out: np.ndarray, activation: str, *, out_dtype: Any = None
) -> np.ndarray:
    """`d_out` times the slope of `activation` at `x`. relu's slope at 0 is 0."""
    return elementwise(lambda x, d_out: d_out * _slope(x, activation), x, d_out)


def activation_backward_tolerance(
    x: np.ndarray,
    d_out: np.ndarray,
    activation: str,
    *,
    out_dtype: Any = None,
    chip_errors: bool = True,
) -> np.ndarray:
    """The error of a slope that is made of two functions, and one rounding of the result."""
    dtype = d_out.dtype if out_dtype is None else out_dtype
    rate = 0 if activation == "relu" else function_error(chip_errors) + 4 * ROUNDOFF

    def bound(x: np.ndarray, d_out: np.ndarray) -> np.ndarray:
        exact = d_out * _slope(x, activation)
        # Where the slope crosses 0 its parts cancel, and they are at most a half.
        return with_rounding(rate * (2 * np.abs(exact) + np.abs(d_out) / 2), exact, dtype)

    return elementwise(bound, x, d_out)


def _slope(x: np.ndarray, activation: str) -> np.ndarray:
    if activation == "relu":
        return x > 0
    function, step = ACTIVATIONS[activation], 1e-5 * np.maximum(np.abs(x), 1)
    return (function(x + step) - function(x - step)) / (2 * step)
