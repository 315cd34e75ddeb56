"""RMSNorm of a matrix's rows: `x / sqrt(mean(x * x) + eps) * (offset + weight) + residual`.

    for each stack of this core's rows, flat or folded:
        load; sum the squares; scale and store

Only a row that overflows SBUF even when folded is read twice, in chunks.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from operator import itemgetter, methodcaller
from typing import Any, TypeAlias

import nki
import nki.isa as nisa
import nki.language as nl

from ..spans import TILE, span, spans
from ..tiles import core_share, new_tile
from ..tiles.norm import inverse_rms, offset_weight, scale_and_add, side_product, sum_squares
from .records import NormPlan
from .stacks import Step, load_rows, run_steps, stacks_of, sum_of_neighbours, sum_of_partitions

Matrices: TypeAlias = tuple[Any, ...]
"""The same part of the result, of x, and of the residual or None."""


@nki.jit
def rms_norm_kernel(
    x: nl.NkiTensor, weight: nl.NkiTensor, residual: nl.NkiTensor | None, plan: NormPlan
) -> nl.NkiTensor:
    """`x` and `residual` are (rows, columns), and `weight` (1, columns). Cores divide the rows."""
    out = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    mine, matrices = core_share(x.shape[0]), (out, x, residual)
    if x.shape[1] > plan.chunk:
        for row in spans(mine.start, mine.stop, 1):
            _long_row(_each(matrices, itemgetter(row.slice)), weight, plan)
        return out
    shape = (x.shape[0] * plan.parts, x.shape[1] // plan.parts)  # With a row for each part.
    matrices = _each(matrices, methodcaller("reshape", shape))
    mine = span(mine.start * plan.parts, mine.stop * plan.parts)
    gains = cache(partial(_load_weight, weight, mine.size, plan))
    parts = stacks_of(mine, plan.stack, plan.folded)
    steps = [NormStack.of(_each(matrices, part), gains, plan) for part in parts]
    for step in steps[2::3]:  # The scalar engine alone can't quite keep up with the loads.
        step.squarer = "vector"
    run_steps(steps, (0, NormStack.weigh), (1, NormStack.finish), (0, NormStack.find_inverse))
    return out


def _long_row(row: Matrices, weight: nl.NkiTensor, plan: NormPlan) -> None:
    chunks = [(slice(None), chunk.slice) for chunk in spans(0, weight.shape[1], plan.chunk)]
    total, *others = (sum_squares(load_rows(row[1][chunk], folded=True)) for chunk in chunks)
    for sums in others:
        nisa.tensor_tensor(dst=total, data1=total, data2=sums, op=nl.add)
    inverse = inverse_rms(sum_of_partitions(total), weight.shape[1], plan.eps)
    for chunk in chunks:
        gains = cache(partial(_load_weight, weight[chunk], 1, plan))
        step = NormStack.of(_each(row, itemgetter(chunk)), gains, plan)
        step.load()
        step.weigh()
        step.inverse = inverse
        step.finish()


def _each(matrices: Matrices, view: Callable[[Any], nl.NkiTensor]) -> Matrices:
    return tuple(None if matrix is None else view(matrix) for matrix in matrices)


def _load_weight(weight: nl.NkiTensor, rows: int, plan: NormPlan) -> nl.NkiTensor:
    """As (partitions, width), laid out as a row of x is."""
    if plan.folded:
        return offset_weight(load_rows(weight, folded=True)[:, 0], plan.offset)
    tile = new_tile((min(rows, TILE), weight.shape[1] // plan.parts), weight.dtype)
    nisa.dma_copy(dst=tile, src=weight.broadcast(0, tile.shape[0] // plan.parts))
    return offset_weight(tile, plan.offset)


@dataclass(kw_only=True)
class NormStack(Step):
    """It shares the weight."""

    residual: nl.NkiTensor | None
    plan: NormPlan
    squarer: str = "scalar"

    @classmethod
    def of(cls, matrices: Matrices, gains: Callable[[], nl.NkiTensor], plan: NormPlan) -> NormStack:
        out, x, residual = matrices
        return cls(out=out, x=x, folded=plan.folded, shared=gains, residual=residual, plan=plan)

    def weigh(self) -> None:
        """x * weight does not wait for the sums, and keeps another engine busy."""
        self.added = None if self.residual is None else load_rows(self.residual, self.folded)
        partitions, rows, _ = self.tile.shape
        gains = self.shared()[0:partitions].expand_dim(1).broadcast(1, rows)
        self.weighted = side_product(self.tile, gains)

    def find_inverse(self) -> None:
        plan, sums = self.plan, sum_squares(self.tile, self.squarer)
        sums = sum_of_partitions(sums) if self.folded else sum_of_neighbours(sums, plan.parts)
        self.inverse = inverse_rms(sums, self.x.shape[-1] * plan.parts, plan.eps)

    def finish(self) -> None:
        result = new_tile(self.tile.shape, self.x.dtype)
        scale_and_add(result, self.weighted, self.inverse, self.added)
        self.store(result)
