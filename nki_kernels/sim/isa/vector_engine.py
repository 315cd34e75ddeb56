"""The vector engine's instructions. Some can be given to the scalar engine or GpSimd."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .. import names
from ..core import running
from ..faults import refuse
from ..names import ON_CHIP, SBUF
from ..numerics import BINARY, BITWISE, F32, INTEGERS, REDUCTIONS, UNARY, Operator
from ..tensor import NkiTensor
from ..values import read, rows, write
from .accumulation import reduce_into
from .operands import (
    FLOAT32,
    compute,
    engine_name,
    not_both_in_psum,
    operator_name,
    per_row,
    require,
    same_size,
    since,
)

ANY_ENGINE = names.engine.unknown
_EXACT = frozenset(("int32", "uint32"))


def _apply(op: str, left: Any, right: Any, reverse: bool = False) -> np.ndarray:
    if op in UNARY:
        return UNARY[op](left).astype(F32, copy=False)
    result = BINARY[op](right, left) if reverse else BINARY[op](left, right)
    return result.astype(F32, copy=False)


def _apply_to_bits(op: str, left: np.ndarray, right: Any, reverse: bool = False) -> np.ndarray:
    bits = np.asarray(rows(right) if isinstance(right, NkiTensor) else right or 0)
    pair = (left, bits.astype(left.dtype))
    return BITWISE[op](*(pair[::-1] if reverse else pair))


def _require_integers(**tiles: NkiTensor) -> None:
    for role, tile in tiles.items():
        if tile.dtype not in INTEGERS:
            refuse(f"a bitwise operator takes integers, not {role} ({tile})")


def tensor_copy(
    dst: NkiTensor, src: NkiTensor, engine: names.engine = ANY_ENGINE, name: str | None = None
) -> None:
    """Copy bit for bit, or through float32 to another dtype."""
    unit = engine_name(engine, "vector", "scalar", "gpsimd")
    core = since(3, "a copy on the scalar engine") if unit == "scalar" else running()
    same_size(dst, src=src)
    compute(core, "tensor_copy", unit, {"dst": dst}, {"src": src})
    if core.values:
        write(dst, rows(src) if src.dtype == dst.dtype else read(src))


def memset(
    dst: NkiTensor, value: float, engine: names.engine = ANY_ENGINE, name: str | None = None
) -> None:
    core = running()
    require(ON_CHIP, dst=dst)
    compute(core, "memset", engine_name(engine, "vector", "gpsimd"), {"dst": dst}, {})
    if core.values:
        write(dst, value)


def tensor_tensor(
    dst: NkiTensor,
    data1: NkiTensor,
    data2: NkiTensor,
    op: Operator,
    engine: names.engine = ANY_ENGINE,
    name: str | None = None,
) -> None:
    """data1 op data2. Only GpSimd is exact on 32-bit integers; the rest is float32."""
    core = running()
    same_size(dst, data1=data1, data2=data2)
    not_both_in_psum(data1=data1, data2=data2)
    function = operator_name("op", op, BINARY, BITWISE)
    integers = all(tile.dtype in _EXACT and tile.buffer is SBUF for tile in (dst, data1, data2))
    prefers_gpsimd = function == "power" or (integers and function in BINARY)
    unit = engine_name(engine, *(("gpsimd", "vector") if prefers_gpsimd else ("vector", "gpsimd")))
    if function in BITWISE:
        _require_integers(dst=dst, data1=data1, data2=data2)
    compute(core, "tensor_tensor", unit, {"dst": dst}, {"data1": data1, "data2": data2})
    if not core.values:
        return
    if function in BITWISE:
        write(dst, _apply_to_bits(function, rows(data1), data2))
    elif integers and unit == "gpsimd":
        write(dst, BINARY[function](rows(data1), rows(data2)).astype(dst.dtype))
    else:
        write(dst, _apply(function, read(data1), read(data2)))


def tensor_scalar(
    dst: NkiTensor,
    data: NkiTensor,
    op0: Operator,
    operand0: NkiTensor | float,
    reverse0: bool = False,
    op1: Operator | None = None,
    operand1: NkiTensor | float | None = None,
    reverse1: bool = False,
    engine: names.engine = ANY_ENGINE,
    name: str | None = None,
) -> None:
    """(data op0 operand0) op1 operand1, each operand a number or one value for each partition."""
    core = running()
    same_size(dst, data=data)
    steps = [(operator_name("op0", op0, BINARY, UNARY, BITWISE), operand0, reverse0)]
    bitwise = steps[0][0] in BITWISE
    if op1 is not None:
        tables = (BITWISE,) if bitwise else (BINARY, UNARY)
        steps.append((operator_name("op1", op1, *tables), operand1, reverse1))  # type: ignore[arg-type]
    if bitwise:
        _require_integers(dst=dst, data=data)
    unit, ops = engine_name(engine, "vector", "scalar", "gpsimd"), [step[0] for step in steps]
    if unit == "scalar" and ops not in (["multiply"], ["add"], ["multiply", "add"]):
        refuse(f"the scalar engine can only multiply and then add, not {' and '.join(ops)}")
    if unit == "gpsimd" and ops != ["rsqrt"]:
        refuse(f"GpSimd can only take rsqrt, not {' and '.join(ops)}")
    columns = per_row(data, None if bitwise else FLOAT32, operand0=operand0, operand1=operand1)
    compute(core, "tensor_scalar", unit, {"dst": dst}, {"data": data} | columns)
    if core.values:
        result = rows(data) if bitwise else read(data)
        for op, operand, reverse in steps:
            if bitwise:
                result = _apply_to_bits(op, result, operand, reverse)
            else:
                result = _apply(op, result, read(operand), reverse)
        write(dst, result)


def scalar_tensor_tensor(
    dst: NkiTensor,
    data: NkiTensor,
    op0: Operator,
    operand0: NkiTensor | float,
    op1: Operator,
    operand1: NkiTensor,
    reverse0: bool = False,
    reverse1: bool = False,
    name: str | None = None,
) -> None:
    """(data op0 operand0) op1 operand1, where operand1 is a whole tile."""
    core = running()
    same_size(dst, data=data, operand1=operand1)
    not_both_in_psum(data=data, operand1=operand1)
    first, second = operator_name("op0", op0, BINARY), operator_name("op1", op1, BINARY)
    inputs = {"data": data, "operand1": operand1} | per_row(data, None, operand0=operand0)
    compute(core, "scalar_tensor_tensor", "vector", {"dst": dst}, inputs)
    if core.values:
        partial = _apply(first, read(data), read(operand0), reverse0)
        write(dst, _apply(second, partial, read(operand1), reverse1))


def tensor_scalar_reduce(
    dst: NkiTensor,
    data: NkiTensor,
    op0: Operator,
    operand0: NkiTensor | float,
    reduce_op: Operator,
    reduce_res: NkiTensor | None = None,
    reverse0: bool = False,
    reduce_cmd: names.reduce_cmd = names.reduce_cmd.reset_reduce,
    reduce_init: NkiTensor | float | None = None,
    reduce_res_negate: bool = False,
    name: str | None = None,
) -> None:
    """data op0 operand0, whose rows are also reduced into the vector engine's accumulator."""
    core = running()
    same_size(dst, data=data)
    op, fold = operator_name("op0", op0, BINARY), operator_name("reduce_op", reduce_op, REDUCTIONS)
    if reverse0:
        refuse("reverse0 is not supported")
    if (reduce_cmd is names.reduce_cmd.load_reduce) != (reduce_init is not None):
        refuse("reduce_init and reduce_cmd.load_reduce go together")
    inputs = {"data": data} | per_row(data, FLOAT32, operand0=operand0, reduce_init=reduce_init)
    outputs = {"dst": dst} | per_row(data, None, reduce_res=reduce_res)
    compute(core, "tensor_scalar_reduce", "vector", outputs, inputs)
    if core.values:
        result = _apply(op, read(data), read(operand0))
        write(dst, result)
        reduce_into(
            core, "vector", result, fold, reduce_cmd, reduce_res, reduce_init, reduce_res_negate
        )


def tensor_reduce(
    dst: NkiTensor,
    op: Operator,
    data: NkiTensor,
    axis: int | Sequence[int],
    negate: bool = False,
    keepdims: bool = False,
    name: str | None = None,
) -> None:
    """Reduce over the last free dimensions."""
    core = running()
    require(ON_CHIP, dst=dst, data=data)
    function = REDUCTIONS[operator_name("op", op, REDUCTIONS)][0]
    axes = sorted(a % data.ndim for a in ((axis,) if isinstance(axis, int) else axis))
    if not axes or axes[0] == 0 or axes != list(range(axes[0], data.ndim)):
        refuse(f"axis {axis} must name the last free dimensions of data ({data})")
    kept = data.shape[: axes[0]]
    if dst.shape[0] != kept[0] or dst.size != np.prod(kept):
        refuse(f"dst ({dst}) must hold the result's {kept} elements")
    compute(core, "tensor_reduce", "vector", {"dst": dst}, {"data": data})
    if core.values:
        result = function.reduce(read(data).reshape(dst.size, -1), axis=1).astype(F32)
        write(dst, -result if negate else result)


def reciprocal(dst: NkiTensor, data: NkiTensor, name: str | None = None) -> None:
    core = running()
    same_size(dst, data=data)
    compute(core, "reciprocal", "vector", {"dst": dst}, {"data": data})
    if core.values:
        write(dst, 1 / read(data))
