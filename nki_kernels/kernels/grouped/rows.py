"""The main loop's source and sink for rows that are known by their ids: a gather and a scatter."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from typing import Any

import nki.isa as nisa
import nki.language as nl

from .. import tiles
from ..matmul.epilogue import Epilogue
from ..matmul.operands import Operand
from ..matmul.partition import Block, Tile
from ..matmul.results import finish_tile
from ..matmul.schedule import Stream, Strips
from ..tiles import TILE, Span, spans

RowIds = Callable[[Any], nl.NkiTensor]
"""From a block to the (128, tiles) uint32 ids of its rows. Those out of bounds are skipped."""
OWN_IDS: RowIds = attrgetter("row_ids")


class GroupMatrices(Operand):
    """A matrix for each group. An empty block reads none, and multiplies leftovers."""

    skips = True

    def matrices(self, block: Any) -> nl.NkiTensor:
        return self.hbm[nl.ds(block.group_or_none, 1)]


class GatheredRows(Operand):
    """A matrix of which each block takes the rows that its ids name.

    Under the route "copy" the rows are what is summed over, so those that are skipped are zeros.
    Under any other they are rows of the result, and hold leftovers that are never stored.
    """

    def __init__(self, hbm: nl.NkiTensor, stream: Stream, ids: RowIds = OWN_IDS) -> None:
        super().__init__(hbm, stream)
        self.ids = ids

    def loader(
        self, target: nl.NkiTensor, block: Block, depth: Span, across: Span
    ) -> Callable[[Span, Span], None]:
        route, ids = self.stream.route, self.ids(block)
        rows, columns = (across, depth) if self.stream.k_last else (depth, across)

        def load(some_depth: Span, some_across: Span) -> None:
            down, along = (some_depth, some_across)[:: -1 if self.stream.k_last else 1]
            piece_hbm = self.hbm[:, along.shifted(columns.start).slice]
            piece_ids = ids[:, (rows.start + down.start) // TILE :][:, 0 : down.size // TILE]
            if route == "transpose":
                gather_transposed(
                    target[:, along.start // TILE :, down.slice], piece_hbm, piece_ids
                )
                return
            piece = target[:, down.start // TILE : down.stop // TILE, along.slice]
            if route == "copy":
                clear(piece, "vector")
            gather(piece, piece_hbm, piece_ids)

        return load


class ScatteredRows:
    """Finishes each tile's rows into a strip, and stores them where the block's ids say.

    The epilogue's 3-D tensors have a row for each group, and its 2-D ones for each row of `out`.
    """

    def __init__(
        self, out: nl.NkiTensor, strips: Strips, epilogue: Epilogue, ids: RowIds = OWN_IDS
    ) -> None:
        self.out, self.epilogue, self.ids = out, epilogue, ids
        ring = tiles.new_ring(strips.buffers, TILE, strips.columns, strips.dtype)
        self.strips = itertools.cycle(ring)
        self.strip = next(self.strips)

    def open(self, block: Block) -> None:
        self.block, self.row_ids = block, self.ids(block)
        by_row = {name: x for name, x in self.epilogue.tensors.items() if len(x.shape) == 2}
        absent: dict[str, Any] = dict.fromkeys(by_row)
        by_group = replace(self.epilogue, **absent).load(block)
        self.terms = replace(by_group, **{name: self._rows_of(x) for name, x in by_row.items()})

    def write(self, tile: Tile, partial: nl.NkiTensor, earlier: nl.NkiTensor | None) -> None:
        finish_tile(self.strip[:, 0, tile.columns.slice], tile, partial, earlier, self.terms)
        if tile.columns.stop == self.block.columns.size:
            ids = self.row_ids[:, tile.rows.start // TILE :][:, 0:1]
            scatter(self.out[:, self.block.columns.slice], self.strip, ids)
            self.strip = next(self.strips)

    def close(self) -> None:
        pass

    def _rows_of(self, term: nl.NkiTensor) -> nl.NkiTensor:
        is_wide = term.shape[1] > 1
        term_hbm = term[:, self.block.columns.slice] if is_wide else term
        dtype = term.dtype if is_wide else nl.float32
        rows = tiles.new_block(self.block.rows.size, term_hbm.shape[1], dtype)
        gather(rows, term_hbm, self.row_ids)
        return rows


def clear(tiles_sbuf: nl.NkiTensor, engine: str) -> None:
    """Fill with zeros. The rows start on 4 bytes, and go faster by whole words."""
    if tiles_sbuf.shape[-1] * tiles.itemsize(tiles_sbuf.dtype) % 4 == 0:
        tiles_sbuf = tiles_sbuf.view(nl.uint32)
    nisa.memset(dst=tiles_sbuf, value=0, engine=getattr(nisa.engine, engine))


def gather(block: nl.NkiTensor, matrix_hbm: nl.NkiTensor, ids: nl.NkiTensor) -> None:
    """Fill a tile of a block for each column of `ids`."""
    for tile in range(ids.shape[1]):
        rows_hbm = matrix_hbm.vector_select(0, ids[:, tile : tile + 1])
        target = block[:, tile, 0 : matrix_hbm.shape[1]]
        nisa.dma_copy(dst=target, src=rows_hbm, oob_mode=nisa.oob_mode.skip)


def gather_transposed(block: nl.NkiTensor, matrix_hbm: nl.NkiTensor, ids: nl.NkiTensor) -> None:
    """The same, with the rows as the block's columns. It takes trn2, and 16-bit elements."""
    whole, rest = divmod(matrix_hbm.shape[1], TILE)
    for tile, columns in enumerate(spans(0, ids.shape[1] * TILE, TILE)):
        rows_hbm = matrix_hbm.vector_select(0, ids[:, tile : tile + 1])
        if whole:
            squares_hbm = rows_hbm[:, 0 : whole * TILE].reshape_dim(1, (whole, TILE))
            squares = block[:, 0:whole, columns.slice]
            nisa.dma_transpose(dst=squares, src=squares_hbm, oob_mode=nisa.oob_mode.skip)
        if rest:
            edge, edge_hbm = block[0:rest, whole, columns.slice], rows_hbm[:, whole * TILE :]
            nisa.dma_transpose(dst=edge, src=edge_hbm, oob_mode=nisa.oob_mode.skip)


def scatter(matrix_hbm: nl.NkiTensor, block: nl.NkiTensor, ids: nl.NkiTensor) -> None:
    """The reverse of `gather`."""
    for tile in range(ids.shape[1]):
        rows_hbm = matrix_hbm.vector_select(0, ids[:, tile : tile + 1])
        source = block[:, tile, 0 : matrix_hbm.shape[1]]
        nisa.dma_copy(dst=rows_hbm, src=source, oob_mode=nisa.oob_mode.skip)
