"""The blocks of the ragged backward pass, whose rows are gathered from wherever an entry lies.

An entry is padded to its bucket with repeats of its nearest real token, and no score is masked for
that. A repeated query gets a huge lse, and so no weights. A repeated key has the real one's finite
weights, and is zeroed in the K that makes dq. The gradients of both are never stored.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from itertools import product
from typing import ClassVar, TypeAlias

import nki.isa as nisa
import nki.language as nl

from ..spans import BANK, TILE, Span, spans
from ..tiles import alternating, new_stack, new_tile, transpose
from .backward_blocks import BackwardInputs, Keys, Queries, Stack
from .backward_schedule import BackwardStep
from .cache_records import PoolLayout
from .indices import as_integers
from .numbers import Numbers
from .scores import fill_where_zero
from .varlen_backward_entries import Entry
from .varlen_backward_table import TurnPlaces
from .varlen_places import Tokens
from .varlen_rows import Rows

HUGE_LSE = 2.0**127


def rows_of(hbm: nl.NkiTensor, tokens_first: bool = False) -> Rows:
    """Of (batch, heads, tokens, dim), or of (batch, tokens, heads, dim)."""
    batch, outer, inner, dim = hbm.shape
    tokens, head_step, token_step = (outer, 1, inner) if tokens_first else (inner, inner, 1)
    batch_step = outer * inner * (batch > 1)  # A batch of one serves all.
    return Rows(hbm, PoolLayout(batch, tokens, dim, dim, batch_step, head_step, token_step, batch))


def stack_by_token(heads: int, rows: int, columns: int, dtype: str) -> nl.NkiTensor:
    """A stack in which a token's heads lie together, as a gather brings them."""
    return new_tile((TILE, rows // TILE, heads, columns), dtype).permute((0, 2, 1, 3))


@dataclass(eq=False, kw_only=True)
class Gathered(Stack):
    places: TurnPlaces
    own: Tokens
    """Its `tokens`, with their entry."""
    transposer: ClassVar[str] = "dma"

    @property
    def entry(self) -> Entry:
        return self.places.entries[self.own.entry]

    def gathered(self, rows: Rows, heads: Span | None = None) -> nl.NkiTensor:
        """A stack, by one transfer if the heads make one long row, else by one for each tile."""
        heads, dim, dtype = heads or self.heads, rows.layout.dim, rows.hbm.dtype
        if joined := _joined(rows, heads):
            index = self.places.index(joined, self.own.dealt(), None)
            block = joined.gather(index, heads.start // heads.size)
            return block.reshape_dim(2, (heads.size, dim)).permute((0, 2, 1, 3))
        stack = stack_by_token(heads.size, self.tokens.size, dim, dtype)
        for tile, place in rows.places(self.places.index(rows, self.own, None), heads):
            nisa.dma_copy(dst=stack[:, :, tile], src=place)
        return stack

    def transposed(self, stack: nl.NkiTensor) -> nl.NkiTensor:
        """Short heads go together, since a transfer takes longer to issue than to move one."""
        _, heads, tiles, dim = stack.shape
        if self.tokens.size >= BANK:
            return super().transposed(stack)
        result = new_stack(heads, dim, self.tokens.size, stack.dtype)
        for tile, (part, dims) in product(range(tiles), enumerate(spans(0, dim, TILE))):
            target = result[0 : dims.size, :, part, nl.ds(tile * TILE, TILE)]
            transpose(target, stack[:, :, tile, dims.slice], "dma", alternating, finite=True)
        return result

    def scatter(self, stack: nl.NkiTensor, rows: Rows, wanted: Numbers | int = 1) -> None:
        rows.scatter(stack, self.places.index(rows, self.own, wanted), self.heads)

    def add(self, stack: nl.NkiTensor, rows: Rows, wanted: Numbers, to_hbm: bool) -> None:
        """Have the DMA add a float32 stack to its rows, or those to it."""
        for tile, place in rows.places(self.places.index(rows, self.own, wanted), self.heads):
            sums, terms = (place, stack[:, :, tile]) if to_hbm else (stack[:, :, tile], place)
            nisa.dma_compute(sums, [sums, terms], nl.add, oob_mode=nisa.oob_mode.skip)


def _joined(rows: Rows, heads: Span) -> Rows | None:
    """The tensor with every so many heads as one, if these are such a run of neighbours."""
    layout, count = rows.layout, heads.size
    if count == 1:
        return rows
    if layout.head_step != 1 or layout.slot_step % count or heads.start % count:
        return None
    steps = {"page_step": layout.page_step // count, "slot_step": layout.slot_step // count}
    return Rows(rows.hbm, replace(layout, dim=count * layout.dim, row=count * layout.row, **steps))


@dataclass(eq=False, kw_only=True)
class GatheredQueries(Gathered, Queries):
    def load(self, hbm: BackwardInputs) -> None:
        self.q, self.lse, self.d_out, self.out, self.d_lse, self.given_row_sums = (
            None if rows is None else self.gathered(rows)
            for rows in (hbm.q, hbm.lse, hbm.d_out, hbm.out, hbm.d_lse, hbm.row_sums)
        )
        self.q_t = None

    def prepare(self, factor: float = 1.0) -> None:
        _, heads, _, columns = self.lse.shape
        is_real = (
            as_integers(self.places.is_real(self.own).tile, nl.uint8).expand_dim(1).expand_dim(3)
        )
        fill_where_zero(self.lse, is_real.broadcast(1, heads).broadcast(3, columns), HUGE_LSE)
        super().prepare(factor)


@dataclass(eq=False, kw_only=True)
class GatheredKeys(Gathered, Keys):
    keep: nl.NkiTensor = None
    """A block of (queries, keys), if a mask that is data hides some scores."""

    def load(self, hbm: BackwardInputs, transpose_v: bool) -> None:
        self.k, self.v, self.k_t = self.gathered(hbm.k), self.gathered(hbm.v), None

    def prepare(self, is_masked: bool) -> None:
        super().prepare(is_masked)
        repeating, self.k = self.k, new_tile(self.k.shape, self.k.dtype)
        for tile, is_real in enumerate(self.places.is_real(self.own).columns()):
            nisa.tensor_scalar(self.k[:, :, tile], repeating[:, :, tile], nl.multiply, is_real.tile)


RaggedStep: TypeAlias = BackwardStep[GatheredQueries, GatheredKeys]
