"""The forward pass's tensors in HBM, and how a block of them gets on and off the chip.

The kernel's loops know a problem only through `Tensors`, so ragged batches can bring their own.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import nki.isa as nisa
import nki.language as nl

from ..layouts import new_heads
from ..spans import BANK, TILE, Span, ceil_div, round_up, span, spans
from ..tiles import (
    broadcast_row,
    copy_tile,
    load_block,
    load_stack,
    load_stack_transposed,
    new_block,
    new_tile,
    occupied,
    store_stack,
)
from ..tiles.softmax import new_statistics
from .dropout import Dropout
from .records import ForwardLaunch, key_masks

SEARCHED_KEYS = 2048


@dataclass(frozen=True)
class Block:
    """Some queries, or some keys, of some heads of one batch entry."""

    batch: int
    heads: Span
    tokens: Span
    index: int = field(compare=False)  # in the order of loading

    def of(self, hbm: nl.NkiTensor) -> nl.NkiTensor:
        return hbm[self.batch, self.heads.slice, self.tokens.slice, :]

    def tiles_of(self, tokens: Span) -> Span:
        own = tokens.shifted(-self.tokens.start)
        return span(own.start // TILE, ceil_div(own.stop, TILE))

    def row_of(self, hbm: nl.NkiTensor) -> nl.NkiTensor:
        """(1, tokens), of a tensor that is (batch or 1, length)."""
        return hbm[self.batch % hbm.shape[0], self.tokens.slice].expand_dim(0)


@dataclass
class Tensors:
    """Options that are off are None. A value for each token comes `across` a tile, or down it."""

    launch: ForwardLaunch
    q: nl.NkiTensor
    k: nl.NkiTensor
    v: nl.NkiTensor
    bias: nl.NkiTensor
    mask: nl.NkiTensor
    q_ids: nl.NkiTensor
    k_ids: nl.NkiTensor
    sinks: nl.NkiTensor
    tables: tuple[nl.NkiTensor, nl.NkiTensor, nl.NkiTensor]

    def __post_init__(self) -> None:
        launch, mask = self.launch, self.mask
        self.q, self.k, self.v = (
            x if heads is None else x[:, :, heads.slice].permute((0, 2, 1, 3))
            for x, heads in zip((self.q, self.k, self.v), launch.heads_by_token, strict=True)
        )
        self.batch, self.heads, self.queries, self.dim = self.q.shape
        self.group, self.keys = self.heads // self.k.shape[1], self.k.shape[2]
        self.v_dim, self.dtype = self.v.shape[2 if launch.transpose_v else 3], self.q.dtype
        rows = self.q.shape[:3]
        self.result, self.out = new_heads(
            (*rows, self.v_dim), launch.out_dtype, launch.out_by_token
        )
        self.lse = new_statistics(rows, launch.statistics) if launch.statistics else None
        self.key_masks = key_masks(None if mask is None else mask.shape, self.group)
        self.key_mask: nl.NkiTensor = mask[:, :, 0] if self.key_masks else None
        self.mask = None if self.key_masks else mask
        self._factors = functools.lru_cache(1)(self._load_factors)
        self._first_kept = functools.cache(lambda entry: _first_kept(self.key_mask[entry]))

    def load_queries(self, q_t: nl.NkiTensor, block: Block) -> None:
        load_stack_transposed(q_t, block.of(self.q))

    def load_keys(self, k_t: nl.NkiTensor, block: Block) -> None:
        load_stack_transposed(k_t, block.of(self.k))

    def load_values(self, v: nl.NkiTensor, block: Block) -> None:
        if self.launch.transpose_v:
            v_t = self.v[block.batch, block.heads.slice, :, block.tokens.slice]
            load_stack_transposed(v[:, :, :, 0 : self.v_dim], v_t)
        else:
            load_stack(v, block.of(self.v))

    def load_masked(self, k_t: nl.NkiTensor, v: nl.NkiTensor, block: Block) -> None:
        """Keys, and values with a column of ones. A mask of keys zeroes all three, once."""
        nisa.memset(dst=v[:, :, :, self.v_dim], value=1.0, engine=nisa.engine.gpsimd)
        self.load_keys(k_t, block)
        self.load_values(v, block)
        size, heads = block.tokens.size, block.heads.size
        for some in spans(0, heads, 1 if self.key_masks > 1 else heads) if self.key_masks else ():
            row, column = self._factors(*self._mask_of(block, some.start), block.tokens)
            # As an integer, even a NaN gives 0.
            bits = k_t[:, some.slice, 0, 0:size].view(nl.uint16)
            _multiply(bits, row[0 : self.dim].expand_dim(1).broadcast(1, some.size))
            factors = column.expand_dim(1).broadcast(1, some.size).broadcast(3, v.shape[3])
            for pair in zip(occupied(v[:, some.slice], size), occupied(factors, size), strict=True):
                _multiply(*pair)

    def kept_keys(self, block: Block, head: int) -> nl.NkiTensor:
        return across(block.row_of(self.key_mask[:, self._mask_of(block, head)[1]]), nl.uint8)

    def _mask_of(self, block: Block, head: int) -> tuple[int, int]:
        return block.batch % self.key_mask.shape[0], (block.heads.start + head) % self.key_masks

    def _load_factors(self, entry: int, head: int, keys: Span) -> tuple[nl.NkiTensor, nl.NkiTensor]:
        row = self.key_mask[entry, head, keys.slice].expand_dim(0)
        return across(row, nl.uint16), down(row, self.dtype)

    def ids(self, block: Block, of_keys: bool, is_across: bool) -> nl.NkiTensor:
        row = block.row_of(self.k_ids if of_keys else self.q_ids)
        return across(row, nl.float32) if is_across else down(row, nl.float32)

    def load_sinks(self, block: Block) -> nl.NkiTensor:
        return across(self.sinks[block.heads.slice].expand_dim(0), nl.float32)

    def key_scale(self, block: Block, head: int) -> nl.NkiTensor | None:
        """A column that multiplies the products of one of a block's query heads."""
        return None

    def dropout(self) -> Dropout:
        return Dropout(self.launch.scoring.dropout, *self.tables)

    def query_codes(self, dropout: Dropout, block: Block) -> list[nl.NkiTensor]:
        return dropout.query_codes(block.heads.shifted(block.batch * self.heads), block.tokens)

    def key_codes(self, dropout: Dropout, block: Block) -> nl.NkiTensor:
        return dropout.key_codes(block.tokens)

    def empty_rows(self, block: Block) -> nl.NkiTensor | None:
        """1 for the rows, by tile, whose band ends before a mask of keys keeps any."""
        high = self.launch.band.high
        if self.key_masks != 1 or high >= min(self.queries, self.keys - 1):
            return None
        first = self._first_kept(block.batch % self.key_mask.shape[0])
        empty = new_tile((TILE, ceil_div(block.tokens.size, TILE)))
        nisa.iota(empty, [[TILE, empty.shape[1]]], block.tokens.start + high, channel_multiplier=1)
        nisa.tensor_scalar(empty, empty, nl.minimum, self.keys - 1.0, op1=nl.less, operand1=first)
        return empty.expand_dim(1)

    def store_out(self, block: Block, out: nl.NkiTensor) -> None:
        store_stack(block.of(self.out), out)

    def store_statistics(self, block: Block, statistics: nl.NkiTensor) -> None:
        store_stack(block.of(self.lse), statistics)


def across(row_hbm: nl.NkiTensor, dtype: str) -> nl.NkiTensor:
    """A row on every partition."""
    tile = new_tile((TILE, row_hbm.shape[1]), dtype)
    broadcast_row(tile, row_hbm)
    return tile


def down(row_hbm: nl.NkiTensor, dtype: str) -> nl.NkiTensor:
    """A row as a block of one column."""
    block = padded_block(row_hbm.shape[1], 1, dtype)
    load_block(block, row_hbm.permute((1, 0)))
    return block


def padded_block(rows: int, columns: int, dtype: str) -> nl.NkiTensor:
    """Engines read whole tiles, so a short last one is filled up with zeros."""
    tiles = ceil_div(rows, TILE)
    block = (
        new_block(round_up(rows, TILE), columns, dtype)
        if columns > 1
        else new_tile((TILE, tiles, 1), dtype)
    )
    if rows % TILE:
        nisa.memset(dst=block[:, tiles - 1], value=0.0, engine=nisa.engine.gpsimd)
    return block


def _multiply(tile: nl.NkiTensor, factors: nl.NkiTensor) -> None:
    nisa.tensor_tensor(tile, tile, factors, nl.multiply, engine=nisa.engine.gpsimd)


def _first_kept(mask_hbm: nl.NkiTensor) -> nl.NkiTensor:
    """On every partition, the first index at which a row is 1, or else its length.

    Each partition searches all of a short row. They share a long one, and then compare.
    """
    length, first = mask_hbm.shape[1], new_tile((TILE, 1))
    is_long = length > SEARCHED_KEYS
    parts = spans(0, length, TILE * TILE if is_long else BANK)
    least = new_tile((TILE, len(parts)))
    for index, part in enumerate(parts):
        row = mask_hbm[:, part.slice]
        keep = down(row, nl.bfloat16)[:, :, 0] if is_long else across(row, nl.uint8)
        from_end, pattern = new_tile(keep.shape), [[TILE if is_long else 1, keep.shape[1]]]
        nisa.iota(from_end, pattern, part.start - length, channel_multiplier=int(is_long))
        nisa.tensor_tensor(dst=from_end, data1=from_end, data2=keep, op=nl.multiply)
        nisa.tensor_reduce(dst=least[:, nl.ds(index, 1)], op=nl.minimum, data=from_end, axis=1)
    nisa.tensor_reduce(dst=first, op=nl.minimum, data=least, axis=1)
    if is_long:
        columns, rows = new_tile((TILE, TILE)), new_tile((TILE, TILE))
        copy_tile(columns, first.broadcast(1, TILE))
        nisa.dma_transpose(dst=rows, src=columns)
        nisa.tensor_reduce(dst=first, op=nl.minimum, data=rows, axis=1)
    nisa.tensor_scalar(dst=first, data=first, op0=nl.add, operand0=float(length))
    return first
