"""The kernels that a model launches, with their modelled times, and what is left to PyTorch."""

import contextlib
import io
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from rich.console import Console
from rich.table import Table
from torch import Tensor

from nki_kernels.runtime.launches import Recording, recording
from nki_kernels.runtime.profiling import report_of
from nki_kernels.runtime.report import Report
from nki_kernels.torch.leftovers import Leftover, counting


@dataclass
class Row:
    """The calls of one op that launched the same compiled kernels."""

    op: str
    shapes: tuple[tuple[int, ...], ...]
    """Of the tensors that the op was given."""
    record: Recording
    """Of the first call."""
    count: int = 0
    _others: dict[tuple, Recording] = field(default_factory=dict, repr=False)
    """A call for each set of lengths and indices, which may decide its time."""
    _counts: Counter = field(default_factory=Counter, repr=False)

    @property
    def kernels(self) -> tuple[str, ...]:
        """The kernel of each launch of one call. Only a very large call takes several."""
        return tuple(call.source.name for call in self.record.calls)

    @property
    def report(self) -> Report:
        """Of the first call, modelled."""
        return report_of(self.record)

    @property
    def total_us(self) -> float:
        return sum(n * report_of(self._others[key]).latency_us for key, n in self._counts.items())

    def _add(self, record: Recording) -> None:
        key = tuple(call.digest for call in record.calls)
        self._others.setdefault(key, record)
        self._counts[key] += 1
        self.count += 1


class ModelProfile:
    """What `profile` has seen. Times are modelled, when they are first asked for."""

    source = "modelled"

    def __init__(self) -> None:
        self._rows: dict[tuple, Row] = {}
        self._leftovers: dict[tuple[str, str], Leftover] = {}

    @property
    def rows(self) -> list[Row]:
        """In the order of their first calls."""
        return list(self._rows.values())

    @property
    def count(self) -> int:
        """All the launches."""
        return sum(row.count * len(row.kernels) for row in self.rows)

    @property
    def distinct(self) -> int:
        """The kernels that would be compiled."""
        return len({call.key for row in self.rows for call in row.record.calls})

    @property
    def total_us(self) -> float:
        return sum(row.total_us for row in self.rows)

    @property
    def pytorch(self) -> list[Leftover]:
        """The ops left to PyTorch, the one with the most bytes first. No time includes them."""
        return sorted(self._leftovers.values(), key=lambda each: -each.nbytes)

    def __str__(self) -> str:
        if not self._rows:
            return "No kernel was launched."
        table = Table("kernel", "shapes", "dtype", box=None, pad_edge=False)
        for heading in ("count", "each (us)", "total (us)"):
            table.add_column(heading, justify="right")
        for row in sorted(self.rows, key=lambda row: -row.total_us):
            table.add_row(
                " + ".join(dict.fromkeys(row.kernels)),
                ", ".join("x".join(map(str, shape)) for shape in row.shapes),
                row.report.dtype,
                str(row.count),
                f"{row.total_us / row.count:,.1f}",
                f"{row.total_us:,.1f}",
            )
        text = io.StringIO()
        Console(file=text, width=200, color_system=None, force_jupyter=False).print(table)
        chips = sorted({f"{row.report.target} at LNC {row.report.lnc}" for row in self.rows})
        total = f"{self.count:,} launches, {self.total_us:,.1f} us, modelled on {', '.join(chips)}"
        return text.getvalue() + total + self._left_to_pytorch()

    def _left_to_pytorch(self) -> str:
        if not self._leftovers:
            return ""
        count, nbytes = (sum(getattr(x, n) for x in self.pytorch) for n in ("count", "nbytes"))
        most = ", ".join(dict.fromkeys(each.op for each in self.pytorch[:5]))
        return (
            f"\nLeft to PyTorch, and not in that time: {count:,} operations "
            f"on {nbytes / 1e6:,.1f} MB, the most in {most}"
        )

    def _add(self, op: str, shapes: tuple, record: Recording) -> None:
        key = (op, shapes, *(call.key for call in record.calls))
        self._rows.setdefault(key, Row(op, shapes, record))._add(record)

    def _add_leftover(self, done: Leftover) -> None:
        total = self._leftovers.setdefault((done.op, done.kind), Leftover(done.op, done.kind))
        total.count += done.count
        total.nbytes += done.nbytes


# These belong to the process, not to a thread: autograd runs a device's backward on its own thread.
_OPEN: list[ModelProfile] = []
_LOCK = threading.Lock()
_NAME: ContextVar[str | None] = ContextVar("name", default=None)


@contextlib.contextmanager
def profile() -> Iterator[ModelProfile]:
    """List every kernel that is launched for tensors, on any thread, while the block runs.

    Tensors on the CPU and on "meta" launch what they would on a chip, where the host reads no
    lengths. PyTorch's own ops are counted on this thread, with its backward passes.
    """
    seen = ModelProfile()
    with _LOCK:
        _OPEN.append(seen)
    try:
        with counting_leftovers():
            yield seen
    finally:
        with _LOCK:
            _OPEN.remove(seen)


def is_profiling() -> bool:
    return bool(_OPEN)


def counting_leftovers() -> AbstractContextManager[Any]:
    """Add PyTorch's ops in the block to every open profile."""
    return counting(_note_leftover) if _OPEN else contextlib.nullcontext()


def _note_leftover(done: Leftover) -> None:
    with _LOCK:
        for seen in _OPEN:
            seen._add_leftover(done)


@contextlib.contextmanager
def listed_as(op: str) -> Iterator[None]:
    """The rows for the block's launches name this op, whichever function makes them."""
    token = _NAME.set(op)
    try:
        yield
    finally:
        _NAME.reset(token)


@contextlib.contextmanager
def watching(op: str, tensors: Sequence[Tensor]) -> Iterator[None]:
    """Add the block's launches to every open profile, as one call of `op` on `tensors`."""
    if not _OPEN:
        yield
        return
    with recording() as record:
        yield
    if record.calls:
        with _LOCK:
            for seen in _OPEN:
                seen._add(_NAME.get() or op, tuple(tuple(x.shape) for x in tensors), record)
