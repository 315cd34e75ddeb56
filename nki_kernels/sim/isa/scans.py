"""The vector engine's running results and statistics along each row."""

import numpy as np

from .. import names
from ..core import running
from ..faults import refuse
from ..names import ON_CHIP
from ..numerics import BINARY, F32, ITEMSIZE, Operator
from ..tensor import NkiTensor
from ..values import read, write
from .accumulators import WITHOUT_IDLE, accumulator, check_initial
from .operands import (
    FLOAT32,
    compute,
    member,
    not_both_in_psum,
    of_dtype,
    operator_name,
    per_row,
    require,
    row_length,
    same_size,
    with_rows,
)

MAX_STATISTICS = 512
_CUMULATIVE = ("add", "subtract", "multiply", "maximum", "minimum")
_WITHIN_FLOAT32 = ITEMSIZE.keys() - {"int32", "uint32"}


def tensor_tensor_scan(
    dst: NkiTensor,
    data0: NkiTensor,
    data1: NkiTensor,
    initial: NkiTensor | float,
    op0: Operator,
    op1: Operator,
    reverse0: bool = False,
    reverse1: bool = False,
    name: str | None = None,
) -> None:
    """Each result is (data0 op0 the result before it) op1 data1."""
    core = running()
    same_size(dst, data0=data0, data1=data1)
    not_both_in_psum(data0=data0, data1=data1)
    first = BINARY[operator_name("op0", op0, BINARY)]
    second = BINARY[operator_name("op1", op1, BINARY)]
    inputs = {"data0": data0, "data1": data1} | per_row(dst, None, initial=initial)
    compute(core, "tensor_tensor_scan", "vector", {"dst": dst}, inputs)
    if not core.values:
        return
    state, result = np.ravel(read(initial)), np.empty((row_length(dst), dst.shape[0]), F32)
    for x, y, column in zip(read(data0).T, read(data1).T, result, strict=True):
        partial = first(state, x) if reverse0 else first(x, state)
        column[...] = second(y, partial) if reverse1 else second(partial, y)
        state = column
    write(dst, result.T)


def tensor_scalar_cumulative(
    dst: NkiTensor,
    src: NkiTensor,
    op0: Operator,
    op1: Operator,
    imm0: NkiTensor | float,
    imm1: NkiTensor | float | None = None,
    reduce_cmd: names.reduce_cmd = names.reduce_cmd.reset_reduce,
    name: str | None = None,
) -> None:
    """Each result is (src op0 imm0) op1 the accumulator, which then holds it."""
    core = running()
    same_size(dst, src=src)
    of_dtype(_WITHIN_FLOAT32, dst=dst, src=src)
    first, fold = operator_name("op0", op0, BINARY), operator_name("op1", op1, _CUMULATIVE)
    reduce_cmd = member(names.reduce_cmd, reduce_cmd, *WITHOUT_IDLE)
    check_initial(reduce_cmd, "imm1", imm1 is not None)
    inputs = {"src": src} | per_row(src, FLOAT32, imm0=imm0, imm1=imm1)
    compute(core, "tensor_scalar_cumulative", "vector", {"dst": dst}, inputs)
    if core.values:
        state = accumulator(core, "vector", dst.shape[0], fold, reduce_cmd, imm1)[:, 0]
        result = BINARY[first](read(src), read(imm0)).astype(F32)
        for column in result.T:
            column[...] = state[...] = BINARY[fold](column, state)
        write(dst, result)


def bn_stats(dst: NkiTensor, data: NkiTensor, name: str | None = None) -> None:
    """The count, mean and sum of squared deviations of the even elements, then of the odd."""
    core = running()
    require(ON_CHIP, data=data)
    with_rows(data, 6, dst=dst)
    if row_length(data) > MAX_STATISTICS:
        refuse(f"data ({data}) has more than {MAX_STATISTICS} elements a partition")
    compute(core, "bn_stats", "vector", {"dst": dst}, {"data": data})
    if core.values:
        columns = []
        for half in (read(data)[:, 0::2], read(data)[:, 1::2]):
            count = np.full(len(half), half.shape[1], F32)
            mean = half.sum(axis=1) / np.maximum(count, 1)
            columns += [count, mean, np.square(half - mean[:, None]).sum(axis=1)]
        write(dst, np.stack(columns, axis=1))


def bn_aggr(dst: NkiTensor, data: NkiTensor, name: str | None = None) -> None:
    """The mean and variance of each row, from the results of `bn_stats`."""
    core = running()
    require(ON_CHIP, data=data)
    with_rows(data, 2, dst=dst)
    if row_length(data) % 3:
        refuse(f"data ({data}) must hold triples from bn_stats")
    compute(core, "bn_aggr", "vector", {"dst": dst}, {"data": data})
    if core.values:
        counts, means, squares = (read(data)[:, part::3] for part in range(3))
        mean = (counts * means).sum(axis=1) / counts.sum(axis=1)
        spread = squares + counts * np.square(means - mean[:, None])
        write(dst, np.stack([mean, spread.sum(axis=1) / counts.sum(axis=1)], axis=1))
