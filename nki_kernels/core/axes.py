"""Arrays with named axes. An axis follows the problem's axis of that name wherever it is cut."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from nki_kernels.core.partition import Box

Names: TypeAlias = tuple[str | int, ...]
"""An array's axes. A number stands for an axis of that size."""
Axes: TypeAlias = Mapping[str, Names]
Spans: TypeAlias = dict[str, range]
"""A part of a problem: a range along some of its axes."""


class Multiple(str):
    """An axis with so many `times` the elements of the named one: a weight's rows, by heads."""

    times: int = 1

    @classmethod
    def of(cls, name: str, times: int) -> "Multiple":
        axis = cls(name)
        axis.times = times
        return axis


def times(axis: str | None) -> int:
    return axis.times if isinstance(axis, Multiple) else 1


@dataclass(frozen=True)
class Tensor:
    """An operand or a result. `axes` has each axis's name, or None if it is never cut."""

    shape: tuple[int, ...]
    dtype: np.dtype
    axes: tuple[str | None, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def box(self, spans: Mapping[str, range]) -> Box:
        """The part of the array that belongs to these ranges of the problem."""
        return tuple(
            range(spans[axis].start * times(axis), spans[axis].stop * times(axis))
            if axis and axis in spans
            else range(size)
            for axis, size in zip(self.axes, self.shape, strict=True)
        )

    def spans(self, box: Box) -> Spans:
        """The reverse of `box`."""
        pairs = ((axis, span) for axis, span in zip(self.axes, box, strict=True) if axis)
        return {axis: range(s.start // times(axis), s.stop // times(axis)) for axis, s in pairs}


def followed(shape: tuple[Any, ...], names: Names) -> tuple[str | None, ...]:
    """The axes of an array. As in numpy it lines up with the last names, and a 1 broadcasts."""
    pairs = zip(names[len(names) - len(shape) :], shape, strict=True)
    return tuple(
        name if isinstance(name, str) and not (isinstance(size, int) and size == 1) else None
        for name, size in pairs
    )


def batch_axes(*arrays: Any) -> tuple[str, ...]:
    """Names for what lies before these arrays' matrices. It broadcasts, so it can't be one axis."""
    count = max(array.ndim for array in arrays) - 2
    return ("batch",) if count == 1 else tuple(f"batch{index}" for index in range(count))


def row_axes(array: Any) -> tuple[str, ...]:
    """For an op on each row alone."""
    return (*batch_axes(array), "m", "columns")[-array.ndim :]


def in_layout(heads_first: tuple[Any, ...], layout: str | None) -> tuple[Any, ...]:
    """The names or sizes of (batch, heads, tokens, ...), with the tokens second for "NHD"."""
    batch, heads, tokens, *rest = heads_first
    return (batch, tokens, heads, *rest) if layout == "NHD" else heads_first


def dimension_of(axis: str) -> str:
    """What meshes and descriptions call an axis: "batch" for every one of `batch_axes`."""
    return "batch" if axis.startswith("batch") else axis
