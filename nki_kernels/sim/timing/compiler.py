"""What the model lets the compiler change in a kernel, besides the order of its instructions."""

import itertools
import math
from collections import defaultdict

from ...chips import Chip
from ..memory import Region
from ..names import PSUM, SBUF
from ..trace import Instruction
from .constants import FITTED
from .costs import TABLE_LOAD, compute_cost
from .events import Event

_WITH_TANH = ("exp", "gelu_apprx_tanh", "gelu_apprx_sigmoid", "gelu_apprx_sigmoid_dx")
SHARED_TABLES = (
    {"exp", "log"},
    {"sigmoid", "erf", "arctan", "tanh"},
    {"gelu", "gelu_dx", "tanh"},
    {"silu", "sin", "tanh"},
    {"silu_dx", "sin", "tanh"},
    {"sin", "arctan"},
    *({function, "tanh"} for function in _WITH_TANH),
)
"""Reported: the activation functions that the scalar engine can hold together."""
IN_EVERY_TABLE = frozenset(("", "copy", "relu", "prelu", "abs", "square", "sign"))


def compiled(instructions: list[Instruction], chip: Chip) -> list[tuple[int, Instruction]]:
    """The instructions that remain, with their places in the program, each on its engine."""
    dead = _dead_memsets(instructions)
    kept = [each for each in enumerate(instructions) if each[0] not in dead]
    free = [place for place, (_, each) in enumerate(kept) if each.detail == "any engine"]
    work: dict[str, float] = defaultdict(float)
    for _, instruction in kept if free else ():
        if instruction.engine in ("vector", "scalar", "gpsimd"):
            work[instruction.engine] += compute_cost(instruction, chip, FITTED).busy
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


def with_table_loads(events: list[Event]) -> list[Event]:
    """Add a load wherever an activation's function shares no table with those since the last."""
    result: list[Event] = []
    functions: set[str] = set()
    users: list[Event] = []
    for event in events:
        function = event.instruction.detail
        if event.instruction.name.startswith("activat") and function not in IN_EVERY_TABLE:
            if function not in functions:
                functions.add(function)
                if not users or not any(functions <= table for table in SHARED_TABLES):
                    site = event.instruction.site
                    loading = Instruction(TABLE_LOAD, "scalar", site, (), (), function)
                    result.append(Event(event.core, "scalar", loading, event.index))
                    result[-1].times = event.times
                    result[-1].follow(users)
                    functions, users = {function}, [result[-1]]
            event.follow(users[:1])
            users.append(event)
        result.append(event)
    return result


def loads_in_order_of_need(events: list[Event]) -> list[Event]:
    """Sort each run of loads, with no other instruction between them, by first use."""
    needed: dict[Event, float] = {}
    for event in reversed(events):
        if event.queue == "dma load":
            # A load that a later load waits for is needed when that one is.
            later = (needed.get(other, other.index) for other in event.waiters + event.followers)
            needed[event] = min(later, default=math.inf)
    ordered: list[Event] = []
    for _, run in itertools.groupby(events, lambda event: event.queue == "dma load"):
        ordered += sorted(run, key=lambda event: needed.get(event, 0))
    return ordered
