"""A launch's modelled timeline: as a file for Perfetto, and as a picture."""

import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..chips import chip_named
from ..sim.timing.events import Event
from .profiling import launches_of, report_of, summary_of, timeline_of
from .report import Report

_QUEUES = ("tensor", "vector", "scalar", "gpsimd", "dma load", "dma on chip", "dma store")


@dataclass(frozen=True)
class Timeline:
    """When each instruction of the longest launch runs, beside the report of all launches."""

    events: list[Event]
    report: Report

    def to_perfetto(self) -> dict[str, Any]:
        """Chrome's trace format, which ui.perfetto.dev opens once it is saved as JSON."""
        entries: list[dict[str, Any]] = []
        for (core, row), events in self._rows().items():
            place = {"pid": core + 1, "tid": (core + 1) * 100 + row}
            names = {"process_name": f"core {core} (modelled)", "thread_name": _QUEUES[row]}
            entries += [
                {"ph": "M", "name": kind, "args": {"name": name}, **place}
                for kind, name in names.items()
            ]
            # Transfers on different DMA engines overlap, which one track can't show.
            for event, later in zip(events, [*events[1:], None], strict=True):
                end = min(event.end, later.start) if later else event.end
                entries.append(_slice(event, end) | place)
        return {"traceEvents": entries, "displayTimeUnit": "ns"}

    def draw(self, figure: Any = None) -> Any:
        """A matplotlib figure of the engines over time, and of the roofline."""
        figure = figure or new_figure((12, 3.2 + 0.9 * self.report.lnc))
        engines, roofline = figure.subplots(1, 2, width_ratios=(2.6, 1))
        self.draw_engines(engines)
        draw_roofline(roofline, {"": self.report})
        return figure

    def draw_engines(self, axes: Any, window_us: tuple[float, float] | None = None) -> None:
        rows = self._rows()
        for place, ((_, row), events) in enumerate(rows.items()):
            spans = [(event.start / 1e3, (event.end - event.start) / 1e3) for event in events]
            axes.broken_barh(spans, (place - 0.4, 0.8), color=f"C{row}", linewidth=0)
        named = "core {}: {}" if self.report.lnc > 1 else "{1}"
        axes.set_yticks(range(len(rows)), [named.format(core, _QUEUES[row]) for core, row in rows])
        axes.invert_yaxis()
        axes.set_xlim(window_us or (0, None))
        axes.set_xlabel(f"us after the launch, modelled for {self.report.target}")

    def _rows(self) -> dict[tuple[int, int], list[Event]]:
        rows = defaultdict(list)
        for event in sorted(self.events, key=lambda event: event.start):
            rows[event.core, _QUEUES.index(event.queue)].append(event)
        return dict(sorted(rows.items()))


def timeline(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Timeline:
    """Like `profile`, with the time of every instruction."""
    record = launches_of(fn, *args, **kwargs)
    longest = max(record.calls, key=lambda call: summary_of(call).latency_ns, default=None)
    return Timeline(timeline_of(longest) if longest else [], report_of(record))


def _slice(event: Event, end: float) -> dict[str, Any]:
    file, line = event.instruction.site
    start_ns, end_ns = round(event.start), round(end)
    return {
        "ph": "X",
        "name": f"{event.instruction.name} {event.instruction.detail}".strip(),
        "ts": start_ns / 1e3,
        "dur": (end_ns - start_ns) / 1e3,
        "args": {"source": f"{os.path.basename(file)}:{line}"},
    }


def new_figure(size: tuple[float, float]) -> Any:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise RuntimeError("a picture needs matplotlib: pip install 'nki-kernels[plot]'") from None
    return Figure(figsize=size, layout="constrained")


def draw_roofline(axes: Any, reports: dict[str, Report]) -> None:
    """Each named report as a point under the roof of the first one's chip."""
    first = next(iter(reports.values()))
    chip = chip_named(first.target)
    peak, rate = first.lnc * chip.peak_flops(first.dtype) / 1e12, chip.hbm_gbps(first.lnc) / 1e3
    points = {
        name: (report.flops / max(report.hbm_bytes, 1), report.flops_per_s / 1e12)
        for name, report in reports.items()
        if report.flops
    }
    intensities = [peak / rate, *(intensity for intensity, _ in points.values())]
    roof = np.array([min(intensities) / 8, peak / rate, max(intensities) * 4])
    axes.loglog(roof, np.minimum(roof * rate, peak), color="0.4")
    for name, point in points.items():
        axes.plot(*point, "o", label=name)
    if any(points):
        axes.legend(frameon=False, fontsize="small")
    axes.set_xlabel("FLOPs per byte moved through HBM")
    axes.set_ylabel(f"TFLOP/s, {first.source}")
