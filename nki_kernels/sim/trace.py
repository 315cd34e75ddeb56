"""What a launch did: all that the timing model reads."""

from dataclasses import dataclass, field
from typing import NamedTuple

from ..chips import Chip
from .faults import Site
from .memory import Allocation, Region


class Instruction(NamedTuple):
    name: str
    engine: str
    """One of "tensor", "vector", "scalar", "gpsimd" and "dma"."""
    site: Site
    writes: tuple[Region, ...]
    reads: tuple[Region, ...]
    """The main input comes first."""
    detail: str
    """What else bears on its cost: an activation function, or a matmul's or DMA's mode."""
    tile: tuple[int, ...] | None = None
    """The `tile_position` and then the `tile_size` of a matmul that has them."""


class Repeat(NamedTuple):
    """An iteration of a run-time loop that stands for so many `more`, which were not traced."""

    first_mark: int
    end_mark: int
    """Its start and its end, as places in `loop_marks`."""
    more: int
    iterations: int
    """Itself, and those of the loops within it."""


@dataclass
class Program:
    """One core's instructions in program order, and the tiles that they use."""

    instructions: list[Instruction] = field(default_factory=list)
    tiles: list[Allocation] = field(default_factory=list)
    """In the order of their first use."""
    peak_sbuf_bytes: int = 0
    peak_psum_bytes: int = 0
    """Per partition."""
    loop_marks: list[int] = field(default_factory=list)
    """Run-time loops stand unrolled: the next instruction at each iteration's start and at exit."""
    iterations: int = 0
    in_order: list[tuple[int, int]] = field(default_factory=list)
    """The spans of instructions under `nl.no_reorder`, each as its first and its end."""
    repeats: list[Repeat] = field(default_factory=list)

    @property
    def instructions_run(self) -> int:
        marks = self.loop_marks
        more = (r.more * (marks[r.end_mark] - marks[r.first_mark]) for r in self.repeats)
        return len(self.instructions) + sum(more)

    @property
    def iterations_run(self) -> int:
        return self.iterations + sum(each.more * each.iterations for each in self.repeats)


@dataclass
class Trace:
    chip: Chip
    programs: list[Program]
    operands: list[Allocation] = field(default_factory=list)
    """The HBM tensors that the kernel was given or returned, each once."""
    assumptions: list[str] = field(default_factory=list)
    """What a trace of shapes took at its worst case, for want of values."""
    followed: bool = False
    """Whether a trace of shapes may depend on the values of the integer arrays it was given."""
