"""The state of one core's engines, and of what they share."""

from collections import defaultdict

from ... import chips
from ...chips import Chip
from .costs import Cost
from .events import Event


class Hbm:
    """The bandwidth that the two cores of a pair share."""

    def __init__(self, gbps: float) -> None:
        self._gbps, self._free = gbps, 0.0

    def moved(self, nbytes: int, start: float) -> float:
        """When these bytes are through, after all that were asked for before."""
        self._free = max(self._free, start) + nbytes / self._gbps
        return self._free


class Engines:
    """Each method gives an event its `start` and `end`, and says when its queue is free again."""

    def __init__(self, chip: Chip, hbm: Hbm | None) -> None:
        self._shares_ports = chip.generation < 3
        self._hbm = hbm
        self._dma_free = [0.0] * chips.DMA_ENGINES
        self._tile_free = [0.0] * 16
        self._array_free = 0.0
        self._whole_free = 0.0
        self._port_free: dict[object, float] = defaultdict(float)
        self._warm = False
        self._period_start, self._period_busy = -2 * chips.WARM_UP_NS, 0.0

    def multiply(self, event: Event, cost: Cost, now: float) -> float:
        tiles = cost.units
        free = self._array_free
        if tiles:
            free = max(self._whole_free, *(self._tile_free[tile] for tile in tiles))
        event.start = start = max(now, free)
        slowdown = self._slowdown(start)
        event.end = end = start + slowdown * cost.busy
        if end > self._array_free:
            self._period_busy += end - max(start, self._array_free)
            self._array_free = end
        if not tiles:
            self._whole_free = end
            return end
        for tile in tiles:
            self._tile_free[tile] = end
        return min(end, start + slowdown * cost.issue)

    def _slowdown(self, now: float) -> int:
        """The tensor engine's rate follows how busy it was in the last whole period."""
        if now >= self._period_start + chips.WARM_UP_NS:
            follows = now < self._period_start + 2 * chips.WARM_UP_NS
            self._warm = follows and self._period_busy >= chips.WARM_UP_NS / 2
            self._period_start = self._period_start + chips.WARM_UP_NS if follows else now
            self._period_busy = 0.0
        return 1 if self._warm else 2

    def compute(self, event: Event, cost: Cost, now: float) -> float:
        ports = self._ports(event)
        for port in ports:
            now = max(now, self._port_free[port])
        event.start, event.end = now, now + cost.busy
        for port in ports:
            self._port_free[port] = event.end
        return event.end

    def _ports(self, event: Event) -> tuple[object, ...]:
        """What serves one at a time: GpSimd and a PSUM bank, or on trn1 a memory's port."""
        own = ("gpsimd",) * (event.queue == "gpsimd")
        if self._shares_ports:
            return own + ("psum",) * bool(event.banks) + ("sbuf",) * (event.queue != "scalar")
        return own + event.banks

    def transfer(self, event: Event, cost: Cost, now: float) -> float:
        if cost.on_gpsimd:
            now = max(now, self._port_free["gpsimd"])
            self._port_free["gpsimd"] = now + cost.issue
        first, last = cost.units[0], cost.units[-1] + 1
        event.start = max(now, *self._dma_free[first:last])
        event.end = event.start + cost.busy
        if self._hbm and cost.hbm_bytes:
            event.end = max(event.end, self._hbm.moved(cost.hbm_bytes, now))
        self._dma_free[first:last] = [event.end] * (last - first)
        # The engines serve the queues in turn, so a queue books only one transfer ahead.
        return max(now + cost.issue, event.start)
