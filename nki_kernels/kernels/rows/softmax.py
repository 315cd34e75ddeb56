"""Softmax over the rows of a matrix: `exp(x - max(x)) / sum(exp(x - max(x)))`.

A step holds several rows in a tile of (lanes, stack, width), in one of two layouts:

    flat      a partition has `stack` whole rows: for many short rows
    folded    each of `stack` rows is spread over all the partitions: for few or long ones

Either way a row is read once. Only a row that overflows SBUF even when folded is read twice, in
chunks: once for its maximum and total, by the online softmax, and once to be written.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki
import nki.isa as nisa
import nki.language as nl

from ..pieces import due, pieces
from ..tiles import TILE, ceil_div, copy_tile, core_share, new_accumulator, spans
from ..tiles.softmax import (
    HIDDEN,
    LOWEST,
    accumulate,
    decay,
    exponentiate,
    float_tile,
    inverse_total,
)

# From this width an instruction for each row of the stack beats passes that broadcast.
WIDE = 64
PREFETCH = 2


@dataclass
class SoftmaxPlan(nl.NKIObject):
    """The fields of `nki_kernels.ops.rows.softmax_plan.SoftmaxPlan`, which describes them."""

    folded: bool
    stack: int
    chunk: int
    scalar_thirds: int


@nki.jit
def softmax_kernel(x: nl.NkiTensor, plan: SoftmaxPlan) -> nl.NkiTensor:
    """`x` is (rows, columns). The cores divide the rows."""
    out = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    mine = core_share(x.shape[0])
    if x.shape[1] > plan.chunk:
        for row in range(mine.start, mine.stop):
            _long_row(out[row : row + 1, :], x[row : row + 1, :], plan)
    elif mine.size > 0:
        _whole_rows(out[mine.start : mine.stop, :], x[mine.start : mine.stop, :], plan)
    return out


def _whole_rows(out: nl.NkiTensor, x: nl.NkiTensor, plan: SoftmaxPlan) -> None:
    """A turn has one step's maxima, the powers of the step before, and the results of a third."""
    steps = []
    if plan.folded:
        for rows in spans(0, x.shape[0], plan.stack):
            steps.append((rows.start, 1, rows.size))
    else:
        steps = pieces(0, x.shape[0], plan.stack)
    tiles, powers = [], []
    shifts: list[nl.NkiTensor] = []
    for turn in range(-PREFETCH, len(steps) + 1):
        for i in due(turn + PREFETCH, len(steps)):
            first, lanes, stack = steps[i]
            tiles.append(_load(x[first : first + lanes * stack, :], stack, plan.folded))
        for i in due(turn, len(steps)):
            powers.append(_powers(tiles[i], shifts[i]))
        for i in due(turn - 1, len(steps)):
            first, lanes, stack = steps[i]
            inverse = inverse_total(_sum_of_lanes(powers[i][1]) if plan.folded else powers[i][1])
            result = _scaled(powers[i][0], inverse, x.dtype, i, plan)
            _store(out[first : first + lanes * stack, :], result, plan.folded)
        for i in due(turn + 1, len(steps)):
            shift = _shift(tiles[i])
            shifts.append(_least_of_lanes(shift) if plan.folded else shift)


def _long_row(out: nl.NkiTensor, x: nl.NkiTensor, plan: SoftmaxPlan) -> None:
    """Each lane keeps a shift and a total of its own, until the first pass ends."""
    chunks = spans(0, x.shape[1], plan.chunk)
    tile = _load(x[:, 0 : plan.chunk], 1, True)
    shift = _shift(tile)
    total = _powers(tile, shift)[1]
    for columns in chunks[1:]:
        tile = _load(x[:, columns.start : columns.stop], 1, True)
        old_shift, shift = shift, _shift(tile)
        nisa.tensor_tensor(dst=shift, data1=shift, data2=old_shift, op=nl.minimum)
        accumulate(total, decay(old_shift, shift), _powers(tile, shift)[1])
    row_shift = _least_of_lanes(shift)
    nisa.tensor_tensor(dst=total, data1=total, data2=decay(shift, row_shift), op=nl.multiply)
    inverse = inverse_total(_sum_of_lanes(total))
    for columns in chunks:
        powers = _powers(_load(x[:, columns.start : columns.stop], 1, True), row_shift)[0]
        result = _scaled(powers, inverse, x.dtype, 0, plan)
        _store(out[:, columns.start : columns.stop], result, True)


def _load(rows_hbm: nl.NkiTensor, stack: int, folded: bool) -> nl.NkiTensor:
    rows, columns = rows_hbm.shape
    shape = (TILE, stack, ceil_div(columns, TILE)) if folded else (rows // stack, stack, columns)
    tile = nl.ndarray(shape, dtype=rows_hbm.dtype, buffer=nl.sbuf)
    if folded and columns % TILE > 0:
        nisa.memset(dst=tile[:, :, shape[2] - 1], value=HIDDEN, engine=nisa.engine.gpsimd)
    for pair in _matching_parts(tile, rows_hbm, folded):
        nisa.dma_copy(dst=pair[0], src=pair[1])
    return tile


def _store(rows_hbm: nl.NkiTensor, tile: nl.NkiTensor, folded: bool) -> None:
    for pair in _matching_parts(tile, rows_hbm, folded):
        nisa.dma_copy(dst=pair[1], src=pair[0])


def _matching_parts(
    tile: nl.NkiTensor, rows_hbm: nl.NkiTensor, folded: bool
) -> list[tuple[nl.NkiTensor, nl.NkiTensor]]:
    """Pairs of views, of SBUF and of HBM. What a fold leaves over goes down the last column."""
    if not folded:
        return [(tile, rows_hbm.reshape(tile.shape))]
    columns = rows_hbm.shape[1]
    width, rest = columns // TILE, columns % TILE
    parts = []
    if width > 0:
        runs_hbm = rows_hbm[:, 0 : width * TILE].reshape_dim(1, (TILE, width))
        parts.append((tile[:, :, 0:width], runs_hbm.permute((1, 0, 2))))
    if rest > 0:
        rest_hbm = rows_hbm[:, width * TILE : columns]
        parts.append((tile[0:rest, :, width], rest_hbm.permute((1, 0))))
    return parts


def _shift(tile: nl.NkiTensor) -> nl.NkiTensor:
    """The (lanes, stack) negated maxima, kept finite so that a row of -inf makes no NaN."""
    shift = float_tile((tile.shape[0], tile.shape[1]))
    nisa.tensor_reduce(dst=shift, op=nl.maximum, data=tile, axis=2, negate=True)
    nisa.tensor_scalar(dst=shift, data=shift, op0=nl.minimum, operand0=-LOWEST)
    return shift


def _powers(tile: nl.NkiTensor, shift: nl.NkiTensor) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """exp(tile + shift), and its (lanes, stack) sums."""
    lanes, stack, width = tile.shape
    powers, totals = float_tile(tile.shape), float_tile((lanes, stack))
    if width >= WIDE or stack == 1:
        for row in range(stack):
            column = shift[:, row : row + 1]
            exponentiate(powers[:, row, :], tile[:, row, :], column, totals[:, row : row + 1])
    else:
        nisa.tensor_tensor(dst=powers, data1=tile, data2=_spread(shift, width), op=nl.add)
        nisa.activation(dst=powers, op=nl.exp, data=powers)
        nisa.tensor_reduce(dst=totals, op=nl.add, data=powers, axis=2)
    return powers, totals


def _scaled(
    powers: nl.NkiTensor, inverse: nl.NkiTensor, dtype: str, turn: int, plan: SoftmaxPlan
) -> nl.NkiTensor:
    """powers * inverse. Two engines share the rows, as neither alone keeps up with the DMA."""
    _, stack, width = powers.shape
    result = nl.ndarray(powers.shape, dtype=dtype, buffer=nl.sbuf)
    if width < WIDE and stack > 1:
        nisa.tensor_tensor(dst=result, data1=powers, data2=_spread(inverse, width), op=nl.multiply)
        return result
    for row in range(stack):
        dst, data, factor = result[:, row, :], powers[:, row, :], inverse[:, row : row + 1]
        if (turn * stack + row) % 3 >= 3 - plan.scalar_thirds:
            nisa.activation(dst=dst, op=nl.copy, data=data, scale=factor)
        else:
            nisa.tensor_scalar(
                dst=dst, data=data, op0=nl.multiply, operand0=factor, engine=nisa.engine.vector
            )
    return result


def _spread(numbers: nl.NkiTensor, width: int) -> nl.NkiTensor:
    """Each row's number along the row. From PSUM, as two float32 inputs in SBUF halve the rate."""
    numbers_psum = nl.ndarray(numbers.shape, dtype=nl.float32, buffer=nl.psum)
    copy_tile(numbers_psum, numbers)
    return numbers_psum.expand_dim(2).broadcast(2, width)


def _least_of_lanes(shift: nl.NkiTensor) -> nl.NkiTensor:
    """Each column's minimum, in every lane."""
    maxima, greatest = float_tile(shift.shape), float_tile((1, shift.shape[1]))
    nisa.tensor_scalar(dst=maxima, data=shift, op0=nl.multiply, operand0=-1.0)
    nisa.tensor_partition_reduce(dst=greatest, op=nl.maximum, data=maxima)
    return _sum_of_lanes(greatest, -1.0)


def _sum_of_lanes(tile: nl.NkiTensor, times: float = 1.0) -> nl.NkiTensor:
    """Each column's sum, in all 128 lanes: only a matmul carries values between partitions."""
    constant = float_tile((tile.shape[0], TILE))
    nisa.memset(dst=constant, value=times, engine=nisa.engine.gpsimd)
    sums_psum, sums = new_accumulator(TILE, tile.shape[1]), float_tile((TILE, tile.shape[1]))
    nisa.nc_matmul(dst=sums_psum, stationary=constant, moving=tile, accumulate=False)
    copy_tile(sums, sums_psum)
    return sums
