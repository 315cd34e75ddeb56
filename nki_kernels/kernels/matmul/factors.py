"""The two chunks of a step, and their product. If one is a weight in 8 bits, it is scaled here."""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..tiles import (
    BANK,
    TILE,
    Span,
    block_matmul,
    ceil_div,
    new_accumulator,
    new_block,
    new_tile,
    span,
    spans,
    tile_of,
)
from .operands import Chunk
from .partition import Tile
from .results import add_tiles
from .scales import Scales
from .schedule import HALF

Terms = tuple["nl.NkiTensor", "nl.NkiTensor | None"]
"""A tile's total, as a `Sink` takes it."""
Piece = tuple["nl.NkiTensor", Span]
"""Some tokens, and the columns of `b` that they multiply."""


class Factors:
    """`a.T @ b` over the first `depth` rows of two chunks."""

    def __init__(self, a: Chunk, b: Chunk, depth: int, double_row: bool = False) -> None:
        self.a, self.b, self.depth, self.double_row = a, b, depth, double_row

    def multiply(self, tile: Tile, sums: nl.NkiTensor | None) -> nl.NkiTensor:
        """A tile of the product, added to `sums` if an earlier step has returned those."""
        a, b = self.a.columns(tile.matrix, tile.rows), self.b.columns(tile.matrix, tile.columns)
        return self._product(a, b, sums)

    def total(self, tile: Tile, partial: nl.NkiTensor, earlier: nl.NkiTensor | None) -> Terms:
        """What the sink gets of a tile, after the last step."""
        return partial, earlier

    def _product(self, a: nl.NkiTensor, b: nl.NkiTensor, sums: nl.NkiTensor | None) -> nl.NkiTensor:
        sums = new_accumulator(a.shape[2], b.shape[2]) if sums is None else sums
        block_matmul(sums, a, b, self.depth, None, self.double_row)
        return sums

    def _gather(self, tile: Tile, total: nl.NkiTensor, pieces: list[Piece], adds: bool) -> None:
        """Put pieces of a tile in SBUF, or add them there. Two are multiplied side by side."""
        factors = [(a[:, :, tile.rows.slice], self.b.columns(0, columns)) for a, columns in pieces]
        partials = (
            [self._product(*factors[0], None)]
            if len(pieces) == 1
            else _side_by_side(factors, self.depth)
        )
        for (_, columns), partial in zip(pieces, partials, strict=True):
            part = total[:, columns.shifted(-tile.columns.start).slice]
            add_tiles(part, partial, part if adds else None)


def _side_by_side(
    factors: list[tuple[nl.NkiTensor, nl.NkiTensor]], depth: int
) -> list[nl.NkiTensor]:
    """Two products, each in a half of the array, and so in a half of the partitions of PSUM."""
    sums = [
        new_accumulator(half * HALF + a.shape[2], b.shape[2])[half * HALF :]
        for half, (a, b) in enumerate(factors)
    ]
    for tile in range(ceil_div(depth, TILE)):
        for half, pair in enumerate(factors):
            a, b = (tile_of(block, tile, depth) for block in pair)
            nisa.nc_matmul(sums[half], a, b, tile_position=(0, half * HALF), tile_size=(TILE, HALF))
    return sums


def factors_of(a: Chunk, b: Chunk, depth: int, is_last: bool, double_row: bool) -> Factors:
    """It starts the load of any scales that the step needs."""
    scales = a.scales or b.scales
    if scales is None:
        return Factors(a, b, depth, double_row)
    if scales.stream.scaled == "tokens":
        scales.load_blocks()
        return ScaledTokens(a, b, depth, scales)
    if is_last:
        scales.load_channels(None if a.scales else a.width)
    return ScaledSums(a, b, depth, scales)


class ScaledSums(Factors):
    """For a weight with a scale for each channel."""

    def __init__(self, a: Chunk, b: Chunk, depth: int, scales: Scales) -> None:
        super().__init__(a, b, depth)
        self.scales = scales

    def multiply(self, tile: Tile, sums: nl.NkiTensor | None) -> nl.NkiTensor:
        if self.a.scales or not self.scales.stream.in_halves(self.a.width):
            return super().multiply(tile, sums)
        total = new_tile((tile.rows.size, tile.columns.size)) if sums is None else sums
        tokens = self.a.columns(0, span(0, self.a.width))
        halves = spans(tile.columns.start, tile.columns.stop, BANK // 2)
        self._gather(tile, total, [(tokens, half) for half in halves], sums is not None)
        return total

    def total(self, tile: Tile, partial: nl.NkiTensor, earlier: nl.NkiTensor | None) -> Terms:
        if earlier is not None:
            add_tiles(earlier, partial, earlier)
        sums, scaled = partial if earlier is None else earlier, new_tile(partial.shape)
        if self.a.scales:
            scales = tile._replace(columns=span(0, 1)).of(self.scales.sbuf)
            nisa.tensor_scalar(dst=scaled, data=sums, op0=nl.multiply, operand0=scales)
        else:
            scales = self.scales.sbuf[0 : tile.rows.size, tile.columns.slice]
            nisa.tensor_tensor(dst=scaled, data1=sums, data2=scales, op=nl.multiply)
        return scaled, None


class ScaledTokens(Factors):
    """Each column of a weight's blocks meets a copy of the tokens that has taken on its scales."""

    def __init__(self, a: Chunk, b: Chunk, depth: int, scales: Scales) -> None:
        super().__init__(a, b, depth)
        self.scales, self.tokens = scales, b if a.scales else a
        self.copies: dict[int, nl.NkiTensor] = {}

    def multiply(self, tile: Tile, sums: nl.NkiTensor | None) -> nl.NkiTensor:
        return self._by_rows(tile, sums) if self.a.scales else self._by_columns(tile, sums)

    def _by_rows(self, tile: Tile, sums: nl.NkiTensor | None) -> nl.NkiTensor:
        (_, block), *others = self.scales.pieces(tile.rows)
        if not others:
            tokens = self._copy(block)[:, :, tile.columns.slice]
            return self._product(self.a.columns(0, tile.rows), tokens, sums)
        # A sum can't begin at just any partition, so a tile that spans two blocks is scaled itself.
        weights = new_block(self.depth, TILE, nl.bfloat16)[:, :, 0 : tile.rows.size]
        self.scales.scale_weights(weights, self.a.buffer, span(0, self.depth), tile.rows)
        return self._product(weights, self.b.columns(0, tile.columns), sums)

    def _by_columns(self, tile: Tile, sums: nl.NkiTensor | None) -> nl.NkiTensor:
        """A tile of PSUM holds one sum, so those of the blocks gather in SBUF."""
        total = new_tile((tile.rows.size, tile.columns.size)) if sums is None else sums
        pieces = self.scales.pieces(tile.columns)
        for some in spans(0, len(pieces), 1 + self.scales.stream.in_halves(self.a.width)):
            ready = [(self._copy(block), columns) for columns, block in pieces[some.slice]]
            self._gather(tile, total, ready, sums is not None)
        return total

    def _copy(self, block: int) -> nl.NkiTensor:
        """Those of the next blocks are made too, so that the tensor engine won't wait."""
        tokens = self.tokens.columns(0, span(0, self.tokens.width))
        for each in range(block, min(block + 3, self.scales.blocks.size)):
            if each not in self.copies:
                self.copies[each] = self.scales.scaled_tokens(tokens, each)
        return self.copies[block]
