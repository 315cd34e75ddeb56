"""The two chunks of a step, and their product. If one is a weight in 8 bits, it is scaled here."""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..tiles import TILE, block_matmul, new_accumulator, new_block, new_tile, span
from .operands import Chunk
from .partition import Tile
from .results import add_tiles
from .scales import Scales

Terms = tuple["nl.NkiTensor", "nl.NkiTensor | None"]
"""A tile's total, as a `Sink` takes it."""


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


def factors_of(a: Chunk, b: Chunk, depth: int, is_last: bool, double_row: bool) -> Factors:
    """It starts the load of any scales that the step needs."""
    scales = a.scales or b.scales
    if scales and scales.scaled == "tokens":
        return ScaledTokens(a, b, depth, scales)
    if scales and is_last:
        return ScaledSums(a, b, depth, scales)
    return Factors(a, b, depth, double_row)


class ScaledSums(Factors):
    """The last step for a weight with a scale for each channel."""

    def __init__(self, a: Chunk, b: Chunk, depth: int, scales: Scales) -> None:
        super().__init__(a, b, depth)
        scales.load_channels(None if a.scales else a.width)
        self.scales = scales.sbuf

    def total(self, tile: Tile, partial: nl.NkiTensor, earlier: nl.NkiTensor | None) -> Terms:
        if earlier is not None:
            add_tiles(earlier, partial, earlier)
        sums, scaled = partial if earlier is None else earlier, new_tile(partial.shape)
        if self.a.scales:
            scales = tile._replace(columns=span(0, 1)).of(self.scales)
            nisa.tensor_scalar(dst=scaled, data=sums, op0=nl.multiply, operand0=scales)
        else:
            scales = self.scales[0 : tile.rows.size, tile.columns.slice]
            nisa.tensor_tensor(dst=scaled, data1=sums, data2=scales, op=nl.multiply)
        return scaled, None


class ScaledTokens(Factors):
    """Each column of a weight's blocks meets a copy of the tokens that has taken on its scales."""

    def __init__(self, a: Chunk, b: Chunk, depth: int, scales: Scales) -> None:
        super().__init__(a, b, depth)
        scales.load_blocks()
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
        for columns, block in self.scales.pieces(tile.columns):
            tokens = self._copy(block)[:, :, tile.rows.slice]
            partial = self._product(tokens, self.b.columns(0, columns), None)
            piece = total[:, columns.shifted(-tile.columns.start).slice]
            add_tiles(piece, partial, None if sums is None else piece)
        return total

    def _copy(self, block: int) -> nl.NkiTensor:
        """The next block's is made too, so that the tensor engine won't wait for it."""
        tokens = self.tokens.columns(0, span(0, self.tokens.width))
        self.copies = {
            each: self.copies[each]
            if each in self.copies
            else self.scales.scaled_tokens(tokens, each)
            for each in range(block, min(block + 2, self.scales.blocks.size))
        }
        return self.copies[block]
