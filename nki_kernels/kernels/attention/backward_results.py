"""The backward pass's gradients in HBM, and the stages that bring them there."""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..spans import TILE, ceil_div, span, spans
from ..tiles import (
    alternating,
    block_matmul,
    copy_block,
    copy_tile,
    core_share,
    new_accumulator,
    new_block,
    new_stack,
    occupied,
    store_stack,
    transpose,
)
from .backward_blocks import Keys, Operands, Queries, loaded, zeroed
from .backward_schedule import Step
from .records import BackwardLaunch
from .scores import part_of


class Gradients:
    """dq, dk, dv and dbias, and the float32 sums of dk.T and dv.T that wait for more queries.

    A bias with all four axes gets each element of its gradient from one step. For any other,
    each core sums into a float32 copy of its own, always in the same order, and the host has the
    copies added. So dbias has the bias's shape after an axis of those parts.
    """

    def __init__(self, hbm: Operands, launch: BackwardLaunch) -> None:
        self.launch, self.core = launch, nl.program_id(0)
        batch, kv_heads, keys, self.dim = hbm.k.shape
        _, self.heads, queries, self.v_dim = hbm.out.shape
        self.dq = _in_hbm(hbm.q.shape, launch.dq_dtype)
        self.dk = _in_hbm(hbm.k.shape, launch.dk_dtype)
        self.dv = _in_hbm(hbm.v.shape, launch.dv_dtype)
        blocks = self.heads // kv_heads * ceil_div(queries, launch.block)
        if launch.split_queries or blocks > launch.resident:
            planes = (launch.cores, batch, kv_heads)
            self.waiting = [_in_hbm((*planes, dim, keys)) for dim in (self.dim, self.v_dim)]
        if launch.dbias_dtype:
            self.is_broadcast = tuple(hbm.bias.shape) != (batch, self.heads, queries, keys)
            parts = nl.num_programs(0) if self.is_broadcast else 1
            self.dbias = _in_hbm((parts, *hbm.bias.shape), launch.dbias_dtype)

    def store_dq(self, step: Step) -> None:
        if step.closes_queries:
            _store_transposed(step.queries.of(self.dq), step.queries.dq_t)

    def fetch_dkv(self, step: Step) -> None:
        if step.ends_dkv and step.kv_head == 0:
            step.keys.dk_t, step.keys.dv_t = self._sums_so_far(step.keys, self.core)

    def store_dkv(self, step: Step) -> None:
        if step.ends_dkv and step.kv_head == step.keys.heads.size - 1:
            self._store_sums(step.keys, step.keys.dk_t, step.keys.dv_t)

    def clear_dbias(self, all_queries: list[Queries]) -> None:
        """Zero what this core will add to, and what belongs to it but no step will store."""
        if self.launch.dbias_dtype and self.is_broadcast:
            self._store_zeros(self.dbias[self.core].flatten_dims(0, 2).expand_dim(0))
        elif self.launch.dbias_dtype:
            for queries in all_queries:
                for keys in span(0, queries.sees.start), span(queries.sees.stop, self.dk.shape[2]):
                    if keys.size:
                        self._store_zeros(queries.of(self.dbias[0])[:, :, keys.slice])

    def add_dbias(self, step: Step) -> None:
        """The gradient of the scores, summed over the axes that the bias lacks."""
        if not self.launch.dbias_dtype:
            return
        queries, keys = step.queries.tokens, step.keys.tokens
        batch, head = divmod(step.queries.heads.start + step.q_head, self.heads)
        mine = self.dbias[self.core % self.dbias.shape[0]]
        target = part_of(mine, batch, head, queries, keys).expand_dim(0)
        term = step.dbias[:, :, 0 : keys.size].expand_dim(1)
        if target.shape[2] < keys.size:
            term = _sum_of_columns(term, queries.size)
        if target.shape[1] < queries.size:
            term = _sum_of_rows(term, queries.size)
        if self.is_broadcast:
            term = _add(loaded(target), term, target.shape[1])
        store_stack(target, term)

    def finish(self, all_queries: list[Queries], unseen: list[Keys]) -> tuple[nl.NkiTensor, ...]:
        """Give zeros to the queries and keys that no step has met, and return the results."""
        for queries in all_queries:
            if not queries.sees.size:
                self._store_zeros(queries.of(self.dq))
        for keys in unseen:
            self._store_sums(keys, *map(zeroed, self._sums_so_far(keys, self.core)))
        if self.launch.split_queries:
            self._join_cores()
        return (self.dq, self.dk, self.dv, *([self.dbias] if self.launch.dbias_dtype else []))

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
            (dk_t, dv_t), (other_dk_t, other_dv_t) = (self._sums_so_far(keys, c) for c in (0, 1))
            self._store_sums(
                keys, _add(dk_t, other_dk_t, self.dim), _add(dv_t, other_dv_t, self.v_dim)
            )

    def _sums_so_far(self, keys: Keys, core: int) -> list[nl.NkiTensor]:
        """dk.T and dv.T. The first time they are unwritten, and if it is also the last, rounded."""
        if not keys.is_first:
            return [loaded(keys.of(sums[core % sums.shape[0]], 2)) for sums in self.waiting]
        return [
            new_stack(
                keys.heads.size, dim, keys.tokens.size, result.dtype if keys.is_last else nl.float32
            )
            for dim, result in ((self.dim, self.dk), (self.v_dim, self.dv))
        ]

    def _store_sums(self, keys: Keys, dk_t: nl.NkiTensor, dv_t: nl.NkiTensor) -> None:
        if not keys.is_last:
            for sums, stack in zip(self.waiting, (dk_t, dv_t), strict=True):
                store_stack(keys.of(sums[self.core % sums.shape[0]], 2), stack)
            return
        _store_transposed(keys.of(self.dk), dk_t)
        if self.launch.transpose_v:
            store_stack(keys.of(self.dv, 2), _rounded(dv_t, self.v_dim, self.dv.dtype))
        else:
            _store_transposed(keys.of(self.dv), dv_t)

    def _store_zeros(self, matrices_hbm: nl.NkiTensor) -> None:
        (heads, rows, columns), block = matrices_hbm.shape, self.launch.block
        zeros = zeroed(new_stack(heads, min(rows, block), min(columns, block), matrices_hbm.dtype))
        for down in spans(0, rows, block):
            for across in spans(0, columns, block):
                store_stack(matrices_hbm[:, down.slice, across.slice], zeros)


def _in_hbm(shape: tuple[int, ...], dtype: str = nl.float32) -> nl.NkiTensor:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.shared_hbm)


def _store_transposed(gradients_hbm: nl.NkiTensor, sums_t: nl.NkiTensor) -> None:
    """Round finished (dim, length) sums, and store them as (length, dim)."""
    heads, length, dim = gradients_hbm.shape
    sums_t = _rounded(sums_t, dim, gradients_hbm.dtype)
    result = new_stack(heads, length, dim, sums_t.dtype)
    for tile, dims in enumerate(spans(0, dim, TILE)):
        start = 0
        for target in occupied(result[:, :, :, dims.slice], length):
            height, _, tiles, _ = target.shape
            source = sums_t[0 : dims.size, :, tile, start : start + tiles * height]
            transpose(
                target, source.reshape_dim(2, (tiles, height)), "dma", alternating, finite=True
            )
            start += tiles * height
    store_stack(gradients_hbm, result)


def _rounded(stack: nl.NkiTensor, rows: int, dtype: str) -> nl.NkiTensor:
    if stack.dtype == dtype:
        return stack
    result = new_stack(stack.shape[1], rows, stack.shape[3], dtype)
    copy_block(result, stack, rows, stack.shape[3], "scalar")
    return result


def _add(stack: nl.NkiTensor, other: nl.NkiTensor, rows: int) -> nl.NkiTensor:
    for sums, term in zip(occupied(stack, rows), occupied(other, rows), strict=True):
        nisa.tensor_tensor(dst=sums, data1=sums, data2=term, op=nl.add)
    return stack


def _sum_of_columns(stack: nl.NkiTensor, rows: int) -> nl.NkiTensor:
    result = new_stack(1, rows, 1, nl.float32)
    for sums, terms in zip(occupied(result, rows), occupied(stack, rows), strict=True):
        nisa.tensor_reduce(dst=sums, op=nl.add, data=terms, axis=3, keepdims=True)
    return result


def _sum_of_rows(stack: nl.NkiTensor, rows: int) -> nl.NkiTensor:
    ones, sums_psum = new_block(rows, 1, nl.float32), new_accumulator(1, stack.shape[3])
    nisa.memset(dst=ones, value=1.0, engine=nisa.engine.gpsimd)
    block_matmul(sums_psum, ones, stack[:, 0], rows, accumulate=None)
    result = new_stack(1, 1, stack.shape[3], nl.float32)
    copy_tile(result[:, 0, 0, :], sums_psum)
    return result
