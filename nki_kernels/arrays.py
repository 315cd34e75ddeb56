"""The dtypes of the chip, and arrays that have a shape but no values."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

Array: TypeAlias = Any
"""A numpy array, a `Spec`, or a stand-in for a device tensor that has the members of `Spec`."""

DTYPES: dict[str, np.dtype] = {
    name: np.dtype(getattr(ml_dtypes, name, None) or name)
    for name in (
        *("float32", "float16", "bfloat16", "float8_e4m3", "float8_e4m3fn", "float8_e5m2"),
        *("int8", "int16", "int32", "uint8", "uint16", "uint32", "bool"),
    )
} | {"tfloat32": np.dtype("float32")}
"""numpy's dtype for each of NKI's, by NKI's name."""


def as_dtype(dtype: Any) -> np.dtype:
    """numpy's dtype for a name such as "bfloat16", or for anything that numpy takes as one."""
    return DTYPES[dtype] if isinstance(dtype, str) and dtype in DTYPES else np.dtype(dtype)


def with_rank(array: Array, rank: int) -> Array:
    """With leading axes of size 1 added, if it has fewer than that."""
    return array if array.ndim >= rank else array.reshape((1,) * (rank - array.ndim) + array.shape)


@dataclass(frozen=True, init=False)
class Spec:
    """An array's shape and dtype, without values: all that planning and profiling read.

    It can be sliced, reshaped and transposed, and passed to `numpy.concatenate`, `stack`,
    `broadcast_to`, `zeros_like` and `full_like`, so the host code of an op runs on it unchanged.
    """

    shape: tuple[int, ...]
    dtype: np.dtype

    def __init__(self, shape: Iterable[int], dtype: Any) -> None:
        sizes = tuple(operator.index(size) for size in shape)
        if any(size < 0 for size in sizes):
            raise ValueError(f"shape {sizes} has a negative size")
        object.__setattr__(self, "shape", sizes)
        object.__setattr__(self, "dtype", as_dtype(dtype))

    @classmethod
    def of(cls, array: Array) -> "Spec":
        return cls(array.shape, array.dtype)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def __getitem__(self, index: Any) -> "Spec":
        return Spec.of(self._phantom()[index])

    def reshape(self, *shape: Any) -> "Spec":
        return Spec.of(self._phantom().reshape(*shape))

    def transpose(self, *axes: Any) -> "Spec":
        return Spec.of(self._phantom().transpose(*axes))

    def __array_function__(self, function: Callable, types: Any, args: Any, kwargs: Any) -> Any:
        rule = _SHAPE_RULES.get(function)
        return NotImplemented if rule is None else rule(*args, **kwargs)

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError(f"{self} has no values: pass it to nk.profile, or use a real array")

    def __repr__(self) -> str:
        return f"Spec({self.shape}, {self.dtype.name!r})"

    def _phantom(self) -> np.ndarray:
        """An array of this shape that takes no memory."""
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)


def _concatenate(parts: Sequence[Array], axis: int = 0) -> Spec:
    shape = list(parts[0].shape)
    shape[axis] = sum(part.shape[axis] for part in parts)
    return Spec(shape, parts[0].dtype)


def _stack(parts: Sequence[Array], axis: int = 0) -> Spec:
    shape = list(parts[0].shape)
    shape.insert(axis % (len(shape) + 1), len(parts))
    return Spec(shape, parts[0].dtype)


def _filled(like: Spec, fill_value: Any = 0, dtype: Any = None, shape: Any = None) -> Spec:
    return Spec(like.shape if shape is None else shape, like.dtype if dtype is None else dtype)


_SHAPE_RULES: dict[Callable, Callable[..., Spec]] = {
    np.concatenate: _concatenate,
    np.stack: _stack,
    np.broadcast_to: lambda spec, shape: Spec.of(np.broadcast_to(spec._phantom(), shape)),
    np.zeros_like: lambda spec, dtype=None, shape=None: _filled(spec, 0, dtype, shape),
    np.full_like: _filled,
}
