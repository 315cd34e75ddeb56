"""Decode of a ragged batch: the cores walk along a list of the pieces that hold keys in use.

    sequence    0     1  2           3          Core 0 walks from the left, and core 1 from the
    pieces      a  b  c  d  e  f  g  h          right, each over half. They meet in at most one
    core        0  0  0  0  1  1  1  1          sequence, whose two states they merge at the end.

A *turn* is some pieces in one unrolled pipeline. After the first, turns are iterations of run-time
loops, one loop for each size of turn. A turn works out on chip whose pieces it has. Those past the
core's share are empty: they load nothing, see nothing, and pass the state on.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import nki.isa as nisa
import nki.language as nl

from ..pieces import Piece
from ..spans import TILE, ceil_div, span, spans
from ..tiles import copy_tile, new_accumulator, new_tile, softmax
from .decode_results import Results
from .decode_schedule import query_blocks
from .decode_steps import KeyRanges, Lengths, State, Step, first_read
from .indices import (
    add_multiple,
    as_integers,
    clamp,
    combined,
    count_from,
    filled,
    floor_divide,
    mapped,
)
from .records import DecodeLaunch

SEQUENCE, STOP, START, FIRST_SLOT, BEGIN, COUNT = FIELDS = range(6)
"""Of a sequence. This core meets `COUNT` pieces of it, from number `BEGIN` and `FIRST_SLOT` on."""


class Walk:
    def __init__(self, lengths: Lengths, rows: int, launch: DecodeLaunch, has_sinks: bool) -> None:
        assert launch.turns is not None
        self.launch, self.turns, self.batch = launch, launch.turns, lengths.lengths.size
        self.piece = Piece(0, launch.plan.keys // launch.plan.run, launch.plan.run)
        self.is_backward = nl.program_id(0) == 1
        self.ones = filled((self.batch, TILE), 1.0)
        self.fields = self._list_sequences(lengths, has_sinks)
        total, cores = self._column_sums(self.fields[:, COUNT : COUNT + 1]), nl.num_programs(0)
        share = self.longer_share = floor_divide(mapped(total, nl.add, cores - 1), cores)
        if self.is_backward:
            share = combined(total, nl.subtract, share)
        self.share = share[0 : self.batch]
        self.blocks = list(query_blocks(1, rows, launch))
        self.states = [_blank_state(each.rows.size, launch.cache.v.dim) for each in self.blocks]

    def run(self, pipeline: Callable[[list[Step]], None], results: Results) -> None:
        def turn(size: int, firsts: nl.NkiTensor, index: object) -> None:
            first = new_tile((TILE, 1))
            copy_tile(first, firsts[:, nl.ds(index, 1)])
            pipeline(self._steps(size, first))

        steps, loops = self._steps(self.turns.first, 0), self._loops()
        pipeline(steps)
        if not self.is_backward:  # A sequence with pieces gets a negative number.
            count, sequence = (self.fields[:, each : each + 1] for each in (COUNT, SEQUENCE))
            results.store_empty(mapped(count, nl.multiply, -TILE, nl.add, sequence))
        for size, firsts, count in loops:
            nl.fori_loop(0, nisa.scalar_load(count), partial(turn, size, firsts))
        if nl.num_programs(0) > 1:
            self._meet(steps[self.turns.first - 1 :: self.turns.first], results)

    def _list_sequences(self, lengths: Lengths, has_sinks: bool) -> nl.NkiTensor:
        """(batch, fields). Padding has no piece, nor has an empty sequence, but for its sinks."""
        keys, capacity = self.launch.plan.keys, self.launch.cache.capacity
        stop, start = lengths.in_slots(as_columns=True)
        sequence, first = count_from(0, self.batch), first_read(stop, start, capacity, self.launch)
        is_real = mapped(sequence, nl.less, lengths.extent[0 : self.batch, 1:2])
        slots = mapped(stop, nl.minimum, capacity, nl.subtract, first)
        count = floor_divide(mapped(slots, nl.maximum, int(has_sinks), nl.add, keys - 1), keys)
        count = mapped(count, nl.minimum, self.turns.most_pieces, nl.multiply, is_real)
        if self.is_backward:
            first = mapped(add_multiple(count, keys, first), nl.subtract, keys)
        begin = self._sums_of_earlier(count)
        fields = filled((self.batch, len(FIELDS)), 0.0)
        for field, column in enumerate((sequence, stop, start, first, begin, count)):
            if column is not None:
                copy_tile(fields[:, field : field + 1], column)
        return fields

    def _steps(self, size: int, first: nl.NkiTensor | int) -> list[Step]:
        """For so many pieces from number `first` on, one block of queries after the other."""
        keys, numbers = self.launch.plan.keys, new_tile((TILE, size))
        nisa.iota(dst=numbers, pattern=[[1, size]], offset=0)
        numbers = mapped(numbers, nl.add, first)
        own = self._fields_of(numbers[0 : self.batch])
        place = combined(numbers, nl.subtract, own[:, BEGIN])
        slot = add_multiple(place, -keys if self.is_backward else keys, own[:, FIRST_SLOT])
        # The last piece of a cache reaches back, and hides what the piece before it has.
        origin = clamp(slot, self.launch.cache.capacity - keys)
        start = combined(own[:, START], nl.maximum, slot)
        ranges = KeyRanges(own[:, STOP], start, origin, self.launch)
        continues = mapped(place, nl.greater, 0, dtype=nl.uint8)
        source = as_integers(own[0:1, SEQUENCE], nl.int32)
        remaining = combined(own[0:1, COUNT], nl.subtract, place[0:1])
        unless_last = mapped(remaining, nl.equal, 1, nl.subtract, 1)
        target = add_multiple(unless_last, TILE, own[0:1, SEQUENCE], nl.int32)
        steps: list[Step] = []
        for block, state in zip(self.blocks, self.states, strict=True):
            for each in spans(0, size, 1):
                step = Step(queries=block, keys=self.piece, ranges=ranges, columns=each)
                step.previous, step.stores = steps[-1] if each.start else state, True
                step.sequence = own[:, SEQUENCE, each.slice]
                step.continues = continues[:, each.slice]
                step.source, step.target = source[:, each.slice], target[:, each.slice]
                steps.append(step)
            steps[-1].carried = state
        return steps

    def _fields_of(self, numbers: nl.NkiTensor) -> nl.NkiTensor:
        """(128, fields, pieces): those of each piece's sequence, or zeros for an empty piece."""
        begin, count = (self.fields[:, each : each + 1] for each in (BEGIN, COUNT))
        end = mapped(begin, nl.add, count, nl.minimum, self.share)
        has_piece = combined(
            mapped(numbers, nl.greater_equal, begin), nl.multiply, mapped(numbers, nl.less, end)
        )
        spread = self.fields.expand_dim(2).broadcast(2, numbers.shape[1])
        chosen = combined(spread, nl.multiply, has_piece.expand_dim(1).broadcast(1, len(FIELDS)))
        return self._column_sums(chosen.flatten_dims(1, 2)).reshape_dim(1, chosen.shape[1:])

    def _loops(self) -> list[tuple[int, nl.NkiTensor, nl.NkiTensor]]:
        """For each size of turn: each iteration's first piece, and the number of iterations."""
        sizes, loops = self.turns.later, []
        if not sizes:
            return []
        done = filled((TILE, 1), float(self.turns.first))
        most = ceil_div(self.batch * self.turns.most_pieces, nl.num_programs(0)) - self.turns.first
        for size in sizes:
            waiting = mapped(self.longer_share, nl.subtract, done, nl.maximum, 0)
            count = floor_divide(mapped(waiting, nl.add, sizes[-1] - 1), size)
            firsts = new_tile(
                (TILE, max(1, (most + sizes[-1] - 1) // size) if size == sizes[0] else 1)
            )
            nisa.iota(dst=firsts, pattern=[[size, firsts.shape[1]]], offset=0)
            loops.append((size, mapped(firsts, nl.add, done), as_integers(count[0:1], nl.int32)))
            done = add_multiple(count, size, done)
        return loops

    def _meet(self, models: list[Step], results: Results) -> None:
        """Merge the sequence that both cores have pieces of, if there is one, and store it."""
        begin, count = (self.fields[:, each : each + 1] for each in (BEGIN, COUNT))
        is_cut = mapped(begin, nl.add, count, nl.greater, self.share)
        is_cut = mapped(begin, nl.less, self.share, nl.multiply, is_cut)
        named = self._column_sums(mapped(self.fields[:, 0:1], nl.add, 1, nl.multiply, is_cut))
        target, steps = mapped(named[0:1], nl.subtract, 1, dtype=nl.int32), []
        for index, (model, state) in enumerate(zip(models, self.states, strict=True)):
            step = Step(
                queries=model.queries, keys=model.keys, ranges=model.ranges, columns=span(0, 1)
            )
            step.neg_max, step.sums, step.sinks, step.target = (
                state.neg_max,
                state.sums,
                model.sinks,
                target,
            )
            step.swaps, step.stores = True, index % 2 == nl.program_id(0)
            step.hand_over()
            steps.append(step)
        for step in steps:
            results.finish(step)

    def _sums_of_earlier(self, column: nl.NkiTensor) -> nl.NkiTensor:
        """For each sequence, the sum over those that this core meets before it."""
        way, apart = -1 if self.is_backward else 1, new_tile((self.batch, self.batch))
        nisa.iota(dst=apart, pattern=[[way, self.batch]], offset=0, channel_multiplier=-way)
        return self._column_sums(column, mapped(apart, nl.greater, 0))

    def _column_sums(self, tile: nl.NkiTensor, weights: nl.NkiTensor | None = None) -> nl.NkiTensor:
        """Sums over the sequences, in every partition, or in one for each column of `weights`."""
        weights = self.ones if weights is None else weights
        sums_psum = new_accumulator(weights.shape[1], tile.shape[1])
        nisa.nc_matmul(dst=sums_psum, stationary=weights, moving=tile)
        sums = new_tile(sums_psum.shape)
        copy_tile(sums, sums_psum)
        return sums


def _blank_state(rows: int, v_dim: int) -> State:
    return State(filled((rows, 1), -softmax.LOWEST), filled((rows, v_dim + 1), 0.0))
