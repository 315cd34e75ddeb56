"""How long one instruction keeps its engine busy, and how much later its result is there.

"AWS" marks a figure from the Neuron SDK's documentation, "reported" one that users have measured.
Times are nanoseconds.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from ... import chips
from ...chips import Chip
from ..memory import Region
from ..names import HBM, PSUM, SBUF
from ..numerics import ITEMSIZE
from ..trace import Instruction
from .constants import Constants

TABLE_LOAD = "table load"
"""The name of the instruction that the compiler adds to load activation functions."""
CYCLES_PER_ELEMENT = {"reciprocal": 8, "tensor_tensor_scan": 2, "bn_aggr": 13 / 3}
"""AWS: the vector instructions that take more than one."""
RECIPROCAL_CYCLES_FROM_TRN2 = 6.1
"""Reported: 3.4 us for 512 elements."""
UNPRICED_CYCLES_PER_ELEMENT = 8
"""Assumed for GpSimd's searches, which have no published cost: what `local_gather` takes."""
ARRAY_QUARTER = 32
"""The tensor engine's array divides into tiles of so many rows and columns."""

_TWO_TENSORS = ("tensor_tensor", "scalar_tensor_tensor", "tensor_copy_predicated", "select_reduce")
_ONE_TENSOR = ("tensor_copy", "tensor_scalar")
_UNPRICED = ("nc_n_gather", "nonzero_with_count", "sequence_bounds", "tensor_partition_reduce")


class Cost(NamedTuple):
    busy: float
    latency: float
    """From then until its result is there. Meanwhile the engine starts on the next."""
    issue: float = 0.0
    """For a transfer or a tiled matmul: how soon its queue can start another."""
    units: tuple[int, ...] = ()
    """The DMA engines or the tiles of the tensor engine's array that it takes."""
    hbm_bytes: int = 0
    on_gpsimd: bool = False
    """Whether GpSimd makes the transfer's descriptors."""


class _OperandForms(dict[Region, int]):
    """Numbers regions by all that an instruction's cost depends on."""

    def __init__(self) -> None:
        self._numbers: dict[tuple, int] = {}

    def __missing__(self, region: Region) -> int:
        extent = region.first_partition, region.partitions, region.elements, region.run_bytes
        form = region.buffer, region.dtype, extent, region.indirect, _is_scattered(region)
        self[region] = self._numbers.setdefault(form, len(self._numbers))
        return self[region]


class Forms:
    """Numbers instructions by all that their cost depends on, so that each form is priced once."""

    def __init__(self) -> None:
        self._examples: list[Instruction] = []
        self._numbers: dict[tuple, int] = {}
        self._operands = _OperandForms()

    def number(self, instruction: Instruction) -> int:
        name, engine, _, writes, reads, detail, tile = instruction
        operands = map(self._operands.__getitem__, writes + reads)
        key = (name, engine, detail, tile, len(writes), *operands)
        number = self._numbers.get(key)
        if number is None:
            number = self._numbers[key] = len(self._examples)
            self._examples.append(instruction)
        return number

    def costs(self, chip: Chip, constants: Constants) -> list[Cost]:
        return [
            (transfer_cost if each.engine == "dma" else compute_cost)(each, chip, constants)
            for each in self._examples
        ]


def compute_cost(instruction: Instruction, chip: Chip, constants: Constants) -> Cost:
    if instruction.name == TABLE_LOAD:
        return Cost(chips.TABLE_LOAD_NS, 0.0)
    if instruction.name == "core_barrier":
        return Cost(constants.dma_latency_ns, 0.0)
    if instruction.engine == "tensor":
        return _tensor_cost(instruction, chip, constants)
    if instruction.engine == "gpsimd":
        cycles = chips.GPSIMD_SETUP_CYCLES + _gpsimd_cycles(instruction)
        return Cost(cycles / chip.scalar_ghz, 0.0)
    return _streaming_cost(instruction, chip, constants)


def _streaming_cost(instruction: Instruction, chip: Chip, constants: Constants) -> Cost:
    """On the vector or the scalar engine."""
    operands = instruction.reads + instruction.writes
    if instruction.engine == "scalar":
        setup, latency = constants.scalar_setup_cycles, chips.SCALAR_LATENCY_CYCLES
        ghz, each, read_out = chip.scalar_ghz, 1.0, constants.scalar_accumulator_cycles
    else:
        setup, latency = constants.vector_setup_cycles, chips.VECTOR_LATENCY_CYCLES
        ghz, read_out = chip.vector_ghz, chips.VECTOR_ACCUMULATOR_CYCLES
        each = _vector_cycles_per_element(instruction, chip)
    if any(map(_is_scattered, operands)):
        each = max(each, 2)
    cycles = setup + each * operands[0].elements + read_out * (len(instruction.writes) > 1)
    if any(region.indirect for region in operands):
        cycles = max(cycles, chips.RUN_TIME_OFFSET_CYCLES)
    return Cost(cycles / ghz, max(latency - setup, 0) / ghz)


def _tensor_cost(instruction: Instruction, chip: Chip, constants: Constants) -> Cost:
    result, passes = instruction.writes[0], 1
    if instruction.reads[0].dtype == "float32":
        # AWS: from trn2, transpose mode moves float32 twice as fast as a matmul would.
        halved = instruction.detail == "transpose" and chip.generation >= 3
        passes = chips.FLOAT32_PASSES // 2 if halved else chips.FLOAT32_PASSES
    cycle = passes / chip.tensor_ghz
    loading: float = min(chips.STATIONARY_LOAD_CYCLES, result.partitions)
    streaming = result.elements
    is_matmul = instruction.name == "nc_matmul"  # A transpose has only a stationary operand.
    if is_matmul and _is_scattered(instruction.reads[0]):
        streaming *= 2
    if _is_scattered(instruction.reads[1 if is_matmul else 0]):
        loading = constants.scattered_load_cycles * result.partitions
    busy = (max(loading, streaming) + _gap_cycles(result.elements)) * cycle
    latency = chips.MATMUL_DRAIN_CYCLES / chip.tensor_ghz
    if instruction.tile is None:
        return Cost(busy, latency)
    # AWS: matmuls on different tiles of the array run side by side. They load one at a time.
    row, column, rows, columns = (size // ARRAY_QUARTER for size in instruction.tile)
    tiles = [4 * r + c for r in range(row, row + rows) for c in range(column, column + columns)]
    return Cost(busy, latency, (loading + _gap_cycles(0)) * cycle, tuple(tiles))


@functools.cache
def _gap_cycles(moving: int) -> float:
    gaps = chips.MATMUL_GAP_CYCLES
    return float(np.interp(moving, list(gaps), list(gaps.values())))


def _gpsimd_cycles(instruction: Instruction) -> float:
    name, reads, writes = instruction.name, instruction.reads, instruction.writes
    if name == "local_gather":
        # AWS: 7 cycles an index and one an element, by whole words. 16 partitions share indices.
        indices, elements = 16 * reads[1].elements, writes[0].elements
        together = min(4 / ITEMSIZE[writes[0].dtype], max(elements / indices, 1))
        return (7 * min(indices, elements) + elements) / together
    if name == "topk":
        return 4 * 16 * reads[0].elements + writes[0].elements  # AWS; 16 partitions hold one input.
    elements = (reads + writes)[0].elements if reads or writes else 1
    if name in _UNPRICED:
        return UNPRICED_CYCLES_PER_ELEMENT * elements
    if name == "tensor_tensor":  # AWS: it reads one word a cycle of each partition.
        return max(sum(ITEMSIZE[region.dtype] for region in reads) / 4, 1) * elements
    return elements


def _vector_cycles_per_element(instruction: Instruction, chip: Chip) -> float:
    """AWS: trn1 reads one word a cycle from SBUF and one from PSUM; trn2 reads two from SBUF."""
    name, wide = instruction.name, chip.generation >= 3
    in_psum = any(region.buffer is PSUM for region in instruction.reads + instruction.writes)
    if name in _TWO_TENSORS and len(instruction.reads) > 1:
        inputs = instruction.reads[:2]
        if any(region.buffer is PSUM for region in inputs):
            return 1
        packed = all(map(_packs, (instruction.writes[0], *inputs)))
        if wide:
            return 0.5 if packed and name == "tensor_tensor" else 1
        return 1 if packed else 2
    if name in _ONE_TENSOR and wide:
        ends = (instruction.writes[0], instruction.reads[0])
        if all(ITEMSIZE[region.dtype] == 2 for region in ends):
            return 0.25 if all(map(_packs, ends)) and not in_psum else 0.5
        return 1 if in_psum else 0.5
    if name == "reciprocal" and wide:
        return RECIPROCAL_CYCLES_FROM_TRN2
    return CYCLES_PER_ELEMENT.get(name, 1)


def _is_scattered(region: Region) -> bool:
    """AWS: an engine reaches elements that lie more than 16 bytes apart at half the rate."""
    alone = region.run_bytes == ITEMSIZE[region.dtype]
    return alone and region.high - region.low > 16 * region.elements


def _packs(region: Region) -> bool:
    return ITEMSIZE[region.dtype] == 2 and region.run_bytes > 2


def region_bytes(region: Region) -> int:
    rows = 1 if region.buffer in HBM else region.partitions
    return rows * region.elements * ITEMSIZE[region.dtype]


def transfer_cost(instruction: Instruction, chip: Chip, constants: Constants) -> Cost:
    """Each DMA engine serves eight partitions, and pays for every contiguous run and every byte."""
    dst, src = instruction.writes[0], instruction.reads[0]
    in_hbm = [region for region in (dst, *instruction.reads) if region.buffer in HBM]
    # Of a gather or scatter, the end in HBM counts only the rows that aren't skipped.
    ends = [region for region in (dst, src) if region.indirect] or [dst, src]
    nbytes = max(map(region_bytes, ends))
    runs = max(region_bytes(region) / region.run_bytes for region in ends)
    rate = chip.dma_gbps * constants.dma_rate_share / chips.DMA_ENGINES
    if instruction.name == "dma_transpose":
        # The crossbar spreads a transpose over all engines, and lays out the target itself.
        runs, engines = nbytes / src.run_bytes, range(chips.DMA_ENGINES)
        if src.buffer is SBUF:
            busy = nbytes / (rate * constants.dma_transpose_on_chip)
        else:
            by_runs = nbytes / rate + runs * constants.dma_run_ns
            busy = max(nbytes / (rate * chips.DMA_TRANSPOSE_FROM_HBM), by_runs)
        busy /= chips.DMA_ENGINES
    else:
        engines, busiest = _dma_engines(dst, src)
        busy = busiest * (nbytes / rate + runs * constants.dma_run_ns)
    on_gpsimd = instruction.detail == "swdge" or any(r.indirect == "vector" for r in in_hbm)
    in_software = constants.gather_issue_ns + runs * chips.GATHER_DESCRIPTOR_NS
    issue = in_software if on_gpsimd else constants.dma_issue_ns
    moved = sum(map(region_bytes, in_hbm))
    latency = constants.dma_latency_ns - constants.signal_ns  # The schedule adds the signal.
    return Cost(busy, latency, issue, tuple(engines), moved, on_gpsimd)


def _dma_engines(dst: Region, src: Region) -> tuple[range, float]:
    """Those that serve the tile's partitions, and the busiest one's share of the work."""
    per_engine = chips.PARTITIONS // chips.DMA_ENGINES
    tile = min((dst, src), key=lambda region: (region.buffer in HBM, region.partitions))
    partitions = chips.PARTITIONS if tile.buffer in HBM else tile.partitions
    first = tile.first_partition // per_engine
    last = math.ceil((tile.first_partition + partitions) / per_engine)
    return range(first, last), min(per_engine, partitions) / partitions
