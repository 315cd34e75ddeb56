"""Softmax over the rows of a matrix: `exp(x - max(x)) / sum(exp(x - max(x)))`.

A step holds several rows in a tile of (partitions, stack, width), in one of two layouts:

    flat      a partition has `stack` whole rows: for many short rows
    folded    each of `stack` rows is spread over all the partitions: for few or long ones

Either way a row is read once. Only a row that overflows SBUF even when folded is read twice, in
chunks: once for its maximum and sum, by the online softmax, and once to be written.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import nki
import nki.isa as nisa
import nki.language as nl

from ..pieces import pieces
from ..pipeline import run_pipeline
from ..spans import TILE, ceil_div, spans
from ..tiles import copy_tile, core_share, new_accumulator, new_tile, softmax
from .records import WIDE_ROW, SoftmaxPlan


@nki.jit
def softmax_kernel(x: nl.NkiTensor, plan: SoftmaxPlan) -> nl.NkiTensor:
    """`x` is (rows, columns). The cores divide the rows."""
    out = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    mine = core_share(x.shape[0])
    if x.shape[1] > plan.chunk:
        for row in spans(mine.start, mine.stop, 1):
            _long_row(out[row.slice], x[row.slice], plan)
        return out
    if plan.folded:
        parts = [(rows.slice, rows.size) for rows in spans(mine.start, mine.stop, plan.stack)]
    else:
        parts = [(rows.slice, rows.run) for rows in pieces(mine.start, mine.stop, plan.stack)]
    steps = [RowStack(out[rows], x[rows], stack, plan, i) for i, (rows, stack) in enumerate(parts)]
    run_pipeline(
        steps, (-2, RowStack.load), (0, RowStack.exp), (1, RowStack.finish), (-1, RowStack.find_max)
    )
    return out


def _long_row(out: nl.NkiTensor, x: nl.NkiTensor, plan: SoftmaxPlan) -> None:
    """Each partition keeps a maximum and a sum of its own, until the first pass ends."""
    chunks = spans(0, x.shape[1], plan.chunk)
    steps = [RowStack(out[:, chunk.slice], x[:, chunk.slice], 1, plan) for chunk in chunks]
    for before, step in zip([None, *steps], steps, strict=False):
        step.load()
        step.neg_max = softmax.negated_max(step.tile)
        if before:
            nisa.tensor_tensor(step.neg_max, step.neg_max, before.neg_max, op=nl.minimum)
            alpha = softmax.find_alpha(before.neg_max, step.neg_max)
        step.exp()
        if before:
            softmax.accumulate(steps[0].row_sum, alpha, step.row_sum)
    neg_max, row_sum = _least_of_partitions(steps[-1].neg_max), steps[0].row_sum
    alpha = softmax.find_alpha(steps[-1].neg_max, neg_max)
    nisa.tensor_tensor(dst=row_sum, data1=row_sum, data2=alpha, op=nl.multiply)
    inverse = softmax.inverse_sum(_sum_of_partitions(row_sum))
    for step in steps:
        step.load()
        step.neg_max = neg_max
        step.exp()
        step.store(inverse)


@dataclass
class RowStack:
    """A step's part of `out` and `x` in HBM, and the stages that it goes through."""

    out: nl.NkiTensor
    x: nl.NkiTensor
    stack: int
    plan: SoftmaxPlan
    index: int = 0

    def load(self) -> None:
        rows, columns = self.x.shape
        if self.plan.folded:
            self.tile = new_tile((TILE, rows, ceil_div(columns, TILE)), self.x.dtype)
            if columns % TILE:
                last_column = self.tile[:, :, columns // TILE]
                nisa.memset(dst=last_column, value=softmax.HIDDEN, engine=nisa.engine.gpsimd)
        else:
            self.tile = new_tile((rows // self.stack, self.stack, columns), self.x.dtype)
        for part, part_hbm in self._matching_parts(self.tile, self.x):
            nisa.dma_copy(dst=part, src=part_hbm)

    def find_max(self) -> None:
        neg_max = softmax.negated_max(self.tile)
        self.neg_max = _least_of_partitions(neg_max) if self.plan.folded else neg_max

    def exp(self) -> None:
        self.p = new_tile(self.tile.shape)
        if self._is_narrow:
            softmax.exp_of_many_rows(self.p, self.tile, self._along_rows(self.neg_max))
            self.row_sum = softmax.sum_rows(self.p)
            return
        self.row_sum = new_tile(self.tile.shape[:2])
        for row in range(self.stack):
            neg_max, row_sum = self.neg_max[:, row : row + 1], self.row_sum[:, row : row + 1]
            softmax.exp_with_sum(self.p[:, row], self.tile[:, row], neg_max, row_sum)

    def finish(self) -> None:
        row_sum = _sum_of_partitions(self.row_sum) if self.plan.folded else self.row_sum
        self.store(softmax.inverse_sum(row_sum))

    def store(self, inverse: nl.NkiTensor) -> None:
        result = new_tile(self.p.shape, self.x.dtype)
        if self._is_narrow:
            nisa.tensor_tensor(result, self.p, self._along_rows(inverse), op=nl.multiply)
        else:
            self._normalize_wide_rows(result, inverse)
        for part, part_hbm in self._matching_parts(result, self.out):
            nisa.dma_copy(dst=part_hbm, src=part)

    def _normalize_wide_rows(self, result: nl.NkiTensor, inverse: nl.NkiTensor) -> None:
        """p * inverse. Two engines share the rows, as neither alone keeps up with the DMA."""
        for row in range(self.stack):
            dst, p, factor = result[:, row], self.p[:, row], inverse[:, row : row + 1]
            if (self.index * self.stack + row) % 3 >= 3 - self.plan.scalar_thirds:
                nisa.activation(dst=dst, op=nl.copy, data=p, scale=factor)
            else:
                nisa.tensor_scalar(dst, p, nl.multiply, factor, engine=nisa.engine.vector)

    @property
    def _is_narrow(self) -> bool:
        return self.tile.shape[2] < WIDE_ROW and self.stack > 1

    def _along_rows(self, numbers: nl.NkiTensor) -> nl.NkiTensor:
        return numbers.expand_dim(2).broadcast(2, self.tile.shape[2])

    def _matching_parts(self, tile: nl.NkiTensor, rows_hbm: nl.NkiTensor) -> Iterator[tuple]:
        """Pairs of views, of SBUF and of HBM. What a fold leaves over goes down the last column."""
        if not self.plan.folded:
            yield tile, rows_hbm.reshape(tile.shape)
            return
        width, rest = divmod(rows_hbm.shape[1], TILE)
        if width:
            runs_hbm = rows_hbm[:, 0 : width * TILE].reshape_dim(1, (TILE, width))
            yield tile[:, :, 0:width], runs_hbm.permute((1, 0, 2))
        if rest:
            yield tile[0:rest, :, width], rows_hbm[:, width * TILE :].permute((1, 0))


def _least_of_partitions(neg_max: nl.NkiTensor) -> nl.NkiTensor:
    """Each column's minimum, in every partition."""
    maxima, greatest = new_tile(neg_max.shape), new_tile((1, neg_max.shape[1]))
    nisa.tensor_scalar(dst=maxima, data=neg_max, op0=nl.multiply, operand0=-1.0)
    nisa.tensor_partition_reduce(dst=greatest, op=nl.maximum, data=maxima)
    return _sum_of_partitions(greatest, -1.0)


def _sum_of_partitions(tile: nl.NkiTensor, times: float = 1.0) -> nl.NkiTensor:
    """Each column's sum, in all 128 partitions: only a matmul carries values between them."""
    constant = new_tile((tile.shape[0], TILE))
    nisa.memset(dst=constant, value=times, engine=nisa.engine.gpsimd)
    sums_psum, sums = new_accumulator(TILE, tile.shape[1]), new_tile((TILE, tile.shape[1]))
    nisa.nc_matmul(dst=sums_psum, stationary=constant, moving=tile)
    copy_tile(sums, sums_psum)
    return sums
