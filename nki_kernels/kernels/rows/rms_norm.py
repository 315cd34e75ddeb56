"""RMSNorm over the rows of a matrix: `x / sqrt(mean(x * x) + eps) * (offset + weight)`.

    for each stack of this core's rows, flat or folded:
        load; sum the squares; scale and store

Only a row that overflows SBUF even when folded is read twice, in chunks.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki
import nki.isa as nisa
import nki.language as nl

from ..pipeline import run_pipeline
from ..spans import TILE, spans
from ..tiles import core_share, load_tile, new_tile
from ..tiles.norm import inverse_rms, offset_weight, scale_rows, sum_squares
from .records import NormPlan
from .stacks import load_rows, stacks_of, store_rows, sum_of_partitions


@nki.jit
def rms_norm_kernel(x: nl.NkiTensor, weight: nl.NkiTensor, plan: NormPlan) -> nl.NkiTensor:
    """`x` is (rows, columns) and `weight` (1, columns). The cores divide the rows."""
    out = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    mine = core_share(x.shape[0])
    if x.shape[1] > plan.chunk:
        for row in spans(mine.start, mine.stop, 1):
            _long_row(out[row.slice], x[row.slice], weight, plan)
    elif mine.size:
        weight_sbuf = _load_weight(weight, mine.size, plan)
        parts = stacks_of(mine, plan.stack, plan.folded)
        steps = [NormStack(out[rows], x[rows], stack, plan) for rows, stack in parts]
        run_pipeline(
            steps,
            (-2, NormStack.load),
            (1, lambda step: step.store(step.inverse, weight_sbuf)),
            (0, NormStack.find_inverse),
        )
    return out


def _long_row(out: nl.NkiTensor, x: nl.NkiTensor, weight: nl.NkiTensor, plan: NormPlan) -> None:
    chunks = [chunk.slice for chunk in spans(0, x.shape[1], plan.chunk)]
    steps = [NormStack(out[:, chunk], x[:, chunk], 1, plan) for chunk in chunks]
    for step in steps:
        step.load()
        step.sums = sum_squares(step.tile)
        if step is not steps[0]:
            nisa.tensor_tensor(steps[0].sums, steps[0].sums, step.sums, op=nl.add)
    inverse = inverse_rms(sum_of_partitions(steps[0].sums), x.shape[1], plan.eps)
    for step, chunk in zip(steps, chunks, strict=True):
        step.load()
        step.store(inverse, _load_weight(weight[:, chunk], 1, plan))


def _load_weight(weight: nl.NkiTensor, rows: int, plan: NormPlan) -> nl.NkiTensor:
    """As (partitions, width), laid out as a row of x is."""
    if plan.folded:
        return offset_weight(load_rows(weight, 1, True, 0.0)[:, 0], plan.offset)
    return offset_weight(load_tile(weight.broadcast(0, min(rows, TILE))), plan.offset)


@dataclass
class NormStack:
    """A step's part of `out` and `x` in HBM, and the stages that it goes through."""

    out: nl.NkiTensor
    x: nl.NkiTensor
    stack: int
    plan: NormPlan

    def load(self) -> None:
        self.tile = load_rows(self.x, self.stack, self.plan.folded, 0.0)

    def find_inverse(self) -> None:
        self.sums = sum_squares(self.tile)
        sums = sum_of_partitions(self.sums) if self.plan.folded else self.sums
        self.inverse = inverse_rms(sums, self.x.shape[1], self.plan.eps)

    def store(self, inverse: nl.NkiTensor, weight: nl.NkiTensor) -> None:
        result = new_tile(self.tile.shape, self.x.dtype)
        scale_rows(result, self.tile, inverse, weight[0 : result.shape[0]])
        store_rows(self.out, result, self.plan.folded)
