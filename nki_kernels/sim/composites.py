"""Operators called as functions, as in `nl.add(x, y)`. Each allocates a tile for its result."""

import math
from collections.abc import Callable
from typing import Any

from .faults import refuse
from .isa.operands import row_length
from .isa.scalar_engine import activation
from .isa.vector_engine import (
    reciprocal,
    tensor_copy,
    tensor_reduce,
    tensor_scalar,
    tensor_tensor,
)
from .language import ndarray
from .names import SBUF, engine
from .numerics import ACTIVATIONS, BINARY, BITWISE, Operator
from .tensor import NkiTensor

_REDUCERS = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}


class Function(Operator):
    """The operators that a kernel holds, which it can also call."""

    def __call__(self, *args: Any, **kwargs: Any) -> NkiTensor:
        if self.name in _REDUCERS:
            return reduced(Operator(_REDUCERS[self.name]), *args, **kwargs)
        if self.name in _SPECIAL:
            return _SPECIAL[self.name](*args, **kwargs)
        if self.name in ACTIVATIONS:
            return activated(self, *args, **kwargs)
        if self.name in (*BINARY, *BITWISE, "divide", "mod", "fmod"):
            return combined(self, *args, **kwargs)
        refuse("it is only an operator: pass it to an instruction of nki.isa")


def tile_like(x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    return ndarray(x.shape, dtype or x.dtype, SBUF)


def activated(op: Operator, x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    result = tile_like(x, dtype)
    activation(result, op, x)
    return result


def combined(op: Operator, x: Any, y: Any, dtype: str | None = None) -> NkiTensor:
    """Either operand may be a number, or one value for each partition."""
    swap = _is_per_row(x, y)
    data, other = (y, x) if swap else (x, y)
    result = ndarray(data.shape, dtype or data.dtype)
    if _is_per_row(other, data):
        tensor_scalar(result, data, op, other, reverse0=swap)
    else:
        tensor_tensor(result, x, y, op)
    return result


def _is_per_row(operand: Any, data: Any) -> bool:
    if not isinstance(operand, NkiTensor):
        return True
    return isinstance(data, NkiTensor) and row_length(operand) == 1 < row_length(data)


def reduced(
    op: Operator, x: NkiTensor, axis: Any, dtype: str | None = None, keepdims: bool = False
) -> NkiTensor:
    count = 1 if isinstance(axis, int) else len(axis)
    kept = x.shape[: max(x.ndim - count, 1)]
    result = ndarray(kept + (1,) * (count if keepdims else len(kept) == 1), dtype or x.dtype)
    tensor_reduce(result, op, x, axis)
    return result


def copied(x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    result = tile_like(x, dtype)
    tensor_copy(result, x)
    return result


def inverted(x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    result = tile_like(x, dtype)
    reciprocal(result, x)
    return result


def sine(x: NkiTensor, dtype: str | None = None, ahead: float = 0.0) -> NkiTensor:
    """Unlike the instruction, it first brings `x`, plus `ahead` turns, to within pi of zero."""
    turns = tile_like(x, "float32")
    tensor_scalar(turns, x, Operator("multiply"), 1 / math.tau, op1=Operator("add"), operand1=ahead)
    fraction = combined(Operator("subtract"), turns, copied(turns, "int32"))
    result = tile_like(x, dtype)
    activation(result, Operator("sin"), fraction, scale=math.tau)
    return result


def _log1p(x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    result = tile_like(x, dtype)
    activation(result, Operator("log1p"), x, engine=engine.gpsimd)
    return result


_SPECIAL: dict[str, Callable[..., NkiTensor]] = {
    "copy": copied,
    "log1p": _log1p,
    "reciprocal": inverted,
    "sin": sine,
    "rsqrt": lambda x, dtype=None: combined(Operator("rsqrt"), x, None, dtype),
    "invert": lambda x, dtype=None: combined(Operator("invert"), x, None, dtype),
    "logical_not": lambda x, dtype=None: combined(Operator("logical_xor"), x, 1, dtype),
}
"""The operators that, as functions, are not the instruction that their table suggests."""
