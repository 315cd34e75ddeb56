"""What the host decided for a loss. This module imports no NKI, so the planner shares it."""

from dataclasses import dataclass

from ..matmul.schedule import Schedule


@dataclass(frozen=True)
class Loss:
    """The options that change the answer."""

    classes: int
    """Of the whole vocabulary, of which a launch may have a part."""
    ignore_index: int
    softcap: float | None
    label_smoothing: float


@dataclass(frozen=True)
class ChunkSchedule:
    """The matmuls for a chunk of so many classes: the logits, and each gradient that is wanted."""

    classes: int
    logits: Schedule
    dx: Schedule | None = None
    dweight: Schedule | None = None
    dbias: Schedule | None = None


@dataclass(frozen=True)
class LossSchedule:
    """A run-time loop takes `count` chunks that are `full`, and the `last` one follows it."""

    full: ChunkSchedule
    count: int
    last: ChunkSchedule
