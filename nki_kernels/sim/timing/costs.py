"""How long one instruction keeps its engine busy, in nanoseconds.

"AWS" marks a figure from the Neuron SDK's documentation, "reported" one that users have measured.
"""

import functools
import math

import numpy as np

from ... import chips
from ...chips import Chip
from ..memory import Region
from ..names import HBM, PSUM, SBUF
from ..numerics import ITEMSIZE
from ..trace import Instruction

FLOAT32_PASSES = 4
"""AWS."""
MATMUL_GAP_CYCLES = {128: 16, 256: 8, 512: 4}
"""Reported: matmuls of so many moving columns issue every 60, 110 and 215 ns at 2.4 GHz."""

VECTOR_SETUP_CYCLES = {SBUF: 100, PSUM: 146}
"""Reported: 100 to 150 cycles an instruction, and 685 ns for 512 elements of PSUM on trn2."""
CYCLES_PER_ELEMENT = {"reciprocal": 8, "tensor_tensor_scan": 2}
"""AWS: the vector instructions that take more than one."""
SCALAR_SETUP_CYCLES = 204
"""Reported: 170 ns at 1.2 GHz."""
ACCUMULATOR_READ_CYCLES = 64
"""AWS."""
IN_EVERY_TABLE = frozenset(("", "copy", "relu", "abs", "square", "sign"))
"""Functions simple enough to need no table of their own."""
GPSIMD_SETUP_CYCLES = 150
"""AWS."""

_TWO_TENSORS = ("tensor_tensor", "scalar_tensor_tensor", "tensor_copy_predicated", "select_reduce")
_PACKED = ("tensor_copy", "tensor_scalar")


def compute_ns(instruction: Instruction, chip: Chip) -> float:
    engine = instruction.engine
    if engine == "tensor":
        return _tensor_cycles(instruction, chip) / chip.tensor_ghz
    if engine == "vector":
        return _vector_cycles(instruction, chip) / chip.vector_ghz
    if instruction.name == "core_barrier":
        return chips.DMA_LATENCY_NS
    elements = (instruction.reads or instruction.writes)[0].elements
    if engine == "gpsimd":
        return (GPSIMD_SETUP_CYCLES + elements) / chip.scalar_ghz
    read_out = ACCUMULATOR_READ_CYCLES * (len(instruction.writes) - 1)
    return (SCALAR_SETUP_CYCLES + elements + read_out) / chip.scalar_ghz


def _tensor_cycles(instruction: Instruction, chip: Chip) -> float:
    result, passes = instruction.writes[0], 1
    if instruction.reads[0].dtype == "float32":
        # AWS: from trn2, transpose mode moves float32 twice as fast as a matmul would.
        halved = instruction.detail == "transpose" and chip.generation >= 3
        passes = FLOAT32_PASSES // 2 if halved else FLOAT32_PASSES
    return passes * _matmul_cycles(result.partitions, result.elements)


@functools.cache
def _matmul_cycles(stationary: int, moving: int) -> float:
    gap = np.interp(moving, list(MATMUL_GAP_CYCLES), list(MATMUL_GAP_CYCLES.values()))
    return max(min(chips.STATIONARY_LOAD_CYCLES, stationary), moving) + float(gap)


def _vector_cycles(instruction: Instruction, chip: Chip) -> float:
    name, dst = instruction.name, instruction.writes[0]
    src = instruction.reads[0] if instruction.reads else dst
    in_psum = dst.buffer is PSUM or any(region.buffer is PSUM for region in instruction.reads)
    cycles: float = src.elements
    if name in _TWO_TENSORS and len(instruction.reads) > 1:
        # AWS: two inputs share SBUF's one port, unless each packs two elements into a word.
        pair = instruction.reads[:2]
        if all(r.buffer is SBUF for r in pair) and not all(map(_packs, (dst, *pair))):
            cycles *= 2
    elif name in _PACKED and chip.generation >= 3:
        # AWS: the performance modes for 16-bit elements.
        if ITEMSIZE[src.dtype] == ITEMSIZE[dst.dtype] == 2:
            cycles /= 4 if _packs(src) and _packs(dst) and not in_psum else 2
    else:
        cycles *= CYCLES_PER_ELEMENT.get(name, 1)
    return cycles + VECTOR_SETUP_CYCLES[PSUM if in_psum else SBUF]


def _packs(region: Region) -> bool:
    return ITEMSIZE[region.dtype] <= 2 and region.run_bytes > ITEMSIZE[region.dtype]


def region_bytes(region: Region) -> int:
    rows = 1 if region.buffer in HBM else region.partitions
    return rows * region.elements * ITEMSIZE[region.dtype]


def hbm_bytes(instruction: Instruction) -> int:
    """What a DMA instruction moves to or from HBM."""
    ends = (instruction.writes[0], instruction.reads[0])
    return sum(region_bytes(region) for region in ends if region.buffer in HBM)


def transfer(instruction: Instruction, chip: Chip) -> tuple[float, int, int]:
    """How long a DMA instruction moves bytes, and the range of DMA engines that move them.

    Each engine serves eight partitions, and pays for every contiguous run as well as every byte.
    """
    dst, src = instruction.writes[0], instruction.reads[0]
    per_engine = chips.PARTITIONS // chips.DMA_ENGINES
    rate = chip.dma_gbps / chips.DMA_ENGINES
    nbytes = max(region_bytes(dst), region_bytes(src))
    runs = max(region_bytes(region) / region.run_bytes for region in (dst, src))
    if instruction.name == "dma_transpose":
        # The crossbar spreads a transpose over all engines, and lays out the target itself.
        if src.buffer is SBUF:
            busy = nbytes / (rate * chips.DMA_TRANSPOSE_ON_CHIP)
        else:
            by_runs = nbytes / rate + nbytes / src.run_bytes * chips.DMA_RUN_NS
            busy = max(nbytes / (rate * chips.DMA_TRANSPOSE_FROM_HBM), by_runs)
        return busy / chips.DMA_ENGINES, 0, chips.DMA_ENGINES
    tile = min((dst, src), key=lambda region: (region.buffer in HBM, region.partitions))
    partitions = chips.PARTITIONS if tile.buffer in HBM else tile.partitions
    busiest = min(per_engine, partitions) / partitions
    first = tile.first_partition // per_engine
    last = math.ceil((tile.first_partition + partitions) / per_engine)
    return busiest * (nbytes / rate + runs * chips.DMA_RUN_NS), first, last
