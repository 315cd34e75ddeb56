"""The forward pass's bias, masks and dropout, as tiles with the keys on the partitions.

A step's tiles are made a few steps ahead, and once for all the heads of a block that share them.
Masks multiply. That keeps a hidden NaN or infinity, which the guard then finds.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import nki.isa as nisa
import nki.language as nl

from ..spans import BANK, TILE, Span, ceil_div, round_up, spans
from ..tiles import load_block_transposed, new_block, new_tile
from .forward_schedule import Step
from .forward_tensors import Block, Tensors, across, down, padded_block
from .indices import mapped
from .scores import SMALLEST_NORMAL, cap, make_scores, part_of


class Options:
    def __init__(self, hbm: Tensors) -> None:
        self.hbm = hbm
        self._dropout = hbm.dropout() if hbm.launch.scoring.dropout else None
        self.gain = self._dropout.gain if self._dropout else 1.0
        may_hide_rows = hbm.mask is not None or (
            hbm.q_ids is not None and (hbm.key_masks > 0 or hbm.queries != hbm.keys)
        )
        self.finds_empty = may_hide_rows and hbm.bias is None and hbm.sinks is None
        self.differs_by_head = hbm.key_masks > 1 or _is_by_head(hbm.mask)
        self._made: dict[Hashable, Any] = {}

    def prefetch(self, step: Step) -> None:
        self._turned("bias", self.hbm.bias, step)
        self._mask(step)
        self._ids(step)
        if self._dropout:
            self._codes(step.queries, step.keys, step.head, step.rows, step.seen)

    def scores(self, step: Step) -> tuple[nl.NkiTensor, nl.NkiTensor | float]:
        """The step's scores but for a factor, which exp applies at no cost, and that factor."""
        scoring, products = self.hbm.launch.scoring, step.products
        if (scale := self.hbm.key_scale(step.queries, step.head)) is not None:
            if not scoring.is_capped:
                return products, mapped(scale, nl.multiply, scoring.scale)
            nisa.tensor_scalar(dst=products, data=products, op0=nl.multiply, operand0=scale)
        if (bias := self._turned("bias", self.hbm.bias, step)) is not None:
            make_scores(scores := new_tile(products.shape), products, scoring, bias)
            return scores, 1.0
        if scoring.is_capped:
            return cap(new_tile(products.shape), products, scoring), scoring.softcap
        return products, scoring.scale

    def mask(self, step: Step) -> None:
        """Zero the weights that the mask or the segment ids hide."""
        keep, ids, p = self._mask(step), self._ids(step), step.p
        if ids is not None:
            keep = self.once(("keep", *_place(self.hbm.mask, step)), _same_segment, *ids, keep)
        if self._proves_empty(step.head):
            nisa.scalar_tensor_tensor(p, p, nl.add, SMALLEST_NORMAL, nl.multiply, keep)
        elif keep is not None:
            nisa.tensor_tensor(dst=p, data1=p, data2=keep, op=nl.multiply)

    def empty(self, block: Block) -> nl.NkiTensor | None:
        """1 for rows that see no key. The guard can't tell those from rows that underflowed."""
        if self.finds_empty:
            heads = block.heads.size if self.differs_by_head else 1
            return self.once(
                ("empty", block), new_tile, (TILE, heads, block.tiles_of(block.tokens).size)
            )
        if self.hbm.sinks is None:
            return self.once(("empty", block), self.hbm.empty_rows, block)
        return None

    def excuse_empty(self, step: Step, heads: Span, row_sum: nl.NkiTensor) -> None:
        """Give such rows a sum of 1, with which they pass the guard and come out as zeros."""
        if (empty := self.empty(step.queries)) is None:
            return
        empty = empty[:, :, step.queries.tiles_of(step.rows).slice]
        empty = empty[:, heads.slice] if empty.shape[1] > 1 else empty
        if self._proves_empty(heads.start):
            nisa.tensor_scalar(empty, row_sum[:, 0 : empty.shape[1]], nl.equal, 0.0)
        empty = empty if empty.shape == row_sum.shape else empty.broadcast(1, heads.size)
        nisa.tensor_tensor(dst=row_sum, data1=row_sum, data2=empty, op=nl.add)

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

    def ids(self, queries: Block, keys: Block, keys_down: bool) -> tuple[nl.NkiTensor, ...]:
        """Those of both blocks: one's down the partitions, and the other's across them."""
        return (
            self.once(("q_ids", queries), self.hbm.ids, queries, False, keys_down),
            self.once(("k_ids", keys.index), self.hbm.ids, keys, True, not keys_down),
        )

    def kept_keys(self, keys: Block, head: int) -> nl.NkiTensor:
        """The mask of keys for one of a block's query heads, on every partition."""
        head %= self.hbm.key_masks
        return self.once(("kept", keys.index, head), self.hbm.kept_keys, keys, head)

    def once(self, key: Hashable, make: Callable[..., Any], *arguments: Any) -> Any:
        if key not in self._made:
            self._made[key] = make(*arguments)
        return self._made[key]

    def _proves_empty(self, head: int) -> bool:
        """Whether its visible weights are kept above 0, so that only an empty row sums to 0.

        That is dearer than masking alone, so one head does it for all that share its masks.
        """
        return self.finds_empty and (head == 0 or self.differs_by_head)

    def _mask(self, step: Step) -> nl.NkiTensor | None:
        mask = self._turned("mask", self.hbm.mask, step)
        is_shared = step.queries.heads.size > 1 and not _is_by_head(self.hbm.mask)
        if mask is not None and mask.dtype == nl.uint8 and is_shared:
            return self.once(("wide", *_place(self.hbm.mask, step)), widened, mask)
        return mask

    def _ids(self, step: Step) -> tuple[nl.NkiTensor, nl.NkiTensor] | None:
        """The queries' in every row, and the keys' as columns."""
        hbm, queries, keys = self.hbm, step.queries, step.keys
        if hbm.q_ids is None:
            return None
        q_ids, k_ids = self.ids(queries, keys, keys_down=True)
        rows = step.rows.shifted(-queries.tokens.start)
        return q_ids[:, rows.slice], k_ids[:, keys.tiles_of(step.seen).slice]

    def _codes(
        self, queries: Block, keys: Block, head: int, rows: Span, seen: Span
    ) -> tuple[nl.NkiTensor, nl.NkiTensor]:
        q_codes = self.once(("q_codes", queries), self.hbm.query_codes, self._dropout, queries)
        k_codes = self.once(("k_codes", keys.index), self.hbm.key_codes, self._dropout, keys)
        rows, seen = rows.shifted(-queries.tokens.start), seen.shifted(-keys.tokens.start)
        return q_codes[head][:, rows.slice], k_codes[:, seen.slice]

    def _turned(self, name: str, source: nl.NkiTensor, step: Step) -> nl.NkiTensor | None:
        if source is None:
            return None
        head = step.queries.heads.start + step.head
        part = part_of(source, step.queries.batch, head, step.rows, step.seen)
        return self.once((name, *_place(source, step)), _turned, part, step.rows, step.seen)


def _place(source: nl.NkiTensor | None, step: Step) -> tuple:
    """Equal for the steps of a block that need the same part of `source`."""
    return step.queries.index, step.head * _is_by_head(source), step.rows, step.seen


def _is_by_head(source: nl.NkiTensor | None) -> bool:
    return source is not None and source.shape[1] > 1


def _turned(part: nl.NkiTensor, rows: Span, keys: Span) -> nl.NkiTensor:
    """(keys of a tile, tiles, queries) from a view of HBM that is (queries or 1, keys or 1)."""
    dtype = nl.bfloat16 if part.dtype == nl.uint8 else part.dtype
    if part.shape[1] < keys.size or keys.size == 1:
        column = part if part.shape[0] == rows.size else part.broadcast(0, rows.size)
        row = across(column.permute((1, 0)), dtype)
        return row.expand_dim(1).broadcast(1, ceil_div(keys.size, TILE))
    if part.shape[0] == 1:
        return down(part, dtype).broadcast(2, rows.size)
    if part.dtype == nl.uint8:
        return turned_mask(part)
    block = padded_block(keys.size, rows.size, dtype)
    load_block_transposed(block, part)
    return block


def turned_mask(part: nl.NkiTensor) -> nl.NkiTensor:
    """The DMA can't transpose bytes, so those of two queries travel side by side, as 16 bits."""
    rows, keys = part.shape
    pairs, padded, even = ceil_div(rows, 2), round_up(keys, TILE), rows - rows % 2
    stored, paired = new_tile((pairs, 2, padded), nl.uint8), new_tile((pairs, padded), nl.uint16)
    if (even, keys) != (rows, padded):
        nisa.memset(dst=stored, value=0, engine=nisa.engine.gpsimd)
    nisa.dma_copy(dst=stored[0 : even // 2, :, 0:keys], src=part[0:even].reshape_dim(0, (-1, 2)))
    if even < rows:
        nisa.dma_copy(dst=stored[pairs - 1 : pairs, 0, 0:keys], src=part[even:rows])
    by_key = paired.view(nl.uint8).reshape_dim(1, (padded, 2))
    nisa.tensor_copy(dst=by_key, src=stored.permute((0, 2, 1)), engine=nisa.engine.gpsimd)
    block = new_block(padded, pairs, nl.uint16)
    nisa.dma_transpose(dst=block, src=paired.reshape_dim(1, (-1, TILE)))
    return block.view(nl.uint8)[:, :, 0:rows]


def widened(mask: nl.NkiTensor) -> nl.NkiTensor:
    """bfloat16 multiplies twice as fast as bytes, which pays if heads share them."""
    wide = new_tile(mask.shape, nl.bfloat16)
    nisa.tensor_copy(dst=wide, src=mask, engine=nisa.engine.gpsimd)
    return wide


def _same_segment(
    q_ids: nl.NkiTensor, k_ids: nl.NkiTensor, mask: nl.NkiTensor | None
) -> nl.NkiTensor:
    keep = new_tile((TILE, k_ids.shape[1], q_ids.shape[1]), nl.bfloat16)
    for tile in range(k_ids.shape[1]):
        nisa.tensor_scalar(dst=keep[:, tile], data=q_ids, op0=nl.equal, operand0=k_ids[:, tile])
    if mask is not None:
        nisa.tensor_tensor(dst=keep, data1=keep, data2=mask, op=nl.multiply)
    return keep
