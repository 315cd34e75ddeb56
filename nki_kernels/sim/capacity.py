"""Whether the tiles that are live at one time fit the chip.

A tile is live from its first use to its last, which is how the compiler sees it.
"""

import heapq

from ..chips import PSUM_BANK_BYTES
from .core import Core
from .faults import breach
from .memory import Allocation
from .names import PSUM, SBUF
from .trace import Program


def check_capacity(core: Core) -> None:
    """Record the program's peaks. The compiler may reorder or spill, so too much only warns."""
    program, chip, banks = core.program, core.chip, core.capacity[PSUM] // PSUM_BANK_BYTES
    program.peak_sbuf_bytes, at = _peak([t for t in program.tiles if t.buffer is SBUF], 4)
    if program.peak_sbuf_bytes > chip.sbuf_bytes:
        room = f"SBUF, and {chip.name} has {chip.sbuf_bytes}: the compiler would spill"
        _overflow("sbuf-capacity", program, at, program.peak_sbuf_bytes, room)
    in_psum = [tile for tile in program.tiles if tile.buffer is PSUM]
    program.peak_psum_bytes, at = _peak(in_psum, PSUM_BANK_BYTES)
    if program.peak_psum_bytes > core.capacity[PSUM]:
        room = f"PSUM in whole banks, and it has {banks} banks of {PSUM_BANK_BYTES}"
        room += ": the compiler must reorder or spill"
        _overflow("psum-capacity", program, at, program.peak_psum_bytes, room)


def _overflow(rule: str, program: Program, at: int, needed: int, room: str) -> None:
    instruction = program.instructions[at]
    problem = f"the live tiles need {needed} bytes a partition of {room}"
    breach(rule, problem, (instruction.name, instruction.site))


def _peak(tiles: list[Allocation], unit: int) -> tuple[int, int]:
    """The most bytes live at once, in whole units, and the instruction at which they are."""
    peak = at = live = 0
    ends: list[tuple[int, int]] = []
    for tile in tiles:
        while ends and ends[0][0] < tile.first:
            live -= heapq.heappop(ends)[1]
        if tile.address:
            needed = tile.address[1] + tile.nbytes
        else:
            size = -(-tile.nbytes // unit) * unit
            heapq.heappush(ends, (tile.last, size))
            needed = live = live + size
        if needed > peak:
            peak, at = needed, tile.first
    return peak, at
