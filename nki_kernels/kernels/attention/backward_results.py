"""dq, dk and dv in HBM, and the stages that bring them there."""

from __future__ import annotations

from typing import Protocol

import nki.isa as nisa
import nki.language as nl

from ..spans import TILE, ceil_div, span, spans
from ..tiles import alternating, core_share, new_stack, occupied, store_stack, transpose
from .backward_blocks import (
    BackwardInputs,
    Keys,
    added,
    converted,
    in_hbm,
    loaded,
    store_zeros,
    zeroed,
)
from .backward_records import BackwardLaunch
from .backward_schedule import BackwardStep, Schedule


class Stores(Protocol):
    """The stages that give a step room for its sums, and take the finished ones away."""

    def allocate_dq(self, step: BackwardStep) -> None: ...
    def store_dq(self, step: BackwardStep) -> None: ...
    def fetch_dkv(self, step: BackwardStep) -> None: ...
    def store_dkv(self, step: BackwardStep) -> None: ...


class GradientStores:
    """The results, and the float32 sums of dk and dv that wait in HBM for more queries.

    Sums are (dim, tokens) if the launch has `transposed_sums`, and else (tokens, dim).
    """

    def __init__(self, hbm: BackwardInputs, launch: BackwardLaunch) -> None:
        self.launch, self.core = launch, nl.program_id(0)
        self.token_axis = 2 if launch.transposed_sums else 1
        batch, kv_heads, keys, self.dim = hbm.k.shape
        _, heads, queries, self.v_dim = hbm.out.shape
        self.dq = in_hbm(hbm.q.shape, launch.dq_dtype)
        self.dk = in_hbm(hbm.k.shape, launch.dk_dtype)
        self.dv = in_hbm(hbm.v.shape, launch.dv_dtype)
        blocks = heads // kv_heads * ceil_div(queries, launch.query_block)
        if launch.split_queries or blocks > launch.resident:
            self.waiting = [
                in_hbm((launch.cores, batch, kv_heads, *self._shape(keys, dim)))
                for dim in (self.dim, self.v_dim)
            ]

    def allocate_dq(self, step: BackwardStep) -> None:
        """A sum of one term is rounded at once."""
        if step.opens_queries:
            queries, dtype = step.queries, self.dq.dtype if step.ends_dq else nl.float32
            dq = new_stack(queries.heads.size, *self._shape(queries.tokens.size, self.dim), dtype)
            is_covered = len(step.strips) * TILE >= queries.tokens.size
            queries.dq = dq if is_covered else zeroed(dq)

    def store_dq(self, step: BackwardStep) -> None:
        if step.closes_queries:
            _store(step.queries.of(self.dq), step.queries.dq, self.launch.transposed_sums)

    def fetch_dkv(self, step: BackwardStep) -> None:
        """Transposed sums take their one term from PSUM at the end, and others one every step."""
        is_due = step.ends_dkv if self.launch.transposed_sums else step.starts_dkv
        if is_due and step.kv_head == 0:
            step.keys.dk, step.keys.dv = self._sums_so_far(step.keys, self.core, step.ends_dkv)

    def store_dkv(self, step: BackwardStep) -> None:
        if step.ends_dkv and step.kv_head == step.keys.heads.size - 1:
            self._store_sums(step.keys, step.keys.dk, step.keys.dv)

    def finish(self, schedule: Schedule) -> tuple[nl.NkiTensor, ...]:
        """Give zeros to the queries and keys that no step has met, and return the results."""
        for queries in schedule.queries:
            if not queries.sees.size:
                store_zeros(queries.of(self.dq))
        for keys in schedule.unseen:
            self._store_sums(keys, *map(zeroed, self._sums_so_far(keys, self.core)))
        if self.launch.split_queries:
            self._join_cores()
        return self.dq, self.dk, self.dv

    def _shape(self, tokens: int, dim: int) -> tuple[int, int]:
        return (dim, tokens) if self.launch.transposed_sums else (tokens, dim)

    def _join_cores(self) -> None:
        """Add up the sums of two cores that split the queries. Each finishes half of the keys."""
        for sums in self.waiting:
            nisa.core_barrier(data=sums, cores=(0, 1))
        batch, kv_heads, length, _ = self.dk.shape
        blocks = [
            Keys(span(head, head + 1), tokens, is_first=False, is_last=True)
            for head in range(batch * kv_heads)
            for tokens in spans(0, length, self.launch.block)
        ]
        for keys in blocks[core_share(len(blocks)).slice]:
            heights = (self._shape(keys.tokens.size, dim)[0] for dim in (self.dim, self.v_dim))
            terms = self._sums_so_far(keys, 0), self._sums_so_far(keys, 1)
            self._store_sums(keys, *map(added, *terms, heights))

    def _sums_so_far(self, keys: Keys, core: int, is_one_term: bool = True) -> list[nl.NkiTensor]:
        """dk and dv. The first time they are unwritten, and if one term finishes them, rounded."""
        if not keys.is_first:
            return [loaded(part) for part in self._waiting(keys, core)]
        return [
            new_stack(
                keys.heads.size,
                *self._shape(keys.tokens.size, dim),
                result.dtype if keys.is_last and is_one_term else nl.float32,
            )
            for dim, result in ((self.dim, self.dk), (self.v_dim, self.dv))
        ]

    def _waiting(self, keys: Keys, core: int) -> list[nl.NkiTensor]:
        return [keys.of(sums[core % sums.shape[0]], self.token_axis) for sums in self.waiting]

    def _store_sums(self, keys: Keys, dk: nl.NkiTensor, dv: nl.NkiTensor) -> None:
        if keys.is_last:
            is_transposed, transpose_v = self.launch.transposed_sums, self.launch.transpose_v
            _store(keys.of(self.dk), dk, is_transposed)
            _store(keys.of(self.dv, 2 if transpose_v else 1), dv, is_transposed != transpose_v)
        else:
            for part, stack in zip(self._waiting(keys, self.core), (dk, dv), strict=True):
                store_stack(part, stack)


def _store(gradients_hbm: nl.NkiTensor, sums: nl.NkiTensor, is_transposed: bool) -> None:
    """Round finished sums, and store them or their transposes."""
    rounded = by_rows(sums, gradients_hbm.shape, gradients_hbm.dtype, is_transposed)
    store_stack(gradients_hbm, rounded)


def by_rows(sums: nl.NkiTensor, shape: tuple, dtype: str, is_transposed: bool) -> nl.NkiTensor:
    """The stack of this (heads, rows, columns) and dtype that holds sums, or their transposes."""
    heads, rows, columns = shape
    result = sums = converted(sums, columns if is_transposed else rows, dtype)
    if is_transposed:
        result = new_stack(heads, rows, columns, sums.dtype)
        for tile, part in enumerate(spans(0, columns, TILE)):
            start = 0
            for target in occupied(result[:, :, :, part.slice], rows):
                height, _, tiles, _ = target.shape
                source = sums[0 : part.size, :, tile, start : start + tiles * height]
                source = source.reshape_dim(2, (tiles, height))
                transpose(target, source, "dma", alternating, finite=True)
                start += tiles * height
    return result
