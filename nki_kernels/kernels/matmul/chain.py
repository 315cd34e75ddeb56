"""Two matmuls in one kernel: `activation(a @ b0) @ b1`, with the middle kept in SBUF.

    for block in this core's blocks of up to 512 rows:
        for panel in b0's columns:      middle[panel] = activation(b0[:, panel].T @ a[block].T)
        for panel in b1's columns:      out[block, panel] = middle.T @ b1[:, panel]

Both products are steps of one main loop, and a panel's sums stay in PSUM. The middle is computed
transposed, which is how the second product needs it. If the cores divide the middle's columns,
they swap halves of each panel of the result, as in a split-K matmul.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace

import nki
import nki.isa as nisa
import nki.language as nl

from ..spans import whole_tiles
from ..tiles import TILE, Span, ceil_div, core_share, new_ring, slot, span, spans
from .epilogue import FUNCTIONS, Epilogue
from .main_loop import Product, ProductStep, main_loop
from .operands import Chunk, Operand
from .partition import Block, Tile, broadcast_batch
from .results import Exchange, Sink, Writer
from .schedule import ChainSchedule


class Middle:
    """Sink of the first product and source of the second: its `hidden` rows, in SBUF."""

    def __init__(self, buffer: nl.NkiTensor, hidden: Span, activation: str | None) -> None:
        self.buffer, self.hidden = buffer, hidden
        self.function = FUNCTIONS[activation] if activation else nl.copy

    def open(self, block: Block) -> None:
        self.panel = self._from(block.rows.start)

    def write(self, tile: Tile, partial: nl.NkiTensor, earlier: None) -> None:
        nisa.activation(dst=tile.of(self.panel), op=self.function, data=partial)

    def close(self) -> None:
        pass

    def chunk(self, block: Block, depth: Span, across: Span) -> Chunk:
        return Chunk(self._from(depth.start), across.size)

    def _from(self, row: int) -> nl.NkiTensor:
        return self.buffer[:, (row - self.hidden.start) // TILE :, :]


@nki.jit
def chain_kernel(
    a: nl.NkiTensor, b0: nl.NkiTensor, b1: nl.NkiTensor, schedule: ChainSchedule
) -> nl.NkiTensor:
    """The three have one rank, and their leading dimensions broadcast."""
    (m, k), (h, n) = a.shape[-2:], b1.shape[-2:]
    shape = (*broadcast_batch(a, b0, b1), m, n)
    out = nl.ndarray(shape, dtype=schedule.out.dtype, buffer=nl.shared_hbm)
    hidden = span(0, h)
    sink: Sink = Writer(out, schedule.out, Epilogue())
    if schedule.divide_hidden:
        hidden = whole_tiles(h, nl.num_programs(0), nl.program_id(0))
        sink = Exchange(sink, schedule.a.width, schedule.b1.width, nl.float32)
    rows_of_a = Operand(a, schedule.a)
    weights0, weights1 = Operand(b0, schedule.b0), Operand(b1, schedule.b1)
    buffers = new_ring(1 + schedule.stagger, hidden.size, schedule.a.width, a.dtype)

    steps: list[ProductStep] = []
    second: list[ProductStep] = []
    for index, block in enumerate(_core_blocks(out, schedule)):
        middle = Middle(slot(buffers, index), hidden, schedule.activation)
        downs = spans(hidden.start, hidden.stop, schedule.b0.width)
        panels = [replace(block, rows=down, columns=block.rows) for down in downs]
        first = Product(weights0, rows_of_a, middle).steps(panels, spans(0, k, schedule.b0.depth))
        steps += [*first, *second] if schedule.stagger else [*second, *first]
        panels = [replace(block, columns=across) for across in spans(0, n, schedule.b1.width)]
        chunks = spans(hidden.start, hidden.stop, schedule.b1.depth)
        second = list(Product(middle, weights1, sink).steps(panels, chunks))
    main_loop(steps + second, schedule.a.prefetch)
    return out


def _core_blocks(out: nl.NkiTensor, schedule: ChainSchedule) -> Iterator[Block]:
    """Cores that don't divide the middle divide the tiles of rows of all the matrices."""
    batch, (m, n) = out.shape[:-2], out.shape[-2:]
    size = min(TILE, schedule.a.width)
    tiles = ceil_div(m, size)
    count = math.prod(batch) * tiles
    mine = span(0, count) if schedule.divide_hidden else core_share(count)
    for item in range(math.prod(batch)):
        own = mine.shifted(-item * tiles)
        for rows in spans(max(own.start * size, 0), min(own.stop * size, m), schedule.a.width):
            yield Block(batch, item, rows, span(0, n))
