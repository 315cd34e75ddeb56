"""From the gradient of a gated MLP's result to those of its gate and up.

    for block in this core's blocks of tokens:      load the next one of d_out meanwhile
        for panel in this core's inner dimension:
            d_middle = w_down[:, panel].T @ d_out[block].T
            load gate and up; go back through the gating; store d_gate, d_up and the middle

So the middle's gradient never goes to HBM, and the forward pass need not keep the middle.
"""

from __future__ import annotations

import nki
import nki.language as nl

from .. import tiles
from ..matmul.gated import gating_gradients
from ..matmul.main_loop import Product
from ..matmul.operands import Operand
from ..matmul.partition import Block, Tile
from ..matmul.results import add_tiles
from ..matmul.tokens import TokenBlock
from .blocks import BlockSteps, for_each_block, own_inner, panels
from .schedule import BackwardSchedule


@nki.jit
def middle_backward_kernel(
    d_out: nl.NkiTensor,
    w_down: nl.NkiTensor,
    down_scales: nl.NkiTensor | None,
    gate: nl.NkiTensor,
    up: nl.NkiTensor,
    schedule: BackwardSchedule,
) -> tuple[nl.NkiTensor, ...]:
    """d_gate, d_up and, if it is saved, the middle. Like `gate`, they are (inner, tokens)."""
    count = 2 + schedule.save
    results = [nl.ndarray(gate.shape, gate.dtype, buffer=nl.shared_hbm) for _ in range(count)]
    weight = Operand(w_down, schedule.down, down_scales)
    sink = _Gradients(gate, up, results, schedule)
    inner = own_inner(gate.shape[0], schedule.blocking)
    chunks = tiles.spans(0, d_out.shape[1], schedule.down.depth)

    def steps_of(block: TokenBlock) -> BlockSteps:
        blocks = panels(inner, schedule.down.width, block)
        return BlockSteps(list(Product(weight, block, sink).steps(blocks, chunks)), [])

    for_each_block(d_out, None, schedule.blocking, steps_of, schedule.down.prefetch)
    return tuple(results)


class _Gradients:
    """The sink of the middle's gradient. It finishes a whole panel at a time."""

    def __init__(
        self,
        gate: nl.NkiTensor,
        up: nl.NkiTensor,
        results: list[nl.NkiTensor],
        schedule: BackwardSchedule,
    ) -> None:
        self.inputs, self.results, self.gating = (gate, up), results, schedule.gating

    def open(self, block: Block) -> None:
        self.block = block
        self.d_middle = self._new_panel(nl.float32)
        self.loaded = [self._new_panel(hbm.dtype) for hbm in self.inputs]
        for panel, hbm in zip(self.loaded, self.inputs, strict=True):
            tiles.load_block(panel, block.of(hbm))

    def write(self, tile: Tile, partial: nl.NkiTensor, earlier: nl.NkiTensor | None) -> None:
        add_tiles(tile.of(self.d_middle), partial, earlier)

    def close(self) -> None:
        made = [self._new_panel(hbm.dtype) for hbm in self.results]
        everything = (self.d_middle, *self.loaded, *made)
        views = [tiles.occupied(panel, self.block.rows.size) for panel in everything]
        for d_middle, gate, up, d_gate, d_up, *saved in zip(*views, strict=True):
            middle = saved[0] if saved else None
            gating_gradients(d_gate, d_up, middle, d_middle, gate, up, self.gating)
        for panel, hbm in zip(made, self.results, strict=True):
            tiles.store_block(self.block.of(hbm), panel)

    def _new_panel(self, dtype: str) -> nl.NkiTensor:
        return tiles.new_block(self.block.rows.size, self.block.columns.size, dtype)
