"""The gradients through RMSNorm. With r = 1 / sqrt(mean(x * x) + eps) and w = offset + weight:

    p = d_out * x
    d_x = r * (d_out * w - x * r * r * mean(p * w)) + d_residual
    d_weight = the sum over the rows of r * p

    for each stack of this core's rows:
        for each block of columns:  add to each row's two sums
        for each block of columns:  store d_x; add to d_weight

The work is spread over all four engines, so that each keeps up with the DMA. Rows that fit SBUF
stay there between the two passes, and longer ones are read twice.
"""

from __future__ import annotations

from typing import NamedTuple

import nki
import nki.isa as nisa
import nki.language as nl

from ..pieces import Piece, pieces
from ..pipeline import run_pipeline
from ..spans import tile_runs
from ..tiles import (
    BANK,
    TILE,
    Span,
    ceil_div,
    core_share,
    load_tile,
    new_accumulator,
    new_tile,
    spans,
    swap_tiles,
)
from ..tiles.norm import (
    dot,
    inverse_rms,
    offset_weight,
    scale_and_add,
    scaled_product,
    side_product,
    sum_squares,
)
from .records import NormBackwardPlan


@nki.jit
def rms_norm_backward_kernel(
    x: nl.NkiTensor,
    weight: nl.NkiTensor,
    d_out: nl.NkiTensor,
    d_residual: nl.NkiTensor | None,
    plan: NormBackwardPlan,
) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """`weight` and its gradient are (1, columns), and the others (rows, columns)."""
    d_x = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    d_weight = nl.ndarray(weight.shape, dtype=plan.d_weight_dtype, buffer=nl.shared_hbm)
    hbm, mine = Tensors(x, d_out, d_residual, d_x), core_share(x.shape[0])
    weights = Weight(weight, plan)
    steps = [Rows(hbm, rows, weights, plan) for rows in pieces(mine.start, mine.stop, plan.stack)]
    run_pipeline(steps, (-1, Rows.prefetch), (0, Rows.find_factors), (1, Rows.finish))
    weights.store_gradient(d_weight)
    return d_x, d_weight


class Tensors(NamedTuple):
    x: nl.NkiTensor
    d_out: nl.NkiTensor
    d_residual: nl.NkiTensor | None
    d_x: nl.NkiTensor


class Weight:
    """Blocks of w in every partition, and this core's `gradient`, with c at [c % 128, c // 128]."""

    def __init__(self, hbm: nl.NkiTensor, plan: NormBackwardPlan) -> None:
        self.hbm, self.plan = hbm, plan
        self.held: dict[Span, nl.NkiTensor] = {}
        self.gradient = new_tile((TILE, ceil_div(hbm.shape[1], TILE)))
        nisa.memset(dst=self.gradient, value=0.0, engine=nisa.engine.gpsimd)

    def block(self, columns: Span) -> nl.NkiTensor:
        if not (self.plan.resident and columns in self.held):
            loaded = load_tile(self.hbm[:, columns.slice].broadcast(0, TILE))
            self.held[columns] = offset_weight(loaded, self.plan.offset)
        return self.held[columns]

    def add_to_gradient(self, columns: Span, p: nl.NkiTensor, r: nl.NkiTensor) -> None:
        """p.T @ r, as only a matmul sums across partitions."""
        for run in tile_runs(0, columns.size, columns.size):
            tiles = spans(run.start, run.stop, TILE)
            sums_psum = new_accumulator(tiles[0].size, len(tiles))
            for index, tile in enumerate(tiles):
                for row in range(p.shape[1]):
                    stationary, moving = p[:, row, tile.slice], r[:, nl.ds(row, 1)]
                    nisa.nc_matmul(sums_psum[:, nl.ds(index, 1)], stationary, moving)
            first = (columns.start + run.start) // TILE
            total = self.gradient[0 : tiles[0].size, nl.ds(first, len(tiles))]
            nisa.tensor_tensor(dst=total, data1=total, data2=sums_psum, op=nl.add)

    def store_gradient(self, d_weight: nl.NkiTensor) -> None:
        """Two cores swap their sums, and the first stores the total."""
        for columns in spans(0, d_weight.shape[1], TILE * BANK):
            total = self.gradient[:, nl.ds(columns.start // TILE, ceil_div(columns.size, TILE))]
            if nl.num_programs(0) == 2:
                total = _sum_of_cores(total)
            whole, rest = divmod(columns.size, TILE)
            row_hbm = d_weight[0, columns.slice]
            if nl.program_id(0) == 0 and whole:
                tiles_hbm = row_hbm[0 : whole * TILE].reshape_dim(0, (whole, TILE))
                nisa.dma_copy(dst=tiles_hbm.permute((1, 0)), src=total[:, 0:whole])
            if nl.program_id(0) == 0 and rest:
                last = total[0:rest, nl.ds(whole, 1)]
                nisa.dma_copy(dst=row_hbm[whole * TILE :].expand_dim(1), src=last)


class Rows:
    """A stack of rows, and the stages it goes through. Tiles are (partitions, stack, width)."""

    def __init__(self, hbm: Tensors, rows: Piece, weight: Weight, plan: NormBackwardPlan) -> None:
        self.hbm, self.rows, self.weight, self.plan = hbm, rows, weight, plan
        self.blocks = spans(0, hbm.x.shape[1], plan.width)
        self.inputs: dict[Span, tuple[nl.NkiTensor, nl.NkiTensor]] = {}
        self.products: dict[Span, nl.NkiTensor] = {}

    def prefetch(self) -> None:
        for block in self.blocks if self.plan.resident else ():
            self._load(block)
            self.weight.block(block)

    def find_factors(self) -> None:
        """r, and the slope -r * r * mean(p * w), by which d_x / r depends on x."""
        squares, dots = self._sums(self.blocks[0])
        for block in self.blocks[1:]:
            for total, more in zip((squares, dots), self._sums(block), strict=True):
                nisa.tensor_tensor(dst=total, data1=total, data2=more, op=nl.add)
        columns = self.hbm.x.shape[1]
        self.r, self.slope = inverse_rms(squares, columns, self.plan.eps), dots
        scaled_product(self.slope, dots, -1 / columns, self.r)
        nisa.tensor_tensor(dst=self.slope, data1=self.slope, data2=self.r, op=nl.multiply)

    def finish(self) -> None:
        for block in self.blocks:
            if not self.plan.resident:
                self._load(block)
                self.products[block] = side_product(*self.inputs[block])
            self.weight.add_to_gradient(block, self.products[block], self.r)
            nisa.dma_copy(dst=self._of(self.hbm.d_x, block), src=self._d_x(block))

    def _sums(self, block: Span) -> tuple[nl.NkiTensor, nl.NkiTensor]:
        """Those of x * x and of p * w."""
        if not self.plan.resident:
            self._load(block)
        (x, d_out), w = self.inputs[block], self.weight.block(block)[0 : self.rows.partitions]
        p = self.products[block] = side_product(x, d_out)
        dots = new_tile(x.shape[:2])
        for row in range(self.rows.run):
            dot(dots[:, nl.ds(row, 1)], p[:, row], w)
        return sum_squares(x), dots

    def _d_x(self, block: Span) -> nl.NkiTensor:
        (x, d_out), w = self.inputs[block], self.weight.block(block)[0 : self.rows.partitions]
        unscaled = side_product(d_out, w.expand_dim(1).broadcast(1, self.rows.run))
        scale_and_add(unscaled, x, self.slope, unscaled)
        result = new_tile(x.shape, x.dtype)
        if self.hbm.d_residual is not None:
            scale_and_add(result, unscaled, self.r, load_tile(self._of(self.hbm.d_residual, block)))
            return result
        for row in range(self.rows.run):
            r = self.r[:, nl.ds(row, 1)]
            nisa.activation(dst=result[:, row], op=nl.copy, data=unscaled[:, row], scale=r)
        return result

    def _load(self, block: Span) -> None:
        x, d_out = (load_tile(self._of(each, block)) for each in (self.hbm.x, self.hbm.d_out))
        self.inputs[block] = x, d_out

    def _of(self, matrix_hbm: nl.NkiTensor, block: Span) -> nl.NkiTensor:
        return self.rows.of(matrix_hbm)[:, :, block.slice]


def _sum_of_cores(tile: nl.NkiTensor) -> nl.NkiTensor:
    mine, theirs = new_tile(tile.shape), new_tile(tile.shape)
    nisa.tensor_copy(dst=mine, src=tile)  # The two ends of a swap must have one layout.
    swap_tiles(theirs, mine)
    nisa.tensor_tensor(dst=mine, data1=mine, data2=theirs, op=nl.add)
    return mine
