"""Modelled times, from shapes alone."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from ..arrays import Spec
from ..sim.launch import collector_paused, launch
from ..sim.timing.dependencies import Event
from ..sim.timing.schedule import schedule
from ..sim.timing.summary import ENGINES, Summary, summarise
from ..sim.trace import Trace
from .call import Call
from .launches import Recording, intercepting, recording
from .report import Line, Report
from .settings import current

_KEPT = 1024


@dataclass(frozen=True)
class _Modelled:
    outputs: Any
    summary: Summary
    total_instructions: int


_MODELLED: OrderedDict[tuple, _Modelled] = OrderedDict()
_MODELLING = threading.RLock()


def profile(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Report:
    """The modelled report of an op, a loaded kernel, or any function that calls them.

    No value is read or computed, so a `Spec` serves in place of an array.
    """
    return report_of(launches_of(fn, *args, **kwargs))


def launches_of(fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Recording:
    """The launches that a call would make, without running them."""
    with recording(alone=True) as record, intercepting(outputs_of):
        fn(*args, **kwargs)
    return record


def outputs_of(call: Call) -> Any:
    """The `Spec` of a launch's output, or a tuple of them."""
    return _modelled(call).outputs


def summary_of(call: Call) -> Summary:
    return _modelled(call).summary


def timeline_of(call: Call) -> list[Event]:
    """Each instruction of a launch, with its modelled start and end."""
    return schedule(_traced(call)[1])


def _traced(call: Call) -> tuple[Any, Trace]:
    function = call.source.function(simulated=True)
    return launch(function, call.shapes().bound(function), call.chip, call.lnc, values=False)


def _modelled(call: Call) -> _Modelled:
    with _MODELLING:
        if call.key not in _MODELLED:
            with collector_paused():
                outputs, trace = _traced(call)
                events = schedule(trace)
                _MODELLED[call.key] = _Modelled(outputs, summarise(trace, events), len(events))
            if len(_MODELLED) > _KEPT:
                _MODELLED.popitem(last=False)
        return _MODELLED[call.key]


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
        total_instructions=sum(_modelled(call).total_instructions for call in calls),
        launches=len(calls),
        lines=_lines(critical),
        devices_us=tuple(devices[device] for device in sorted(devices)),
        transfer_bytes=record.transfer_bytes,
        transfer_us=record.transfer_us,
    )


def _per_device(calls: Sequence[Call], times: Sequence[float]) -> dict[int, float]:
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
    ends = [(*call.arguments.values(), outputs_of(call)) for call in record.calls]
    dtype = max(summaries, key=lambda s: s.flops).matmul_dtype if summaries else "bfloat16"
    return sum(summary.flops for summary in summaries), _nbytes(tuple(ends)), dtype


def _nbytes(value: Any) -> int:
    if isinstance(value, tuple):
        return sum(map(_nbytes, value))
    return value.nbytes if isinstance(value, Spec) else 0


def _lines(summaries: list[Summary]) -> tuple[Line, ...]:
    busy: Counter = Counter()
    for summary in summaries:
        busy.update(summary.lines)
    costliest = busy.most_common(20)
    return tuple(Line(file, line, engine, ns / 1e3) for ((file, line), engine), ns in costliest)
