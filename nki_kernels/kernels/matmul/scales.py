"""The scales of a weight in 8 bits: loading those of a chunk, and applying them.

A scale for each channel comes out of the sum, so it multiplies the finished float32 "sums". One
for each block varies along K, and has to go into a factor, which is then rounded to bfloat16: into
the "weights", or into the "tokens" if those are few.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial

import nki.isa as nisa
import nki.language as nl

from .. import tiles
from ..spans import tile_runs
from ..tiles import TILE, Span, ceil_div, new_block, new_tile, run_of, span, spans
from .schedule import RUN_ELEMENTS, SCALED_TILES, Stream, scaled_elsewhere, widened_by_vector


class Scales:
    """Those of the chunk of a weight that has these rows of K, and these columns across it."""

    def __init__(self, hbm: nl.NkiTensor, stream: Stream, depth: Span, across: Span) -> None:
        assert stream.format
        order = 1 if stream.k_last else -1
        self.stream, self.k_first = stream, stream.k_last
        self.height, self.width = stream.format.block[::order]
        """Of a block, along K and across it. Zero stands for the whole."""
        top, left = stream.format.offset[::order]
        self.depth, self.across = depth.shifted(top), across.shifted(left)
        self.blocks = _blocks(self.across, self.width)
        self.hbm = hbm[:, self.blocks.slice] if self.k_first else hbm[self.blocks.slice, :]

    def load_channels(self, rows: int | None) -> None:
        """For sums that have a channel in each row, or else in each column of so many `rows`."""
        if rows is None:
            self.sbuf = new_block(self.across.size, 1, nl.float32)
            tiles.load_block(self.sbuf, self.hbm)
        else:
            self.sbuf = new_tile((min(rows, TILE), self.across.size))
            tiles.broadcast_row(self.sbuf, self.hbm.permute((1, 0)))

    def load_blocks(self) -> None:
        """As a block with a row for each of the chunk's, and a column for each block across it."""
        depth, count = self.depth, self.blocks.size
        if self.height == 1:
            self.sbuf = new_block(depth.size, count, nl.float32)
            tiles.load_block(self.sbuf, self.hbm[depth.slice, :])
            return
        axis, height, deep = 0 if self.k_first else 1, min(depth.size, TILE), _tiles(depth.size)
        loaded = new_tile((height, deep, count) if self.k_first else (height, count, deep))
        self.sbuf = loaded if self.k_first else loaded.permute((0, 2, 1))
        # The same partitions of every tile share a block: all of them, if K is cut between blocks.
        step = TILE // self.height
        for rows in _cut_at(span(depth.start, depth.start + height), self.height):
            first, used = (depth.start + rows.start) // self.height, _tiles(depth.size - rows.start)
            scales_hbm = self.hbm.slice(axis, first, first + (used - 1) * step + 1, step)
            nisa.dma_copy(
                dst=loaded[rows.slice].slice(1 + axis, 0, used),
                src=scales_hbm.expand_dim(0).broadcast(0, rows.size),
            )

    def pieces(self, columns: Span) -> list[tuple[Span, int]]:
        """Some of the chunk's columns, cut between blocks, each with the number of its block."""
        if not self.width:
            return [(columns, 0)]
        start = self.across.start % self.width
        cut = _cut_at(columns.shifted(start), self.width)
        pieces = (piece.shifted(columns.start) for piece in cut)
        return [(piece, (start + piece.start) // self.width) for piece in pieces]

    def scale_weights(
        self,
        dst: nl.NkiTensor,
        codes: nl.NkiTensor,
        depth: Span,
        columns: Span,
        engine: str = "vector",
    ) -> None:
        """Fill `dst` from its first column with some rows and columns of the chunk, scaled."""
        for size, alike in itertools.groupby(self.pieces(columns), lambda each: each[0].size):
            (first, block), *others = alike
            count = 1 + len(others)
            part = span(first.start, first.start + count * size)
            target = dst[:, :, part.shifted(-columns.start).slice].reshape_dim(2, (count, size))
            source = codes[:, :, part.slice].reshape_dim(2, (count, size))
            scales = self.sbuf[:, :, block : block + count].expand_dim(3).broadcast(3, size)
            _multiply(target, source, scales, depth, engine)

    def scale_tile(self, dst: nl.NkiTensor, codes: nl.NkiTensor, rows: Span) -> None:
        """The same for one whole tile of rows on the scalar engine, which goes block by block."""
        target, source, scales = (run_of(x, rows)[:, 0] for x in (dst, codes, self.sbuf))
        for columns, block in self.pieces(span(0, self.across.size)):
            scale = scales[:, block : block + 1]
            nisa.activation(
                target[:, columns.slice], nl.copy, source[:, columns.slice], scale=scale
            )

    def scaled_tokens(self, tokens: nl.NkiTensor, block: int) -> nl.NkiTensor:
        """The other operand's chunk, times the scales of a column of blocks."""
        scaled = new_block(self.depth.size, tokens.shape[2], nl.bfloat16)
        scales = self.sbuf[:, :, block : block + 1].broadcast(2, tokens.shape[2])
        engine = "gpsimd" if block % 2 < self.stream.copies_on_gpsimd(_on_trn1()) else "vector"
        _multiply(scaled, tokens, scales, span(0, self.depth.size), engine)
        return scaled

    def finishing(self, buffer: nl.NkiTensor, codes: nl.NkiTensor) -> list[Callable[[], None]]:
        """The work that scales the whole chunk. It takes three engines to keep up with the DMA."""
        scalar, gpsimd = scaled_elsewhere(self.depth.size // TILE, _on_trn1())
        scalar *= self.width in (0, TILE)  # It goes block by block.
        cuts, columns = (scalar * TILE, (scalar + gpsimd) * TILE), span(0, self.across.size)
        shares = {"vector": (cuts[1], self.depth.size), "gpsimd": cuts}
        work: list[list[Callable[[], None]]] = [
            [
                partial(self.scale_weights, buffer, codes, rows, columns, engine)
                for rows in spans(*ends, SCALED_TILES * TILE)
            ]
            for engine, ends in shares.items()
        ]
        work += [[partial(self.scale_tile, buffer, codes, x) for x in spans(0, cuts[0], TILE)]]
        return [each for turn in itertools.zip_longest(*work) for each in turn if each]


def widening(
    buffer: nl.NkiTensor, codes: nl.NkiTensor, depth: int, width: int
) -> list[Callable[[], None]]:
    """The work that converts a chunk. It takes two engines to keep up with the DMA."""
    share = widened_by_vector(_on_trn1())
    cut = 4 * math.ceil(width * share / 4)
    shares = {"vector": span(0, min(cut, width)), "scalar": span(cut, width)}

    def convert(rows: Span, engine: str) -> None:
        dst, src = (run_of(block, rows)[:, :, shares[engine].slice] for block in (buffer, codes))
        tiles.copy_tile(dst, src, engine)

    engines = [engine for engine, columns in shares.items() if columns.size > 0]
    runs = tile_runs(0, depth, ceil_div(RUN_ELEMENTS, width) * TILE)
    return [partial(convert, *each) for each in itertools.product(runs, engines)]


def _multiply(
    dst: nl.NkiTensor, values: nl.NkiTensor, scales: nl.NkiTensor, depth: Span, engine: str
) -> None:
    for rows in tile_runs(depth.start, depth.stop, depth.size):
        operands = (run_of(block, rows) for block in (dst, values, scales))
        nisa.tensor_tensor(*operands, op=nl.multiply, engine=getattr(nisa.engine, engine))


def _on_trn1() -> bool:
    return nisa.get_nc_version() < nisa.nc_version.gen3


def _tiles(rows: int) -> int:
    return ceil_div(rows, TILE)


def _blocks(part: Span, size: int) -> Span:
    """Those that a part of an axis touches."""
    return span(part.start // size, ceil_div(part.stop, size)) if size else span(0, 1)


def _cut_at(part: Span, size: int) -> list[Span]:
    """A span cut at the multiples of `size`, and counted from its start."""
    first = min(-part.start % size, part.size)
    return [*spans(0, first, size), *spans(first, part.size, size)]
