"""The arithmetic of shapes and strides behind a view."""

import functools
import operator
from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np

from .faults import refuse
from .indices import DynamicSlice, Register
from .names import ON_CHIP, MemoryRegion

Layout = tuple[tuple[int, ...], tuple[int, ...], int]
"""A shape, its strides, and an offset."""

_KNOWN: dict[tuple, Layout] = {}
_MOST_KNOWN = 20_000


class View(Protocol):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    buffer: MemoryRegion


@functools.lru_cache(maxsize=4096)
def row_major(shape: tuple[int, ...]) -> tuple[int, ...]:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * shape[dim]
    return tuple(strides)


def indexed(tensor: View, key: Any) -> Layout | None:
    """The layout of `tensor[key]`, or None if an index is known only at run time.

    Unrolled loops repeat a few of these, so they are remembered.
    """
    # Slices can't be hashed before Python 3.12, and their text also tells 1 from 1.0.
    question = (tensor.shape, tensor.strides, tensor.buffer, repr(key))
    layout = _KNOWN.get(question)
    if layout is None:
        keys = spelled_out(tensor, key)
        if any(map(is_run_time, keys)):
            return None
        if len(_KNOWN) >= _MOST_KNOWN:
            _KNOWN.clear()
        layout = _KNOWN[question] = _indexed(tensor, keys)
    return layout


def is_run_time(index: Any) -> bool:
    return isinstance(index, Register | DynamicSlice) or hasattr(index, "storage")


def spelled_out(tensor: View, key: Any) -> tuple:
    """The indices in `key`, with slices for an ellipsis."""
    keys, rank = key if type(key) is tuple else (key,), len(tensor.shape)
    for at, item in enumerate(keys):
        if item is ...:
            keys = keys[:at] + (slice(None),) * (rank - len(keys) + 1) + keys[at + 1 :]
            break
    if len(keys) > rank:
        refuse(f"{len(keys)} indices into {tensor}")
    return keys


def _indexed(tensor: View, keys: tuple) -> Layout:
    on_chip = tensor.buffer in ON_CHIP
    shape, strides, offset = [], [], 0
    for dim, item in enumerate(keys):
        size, stride = tensor.shape[dim], tensor.strides[dim]
        if type(item) is slice:
            start, stop = _integer(item.start, 0), _integer(item.stop, size)
            step = _integer(item.step, 1)
            start, stop = start + size * (start < 0), stop + size * (stop < 0)
            if not (0 <= start <= stop - on_chip and stop <= size and step >= 1):
                refuse(f"{start}:{stop}:{step} is empty or outside dimension {dim} of {tensor}")
            shape.append((stop - start + step - 1) // step)
            strides.append(stride * step)
        else:
            start = _integer(item)
            if not -size <= start < size:
                refuse(f"index {start} is outside dimension {dim} of {tensor}")
            start %= size
            if on_chip and dim == 0:
                shape.append(1)
                strides.append(stride)
        offset += start * stride
    shape += tensor.shape[len(keys) :]
    strides += tensor.strides[len(keys) :]
    if len(shape) <= on_chip:
        shape.append(1)
        strides.append(1)
    return tuple(shape), tuple(strides), offset


def _integer(index: Any, default: int | None = None) -> int:
    index = default if index is None else index
    if not isinstance(index, int | np.integer):
        refuse(f"an index must be a compile-time integer or a slice, not {index!r}: see nl.ds")
    return operator.index(index)


def restrided(
    shape: Sequence[int], strides: Sequence[int], sizes: Sequence[int]
) -> list[int] | None:
    """Strides that walk the same elements in the shape `sizes`, if any do."""
    runs: list[tuple[int, int]] = []
    for size, stride in zip(shape, strides, strict=True):
        if runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size > 1:
            runs.append((size, stride))
    result, left, step = [], 1, 1
    for size in reversed(sizes):
        if left == 1 and size > 1:
            left, step = runs.pop()
        if left % size:
            return None
        result.append(step)
        left, step = left // size, step * size
    return result[::-1]
