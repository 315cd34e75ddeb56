"""The functions of `nki.language` that allocate a tile and issue instructions to fill it."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from .assignment import assign
from .core import running
from .faults import refuse
from .isa.dma import dma_copy
from .isa.operands import require
from .isa.partitions import affine_select, nc_stream_shuffle
from .isa.scalar_engine import activation, activation_reduce
from .isa.selections import tensor_copy_predicated
from .isa.tensor_engine import nc_matmul, nc_transpose
from .isa.vector_engine import (
    memset,
    reciprocal,
    tensor_copy,
    tensor_reduce,
    tensor_scalar,
    tensor_tensor,
)
from .language import ndarray
from .names import HBM, ON_CHIP, PSUM, SBUF, MemoryRegion
from .numerics import ACTIVATIONS, BINARY, BITWISE, INTEGERS, Operator
from .tensor import NkiTensor

_REDUCERS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


def full(
    shape: Sequence[int], fill_value: float, dtype: str, buffer: MemoryRegion = SBUF, name: str = ""
) -> NkiTensor:
    tile = ndarray(shape, dtype, buffer, name)
    memset(tile, int(fill_value) if dtype in INTEGERS else fill_value)
    return tile


def zeros(
    shape: Sequence[int], dtype: str, buffer: MemoryRegion = SBUF, name: str = ""
) -> NkiTensor:
    return full(shape, 0, dtype, buffer, name)


def ones(
    shape: Sequence[int], dtype: str, buffer: MemoryRegion = SBUF, name: str = ""
) -> NkiTensor:
    return full(shape, 1, dtype, buffer, name)


def empty_like(
    x: NkiTensor, dtype: str | None = None, buffer: MemoryRegion | None = None, name: str = ""
) -> NkiTensor:
    return ndarray(x.shape, dtype or x.dtype, buffer or SBUF, name)


def zeros_like(
    x: NkiTensor, dtype: str | None = None, buffer: MemoryRegion | None = None, name: str = ""
) -> NkiTensor:
    return zeros(x.shape, dtype or x.dtype, buffer or SBUF, name)


def load(src: NkiTensor, dtype: str | None = None) -> NkiTensor:
    require(HBM, src=src)
    tile = ndarray(src.shape if src.ndim > 1 else (*src.shape, 1), dtype or src.dtype)
    dma_copy(tile, src)
    return tile


def load_transpose2d(src: NkiTensor, dtype: str | None = None) -> NkiTensor:
    require(HBM, src=src)
    return load(src.permute((1, 0)), dtype)


def store(dst: NkiTensor, value: NkiTensor) -> None:
    require(HBM, dst=dst)
    require((SBUF,), value=value)
    dma_copy(dst, value)


def shared_identity_matrix(n: int, dtype: str = "uint8", dst: NkiTensor | None = None) -> NkiTensor:
    tile = ndarray((n, n), dtype) if dst is None else dst
    memset(tile, 1)
    affine_select(tile, [[-1, n]], 1, tile, 0)
    return tile


def expand_dims(x: NkiTensor, axis: int) -> NkiTensor:
    return x.expand_dim(axis % (x.ndim + 1))


def broadcast_to(x: NkiTensor, shape: Sequence[int], dtype: str | None = None) -> NkiTensor:
    require(ON_CHIP, x=x)
    if len(shape) != x.ndim or any(x.shape[d] not in (1, shape[d]) for d in range(x.ndim)):
        refuse(f"x ({x}) doesn't broadcast to {tuple(shape)}")
    if x.shape == tuple(shape) and dtype in (None, x.dtype):
        return x
    for dim in range(1, x.ndim):
        x = x if x.shape[dim] == shape[dim] else x.broadcast(dim, shape[dim])
    result = _copied(x, dtype)
    if x.shape[0] == shape[0]:
        return result
    row, result = result, ndarray(shape, result.dtype)
    for start in range(0, shape[0], 32):
        nc_stream_shuffle(result[start : min(start + 32, shape[0])], row, [0] * 32)
    return result


def transpose(x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    moved = ndarray(x.shape[::-1], x.dtype if running().chip.generation >= 3 else "float32", PSUM)
    nc_transpose(moved, x)
    return _copied(moved, dtype or x.dtype)


def matmul(x: NkiTensor, y: NkiTensor, transpose_x: bool = False) -> NkiTensor:
    if not transpose_x:
        refuse("AWS's compiler supports it only with transpose_x=True")
    product = ndarray((x.shape[1], y.shape[1]), "float32", PSUM)
    nc_matmul(product, x, y)
    return product


def where(condition: NkiTensor, x: Any, y: Any, dtype: str | None = None) -> NkiTensor:
    result = empty_like(condition, dtype or x.dtype)
    assign(result, y)
    chosen = _combined(Operator("not_equal"), condition, 0.0, "uint8")
    tensor_copy_predicated(result, _copied(x, result.dtype), chosen)
    return result


def negative(x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    return _combined(Operator("multiply"), x, -1.0, dtype)


def mean(x: NkiTensor, axis: Any, dtype: str | None = None, keepdims: bool = False) -> NkiTensor:
    total = _reduced(Operator("add"), x, axis, "float32", keepdims)
    return _combined(Operator("multiply"), total, total.size / x.size, dtype or x.dtype)


def softmax(x: NkiTensor, axis: Any = -1, dtype: str | None = None) -> NkiTensor:
    shift = negative(_reduced(Operator("maximum"), x, axis, "float32"))
    weights, total, result = empty_like(x, "float32"), empty_like(shift), empty_like(x, dtype)
    activation_reduce(weights, Operator("exp"), x, Operator("add"), total, bias=shift)
    tensor_scalar(result, weights, Operator("multiply"), _reciprocal(total))
    return result


class Function(Operator):
    """The operators that a kernel holds, which it can also call."""

    def __call__(self, *args: Any, **kwargs: Any) -> NkiTensor:
        return apply_operator(self, *args, **kwargs)


def apply_operator(op: Operator, x: Any, *args: Any, **kwargs: Any) -> NkiTensor:
    """An operator called as a function, as in `nl.add(x, y)`."""
    if op.name in _REDUCERS:
        return _reduced(Operator(_REDUCERS[op.name]), x, *args, **kwargs)
    if op.name in _SPECIAL:
        return _SPECIAL[op.name](x, *args, **kwargs)
    if op.name in ACTIVATIONS:
        return _activated(op, x, *args, **kwargs)
    if op.name in (*BINARY, *BITWISE, "divide", "mod", "fmod"):
        return _combined(op, x, *args, **kwargs)
    refuse(f"the simulator lacks {op!r} as a function: use the instructions of nki.isa")


def _activated(op: Operator, x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    result = empty_like(x, dtype)
    activation(result, op, x)
    return result


def _combined(op: Operator, x: Any, y: Any, dtype: str | None = None) -> NkiTensor:
    swap = not isinstance(x, NkiTensor)
    data, other = (y, x) if swap else (x, y)
    result = ndarray(data.shape, dtype or data.dtype)
    if isinstance(other, NkiTensor):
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


def _copied(x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    result = empty_like(x, dtype)
    tensor_copy(result, x)
    return result


def _reciprocal(x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    result = empty_like(x, dtype)
    reciprocal(result, x)
    return result


def _sine(x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    """Unlike the instruction, it first brings `x` to within pi of zero."""
    turns = _combined(Operator("multiply"), x, 1 / math.tau, "float32")
    fraction = _combined(Operator("subtract"), turns, _copied(turns, "int32"))
    result = empty_like(x, dtype)
    activation(result, Operator("sin"), fraction, scale=math.tau)
    return result


_SPECIAL: dict[str, Callable[..., NkiTensor]] = {
    "copy": _copied,
    "reciprocal": _reciprocal,
    "sin": _sine,
    "rsqrt": lambda x, dtype=None: _combined(Operator("rsqrt"), x, None, dtype),
    "invert": lambda x, dtype=None: _combined(Operator("invert"), x, None, dtype),
    "logical_not": lambda x, dtype=None: _combined(Operator("logical_xor"), x, 1, dtype),
}
"""The operators that, as functions, are not the instruction that their table suggests."""
