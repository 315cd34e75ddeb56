"""The kernels that a model launches, with their counts and modelled times."""

import contextlib
import io
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.console import Console
from rich.table import Table
from torch import Tensor

from nki_kernels.runtime.launches import Recording, recording
from nki_kernels.runtime.profiling import report_of
from nki_kernels.runtime.report import Report


@dataclass
class Row:
    """The calls of one op that launched the same compiled kernels."""

    op: str
    shapes: tuple[tuple[int, ...], ...]
    """Of the tensors that the op was given."""
    record: Recording
    count: int = 0

    @property
    def kernels(self) -> tuple[str, ...]:
        """The kernel of each launch of one call. Only a very large call takes several."""
        return tuple(call.source.name for call in self.record.calls)

    @property
    def report(self) -> Report:
        """Of one call, modelled."""
        return report_of(self.record)

    @property
    def total_us(self) -> float:
        return self.count * self.report.latency_us


class ModelProfile:
    """What `profile` has seen. Times are modelled, when they are first asked for."""

    source = "modelled"

    def __init__(self) -> None:
        self._rows: dict[tuple, Row] = {}

    @property
    def rows(self) -> list[Row]:
        """In the order of their first calls."""
        return list(self._rows.values())

    @property
    def count(self) -> int:
        """All the launches."""
        return sum(row.count * len(row.kernels) for row in self.rows)

    @property
    def total_us(self) -> float:
        return sum(row.total_us for row in self.rows)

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
                f"{row.report.latency_us:,.1f}",
                f"{row.total_us:,.1f}",
            )
        text = io.StringIO()
        Console(file=text, width=200, color_system=None, force_jupyter=False).print(table)
        chips = sorted({f"{row.report.target} at LNC {row.report.lnc}" for row in self.rows})
        total = f"{self.count:,} launches, {self.total_us:,.1f} us, modelled on {', '.join(chips)}"
        return text.getvalue() + total

    def _add(self, op: str, shapes: tuple, record: Recording) -> None:
        key = (op, shapes, *(call.key for call in record.calls))
        self._rows.setdefault(key, Row(op, shapes, record)).count += 1


# These belong to the process, not to a thread: autograd runs a device's backward on its own thread.
_OPEN: list[ModelProfile] = []
_LOCK = threading.Lock()


@contextlib.contextmanager
def profile() -> Iterator[ModelProfile]:
    """List every kernel that is launched for tensors, on any thread, while the block runs."""
    seen = ModelProfile()
    with _LOCK:
        _OPEN.append(seen)
    try:
        yield seen
    finally:
        with _LOCK:
            _OPEN.remove(seen)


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
                seen._add(op, tuple(tuple(x.shape) for x in tensors), record)
