"""The vector engine's instructions that choose between two values for each element."""

import numpy as np

from .. import names
from ..core import running
from ..faults import breach, refuse
from ..names import ON_CHIP
from ..numerics import BINARY, F32, FLOATS, ITEMSIZE, Operator, rounded
from ..tensor import NkiTensor
from ..values import read, rows, write
from .accumulators import WITHOUT_LOAD, reduce_into
from .operands import (
    FLOAT32,
    compute,
    member,
    not_both_in_psum,
    of_dtype,
    of_kind,
    operator_name,
    per_row,
    require,
    row_length,
    same_size,
    since,
)

FLOAT32_MIN = float(np.finfo(F32).min)
_MAXIMUM = Operator("maximum")
_RANGE_TESTS = ("equal", "less", "less_equal", "greater", "greater_equal")
_SELECTABLE = ITEMSIZE.keys() - {"tfloat32", "int32", "uint32"}


def tensor_copy_predicated(
    dst: NkiTensor,
    src: NkiTensor | float,
    predicate: NkiTensor,
    reverse_pred: bool = False,
    name: str | None = None,
) -> None:
    """Copy where the predicate is not zero, and leave the rest of `dst`."""
    core = running()
    inputs = {"predicate": predicate} | ({"src": src} if isinstance(src, NkiTensor) else {})
    same_size(dst, **inputs)
    of_dtype(("uint8", "uint16", "uint32"), predicate=predicate)
    if isinstance(src, NkiTensor):
        not_both_in_psum(src=src, predicate=predicate)
        of_dtype((dst.dtype,), src=src)
        if reverse_pred:
            breach("reversed-predicate", "reverse_pred needs a number as src: invert the predicate")
    else:
        of_kind(dst, "src", src)
        if dst.dtype in FLOATS and isinstance(src, int):
            breach("number-kind", f"src must be a float for dst ({dst}), not {src}")
    compute(core, "tensor_copy_predicated", "vector", {"dst": dst}, inputs)
    if core.values:
        new = rows(src) if isinstance(src, NkiTensor) else rounded(src, dst.dtype)
        write(dst, np.where((rows(predicate) != 0) != reverse_pred, new, rows(dst)))


def range_select(
    dst: NkiTensor,
    on_true_tile: NkiTensor,
    comp_op0: Operator,
    comp_op1: Operator,
    bound0: NkiTensor,
    bound1: NkiTensor,
    reduce_cmd: names.reduce_cmd = names.reduce_cmd.reset_reduce,
    reduce_res: NkiTensor | None = None,
    reduce_op: Operator = _MAXIMUM,
    range_start: int = 0,
    on_false_value: float = FLOAT32_MIN,
    name: str | None = None,
) -> None:
    """Keep the elements whose index is within each row's bounds, and take the row's maximum."""
    core = since(3)
    same_size(dst, on_true_tile=on_true_tile)
    require(ON_CHIP, bound0=bound0, bound1=bound1)
    of_dtype(FLOATS, on_true_tile=on_true_tile)
    first = operator_name("comp_op0", comp_op0, _RANGE_TESTS)
    second = operator_name("comp_op1", comp_op1, _RANGE_TESTS)
    fold = operator_name("reduce_op", reduce_op, ("maximum", "max"))
    reduce_cmd = member(names.reduce_cmd, reduce_cmd, *WITHOUT_LOAD)
    if F32(on_false_value) != FLOAT32_MIN:
        refuse(f"on_false_value must be float32's minimum, not {on_false_value}")
    if abs(range_start) + row_length(dst) > 2**24:
        refuse(f"range_start {range_start} takes the index past 2**24, where float32 is inexact")
    inputs = {"on_true_tile": on_true_tile} | per_row(dst, FLOAT32, bound0=bound0, bound1=bound1)
    outputs = {"dst": dst} | per_row(dst, None, reduce_res=reduce_res)
    compute(core, "range_select", "vector", outputs, inputs)
    if core.values:
        index = np.arange(row_length(dst), dtype=F32) + F32(range_start)
        keep = BINARY[first](index, read(bound0)) & BINARY[second](index, read(bound1))
        result = np.where(keep, read(on_true_tile), F32(FLOAT32_MIN))
        write(dst, result)
        reduce_into(core, "vector", result, fold, reduce_cmd, reduce_res)


def select_reduce(
    dst: NkiTensor,
    predicate: NkiTensor,
    on_true: NkiTensor,
    on_false: NkiTensor | float,
    reduce_res: NkiTensor | None = None,
    reduce_cmd: names.reduce_cmd = names.reduce_cmd.idle,
    reduce_op: Operator = _MAXIMUM,
    reverse_pred: bool = False,
    name: str | None = None,
) -> None:
    """`on_true` where the predicate is not zero, else `on_false`; and each row's maximum."""
    core = running()
    same_size(dst, on_true=on_true, predicate=predicate)
    not_both_in_psum(on_true=on_true, predicate=predicate)
    of_dtype(("int8", "uint8", "int16", "uint16"), predicate=predicate)
    of_dtype(_SELECTABLE, on_true=on_true)
    fold = operator_name("reduce_op", reduce_op, ("maximum", "max"))
    reduce_cmd = member(names.reduce_cmd, reduce_cmd, *WITHOUT_LOAD)
    inputs = {"on_true": on_true, "predicate": predicate} | per_row(dst, None, on_false=on_false)
    outputs = {"dst": dst} | per_row(dst, FLOATS, reduce_res=reduce_res)
    compute(core, "select_reduce", "vector", outputs, inputs)
    if core.values:
        result = np.where((rows(predicate) != 0) != reverse_pred, read(on_true), read(on_false))
        write(dst, result)
        reduce_into(core, "vector", result, fold, reduce_cmd, reduce_res)
