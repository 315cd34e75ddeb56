"""From the sums of one projection to its heads in HBM. A tile has a token in each partition."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import nki.isa as nisa
import nki.language as nl

from ..attention.cache import CacheWriter, Rows
from ..layouts import for_each_sequence
from ..matmul.epilogue import Epilogue
from ..matmul.partition import Block, Tile
from ..tiles import TILE, Span, ceil_div, copy_tile, load_tile, new_tile, span, spans
from ..tiles.norm import inverse_rms, offset_weight, scale_rows, sum_squares
from ..tiles.rotary import rotate
from .records import QkvPlan

Store = Callable[[nl.NkiTensor, Span, Span], None]
"""Takes a tile of (tokens, heads, dim), with which tokens of the whole batch and which heads."""


class Angles:
    """cos and sin, each (batch or 1, tokens, rotary dim), for one block of tokens at a time."""

    def __init__(self, cos: nl.NkiTensor, sin: nl.NkiTensor, batch: int) -> None:
        self.in_hbm = for_each_sequence(cos, batch), for_each_sequence(sin, batch)
        self.tokens: Span | None = None

    def load(self, tokens: Span) -> None:
        if tokens != self.tokens:
            self.tokens, parts = tokens, spans(tokens.start, tokens.stop, TILE)
            self.tiles = [[_load_tokens(table, part) for table in self.in_hbm] for part in parts]

    def rotate(self, dst: nl.NkiTensor, x: nl.NkiTensor, tile: int, interleaved: bool) -> None:
        cos, sin = (table.expand_dim(1).broadcast(1, x.shape[1]) for table in self.tiles[tile])
        rotate(dst, x, cos, sin, interleaved)


class NewKeys:
    """Where a block's tokens go in a KV cache. A core with no head of k or v never looks."""

    def __init__(self, writer: Callable[[], CacheWriter]) -> None:
        self.writer = cache(writer)
        self.rows: dict[Span, tuple[Rows, Rows]] = {}

    def locate(self, tokens: Span) -> None:
        for tile in spans(tokens.start, tokens.stop, TILE):
            self.rows[tile] = self.rows.get(tile) or self.writer().locate(tile)

    def store(self, which: int, tile: nl.NkiTensor, tokens: Span, heads: Span) -> None:
        """The `Store` of keys, if `which` is 0, or of values."""
        self.writer().write(which, tile, self.rows[tokens], heads)


@dataclass
class Heads:
    """The sink of q, k or v: `rope(rms_norm(factor * sums + bias))`, rounded once.

    `factors` are those of x's norm. `unnormed_stores` take the heads before their own norm.
    """

    plan: QkvPlan
    factors: Callable[[Span], list[nl.NkiTensor]] | None
    epilogue: Epilogue
    norm_weight: nl.NkiTensor | None = None
    angles: Angles | None = None
    new_keys: NewKeys | None = None

    def __post_init__(self) -> None:
        self.dim, self.dtype = self.plan.head_dim, self.plan.x.dtype
        self.stores: list[Store] = []
        self.unnormed_stores: list[Store] = []
        self.norm_weight_sbuf: nl.NkiTensor | None = None

    def open(self, block: Block) -> None:
        self.block, self.terms = block, self.epilogue.load(block)
        self.inverses = self.factors(block.rows) if self.factors else None
        if self.angles:
            self.angles.load(block.rows)
        if self.new_keys:
            self.new_keys.locate(block.rows)
        if self.norm_weight is not None and self.norm_weight_sbuf is None:
            loaded = load_tile(self.norm_weight.broadcast(0, min(self.plan.x.width, TILE)))
            self.norm_weight_sbuf = offset_weight(loaded, self.plan.norm_offset)

    def write(self, tile: Tile, partial: nl.NkiTensor, earlier: None) -> None:
        """A head that is wider than a bank comes in several tiles."""
        width, index = self.block.columns.size, tile.rows.start // TILE
        if tile.columns.start == 0:
            is_final = self.terms.is_plain and self.norm_weight is None and not self.angles
            self.sums = new_tile((tile.rows.size, width), self.dtype if is_final else nl.float32)
        sums = self.sums[:, tile.columns.slice]
        factor = self.inverses[index] if self.inverses else 1.0
        if tile.rows.size < TILE // 2:  # The vector engine has time, and the next step is its own.
            nisa.tensor_scalar(sums, partial, nl.multiply, factor, engine=nisa.engine.vector)
        else:
            nisa.activation(dst=sums, op=nl.copy, data=partial, scale=factor)
        if not self.terms.is_plain:
            self.terms.apply(sums, sums, tile)
        if tile.columns.stop == width:
            self._finish(self.sums.reshape_dim(1, (width // self.dim, self.dim)), tile)

    def close(self) -> None:
        pass

    def _finish(self, x: nl.NkiTensor, tile: Tile) -> None:
        tokens = tile.rows.shifted(self.block.rows.start)
        heads = span(0, x.shape[1]).shifted(self.block.columns.start // self.dim)
        for store in self.unnormed_stores:
            store(x, tokens, heads)
        if self.norm_weight_sbuf is not None:
            inverse = inverse_rms(sum_squares(x), self.dim, self.plan.eps)
            normed = new_tile(x.shape)
            scale_rows(normed, x, inverse, self.norm_weight_sbuf[0 : tokens.size])
            x = normed
        result = self._rotated(x, tile.rows.start // TILE)
        for store in self.stores:
            store(result, tokens, heads)

    def _rotated(self, x: nl.NkiTensor, tile: int) -> nl.NkiTensor:
        """In the result's dtype."""
        result = x if x.dtype == self.dtype else new_tile(x.shape, self.dtype)
        rotary = self.angles.in_hbm[0].shape[2] if self.angles else 0
        if self.angles:
            self.angles.rotate(
                result[:, :, 0:rotary], x[:, :, 0:rotary], tile, self.plan.interleaved
            )
        if rotary < self.dim and result is not x:
            copy_tile(result[:, :, rotary:], x[:, :, rotary:], "scalar")
        return result


def store_heads(hbm: nl.NkiTensor, tile: nl.NkiTensor, tokens: Span, heads: Span) -> None:
    """The `Store` for a view of HBM as (batch, tokens, heads, dim)."""
    for rows, part_hbm in _by_sequence(hbm[:, :, heads.slice], tokens):
        nisa.dma_copy(dst=part_hbm, src=tile[rows.slice])


def _load_tokens(hbm: nl.NkiTensor, tokens: Span) -> nl.NkiTensor:
    tile = new_tile((tokens.size, hbm.shape[2]), hbm.dtype)
    for rows, part_hbm in _by_sequence(hbm, tokens):
        nisa.dma_copy(dst=tile[rows.slice], src=part_hbm)
    return tile


def _by_sequence(hbm: nl.NkiTensor, tokens: Span) -> list[tuple[Span, nl.NkiTensor]]:
    """Tokens of the whole batch as views of (batch, tokens, ...), each with its rows of the tile.

    They are the end of one sequence, then whole sequences, and then the start of another.
    """
    length = hbm.shape[1]
    first_whole = min(ceil_div(tokens.start, length) * length, tokens.stop)
    past_whole = max(tokens.stop // length * length, first_whole)
    parts = (
        span(tokens.start, first_whole),
        span(first_whole, past_whole),
        span(past_whole, tokens.stop),
    )
    views = []
    for part in (part for part in parts if part.size):
        sequence, first = divmod(part.start, length)
        if part.size > length:
            view = hbm[sequence : sequence + part.size // length]
        else:
            view = hbm[sequence, first : first + part.size]
        views.append((part.shifted(-tokens.start), view))
    return views
