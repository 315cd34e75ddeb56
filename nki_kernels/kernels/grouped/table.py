"""The table of blocks: which rows of which group each step takes, worked out on the device.

A group is cut into *full* blocks of the tallest height, and a last block of the least height that
holds the rest. The table lists the full blocks, and then the last ones from tall to short:

    for each pass, tallest first:                               unrolled
        for as many iterations as its blocks need:              a run-time loop
            body(the next `unroll` blocks of the table)

So the work follows the sizes to within a tile for each group, and a small group reads its weights
once. A short block can run as a taller one, so those of the next pass fill up a pass's last
iteration. Only the very last iteration may have empty blocks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import nki.isa as nisa
import nki.language as nl

from ..branches import repeat
from ..matmul.partition import Block
from ..tiles import TILE, Span, broadcast_row, ceil_div, new_tile, span, spans
from .groups import Groups, combined, computed, integers, quotients, running_sums
from .schedule import Pass

GROUP, START, STOP, FIRST = FIELDS = range(4)
"""A block's entry: its group, or -1 if it is empty; the group's rows; and its own first row."""
EVEN = "even groups need, that hold all the rows"
"""What a profile assumes if it can't know the sizes."""
AnyPass = TypeVar("AnyPass", bound=Pass)


@dataclass(frozen=True, kw_only=True)
class GroupBlock(Block):
    """A block whose matrix and rows are data. `item` only tells it from those of its iteration."""

    entry: nl.NkiTensor
    """(128, fields), the same in every partition."""
    group: Any
    """A run-time scalar, which is 0 for an empty block."""
    group_or_none: Any
    """The same, but out of bounds for a block that loads no matrix, such as an empty one."""
    row_ids: nl.NkiTensor
    """(128, tiles) uint32. Those past the group's end are out of bounds, so a DMA skips them."""

    def items_of(self, tensor: nl.NkiTensor) -> Span:
        return span(self.item, self.item + 1)

    def matrices_of(self, tensor: nl.NkiTensor) -> nl.NkiTensor:
        """Of a tensor with one matrix for each group, or one for all."""
        return tensor[nl.ds(self.group, 1)] if tensor.shape[0] > 1 else tensor


Body = Callable[[AnyPass, list[GroupBlock]], None]


class BlockTable(Generic[AnyPass]):
    """The blocks of the groups that have rows, or of those whose size passes a test.

    `choice` is such a test: `nl.greater` or `nl.less_equal`, and a bound.
    """

    def __init__(
        self, groups: Groups, passes: Sequence[AnyPass], choice: tuple[Any, int] | None = None
    ) -> None:
        self.groups, self.passes, self.tallest = groups, passes, passes[0].height
        listed = min(groups.rows, groups.count) if choice is None else groups.count
        slots = groups.rows // self.tallest + listed + max(each.unroll for each in passes)
        self.entries = nl.ndarray((slots, len(FIELDS)), dtype=nl.float32, buffer=nl.private_hbm)
        self._choice = choice or (nl.greater, 0)
        self._place_blocks()
        for some in spans(0, slots, TILE):
            nisa.dma_copy(dst=self.entries[some.slice], src=self._entries(some)[0 : some.size])

    def for_each(self, body: Body[AnyPass]) -> None:
        """Give `body` every block, an iteration's at a time. It allocates its own buffers."""
        self._run(body, _zero(), 0)

    def for_each_last(self, body: Body[AnyPass]) -> None:
        """The same for only the last block of each group."""
        self._run(body, _total(self._full_ends), self._if_even(self.tallest + 1))

    def for_each_full(self, body: Body[AnyPass]) -> None:
        """The same for the others, one at a time: each group's from its last to its first."""

        def iteration(slot: Any) -> None:
            body(self.passes[0], self._blocks(slot, self.tallest))

        count = nisa.scalar_load(integers(_total(self._full_ends)))
        repeat(count, iteration, self._if_even(self.tallest + 1), EVEN)

    def _run(self, body: Body[AnyPass], begin: nl.NkiTensor, if_even: int) -> None:
        """From the slot `begin` on, which under even groups is `if_even`."""

        def iteration(each: AnyPass, first_slot: Any, turn: Any) -> None:
            body(each, self._blocks(first_slot + turn * each.unroll, each.height, each.unroll))

        for each, first_slot, count in list(self._loops(begin)):
            assumed = (
                max(self._if_even(each.height) - if_even, 0) + self._spare(each)
            ) // each.unroll
            if_even += assumed * each.unroll
            repeat(count, partial(iteration, each, first_slot), assumed, EVEN)

    def _loops(self, begin: nl.NkiTensor) -> Iterator[tuple[AnyPass, Any, Any]]:
        """Each pass with its first slot and its iterations."""
        for each in self.passes:
            spare = self._spare(each)
            waiting = computed(self._ends[each.height], nl.subtract, begin, nl.maximum, 0)
            count = quotients(computed(waiting, nl.add, spare) if spare else waiting, each.unroll)
            yield each, nisa.scalar_load(integers(begin)), nisa.scalar_load(integers(count))
            begin = computed(count, nl.multiply, each.unroll, nl.add, begin)

    def _spare(self, each: AnyPass) -> int:
        """What a pass's last iteration may lack. Only the last pass of a height takes its rest."""
        last = [other for other in self.passes if other.height == each.height][-1]
        return each.unroll - 1 if each is last else int(each.slack * each.unroll)

    def _if_even(self, height: int) -> int:
        """For a profile: how many blocks of even groups are full, or need at least this height."""
        used = min(self.groups.count, self.groups.rows)
        size, (test, bound) = ceil_div(self.groups.rows, used), self._choice
        full, rest = divmod(size - 1, self.tallest)
        needed = min(each.height for each in self.passes if each.height > rest)
        return used * (full + (needed >= height)) * ((size > bound) == (test is nl.greater))

    def _place_blocks(self) -> None:
        chosen = computed(self.groups.sizes, *self._choice)
        before_last = computed(self.groups.sizes, nl.subtract, 1, nl.maximum, 0)
        self._full = combined(quotients(before_last, self.tallest), nl.multiply, chosen)
        self._full_ends = running_sums(self._full)
        self._last_slots, self._ends = self._place_last_blocks(chosen)

    def _place_last_blocks(self, chosen: nl.NkiTensor) -> tuple[nl.NkiTensor, dict[int, Any]]:
        """1 + the slot of each group's last block, or 0; and where each height's slots end."""
        rest = combined(self.groups.sizes, nl.subtract, self._rows_of(self._full))
        heights = list(dict.fromkeys(each.height for each in self.passes))
        sums, slots, ends = self._full_ends, computed(chosen, nl.multiply, 0), {}
        for height, shorter in zip(heights, [*heights[1:], -1], strict=True):
            fits = computed(rest, nl.less_equal, height)
            nisa.scalar_tensor_tensor(fits, rest, nl.greater, shorter, nl.multiply, fits)
            fits = combined(fits, nl.multiply, chosen)
            sums = running_sums(fits, sums[:, self.groups.count - 1 :])
            slots = combined(slots, nl.add, combined(sums, nl.multiply, fits))
            ends[height] = _total(sums)
        return slots, ends

    def _entries(self, slots: Span) -> nl.NkiTensor:
        """A slot for each partition, which looks along its row for the one group that has it."""
        slot = _counting([[0, 1]], slots.start + 1, 1)
        is_last = computed(self._last_slots, nl.equal, slot)
        later = computed(self._full_ends, nl.subtract, slot)  # the group's full blocks after this
        is_full = combined(later, nl.less, self._full)
        nisa.scalar_tensor_tensor(is_full, later, nl.greater_equal, 0, nl.multiply, is_full)
        is_mine = combined(is_last, nl.add, is_full)
        above = combined(is_last, nl.multiply, self._full)  # the group's blocks above this one
        above = combined(above, nl.add, combined(is_full, nl.multiply, later))
        fields = {
            GROUP: _counting([[1, self.groups.count]], 1, 0),
            START: self.groups.starts,
            STOP: self.groups.stops,
            FIRST: combined(self.groups.starts, nl.add, self._rows_of(above)),
        }
        entries = new_tile((TILE, len(FIELDS)))
        for field, values in fields.items():
            mine = combined(values, nl.multiply, is_mine)
            nisa.tensor_reduce(dst=entries[:, field : field + 1], op=nl.add, data=mine, axis=1)
        nisa.tensor_scalar(entries[:, 0:1], entries[:, 0:1], nl.subtract, 1)
        return entries

    def _rows_of(self, blocks: nl.NkiTensor) -> nl.NkiTensor:
        return computed(blocks, nl.multiply, self.tallest)

    def _blocks(self, first_slot: Any, height: int, count: int = 1) -> list[GroupBlock]:
        loaded = new_tile((TILE, count * len(FIELDS)))
        broadcast_row(loaded, self.entries[nl.ds(first_slot, count)].reshape((1, loaded.shape[1])))
        entries = loaded.reshape_dim(1, (count, len(FIELDS)))
        groups = integers(computed(entries[0:1, :, GROUP], nl.maximum, 0))
        or_none = integers(self._to_load(entries[0:1, :, GROUP]))
        row_ids = self._row_ids(entries, height)
        return [
            GroupBlock(
                batch=(count,),
                item=index,
                rows=span(0, height),
                columns=span(0, 0),
                entry=entries[:, index],
                group=nisa.scalar_load(groups[:, index : index + 1]),
                group_or_none=nisa.scalar_load(or_none[:, index : index + 1]),
                row_ids=row_ids[:, index],
            )
            for index in range(count)
        ]

    def _to_load(self, groups: nl.NkiTensor) -> nl.NkiTensor:
        """From a row with the groups of an iteration's blocks, their `group_or_none`."""
        return groups

    def _row_ids(self, entries: nl.NkiTensor, height: int) -> nl.NkiTensor:
        """(128, blocks, tiles). For all blocks at once, as the first one has to wait for it."""
        offsets = row_offsets(height).expand_dim(1).broadcast(1, entries.shape[1])
        first, stop = (
            entries[:, :, field : field + 1].broadcast(2, offsets.shape[2])
            for field in (FIRST, STOP)
        )
        return ids_below(combined(offsets, nl.add, first), stop, self.groups.rows)


def ids_below(rows: nl.NkiTensor, stop: nl.NkiTensor, bound: int) -> nl.NkiTensor:
    """Numbers of rows as uint32, where those from `stop` on are `bound` or more."""
    is_past, ids = combined(rows, nl.greater_equal, stop), new_tile(rows.shape, nl.uint32)
    nisa.scalar_tensor_tensor(ids, is_past, nl.multiply, bound, nl.maximum, rows)
    return ids


def field_of(entry: nl.NkiTensor, field: int) -> nl.NkiTensor:
    return entry[:, field : field + 1]


def row_offsets(height: int) -> nl.NkiTensor:
    """(128, tiles): the number of each row of a block."""
    return _counting([[TILE, ceil_div(height, TILE)]], 0, 1)


def _counting(pattern: list[list[int]], first: int, per_partition: int) -> nl.NkiTensor:
    numbers = new_tile((TILE, pattern[0][1]))
    nisa.iota(dst=numbers, pattern=pattern, offset=first, channel_multiplier=per_partition)
    return numbers


def _total(sums: nl.NkiTensor) -> nl.NkiTensor:
    return sums[0:1, sums.shape[1] - 1 :]


def _zero() -> nl.NkiTensor:
    zero = new_tile((1, 1))
    nisa.memset(dst=zero, value=0.0)
    return zero
