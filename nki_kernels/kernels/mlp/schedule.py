"""What the host decided for a launch. This module imports no NKI, so the planners share it."""

from dataclasses import dataclass

from ..matmul.gating import Gating
from ..matmul.schedule import Stream
from ..spans import TILE, Span, even_spans, span, whole_tiles


@dataclass(frozen=True)
class Blocking:
    """How the tokens and the inner dimension are walked."""

    block_m: int
    """The most tokens that are on chip at once. The weights stream past each such block."""
    buffers: int
    """With two, the next block of tokens is prepared at leisure."""
    divide_inner: bool
    """Whether two cores divide the inner dimension, and so the weights, rather than the tokens."""

    @property
    def swap_buffers(self) -> int:
        """For the cores' swaps of sums. With few tokens, a swap outlasts the next panel."""
        return self.divide_inner * (3 if self.block_m <= TILE else 1)

    def inner_of(self, inner: int, core: int, cores: int) -> Span:
        return whole_tiles(inner, cores, core) if self.divide_inner else span(0, inner)

    def blocks_of(self, tokens: int, core: int, cores: int) -> list[Span]:
        """They are about equal, since a short one would wait for its weights."""
        own = span(0, tokens) if self.divide_inner else whole_tiles(tokens, cores, core)
        return even_spans(own, self.block_m, min(self.block_m, TILE))


@dataclass(frozen=True)
class MlpSchedule:
    blocking: Blocking
    gate: Stream
    up: Stream
    down: Stream | None
    """Without it, the kernel's result is the middle."""
    swap_middle: bool
    """Whether cores that divide the inner dimension swap the middle, rather than their sums."""
    gating: Gating
    eps: float
    norm_offset: float
    out_dtype: str
    save: bool


@dataclass(frozen=True)
class BackwardSchedule:
    blocking: Blocking
    down: Stream
    gating: Gating
    save: bool
