"""The scalar engine: a function from a table, between a scale and bias and a sum."""

import numpy as np

from .. import names
from ..core import running
from ..faults import warn
from ..numerics import ACTIVATIONS, F32, VALID_RANGE, Operator
from ..tensor import NkiTensor
from ..values import read, write
from .accumulation import reduce_into
from .operands import compute, operator_name, per_row, same_size, since


def activation(
    dst: NkiTensor,
    op: Operator,
    data: NkiTensor,
    bias: NkiTensor | float | None = None,
    scale: NkiTensor | float = 1.0,
    reduce_op: Operator | None = None,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: names.reduce_cmd = names.reduce_cmd.idle,
    name: str | None = None,
) -> None:
    """op(data * scale + bias), whose rows can be summed into the scalar engine's accumulator."""
    core = running()
    same_size(dst, data=data)
    function = operator_name("op", op, ACTIVATIONS)
    if reduce_op is not None:
        operator_name("reduce_op", reduce_op, ("add",))
    if bias is not None and not isinstance(bias, NkiTensor):
        since(3, "a bias that is a number, not a tile,")
    inputs = {"data": data} | per_row(data, ("float32",), scale=scale)
    inputs |= per_row(data, None, bias=bias)
    outputs = {"dst": dst} | per_row(data, None, reduce_res=reduce_res)
    compute(core, "activation", "scalar", outputs, inputs, function)
    if not core.values:
        return
    result = _evaluate(function, _scaled(read(data), scale, bias))
    write(dst, result)
    if reduce_res is not None or reduce_cmd is not names.reduce_cmd.idle:
        reduce_into(core, "scalar", result, "add", reduce_cmd, reduce_res)


def _scaled(x: np.ndarray, scale: NkiTensor | float, bias: NkiTensor | float | None) -> np.ndarray:
    if isinstance(scale, NkiTensor) or scale != 1:
        x = x * read(scale)
    return x if bias is None else x + read(bias)


def _evaluate(function: str, x: np.ndarray) -> np.ndarray:
    result = ACTIVATIONS[function](x).astype(F32, copy=False)
    if function in VALID_RANGE:
        low, high = VALID_RANGE[function]
        tested = np.abs(x) if function == "reciprocal" else x
        outside = (tested < low) | (tested > high)
        if outside.any():
            warn(f"{function} holds from {low:.3g} to {high:.3g}, and data has {x[outside][0]}")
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
