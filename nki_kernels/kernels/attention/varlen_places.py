"""Where the tokens of a turn's entries lie in their tensors, as tiles of indices.

Every place is clamped to the entry's own queries or keys. So padding repeats a token that counts,
and nothing of another sequence, or of an unused page, is ever read.
"""

from __future__ import annotations

import functools
from typing import NamedTuple, Protocol

import nki.isa as nisa
import nki.language as nl

from ..spans import TILE, Span
from ..tiles import new_tile
from .indices import mapped
from .numbers import Numbers, counted
from .records import Diagonals
from .varlen_records import Field
from .varlen_rows import Rows, dealt, gather_numbers, gathers_columns


class Tokens(NamedTuple):
    """Whole tiles of the queries of an entry, or of its frame of keys."""

    entry: int
    span: Span
    are_keys: bool
    deals: int = 0
    """How often their order is `dealt`: once for a plain gather, twice for one that feeds it."""

    @property
    def tiles(self) -> int:
        return self.span.size // TILE

    def dealt(self) -> Tokens:
        return self._replace(deals=self.deals + 1) if self.tiles > 1 and gathers_columns() else self


class Shape(Protocol):
    """That of a bucket's entries."""

    @property
    def queries(self) -> int: ...
    @property
    def keys(self) -> int: ...


class Places:
    """Each is found once, for all the heads of the turn."""

    def __init__(self, bucket: Shape, entries: nl.NkiTensor, block_table: nl.NkiTensor) -> None:
        self.bucket, self.block_table = bucket, block_table
        self._fields = new_tile((TILE, *entries.shape))
        nisa.dma_copy(dst=self._fields, src=entries.expand_dim(0).broadcast(0, TILE))
        self.order, self.unclamped = functools.cache(self._order), functools.cache(self._unclamped)
        self.clamped, self.pages = functools.cache(self._clamped), functools.cache(self._pages)

    def field(self, entry: int, field: Field) -> Numbers:
        return Numbers(self._fields[:, entry, nl.ds(field.value, 1)])

    def fields(self, entry: int) -> list[Numbers]:
        return Numbers(self._fields[:, entry]).columns()

    def is_real(self, tokens: Tokens) -> Numbers:
        """1, or 0 for padding."""
        return self.unclamped(tokens).equals(self.clamped(tokens))

    def in_pages(self, tokens: Tokens, rows: Rows) -> tuple[Numbers, Numbers]:
        """Each token's page and slot. Without a block table, a row of the batch is one page."""
        slots, layout = self.clamped(tokens), rows.layout
        if not tokens.are_keys or self.block_table is None:
            return self.field(tokens.entry, Field.BATCH), slots
        pages = self.pages(tokens, layout.page_size, layout.pages)
        return pages, slots + slots // layout.page_size * -layout.page_size

    def read(self, array: nl.NkiTensor, tokens: Tokens) -> nl.NkiTensor:
        """Each token's number in an array that is (batch or 1, length)."""
        return self._read(array, tokens.entry, self.clamped(tokens.dealt()))

    def empty(self, rows: Tokens, band: Diagonals) -> Numbers:
        """1 where a row's band ends before the entry's keys, or starts after them."""
        row, start = self.order(rows.tiles, 0), rows.span.start - self.bucket.keys
        names = (Field.FRAME_END, Field.FIRST_KEY, Field.LAST_KEY)
        end, first, last = (self.field(rows.entry, name) for name in names)
        is_early = (row + (start + band.high)).clip(max=-1) < first - end
        if band.low <= 1 - self.bucket.queries:
            return is_early
        return is_early.clip(min=row + (start + band.low) > last - end)

    def _order(self, tiles: int, deals: int) -> Numbers:
        return dealt(self.order(tiles, deals - 1)) if deals else counted((TILE, tiles), TILE, 1)

    def _unclamped(self, tokens: Tokens) -> Numbers:
        end = self.field(tokens.entry, Field.FRAME_END if tokens.are_keys else Field.QUERY_END)
        start = tokens.span.start - (self.bucket.keys if tokens.are_keys else self.bucket.queries)
        order = self.order(tokens.tiles, tokens.deals)
        return Numbers(mapped(order.tile, nl.add, start, nl.add, end.tile))

    def _clamped(self, tokens: Tokens) -> Numbers:
        place, field = self.unclamped(tokens), functools.partial(self.field, tokens.entry)
        if tokens.are_keys:
            return place.clip(field(Field.FIRST_KEY), field(Field.LAST_KEY))
        return place.clip(min=field(Field.FIRST_QUERY))

    def _pages(self, tokens: Tokens, page_size: int, pages: int) -> Numbers:
        """A page outside the pool stands for one inside it."""
        listed = self.clamped(tokens.dealt()) // page_size
        return Numbers(self._read(self.block_table, tokens.entry, listed)).clip(0, pages - 1)

    def _read(self, array: nl.NkiTensor, entry: int, columns: Numbers) -> nl.NkiTensor:
        if array.shape[0] > 1:
            columns += self.field(entry, Field.BATCH) * array.shape[1]
        return gather_numbers(array, columns)
