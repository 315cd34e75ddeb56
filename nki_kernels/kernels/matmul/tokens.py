"""A layer's input as an operand: blocks of tokens that stay in SBUF, RMS-normed there if asked.

    tokens = Tokens(x, most=512, buffers=2, norm=Norm(weight, eps))
    block = tokens.block(rows)      a `Source`, with K along the partitions
    block.preparation               the work that fills it: do it now, or `meanwhile` other steps

A block arrives transposed and is normed in place. So a token's squares lie down the partitions,
and a product with ones adds them up and leaves the sum in every partition.
"""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from functools import partial

import nki.isa as nisa
import nki.language as nl

from .. import tiles
from ..rows.stacks import sum_of_partitions
from ..tiles import BANK, TILE, Span, ceil_div, new_tile, span, spans
from ..tiles.norm import inverse_rms, offset_weight, scale_rows
from .main_loop import Work
from .operands import Chunk
from .partition import Block

LOAD_ELEMENTS = 4096
"""Of a partition, in one transfer: few enough that the norm starts before all have landed."""


@dataclass(frozen=True)
class Norm:
    """`x / sqrt(mean(x * x) + eps) * (offset + weight)`, where `weight` is (1, K) in HBM."""

    weight: nl.NkiTensor
    eps: float
    offset: float = 0.0


class Tokens:
    """The rows of `x`, which is (tokens, K), in rotating buffers of at `most` so many."""

    def __init__(self, x: nl.NkiTensor, most: int, buffers: int, norm: Norm | None = None) -> None:
        self.x, self.norm = x, norm
        self.buffers = itertools.cycle(tiles.new_ring(buffers, x.shape[1], most, x.dtype))
        self.weight = load_column(norm.weight) if norm else None

    def block(self, rows: Span) -> TokenBlock:
        """These rows in the next buffer. Prepare them after the last step that reads it."""
        return TokenBlock(self, rows, next(self.buffers)[:, :, 0 : rows.size])


class TokenBlock:
    """`buffer` holds the transpose of some `rows` of the tokens, once it is prepared."""

    def __init__(self, tokens: Tokens, rows: Span, buffer: nl.NkiTensor) -> None:
        self.tokens, self.rows, self.buffer = tokens, rows, buffer
        self.depth = tokens.x.shape[1]
        self.run = min(max(1, BANK // rows.size), ceil_div(self.depth, TILE))
        """The tiles of K that one instruction of the norm takes."""

    def chunk(self, block: Block, depth: Span, across: Span) -> Chunk:
        first_column = across.start - self.rows.start
        return Chunk(self.buffer[:, depth.start // TILE :, first_column:], across.size)

    @property
    def preparation(self) -> list[Work]:
        if self.rows.size > BANK:
            parts = (self._part(rows) for rows in spans(0, self.rows.size, BANK))
            return [work for part in parts for work in part.preparation]
        loaded = spans(0, self.depth, LOAD_ELEMENTS // max(self.rows.size, TILE) * TILE)
        loads: list[Work] = [partial(self._load, depth) for depth in loaded]
        if not self.tokens.norm:
            return loads
        whole = self.depth // TILE * TILE
        runs = [*spans(0, whole, self.run * TILE), *spans(whole, self.depth, TILE)]
        sums = [partial(self._add_squares, depth) for depth in runs]
        scalings = [partial(self._scale, depth) for depth in runs]
        return [*loads, self._clear_sums, *sums, self._find_inverse, *scalings]

    def _part(self, rows: Span) -> TokenBlock:
        return TokenBlock(self.tokens, rows.shifted(self.rows.start), self.buffer[:, :, rows.slice])

    def _load(self, depth: Span) -> None:
        x_hbm = self.tokens.x[self.rows.slice, depth.slice]
        tiles.load_block_transposed(self.buffer[:, depth.start // TILE :], x_hbm)

    def _clear_sums(self) -> None:
        self.sums = new_tile((min(self.depth, TILE), self.run, self.rows.size))
        nisa.memset(dst=self.sums, value=0.0)

    def _add_squares(self, depth: Span) -> None:
        x = _run_of(self.buffer, depth)
        squares, sums = new_tile(x.shape), _run_of(self.sums, span(0, depth.size))
        nisa.activation(dst=squares, op=nl.square, data=x)
        nisa.tensor_tensor(dst=sums, data1=sums, data2=squares, op=nl.add)

    def _find_inverse(self) -> None:
        assert self.tokens.norm
        sums = self.sums[:, 0]
        if self.run > 1:
            sums = new_tile(sums.shape)
            nisa.tensor_reduce(dst=sums, op=nl.add, data=self.sums.permute((0, 2, 1)), axis=2)
        self.inverse = inverse_rms(sum_of_partitions(sums), self.depth, self.tokens.norm.eps)

    def _scale(self, depth: Span) -> None:
        """Transposed, it is the weight that has one number for each row of a tile."""
        assert self.tokens.norm
        x, weight = _run_of(self.buffer, depth), _run_of(self.tokens.weight, depth)[:, :, 0]
        weight = offset_weight(weight, self.tokens.norm.offset)
        scale_rows(x, x, weight, self.inverse[0 : x.shape[0]])


def _run_of(block: nl.NkiTensor, depth: Span) -> nl.NkiTensor:
    """Some whole tiles of a block, or its short last one."""
    return block[0 : min(depth.size, TILE), depth.start // TILE : ceil_div(depth.stop, TILE)]


def load_column(row_hbm: nl.NkiTensor) -> nl.NkiTensor:
    """A (1, K) view of HBM as a float32 block of (K, 1)."""
    size = row_hbm.shape[1]
    column = tiles.new_block(size, 1, nl.float32)
    if tiles.can_dma_transpose(row_hbm.dtype):
        tiles.load_block_transposed(column, row_hbm)
    else:
        tiles.load_block(column, row_hbm.reshape((size, 1)))
    return column
