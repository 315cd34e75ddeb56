"""Softmax as its formula, in float64."""

import numpy as np

from .attention import weights


def softmax(x: np.ndarray) -> np.ndarray:
    """Over the last axis. A row that is all -inf gets zeros."""
    with np.errstate(invalid="ignore"):
        return weights(np.asarray(x).astype(np.float64))[0].reshape(x.shape)


def softmax_tolerance(x: np.ndarray) -> np.ndarray:
    """One rounding to x's dtype, and float32 arithmetic on an exponent of the size of log(p)."""
    exact = softmax(x)
    rounding = {"bfloat16": 2.0**-8, "float16": 2.0**-11}.get(x.dtype.name, 2.0**-24)
    underflow = 2.0**-25 if x.dtype.name == "float16" else 2.0**-126
    exponent = -np.log(np.maximum(exact, underflow))
    return exact * (rounding + 2.0**-23 * (32 + exponent)) + underflow
