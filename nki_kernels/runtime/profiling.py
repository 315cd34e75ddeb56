"""Modelled times, from shapes and from the values of integer arrays."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..sim.launch import collector_paused, launch
from ..sim.looping import WORST_CASE, every_iteration
from ..sim.rules import chosen_levels
from ..sim.timing.constants import FITTED, Constants
from ..sim.timing.dependencies import Graph, graph_of
from ..sim.timing.events import Event
from ..sim.timing.schedule import schedule
from ..sim.timing.summary import ENGINES, Summary, summarise
from ..sim.trace import Trace
from .call import Launch
from .launches import Recording, intercepting, recording
from .report import Line, Report
from .settings import current

_KEPT = 2048


@dataclass(frozen=True)
class _Modelled:
    outputs: Any
    summary: Summary
    depends_on_values: bool


_MODELLED: OrderedDict[tuple, _Modelled] = OrderedDict()
_MODELLING = threading.RLock()


def profile(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """The modelled report of an op, a loaded kernel, or any function that calls them.

    A `Spec` serves in place of any array. Only integer arrays are read, for the trip counts of
    run-time loops and the rows that a gather skips. Where a `Spec` decides those, it is taken at
    its worst case, but for a loop that its kernel marks as rare, such as attention's guard. The
    report's `assumptions` say so.
    """
    return report_of(launches_of(fn, *args, **kwargs))


def launches_of(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Recording:
    """The launches that a call would make, without running them."""
    with recording(alone=True) as record, intercepting(outputs_of):
        fn(*args, **kwargs)
    return record


def outputs_of(call: Launch) -> Any:
    """The `Spec` of a launch's output, or a tuple of them."""
    with _MODELLING:
        known = _MODELLED.get(_key(call))
        return (known or _modelled(call.recorded())).outputs


def summary_of(call: Launch) -> Summary:
    return _modelled(call.recorded()).summary


def timeline_of(call: Launch) -> list[Event]:
    """Each instruction of a launch, with its modelled start and end."""
    with collector_paused(), every_iteration():
        graph = graph_of(_traced(call.recorded())[1])
        schedule(graph)
    return graph.events


class Replay:
    """A call that is traced once, to be timed under other constants than the fitted ones."""

    def __init__(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        self._launches: dict[tuple, tuple[Any, Graph]] = {}
        with recording(alone=True) as self._record, intercepting(self._outputs_of):
            fn(*args, **kwargs)

    def latency_us(self, constants: Constants = FITTED) -> float:
        times = {key: schedule(graph, constants) for key, (_, graph) in self._launches.items()}
        calls = self._record.calls
        return _latency(self._record, [times[call.key, call.digest] / 1e3 for call in calls])

    def _outputs_of(self, call: Launch) -> Any:
        call = call.recorded()
        if (call.key, call.digest) not in self._launches:
            with collector_paused():
                outputs, trace = _traced(call)
                self._launches[call.key, call.digest] = outputs, graph_of(trace)
        return self._launches[call.key, call.digest][0]


def _traced(call: Launch) -> tuple[Any, Trace]:
    function = call.source.function(simulated=True)
    return launch(function, call.bound(function), call.chip, call.lnc, values=False)


def _key(call: Launch) -> tuple:
    return call.key, WORST_CASE.get(), *sorted(chosen_levels().items())


def _modelled(call: Launch) -> _Modelled:
    """Of a recorded call. Most kernels take the same time whatever their integers are."""
    with _MODELLING:
        any_values, these_values = _key(call), (*_key(call), call.digest)
        modelled = _MODELLED.get(any_values)
        if modelled is None or modelled.depends_on_values:
            if these_values not in _MODELLED:
                _MODELLED[these_values] = _model(call)
            modelled = _MODELLED[any_values] = _MODELLED[these_values]
            while len(_MODELLED) > _KEPT:
                _MODELLED.popitem(last=False)
        return modelled


def _model(call: Launch) -> _Modelled:
    with collector_paused():
        outputs, trace = _traced(call)
        summary = summarise(trace, graph_of(trace))
    return _Modelled(outputs, summary, trace.followed or bool(trace.assumptions))


def report_of(record: Recording, latencies_us: Sequence[float] | None = None) -> Report:
    """The report of what was recorded: modelled, or with a measured time for each of its calls."""
    calls = record.calls
    summaries = [summary_of(call) for call in calls]
    modelled = [summary.latency_ns / 1e3 for summary in summaries]
    times = modelled if latencies_us is None else latencies_us
    chip, lnc = (calls[0].chip, calls[0].lnc) if calls else (current().chip, current().lnc)
    devices = _per_device(calls, times)
    slowest = max(devices, key=lambda device: devices[device], default=0)
    critical = [s for call, s in zip(calls, summaries, strict=True) if call.device == slowest]
    flops, least_bytes, dtype = _work(record, summaries)
    count = max(len(devices), 1)
    assumed = [*record.assumptions, *(each for s in summaries for each in s.assumptions)]
    return Report(
        latency_us=_latency(record, times),
        source="modelled" if latencies_us is None else "measured",
        modelled_us=_latency(record, modelled),
        target=chip.name,
        lnc=lnc,
        dtype=dtype,
        flops=flops,
        hbm_bytes=sum(summary.hbm_bytes for summary in summaries),
        least_hbm_bytes=least_bytes,
        roofline_us=chip.roofline_us(flops / count, least_bytes / count, dtype, lnc) * bool(calls),
        busy_us={engine: sum(s.busy_ns[engine] for s in critical) / 1e3 for engine in ENGINES},
        peak_sbuf_bytes=max((summary.peak_sbuf_bytes for summary in summaries), default=0),
        peak_psum_bytes=max((summary.peak_psum_bytes for summary in summaries), default=0),
        instructions=max((summary.instructions for summary in summaries), default=0),
        total_instructions=sum(summary.total_instructions for summary in summaries),
        launches=len(calls),
        lines=_lines(critical),
        devices_us=tuple(devices[device] for device in sorted(devices)),
        transfer_bytes=record.transfer_bytes,
        transfer_us=record.transfer_us,
        iterations=sum(summary.iterations for summary in critical),
        assumptions=tuple(dict.fromkeys(assumed)),
    )


def _per_device(calls: Sequence[Launch], times: Sequence[float]) -> dict[int, float]:
    devices: dict[int, float] = {}
    for call, time in zip(calls, times, strict=True):
        devices[call.device] = devices.get(call.device, 0.0) + time
    return devices


def _latency(record: Recording, times: Sequence[float]) -> float:
    total, done = 0.0, 0
    for phase in record.phases:
        total += max(_per_device(phase, times[done : done + len(phase)]).values(), default=0.0)
        done += len(phase)
    return total


def _work(record: Recording, summaries: list[Summary]) -> tuple[float, float, str]:
    """FLOPs, least bytes and dtype: as the ops stated them, or else as the kernels show them."""
    if record.dtype is not None:
        return record.flops, record.hbm_bytes, record.dtype
    dtype = max(summaries, key=lambda s: s.flops).matmul_dtype if summaries else "bfloat16"
    return sum(s.flops for s in summaries), sum(s.touched_bytes for s in summaries), dtype


def _lines(summaries: list[Summary]) -> tuple[Line, ...]:
    busy: Counter = Counter()
    for summary in summaries:
        busy.update(summary.lines)
    costliest = busy.most_common(20)
    return tuple(Line(file, line, engine, ns / 1e3) for ((file, line), engine), ns in costliest)
