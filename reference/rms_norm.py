"""RMSNorm as its formula in float64, and the error allowed around it."""

from typing import Any

import numpy as np

from .elementwise import elementwise
from .rounding import ROUNDOFF, function_error, sum_error, underflow, with_rounding

LEAST_EPS, LARGEST_MEAN = 2.0**-87, 2.0**97
"""The range of a chip's rsqrt. A smaller eps counts as this one, and a larger mean gives NaN."""


def rms_norm(
    x: np.ndarray,
    weight: np.ndarray,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    residual: np.ndarray | None = None,
    mesh: Any = None,
) -> np.ndarray:
    """`x / sqrt(mean(x * x) + eps) * (offset + weight) + residual`, over the last axis."""
    terms = x, inverse_rms(x, eps), weight, np.zeros(()) if residual is None else residual
    return elementwise(lambda x, r, w, added: x * r * (offset + w) + added, *terms)


def rms_norm_tolerance(
    x: np.ndarray,
    weight: np.ndarray,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    residual: np.ndarray | None = None,
    mesh: Any = None,
    chip_errors: bool = True,
) -> np.ndarray:
    """The relative error of the row's factor, three operations, and one rounding to x's dtype."""
    relative = inverse_rms_error(x.shape[-1], chip_errors) + 3 * ROUNDOFF

    def bound(x_: np.ndarray, r: np.ndarray, w: np.ndarray, added: np.ndarray) -> np.ndarray:
        normed = x_ * r * (offset + w)
        error = relative * np.abs(normed) + ROUNDOFF * (np.abs(offset * x_ * r) + np.abs(added))
        tiny = underflow(np.float32) * (np.abs(offset + w) + r)
        return with_rounding(error + tiny, normed + added, x.dtype)

    added = np.zeros(()) if residual is None else residual
    return elementwise(bound, x, inverse_rms(x, eps), weight, added)


def inverse_rms(x: np.ndarray, eps: float) -> np.ndarray:
    """Each row's factor, with an axis of size 1 for the columns."""
    sums = np.einsum("...i,...i->...", x, x, dtype=np.float64)[..., None]
    mean = sums / max(x.shape[-1], 1) + max(eps, LEAST_EPS)
    return np.where(mean < LARGEST_MEAN, mean**-0.5, np.nan)


def inverse_rms_error(columns: int, chip_errors: bool) -> float:
    """Relative: half that of the mean of squares, and that of rsqrt."""
    return (sum_error(columns + 1, 1, 1) + 3 * ROUNDOFF) / 2 + function_error(chip_errors)
