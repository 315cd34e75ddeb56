"""The blocks of queries and of keys that the backward pass has on chip.

Where a whole head is one block, the blocks of consecutive heads make a stack, and are loaded and
stored together. Any other block is a stack of one. Names in `_t` have the head dim on partitions.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any, ClassVar

import nki.isa as nisa
import nki.language as nl

from ..spans import BANK, TILE, Span, ceil_div, spans
from ..tiles import (
    broadcast_row,
    can_dma_transpose,
    copy_block,
    load_block_transposed,
    load_stack,
    load_stack_transposed,
    new_stack,
    new_tile,
    occupied,
    store_stack,
    transpose_block,
)
from .backward_rows import RowTerms
from .scores import fill_where_zero


@dataclass
class BackwardInputs:
    """The inputs in HBM. Options that are off, and what a kernel doesn't need, are None."""

    lse: nl.NkiTensor  # (batch, heads, queries, 1), or (..., 2) for each row's maximum and sum
    q: nl.NkiTensor = None
    k: nl.NkiTensor = None
    v: nl.NkiTensor = None
    out: nl.NkiTensor = None
    d_out: nl.NkiTensor = None
    d_lse: nl.NkiTensor = None
    row_sums: nl.NkiTensor = None
    bias: nl.NkiTensor = None
    mask: nl.NkiTensor = None
    q_ids: nl.NkiTensor = None
    k_ids: nl.NkiTensor = None
    code_tables: tuple[nl.NkiTensor, ...] = ()  # if weights are dropped


@dataclass(eq=False)
class Stack:
    heads: Span  # counted through the whole batch
    tokens: Span
    transposer: ClassVar[str] = "tensor"
    """The engine that transposes what was not loaded that way."""

    def of(self, hbm: nl.NkiTensor, axis: int = 1) -> nl.NkiTensor:
        """Its 3-D part of a (batch, heads, ...) tensor, which has its tokens on `axis`."""
        heads = hbm.flatten_dims(0, 1)[self.heads.slice]
        return heads.slice(axis, self.tokens.start, self.tokens.stop)

    def parts_of(self, hbm: nl.NkiTensor) -> list[nl.NkiTensor]:
        """`of`, with a view for each batch entry if the tensor is stored with its tokens first."""
        if hbm.is_contiguous():
            return [self.of(hbm)]
        heads = hbm.shape[1]
        entries = range(self.heads.start // heads, ceil_div(self.heads.stop, heads))
        own = ((entry, self.heads.shifted(-entry * heads)) for entry in entries)
        return [hbm[b, max(h.start, 0) : min(h.stop, heads), self.tokens.slice] for b, h in own]

    def load_ids(self, ids: nl.NkiTensor, heads: int, load: Callable) -> list[nl.NkiTensor]:
        """Each head's segment ids, from one `load` of a (1, tokens) view for each batch entry."""
        entries = [h // heads % ids.shape[0] for h in range(self.heads.start, self.heads.stop)]
        tiles = {b: load(ids[b : b + 1, self.tokens.slice]) for b in dict.fromkeys(entries)}
        return [tiles[entry] for entry in entries]

    def transposed(self, stack: nl.NkiTensor) -> nl.NkiTensor:
        rows, (_, heads, _, columns) = self.tokens.size, stack.shape
        result = new_stack(heads, columns, rows, stack.dtype)
        for head in range(heads):
            blocks = result[:, head], stack[:, head]
            transpose_block(*blocks, rows, columns, self.transposer, finite=True)
        return result


@dataclass(eq=False)
class Queries(Stack):
    sees: Span  # keys, widened to whole blocks
    dq: nl.NkiTensor = None
    row_sums: nl.NkiTensor = None  # what the renormalizing pass adds to
    codes: Sequence[nl.NkiTensor] = ()  # each head's, from which the dropped weights follow

    def key_blocks(self, block: int) -> range:
        return range(
            self.sees.start // block, ceil_div(self.sees.stop, block) if self.sees.size else 0
        )

    def load(self, hbm: BackwardInputs) -> None:
        """Load whichever operands there are."""

        def part(load: Callable, tensor: nl.NkiTensor | None) -> nl.NkiTensor | None:
            return None if tensor is None else load(*self.parts_of(tensor))

        self.lse: nl.NkiTensor = part(_loaded_rows, hbm.lse)
        self.q_t: nl.NkiTensor = part(_loaded_transposed, hbm.q)
        self.out = part(loaded, hbm.out)
        self.d_out: nl.NkiTensor = part(loaded, hbm.d_out)
        self.d_lse = part(_loaded_rows, None if hbm.d_lse is None else hbm.d_lse.expand_dim(3))
        self.given_row_sums = part(_loaded_rows, hbm.row_sums)
        self.d_out_t = None if hbm.q is None else part(_loaded_transposed, hbm.d_out)
        self.q: nl.NkiTensor = part(loaded, hbm.q)
        if hbm.q_ids is not None:
            self.ids = self.load_ids(
                hbm.q_ids, hbm.q.shape[1], lambda ids: _loaded_rows(ids.expand_dim(2))
            )

    def prepare(self, factor: float = 1.0) -> None:
        """Make what isn't loaded, for scores that will still lack this `factor`."""
        if self.q is not None and self.q_t is None:
            self.q_t = self.transposed(self.q)
            self.d_out_t = None if self.d_out is None else self.transposed(self.d_out)
        self.rows = RowTerms(self.lse, factor, self.given_row_sums is not None or self.out is None)
        if self.out is not None:
            delta = new_rows(self.heads.size, self.tokens.size, 1)
            self.rows.find_delta(delta, self.out, self.d_out, self.tokens.size)
            self.rows.correct(self.given_row_sums, self.d_lse, self.d_out.dtype)


@dataclass(eq=False)
class Keys(Stack):
    """Keys are loaded once for each few blocks of queries that see them."""

    is_first: bool  # If not, their sums so far wait in HBM.
    is_last: bool
    dk: nl.NkiTensor = None  # those sums
    dv: nl.NkiTensor = None
    dk_psum: nl.NkiTensor = None  # what this time adds to them: a tile for each 128 of the dim
    dv_psum: nl.NkiTensor = None
    codes: nl.NkiTensor = None

    def load(self, hbm: BackwardInputs, transpose_v: bool) -> None:
        self.k_t = _loaded_transposed(self.of(hbm.k)) if hbm.mask is None else None
        self.v = self.v_t = None
        if hbm.v is not None:
            self.v_t = (
                loaded(self.of(hbm.v, 2)) if transpose_v else _loaded_transposed(self.of(hbm.v))
            )
            self.v = loaded(self.of(hbm.v)) if self.v_t is None else None
        self.k = loaded(self.of(hbm.k))
        if hbm.k_ids is not None:
            rows = min(TILE, hbm.q.shape[2])
            self.ids = self.load_ids(hbm.k_ids, hbm.k.shape[1], lambda ids: repeated(ids, rows))

    def prepare(self, is_masked: bool) -> None:
        """Make the transposes that weren't loaded. Under a mask, first zero what isn't finite in K.

        A hidden key's p of 0 would still carry its NaN into dq. A NaN in a key that is seen has
        reached `out` and `lse`, and comes back from there.
        """
        for k in occupied(self.k, self.tokens.size) if is_masked else ():
            is_finite = new_tile(k.shape, nl.uint8)
            nisa.tensor_scalar(
                dst=is_finite, data=k, op0=nl.multiply, operand0=0.0, op1=nl.equal, operand1=0.0
            )
            fill_where_zero(k, is_finite, 0.0)
        if self.k_t is None:
            self.k_t = self.transposed(self.k)
        if self.v is not None:
            self.v_t = self.transposed(self.v)


def zeroed(tile: nl.NkiTensor) -> nl.NkiTensor:
    """The tile, filled with zeros by the engine that has least to do."""
    nisa.memset(dst=tile, value=0.0, engine=nisa.engine.gpsimd)
    return tile


def in_hbm(shape: tuple[int, ...], dtype: str = nl.float32) -> nl.NkiTensor:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.shared_hbm)


def flat_tiles(hbm: nl.NkiTensor, columns: int = BANK) -> Iterator[nl.NkiTensor]:
    """All elements of a tensor, as views of up to 128 rows of so many columns."""
    flat = hbm.reshape((hbm.size,))
    whole = hbm.size // TILE * TILE
    for part in (*spans(0, whole, TILE * columns), *spans(whole, hbm.size, TILE)):
        rows = min(part.size, TILE)
        yield flat[part.slice].reshape_dim(0, (rows, part.size // rows))


def store_zeros(matrices_hbm: nl.NkiTensor) -> None:
    heads, rows, columns = matrices_hbm.shape
    store_stack(matrices_hbm, zeroed(new_stack(heads, rows, columns, matrices_hbm.dtype)))


def converted(stack: nl.NkiTensor, rows: int, dtype: str) -> nl.NkiTensor:
    """A stack of so many `rows` in this dtype: itself, or a copy."""
    if stack.dtype == dtype:
        return stack
    result = new_stack(stack.shape[1], rows, stack.shape[3], dtype)
    copy_block(result, stack, rows, stack.shape[3], "scalar")
    return result


def added(
    a: nl.NkiTensor,
    b: nl.NkiTensor,
    rows: int,
    dtype: str = nl.float32,
    engine: Any = nisa.engine.unknown,
) -> nl.NkiTensor:
    """The sum of two stacks of so many `rows`. It takes the place of `a`, if that has the dtype."""
    result = a if a.dtype == dtype else new_stack(a.shape[1], rows, a.shape[3], dtype)
    for sums, left, right in zip(*(occupied(x, rows) for x in (result, a, b)), strict=True):
        nisa.tensor_tensor(dst=sums, data1=left, data2=right, op=nl.add, engine=engine)
    return result


def loaded(*parts_hbm: nl.NkiTensor) -> nl.NkiTensor:
    """A fresh stack that holds the heads of some (heads, rows, columns) views of HBM."""
    _, rows, columns = parts_hbm[0].shape
    return _filled(load_stack, parts_hbm, rows, columns)


def _filled(load: Callable, parts_hbm: Sequence, rows: int, columns: int) -> nl.NkiTensor:
    *firsts, heads = accumulate((part.shape[0] for part in parts_hbm), initial=0)
    stack = new_stack(heads, rows, columns, parts_hbm[0].dtype)
    for first, part_hbm in zip(firsts, parts_hbm, strict=True):
        load(stack[:, first:], part_hbm)
    return stack


def repeated(row_hbm: nl.NkiTensor, rows: int) -> nl.NkiTensor:
    """A fresh float32 tile with a (1, columns) view of HBM in each of its rows."""
    tile = new_tile((rows, row_hbm.shape[1]))
    broadcast_row(tile, row_hbm)
    return tile


def new_rows(heads: int, rows: int, columns: int) -> nl.NkiTensor:
    """A float32 stack of a few numbers a row, zero past a ragged end so that it is used whole."""
    stack = new_tile((min(rows, TILE), heads, ceil_div(rows, TILE), columns))
    return zeroed(stack) if rows > TILE and rows % TILE else stack


def _loaded_rows(rows_hbm: nl.NkiTensor) -> nl.NkiTensor:
    stack = new_rows(*rows_hbm.shape)
    load_stack(stack, rows_hbm)
    return stack


def _loaded_transposed(*parts_hbm: nl.NkiTensor) -> nl.NkiTensor | None:
    """None where the DMA can't transpose."""
    if not can_dma_transpose(parts_hbm[0].dtype):
        return None
    _, rows, columns = parts_hbm[0].shape
    return _filled(_load_transposed, parts_hbm, columns, rows)


def _load_transposed(stack: nl.NkiTensor, matrices_hbm: nl.NkiTensor) -> None:
    heads, rows, columns = matrices_hbm.shape
    if heads > 1 and columns <= TILE and rows % 16 == 0 and matrices_hbm.is_contiguous():
        # Such heads are whole, and lie end to end both in HBM and in the stack: one long run.
        load_block_transposed(
            stack.flatten_dims(1, 3).expand_dim(1), matrices_hbm.flatten_dims(0, 1)
        )
    else:
        load_stack_transposed(stack, matrices_hbm)
