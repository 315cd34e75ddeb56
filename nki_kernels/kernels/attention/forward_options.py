"""The forward pass's bias, masks and dropout, as tiles with the keys on the partitions.

A step's tiles are made a few steps ahead, and once for all the heads of a block that share them.
Masks multiply. That keeps a hidden NaN or infinity, which the guard then finds.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import nki.isa as nisa
import nki.language as nl

from ..spans import BANK, TILE, Span, ceil_div, round_up, span, spans
from ..tiles import broadcast_row, load_block, load_block_transposed, new_block, new_tile, occupied
from .dropout import Dropout
from .forward_schedule import Block, Step, Tensors
from .scores import fill_where_zero, part_of


class Options:
    def __init__(self, hbm: Tensors) -> None:
        self.hbm, mask = hbm, hbm.mask
        is_of_keys = mask is not None and mask.shape[2] == 1 < mask.shape[3]
        is_of_keys = is_of_keys and (mask.shape[1] == 1 or hbm.group == 1)
        self.key_mask: nl.NkiTensor = mask if is_of_keys else None
        self.mask: nl.NkiTensor = None if is_of_keys else mask
        rate = hbm.launch.scoring.dropout
        self._dropout = Dropout(rate, *hbm.tables) if rate else None
        self.gain = self._dropout.gain if self._dropout else 1.0
        self._made: dict[Hashable, Any] = {}

    def hide_keys(self, k_t: nl.NkiTensor, v: nl.NkiTensor, keys: Block) -> None:
        """A mask of keys costs the scores nothing: it zeroes the keys, their values and ones."""
        size = keys.tokens.size
        for head in range(keys.heads.size if self.key_mask is not None else 0):
            row = part_of(
                self.key_mask, keys.batch, keys.heads.start + head, span(0, 1), keys.tokens
            )
            place = keys.index, keys.tokens, head % self.key_mask.shape[1]
            across = self._once(("across", *place), _row, row, nl.uint8)
            fill_where_zero(k_t[:, head, 0, 0:size], across[0 : k_t.shape[0]], 0.0)
            down = self._once(("down", *place), _column, row, v.dtype).broadcast(2, v.shape[3])
            for values, keep in zip(occupied(v[:, head], size), occupied(down, size), strict=True):
                nisa.tensor_tensor(values, values, keep, nl.multiply, engine=nisa.engine.gpsimd)

    def empty_rows(self, block: Block) -> nl.NkiTensor | None:
        """1 for the rows, by tile, whose band ends before a mask of keys keeps any: left padding.

        The guard can't tell those from rows that underflowed, so they are given a sum of 1.
        """
        hbm, high = self.hbm, self.hbm.launch.band.high
        keys, mask = hbm.k.shape[2], self.key_mask
        is_causal = high < min(hbm.q.shape[2], keys - 1)
        if mask is None or mask.shape[1] > 1 or hbm.sinks is not None or not is_causal:
            return None
        entry = block.batch % mask.shape[0]
        first = self._once(("first", entry), _first_kept, mask[entry, 0])
        empty = new_tile((TILE, ceil_div(block.tokens.size, TILE)))
        nisa.iota(empty, [[TILE, empty.shape[1]]], block.tokens.start + high, channel_multiplier=1)
        nisa.tensor_scalar(empty, empty, nl.minimum, keys - 1.0, op1=nl.less, operand1=first)
        return empty

    def prefetch(self, step: Step) -> None:
        self.bias(step)
        self._mask(step)
        self._ids(step)
        if self._dropout:
            self._codes(step.queries, step.keys, step.head, step.rows, step.seen)

    def bias(self, step: Step) -> nl.NkiTensor | None:
        return self._turned("bias", self.hbm.bias, step)

    def keep(self, step: Step) -> nl.NkiTensor | None:
        """1 where the mask and the segment ids let a query see a key, and 0 elsewhere."""
        mask, ids = self._mask(step), self._ids(step)
        if ids is None:
            return mask
        return self._once(("keep", *_place(self.mask, step)), _same_segment, *ids, mask)

    def dropped(self, step: Step) -> nl.NkiTensor:
        """The step's weights after dropout. Their sums are still to be multiplied by `gain`."""
        if self._dropout is None:
            return step.p
        kept = new_tile(step.p.shape, step.p.dtype)
        for keys in spans(step.seen.start, step.seen.stop, TILE):
            q_codes, k_codes = self._codes(step.queries, step.keys, step.head, step.rows, keys)
            dst, p = (step.square(tile, keys, step.rows) for tile in (kept, step.p))
            self._dropout.drop(dst, p, k_codes, q_codes)
        return kept

    def drop_from_rows(
        self, p: nl.NkiTensor, blocks: tuple[Block, Block], head: int, rows: Span, keys: Span
    ) -> None:
        """The same in place, for the exact path, which has these `rows` on the partitions."""
        if self._dropout is not None:
            for some in spans(keys.start, keys.stop, BANK):
                part = p[:, some.shifted(-keys.start).slice]
                self._dropout.drop(part, part, *self._codes(*blocks, head, rows, some))

    def _mask(self, step: Step) -> nl.NkiTensor | None:
        return self._turned("mask", self.mask, step)

    def _ids(self, step: Step) -> tuple[nl.NkiTensor, nl.NkiTensor] | None:
        """The queries' in every row, and the keys' as columns."""
        hbm, queries, keys = self.hbm, step.queries, step.keys
        if hbm.q_ids is None:
            return None
        q_ids = self._once(("q_ids", queries), _row, queries.ids(hbm.q_ids), nl.float32)
        k_ids = self._once(("k_ids", keys.index), _column, keys.ids(hbm.k_ids), nl.float32)
        first = (step.seen.start - keys.tokens.start) // TILE
        rows = step.rows.shifted(-queries.tokens.start)
        return q_ids[:, rows.slice], k_ids[:, nl.ds(first, ceil_div(step.seen.size, TILE))]

    def _codes(
        self, queries: Block, keys: Block, head: int, rows: Span, seen: Span
    ) -> tuple[nl.NkiTensor, nl.NkiTensor]:
        assert self._dropout is not None
        heads = queries.heads.shifted(queries.batch * self.hbm.q.shape[1])
        q_codes = self._once(("q_codes", queries), self._dropout.query_codes, heads, queries.tokens)
        k_codes = self._once(("k_codes", keys.index), self._dropout.key_codes, keys.tokens)
        rows, seen = rows.shifted(-queries.tokens.start), seen.shifted(-keys.tokens.start)
        return q_codes[head][:, rows.slice], k_codes[:, seen.slice]

    def _turned(self, name: str, source: nl.NkiTensor, step: Step) -> nl.NkiTensor | None:
        if source is None:
            return None
        head = step.queries.heads.start + step.head
        part = part_of(source, step.queries.batch, head, step.rows, step.seen)
        return self._once((name, *_place(source, step)), _turned, part, step.rows, step.seen)

    def _once(self, key: Hashable, make: Callable[..., Any], *arguments: Any) -> Any:
        if key not in self._made:
            self._made[key] = make(*arguments)
        return self._made[key]


def _place(source: nl.NkiTensor | None, step: Step) -> tuple:
    """Equal for the steps of a block that need the same part of `source`."""
    by_head = source is not None and source.shape[1] > 1
    return step.queries.index, step.head * by_head, step.rows, step.seen


def _turned(part: nl.NkiTensor, rows: Span, keys: Span) -> nl.NkiTensor:
    """(keys of a tile, tiles, queries) from a view of HBM that is (queries or 1, keys or 1)."""
    dtype = nl.bfloat16 if part.dtype == nl.uint8 else part.dtype
    if part.shape[1] < keys.size or keys.size == 1:
        column = part if part.shape[0] == rows.size else part.broadcast(0, rows.size)
        row = _row(column.permute((1, 0)), dtype)
        return row.expand_dim(1).broadcast(1, ceil_div(keys.size, TILE))
    if part.shape[0] == 1:
        return _column(part, dtype).broadcast(2, rows.size)
    if part.dtype == nl.uint8:
        return _turned_mask(part)
    block = _padded_block(keys.size, rows.size, dtype)
    load_block_transposed(block, part)
    return block


def _turned_mask(part: nl.NkiTensor) -> nl.NkiTensor:
    """The DMA can't transpose bytes, so it widens them as it loads, and transposes on chip."""
    (rows, keys), padded = part.shape, round_up(part.shape[1], TILE)
    stored, block = new_block(rows, padded, nl.bfloat16), new_block(padded, rows, nl.bfloat16)
    if keys < padded:
        nisa.memset(dst=stored[:, :, keys:padded], value=0.0, engine=nisa.engine.gpsimd)
    load_block(stored, part)
    for tile, some in enumerate(spans(0, rows, TILE)):
        tiles = stored[0 : some.size, tile].reshape_dim(1, (-1, TILE))
        nisa.dma_transpose(dst=block[:, :, some.slice], src=tiles)
    return block


def _first_kept(mask_hbm: nl.NkiTensor) -> nl.NkiTensor:
    """On every partition, the first index at which a row is 1, or else its length."""
    length = mask_hbm.shape[1]
    parts = spans(0, length, BANK)
    least, first = new_tile((TILE, len(parts))), new_tile((TILE, 1))
    for index, part in enumerate(parts):
        from_end, keep = new_tile((TILE, part.size)), _row(mask_hbm[:, part.slice], nl.uint8)
        nisa.iota(from_end, [[1, part.size]], part.start - length, channel_multiplier=0)
        nisa.tensor_tensor(dst=from_end, data1=from_end, data2=keep, op=nl.multiply)
        nisa.tensor_reduce(dst=least[:, nl.ds(index, 1)], op=nl.minimum, data=from_end, axis=1)
    nisa.tensor_reduce(dst=first, op=nl.minimum, data=least, axis=1)
    nisa.tensor_scalar(dst=first, data=first, op0=nl.add, operand0=float(length))
    return first


def _row(row_hbm: nl.NkiTensor, dtype: str) -> nl.NkiTensor:
    tile = new_tile((TILE, row_hbm.shape[1]), dtype)
    broadcast_row(tile, row_hbm)
    return tile


def _column(row_hbm: nl.NkiTensor, dtype: str) -> nl.NkiTensor:
    block = _padded_block(row_hbm.shape[1], 1, dtype)
    load_block(block, row_hbm.permute((1, 0)))
    return block


def _padded_block(keys: int, columns: int, dtype: str) -> nl.NkiTensor:
    """Engines read whole tiles, so a short last one is filled up with zeros."""
    tiles = ceil_div(keys, TILE)
    block = (
        new_block(round_up(keys, TILE), columns, dtype)
        if columns > 1
        else new_tile((TILE, tiles, 1), dtype)
    )
    if keys % TILE:
        nisa.memset(dst=block[:, tiles - 1], value=0.0, engine=nisa.engine.gpsimd)
    return block


def _same_segment(
    q_ids: nl.NkiTensor, k_ids: nl.NkiTensor, mask: nl.NkiTensor | None
) -> nl.NkiTensor:
    keep = new_tile((TILE, k_ids.shape[1], q_ids.shape[1]), nl.bfloat16)
    for tile in range(k_ids.shape[1]):
        nisa.tensor_scalar(dst=keep[:, tile], data=q_ids, op0=nl.equal, operand0=k_ids[:, tile])
    if mask is not None:
        nisa.tensor_tensor(dst=keep, data1=keep, data2=mask, op=nl.multiply)
    return keep
