"""Plays a launch in time.

The model's compiler orders each queue as a list scheduler does: a free engine takes the first
instruction that is ready, among the next few. It can't know how late a transfer will really be.
The engines then keep to that order, whatever comes.
"""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from heapq import heappop, heappush

from ... import chips
from .constants import FITTED, Constants
from .costs import Cost
from .dependencies import Graph
from .engines import Engines, Hbm
from .events import ITERATION, Event


@dataclass(slots=True, eq=False)
class _Queue:
    run: Callable[[Event, Cost, float], float]
    events: list[Event | None] = field(default_factory=list)
    """With None for those that have run."""
    head: int = 0
    arriving: list[tuple[float, int]] = field(default_factory=list)
    """A heap of the places of events, by the time at which they will be ready."""
    ready: list[int] = field(default_factory=list)
    """A heap of places."""
    free: float = 0.0
    alarm: float | None = None
    """When it next looks for something to run."""


def schedule(graph: Graph, constants: Constants = FITTED) -> float:
    """Give each event its times, and say how many nanoseconds the launch takes."""
    planned = replace(constants, dma_latency_ns=chips.NOMINAL_DMA_LATENCY_NS)
    order = _Player(graph, graph.events, planned).play()
    _Player(graph, order, replace(constants, reorder_window=1)).play()
    done = max((event.done for event in itertools.chain(graph.events, graph.joins)), default=0.0)
    return chips.launch_ns(graph.cores, constants.launch_ns) + done


class _Player:
    def __init__(self, graph: Graph, order: list[Event], constants: Constants) -> None:
        self._graph, self._constants = graph, constants
        self._costs = graph.forms.costs(graph.chip, constants)
        self._alarms: list[tuple[float, int, str]] = []
        self._issued: list[Event] = []
        self._queues: list[dict[str, _Queue]] = []
        hbm = Hbm(graph.chip.pair_gbps) if graph.cores > 1 else None
        for _ in range(graph.cores):
            engines = Engines(graph.chip, hbm)
            self._queues.append(
                {"tensor": _Queue(engines.multiply)}
                | {name: _Queue(engines.compute) for name in ("vector", "scalar", "gpsimd")}
                | {f"dma {way}": _Queue(engines.transfer) for way in ("load", "store", "on chip")}
            )
        for event in order:
            events = self._queues[event.core][event.queue].events
            event.place = len(events)
            events.append(event)

    def play(self) -> list[Event]:
        """Run every event, and list them in the order in which they were issued."""
        everything = self._graph.events + self._graph.joins
        for event in everything:
            event.missing, event.ready = event.needs, 0.0
        self._release([event for event in everything if not event.needs])
        while self._alarms:
            now, core, name = heappop(self._alarms)
            queue = self._queues[core][name]
            if queue.alarm == now:
                queue.alarm = None
                self._step(queue, now, core, name)
        assert not any(event.missing for event in everything), "the dependencies form a cycle"
        return self._issued

    def _step(self, queue: _Queue, now: float, core: int, name: str) -> None:
        arriving, ready, events = queue.arriving, queue.ready, queue.events
        while arriving and arriving[0][0] <= now:
            heappush(ready, heappop(arriving)[1])
        if not ready or ready[0] >= queue.head + self._constants.reorder_window:
            if arriving:
                self._wake(queue, arriving[0][0], core, name)
            return
        event = events[heappop(ready)]
        assert event
        self._issued.append(event)
        events[event.place] = None
        while queue.head < len(events) and events[queue.head] is None:
            queue.head += 1
        cost = self._costs[event.form]
        queue.free = queue.run(event, cost, now)
        event.done = event.end + cost.latency
        if ready or arriving:
            self._wake(queue, now if ready else arriving[0][0], core, name)
        if freed := self._freed_by(event, self._constants.signal_ns):
            self._release(freed)

    def _freed_by(self, event: Event, signal_ns: float) -> list[Event]:
        """The events for which this was the last need."""
        freed = []
        for other in event.waiters:
            seen = event.done if other.queue == event.queue else event.done + signal_ns
            if seen > other.ready:
                other.ready = seen
            other.missing -= 1
            if not other.missing:
                freed.append(other)
        for other in event.followers:
            other.missing -= 1
            if not other.missing:
                freed.append(other)
        return freed

    def _release(self, events: list[Event]) -> None:
        while events:
            event = events.pop()
            if event.queue:
                queue = self._queues[event.core][event.queue]
                heappush(queue.arriving, (event.ready, event.place))
                self._wake(queue, event.ready, event.core, event.queue)
            else:
                delay = chips.LOOP_ITERATION_NS if event.instruction is ITERATION else 0.0
                if event.repeats:
                    start, more, unpaid = event.repeats
                    delay += more * (event.ready - start.done + unpaid * chips.LOOP_ITERATION_NS)
                event.done = event.ready + delay
                events += self._freed_by(event, 0.0)

    def _wake(self, queue: _Queue, time: float, core: int, name: str) -> None:
        if time < queue.free:
            time = queue.free
        if queue.alarm is None or time < queue.alarm:
            queue.alarm = time
            heappush(self._alarms, (time, core, name))
