"""A table of blocks for matrices that are small enough to stay in SBUF, several at once.

Every block is one tile of rows, and the table lists them group by group. An iteration cuts its
blocks into consecutive *tracks*, each with buffers for one matrix, and they take turns:

    track 0:    A   A   A   B   B           a load is skipped if the buffers hold its matrix,
    track 1:      C   D   D   D   E         and otherwise runs during the other tracks' turns

So one loop serves groups of any size, where blocks of several heights need a loop for each.
"""

from __future__ import annotations

from collections.abc import Sequence

import nki.isa as nisa
import nki.language as nl

from ..tiles import TILE, copy_tile, new_tile
from .groups import Groups, combined, computed, quotients, running_sums
from .table import AnyPass, BlockTable, GroupBlock


class TrackTable(BlockTable[AnyPass]):
    """Each core has so many `tracks`. It takes every other block, as from any table."""

    def __init__(self, groups: Groups, passes: Sequence[AnyPass], tracks: int) -> None:
        self.tracks = tracks * nl.num_programs(0)
        super().__init__(groups, passes)

    def _place_blocks(self) -> None:
        """All count as full."""
        self._full = quotients(computed(self.groups.sizes, nl.add, TILE - 1), TILE)
        self._full_ends = running_sums(self._full)
        self._last_slots = computed(self._full, nl.multiply, 0)
        self._ends = {TILE: self._full_ends[0:1, self.groups.count - 1 :]}

    def _blocks(self, first_slot: object, height: int, count: int = 1) -> list[GroupBlock]:
        blocks, turns = super()._blocks(first_slot, height, count), self._turns(count)
        return [blocks[turns.index(turn)] for turn in range(count)]

    def _to_load(self, groups: nl.NkiTensor) -> nl.NkiTensor:
        """-1 also where the block before, in the same track, has the same group."""
        before = new_tile(groups.shape)
        if groups.shape[1] > 1:
            copy_tile(before[:, 1:], groups[:, :-1])
        for slot, turn in enumerate(self._turns(groups.shape[1])):
            if turn < self.tracks:
                nisa.memset(dst=before[:, slot : slot + 1], value=-1.0)
        loads = combined(groups, nl.not_equal, before)
        nisa.scalar_tensor_tensor(loads, groups, nl.add, 1, nl.multiply, loads)
        return computed(loads, nl.subtract, 1)

    def _turns(self, count: int) -> list[int]:
        """When each slot runs. The cores get the tracks as 0 1 1 0, which evens out a trend."""
        cores = nl.num_programs(0)
        order = [track ^ (track // cores % cores) for track in range(self.tracks)]
        return [turn for track in order for turn in range(track, count, self.tracks)]
