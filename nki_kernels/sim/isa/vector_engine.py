"""The vector engine's instructions. Some can be given to the scalar engine or GpSimd."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from .. import names
from ..core import running
from ..faults import breach, refuse
from ..inexact import from_table
from ..names import ON_CHIP, SBUF
from ..numerics import (
    BINARY,
    BITWISE,
    BITWISE_REDUCTIONS,
    F32,
    FLOATS,
    INTEGERS,
    REDUCTIONS,
    TRN3_OPERATORS,
    UNARY,
    Operator,
)
from ..tensor import NkiTensor
from ..values import bits, read, rows, write, write_bits
from .accumulators import WITHOUT_IDLE, check_initial, reduce_into
from .operands import (
    FLOAT32,
    compute,
    engine_name,
    member,
    not_both_in_psum,
    of_dtype,
    of_kind,
    operator_name,
    per_row,
    require,
    same_size,
    since,
)

ANY_ENGINE = names.engine.unknown
_FOLDS = ("add", "multiply", "max", "maximum", "min", "minimum")
_ON_TWO_TILES = BINARY.keys() - TRN3_OPERATORS
_ON_GPSIMD = ("add", "subtract", "multiply", "power")
_EXACT = frozenset(("int32", "uint32"))


def _apply(op: str, left: Any, right: Any, reverse: bool = False) -> np.ndarray:
    if op in UNARY:
        return UNARY[op](left).astype(F32, copy=False)
    result = BINARY[op](right, left) if reverse else BINARY[op](left, right)
    return result.astype(F32, copy=False)


def _apply_to_bits(op: str, left: np.ndarray, right: Any, reverse: bool = False) -> np.ndarray:
    other = bits(right) if isinstance(right, NkiTensor) else np.asarray(right or 0)
    pair = (left, other.astype(left.dtype))
    return BITWISE[op](*(pair[::-1] if reverse else pair))


def _step(number: int, op: Any, operand: Any, *tables: Collection[str]) -> str:
    """The name of an operator that is applied to a tile and, unless it is unary, `operand`."""
    function = operator_name(f"op{number}", op, *tables)
    if function in TRN3_OPERATORS:
        since(4, f"op{number}={op}")
    if function in UNARY or function in ("invert", "bypass"):
        if function != "bypass" and operand not in (None, 0):
            refuse(f"operand{number} must be None or 0, since {op} is unary")
    elif operand is None:
        refuse(f"op{number}={op} needs operand{number}")
    return function


def _warn_if_inexact(dst: NkiTensor, data: NkiTensor, *more: Any) -> None:
    """Of integers that go through float32: those of `data`, and `more` operands and results."""
    if dst.dtype not in _EXACT or data.dtype not in _EXACT:
        return
    if any((np.abs(values) > 2**24).any() for values in (read(data), *more)):
        breach(
            "inexact-integers",
            f"dst ({dst}) is computed in float32, inexact past 2**24: only GpSimd is exact",
        )


def _choice(engine: names.engine) -> str:
    """Tells the timing model when the compiler picks the engine, which it does by workload."""
    return "any engine" if engine is ANY_ENGINE else ""


def tensor_copy(
    dst: NkiTensor, src: NkiTensor, engine: names.engine = ANY_ENGINE, name: str | None = None
) -> None:
    """Copy bit for bit; through float32 to another dtype, or on the scalar engine."""
    unit = engine_name(engine, "vector", "scalar", "gpsimd")
    core = since(3, "a copy on the scalar engine") if unit == "scalar" else running()
    same_size(dst, src=src)
    compute(core, "tensor_copy", unit, {"dst": dst}, {"src": src}, _choice(engine))
    if core.values and dst.dtype == src.dtype and unit != "scalar":
        write(dst, rows(src))
    elif core.values:
        _warn_if_inexact(dst, src)
        write(dst, read(src))


def memset(
    dst: NkiTensor, value: float, engine: names.engine = ANY_ENGINE, name: str | None = None
) -> None:
    core = running()
    require(ON_CHIP, dst=dst)
    unit = engine_name(engine, "vector", "gpsimd")
    of_kind(dst, "value", value)
    compute(core, "memset", unit, {"dst": dst}, {}, _choice(engine))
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
    function = operator_name("op", op, _ON_TWO_TILES, BITWISE.keys() - {"invert"})
    integers = all(tile.dtype in _EXACT and tile.buffer is SBUF for tile in (dst, data1, data2))
    units = ["gpsimd", "vector"] if integers else ["vector", "gpsimd"]
    if function in BITWISE:
        of_dtype(INTEGERS, dst=dst, data1=data1, data2=data2)
        units = ["vector"]
    unit = engine_name(engine, *(["gpsimd"] if function == "power" else units))
    if unit == "gpsimd" and function not in _ON_GPSIMD:
        problem = f"it runs on GpSimd, which is reported to lack {op}"
        breach("gpsimd-operator", f"{problem}: pass engine=nisa.engine.vector")
    compute(core, "tensor_tensor", unit, {"dst": dst}, {"data1": data1, "data2": data2})
    if not core.values:
        return
    if function in BITWISE:
        write_bits(dst, _apply_to_bits(function, bits(data1), data2))
    elif integers and unit == "gpsimd":
        write(dst, BINARY[function](rows(data1), rows(data2)).astype(dst.dtype))
    else:
        result = _apply(function, read(data1), read(data2))
        _warn_if_inexact(dst, data1, read(data2), result)
        write(dst, result)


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
    steps: list[tuple[str, Any, bool]] = [
        (_step(0, op0, operand0, BINARY, UNARY, BITWISE), operand0, reverse0)
    ]
    bitwise = steps[0][0] in BITWISE
    if op1 is not None:
        tables = (BITWISE,) if bitwise else (BINARY, UNARY)
        steps.append((_step(1, op1, operand1, *tables), operand1, reverse1))
    elif operand1 is not None:
        refuse("operand1 must be None without op1")
    if bitwise:
        of_dtype(INTEGERS, dst=dst, data=data)
    unit = _engine_for([step[0] for step in steps], engine)
    columns = per_row(data, INTEGERS if bitwise else FLOAT32, operand0=operand0, operand1=operand1)
    compute(core, "tensor_scalar", unit, {"dst": dst}, {"data": data} | columns)
    if core.values and bitwise:
        result = bits(data)
        for op, operand, reverse in steps:
            result = _apply_to_bits(op, result, operand, reverse)
        write_bits(dst, result)
    elif core.values:
        result = read(data)
        for op, operand, reverse in steps:
            result = _apply(op, result, read(operand), reverse)
        _warn_if_inexact(dst, data, result)
        write(dst, result)


def _engine_for(ops: list[str], requested: names.engine) -> str:
    if ops == ["rsqrt"]:
        return engine_name(requested, "gpsimd")
    unit = engine_name(requested, "vector", "scalar")
    if unit == "scalar" and ops not in (["multiply"], ["add"], ["multiply", "add"]):
        refuse(f"the scalar engine can only multiply and then add, not {' and '.join(ops)}")
    return unit


def scalar_tensor_tensor(
    dst: NkiTensor,
    data: NkiTensor,
    op0: Operator,
    operand0: NkiTensor | float,
    op1: Operator,
    operand1: NkiTensor,
    reverse0: bool = False,
    reverse1: bool = False,
    reduce_cmd: names.reduce_cmd = names.reduce_cmd.reset_reduce,
    reduce_op: Operator | None = None,
    reduce_res: NkiTensor | None = None,
    name: str | None = None,
) -> None:
    """(data op0 operand0) op1 operand1, where operand1 is a whole tile. Its rows can be summed."""
    core = running()
    same_size(dst, data=data, operand1=operand1)
    not_both_in_psum(data=data, operand1=operand1)
    first, second = _step(0, op0, operand0, BINARY), _step(1, op1, operand1, BINARY)
    inputs = {"data": data, "operand1": operand1} | per_row(data, None, operand0=operand0)
    reduce_cmd = member(names.reduce_cmd, reduce_cmd, "reset_reduce", "reduce")
    if reduce_op is not None:
        operator_name("reduce_op", reduce_op, ("add",))
    outputs = {"dst": dst} | per_row(data, None, reduce_res=reduce_res)
    compute(core, "scalar_tensor_tensor", "vector", outputs, inputs)
    if core.values:
        partial = _apply(first, read(data), read(operand0), reverse0)
        result = _apply(second, partial, read(operand1), reverse1)
        write(dst, result)
        if reduce_op or reduce_res or reduce_cmd is names.reduce_cmd.reduce:
            reduce_into(core, "vector", result, "add", reduce_cmd, reduce_res)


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
    op, fold = _step(0, op0, operand0, BINARY, UNARY), operator_name("reduce_op", reduce_op, _FOLDS)
    if reverse0:
        refuse("reverse0 is not supported")
    reduce_cmd = member(names.reduce_cmd, reduce_cmd, *WITHOUT_IDLE)
    check_initial(reduce_cmd, "reduce_init", reduce_init is not None)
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
    fold = operator_name("op", op, REDUCTIONS, () if negate else BITWISE_REDUCTIONS)
    if fold in BITWISE_REDUCTIONS:
        of_dtype(INTEGERS, dst=dst, data=data)
    axes = sorted(a + data.ndim * (a < 0) for a in ((axis,) if isinstance(axis, int) else axis))
    if not axes or axes[0] <= 0 or axes != list(range(axes[0], data.ndim)):
        refuse(f"axis {axis} must name the last free dimensions of data ({data})")
    kept = data.shape[: axes[0]]
    if dst.shape[0] != kept[0] or dst.size != math.prod(kept):
        refuse(f"dst ({dst}) must hold the result's {kept} elements")
    compute(core, "tensor_reduce", "vector", {"dst": dst}, {"data": data})
    if core.values and fold in BITWISE_REDUCTIONS:
        write_bits(dst, BITWISE_REDUCTIONS[fold].reduce(bits(data).reshape(dst.size, -1), axis=1))
    elif core.values:
        result = REDUCTIONS[fold][0].reduce(read(data).reshape(dst.size, -1), axis=1).astype(F32)
        write(dst, -result if negate else result)


def reciprocal(dst: NkiTensor, data: NkiTensor, name: str | None = None) -> None:
    core = running()
    same_size(dst, data=data)
    compute(core, "reciprocal", "vector", {"dst": dst}, {"data": data})
    if core.values:
        write(dst, 1 / read(data))


def exponential(
    dst: NkiTensor,
    src: NkiTensor,
    max_value: NkiTensor | float = 0.0,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: names.reduce_cmd = names.reduce_cmd.idle,
    reduce_init: NkiTensor | float = 0.0,
    name: str | None = None,
) -> None:
    """exp(src - max_value), whose rows can be summed."""
    core = since(4)
    same_size(dst, src=src)
    reduce_cmd = member(names.reduce_cmd, reduce_cmd, "idle", *WITHOUT_IDLE)
    if reduce_init != 0:
        check_initial(reduce_cmd, "reduce_init", given=True)
    inputs = {"src": src} | per_row(src, FLOAT32, max_value=max_value, reduce_init=reduce_init)
    outputs = {"dst": dst} | per_row(src, FLOATS, reduce_res=reduce_res)
    compute(core, "exponential", "vector", outputs, inputs)
    if core.values:
        x = read(src) - read(max_value)
        result = from_table(x, np.exp(x)) if core.machine.inexact else np.exp(x)
        write(dst, result)
        reduce_into(core, "vector", result, "add", reduce_cmd, reduce_res, reduce_init)
