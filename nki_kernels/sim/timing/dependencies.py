"""What each instruction must wait for: the data that it reads, and the space that it writes."""

import heapq
from collections import deque
from dataclasses import dataclass, field
from typing import TypeAlias

from ...chips import PSUM_BANK_BYTES, PSUM_BANKS, Chip
from ..memory import Allocation, Region
from ..names import HBM, PSUM, SBUF
from ..trace import Instruction, Program

Users: TypeAlias = dict[str, int]
"""By queue, the last instruction that used something. Queues keep their order, so that will do."""


@dataclass
class Graph:
    """For each instruction of one core."""

    queues: list[str] = field(default_factory=list)
    waits: list[set[int]] = field(default_factory=list)
    banks: list[tuple[int, ...]] = field(default_factory=list)
    """The PSUM banks that it touches, if it runs on the vector or scalar engine."""


def queue_of(instruction: Instruction) -> str:
    """Each engine has one queue. DMA has three, so that a waiting store holds up no load."""
    if instruction.engine != "dma":
        return instruction.engine
    if instruction.writes[0].buffer in HBM:
        return "dma store"
    return "dma load" if instruction.reads[0].buffer in HBM else "dma on chip"


class _Allocator:
    """Gives a new tile the space that has been dead longest, as a compiler would try to."""

    def __init__(self, chip: Chip) -> None:
        self.users: dict[Allocation, Users] = {}
        self.inherited: dict[Allocation, list[int]] = {}
        """What a tile's first writes wait for: the last uses of the tiles that were there."""
        self.banks: dict[Allocation, list[int]] = {}
        self._live: list[tuple[int, int, Allocation]] = []
        self._free_banks: deque[tuple[int, Users]] = deque((b, {}) for b in range(PSUM_BANKS))
        self._free_bytes: deque[tuple[int, Users]] = deque([(chip.sbuf_bytes, {})])
        self._spilled = 0

    def admit(self, tile: Allocation) -> None:
        while self._live and self._live[0][0] < tile.first:
            self._release(heapq.heappop(self._live)[2])
        heapq.heappush(self._live, (tile.last, len(self.inherited), tile))
        self.users[tile] = {}
        if tile.buffer is PSUM:
            taken = [self._free_banks.popleft() for _ in range(tile.banks)]
            self.banks[tile] = [bank for bank, _ in taken]
        else:
            taken = self._take_bytes(tile.nbytes)
        self.inherited[tile] = [index for _, users in taken for index in users.values()]

    def _take_bytes(self, needed: int) -> list[tuple[int, Users]]:
        taken = []
        while needed > 0 and self._free_bytes:
            taken.append(self._free_bytes.popleft())
            needed -= taken[-1][0]
        if needed < 0:
            self._free_bytes.appendleft((-needed, taken[-1][1]))
        self._spilled += max(needed, 0)
        return taken

    def _release(self, tile: Allocation) -> None:
        users = self.users.pop(tile)
        if tile.buffer is PSUM:
            self._free_banks.extend((bank, users) for bank in self.banks[tile])
            return
        repaid = min(self._spilled, tile.nbytes)
        self._spilled -= repaid
        if repaid < tile.nbytes:
            self._free_bytes.append((tile.nbytes - repaid, users))

    def banks_of(self, region: Region) -> list[int]:
        first, last = region.low // PSUM_BANK_BYTES, (region.high - 1) // PSUM_BANK_BYTES + 1
        return self.banks[region.home][first:last] if region.home else list(range(first, last))


def dependencies(program: Program, chip: Chip) -> Graph:
    graph, allocator = Graph(), _Allocator(chip)
    arrivals = deque(tile for tile in program.tiles if not tile.address)
    writer: dict[Region, int] = {}
    users: dict[Region, Users] = {}
    stores: dict[Allocation | None, list[tuple[int, int, int]]] = {}
    for index, instruction in enumerate(program.instructions):
        while arrivals and arrivals[0].first == index:
            allocator.admit(arrivals.popleft())
        queue = queue_of(instruction)
        waits: set[int] = set()
        banks: list[int] = []
        for region in instruction.reads:
            if region.buffer in HBM:
                waits.update(_last_store(stores.get(region.home, []), region))
            else:
                waits.update([writer[r] for r in (region, *region.overlaps) if r in writer])
        for region in instruction.writes:
            if region.buffer in HBM:
                stores.setdefault(region.home, []).append((region.low, region.high, index))
                continue
            for other in (region, *region.overlaps):
                if other in users:
                    waits.update(users[other].values())
            if region.home and region not in writer:
                waits.update(allocator.inherited[region.home])
            writer[region], users[region] = index, {}
        for region in instruction.reads + instruction.writes:
            if region.buffer is SBUF or region.buffer is PSUM:
                users.setdefault(region, {})[queue] = index
                if region.home:
                    allocator.users[region.home][queue] = index
                if region.buffer is PSUM and queue != "tensor":
                    banks += allocator.banks_of(region)
        graph.queues.append(queue)
        graph.waits.append(waits)
        graph.banks.append(tuple(banks))
    return graph


def _last_store(stores: list[tuple[int, int, int]], region: Region) -> list[int]:
    """The latest store that may have written part of the region, if there is one."""
    for low, high, index in reversed(stores):
        if low < region.high and region.low < high:
            return [index]
    return []
