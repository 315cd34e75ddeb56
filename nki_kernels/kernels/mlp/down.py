"""The last product of a gated MLP, whose middle stays in SBUF.

Two cores that divide the inner dimension each make half of the middle. Then either they swap those
halves, and each gives half of the result's columns, or each sums over its own half, and they swap
the sums. The first leaves nothing to wait for at the end, and the second takes half the room.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..matmul.chain import Middle
from ..matmul.epilogue import Epilogue
from ..matmul.main_loop import Product, ProductStep
from ..matmul.operands import Chunk, Operand
from ..matmul.partition import Block
from ..matmul.results import Exchange, Sink, Writer
from ..matmul.schedule import Strips
from ..matmul.tokens import TokenBlock
from ..spans import round_up, whole_tiles
from ..tiles import TILE, Span, ceil_div, new_block, new_tile, span, spans, swap_tiles
from .blocks import own_inner
from .schedule import MlpSchedule


class Down:
    """`out = middle.T @ weight`, with its `terms`. `middle` is the sink of the gating."""

    def __init__(
        self,
        weight: Operand,
        inner: int,
        out: nl.NkiTensor,
        terms: Epilogue,
        dtype: str,
        schedule: MlpSchedule,
    ) -> None:
        blocking, stream, n = schedule.blocking, weight.stream, out.shape[1]
        block_m, own = blocking.block_m, own_inner(inner, blocking)
        sink: Sink = Writer(out, Strips(2, round_up(block_m, TILE), stream.width, out.dtype), terms)
        if schedule.swap_middle:
            other = blocking.inner_of(inner, 1 - nl.program_id(0), 2)
            self.middle: Middle = _SwappedMiddle(own, other, block_m, dtype)
            parts, columns = [own, other], whole_tiles(n, 2, nl.program_id(0))
        else:
            self.middle = Middle(new_block(own.size, block_m, dtype), own, None)
            parts, columns = [own], span(0, n)
            if blocking.divide_inner:
                sink = Exchange(sink, block_m, stream.width, nl.float32, blocking.swap_buffers)
        self.product = Product(self.middle, weight, sink)
        self.panels = spans(columns.start, columns.stop, stream.width)
        self.chunks = [
            each for part in parts for each in spans(part.start, part.stop, stream.depth)
        ]

    def steps(self, tokens: TokenBlock) -> list[ProductStep]:
        blocks = [Block((), 0, tokens.rows, columns) for columns in self.panels]
        return list(self.product.steps(blocks, self.chunks))


class _SwappedMiddle(Middle):
    """Once this core's rows are complete, it sends them, and has the other's too."""

    def __init__(self, own: Span, other: Span, tokens: int, dtype: str) -> None:
        shape = (TILE, ceil_div(max(own.size, other.size), TILE), tokens)
        super().__init__(new_tile(shape, dtype), own, None)
        self.received = Middle(new_tile(shape, dtype), other, None)
        nisa.memset(dst=self.buffer, value=0.0, engine=nisa.engine.gpsimd)  # All of it is sent.

    def open(self, block: Block) -> None:
        super().open(block)
        self.completes = block.rows.stop == self.hidden.stop

    def close(self) -> None:
        if self.completes:
            swap_tiles(self.received.buffer.flatten_dims(1, 2), self.buffer.flatten_dims(1, 2))

    def chunk(self, block: Block, depth: Span, across: Span) -> Chunk:
        if self.hidden.start <= depth.start < self.hidden.stop:
            return super().chunk(block, depth, across)
        return self.received.chunk(block, depth, across)
