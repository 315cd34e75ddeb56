"""Where the tiles without an address go, and whose last uses they must wait for there."""

import heapq
from collections import deque

from ...chips import PSUM_BANK_BYTES, PSUM_BANKS, Chip
from ..memory import Allocation, Region
from ..names import PSUM
from ..trace import Program
from .events import Event, joined


class Allocator:
    """Gives a new tile the space that has been dead longest, as a compiler would try to."""

    def __init__(self, program: Program, chip: Chip, joins: list[Event]) -> None:
        self.users: dict[Allocation, list[Event]] = {}
        self.inherited: dict[Allocation, list[Event]] = {}
        """What a tile's first writes wait for: the uses of the tiles that were there."""
        self._joins = joins
        self._arrivals = deque(tile for tile in program.tiles if not tile.address)
        self._banks: dict[Allocation, list[int]] = {}
        self._live: list[tuple[int, int, Allocation]] = []
        # Where the live tiles overflow, the compiler reorders or spills until they fit.
        banks = max(PSUM_BANKS, -(-program.peak_psum_bytes // PSUM_BANK_BYTES))
        fits = program.peak_sbuf_bytes <= chip.sbuf_bytes
        room = chip.sbuf_bytes if fits else 2 * program.peak_sbuf_bytes
        self._free_banks: deque[tuple[int, list[Event]]] = deque((b, []) for b in range(banks))
        self._free_bytes: deque[tuple[int, list[Event]]] = deque([(room, [])])

    def advance(self, index: int) -> None:
        """Place the tiles whose lives have begun by this instruction."""
        while self._arrivals and self._arrivals[0].first <= index:
            self._admit(self._arrivals.popleft())

    def banks_of(self, region: Region) -> list[int]:
        first, last = region.low // PSUM_BANK_BYTES, (region.high - 1) // PSUM_BANK_BYTES + 1
        return self._banks[region.home][first:last] if region.home else list(range(first, last))

    def _admit(self, tile: Allocation) -> None:
        while self._live and self._live[0][0] < tile.first:
            self._release(heapq.heappop(self._live)[2])
        heapq.heappush(self._live, (tile.last, len(self.inherited), tile))
        self.users[tile] = []
        if tile.buffer is PSUM:
            taken = [self._free_banks.popleft() for _ in range(tile.banks)]
            self._banks[tile] = [bank for bank, _ in taken]
        else:
            taken = self._take_bytes(tile.nbytes)
        self.inherited[tile] = self._few([event for _, users in taken for event in users])

    def _take_bytes(self, needed: int) -> list[tuple[int, list[Event]]]:
        taken = []
        while needed > 0:
            taken.append(self._free_bytes.popleft())
            needed -= taken[-1][0]
        if needed < 0:
            self._free_bytes.appendleft((-needed, taken[-1][1]))
        return taken

    def _release(self, tile: Allocation) -> None:
        users = self._few(self.users.pop(tile))
        if tile.buffer is PSUM:
            self._free_banks.extend((bank, users) for bank in self._banks[tile])
        else:
            self._free_bytes.append((tile.nbytes, users))

    def _few(self, events: list[Event]) -> list[Event]:
        """Many may come to wait for these, so a long list becomes one join."""
        return events if len(events) <= 8 else [joined(events, self._joins)]
