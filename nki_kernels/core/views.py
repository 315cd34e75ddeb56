"""The memory under an array, so that a kernel, which takes dense tensors, can use a view of it."""

import math
from typing import NamedTuple

import numpy as np
from numpy.lib.stride_tricks import as_strided

from nki_kernels.arrays import Array


class View(NamedTuple):
    """Where an array lies. The offset and the strides count elements."""

    memory: Array
    """All of its owner's, as a vector."""
    offset: int
    strides: tuple[int, ...]

    def array(self, shape: tuple[int, ...]) -> Array:
        """The array of this shape that lies here."""
        if not isinstance(self.memory, np.ndarray):
            return self.memory.strided(shape, self.strides, self.offset)
        size = self.memory.itemsize
        strides = [stride * size for stride in self.strides]
        return np.ndarray(
            shape, self.memory.dtype, self.memory.view("u1"), self.offset * size, strides
        )

    def span(self, shape: tuple[int, ...]) -> int:
        """The elements from the first to the last of such an array."""
        return 1 + sum((size - 1) * step for size, step in zip(shape, self.strides, strict=True))


def view_of(array: Array) -> View | None:
    """None if the array has no memory to show, as a `Spec`, or lies backward or askew in it."""
    if not array.size:
        return None
    if not isinstance(array, np.ndarray):
        found = array.in_memory() if hasattr(array, "in_memory") else None
        return found and View(*found)
    owner, size = array, array.itemsize
    while isinstance(owner.base, np.ndarray) and min(owner.base.strides, default=-1) >= 0:
        owner = owner.base
    offset = array.ctypes.data - owner.ctypes.data
    if any(step < 0 or step % size for step in (offset, *array.strides)):
        return None
    nbytes = View(None, 0, owner.strides).span(owner.shape) - 1 + owner.itemsize
    first = owner[(slice(1),) * owner.ndim].reshape(1).view("u1")
    memory = as_strided(first, (nbytes // size * size,), (1,)).view(array.dtype)
    return View(memory, offset // size, tuple(step // size for step in array.strides))


def may_overlap_itself(array: Array) -> bool:
    """Whether an axis steps within the reach of finer ones, as no slice or transpose does."""
    if isinstance(array, np.ndarray) and array.size:
        strides, reach = array.strides, array.itemsize
    elif view := view_of(array):
        strides, reach = view.strides, 1
    else:
        return False
    for step, size in sorted(zip(map(abs, strides), array.shape, strict=True)):
        if size > 1 and step < reach:
            return True
        reach += (size - 1) * step
    return False


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
