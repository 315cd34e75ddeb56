"""A KV cache at run time: finding a key's page and slot, and gathering or scattering its heads.

    places = BlockTable(table, layout).look_up(sequences, keys)     # a key for each partition
    k_rows, v_rows = locate(k_pool, v_pool, places)
    k = k_pool.gather(k_rows, heads, run)                           # that key and run - 1 more

The same calls serve every cache: contiguous or paged, in either layout, or a view of a larger one.
Indices are float32 tiles, which the host keeps within the whole numbers that they hold exactly.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..spans import TILE, Span, spans
from ..tiles import copy_tile, new_tile
from .cache_records import CacheLayout, Extent, PoolLayout
from .indices import (
    add_multiple,
    as_integers,
    clamp,
    count_from,
    floor_divide,
    load_numbers,
    mapped,
)
from .scores import fill_where_zero

LARGEST = {nl.float8_e4m3: 240.0, nl.float8_e4m3fn: 448.0, nl.float8_e5m2: 57344.0}


@dataclass
class Places:
    """The page of each key and its slot there, as tiles of (partitions, columns)."""

    pages: nl.NkiTensor
    slots: nl.NkiTensor

    def keep(self, wanted: nl.NkiTensor) -> None:
        """Move the keys where a uint8 tile is 0 out of the pool, for a transfer that skips."""
        fill_where_zero(self.pages, wanted, -1.0)


@dataclass
class Rows:
    """Where keys lie in a pool: an int32 tile of (partitions, columns) for each of its slabs."""

    by_slab: list[nl.NkiTensor]
    skips: bool

    def column(self, index: int) -> Rows:
        return Rows([rows[:, index : index + 1] for rows in self.by_slab], self.skips)


class BlockTable:
    """`table` is a column, with `layout.entries` pages for each sequence, or None."""

    def __init__(self, table: nl.NkiTensor | None, layout: CacheLayout) -> None:
        self.table, self.entries, self.page_size = table, layout.entries, layout.k.page_size

    def look_up(self, sequences: nl.NkiTensor | Span, keys: nl.NkiTensor) -> Places:
        """The places of keys within the capacity, from a tile of their sequences.

        With a span of sequences, `keys` is one column, and each sequence gets a column of places.
        """
        if not isinstance(sequences, Span):
            return self._look_up_each(sequences, keys)
        partitions, count = keys.shape[0], sequences.size
        pages = new_tile((partitions, count))
        if self.table is None:
            nisa.iota(dst=pages, pattern=[[1, count]], offset=sequences.start)
            return Places(pages, keys.broadcast(1, count))
        entries, slots = self._divided(keys)
        pattern, first = [[1, partitions], [self.entries, count]], sequences.start * self.entries
        listed = self.table.ap(pattern, first, vector_offset=as_integers(entries, nl.uint32))
        nisa.dma_copy(dst=pages, src=listed)
        return Places(pages, slots.broadcast(1, count))

    def _look_up_each(self, sequences: nl.NkiTensor, keys: nl.NkiTensor) -> Places:
        pages = new_tile(keys.shape)
        if self.table is None:
            copy_tile(pages, sequences)
            return Places(pages, keys)
        entries, slots = self._divided(keys)
        index = add_multiple(sequences, self.entries, entries, nl.uint32)
        for each in spans(0, keys.shape[1], 1):
            listed = self.table.ap([[1, keys.shape[0]], [1, 1]], vector_offset=index[:, each.slice])
            nisa.dma_copy(dst=pages[:, each.slice], src=listed)
        return Places(pages, slots)

    def _divided(self, keys: nl.NkiTensor) -> tuple[nl.NkiTensor, nl.NkiTensor]:
        entries = floor_divide(keys, self.page_size)
        return entries, add_multiple(entries, -self.page_size, keys)


class Pool:
    """The keys, or the values. A transfer reaches 4 GiB, so a larger pool takes one a slab."""

    def __init__(self, hbm: nl.NkiTensor, layout: PoolLayout) -> None:
        self.hbm, self.layout = hbm.reshape((hbm.size // layout.row, layout.row)), layout
        self.slabs = spans(0, layout.pages, layout.slab)

    def locate(self, places: Places, skips: bool = False) -> Rows:
        """A page outside the pool is left out if `skips`, and else stands for one inside it."""
        pages = places.pages if skips else clamp(places.pages, self.layout.pages - 1)
        in_page = places.slots
        if self.layout.slot_step != 1:
            in_page = mapped(in_page, nl.multiply, self.layout.slot_step)
        if not skips and len(self.slabs) == 1:
            return Rows([add_multiple(pages, self.layout.page_step, in_page, nl.int32)], False)
        return Rows([self._in_slab(slab, pages, in_page) for slab in self.slabs], True)

    def gather(self, rows: Rows, heads: Span, run: int, dtype: str | None = None) -> nl.NkiTensor:
        """A new tile of (partitions, heads, run, dim): each partition's key, and the next ones."""
        tile = self.new_tile(rows.by_slab[0].shape[0], heads.size, run, dtype)
        self.gather_into(tile, rows, heads)
        return tile

    def new_tile(self, partitions: int, heads: int, run: int, dtype: str | None) -> nl.NkiTensor:
        """One of (partitions, heads, run, dim) that is in the pool's order, for long transfers."""
        if self._has_heads_first:
            return new_tile((partitions, heads, run, self.layout.dim), dtype or self.hbm.dtype)
        return self.ordered(
            new_tile((partitions, run, heads, self.layout.dim), dtype or self.hbm.dtype)
        )

    def gather_into(self, tile: nl.NkiTensor, rows: Rows, heads: Span) -> None:
        for view in self._views(rows, heads, tile.shape[2]):
            nisa.dma_copy(dst=self.ordered(tile), src=view, oob_mode=_oob_mode(rows))

    def scatter(self, tile: nl.NkiTensor, rows: Rows, heads: Span) -> None:
        """Write a tile of (partitions, heads, dim)."""
        for view in self._views(rows, heads, 1):
            nisa.dma_copy(dst=view, src=self.ordered(tile.expand_dim(2)), oob_mode=_oob_mode(rows))

    def view(self, page: int, heads: Span, slot: int, partitions: int, run: int) -> nl.NkiTensor:
        """What `gather` reads, for consecutive keys from a slot that is known when compiling."""
        pattern = self._pattern(partitions, heads, run)
        return self.ordered(self.hbm.ap(pattern, self._offset(page, heads.start, slot)))

    def load_into(self, tile: nl.NkiTensor, page: int, heads: Span, slot: int) -> None:
        source = self.view(page, heads, slot, tile.shape[0], tile.shape[2])
        nisa.dma_copy(dst=self.ordered(tile), src=self.ordered(source))

    @property
    def _has_heads_first(self) -> bool:
        return self.layout.head_step >= self.layout.slot_step

    def ordered(self, by_head: nl.NkiTensor) -> nl.NkiTensor:
        """A view whose axes 1 and 2 are heads and slots, in the pool's order; and the reverse."""
        return by_head if self._has_heads_first else by_head.permute((0, 2, 1, 3))

    def _pattern(self, partitions: int, heads: Span, run: int) -> list[list[int]]:
        layout = self.layout
        head, slot = layout.head_step * layout.row, layout.slot_step * layout.row
        axes = [[head, heads.size], [slot, run]][:: 1 if self._has_heads_first else -1]
        return [[run * slot, partitions], *axes, [1, layout.dim]]

    def _offset(self, page: int, head: int, slot: int) -> int:
        layout = self.layout
        return (
            page * layout.page_step + head * layout.head_step + slot * layout.slot_step
        ) * layout.row

    def _views(self, rows: Rows, heads: Span, run: int) -> list[nl.NkiTensor]:
        pattern = self._pattern(rows.by_slab[0].shape[0], heads, run)
        return [
            self.hbm.ap(pattern, self._offset(slab.start, heads.start, 0), vector_offset=index)
            for slab, index in zip(self.slabs, rows.by_slab, strict=True)
        ]

    def _in_slab(self, slab: Span, pages: nl.NkiTensor, in_page: nl.NkiTensor) -> nl.NkiTensor:
        """Rows from the slab's start, and -1 for the pages of other slabs."""
        pages = mapped(pages, nl.subtract, slab.start) if slab.start else pages
        inside, is_inside = clamp(pages, slab.size - 1), new_tile(pages.shape, nl.uint8)
        nisa.tensor_tensor(dst=is_inside, data1=inside, data2=pages, op=nl.equal)
        rows = add_multiple(inside, self.layout.page_step, in_page)
        fill_where_zero(rows, is_inside, -1.0)
        return as_integers(rows, nl.int32)


def locate(k: Pool, v: Pool, places: Places, skips: bool = False) -> tuple[Rows, Rows]:
    """`Pool.locate` for both, which usually number their rows alike."""
    k_rows = k.locate(places, skips)
    return k_rows, k_rows if k.layout.numbering == v.layout.numbering else v.locate(places, skips)


def _oob_mode(rows: Rows) -> object:
    return nisa.oob_mode.skip if rows.skips else nisa.oob_mode.error


class CacheWriter:
    """Writes new tokens, which are numbered through the batch: `tokens` for each sequence.

    A token is left out if its position is negative, or its slot or page is outside the cache.
    `positions` is a column and `extent` a row, of int32. `scales` is (2, kv_heads), for fp8.
    """

    def __init__(
        self,
        k_cache: nl.NkiTensor,
        v_cache: nl.NkiTensor,
        table: nl.NkiTensor | None,
        positions: nl.NkiTensor,
        extent: nl.NkiTensor,
        scales: nl.NkiTensor | None,
        layout: CacheLayout,
        tokens: int,
    ) -> None:
        self.pools = Pool(k_cache, layout.k), Pool(v_cache, layout.v)
        self.table, self.positions = BlockTable(table, layout), positions
        self.extent, self.capacity, self.tokens = load_numbers(extent), layout.capacity, tokens
        self.inverses = None
        if scales is not None:
            self.inverses = new_tile((TILE, *scales.shape))
            flat = load_numbers(scales.reshape((1, scales.size)))
            nisa.reciprocal(dst=self.inverses.flatten_dims(1, 2), data=flat)

    def locate(self, tokens: Span) -> tuple[Rows, Rows]:
        """Where up to 128 tokens go in K and in V. It waits for two loads, so call it early."""
        count, shift, stop = (self.extent[0 : tokens.size, each : each + 1] for each in Extent)
        number = count_from(tokens.start, tokens.size)
        sequence = floor_divide(number, self.tokens)
        token, position = (
            add_multiple(sequence, -self.tokens, number),
            self._position(tokens, sequence),
        )
        slot = mapped(token, nl.add, position, nl.add, shift)
        wanted = mapped(position, nl.greater_equal, 0)
        for tile, bound in ((token, count), (slot, stop)):
            wanted = mapped(tile, nl.less, bound, nl.multiply, wanted)
        places = self.table.look_up(sequence, clamp(slot, self.capacity - 1))
        places.keep(as_integers(wanted, nl.uint8))
        return locate(*self.pools, places, skips=True)

    def write(self, which: int, tile: nl.NkiTensor, rows: tuple[Rows, Rows], heads: Span) -> None:
        """Store a tile of (tokens, heads, dim) of keys, if `which` is 0, or of values."""
        pool = self.pools[which]
        if self.inverses is not None:
            tile = _quantized(
                tile, self.inverses[0 : tile.shape[0], which, heads.slice], pool.hbm.dtype
            )
        pool.scatter(tile, rows[which], heads)

    def _position(self, tokens: Span, sequence: nl.NkiTensor) -> nl.NkiTensor:
        position, first = new_tile((tokens.size, 1)), tokens.start // self.tokens
        if self.tokens == 1:
            source = self.positions[tokens.slice]
        elif first == (tokens.stop - 1) // self.tokens:
            source = self.positions[first : first + 1].broadcast(0, tokens.size)
        else:
            index = as_integers(sequence, nl.uint32)
            source = self.positions.ap([[1, tokens.size], [1, 1]], vector_offset=index)
        nisa.dma_copy(dst=position, src=source)
        return position


def _quantized(tile: nl.NkiTensor, inverses: nl.NkiTensor, dtype: str) -> nl.NkiTensor:
    """tile / scale in fp8. What is too large becomes the largest number, and no infinity."""
    scaled, result, most = new_tile(tile.shape), new_tile(tile.shape, dtype), LARGEST[dtype]
    factors = inverses.expand_dim(2).broadcast(2, tile.shape[2])
    nisa.tensor_tensor(dst=scaled, data1=tile, data2=factors, op=nl.multiply)
    nisa.tensor_scalar(result, scaled, nl.minimum, most, op1=nl.maximum, operand1=-most)
    return result
