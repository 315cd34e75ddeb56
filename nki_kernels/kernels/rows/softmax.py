"""Softmax over the rows of a matrix: `exp(x - max(x)) / sum(exp(x - max(x)))`.

Rows come in flat or folded stacks, and are read once. Only a row that overflows SBUF is read twice,
in chunks: once for its maximum and sum, by the online softmax, and once to be written.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki
import nki.isa as nisa
import nki.language as nl

from ..spans import spans
from ..tiles import core_share, new_tile, softmax
from .records import WIDE_ROW, SoftmaxPlan
from .stacks import Step, run_steps, stacks_of, sum_of_partitions


@nki.jit
def softmax_kernel(x: nl.NkiTensor, plan: SoftmaxPlan) -> nl.NkiTensor:
    """`x` is (rows, columns). The cores divide the rows."""
    out = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    mine = core_share(x.shape[0])
    if x.shape[1] > plan.chunk:
        for row in spans(mine.start, mine.stop, 1):
            _long_row(out[row.slice], x[row.slice], plan)
        return out
    steps = [
        RowStack(out=part(out), x=part(x), folded=plan.folded, plan=plan, index=index)
        for index, part in enumerate(stacks_of(mine, plan.stack, plan.folded))
    ]
    run_steps(steps, (0, RowStack.exp), (1, RowStack.finish), (-1, RowStack.find_max))
    return out


def _long_row(out: nl.NkiTensor, x: nl.NkiTensor, plan: SoftmaxPlan) -> None:
    """Each partition keeps a maximum and a sum of its own, until the first pass ends."""
    chunks = [chunk.slice for chunk in spans(0, x.shape[1], plan.chunk)]
    steps = [RowStack(out=out[:, each], x=x[:, each], folded=True, plan=plan) for each in chunks]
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
    inverse = softmax.inverse_sum(sum_of_partitions(row_sum))
    for step in steps:
        step.load()
        step.neg_max = neg_max
        step.exp()
        step.normalize(inverse)


@dataclass(kw_only=True)
class RowStack(Step):
    plan: SoftmaxPlan
    index: int = 0
    padding = softmax.HIDDEN

    def find_max(self) -> None:
        neg_max = softmax.negated_max(self.tile)
        self.neg_max = _least_of_partitions(neg_max) if self.folded else neg_max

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
        row_sum = sum_of_partitions(self.row_sum) if self.folded else self.row_sum
        self.normalize(softmax.inverse_sum(row_sum))

    def normalize(self, inverse: nl.NkiTensor) -> None:
        result = new_tile(self.p.shape, self.x.dtype)
        if self._is_narrow:
            nisa.tensor_tensor(result, self.p, self._along_rows(inverse), op=nl.multiply)
        else:
            self._normalize_wide_rows(result, inverse)
        self.store(result)

    def _normalize_wide_rows(self, result: nl.NkiTensor, inverse: nl.NkiTensor) -> None:
        """p * inverse. Two engines share the rows, as neither alone keeps up with the DMA."""
        for row in range(self.stack):
            dst, p, factor = result[:, row], self.p[:, row], inverse[:, row : row + 1]
            if (self.index * self.stack + row) % 3 >= 3 - self.plan.scalar_thirds:
                nisa.activation(dst=dst, op=nl.copy, data=p, scale=factor)
            else:
                nisa.tensor_scalar(dst, p, nl.multiply, factor, engine=nisa.engine.vector)

    @property
    def stack(self) -> int:
        return self.tile.shape[1]

    @property
    def _is_narrow(self) -> bool:
        return self.tile.shape[2] < WIDE_ROW and self.stack > 1

    def _along_rows(self, numbers: nl.NkiTensor) -> nl.NkiTensor:
        return numbers.expand_dim(2).broadcast(2, self.tile.shape[2])


def _least_of_partitions(neg_max: nl.NkiTensor) -> nl.NkiTensor:
    """Each column's minimum, in every partition."""
    maxima, greatest = new_tile(neg_max.shape), new_tile((1, neg_max.shape[1]))
    nisa.tensor_scalar(dst=maxima, data=neg_max, op0=nl.multiply, operand0=-1.0)
    nisa.tensor_partition_reduce(dst=greatest, op=nl.maximum, data=maxima)
    return sum_of_partitions(greatest, -1.0)
