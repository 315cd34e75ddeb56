"""The blocks of the ragged backward pass, whose rows are gathered from wherever an entry lies.

An entry is padded to its bucket with repeats of its nearest real token, and no score is masked for
that. A repeated query gets a huge lse, and so no weights. A repeated key has the real one's finite
weights, and is zeroed in the K that makes dq. The gradients of both are never stored.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, TypeAlias

import nki.isa as nisa
import nki.language as nl

from ..spans import TILE, Span
from ..tiles import new_tile
from .backward_blocks import BackwardInputs, Keys, Queries, Stack
from .backward_schedule import BackwardStep
from .cache_records import PoolLayout
from .indices import as_integers
from .numbers import Numbers, counted
from .scores import fill_where_zero
from .varlen_backward_table import Entry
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


@dataclass(eq=False)
class Frame:
    """An entry's `size` queries or keys before `frame_end`, of which `start` to `end` are real."""

    batch: Numbers
    start: Numbers
    end: Numbers
    frame_end: Numbers
    size: int
    _indices: dict[tuple, nl.NkiTensor] = field(default_factory=dict)

    @cached_property
    def places(self) -> Numbers:
        """(128, tiles), as the next two are."""
        return counted((TILE, self.size // TILE), TILE, 1, -self.size) + self.frame_end

    @cached_property
    def nearest(self) -> Numbers:
        return self.places.clip(self.start, (self.end - 1).clip(min=0))

    @cached_property
    def is_real(self) -> Numbers:
        return (self.places >= self.start) * (self.places < self.end)

    def index(self, rows: Rows, wanted: Numbers | int | None) -> nl.NkiTensor:
        """The rows of its tokens. Unless `wanted` is None, it leaves out padding, and at 0 all."""
        if (key := (rows.layout.numbering, wanted)) not in self._indices:
            real = None if wanted is None else self.is_real * wanted
            (self._indices[key],) = rows.index(self.batch, 0, self.nearest, real)
        return self._indices[key]


@dataclass(eq=False, kw_only=True)
class Gathered(Stack):
    entry: Entry
    frame: Frame
    transposer: ClassVar[str] = "dma"

    @property
    def tiles(self) -> slice:
        return slice(self.tokens.start // TILE, self.tokens.stop // TILE)

    def gathered(self, rows: Rows, heads: Span | None = None, dtype: str = "") -> nl.NkiTensor:
        heads = heads or self.heads
        dtype = dtype or rows.hbm.dtype
        stack = stack_by_token(heads.size, self.tokens.size, rows.layout.dim, dtype)
        for tile, place in rows.places([self.frame.index(rows, None)[:, self.tiles]], heads):
            nisa.dma_copy(dst=stack[:, :, tile], src=place)
        return stack

    def placed(
        self, stack: nl.NkiTensor, rows: Rows, wanted: Numbers | int = 1
    ) -> Iterator[tuple[nl.NkiTensor, nl.NkiTensor]]:
        """Each tile of a stack with its rows in HBM. Those not `wanted` are out of bounds."""
        index = self.frame.index(rows, wanted)[:, self.tiles]
        return ((stack[:, :, tile], place) for tile, place in rows.places([index], self.heads))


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
        is_real = as_integers(self.frame.is_real.tile, nl.uint8).expand_dim(1).expand_dim(3)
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
        for tile, is_real in enumerate(self.frame.is_real.columns()[self.tiles]):
            nisa.tensor_scalar(self.k[:, :, tile], repeating[:, :, tile], nl.multiply, is_real.tile)


RaggedStep: TypeAlias = BackwardStep[GatheredQueries, GatheredKeys]
