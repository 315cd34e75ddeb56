"""What one rounding, one float32 sum and one function may err by. Every tolerance is made of these.

docs/accuracy.md derives the tolerances, and says what they assume.
"""

import math
from typing import Any

import ml_dtypes
import numpy as np

ROUNDOFF = 2.0**-24
"""The relative error of one float32 operation."""
NOISE_ROUNDINGS = 32
"""Of the sum of a sum's magnitudes: what roundings of either sign come to, however many."""
TABLE_ERROR = 1e-5
"""The relative error that users report of the functions that a chip takes from tables."""
EXP_ERROR = 400 * 2.0**-23
"""That of exp by AWS's documentation: 400 units in the last place. The others' are less."""
PAIR_SUM_ERROR = 2.0**-11
"""The relative error of each sum of two fp8 products on trn3."""
LARGEST_EXPONENT = 88.0
"""Whose exp is finite in float32."""


def as_dtype(dtype: Any) -> np.dtype:
    """A dtype, or its name, which may be one of `ml_dtypes`."""
    return np.dtype(getattr(ml_dtypes, dtype, dtype) if isinstance(dtype, str) else dtype)


def wide(array: Any) -> np.ndarray:
    return np.asarray(array).astype(np.float64, copy=False)


def roundoff(dtype: Any) -> float:
    """The relative error of rounding a normal number to `dtype`."""
    return float(ml_dtypes.finfo(as_dtype(dtype)).eps) / 2


def underflow(dtype: Any) -> float:
    """The absolute error of rounding a tiny number to `dtype`. float32 may flush subnormals."""
    half_step = float(ml_dtypes.finfo(as_dtype(dtype)).smallest_subnormal) / 2
    return max(half_step, float(np.finfo(np.float32).tiny))


def rounding_error(magnitude: np.ndarray, dtype: Any) -> np.ndarray:
    """The most that rounding to `dtype` can change a value. Past its range that is infinite."""
    binade = np.ldexp(0.5, np.frexp(np.maximum(magnitude, underflow(dtype)))[1])
    half_step = np.maximum(binade * roundoff(dtype), underflow(dtype))
    return np.where(magnitude > float(ml_dtypes.finfo(as_dtype(dtype)).max), np.inf, half_step)


def with_rounding(error: np.ndarray, exact: np.ndarray, dtype: Any) -> np.ndarray:
    """`error`, and then the one rounding of the result. Where that is not finite, it is exact."""
    return np.where(np.isfinite(exact), error + rounding_error(np.abs(exact) + error, dtype), 0)


def overflowed(value: np.ndarray, dtype: Any) -> np.ndarray:
    """An intermediate value that a kernel keeps in `dtype`: exact, but infinite past its range."""
    kept = wide(value.astype(as_dtype(dtype)))
    return np.where(np.isinf(kept), kept, value)


def once_rounded(value: np.ndarray, error: Any, dtype: Any) -> tuple[np.ndarray, np.ndarray]:
    """The same pair for a float32 within `error` of `value`, after its rounding to `dtype`.

    Rounding keeps order, so most such ranges become one number. Past the range nothing is known.
    """
    ends = (value - error, value + error)
    low, high = (wide(np.asarray(end, np.float32).astype(as_dtype(dtype))) for end in ends)
    fits = np.isfinite(high - low)
    error = np.where(fits, (high - low) / 2 + underflow(np.float32), np.inf)
    return np.where(fits, (low + high) / 2, value), error


def sum_error(terms: int, magnitudes: Any, total: Any) -> Any:
    """The error of a float32 sum of products, from the sum of their magnitudes and its value.

    Roundings of either sign mostly cancel, but a sum that keeps growing can drift by one rounding
    for each addition that a term goes through: those of a tile, and then those of the tiles.
    """
    additions = min(terms, 128 + math.sqrt(terms))
    noise = min(additions, NOISE_ROUNDINGS)
    return ROUNDOFF * noise * magnitudes + ROUNDOFF * (additions - noise) * np.abs(total)


def function_error(chip_errors: bool) -> float:
    """The relative error of log or an activation: on a chip, or else in plain float32."""
    return 8 * ROUNDOFF + TABLE_ERROR * chip_errors


def exp_error(chip_errors: bool) -> float:
    """The same for exp."""
    return 8 * ROUNDOFF + EXP_ERROR * chip_errors


def online_exp_error(columns: int, chip_errors: bool) -> float:
    """The relative error of a term of an online softmax's sum, from the exps that it goes through.

    Those are its own, a merge's, and one each time that a tile raises the row's maximum.
    """
    return (2 + math.log1p(columns / 128)) * exp_error(chip_errors)


def finite(x: np.ndarray) -> np.ndarray:
    """`x` with zeros for NaN and infinities: a hidden key's K, or the lse of a row with no key."""
    return np.where(np.isfinite(x), x, np.zeros((), x.dtype))


class Bounds(np.ndarray):
    """A bound for each element, which is its largest one where a single number is expected.

    So `abs(error) <= bounds` judges each element, and `abs(error).max() <= bounds` the largest.
    """

    def __float__(self) -> float:
        return float(np.asarray(self).max(initial=0))

    def __format__(self, spec: str) -> str:
        return format(float(self), spec) if spec else str(self)

    def __array_ufunc__(self, ufunc: np.ufunc, method: Any, *inputs: Any, **options: Any) -> Any:
        compares = ufunc in (np.less, np.less_equal, np.greater, np.greater_equal)
        scales = method == "__call__" and any(np.ndim(x) == 0 for x in inputs)
        # `numpy.testing.assert_allclose` flattens what it compares, and wants a number for `atol`.
        flattened = any(np.ndim(x) == 1 < self.ndim and len(x) > self.shape[-1] for x in inputs)
        plain = float if (compares and scales) or flattened else np.asarray
        if "out" in options:
            options["out"] = tuple(np.asarray(x) for x in options["out"])
        inputs = tuple(plain(x) if isinstance(x, Bounds) else x for x in inputs)
        result = getattr(ufunc, method)(*inputs, **options)
        return np.asarray(result).view(Bounds) if scales and not compares else result
