"""The gradients through RMSNorm. With r = 1 / sqrt(mean(x * x) + eps) and unit = x * r:

    g = d_out * (offset + weight)
    d_x = r * (g - unit * mean(g * unit))
    d_weight = the sum over the rows of d_out * unit

    for each block of columns, for each tile of this core's rows:  add to each row's two sums
    for each block of columns, for each tile of this core's rows:  store d_x; add to d_weight

Reading twice costs no time, as the vector engine takes longer than the DMA.
"""

from __future__ import annotations

import nki
import nki.isa as nisa
import nki.language as nl

from ..tiles import BANK, TILE, Span, core_share, load_tile, new_tile, spans
from ..tiles.norm import inverse_rms, offset_weight, scaled_product, sum_squares
from .records import NormPlan
from .stacks import sum_of_partitions


@nki.jit
def rms_norm_backward_kernel(
    x: nl.NkiTensor, weight: nl.NkiTensor, d_out: nl.NkiTensor, plan: NormPlan
) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """`weight` is (1, columns). Returns d_x, and a float32 row of d_weight from each core."""
    core, columns = nl.program_id(0), x.shape[1]
    d_x = nl.ndarray(x.shape, dtype=x.dtype, buffer=nl.shared_hbm)
    d_weight = nl.ndarray((nl.num_programs(0), columns), dtype=nl.float32, buffer=nl.shared_hbm)
    mine, blocks = core_share(x.shape[0]), spans(0, columns, plan.chunk)
    tiles = [RowTile(x, d_out, rows) for rows in spans(mine.start, mine.stop, TILE)]
    for block in blocks if tiles else ():
        weight_sbuf = _load_weight(weight, block, plan)
        for tile in tiles:
            tile.add_to_sums(block, weight_sbuf)
    for tile in tiles:
        tile.find_factors(plan.eps)
    for block in blocks:
        if tiles and len(blocks) > 1:
            weight_sbuf = _load_weight(weight, block, plan)
        total = new_tile((TILE, block.size))
        nisa.memset(dst=total, value=0.0, engine=nisa.engine.gpsimd)
        for tile in tiles:
            tile.finish(block, weight_sbuf, d_x, total)
        for part in spans(0, block.size, BANK):
            target = d_weight[core : core + 1, part.shifted(block.start).slice]
            nisa.dma_copy(dst=target, src=sum_of_partitions(total[:, part.slice])[0:1])
    return d_x, d_weight


def _load_weight(weight: nl.NkiTensor, block: Span, plan: NormPlan) -> nl.NkiTensor:
    return offset_weight(load_tile(weight[:, block.slice].broadcast(0, TILE)), plan.offset)


class RowTile:
    """Up to 128 rows, and the numbers that each keeps between the passes."""

    def __init__(self, x: nl.NkiTensor, d_out: nl.NkiTensor, rows: Span) -> None:
        self.x, self.d_out, self.rows = x[rows.slice], d_out[rows.slice], rows

    def add_to_sums(self, block: Span, weight: nl.NkiTensor) -> None:
        """Those of x * x and of g * x."""
        x, d_out = self._load(block)
        terms, dots = new_tile(x.shape), new_tile((self.rows.size, 1))
        squares = sum_squares(x.expand_dim(1))
        nisa.tensor_tensor(terms, d_out, weight[0 : self.rows.size], op=nl.multiply)
        nisa.tensor_tensor(terms, terms, x, op=nl.multiply)
        nisa.tensor_reduce(dst=dots, op=nl.add, data=terms, axis=1)
        if block.start:
            nisa.tensor_tensor(squares, squares, self.squares, op=nl.add)
            nisa.tensor_tensor(dots, dots, self.dots, op=nl.add)
        self.squares: nl.NkiTensor = squares
        self.dots: nl.NkiTensor = dots

    def find_factors(self, eps: float) -> None:
        """r, and the slope -r * mean(g * unit), by which d_x depends on unit."""
        columns = self.x.shape[1]
        self.inverse, self.slope = inverse_rms(self.squares, columns, eps), self.dots
        scaled_product(self.slope, self.dots, self.inverse, self.inverse)
        nisa.tensor_scalar(dst=self.slope, data=self.slope, op0=nl.multiply, operand0=-1 / columns)

    def finish(
        self, block: Span, weight: nl.NkiTensor, d_x: nl.NkiTensor, d_weight: nl.NkiTensor
    ) -> None:
        """Store a block of d_x, and add each row's term to its partition of `d_weight`."""
        (x, d_out), own = self._load(block), slice(0, self.rows.size)
        unit, direct, result = new_tile(x.shape), new_tile(x.shape), new_tile(x.shape, x.dtype)
        nisa.activation(dst=unit, op=nl.copy, data=x, scale=self.inverse)
        scaled_product(direct, d_out, self.inverse, weight[own])
        nisa.scalar_tensor_tensor(
            dst=result, data=unit, op0=nl.multiply, operand0=self.slope, op1=nl.add, operand1=direct
        )
        nisa.dma_copy(dst=d_x[self.rows.slice, block.slice], src=result)
        nisa.tensor_tensor(unit, unit, d_out, op=nl.multiply)
        nisa.tensor_tensor(d_weight[own], d_weight[own], unit, op=nl.add)

    def _load(self, block: Span) -> tuple[nl.NkiTensor, nl.NkiTensor]:
        return load_tile(self.x[:, block.slice]), load_tile(self.d_out[:, block.slice])
