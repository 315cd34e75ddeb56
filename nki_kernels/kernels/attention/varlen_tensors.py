"""A turn of the ragged kernel, as the dense problem that the forward pass's loops take."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..spans import TILE, Span, span
from ..tiles import copy_tile, new_stack, new_tile
from .dropout import Dropout
from .forward_tensors import Block, Tensors, across
from .indices import as_integers
from .numbers import Numbers
from .varlen_places import Places, Tokens
from .varlen_records import Bucket, Turns, VarlenLaunch
from .varlen_rows import Rows, turned


@dataclass
class Operands:
    """The whole batch's, in HBM. Options that are off are None."""

    launch: VarlenLaunch
    q: Rows
    k: Rows
    v: Rows
    out: Rows
    lse: Rows | None
    block_table: nl.NkiTensor
    mask: nl.NkiTensor
    q_ids: nl.NkiTensor
    k_ids: nl.NkiTensor
    sinks: nl.NkiTensor
    k_scale: nl.NkiTensor
    v_scale: nl.NkiTensor
    head_numbers: nl.NkiTensor
    signs: nl.NkiTensor
    codes: list[Rows]


class Turn(Tensors):
    """Its batch is some entries of a bucket, and its heads count from `first_head`, a scalar."""

    def __init__(
        self, hbm: Operands, bucket: Bucket, turns: Turns, entries: nl.NkiTensor, first_head: int
    ) -> None:
        whole = hbm.launch
        self.hbm, self.launch, self.first_head = hbm, turns.launch, first_head
        self.batch, self.heads = turns.entries, turns.heads
        self.group, self.queries, self.keys = (
            min(whole.group, self.heads),
            bucket.queries,
            bucket.keys,
        )
        self.dim, self.v_dim, self.dtype = whole.q.dim, whole.v.dim, whole.dtype
        self.bias, self.mask, self.sinks, self.key_masks = None, None, hbm.sinks, 1
        # A block of several tiles lies within one segment.
        self.q_ids = hbm.q_ids if bucket.queries == TILE else None
        self.places = places = Places(bucket, entries, hbm.block_table)
        self.index, self.keep = functools.cache(self._index), functools.cache(self._keep)
        self.empty, self.read = functools.cache(places.empty), functools.cache(places.read)
        self.turned, self.by_kv_head = functools.cache(turned), functools.cache(self._by_kv_head)
        self.first_heads: tuple[Numbers | int, ...] = (0, 0)
        """Of the queries and of the keys, on every partition."""
        if self.heads < whole.heads:
            firsts = self._by_head(hbm.head_numbers, span(0, 1)), self.by_kv_head(hbm.head_numbers)
            self.first_heads = tuple(Numbers(tile[:, 0:1]) for tile in firsts)

    def load_queries(self, q_t: nl.NkiTensor, block: Block) -> None:
        self._load_transposed(q_t, self.hbm.q, _queries(block), block.heads)
        self.index(self.hbm.out, _queries(block), skips_padding=True)  # The last store waits less.
        if self.q_ids is not None:  # They take two transfers, so they start early.
            self.ids(block, of_keys=False, is_across=not self.launch.exact)

    def load_keys(self, k_t: nl.NkiTensor, block: Block) -> None:
        self._load_transposed(k_t, self.hbm.k, _keys(block), block.heads)
        if self.q_ids is not None:
            self.ids(block, of_keys=True, is_across=False)

    def load_values(self, v: nl.NkiTensor, block: Block) -> None:
        """Those that are padding are zeroed on their way into `v`."""
        index, keep = self.index(self.hbm.v, _keys(block).dealt()), self.keep(_keys(block))
        factor = keep.expand_dim(2).broadcast(2, self.v_dim)
        for head in range(block.heads.size):
            values = self.hbm.v.gather(index, block.heads.start + head)
            target = v[:, head, 0 : keep.shape[1], 0 : self.v_dim]
            nisa.tensor_tensor(dst=target, data1=values, data2=factor, op=nl.multiply)

    def load_masked(self, k_t: nl.NkiTensor, v: nl.NkiTensor, block: Block) -> None:
        self.load_keys(k_t, block)
        ones = self.keep(_keys(block)).expand_dim(1).broadcast(1, block.heads.size)
        copy_tile(v[:, :, :, self.v_dim], ones)
        self.load_values(v, block)

    def kept_keys(self, block: Block, head: int) -> nl.NkiTensor:
        return as_integers(turned(self.keep(_keys(block))), nl.uint8)

    def ids(self, block: Block, of_keys: bool, is_across: bool) -> nl.NkiTensor:
        if not of_keys:
            ids = self.read(self.hbm.q_ids, _queries(block))
            return self.turned(ids) if is_across else ids.expand_dim(2)
        ids = self.read(self.hbm.k_ids, _keys(block))
        return turned(ids) if is_across else ids.expand_dim(2)

    def load_sinks(self, block: Block) -> nl.NkiTensor:
        return self._by_head(self.sinks, block.heads)

    def key_scale(self, block: Block, head: int) -> nl.NkiTensor | None:
        return self._scale(self.hbm.k_scale, block.heads.start + head)

    def dropout(self) -> Dropout:
        signs = self.hbm.signs[:, nl.ds(self.first_head, self.heads)]
        return Dropout(self.launch.scoring.dropout, signs, None, None)

    def query_codes(self, dropout: Dropout, block: Block) -> list[nl.NkiTensor]:
        return dropout.signed(self._codes(_queries(block)), block.heads)

    def key_codes(self, dropout: Dropout, block: Block) -> nl.NkiTensor:
        return self._codes(_keys(block))

    def empty_rows(self, block: Block) -> nl.NkiTensor | None:
        return self.empty(_queries(block), self.launch.band).tile.expand_dim(1)

    def store_out(self, block: Block, out: nl.NkiTensor) -> None:
        """With a `v_scale` it comes as float32, so that it is rounded once."""
        if self.hbm.v_scale is not None:
            unscaled = out[:, :, 0 : _queries(block).tiles]
            out = new_tile(unscaled.shape, self.hbm.launch.out_dtype)
            for head in range(block.heads.size):
                scale = self._scale(self.hbm.v_scale, block.heads.start + head)
                nisa.tensor_scalar(out[:, head], unscaled[:, head], nl.multiply, scale)
        self.store(self.hbm.out, block, out)

    def store_statistics(self, block: Block, statistics: nl.NkiTensor) -> None:
        assert self.hbm.lse
        self.store(self.hbm.lse, block, statistics)

    def store(self, rows: Rows, block: Block, stack: nl.NkiTensor) -> None:
        rows.scatter(stack, self.index(rows, _queries(block), skips_padding=True), block.heads)

    def _index(self, rows: Rows, tokens: Tokens, skips_padding: bool = False) -> list[nl.NkiTensor]:
        pages, slots = self.places.in_pages(tokens, rows)
        head = 0 if rows in self.hbm.codes else self.first_heads[tokens.are_keys]
        return rows.index(
            pages, head, slots, self.places.is_real(tokens) if skips_padding else None
        )

    def _load_transposed(
        self, stack: nl.NkiTensor, rows: Rows, tokens: Tokens, heads: Span
    ) -> None:
        tokens = tokens if rows.can_transpose(stack.dtype) else tokens.dealt()
        rows.gather_transposed(stack, self.index(rows, tokens), heads)

    def _codes(self, tokens: Tokens) -> nl.NkiTensor:
        rows = self.hbm.codes[tokens.are_keys]
        codes = new_stack(1, rows.layout.dim, tokens.span.size, nl.bfloat16)
        self._load_transposed(codes, rows, tokens, span(0, 1))
        return codes[:, 0, 0]

    def _keep(self, keys: Tokens) -> nl.NkiTensor:
        """1 for the keys that count, and 0 for padding and for what the mask hides."""
        keep = self.places.is_real(keys)
        if self.hbm.mask is not None:
            keep *= Numbers(self.read(self.hbm.mask, keys))
        return as_integers(keep.tile, nl.bfloat16 if self.dtype == nl.bfloat16 else nl.float32)

    def _by_head(self, vector: nl.NkiTensor, heads: Span) -> nl.NkiTensor:
        row = vector.expand_dim(0)[:, nl.ds(self.first_head + heads.start, heads.size)]
        return across(row, nl.float32)

    def _by_kv_head(self, vector: nl.NkiTensor) -> nl.NkiTensor:
        first, count = self.first_head // self.hbm.launch.group, self.heads // self.group
        return across(vector.expand_dim(0)[:, nl.ds(first, count)], nl.float32)

    def _scale(self, scales: nl.NkiTensor | None, head: int) -> nl.NkiTensor | None:
        return None if scales is None else self.by_kv_head(scales)[:, nl.ds(head // self.group, 1)]


def _queries(block: Block) -> Tokens:
    return Tokens(block.batch, block.tokens, are_keys=False)


def _keys(block: Block) -> Tokens:
    return Tokens(block.batch, block.tokens, are_keys=True)
