"""Watching launches, and redirecting them. All of it is per thread and task."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from .call import Launch

T = TypeVar("T")


class Cancelled(Exception):
    """A launch was stopped because its result is no longer wanted."""


@dataclass
class Recording:
    """What ran within a `recording` block. Its calls hold no values but those of integers."""

    phases: list[list[Launch]] = field(default_factory=lambda: [[]])
    """Within a phase, devices run side by side. A phase waits for the one before it."""
    flops: float = 0.0
    hbm_bytes: float = 0.0
    """The useful work, and the bytes of operands and results, as the ops have stated them."""
    dtype: str | None = None
    transfer_bytes: int = 0
    transfer_us: float = 0.0
    assumptions: list[str] = field(default_factory=list)
    """What ops have put in the place of values that they lack."""

    @property
    def calls(self) -> list[Launch]:
        return [call for phase in self.phases for call in phase]


_RECORDINGS: ContextVar[tuple[Recording, ...]] = ContextVar("recordings", default=())
_EXECUTOR: ContextVar[Callable[[Launch], Any] | None] = ContextVar("executor", default=None)
_WATCHERS: ContextVar[tuple[Callable[[int], None], ...]] = ContextVar("watchers", default=())


@contextlib.contextmanager
def _set(variable: ContextVar[T], value: T) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)


@contextlib.contextmanager
def recording(alone: bool = False) -> Iterator[Recording]:
    """List the launches of the block. With `alone`, recordings around it don't see them."""
    record = Recording()
    outer = () if alone else _RECORDINGS.get()
    with _set(_RECORDINGS, (*outer, record)):
        yield record


def intercepting(executor: Callable[[Launch], Any]) -> AbstractContextManager[None]:
    """Have `executor` run the block's launches, whatever the mode."""
    return _set(_EXECUTOR, executor)


def is_intercepted() -> bool:
    return _EXECUTOR.get() is not None


def reporting_progress(callback: Callable[[int], None]) -> AbstractContextManager[None]:
    """Tell `callback`, now and then, how many more instructions the simulator has run."""
    return _set(_WATCHERS, (*_WATCHERS.get(), callback))


def cancellable(stop: threading.Event) -> AbstractContextManager[None]:
    """Once `stop` is set, the block's launches raise `Cancelled`."""

    def check(_: int) -> None:
        if stop.is_set():
            raise Cancelled

    return reporting_progress(check)


def note_work(flops: float, hbm_bytes: float, dtype: str) -> None:
    """State an op's useful work, for the share of peak and the roofline."""
    for record in _RECORDINGS.get():
        record.flops += flops
        record.hbm_bytes += hbm_bytes
        record.dtype = record.dtype or dtype


def note_assumption(text: str) -> None:
    for record in _RECORDINGS.get():
        record.assumptions.append(text)


def note_transfer(nbytes: int, microseconds: float) -> None:
    """State traffic between devices, and its modelled time."""
    for record in _RECORDINGS.get():
        record.transfer_bytes += nbytes
        record.transfer_us += microseconds


def next_phase() -> None:
    """Later launches, on any device, wait for all earlier ones."""
    for record in _RECORDINGS.get():
        record.phases.append([])


def note_progress(instructions: int) -> None:
    for callback in _WATCHERS.get():
        callback(instructions)


def begin(call: Launch) -> Callable[[Launch], Any] | None:
    """Announce a launch, and give the executor that intercepts it, if any does."""
    note_progress(0)
    for record in _RECORDINGS.get():
        record.phases[-1].append(call.recorded())
    return _EXECUTOR.get()
