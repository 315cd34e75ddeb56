"""One NeuronCore while it runs a kernel: its memories, its accumulators and its trace."""

import os
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import numpy as np

from ..chips import PARTITIONS, PSUM_BANK_BYTES, PSUM_BANKS, Chip
from .faults import Place, Site, breach, caller, refuse
from .following import Follower
from .footprint import region_of
from .iterations import Loops
from .machine import Machine
from .memory import FRESH, Allocation, Region, Space, Storage
from .names import ON_CHIP, PSUM, SBUF, MemoryRegion
from .tensor import NkiTensor
from .trace import Instruction, Program
from .uses import running_use

_RUNNING: ContextVar["Core"] = ContextVar("core")
PROGRESS_STEP = 256


def running() -> "Core":
    core = _RUNNING.get(None)
    if core is None:
        refuse("it works only inside a kernel: call the kernel through nk.load")
    return core


def _psum_banks(chip: Chip) -> int:
    """AWS's compiler keeps the last bank when told to lower DMA transposes to the tensor engine."""
    lowered = os.environ.get("NKI_DMA_TRANSPOSE_AS_PE_TRANSPOSE", "").lower() == "true"
    return PSUM_BANKS - (lowered and chip.generation >= 3)


class Core:
    def __init__(self, machine: Machine, index: int) -> None:
        self.machine = machine
        self.index = index
        self.chip = machine.chip
        self.values = machine.values
        """Whether the instruction that has just been issued computes, or is only traced."""
        self.loops = Loops()
        self._follower = Follower(self.loops.running, machine.assumptions)
        self.program = Program()
        self.capacity = {SBUF: self.chip.sbuf_bytes, PSUM: _psum_banks(self.chip) * PSUM_BANK_BYTES}
        self.accumulators: dict[str, np.ndarray] = {}
        """By engine: a float32 register for each partition."""
        self.accumulated_at: dict[str, int] = {}
        """By engine: the last instruction that used them."""
        self.generators: dict[str, Any] = {}
        """By engine: the state of its random numbers."""
        self.psum_groups: dict[Allocation, Any] = {}
        self.legal_matmuls: set[tuple] = set()
        """The shapes, dtypes and modes that have been checked."""
        self.overflowed: set[Site] = set()
        """The matmuls whose overflow has been looked into."""
        self.shared_allocations = 0
        self.fills: list[tuple] = []
        """Where it has zeroed what the other core wrote, since the last barrier there."""
        self.swaps = 0
        """How many sendrecvs it has passed."""
        self.open_regions: list[Place] = []
        self.in_order = False
        """Whether it is under `nl.no_reorder`."""
        self._memories: dict[MemoryRegion, tuple[Space, np.ndarray | None]] = {}

    def run(self, kernel: Callable[[], Any]) -> Any:
        token = _RUNNING.set(self)
        try:
            return kernel()
        finally:
            _RUNNING.reset(token)

    def fresh(self, nbytes: int) -> np.ndarray | None:
        return np.full(nbytes, FRESH, np.uint8) if self.machine.values else None

    def place(self, tile: Allocation) -> Storage:
        """Storage for a tile: its own, or at its address in the core's memory."""
        partition, start = tile.address or (0, 0)
        room = self.capacity[tile.buffer]
        if partition < 0 or partition + tile.partitions > PARTITIONS:
            refuse(f"partitions {partition} to {partition + tile.partitions} exceed {PARTITIONS}")
        if start < 0 or start + tile.nbytes > room:
            refuse(
                f"the tile needs {start + tile.nbytes} bytes a partition, "
                f"and {tile.buffer.name.upper()} on {self.chip.name} has {room}"
            )
        if tile.address is None:
            return Storage(tile, self.fresh(tile.partitions * tile.nbytes), tile.nbytes)
        if tile.buffer not in self._memories:
            self._memories[tile.buffer] = (Space(), self.fresh(PARTITIONS * room))
        tile.space, data = self._memories[tile.buffer]
        return Storage(tile, None if data is None else data[partition * room + start :], room)

    def issue(
        self,
        name: str,
        engine: str,
        writes: dict[str, NkiTensor],
        reads: dict[str, NkiTensor],
        detail: str = "",
        tile: tuple[int, ...] | None = None,
    ) -> Instruction:
        """Add an instruction to the trace, and check what it reads. Operands come by name."""
        now, site, inputs = len(self.program.instructions), caller()[1], reads
        for role, tensor in (*reads.items(), *writes.items()):
            if tensor.indirection:
                tiles = enumerate(tensor.indirection.tiles, 1)
                inputs = inputs | {f"offset {number} of {role}": each for number, each in tiles}
        if self.loops.begun:
            self.loops.check(site, inputs | writes)
        if self.machine.uses is not None:
            self.machine.uses.setdefault(running_use(engine, len(self.loops.running)), site)
        if self.loops.rehearsing:
            written, read = (tuple(map(region_of, each.values())) for each in (writes, inputs))
            return Instruction(name, engine, site, written, read, detail, tile)
        read = tuple([self._read(role, tensor, now) for role, tensor in inputs.items()])
        written = tuple([self._write(name, tensor, now) for tensor in writes.values()])
        instruction = Instruction(name, engine, site, written, read, detail, tile)
        self.program.instructions.append(instruction)
        if self.machine.following:
            self.values = self._follower.follows(instruction, [*writes.values()], [*reads.values()])
        if self.machine.progress and (now + 1) % PROGRESS_STEP == 0:
            self.machine.progress(PROGRESS_STEP)
        return instruction

    def _begin_life(self, tile: Allocation, now: int) -> None:
        tile.first = now
        self.program.tiles.append(tile)

    def _read(self, role: str, tensor: NkiTensor, now: int) -> Region:
        region, tile = region_of(tensor), tensor.storage.allocation
        if tensor.buffer in ON_CHIP:
            tile.last = now
            if tile.first < 0:
                self._begin_life(tile, now)
            if region.valid_for is not tile and not tensor.indirection:
                _check_written(role, tensor, region)
                region.valid_for = tile
            if tile in self.psum_groups:
                self.psum_groups[tile].note_read(region)
        return region

    def _write(self, name: str, tensor: NkiTensor, now: int) -> Region:
        region, tile = region_of(tensor), tensor.storage.allocation
        if tensor.buffer in ON_CHIP:
            tile.last = now
            if tile.first < 0:
                self._begin_life(tile, now)
            if tile.first_write < 0:
                tile.first_write = now
            if tile.address:
                for other in region.overlaps:
                    if other.valid_for is not tile:
                        other.valid_for = None
            region.written_at, region.written_by = now, name
            region.writer = region.valid_for = tile
        return region


def _check_written(role: str, tensor: NkiTensor, region: Region) -> None:
    tile = tensor.storage.allocation
    if any(other.valid_for is tile and other.covers(region) for other in region.overlaps):
        return
    for source, _ in region.sources():
        if source and source.writer is tile:
            continue
        if source and source.writer and 0 <= tile.first_write < source.written_at:
            file, line = source.writer.site
            breach(
                "overwritten-tile",
                f"{role} ({tensor}) was overwritten while live, "
                f"through the tile allocated at the same address at {file}:{line}",
            )
            continue
        breach("unwritten-read", f"{role} ({tensor}) reads unwritten memory")
