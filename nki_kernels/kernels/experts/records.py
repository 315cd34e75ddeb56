"""What the host decided for a launch. This module imports no NKI, so the planners share it."""

from dataclasses import dataclass

from ..grouped.schedule import OuterSchedule, Pass
from ..matmul.gating import Gating
from ..matmul.schedule import Stream, Strips
from ..spans import ceil_div

COMBINED_BYTES = 8192
"""The most of a row that one step of the sum over a token's experts takes."""


@dataclass(frozen=True)
class Weighting:
    """How logits become routing weights. The fields mean what `nk.route`'s arguments do."""

    scoring: str
    normalize: bool
    scale: float


@dataclass(frozen=True)
class Choice:
    """Which experts a token takes. The fields mean what `nk.route`'s arguments do."""

    top_k: int
    groups: int
    top_groups: int


@dataclass(frozen=True)
class Experts:
    """What one expert computes, and how it is stored. `nk.moe` explains the flags."""

    hidden: int
    inner: int
    gating: Gating
    transposed: bool
    interleaved: bool


@dataclass(frozen=True)
class RowsPass(Pass):
    """A pass, with the buffers for the rows that it gathers."""

    rows: Stream


@dataclass(frozen=True)
class MlpSchedule:
    """How an expert's weights stream past a block of rows in `dtype`."""

    experts: Experts
    dtype: str
    gate_up: Stream
    down: Stream
    tracks: int = 0
    """If so many experts stay in SBUF: see grouped/tracks.py."""

    @property
    def panel(self) -> int:
        """The inner columns that are gated at a time."""
        return self.gate_up.width // (2 if self.experts.interleaved else 1)

    @property
    def prefetch(self) -> int:
        """In steps. A track's loads begin when its last block has ended."""
        if not self.tracks:
            return self.gate_up.prefetch
        first = 2 * ceil_div(self.experts.inner, self.panel)
        return (self.tracks - 1) * (first + ceil_div(self.experts.hidden, self.down.width))


@dataclass(frozen=True)
class MoeSchedule:
    mlp: MlpSchedule
    passes: tuple[Pass, ...]
    """With few tokens they gather nothing, and with very few there are none."""
    is_sorted: bool
    out_dtype: str
    out: Strips
    """Of the result, or if it is sorted, of the pairs' terms."""
    saved: Strips | None = None


@dataclass(frozen=True)
class BackwardSchedule:
    experts: Experts
    results: tuple[tuple[str, tuple[int, ...], str], ...]
    """The name, shape and dtype of each gradient that is made."""
    middle_passes: tuple[RowsPass, ...]
    down: Stream
    down_bias: Stream
    token_passes: tuple[RowsPass, ...]
    gate_up: Stream
    terms: Strips
    outers: tuple[tuple[str, OuterSchedule], ...]
    """For each gradient of a weight or a bias, by name."""
