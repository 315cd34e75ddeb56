"""Plays a trace in time: each queue in order, and shared resources to whoever is ready first."""

import heapq
from collections import defaultdict

from ... import chips
from ...chips import Chip
from ..names import PSUM, SBUF
from ..trace import Trace
from . import costs
from .compiler import compiled, loads_in_order_of_need
from .dependencies import Event, linked

_MEETINGS = ("sendrecv", "core_barrier")


class _Core:
    """The state of one core's engines, and of what they share."""

    def __init__(self, chip: Chip, hbm_free: list[float]) -> None:
        self.chip = chip
        self.hbm_free = hbm_free
        """One clock for both cores of a pair."""
        self.dma_free = [0.0] * chips.DMA_ENGINES
        self.port_free: dict[object, float] = defaultdict(float)
        self.table = ""
        self.warm = False
        self.window_start, self.window_busy = -2 * chips.WARM_UP_NS, 0.0

    def run(self, event: Event, ready: float, queue_free: float) -> float:
        """Give the event its times, and say when its queue can take the next."""
        engine = event.instruction.engine
        if engine == "dma":
            return self._transfer(event, ready)
        busy = costs.compute_ns(event.instruction, self.chip)
        if engine == "tensor":
            event.start, event.end = ready, ready + self._throttled(ready, busy)
            event.done = event.end
            return event.end
        function = event.instruction.detail if engine == "scalar" else ""
        if function != self.table and function not in costs.IN_EVERY_TABLE:
            self.table, ready = function, max(ready, queue_free + chips.TABLE_LOAD_NS)
        ports = self._ports(event)
        for port in ports:
            ready = max(ready, self.port_free[port])
        event.start, event.end = ready, ready + busy
        for port in ports:
            self.port_free[port] = event.end
        event.done = event.end
        return event.end

    def _ports(self, event: Event) -> tuple[object, ...]:
        """What only one engine can use at a time: a PSUM bank, or on trn1 a memory's port."""
        if self.chip.generation >= 3:
            return event.banks
        return (PSUM,) * bool(event.banks) + (SBUF,) * (event.queue != "scalar")

    def _throttled(self, start: float, busy: float) -> float:
        """The tensor engine's rate follows how busy it was in the last whole window."""
        windows = (start - self.window_start) // chips.WARM_UP_NS
        if windows >= 1:
            self.warm = windows == 1 and self.window_busy >= chips.WARM_UP_NS / 2
            self.window_start = self.window_start + chips.WARM_UP_NS if windows == 1 else start
            self.window_busy = 0.0
        busy = busy if self.warm else 2 * busy
        self.window_busy += busy
        return busy

    def _transfer(self, event: Event, issued: float) -> float:
        busy, first, last = costs.transfer(event.instruction, self.chip)
        event.start = max(issued, *self.dma_free[first:last])
        event.end = event.start + busy
        if self.hbm_free and (nbytes := costs.hbm_bytes(event.instruction)):
            self.hbm_free[0] = max(self.hbm_free[0], issued) + nbytes / self.chip.pair_gbps
            event.end = max(event.end, self.hbm_free[0])
        self.dma_free[first:last] = [event.end] * (last - first)
        event.done = event.end + chips.DMA_LATENCY_NS
        # The engines serve the queues in turn, so a queue books only one transfer ahead.
        return max(issued + chips.DMA_ISSUE_NS, event.start)


def _events(trace: Trace) -> list[list[Event]]:
    """Each core's events in program order, linked to those that they wait for."""
    cores = [
        loads_in_order_of_need(
            linked(core, compiled(program.instructions, trace.chip), program, trace.chip)
        )
        for core, program in enumerate(trace.programs)
    ]
    meetings = [[e for e in events if e.instruction.name in _MEETINGS] for events in cores]
    for pair in zip(*meetings, strict=True):
        both = [wait for event in pair for wait in event.waits]
        for event in pair:
            event.waits = both
    return cores


def schedule(trace: Trace) -> list[Event]:
    """Every instruction of the trace, with its modelled times."""
    events = [event for core in _events(trace) for event in core]
    by_queue: dict[tuple[int, str], list[Event]] = defaultdict(list)
    for event in reversed(events):
        by_queue[event.core, event.queue].append(event)
    queues = list(by_queue.values())
    hbm_free = [0.0] if len(trace.programs) > 1 else []
    cores = [_Core(trace.chip, hbm_free) for _ in trace.programs]
    free = [0.0] * len(queues)
    blocked: dict[Event, list[int]] = {}
    ready: list[tuple[float, int]] = []

    def offer(queue: int) -> None:
        head, time = queues[queue][-1], free[queue]
        for wait in head.waits:
            if wait.done is None:
                blocked.setdefault(wait, []).append(queue)
                return
            # An engine sees its own results at once, and a DMA queue keeps the order of its writes.
            if wait.done > time and (wait.queue != head.queue or head.queue == "dma on chip"):
                time = wait.done
        heapq.heappush(ready, (time, queue))

    for queue in range(len(queues)):
        offer(queue)
    while ready:
        time, queue = heapq.heappop(ready)
        event = queues[queue].pop()
        free[queue] = cores[event.core].run(event, time, free[queue])
        event.waits = []
        if queues[queue]:
            offer(queue)
        for waiting in blocked.pop(event, ()):
            offer(waiting)
    return events
