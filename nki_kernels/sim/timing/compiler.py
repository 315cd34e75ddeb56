"""What the model lets the compiler change in a kernel.

The real compiler can reorder far more, but the best published kernels turn that off. These three
liberties are the least that the published times require.
"""

import itertools
from collections import defaultdict

from ...chips import Chip
from ..memory import Region
from ..names import PSUM, SBUF
from ..trace import Instruction
from .costs import compute_ns
from .dependencies import Event


def compiled(instructions: list[Instruction], chip: Chip) -> list[tuple[int, Instruction]]:
    """The instructions that remain, with their places in the program, each on its engine."""
    dead = _dead_memsets(instructions)
    kept = [each for each in enumerate(instructions) if each[0] not in dead]
    free = [place for place, (_, each) in enumerate(kept) if each.detail == "any engine"]
    work: dict[str, float] = defaultdict(float)
    for _, instruction in kept if free else ():
        if instruction.engine in ("vector", "scalar", "gpsimd"):
            work[instruction.engine] += compute_ns(instruction, chip)
    # AWS: where a kernel names no engine, the compiler chooses one by workload.
    idle = {engine for engine in ("scalar", "gpsimd") if work[engine] < work["vector"] / 2}
    for place in free:
        index, instruction = kept[place]
        engine = _other_engine(instruction, chip)
        if engine in idle:
            kept[place] = (index, instruction._replace(engine=engine, detail=""))
    return kept


def _other_engine(instruction: Instruction, chip: Chip) -> str | None:
    """Which engine could take a memset, or a copy out of PSUM, off the vector engine."""
    if instruction.name == "memset":
        return "gpsimd" if instruction.writes[0].buffer is SBUF else None
    return "scalar" if instruction.reads[0].buffer is PSUM and chip.generation >= 3 else None


def _dead_memsets(instructions: list[Instruction]) -> set[int]:
    """The memsets of PSUM whose next use is a matmul, which overwrites them."""
    dead: set[int] = set()
    unused: dict[Region, int] = {}
    for index, instruction in enumerate(instructions):
        if unused:
            for region in instruction.reads + instruction.writes:
                for other in (region, *region.overlaps):
                    if other in unused and instruction.name == "nc_matmul":
                        dead.add(unused[other])
                    unused.pop(other, None)
        if instruction.name == "memset" and instruction.writes[0].buffer is PSUM:
            unused[instruction.writes[0]] = index
    return dead


def loads_in_order_of_need(events: list[Event]) -> list[Event]:
    """Sort each run of loads, with no other instruction between them, by first use."""
    needed: dict[Event, int] = {}
    for index in reversed(range(len(events))):
        event = events[index]
        # A load that only a later load waits for is needed when that one is.
        when = needed.get(event, len(events)) if event.queue == "dma load" else index
        for wait in event.waits:
            if wait.queue == "dma load":
                needed[wait] = min(when, needed.get(wait, when))
    ordered: list[Event] = []
    for _, run in itertools.groupby(events, lambda event: event.queue == "dma load"):
        ordered += sorted(run, key=lambda event: needed.get(event, len(events)))
    return ordered
