"""The gradient of the bias: that of the scores, summed over the axes that the bias lacks."""

from __future__ import annotations

from itertools import groupby, product
from typing import NamedTuple

import nki.isa as nisa
import nki.language as nl

from ..spans import Span, span, spans
from ..tiles import (
    block_matmul,
    copy_tile,
    new_accumulator,
    new_block,
    new_stack,
    occupied,
    store_stack,
)
from .backward_blocks import BackwardInputs, added, converted, in_hbm, loaded, store_zeros
from .backward_records import BackwardLaunch
from .backward_schedule import BackwardStep, Schedule
from .scores import part_of


class Place(NamedTuple):
    """A block of the bias."""

    batch: int
    head: int
    queries: Span
    keys: Span


class BiasGradient:
    """Steps in a row that share a place sum on chip. A sum that is not final waits in HBM.

    If both cores have terms of one place, each has a copy of dbias, and the host has the two added.
    So `result` has the bias's shape after an axis of those copies.
    """

    def __init__(self, hbm: BackwardInputs, launch: BackwardLaunch, schedule: Schedule) -> None:
        self.shape, self.heads = tuple(hbm.bias.shape), hbm.q.shape[1]
        is_broadcast = self.shape != (*hbm.q.shape[:3], hbm.k.shape[2])
        copies = launch.sharing.copies
        self.result = in_hbm((copies, *self.shape), launch.dbias_dtype or nl.float32)
        self.mine = self.waiting = self.result[nl.program_id(0) % copies]
        if is_broadcast and launch.dbias_dtype != nl.float32:
            self.waiting = in_hbm((copies, *self.shape))[nl.program_id(0) % copies]
        self.run_ends = {list(run)[-1] for _, run in groupby(schedule.steps, self._place_of)}
        self.last_step = {self._place_of(step): step for step in schedule.steps}
        self.begun: set[Place] = set()
        self.sum: nl.NkiTensor = None
        if copies > 1:
            heads = range(self.shape[0]), range(self.shape[1])
            rows: list[tuple] = list(product(*heads, spans(0, self.shape[2], launch.query_block)))
        else:
            rows = [
                self._rows_of(head, queries.tokens)
                for queries in schedule.queries
                for head in range(queries.heads.start, queries.heads.stop)
            ]
        columns = spans(0, self.shape[3], launch.block)
        places = (Place._make((*row, keys)) for row in dict.fromkeys(rows) for keys in columns)
        self.blanks = [place for place in places if place not in self.last_step]
        """This core's places that no step has. One is zeroed with each step."""

    def add(self, step: BackwardStep) -> None:
        place, rows = self._place_of(step), step.queries.tokens.size
        term = step.dbias[:, :, 0 : step.keys.tokens.size].expand_dim(1)
        if place.keys.size < step.keys.tokens.size:
            term = _sum_of_columns(term, rows)
        if place.queries.size < rows:
            term = _sum_of_rows(term, rows)
        if self.sum is None and place in self.begun:
            self.sum = loaded(_at(self.waiting, place))
        self.begun.add(place)
        target = _at(self.mine if self.last_step[place] is step else self.waiting, place)
        if self.sum is not None:
            term = added(self.sum, term, place.queries.size, target.dtype, nisa.engine.gpsimd)
        self.sum = None if step in self.run_ends else term
        if step in self.run_ends:
            if target.dtype != nl.float32:  # The DMA widens at no cost.
                term = converted(term, place.queries.size, target.dtype)
            store_stack(target, term)
        if self.blanks:
            store_zeros(_at(self.mine, self.blanks.pop()))

    def finish(self) -> nl.NkiTensor:
        for place in self.blanks:
            store_zeros(_at(self.mine, place))
        return self.result

    def _place_of(self, step: BackwardStep) -> Place:
        rows = self._rows_of(step.queries.heads.start + step.q_head, step.queries.tokens)
        return Place(*rows, step.keys.tokens if self.shape[3] > 1 else span(0, 1))

    def _rows_of(self, head: int, queries: Span) -> tuple[int, int, Span]:
        batch, head = divmod(head, self.heads)
        queries = queries if self.shape[2] > 1 else span(0, 1)
        return batch % self.shape[0], head % self.shape[1], queries


def _at(hbm: nl.NkiTensor, place: Place) -> nl.NkiTensor:
    return part_of(hbm, *place).expand_dim(0)


def _sum_of_columns(stack: nl.NkiTensor, rows: int) -> nl.NkiTensor:
    result = new_stack(1, rows, 1, nl.float32)
    for sums, terms in zip(occupied(result, rows), occupied(stack, rows), strict=True):
        nisa.tensor_reduce(dst=sums, op=nl.add, data=terms, axis=3, keepdims=True)
    return result


def _sum_of_rows(stack: nl.NkiTensor, rows: int) -> nl.NkiTensor:
    ones, sums_psum = new_block(rows, 1, stack.dtype), new_accumulator(1, stack.shape[3])
    nisa.memset(dst=ones, value=1.0, engine=nisa.engine.gpsimd)
    block_matmul(sums_psum, ones, stack[:, 0], rows, accumulate=None)
    result = new_stack(1, 1, stack.shape[3], nl.float32)
    copy_tile(result[:, 0, 0, :], sums_psum)
    return result
