"""The scalar engine: a function from a table, between a scale and bias and a sum."""

from typing import Any

import numpy as np

from .. import names
from ..core import running
from ..faults import breach, refuse
from ..inexact import EXACT_FUNCTIONS, from_table
from ..numerics import ACTIVATIONS, BINARY, F32, GPSIMD_ACTIVATIONS, ITEMSIZE, VALID_RANGE, Operator
from ..tensor import NkiTensor
from ..values import read, write
from .accumulators import WITHOUT_LOAD, reduce_into
from .operands import FLOAT32, compute, member, operator_name, per_row, same_size, since

_BIAS_DTYPES = ITEMSIZE.keys() - {"tfloat32"}
_FOLDS = ("add", "maximum", "minimum", "abs_max", "abs_min")
_STEPS = {
    *(("multiply", second) for second in ("add", "subtract", "bypass")),
    *((first, "bypass") for first in ("add", "subtract", "bypass")),
}
"""What `activate2` can do before its function."""


def activation(
    dst: NkiTensor,
    op: Operator,
    data: NkiTensor,
    bias: NkiTensor | float | None = None,
    scale: NkiTensor | float = 1.0,
    reduce_op: Operator | None = None,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: names.reduce_cmd = names.reduce_cmd.idle,
    engine: names.engine = names.engine.scalar,
    name: str | None = None,
) -> None:
    """op(data * scale + bias), whose rows can be summed into the scalar engine's accumulator."""
    core = running()
    same_size(dst, data=data)
    unit, function = _placed(op, engine, reduce_cmd, reduce_res)
    if reduce_op is not None:
        operator_name("reduce_op", reduce_op, ("add",))
    if bias is not None and not isinstance(bias, NkiTensor):
        since(3, "a bias that is a number, not a tile,")
    if function == "copy" and isinstance(bias, NkiTensor):
        breach(
            "copy-with-bias", "nl.copy is reported to lose a bias that is a tile: use tensor_scalar"
        )
    if bias is not None and function == "reciprocal":
        since(3, "a reciprocal with a bias")
    reduce_cmd = member(names.reduce_cmd, reduce_cmd, *WITHOUT_LOAD)
    inputs = {"data": data} | per_row(data, FLOAT32, scale=scale)
    inputs |= per_row(data, _BIAS_DTYPES, bias=bias)
    outputs = {"dst": dst} | per_row(data, None, reduce_res=reduce_res)
    compute(core, "activation", unit, outputs, inputs, function)
    if not core.values:
        return
    result = _evaluate(unit, function, _scaled(read(data), scale, bias))
    write(dst, result)
    reduce_into(core, "scalar", result, "add", reduce_cmd, reduce_res)


def _placed(
    op: Operator, engine: names.engine, command: Any, result: NkiTensor | None, *more: str
) -> tuple[str, str]:
    """The engine and the name of the function. The scalar engine also has `more`."""
    if member(names.engine, engine, "scalar", "gpsimd") is names.engine.scalar:
        return "scalar", operator_name("op", op, ACTIVATIONS, more)
    since(4, "an activation on GpSimd")
    if command is not names.reduce_cmd.idle or result is not None:
        refuse("only the scalar engine has an accumulator")
    return "gpsimd", operator_name("op", op, GPSIMD_ACTIVATIONS)


def _scaled(x: np.ndarray, scale: NkiTensor | float, bias: NkiTensor | float | None) -> np.ndarray:
    if isinstance(scale, NkiTensor) or scale != 1:
        x = x * read(scale)
    return x if bias is None else x + read(bias)


def _evaluate(unit: str, function: str, x: np.ndarray) -> np.ndarray:
    if unit == "gpsimd":
        return GPSIMD_ACTIVATIONS[function](x).astype(F32, copy=False)
    result = ACTIVATIONS[function](x).astype(F32, copy=False)
    if running().machine.inexact and function not in EXACT_FUNCTIONS:
        result = from_table(x, result)
    if function in VALID_RANGE:
        low, high = VALID_RANGE[function]
        tested = np.abs(x) if function == "reciprocal" else x
        outside = (tested < low) | (tested > high)
        if outside.any():
            breach(
                "activation-range",
                f"{function} holds from {low:.3g} to {high:.3g}, and data has {x[outside][0]}",
            )
            result = np.where(outside, F32("nan"), result)
    return result


def activation_reduce(
    dst: NkiTensor,
    op: Operator,
    data: NkiTensor,
    reduce_op: Operator,
    reduce_res: NkiTensor,
    bias: NkiTensor | float | None = None,
    scale: NkiTensor | float = 1.0,
    name: str | None = None,
) -> None:
    activation(dst, op, data, bias, scale, reduce_op, reduce_res, names.reduce_cmd.reset_reduce)


def activate2(
    dst: NkiTensor,
    op: Operator,
    data: NkiTensor,
    imm0: NkiTensor | float,
    imm1: NkiTensor | float,
    op0: Operator,
    op1: Operator,
    relu_param: NkiTensor | float = 0.0,
    reverse0: bool = False,
    reverse1: bool = False,
    reduce_op: Operator | None = None,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: names.reduce_cmd = names.reduce_cmd.idle,
    engine: names.engine = names.engine.scalar,
    name: str | None = None,
) -> None:
    """op((data op0 imm0) op1 imm1), whose rows can be reduced."""
    core = since(4)
    same_size(dst, data=data)
    unit, function = _placed(op, engine, reduce_cmd, reduce_res, "prelu")
    steps = (operator_name("op0", op0, BINARY), operator_name("op1", op1, BINARY))
    if steps not in _STEPS:
        refuse(f"op0 and op1 can't be {op0} and {op1}: it multiplies, then adds or subtracts")
    fold = operator_name("reduce_op", reduce_op or Operator("add"), _FOLDS)
    reduce_cmd = member(names.reduce_cmd, reduce_cmd, *WITHOUT_LOAD)
    inputs = {"data": data} | per_row(data, None, imm0=imm0, imm1=imm1, relu_param=relu_param)
    outputs = {"dst": dst} | per_row(data, None, reduce_res=reduce_res)
    compute(core, "activate2", unit, outputs, inputs, function)
    if not core.values:
        return
    x = read(data)
    for step, operand, reverse in zip(steps, (imm0, imm1), (reverse0, reverse1), strict=True):
        if step != "bypass":
            x = BINARY[step](read(operand), x) if reverse else BINARY[step](x, read(operand))
    is_prelu = function == "prelu"
    result = np.where(x < 0, x * read(relu_param), x) if is_prelu else _evaluate(unit, function, x)
    write(dst, result)
    reduce_into(core, "scalar", result, fold, reduce_cmd, reduce_res)
