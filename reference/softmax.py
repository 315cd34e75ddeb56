"""Softmax as its formula in float64, and the error allowed around it."""

import math
from typing import Any

import numpy as np

from .elementwise import elementwise
from .rounding import ROUNDOFF, online_exp_error, sum_error, underflow, with_rounding


def softmax(x: np.ndarray, *, mesh: Any = None) -> np.ndarray:
    """Over the last axis. A row that is all -inf gets zeros. A mesh changes nothing."""
    p = np.array(x, np.float64, order="C")
    with np.errstate(invalid="ignore"):
        row_max = p.max(axis=-1, keepdims=True, initial=-np.inf)
        p -= np.where(np.isneginf(row_max), 0, row_max)
        row_sum = np.exp(p, out=p).sum(axis=-1, keepdims=True)
        p /= np.where(row_sum == 0, 1, row_sum)
    return p


def softmax_tolerance(x: np.ndarray, *, mesh: Any = None, chip_errors: bool = True) -> np.ndarray:
    """One rounding to x's dtype, and the relative errors of an exp and of the row's sum of them."""
    columns = x.shape[-1]
    functions = 2 * online_exp_error(columns, chip_errors)
    shared = functions + sum_error(columns + 2, 1, 1) + ROUNDOFF * math.log(columns + 1)

    def bound(p: np.ndarray) -> np.ndarray:
        exponent = -np.log(np.maximum(p, underflow(np.float32)))
        return with_rounding(p * (shared + ROUNDOFF * exponent), p, x.dtype)

    exact = softmax(x)
    return elementwise(bound, exact, out=exact)
