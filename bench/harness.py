"""What a benchmark gives back: tables, plots, and its figures against their targets."""

import contextlib
import io
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import nki_kernels as nk
from nki_kernels.runtime.profiling import Replay
from nki_kernels.runtime.report import Report

LIBRARY = (
    "The peer is nki-library at d2ad3a5, of April 2026. AWS has newer kernels, some of them "
    "faster, and few of those are compared here."
)


@dataclass(frozen=True)
class Target:
    """A figure, and the bound that it should keep."""

    what: str
    value: float
    bound: float
    form: str = "{:.2f}"
    """How to print both, such as "{:.1%}" or "{:.2f}x"."""
    at_most: bool = False
    source: str = "modelled"
    """Or "measured", for what is timed on the host."""

    @property
    def met(self) -> bool:
        return self.value <= self.bound if self.at_most else self.value >= self.bound


@dataclass(frozen=True)
class Table:
    caption: str
    """It says whether the figures are modelled or measured."""
    columns: Sequence[str]
    rows: Sequence[Sequence[object]]


@dataclass(frozen=True)
class Plot:
    name: str
    """Saved as docs/figures/<name>.png."""
    caption: str
    draw: Callable[[Any], None]
    """Draws on a matplotlib `Figure`."""
    size: tuple[float, float] = (8.0, 4.0)


@dataclass
class Section:
    title: str
    method: str
    """A short paragraph of Markdown: what is compared, and how."""
    tables: list[Table] = field(default_factory=list)
    plots: list[Plot] = field(default_factory=list)
    targets: list[Target] = field(default_factory=list)


@contextlib.contextmanager
def as_peer() -> Iterator[None]:
    """Peers may do what the simulator only warns of, and print as they are traced."""
    with warnings.catch_warnings(), contextlib.redirect_stdout(io.StringIO()):
        warnings.simplefilter("ignore", nk.KernelWarning)
        yield


@dataclass(frozen=True)
class Job:
    """A call with its arguments, and the cores that it is modelled for."""

    call: Callable[[], Any]
    lnc: int = 1
    target: str = "trn2"
    peer: bool = False

    def profile(self) -> Report:
        with self._settings():
            return nk.profile(self.call)

    def replay(self) -> Replay:
        with self._settings():
            return Replay(self.call)

    @contextlib.contextmanager
    def _settings(self) -> Iterator[None]:
        leniency = as_peer() if self.peer else contextlib.nullcontext()
        with leniency, nk.using(target=self.target, lnc=self.lnc):
            yield


def fastest(jobs: Iterable[Job]) -> Job:
    return min(jobs, key=lambda job: job.profile().latency_us)


def bars(axes: Any, labels: Sequence[str], series: dict[str, Sequence[float]], unit: str) -> None:
    """Horizontal bars, one group for each label. A value of NaN leaves a gap."""
    height = 0.8 / len(series)
    for index, (name, values) in enumerate(series.items()):
        places = [row - 0.4 + (index + 0.5) * height for row in range(len(labels))]
        axes.barh(places, values, height, label=name)
    axes.set_yticks(range(len(labels)), labels)
    axes.invert_yaxis()
    axes.set_xlabel(unit)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=len(series), frameon=False)
