"""Reading and writing the values behind a view."""

from typing import Any

import numpy as np

from .faults import refuse
from .indices import Register
from .memory import FRESH, pattern_extent
from .names import ON_CHIP
from .numerics import DTYPES, F32, ITEMSIZE, rounded
from .tensor import NkiTensor


def strided(tensor: NkiTensor, data: np.ndarray | None, dtype: np.dtype) -> np.ndarray:
    """The elements of a direct view within `data`: its storage's bytes, or an array like them."""
    width = dtype.itemsize
    offset, strides = tensor.offset * width, [stride * width for stride in tensor.strides]
    if tensor.buffer in ON_CHIP:
        row, pitch = tensor.storage.allocation.nbytes, tensor.storage.pitch
        offset = offset // row * pitch + offset % row
        strides[0] = strides[0] // row * pitch
    return np.ndarray(tensor.shape, dtype, data, offset, strides)


def elements(tensor: NkiTensor) -> np.ndarray:
    """A writable numpy view of the tensor, in its own dtype."""
    if tensor.indirection:
        tensor = resolved(tensor, skip=False)[0][1]
    return strided(tensor, tensor.storage.data, DTYPES[tensor.dtype])


def rows(tile: NkiTensor) -> np.ndarray:
    """The tile as (partitions, elements), in its own dtype."""
    return elements(tile).reshape(tile.shape[0], -1)


def read(operand: Any) -> Any:
    """A tile as float32 (partitions, elements), or a number as float32."""
    if isinstance(operand, NkiTensor):
        return elements(operand).astype(F32, copy=False).reshape(operand.shape[0], -1)
    return F32(operand)


def copied(src: NkiTensor, dst: NkiTensor) -> np.ndarray:
    """What a copy carries: the same bits within one dtype, else float32."""
    return rows(src) if src.dtype == dst.dtype else read(src)


def write(tile: NkiTensor, values: Any) -> None:
    """Round `values`, which are one number or one for each element, into the tile."""
    values = rounded(values, tile.dtype)
    elements(tile)[...] = values.reshape(tile.shape) if values.ndim else values


def offsets_of(tensor: NkiTensor) -> tuple[np.ndarray, np.ndarray]:
    """An indirect view's run-time offsets, and which of them keep it within its tensor."""
    assert tensor.indirection
    index, stride, limit, per_partition = tensor.indirection
    shape, count = ((1, *tensor.shape[1:]), tensor.shape[0]) if per_partition else (tensor.shape, 1)
    given = [index.value] if isinstance(index, Register) else rows(index).T.reshape(-1)[:count]
    offsets, allocation = np.array(given, np.int64), tensor.storage.allocation
    end = pattern_extent(shape, tensor.strides)[1] + tensor.offset
    size = allocation.partitions * allocation.nbytes // ITEMSIZE[tensor.dtype]
    return offsets, (offsets >= 0) & (offsets < limit) & (end + offsets * stride <= size)


def resolved(tensor: NkiTensor, skip: bool) -> list[tuple[slice, NkiTensor]]:
    """Direct views for an indirect one, each with the part of dimension 0 that it stands for.

    An offset out of bounds is an error, or with `skip` leaves its part out.
    """
    if not tensor.indirection:
        return [(slice(None), tensor)]
    _, stride, limit, per_partition = tensor.indirection
    shape = (1, *tensor.shape[1:]) if per_partition else tensor.shape
    offsets, inside = offsets_of(tensor)
    if not skip and not inside.all():
        problem = f"run-time offset {offsets[~inside][0]} leads outside its tensor"
        remedy = f"the view ({tensor}) must start at 0 to {limit - 1}, and end within that tensor"
        refuse(f"{problem}: {remedy}", "out-of-bounds")
    views = []
    for row in np.flatnonzero(inside).tolist():
        offset = tensor.offset + int(offsets[row]) * stride
        view = NkiTensor(tensor.storage, tensor.dtype, shape, tensor.strides, offset)
        views.append((slice(row, row + 1) if per_partition else slice(None), view))
    return views


def unwritten(height: int, like: np.ndarray) -> np.ndarray:
    """So many rows of fresh memory, with the length and dtype of those in `like`."""
    return np.full((height, like[0].nbytes), FRESH, np.uint8).view(like.dtype)


def bits(tile: NkiTensor) -> np.ndarray:
    """The bit patterns of an integer tile, as unsigned (partitions, elements)."""
    return rows(tile).view(f"u{ITEMSIZE[tile.dtype]}")


def write_bits(tile: NkiTensor, patterns: np.ndarray) -> None:
    write(tile, patterns.astype(DTYPES[tile.dtype]))
