"""`activation(scale * (a @ b) + bias) + residual` in float64, and the error allowed around it."""

import math
from collections.abc import Callable
from typing import Any

import ml_dtypes
import numpy as np

EPSILON = float(np.finfo(np.float32).eps)
SUMMATION_ERROR = 16 * EPSILON
"""Of `|a| @ |b|`: what rounding each float32 sum may come to, in any order of addition."""
TFLOAT32_ERROR = 2 * 2.0**-10
"""Of each product. AWS does not say how its two factors are rounded to ten bits."""
STEEPEST_SLOPE = 1.13
"""Of any of the activations: gelu's."""
PANEL_ELEMENTS = 2**24
"""Of `b`, converted to float64 at a time."""

_erfc = np.frompyfunc(math.erfc, 1, 1)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


ACTIVATIONS: dict[str | None, Callable[[np.ndarray], np.ndarray]] = {
    None: lambda x: x,
    "relu": lambda x: np.maximum(x, 0),
    "gelu": lambda x: x / 2 * np.asarray(_erfc(-x / math.sqrt(2)), np.float64),
    "gelu_tanh": lambda x: x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))),
    "silu": lambda x: x * _sigmoid(x),
    "sigmoid": _sigmoid,
    "tanh": np.tanh,
}


def matmul(
    a: np.ndarray,
    b: np.ndarray,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    scale: Any = None,
    bias: Any = None,
    activation: str | None = None,
    residual: Any = None,
    out_dtype: Any = None,
    compute_dtype: Any = None,
    split_k: Any = None,
    plan: Any = None,
    mesh: Any = None,
) -> np.ndarray:
    """What `nk.matmul` computes, before its one rounding to `out_dtype`.

    A 16-bit `compute_dtype` rounds float32 inputs first. The last three options change nothing.
    """
    with np.errstate(all="ignore"):
        product = _product(a, b, transpose_a, transpose_b, compute_dtype, np.asarray)
        shifted = _wide(scale, 1) * product + _wide(bias, 0)
        return ACTIVATIONS[activation](shifted) + _wide(residual, 0)


def matmul_tolerance(
    a: np.ndarray, b: np.ndarray, *, expected: np.ndarray | None = None, **options: Any
) -> np.ndarray:
    """The error allowed in each element of `nk.matmul(a, b, **options)`.

    It is one rounding of the result, plus the error of summing in float32, and zero for an int32
    result. Pass `matmul`'s result as `expected` to save computing it again.
    """
    expected = matmul(a, b, **options) if expected is None else expected
    out_dtype = result_dtype(a.dtype, b.dtype, **options)
    if out_dtype == np.int32:
        return np.zeros_like(expected)
    layout = options.get("transpose_a", False), options.get("transpose_b", False)
    compute_dtype = options.get("compute_dtype")
    rate = SUMMATION_ERROR + (TFLOAT32_ERROR if _name(compute_dtype) == "tfloat32" else 0)
    with np.errstate(all="ignore"):
        error = rate * _product(a, b, *layout, compute_dtype, np.abs)
        error = error * np.abs(_wide(options.get("scale"), 1))
        error = error + SUMMATION_ERROR * np.abs(_wide(options.get("bias"), 0))
        if options.get("activation"):
            error = error * STEEPEST_SLOPE
        addends = np.abs(expected) + np.abs(_wide(options.get("residual"), 0))
        # An infinite sum may have a finite activation, and then float32 gets that one exactly.
        error = np.where(np.isfinite(error), error, 0) + 4 * EPSILON * addends
        return error + rounding_error(np.abs(expected) + error, out_dtype)


def rounding_error(magnitude: np.ndarray, dtype: Any) -> np.ndarray:
    """The most that rounding to `dtype` can change a value. Past its range that is infinite."""
    info = ml_dtypes.finfo(dtype)
    underflow = max(float(info.smallest_subnormal) / 2, float(np.finfo(np.float32).tiny))
    half_step = np.maximum(magnitude * float(info.eps) / 2, underflow)
    overflows = np.isfinite(magnitude) & (magnitude > float(info.max))
    return np.where(overflows, np.inf, half_step)


def result_dtype(a_dtype: Any, b_dtype: Any, out_dtype: Any = None, **options: Any) -> np.dtype:
    """The dtype of `nk.matmul`'s result."""
    if out_dtype is not None:
        return _dtype(_name(out_dtype))
    names = {_name(a_dtype), _name(b_dtype)}
    if names == {"int8"}:
        return np.dtype("int32" if _keeps_to_integers(options) else "float32")
    wide = {name for name in names if not name.startswith("float8")} or {"bfloat16"}
    return _dtype(wide.pop() if len(wide) == 1 else "float32")


def _keeps_to_integers(options: dict[str, Any]) -> bool:
    addends = [options[name] for name in ("bias", "residual") if options.get(name) is not None]
    return (
        options.get("scale") is None
        and options.get("activation") in (None, "relu")
        and all(np.asarray(addend).dtype.kind in "iu" for addend in addends)
    )


def _product(
    a: np.ndarray,
    b: np.ndarray,
    transpose_a: bool,
    transpose_b: bool,
    compute_dtype: Any,
    of_each: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """`of_each(a) @ of_each(b)`, a panel of K at a time, so that large operands are not copied."""

    def widened(x: np.ndarray) -> np.ndarray:
        if x.dtype == np.float32 and _name(compute_dtype) in ("float16", "bfloat16"):
            x = x.astype(_dtype(_name(compute_dtype)))
        return of_each(x.astype(np.float64))

    a, b = np.asarray(a), np.asarray(b)
    a = a.swapaxes(-1, -2) if transpose_a and a.ndim > 1 else a
    b = b.swapaxes(-1, -2) if transpose_b and b.ndim > 1 else b
    if b.ndim == 1 or max(a.size, b.size) <= PANEL_ELEMENTS:
        return widened(a) @ widened(b)
    depth = a.shape[-1]
    step = max(1024, depth * PANEL_ELEMENTS // max(a.size, b.size))
    panels = (slice(start, start + step) for start in range(0, depth, step))
    return np.asarray(sum(widened(a[..., ks]) @ widened(b[..., ks, :]) for ks in panels))


def _wide(term: Any, default: float) -> np.ndarray:
    return np.asarray(default if term is None else term).astype(np.float64)


def _name(dtype: Any) -> str:
    return "" if dtype is None else dtype if isinstance(dtype, str) else np.dtype(dtype).name


def _dtype(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))
