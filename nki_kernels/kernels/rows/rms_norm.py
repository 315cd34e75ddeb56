"""RMSNorm of a matrix's rows: `x / sqrt(mean(x * x) + eps) * (offset + weight) + residual`.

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
from ..spans import TILE, span, spans
from ..tiles import core_share, new_tile
from ..tiles.norm import inverse_rms, offset_weight, scale_and_add, side_product, sum_squares
from .records import NormPlan
from .stacks import load_rows, stacks_of, store_rows, sum_of_neighbours, sum_of_partitions


@nki.jit
def rms_norm_kernel(
    x: nl.NkiTensor, weight: nl.NkiTensor, residual: nl.NkiTensor | None, plan: NormPlan
) -> nl.NkiTensor:
    """`x` and `residual` are (rows, columns), and `weight` (1, columns). Cores divide the rows."""
    out = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    mine, whole = core_share(x.shape[0]), NormStack(out, x, residual, plan)
    if x.shape[1] > plan.chunk:
        for row in spans(mine.start, mine.stop, 1):
            _long_row(whole.part(row.slice), weight)
    elif mine.size:
        whole, mine = whole.in_parts(), span(mine.start * plan.parts, mine.stop * plan.parts)
        steps = [whole.part(*each) for each in stacks_of(mine, plan.stack, plan.folded)]
        for step in steps[2::3]:  # The scalar engine alone can't quite keep up with the loads.
            step.squarer = "vector"
        steps[0].load()  # The weight is needed later than this.
        weight_sbuf = _load_weight(weight, mine.size, plan)
        run_pipeline(
            steps,
            (-2, lambda step: step is steps[0] or step.load()),
            (0, NormStack.load_residual),
            (0, lambda step: step.weigh(weight_sbuf)),
            (1, lambda step: step.store(step.inverse)),
            (0, NormStack.find_inverse),
        )
    return out


def _long_row(row: NormStack, weight: nl.NkiTensor) -> None:
    columns, plan = row.x.shape[1], row.plan
    chunks = [chunk.slice for chunk in spans(0, columns, plan.chunk)]
    steps = [row.part((slice(None), chunk)) for chunk in chunks]
    for step in steps:
        step.load()
        step.sums = sum_squares(step.tile)
        if step is not steps[0]:
            nisa.tensor_tensor(steps[0].sums, steps[0].sums, step.sums, op=nl.add)
    inverse = inverse_rms(sum_of_partitions(steps[0].sums), columns, plan.eps)
    for step, chunk in zip(steps, chunks, strict=True):
        step.load()
        step.load_residual()
        step.weigh(_load_weight(weight[:, chunk], 1, plan))
        step.store(inverse)


def _load_weight(weight: nl.NkiTensor, rows: int, plan: NormPlan) -> nl.NkiTensor:
    """As (partitions, width), laid out as a row of x is."""
    if plan.folded:
        return offset_weight(load_rows(weight, 1, True, 0.0)[:, 0], plan.offset)
    tile = new_tile((min(rows, TILE), weight.shape[1] // plan.parts), weight.dtype)
    nisa.dma_copy(dst=tile, src=weight.broadcast(0, tile.shape[0] // plan.parts))
    return offset_weight(tile, plan.offset)


@dataclass
class NormStack:
    """A step's part of the tensors in HBM, and the stages that it goes through."""

    out: nl.NkiTensor
    x: nl.NkiTensor
    residual: nl.NkiTensor | None
    plan: NormPlan
    stack: int = 1
    squarer: str = "scalar"
    residual_sbuf: nl.NkiTensor | None = None

    def part(self, index: slice | tuple, stack: int = 1) -> NormStack:
        residual = None if self.residual is None else self.residual[index]
        return NormStack(self.out[index], self.x[index], residual, self.plan, stack)

    def in_parts(self) -> NormStack:
        """With a row for each part of a row."""
        shape = (self.x.shape[0] * self.plan.parts, self.x.shape[1] // self.plan.parts)
        residual = None if self.residual is None else self.residual.reshape(shape)
        return NormStack(self.out.reshape(shape), self.x.reshape(shape), residual, self.plan)

    def load(self) -> None:
        self.tile = load_rows(self.x, self.stack, self.plan.folded, 0.0)

    def load_residual(self) -> None:
        if self.residual is not None:
            self.residual_sbuf = load_rows(self.residual, self.stack, self.plan.folded, 0.0)

    def find_inverse(self) -> None:
        plan, sums = self.plan, sum_squares(self.tile, self.squarer)
        self.sums = sum_of_partitions(sums) if plan.folded else sum_of_neighbours(sums, plan.parts)
        self.inverse = inverse_rms(self.sums, self.x.shape[1] * plan.parts, plan.eps)

    def weigh(self, weight: nl.NkiTensor) -> None:
        """x * weight does not wait for the sums, and keeps another engine busy."""
        partitions, rows, _ = self.tile.shape
        self.weighted = side_product(
            self.tile, weight[0:partitions].expand_dim(1).broadcast(1, rows)
        )

    def store(self, inverse: nl.NkiTensor) -> None:
        result = new_tile(self.tile.shape, self.x.dtype)
        scale_and_add(result, self.weighted, inverse, self.residual_sbuf)
        store_rows(self.out, result, self.plan.folded)
