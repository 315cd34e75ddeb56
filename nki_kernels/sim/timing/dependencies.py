"""What each instruction must wait for: the data that it reads, and the space that it writes."""

import heapq
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import TypeAlias

from ...chips import PSUM_BANK_BYTES, PSUM_BANKS, Chip
from ..memory import Allocation, Region
from ..names import HBM, PSUM
from ..trace import Instruction, Program


@dataclass(slots=True, eq=False)
class Event:
    """One instruction on the timeline. Times are nanoseconds after the kernel begins."""

    core: int
    queue: str
    instruction: Instruction
    waits: list["Event"] = field(default_factory=list)
    banks: tuple[int, ...] = ()
    """The PSUM banks that it touches, if it runs on the vector or scalar engine."""
    start: float = 0.0
    end: float = 0.0
    """Its engine is busy from `start` to `end`."""
    done: float | None = None
    """When other queues can see its result."""


Users: TypeAlias = dict[str, Event]
"""By queue, the last to use something. Queues keep their order, so the others needn't be kept."""


def queue_of(instruction: Instruction) -> str:
    """Each engine has one queue. DMA has three, so that a waiting store holds up no load."""
    if instruction.engine != "dma":
        return instruction.engine
    if instruction.writes[0].buffer in HBM:
        return "dma store"
    return "dma load" if instruction.reads[0].buffer in HBM else "dma on chip"


class _Allocator:
    """Gives a new tile the space that has been dead longest, as a compiler would try to."""

    def __init__(self, sbuf_bytes: int) -> None:
        self.users: dict[Allocation, Users] = {}
        self.inherited: dict[Allocation, list[Event]] = {}
        """What a tile's first writes wait for: the last uses of the tiles that were there."""
        self.banks: dict[Allocation, list[int]] = {}
        self._live: list[tuple[int, int, Allocation]] = []
        self._free_banks: deque[tuple[int, Users]] = deque((b, {}) for b in range(PSUM_BANKS))
        self._free_bytes: deque[tuple[int, Users]] = deque([(sbuf_bytes, {})])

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
        self.inherited[tile] = [event for _, users in taken for event in users.values()]

    def _take_bytes(self, needed: int) -> list[tuple[int, Users]]:
        taken = []
        while needed > 0:
            taken.append(self._free_bytes.popleft())
            needed -= taken[-1][0]
        if needed < 0:
            self._free_bytes.appendleft((-needed, taken[-1][1]))
        return taken

    def _release(self, tile: Allocation) -> None:
        users = self.users.pop(tile)
        if tile.buffer is PSUM:
            self._free_banks.extend((bank, users) for bank in self.banks[tile])
        else:
            self._free_bytes.append((tile.nbytes, users))

    def banks_of(self, region: Region) -> list[int]:
        first, last = region.low // PSUM_BANK_BYTES, (region.high - 1) // PSUM_BANK_BYTES + 1
        return self.banks[region.home][first:last] if region.home else list(range(first, last))


class _Memory:
    """Who last wrote and used each region, as one core's program is read in order."""

    def __init__(self, sbuf_bytes: int) -> None:
        self.allocator = _Allocator(sbuf_bytes)
        self._writer: dict[Region, Event] = {}
        self._users: dict[Region, Users] = {}
        self._stores: dict[Allocation | None, list[tuple[Region, Event]]] = {}

    def read(self, region: Region, event: Event) -> None:
        if region.buffer not in HBM:
            writer = self._writer
            event.waits += [writer[r] for r in (region, *region.overlaps) if r in writer]
            return
        for stored, store in reversed(self._stores.get(region.home, ())):
            if stored.low < region.high and region.low < stored.high:
                event.waits.append(store)
                return

    def write(self, region: Region, event: Event) -> None:
        if region.buffer in HBM:
            self._stores.setdefault(region.home, []).append((region, event))
            return
        for each in (region, *region.overlaps):
            if each in self._users:
                event.waits += self._users[each].values()
        if region.home and region not in self._writer:
            event.waits += self.allocator.inherited[region.home]
        self._writer[region], self._users[region] = event, {}

    def use(self, region: Region, event: Event) -> None:
        self._users.setdefault(region, {})[event.queue] = event
        if region.home:
            self.allocator.users[region.home][event.queue] = event
        if region.buffer is PSUM and event.queue != "tensor":
            event.banks += tuple(self.allocator.banks_of(region))


def linked(
    core: int, instructions: Iterable[tuple[int, Instruction]], program: Program, chip: Chip
) -> list[Event]:
    """An event for each instruction of a core, with the events that it waits for."""
    # Where the live tiles overflow SBUF, the compiler spills idle ones until it can prefetch.
    fits = program.peak_sbuf_bytes <= chip.sbuf_bytes
    memory, events = _Memory(chip.sbuf_bytes if fits else 2 * program.peak_sbuf_bytes), []
    arrivals = deque(tile for tile in program.tiles if not tile.address)
    for index, instruction in instructions:
        while arrivals and arrivals[0].first <= index:
            memory.allocator.admit(arrivals.popleft())
        event = Event(core, queue_of(instruction), instruction)
        for region in instruction.reads:
            memory.read(region, event)
        for region in instruction.writes:
            memory.write(region, event)
        for region in instruction.reads + instruction.writes:
            if region.buffer not in HBM:
                memory.use(region, event)
        events.append(event)
    return events
