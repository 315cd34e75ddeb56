"""`nk.benchmark`: device time on a chip, and the modelled report elsewhere."""

import dataclasses
import functools
import os
import shutil
import warnings
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.runtime import device
from nki_kernels.runtime.call import Launch
from nki_kernels.runtime.kernel import on_host
from nki_kernels.runtime.launches import Recording, intercepting, recording
from nki_kernels.runtime.neffs import compiled
from nki_kernels.runtime.profiling import profile, report_of
from nki_kernels.runtime.report import Report, Timing
from nki_kernels.runtime.settings import current
from nki_kernels.runtime.worker import filled


def benchmark(
    warmup: int = 5, iters: int = 10, *, keep: str | os.PathLike[str] | None = None
) -> Callable[[Callable[..., Any]], Callable[..., Report]]:
    """Turn an op, a loaded kernel or a function that calls them into one that gives a `Report`.

    In baremetal mode each launch is timed by the chip's own clock, so compiling and copying to and
    from the host don't count, and a `Spec` stands for zeros. In the other modes the report is
    `nk.profile`'s, and says "modelled".

    Args:
        warmup: Runs before the timed ones.
        iters: Timed runs. `latency_us` is their median, and `timing` has the rest.
        keep: A folder in which to leave each launch's NEFF and profile, for `neuron-explorer`.
    """
    if callable(warmup):
        raise TypeError("benchmark takes its settings first: write nk.benchmark()(fn)(*args)")
    warmup, iters = checks.integer("warmup", warmup, minimum=0), checks.integer("iters", iters)
    folder = None if keep is None else Path(keep).absolute()

    def timed(fn: Callable[..., Any]) -> Callable[..., Report]:
        if not callable(fn):
            raise TypeError(f"benchmark needs an op or a loaded kernel, not {fn!r}")

        @functools.wraps(fn, updated=())
        def report(*args: Any, **kwargs: Any) -> Report:
            if current().mode == "baremetal":
                return _measure(functools.partial(fn, *args, **kwargs), warmup, iters, folder)
            if folder is not None:
                warnings.warn(f"nothing runs on a chip, so {keep} gets no NEFF", stacklevel=2)
            return profile(fn, *args, **kwargs)

        return report

    return timed


def _measure(run: Callable[[], Any], warmup: int, iters: int, keep: Path | None) -> Report:
    device.require_chip()
    if keep is not None:
        keep.mkdir(parents=True, exist_ok=True)
    record, calls = _launches(run)
    if not calls:
        return report_of(record)
    durations = []
    for number, call in enumerate(calls):
        trace = None if keep is None else keep / f"{number}-{call.source.name}.ntff"
        durations.append(device.time_on_chip(call, warmup, iters, trace))
        if trace is not None:
            shutil.copyfile(compiled(call), trace.with_suffix(".neff"))
    totals = [report_of(record, times).latency_us for times in zip(*durations, strict=True)]
    timing = Timing(
        median_us=float(np.median(totals)),
        p99_us=float(np.percentile(totals, 99, method="higher")),
        min_us=min(totals),
        spread_us=max(totals) - min(totals),
        iterations=iters,
    )
    report = report_of(record, np.median(durations, axis=1).tolist())
    return dataclasses.replace(report, latency_us=timing.median_us, timing=timing)


def _launches(run: Callable[[], Any]) -> tuple[Recording, list[Launch]]:
    """Run once on the chip, to learn each launch with its values, in the recording's order."""
    by_device: defaultdict[int, list[Launch]] = defaultdict(list)

    def execute(call: Launch) -> Any:
        call = on_host(filled(call))
        by_device[call.device].append(call)
        return device.run_on_chip(call)

    with recording(alone=True) as record, intercepting(execute):
        run()
    return record, [by_device[call.device].pop(0) for call in record.calls]
