"""Where finished sums go: through the epilogue to HBM, after a swap if two cores share K."""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Protocol

import nki.isa as nisa
import nki.language as nl

from .. import tiles
from ..tiles import BANK, TILE, ceil_div, copy_tile, span, spans
from .epilogue import Epilogue, add_exactly
from .partition import Block, Tile
from .schedule import Strips


class Sink(Protocol):
    """Takes one block after another. Between `open` and `close` it gets the tiles in order."""

    def open(self, block: Block) -> None: ...

    def write(self, tile: Tile, partial: nl.NkiTensor, earlier: nl.NkiTensor | None) -> None:
        """The tile's total is `partial`, plus `earlier` in SBUF, which may be overwritten."""

    def close(self) -> None: ...


class Writer:
    """Finishes tiles into strips, and stores each strip once it is full."""

    def __init__(self, out: nl.NkiTensor, strips: Strips, epilogue: Epilogue) -> None:
        self.out, self.epilogue, self.strip_rows = out, epilogue, strips.rows
        ring = tiles.new_ring(strips.buffers, strips.rows, strips.columns, strips.dtype)
        self.strips = itertools.cycle(ring)
        self.strip = next(self.strips)

    def open(self, block: Block) -> None:
        self.block, self.terms = block, self.epilogue.load(block)

    def write(self, tile: Tile, partial: nl.NkiTensor, earlier: nl.NkiTensor | None) -> None:
        top = tile.rows.start - tile.rows.start % self.strip_rows
        dst = tile._replace(rows=tile.rows.shifted(-top)).of(self.strip)
        finish_tile(dst, tile, partial, earlier, self.terms)
        bottom = min(top + self.strip_rows, self.block.rows.size)
        if (tile.rows.stop, tile.columns.stop) == (bottom, self.block.columns.size):
            tiles.store_block(self.block.of(self.out)[top:bottom, :], self.strip)
            self.strip = next(self.strips)

    def close(self) -> None:
        pass


class StackWriter(Writer):
    """A strip holds a whole stack, side by side. The tensors have one leading dimension."""

    loaded_item: int | None = None

    def open(self, block: Block) -> None:
        self.block = block

    def write(self, tile: Tile, partial: nl.NkiTensor, earlier: nl.NkiTensor | None) -> None:
        differ = any(term.shape[0] > 1 for term in self.epilogue.tensors.values())
        item = self.block.item + tile.matrix if differ else 0
        if item != self.loaded_item:
            matrix = replace(self.block, item=item, matrices=1)
            self.loaded_item, self.terms = item, self.epilogue.load(matrix)
        dst = tile.of(self.strip[:, :, tile.matrix * self.block.columns.size :])
        finish_tile(dst, tile, partial, earlier, self.terms)

    def close(self) -> None:
        tiles.store_stack(self.out[self.block.items_of(self.out).slice], self.strip)
        self.strip = next(self.strips)


class Tee:
    """Hands every tile to several sinks."""

    def __init__(self, *sinks: Sink) -> None:
        self.sinks = sinks

    def open(self, block: Block) -> None:
        for sink in self.sinks:
            sink.open(block)

    def write(self, tile: Tile, partial: nl.NkiTensor, earlier: nl.NkiTensor | None) -> None:
        if earlier is not None:
            add_tiles(earlier, partial, earlier)
        for sink in self.sinks:
            sink.write(tile, partial if earlier is None else earlier, None)

    def close(self) -> None:
        for sink in self.sinks:
            sink.close()


class Exchange:
    """Split-K over an LNC pair: each core has summed the same block over its own parts of K.

    The cores swap halves of their unrounded sums, and each writes the half that it then has whole.
    So every element has one owner, one order of addition and one pass through the epilogue.
    """

    def __init__(self, sink: Sink, rows: int, columns: int, dtype: str, buffers: int = 1) -> None:
        """With more `buffers`, a block need not wait for the swap of the one before."""
        self.sink = sink
        # The two ends of a swap must have one layout.
        pairs = [tiles.new_ring(2, rows, columns, dtype) for _ in range(buffers)]
        self.pairs = itertools.cycle(pairs)
        self.sums, self.inbox = next(self.pairs)

    def open(self, block: Block) -> None:
        own = tiles.core_share(block.columns.size)
        self.block, self.own = block, replace(block, columns=own.shifted(block.columns.start))
        if own.size > 0:
            self.sink.open(self.own)

    def write(self, tile: Tile, partial: nl.NkiTensor, earlier: nl.NkiTensor | None) -> None:
        add_tiles(tile.of(self.sums), partial, earlier)

    def close(self) -> None:
        """Both cores send as much, so an odd middle column goes too."""
        width, other = self.block.columns.size, 1 - nl.program_id(0)
        half = span(0, ceil_div(width, 2))
        for rows in spans(0, self.block.rows.size, TILE):
            sent = Tile(0, rows, half.shifted(other * (width - half.size)))
            tiles.swap_tiles(Tile(0, rows, half).of(self.inbox), sent.of(self.sums))
        if self.own.columns.size > 0:
            mine = self.sums[:, :, self.own.columns.start - self.block.columns.start :]
            theirs = self.inbox[:, :, half.size - self.own.columns.size :]
            for tile in self.own.tiles():
                self.sink.write(tile, tile.of(theirs), tile.of(mine))
            self.sink.close()
        self.sums, self.inbox = next(self.pairs)


def add_tiles(dst: nl.NkiTensor, partial: nl.NkiTensor, earlier: nl.NkiTensor | None) -> None:
    """`dst = partial + earlier`. An int32 sum is exact, for `partial` then holds integers."""
    if earlier is None:
        copy_tile(dst, partial, "scalar")
    elif earlier.dtype != nl.int32:
        nisa.tensor_tensor(dst=dst, data1=partial, data2=earlier, op=nl.add)
    elif partial.dtype == nl.int32:
        add_exactly(dst, partial, earlier)
    else:
        integers = tiles.new_tile(partial.shape, nl.int32)
        copy_tile(integers, partial)
        add_exactly(dst, integers, earlier)


def finish_tile(
    dst: nl.NkiTensor,
    tile: Tile,
    partial: nl.NkiTensor,
    earlier: nl.NkiTensor | None,
    terms: Epilogue,
) -> None:
    """`dst = epilogue(partial + earlier)`, in as few passes as can be."""
    if earlier is None and terms.is_plain:
        position = tile.matrix + tile.rows.start // TILE + tile.columns.start // BANK
        copy_tile(dst, partial, tiles.alternating(position))
    elif earlier is None:
        terms.apply(dst, partial, tile)
    elif terms.is_plain and (earlier.dtype != nl.int32 or dst.dtype == nl.int32):
        add_tiles(dst, partial, earlier)
    else:
        add_tiles(earlier, partial, earlier)
        terms.apply(dst, earlier, tile)


def total_of(
    tile: Tile, partial: nl.NkiTensor, earlier: nl.NkiTensor | None, terms: Epilogue
) -> nl.NkiTensor:
    """`finish_tile` in float32, for a sink that goes on with it. It may still be in PSUM."""
    if earlier is None and terms.is_plain:
        return partial
    total = tiles.new_tile(partial.shape)
    finish_tile(total, tile, partial, earlier, terms)
    return total
