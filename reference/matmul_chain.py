"""`activation(a @ b0) @ b1` in float64, and the error allowed around it."""

import numpy as np

from .matmul import SUMMATION_ERROR, matmul, matmul_tolerance, rounding_error


def matmul_chain(
    a: np.ndarray, b0: np.ndarray, b1: np.ndarray, *, activation: str | None = None
) -> np.ndarray:
    """Neither the middle nor the result is rounded."""
    out = matmul(matmul(np.atleast_2d(a), b0, activation=activation), b1)
    return out[..., 0, :] if a.ndim == 1 else out


def matmul_chain_tolerance(
    a: np.ndarray, b0: np.ndarray, b1: np.ndarray, *, activation: str | None = None
) -> np.ndarray:
    """The error of one matmul in the middle, carried through b1, and that of a second matmul."""
    rows = np.atleast_2d(a)
    middle = matmul(rows, b0, activation=activation)
    error = matmul_tolerance(rows, b0, activation=activation, expected=middle)
    error = matmul(error + SUMMATION_ERROR * np.abs(middle), np.abs(b1))
    error += rounding_error(np.abs(matmul(middle, b1)) + error, a.dtype)
    return error[..., 0, :] if a.ndim == 1 else error
