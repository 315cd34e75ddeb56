"""The functions of `nki.language` that allocate a tile and issue instructions to fill it."""

from collections.abc import Sequence
from typing import Any

from .faults import refuse
from .isa.dma import dma_copy
from .isa.partitions import affine_select
from .isa.scalar_engine import activation
from .isa.vector_engine import memset, tensor_copy, tensor_reduce, tensor_scalar, tensor_tensor
from .language import ndarray
from .names import HBM, SBUF, MemoryRegion
from .numerics import ACTIVATIONS, BINARY, BITWISE, Operator
from .tensor import NkiTensor

_REDUCERS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def full(
    shape: Sequence[int], fill_value: float, dtype: str, buffer: MemoryRegion = SBUF, name: str = ""
) -> NkiTensor:
    tile = ndarray(shape, dtype, buffer, name)
    memset(tile, fill_value)
    return tile


def zeros(
    shape: Sequence[int], dtype: str, buffer: MemoryRegion = SBUF, name: str = ""
) -> NkiTensor:
    return full(shape, 0, dtype, buffer, name)


def ones(
    shape: Sequence[int], dtype: str, buffer: MemoryRegion = SBUF, name: str = ""
) -> NkiTensor:
    return full(shape, 1, dtype, buffer, name)


def load(src: NkiTensor, dtype: str | None = None) -> NkiTensor:
    tile = ndarray(src.shape if src.ndim > 1 else (*src.shape, 1), dtype or src.dtype)
    dma_copy(tile, src)
    return tile


def store(dst: NkiTensor, value: NkiTensor) -> None:
    dma_copy(dst, value)


def shared_identity_matrix(n: int, dtype: str = "uint8", dst: NkiTensor | None = None) -> NkiTensor:
    tile = ndarray((n, n), dtype) if dst is None else dst
    memset(tile, 1)
    affine_select(tile, [[-1, n]], 1, tile, 0)
    return tile


def assign(dst: NkiTensor, value: Any) -> None:
    """`dst[...] = value`."""
    if not isinstance(value, NkiTensor):
        memset(dst, value)
    elif dst.buffer in HBM or value.buffer in HBM:
        dma_copy(dst, value)
    else:
        tensor_copy(dst, value)


def apply_operator(op: Operator, x: Any, *args: Any, **kwargs: Any) -> NkiTensor:
    """An operator called as a function, as in `nl.add(x, y)`."""
    if op.name in _REDUCERS:
        return _reduced(Operator(_REDUCERS[op.name]), x, *args, **kwargs)
    if op.name in ACTIVATIONS:
        return _activated(op, x, *args, **kwargs)
    if op.name in BINARY or op.name in BITWISE:
        return _combined(op, x, *args, **kwargs)
    refuse(f"the simulator lacks {op!r} as a function: use the instructions of nki.isa")


def _activated(op: Operator, x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    result = ndarray(x.shape, dtype or x.dtype)
    activation(result, op, x)
    return result


def _combined(op: Operator, x: Any, y: Any, dtype: str | None = None) -> NkiTensor:
    swap = not isinstance(x, NkiTensor) or (isinstance(y, NkiTensor) and y.size > x.size)
    data, other = (y, x) if swap else (x, y)
    result = ndarray(data.shape, dtype or data.dtype)
    if isinstance(other, NkiTensor) and other.size == data.size:
        tensor_tensor(result, x, y, op)
    else:
        tensor_scalar(result, data, op, other, reverse0=swap)
    return result


def _reduced(
    op: Operator, x: NkiTensor, axis: Any, dtype: str | None = None, keepdims: bool = False
) -> NkiTensor:
    count = 1 if isinstance(axis, int) else len(axis)
    kept = x.shape[: max(x.ndim - count, 1)]
    result = ndarray(kept + (1,) * (count if keepdims else len(kept) == 1), dtype or x.dtype)
    tensor_reduce(result, op, x, axis)
    return result
