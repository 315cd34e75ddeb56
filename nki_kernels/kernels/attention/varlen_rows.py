"""Moving the rows of tokens whose places are known only at run time.

An index is a tile with a column for each 128 tokens. A transposing gather reads it down the
columns and puts the tokens in that order. A plain gather reads it so too, but fills its target
along the partitions, so it wants the tokens `dealt`. It can't convert a dtype, and trn1 has
neither: there each column takes a gather of its own.
"""

from __future__ import annotations

from collections.abc import Iterator

import nki.isa as nisa
import nki.language as nl

from ..spans import TILE, Span, spans
from ..tiles import can_dma_transpose, copy_tile, new_tile, transpose, transpose_block
from .cache_records import PoolLayout
from .indices import add_multiple, as_integers
from .numbers import Numbers


def gathers_columns() -> bool:
    """Whether one gather takes an index of several columns."""
    return nisa.get_nc_version() >= nisa.nc_version.gen3


def dealt(tokens: Numbers) -> Numbers:
    """From the numbers of a block's tokens, those whose gather leaves these in their places."""
    tiles = tokens.shape[1]
    if tiles == 1:
        return tokens
    return Numbers(add_multiple((tokens // tiles).tile, 1 - TILE * tiles, (tokens * TILE).tile))


def gather_numbers(array: nl.NkiTensor, index: Numbers) -> nl.NkiTensor:
    """The elements of a tensor, counted through it, at a dealt index."""
    elements = Rows(array, PoolLayout(1, array.size, 1, 1, 0, 0, 1, 1))
    return elements.gather([as_integers(index.tile, nl.int32)], 0, nl.float32)[:, :, 0]


def turned(columns: nl.NkiTensor) -> nl.NkiTensor:
    """From a finite number for each token, down the columns, to a row of them on each partition."""
    shape = (*columns.shape, TILE)
    repeated, row = new_tile(shape, columns.dtype), new_tile(shape, columns.dtype)
    copy_tile(repeated, columns.expand_dim(2).broadcast(2, TILE))
    transpose(row, repeated, "dma", finite=True)
    return row.flatten_dims(1, 2)


class Rows:
    """A tensor of (pages, heads, slots, dim) in any order. A transfer reaches one slab of pages."""

    def __init__(self, hbm: nl.NkiTensor, layout: PoolLayout) -> None:
        self.hbm, self.layout = hbm.reshape((hbm.size // layout.row, layout.row)), layout
        self.slabs = spans(0, layout.pages, layout.slab)

    def can_transpose(self, dtype: str) -> bool:
        """Whether a gather can transpose its rows into a tile of this dtype."""
        is_narrow = self.hbm.dtype == dtype != nl.float32 and self.layout.dim <= TILE
        return is_narrow and can_dma_transpose(dtype)

    def index(
        self, pages: Numbers, head: Numbers | int, slots: Numbers, wanted: Numbers | None = None
    ) -> list[nl.NkiTensor]:
        """For each slab, the rows of this head of some tokens, or -1 for those to leave out."""
        layout, indices = self.layout, []
        for slab in self.slabs:
            page, is_here = pages + -slab.start, wanted
            if len(self.slabs) > 1:
                inside = page.clip(0, slab.size - 1)
                page, is_here = inside, inside.equals(page) * (1 if wanted is None else wanted)
            base = (page * layout.page_step + head * layout.head_step).tile
            base = base if base.shape == slots.shape else base.broadcast(1, slots.shape[1])
            if is_here is None:
                indices.append(add_multiple(slots.tile, layout.slot_step, base, nl.int32))
            else:
                rows = Numbers(add_multiple(slots.tile, layout.slot_step, base))
                indices.append(as_integers(((rows + 1) * is_here - 1).tile, nl.int32))
        return indices

    def gather(
        self, index: list[nl.NkiTensor], head: int, dtype: str | None = None
    ) -> nl.NkiTensor:
        """A block of (tokens, dim), from a dealt index. `head` counts from the index's."""
        dim, tiles = self.layout.dim, index[0].shape[1]
        block = new_tile((TILE, tiles, dim), self.hbm.dtype)
        for some in spans(0, tiles, tiles if gathers_columns() else 1):
            columns = [rows[:, some.slice] for rows in index]
            for source in self._views(columns, [[dim, TILE * some.size], [1, dim]], head):
                nisa.dma_copy(dst=block[:, some.slice], src=source, oob_mode=self._oob_mode)
        if dtype in (None, block.dtype):
            return block
        converted = new_tile(block.shape, dtype)
        copy_tile(converted, block)
        return converted

    def gather_transposed(
        self, stack: nl.NkiTensor, index: list[nl.NkiTensor], heads: Span
    ) -> None:
        """Fill a stack of (dim, tokens). The index is dealt, unless it `can_transpose`."""
        tokens, dim = index[0].size, self.layout.dim
        if self.can_transpose(stack.dtype):
            unsigned = [rows.view(nl.uint32) for rows in index]
            target = stack[0:dim, 0 : heads.size, 0, 0:tokens]
            for source in self._views(unsigned, self._pattern(tokens, heads), heads.start):
                nisa.dma_transpose(dst=target, src=source, oob_mode=self._oob_mode)
            return
        for head in range(heads.size):
            block = self.gather(index, heads.start + head, stack.dtype)
            transpose_block(stack[:, head], block, tokens, dim, "dma")

    def scatter(self, stack: nl.NkiTensor, index: list[nl.NkiTensor], heads: Span) -> None:
        """Store a stack of (tokens, dim), a tile at a time."""
        for tile, target in self.places(index, heads):
            source = stack[:, 0 : heads.size, tile]
            nisa.dma_copy(dst=target, src=source, oob_mode=nisa.oob_mode.skip)

    def places(self, index: list[nl.NkiTensor], heads: Span) -> Iterator[tuple[int, nl.NkiTensor]]:
        """Each tile's number, with its view of (128, heads, dim) in each slab."""
        for tile in range(index[0].shape[1]):
            column = [rows[:, nl.ds(tile, 1)] for rows in index]
            for view in self._views(column, self._pattern(TILE, heads), heads.start):
                yield tile, view

    @property
    def _oob_mode(self) -> object:
        return nisa.oob_mode.skip if len(self.slabs) > 1 else nisa.oob_mode.error

    def _pattern(self, tokens: int, heads: Span) -> list[list[int]]:
        layout = self.layout
        steps = (layout.slot_step * layout.row, layout.head_step * layout.row, 1)
        return [list(axis) for axis in zip(steps, (tokens, heads.size, layout.dim), strict=True)]

    def _views(
        self, index: list[nl.NkiTensor], pattern: list[list[int]], head: int
    ) -> list[nl.NkiTensor]:
        layout = self.layout
        starts = (slab.start * layout.page_step + head * layout.head_step for slab in self.slabs)
        return [
            self.hbm.ap(pattern, start * layout.row, vector_offset=rows)
            for start, rows in zip(starts, index, strict=True)
        ]


def meet(tensors: list[Rows]) -> None:
    """Wait until the other core's writes to these have landed."""
    for each in tensors if nl.num_programs(0) > 1 else ():
        nisa.core_barrier(data=each.hbm, cores=(0, 1))
