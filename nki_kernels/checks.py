"""Checks that the ops share. Each error names the argument, its value and the remedy."""

import dataclasses
import math
import numbers
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from nki_kernels.arrays import Array, as_dtype

FLOATS = ("bfloat16", "float16", "float32")
INTEGERS = ("int32", "int64", "int16", "int8", "uint32", "uint64", "uint16", "uint8")
LAYOUTS = ("HND", "NHD")
"""Heads before tokens, or tokens before heads."""
FLOAT32_MAX = float(np.finfo(np.float32).max)


def array(name: str, value: Any, dtypes: Collection[str] = FLOATS) -> Array:
    """`value` as an array of one of `dtypes`. A `Spec` or a device stand-in passes through."""
    if isinstance(value, np.ma.MaskedArray):
        raise TypeError(f"{name} is a masked array, and kernels can't skip elements: fill it first")
    if isinstance(value, np.ndarray) or not hasattr(value, "__array_function__"):
        value = _as_numpy(name, value)
    if value.dtype.name not in dtypes:
        raise TypeError(
            f"{name} has dtype {value.dtype.name}, which is not supported: "
            f"convert it with .astype() to {one_of(dtypes)}"
        )
    return value


def same_dtype(**arrays: Array) -> None:
    """All of the arrays, given by name, have the first one's dtype."""
    (first_name, first), *others = arrays.items()
    for name, other in others:
        if other.dtype != first.dtype:
            raise TypeError(
                f"{name} has dtype {other.dtype.name} but {first_name} has {first.dtype.name}: "
                "convert them to one dtype with .astype()"
            )


def alike(name: str, arrays: Sequence[Array]) -> None:
    kinds = {(tuple(array.shape), array.dtype.name) for array in arrays}
    if len(kinds) != 1:
        raise ValueError(f"{name} must be one or more arrays of one shape and dtype, not {kinds}")


def rank(name: str, value: Array, *axes: str) -> None:
    """`value` has as many dimensions as there are names in `axes`."""
    if value.ndim != len(axes):
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}: reshape it to ({', '.join(axes)})"
        )


def broadcastable(name: str, value: Array, shape: tuple[int, ...]) -> None:
    """`value` broadcasts to `shape` by numpy's rules."""
    pairs = zip(reversed(value.shape), reversed(shape), strict=False)
    if value.ndim > len(shape) or any(size not in (1, wanted) for size, wanted in pairs):
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}: give it a shape that broadcasts to {shape}"
        )


def dtype_name(name: str, value: Any, dtypes: Collection[str]) -> str:
    """The name of the dtype that `value` names or is, which must be one of `dtypes`."""
    try:
        found = value if isinstance(value, str) and value in dtypes else as_dtype(value).name
    except (TypeError, ValueError):
        found = None
    if found is None or found not in dtypes:
        raise TypeError(f"{name}={found or value!r} is not supported: use {one_of(dtypes)}")
    return found


def choice(name: str, value: Any, choices: Collection[str]) -> str:
    """`value`, which must be one of the names in `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name}={value!r} is unknown: use {one_of(choices)}")
    return value


def flag(name: str, value: Any) -> bool:
    """`value` as a bool. Strings and arrays are refused, as "False" would count as true."""
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise TypeError(f"{name}={value!r} is not a flag: pass True or False")
    return bool(value)


def integer(name: str, value: Any, minimum: int = 1) -> int:
    """`value` as an int of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral):
        raise TypeError(f"{name}={value!r} is not an integer: pass an int of at least {minimum}")
    if int(value) < minimum:
        raise ValueError(f"{name}={value} is too small: pass an int of at least {minimum}")
    return int(value)


def number(name: str, value: Any) -> float:
    """`value`, a Python or numpy scalar, as a float that is finite in float32."""
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name}={value!r} is not a real number: pass a float")
    if abs(value) > FLOAT32_MAX or math.isnan(value):  # type: ignore[operator]
        raise ValueError(f"{name}={value} is not finite in float32: pass a finite number")
    return float(value)


def eps(value: Any) -> float:
    """What a norm adds to its mean square."""
    if (value := number("eps", value)) < 0:
        raise ValueError(f"eps={value} is negative: pass a small positive number, such as 1e-6")
    return float(value)


def plan(value: Any, kind: Any) -> Any:
    """`value` as a plan of the dataclass `kind`. A dict pins its fields, and None pins none."""
    if isinstance(value, kind):
        return value
    if not isinstance(value, Mapping | None):
        raise TypeError(
            f"plan={value!r} is not a plan for this op: "
            f"pass an nk.{kind.__name__}, or a dict of its fields"
        )
    known = [field.name for field in dataclasses.fields(kind)]
    for name in value or ():
        if name not in known:
            raise ValueError(f"plan has no field {name!r}: use {one_of(known)}")
    return kind(**(value or {}))


def one_of(names: Collection[str]) -> str:
    """The names as "a, b or c"."""
    *others, last = names
    return f"{', '.join(others)} or {last}" if others else last


def _as_numpy(name: str, value: Any) -> np.ndarray:
    try:
        found = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise TypeError(
            f"{name} is a {type(value).__name__} that numpy can't read ({error}): "
            "pass a numpy array"
        ) from None
    if found.dtype == object and not isinstance(value, np.ndarray):
        raise TypeError(f"{name} is a {type(value).__name__}: pass a numpy array")
    return found if found.dtype.isnative else found.astype(found.dtype.newbyteorder("="))
