"""`activation(scale * (a @ b) + bias) + residual` in float64, and the error allowed around it."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from .quantized import is_quantized, scaling_error, values
from .rounding import (
    NOISE_ROUNDINGS,
    PAIR_SUM_ERROR,
    ROUNDOFF,
    as_dtype,
    finite,
    function_error,
    sum_error,
    with_rounding,
)
from .rounding import rounding_error as rounding_error

EPSILON = 2 * ROUNDOFF
SUMMATION_ERROR = NOISE_ROUNDINGS * ROUNDOFF
"""Of `|a| @ |b|`: what the roundings of a float32 sum come to while its terms' signs are mixed."""
TFLOAT32_ERROR = 2 * 2.0**-10
"""Of each product. AWS does not say how its two factors are rounded to ten bits."""
STEEPEST_SLOPE = 1.13
"""Of any of the activations: gelu's."""
PANEL_ELEMENTS = 2**24
"""Of `b`, converted to float64 at a time."""

_EXACT_INT8_DEPTH = 256
"""Sums of int8 products are exact in float32 for at least this many terms at a time."""
_TAIL_ERROR = 8 * ROUNDOFF
"""The absolute error of an activation where it is too near 0 for a relative one."""
_EPILOGUE = ("scale", "bias", "activation", "residual")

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
        product = _product(a, values(b), transpose_a, transpose_b, compute_dtype, np.asarray)
        shifted = _wide(scale, 1) * product + _wide(bias, 0)
        return ACTIVATIONS[activation](shifted) + _wide(residual, 0)


def matmul_tolerance(
    a: np.ndarray,
    b: np.ndarray,
    *,
    expected: np.ndarray | None = None,
    chip_errors: bool = True,
    **options: Any,
) -> np.ndarray:
    """The error allowed in each element of `nk.matmul(a, b, **options)`.

    It is one rounding of the result, plus the error of summing in float32, and zero for an int32
    result. Pass `matmul`'s result as `expected` to save computing it again.
    """
    expected = matmul(a, b, **options) if expected is None else expected
    out_dtype = result_dtype(a.dtype, (a if is_quantized(b) else b).dtype, **options)
    b, scaling = values(b), scaling_error(b, over_rows=not options.get("transpose_b"))
    if out_dtype == np.int32:
        return np.zeros_like(expected)
    layout = options.get("transpose_a"), options.get("transpose_b"), options.get("compute_dtype")
    scale, bias, activation, residual = (options.get(name) for name in _EPILOGUE)
    with np.errstate(all="ignore"):
        is_plain = all(options.get(name) is None for name in _EPILOGUE)
        product = expected if is_plain else _product(a, b, *layout, np.asarray)
        error = _product_error(a, b, *layout, product, chip_errors, scaling)
        if not is_plain:
            scaled, bias = _wide(scale, 1) * product, _wide(bias, 0)
            error = error * np.abs(_wide(scale, 1)) + 4 * ROUNDOFF * (abs(scaled) + abs(bias))
            # An infinite sum may have a finite activation, and then float32 gets that one exactly.
            error = _activation_error(activation, finite(scaled + bias), finite(error))
            activated, residual = expected - _wide(residual, 0), _wide(residual, 0)
            if activation not in (None, "relu"):
                error = error + function_error(chip_errors) * np.abs(activated)
            error = error + 2 * ROUNDOFF * (np.abs(activated) + np.abs(residual))
        return with_rounding(error, expected, out_dtype)


def _product_error(
    a: np.ndarray,
    b: np.ndarray,
    transpose_a: Any,
    transpose_b: Any,
    compute_dtype: Any,
    product: np.ndarray,
    chip_errors: bool,
    scaling: float = 0.0,
) -> np.ndarray:
    magnitudes = _product(a, b, transpose_a, transpose_b, compute_dtype, np.abs)
    depth = a.shape[-2 if transpose_a and a.ndim > 1 else -1]
    if a.dtype == np.int8:
        return sum_error(depth // _EXACT_INT8_DEPTH, magnitudes, product)
    rate = TFLOAT32_ERROR if _name(compute_dtype) == "tfloat32" else 0
    if chip_errors and a.dtype.itemsize == b.dtype.itemsize == 1:
        rate = PAIR_SUM_ERROR
    return sum_error(depth + 1, magnitudes, product) + (rate + scaling) * magnitudes


def _activation_error(activation: str | None, x: np.ndarray, error: np.ndarray) -> np.ndarray:
    """What an error in `x` comes to, by the activation's steepest slope within reach of it."""
    if activation is None:
        return error
    if activation == "relu":
        return np.clip(x + error, 0, error)
    from_zero = np.maximum(np.abs(x) - error, 0)
    flattens = (x < 0) | (activation in ("sigmoid", "tanh"))
    slope = STEEPEST_SLOPE * np.where(flattens, (1 + from_zero) * np.exp(-from_zero), 1)
    return slope * error + _TAIL_ERROR


def result_dtype(a_dtype: Any, b_dtype: Any, out_dtype: Any = None, **options: Any) -> np.dtype:
    """The dtype of `nk.matmul`'s result."""
    if out_dtype is not None:
        return as_dtype(_name(out_dtype))
    names = {_name(a_dtype), _name(b_dtype)}
    if names == {"int8"}:
        return np.dtype("int32" if _keeps_to_integers(options) else "float32")
    wide = {name for name in names if not name.startswith("float8")} or {"bfloat16"}
    return as_dtype(wide.pop() if len(wide) == 1 else "float32")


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
    transpose_a: Any,
    transpose_b: Any,
    compute_dtype: Any,
    of_each: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """`of_each(a) @ of_each(b)`, a panel of K at a time, so that large operands are not copied."""

    def widened(x: np.ndarray) -> np.ndarray:
        if x.dtype == np.float32 and _name(compute_dtype) in ("float16", "bfloat16"):
            x = x.astype(as_dtype(_name(compute_dtype)))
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
