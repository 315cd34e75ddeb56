"""What each instruction must wait for: the data that it reads, and the space that it writes."""

from collections import deque
from dataclasses import dataclass, field

from ...chips import Chip
from ..memory import Allocation, Region
from ..names import HBM, PSUM
from ..trace import Instruction, Program, Trace
from .allocator import Allocator
from .compiler import compiled, loads_in_order_of_need, with_table_loads
from .costs import Forms
from .events import ITERATION, JOIN, Event, joined

_MEETINGS = ("sendrecv", "sendrecv_compute", "core_barrier")


@dataclass
class Graph:
    """A launch, ready to be played under any constants."""

    chip: Chip
    cores: int
    events: list[Event] = field(default_factory=list)
    """Each core's, in program order."""
    joins: list[Event] = field(default_factory=list)
    forms: Forms = field(default_factory=Forms)


def graph_of(trace: Trace) -> Graph:
    graph, meetings = Graph(trace.chip, len(trace.programs)), []
    for core, program in enumerate(trace.programs):
        linker = _Linker(core, program, trace.chip, graph.joins)
        graph.events += loads_in_order_of_need(with_table_loads(linker.linked()))
        meetings.append(linker.meetings)
    for pair in zip(*meetings, strict=True):
        for _, event in pair:
            event.wait_for(arrival for arrival, _ in pair)
    for event in graph.events:
        event.form = graph.forms.number(event.instruction)
    return graph


def queue_of(instruction: Instruction) -> str:
    """Each engine has one queue. DMA has three, so that a waiting store holds up no load."""
    if instruction.engine != "dma":
        return instruction.engine
    if instruction.writes[0].buffer in HBM:
        return "dma store"
    return "dma load" if instruction.reads[0].buffer in HBM else "dma on chip"


@dataclass(slots=True)
class _History:
    """Of one region on chip: its last write and the reads since, by their places in the program."""

    writer: Event | None = None
    written: int = -1
    readers: list[Event] = field(default_factory=list)
    used: int = -1


class _Linker:
    """Reads one core's program in order, and knows who last wrote and read each region."""

    def __init__(self, core: int, program: Program, chip: Chip, joins: list[Event]) -> None:
        self.meetings: list[tuple[Event, Event]] = []
        """Each instruction that both cores must reach, after a join of what it waits for."""
        self._core, self._program, self._chip, self._joins = core, program, chip, joins
        self._allocator = Allocator(program, chip, joins)
        self._histories: dict[Region, _History] = {}
        self._stores: dict[Allocation | None, list[tuple[Region, Event]]] = {}

    def linked(self) -> list[Event]:
        events = {}
        for index, instruction in compiled(self._program.instructions, self._chip):
            self._allocator.advance(index)
            events[index] = self._link(index, instruction)
        _keep_order(events, self._program.in_order)
        _separate_iterations(events, self._program, self._joins)
        return list(events.values())

    def _link(self, index: int, instruction: Instruction) -> Event:
        queue = queue_of(instruction)
        event = Event(self._core, queue, instruction, index)
        sources: set[Event] = set()
        earlier_users: set[Event] = set()
        for region in instruction.reads:
            self._find_sources(region, sources)
        for region in instruction.writes:
            self._write(region, event, index, earlier_users)
        for region in instruction.reads + instruction.writes:
            if region.buffer not in HBM:
                self._use(region, event, index)
        for other in earlier_users:
            if other.queue != queue or queue == "dma on chip":
                sources.add(other)
            elif other not in sources and other is not event:
                event.follow([other])
        sources.discard(event)
        if instruction.name in _MEETINGS:
            self.meetings.append((joined([*sources], self._joins), event))
        else:
            event.wait_for(sources)
        return event

    def _find_sources(self, region: Region, sources: set[Event]) -> None:
        if region.buffer in HBM:
            for stored, store in reversed(self._stores.get(region.home, ())):
                if stored.low < region.high and region.low < stored.high:
                    sources.add(store)
                    break
            return
        own = self._histories.get(region)
        since = own.written if own else -1  # That write has waited for all before it.
        for history in (own, *map(self._histories.get, region.overlaps)):
            if history and history.writer and history.written >= since:
                sources.add(history.writer)

    def _write(self, region: Region, event: Event, index: int, users: set[Event]) -> None:
        if region.buffer in HBM:
            stores = self._stores.setdefault(region.home, [])
            users.update(store for _, store in stores[-1:])
            stores.append((region, event))
            return
        own = self._histories.get(region)
        since = own.written if own else -1
        for history in (own, *map(self._histories.get, region.overlaps)):
            if history and history.used >= since:
                if len(history.readers) > 8 and history is not own:
                    history.readers = [joined(history.readers, self._joins)]
                users.update(history.readers)
                if history.writer:
                    users.add(history.writer)
        if region.home and since < 0:
            users.update(self._allocator.inherited[region.home])
        self._histories[region] = _History(event, index, [], index)

    def _use(self, region: Region, event: Event, index: int) -> None:
        history = self._histories.get(region) or self._histories.setdefault(region, _History())
        if history.writer is not event:
            history.readers.append(event)
            history.used = index
        if region.home:
            self._allocator.users[region.home].append(event)
        if region.buffer is PSUM and event.queue != "tensor":
            event.banks += tuple(self._allocator.banks_of(region))


def _keep_order(events: dict[int, Event], spans: list[tuple[int, int]]) -> None:
    """Within `nl.no_reorder`, each queue takes its instructions as they were written."""
    for first, end in spans:
        last: dict[str, Event] = {}
        for event in filter(None, map(events.get, range(first, end))):
            if event.queue in last:
                event.follow([last[event.queue]])
            last[event.queue] = event


def _separate_iterations(events: dict[int, Event], program: Program, joins: list[Event]) -> None:
    """Every engine finishes before an iteration of a run-time loop begins, and after the last."""
    marks = deque(program.loop_marks)
    barriers: list[Event] = []
    repeats = {each.end_mark: each for each in program.repeats}
    since: list[Event] = []
    for index, event in (*events.items(), (len(program.instructions), None)) if marks else ():
        while marks and marks[0] <= index:
            marks.popleft()
            # There is a mark for each exit too. All engines wait at each, so any may bear the cost.
            kind = ITERATION if len(barriers) < program.iterations else JOIN
            barrier, since = joined(since + barriers[-1:], joins, kind), []
            if repeat := repeats.get(len(barriers)):
                start, *within = barriers[repeat.first_mark :]
                paid = sum(each.instruction is ITERATION for each in within)
                barrier.repeats = start, repeat.more, repeat.iterations - paid
            barriers.append(barrier)
        if event:
            event.wait_for(barriers[-1:])
            since.append(event)
    for repeat in program.repeats:
        first, end = (program.loop_marks[mark] for mark in (repeat.first_mark, repeat.end_mark))
        for event in filter(None, map(events.get, range(first, end))):
            event.times += repeat.more
