"""A layer's input as an operand: blocks of tokens that stay in SBUF, RMS-normed there if asked.

    tokens = Tokens(x, most=512, buffers=2, norm=Norm(weight, eps))
    block = tokens.block(rows)      a `Source`, with K along the partitions
    block.preparation               the work that fills it: do it now, or `meanwhile` other steps

A block arrives transposed and is normed in place: see norm.py.
"""

from __future__ import annotations

import itertools
from functools import partial

import nki.language as nl

from .. import tiles
from ..rows.stacks import sum_of_partitions
from ..tiles import BANK, TILE, Span, run_of, spans
from ..tiles.norm import inverse_rms, scale_rows
from .main_loop import Work
from .norm import Norm, SquareSums, norm_runs
from .operands import Chunk
from .partition import Block

LOAD_ELEMENTS = 4096
"""Of a partition, in one transfer: few enough that the norm starts before all have landed."""


class Tokens:
    """The rows of `x`, which is (tokens, K), in rotating buffers of at `most` so many."""

    def __init__(self, x: nl.NkiTensor, most: int, buffers: int, norm: Norm | None = None) -> None:
        self.x, self.norm = x, norm
        self.buffers = itertools.cycle(tiles.new_ring(buffers, x.shape[1], most, x.dtype))
        if norm:
            norm.load()

    def block(self, rows: Span) -> TokenBlock:
        """These rows in the next buffer. Prepare them after the last step that reads it."""
        return TokenBlock(self, rows, next(self.buffers)[:, :, 0 : rows.size])


class TokenBlock:
    """`buffer` holds the transpose of some `rows` of the tokens, once it is prepared."""

    def __init__(self, tokens: Tokens, rows: Span, buffer: nl.NkiTensor) -> None:
        self.tokens, self.rows, self.buffer = tokens, rows, buffer
        self.depth, self.squares = tokens.x.shape[1], SquareSums()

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
        if not (norm := self.tokens.norm):
            return loads
        runs = norm_runs(self.depth, self.rows.size)
        sums = [partial(self._add_squares, depth) for depth in runs]
        scalings = [partial(self._scale, norm, depth) for depth in runs]
        return [*loads, *sums, partial(self._find_inverse, norm), *scalings]

    def _part(self, rows: Span) -> TokenBlock:
        return TokenBlock(self.tokens, rows.shifted(self.rows.start), self.buffer[:, :, rows.slice])

    def _load(self, depth: Span) -> None:
        x_hbm = self.tokens.x[self.rows.slice, depth.slice]
        tiles.load_block_transposed(self.buffer[:, depth.start // TILE :], x_hbm)

    def _add_squares(self, depth: Span) -> None:
        self.squares.add(run_of(self.buffer, depth), depth)

    def _find_inverse(self, norm: Norm) -> None:
        sums = sum_of_partitions(self.squares.by_partition())
        self.inverse = inverse_rms(sums, self.depth, norm.eps)

    def _scale(self, norm: Norm, depth: Span) -> None:
        """Transposed, it is the weight that has one number for each row of a tile."""
        x = run_of(self.buffer, depth)
        scale_rows(x, x, norm.gains(depth), self.inverse[0 : x.shape[0]])
