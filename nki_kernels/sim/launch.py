"""Run a kernel on simulated cores: arrays in, arrays and a trace out."""

import contextlib
import functools
import gc
import threading
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import threadpoolctl

from ..arrays import Spec
from ..chips import Chip
from .arguments import received, site_of, tensors_in
from .capacity import check_capacity
from .coherence import check_fills, never_written
from .core import Core
from .faults import breach, refuse, warnings_deferred
from .following import ValuesNeeded
from .iterations import check_pair
from .machine import Machine
from .names import PRIVATE_HBM, SHARED_HBM
from .numerics import DTYPES
from .tensor import NkiTensor
from .trace import Trace
from .values import elements


def launch(
    kernel: Callable[..., Any],
    arguments: Mapping[str, Any],
    chip: Chip,
    lnc: int,
    *,
    values: bool = True,
    progress: Callable[[int], None] | None = None,
    in_place: Collection[str] = (),
) -> tuple[Any, Trace]:
    """Run `kernel`, which was imported against the simulator.

    Without `values` the outputs are `Spec`s. Only shapes are read, unless a loop's count or a
    skipped transfer hangs on values: then those of integer arrays are followed. `progress` is told,
    now and then, how many more instructions have run. The kernel writes to a copy of an argument,
    unless that is named `in_place`.
    """
    with warnings_deferred(), _BLAS.on_one_thread() if values else collector_paused():
        try:
            return _run(kernel, arguments, Machine(chip, lnc, values, False, progress), in_place)
        except ValuesNeeded:
            pass
        return _run(kernel, arguments, Machine(chip, lnc, values, True, progress), in_place)


def _run(
    kernel: Callable[..., Any],
    arguments: Mapping[str, Any],
    machine: Machine,
    in_place: Collection[str],
) -> tuple[Any, Trace]:
    cores = [Core(machine, index) for index in range(machine.lnc)]
    given = {name: received(kernel, name, value, machine) for name, value in arguments.items()}
    for name in in_place:
        given[name].storage.in_place = True
    returned = machine.run(lambda index: cores[index].run(lambda: kernel(**given)))
    for core in cores:
        check_fills(core)
        check_capacity(core)
        if core.open_regions:
            refuse("the region is never closed", at=core.open_regions[-1])
        if core.shared_allocations != len(machine.shared):
            problem = "the two cores must make the same allocations in shared_hbm"
            refuse(problem, "shared-allocations", (kernel.__name__, site_of(kernel)))
    check_pair(cores[0].loops.begun, cores[-1].loops.begun)
    tensors = tensors_in([*given.values(), returned])
    trace = Trace(
        machine.chip,
        [core.program for core in cores],
        list(dict.fromkeys(tensor.storage.allocation for tensor in tensors)),
        [f"{Path(file).name}:{n}: {text}" for (file, n), text in machine.assumptions.items()],
        machine.following,
    )
    return _output(returned, machine.values, machine.lnc), trace


def _output(returned: Any, values: bool, lnc: int) -> Any:
    if isinstance(returned, tuple | list):
        return tuple(_output(item, values, lnc) for item in returned)
    if not isinstance(returned, NkiTensor):
        return returned
    at = ("ndarray", returned.storage.allocation.site)
    if returned.buffer is not SHARED_HBM:
        # The release notes forbid private HBM too, but AWS's tutorials use it on one core.
        rule = "private-output" if returned.buffer is PRIVATE_HBM and lnc == 1 else "output-buffer"
        breach(rule, f"the output {returned} must be allocated in shared_hbm", at)
    if not values:
        return Spec(returned.shape, DTYPES[returned.dtype])
    if missing := never_written(returned):
        problem = f"{missing} elements of the output {returned} are never written"
        breach("unwritten-output", problem, at)
    is_unchanged_argument = returned.storage.marks is None and not returned.storage.in_place
    result = elements(returned)
    return result.copy() if is_unchanged_argument else np.ascontiguousarray(result)


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """A trace only grows, and searching it for cycles again and again takes a third of the time."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class _Blas:
    """Keeps BLAS on one thread while any launch runs: on tiles, more threads are far slower."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._launches = 0
        self._limit: Any = None

    @functools.cached_property
    def _controller(self) -> Any:
        return threadpoolctl.ThreadpoolController()

    @contextlib.contextmanager
    def on_one_thread(self) -> Iterator[None]:
        with self._lock:
            if self._launches == 0:
                self._limit = self._controller.limit(limits=1, user_api="blas")
            self._launches += 1
        try:
            yield
        finally:
            with self._lock:
                self._launches -= 1
                if self._launches == 0:
                    self._limit.restore_original_limits()


_BLAS = _Blas()
