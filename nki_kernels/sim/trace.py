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
    """What else bears on its cost: an activation function, or the mode of a matmul."""


@dataclass
class Program:
    """One core's instructions in program order, and the tiles that they use."""

    instructions: list[Instruction] = field(default_factory=list)
    tiles: list[Allocation] = field(default_factory=list)
    """In the order of their first use."""
    peak_sbuf_bytes: int = 0
    peak_psum_bytes: int = 0
    """Per partition."""


@dataclass
class Trace:
    chip: Chip
    programs: list[Program]
