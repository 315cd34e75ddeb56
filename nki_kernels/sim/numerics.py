"""What the engines compute: rounding between dtypes, and the tables of operators."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from .. import arrays

DTYPES = arrays.DTYPES | {"int64": np.dtype("int64")}
"""Only DMA and scalars take int64."""
F32 = np.float32
ITEMSIZE = {name: dtype.itemsize for name, dtype in DTYPES.items()}
INTEGERS = frozenset(name for name, dtype in DTYPES.items() if dtype.kind in "iub") - {"int64"}
FLOATS = frozenset(arrays.DTYPES) - INTEGERS
FLOAT8 = frozenset(name for name in DTYPES if name.startswith("float8"))


def rounded(values: Any, dtype: str) -> np.ndarray:
    """`values` as a tile of `dtype` holds them: to nearest even, and saturated for integers."""
    values, target = np.asarray(values), DTYPES[dtype]
    if dtype == "tfloat32":
        return _to_tfloat32(values.astype(F32))
    if values.dtype == target or target.kind not in "iu" or np.can_cast(values.dtype, target):
        return values.astype(target, copy=False)
    if values.dtype.kind not in "iub":
        values = np.rint(np.nan_to_num(values.astype(np.float64)))
    limits = np.iinfo(target)
    return np.clip(values.astype(np.float64), limits.min, limits.max).astype(target)


def _to_tfloat32(values: np.ndarray) -> np.ndarray:
    bits = values.view(np.uint32)
    kept = (bits + np.uint32(0xFFF) + ((bits >> 13) & 1)) & np.uint32(0xFFFFE000)
    return np.where(np.isnan(values), values, kept.view(F32))


def _erfc(x: np.ndarray) -> np.ndarray:
    """In float64, to 1.5e-7 absolute: Abramowitz and Stegun, formula 7.1.26."""
    z = np.abs(x, dtype=np.float64)
    t = 1 / (1 + 0.3275911 * z)
    series = np.polyval([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0], t)
    tail = series * np.exp(-z * z)
    return np.where(x < 0, 2 - tail, tail)


def _normal_cdf(x: np.ndarray) -> np.ndarray:
    return 0.5 * _erfc(x * -math.sqrt(0.5))


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


def _gelu_tanh(x: np.ndarray) -> np.ndarray:
    return x * _sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))


def _silu_dx(x: np.ndarray) -> np.ndarray:
    return _sigmoid(x) * (1 + x * _sigmoid(-x))


BINARY: dict[str, Callable] = {
    **{
        name: getattr(np, name)
        for name in (
            *("add", "subtract", "multiply", "maximum", "minimum", "power"),
            *("equal", "not_equal", "less", "less_equal", "greater", "greater_equal"),
            *("logical_and", "logical_or", "logical_xor"),
        )
    },
    "abs_max": lambda x, y: np.where(np.abs(x) > np.abs(y), x, y),
    "abs_min": lambda x, y: np.where(np.abs(x) < np.abs(y), x, y),
    "bypass": lambda x, y: x,
}
"""The vector engine's operators on two float32 values."""

UNARY: dict[str, Callable] = {
    "abs": np.abs,
    "square": np.square,
    "relu": lambda x: np.maximum(x, 0),
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "reciprocal": lambda x: 1 / x,
    "logical_not": np.logical_not,
}
"""Its operators on one."""

TRN3_OPERATORS = frozenset(("abs_max", "abs_min", "square", "relu"))
"""Those of the vector engine that earlier chips lack."""

BITWISE: dict[str, Callable] = {
    **{
        name: getattr(np, name)
        for name in ("bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift")
    },
    "invert": lambda x, y: np.invert(x),
}
"""Operators on the bits of integers, which are given to them as unsigned."""

ACTIVATIONS: dict[str, Callable] = {
    **{name: UNARY[name] for name in ("abs", "square", "relu", "rsqrt", "reciprocal")},
    **{name: getattr(np, name) for name in ("exp", "log", "sqrt", "tanh", "sin", "arctan", "sign")},
    "copy": lambda x: x,
    "sigmoid": _sigmoid,
    "silu": lambda x: x * _sigmoid(x),
    "silu_dx": _silu_dx,
    "gelu": lambda x: x * _normal_cdf(x),
    "gelu_dx": lambda x: _normal_cdf(x) + x * np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi),
    "gelu_apprx_tanh": _gelu_tanh,
    "gelu_apprx_sigmoid": lambda x: x * _sigmoid(1.702 * x),
    "gelu_apprx_sigmoid_dx": lambda x: _silu_dx(1.702 * x),
    "softplus": lambda x: np.logaddexp(x, 0),
    "mish": lambda x: x * np.tanh(np.logaddexp(x, 0)),
    "erf": lambda x: 1 - _erfc(x),
    "erf_dx": lambda x: 2 / math.sqrt(math.pi) * np.exp(-x * x),
}
"""The scalar engine's functions."""

GPSIMD_ACTIVATIONS: dict[str, Callable] = {"log1p": np.log1p} | {
    name: ACTIVATIONS[name]
    for name in ("exp", "log", "sqrt", "rsqrt", "sigmoid", "silu", "softplus")
}
"""GpSimd's, from trn3. They hold everywhere, to float32's precision."""

VALID_RANGE = {
    "log": (2.0**-64, 2.0**64),
    "sqrt": (2.0**-116, 2.0**118),
    "rsqrt": (2.0**-87, 2.0**97),
    "reciprocal": (2.0**-42, 2.0**42),
    "sin": (-math.pi, math.pi),
    "arctan": (-math.pi / 2, math.pi / 2),
}
"""Where the scalar engine's tables hold; for `reciprocal`, in magnitude."""

REDUCTIONS: dict[str, tuple[np.ufunc, float]] = {
    "add": (np.add, 0.0),
    "subtract": (np.subtract, 0.0),
    "multiply": (np.multiply, 1.0),
    "maximum": (np.maximum, -math.inf),
    "minimum": (np.minimum, math.inf),
    "max": (np.maximum, -math.inf),
    "min": (np.minimum, math.inf),
    "logical_and": (np.logical_and, 1.0),
    "logical_or": (np.logical_or, 0.0),
    "logical_xor": (np.logical_xor, 0.0),
}
"""Each arithmetic reduction, and the value that an accumulator is reset to for it."""

BITWISE_REDUCTIONS: dict[str, np.ufunc] = {
    name: getattr(np, name) for name in ("bitwise_and", "bitwise_or", "bitwise_xor")
}


@dataclass(frozen=True)
class Operator:
    """`nl.add`, `nl.exp` and their like, as instructions take them."""

    name: str

    def __repr__(self) -> str:
        return f"nl.{self.name}"
