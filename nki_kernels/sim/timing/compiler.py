"""What the model lets the compiler change in a kernel.

The real compiler can reorder far more, but the best published kernels turn that off. These two
liberties are the least that the published times require.
"""

import itertools

from ..memory import Region
from ..names import PSUM
from ..trace import Instruction
from .dependencies import Event


def remaining(instructions: list[Instruction]) -> list[tuple[int, Instruction]]:
    """The instructions that are not dead, with their places in the program."""
    dead = _dead_memsets(instructions)
    return [each for each in enumerate(instructions) if each[0] not in dead]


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
