"""What the chip's engines take, in closed form: the one place from which planners take costs.

Times are nanoseconds, for one core. A size may be a numpy array, with an element for each plan.
"""

from typing import Any, NamedTuple, TypeAlias

import numpy as np

from nki_kernels import chips
from nki_kernels.arrays import DTYPES
from nki_kernels.chips import DMA_LATENCY_NS as DMA_LATENCY_NS
from nki_kernels.chips import PARTITIONS, Chip
from nki_kernels.chips import TABLE_LOAD_NS as TABLE_LOAD_NS
from nki_kernels.chips import launch_ns as launch_ns
from nki_kernels.kernels.spans import ceil_div, round_up

Grid: TypeAlias = Any
"""A number, or an array with one for each plan."""


def itemsize(dtype: str) -> int:
    return DTYPES[dtype].itemsize


def block_bytes(rows: Grid, columns: Grid, dtype: str) -> Grid:
    """What a block of the tile layer takes of each partition of SBUF."""
    return ceil_div(rows, PARTITIONS) * round_up(columns * itemsize(dtype), 32)


def matmul_ns(chip: Chip, dtype: str, stationary: Grid, moving: Grid) -> Grid:
    """One matmul instruction, by the columns of its operands, with the gap before the next."""
    gap = np.interp(moving, list(chips.MATMUL_GAP_CYCLES), list(chips.MATMUL_GAP_CYCLES.values()))
    cycles = np.maximum(np.minimum(stationary, chips.STATIONARY_LOAD_CYCLES), moving) + gap
    return cycles * (chips.FLOAT32_PASSES if dtype == "float32" else 1) / chip.tensor_ghz


def vector_ns(chip: Chip, elements: Grid, instructions: Grid = 1) -> Grid:
    """Passes over so many `elements` of each partition in all."""
    return (elements + instructions * chips.VECTOR_SETUP_CYCLES) / chip.vector_ghz


def scalar_ns(chip: Chip, elements: Grid, instructions: Grid = 1) -> Grid:
    return (elements + instructions * chips.SCALAR_SETUP_CYCLES) / chip.scalar_ghz


def gpsimd_ns(chip: Chip, elements: Grid, instructions: Grid = 1) -> Grid:
    return (elements + instructions * chips.GPSIMD_SETUP_CYCLES) / chip.scalar_ghz


class TransposeCost(NamedTuple):
    tensor_ns: Grid
    copy_ns: Grid
    """Out of PSUM if the vector engine does it all; or that engine's own transposes."""
    widen_ns: Grid
    """Into the carrier on trn1, if the scalar engine does it all."""
    instructions: Grid
    """At most: when no two tiles share a bank."""


def transpose_cost(
    chip: Chip, dtype: str, tiles: Grid, engine: str = "tensor", carrier: str | None = "bfloat16"
) -> TransposeCost:
    """`tiles.transpose` of so many squares of 128. `carrier` is None for finite values."""
    if engine == "vector":
        return TransposeCost(0, 16 * tiles * vector_ns(chip, 32), 0, 17 * tiles)
    columns, each_ns = tiles * PARTITIONS, matmul_ns(chip, dtype, PARTITIONS, PARTITIONS)
    if chip.generation >= 3 or carrier is None:
        return TransposeCost(tiles * each_ns, vector_ns(chip, columns, tiles / 4), 0, 2 * tiles)
    words = itemsize(dtype) * 2 // itemsize(carrier)
    return TransposeCost(
        tensor_ns=words * tiles * matmul_ns(chip, carrier, PARTITIONS, PARTITIONS),
        copy_ns=vector_ns(chip, words * columns, words * tiles / 4),
        widen_ns=scalar_ns(chip, words * columns, words * tiles / 4),
        instructions=(words + 2) * tiles,
    )


def dma_ns(
    chip: Chip, lnc: int, nbytes: Grid, run_bytes: Grid = np.inf, partitions: Grid = PARTITIONS
) -> Grid:
    """Moving bytes to or from HBM in contiguous runs, while each of `lnc` cores does the same.

    Each DMA engine serves eight partitions, so a tile with few of them moves more slowly.
    """
    byte_ns = 1 / chip.dma_gbps + chips.DMA_RUN_NS / chips.DMA_ENGINES / run_bytes
    at_work = np.clip(partitions, PARTITIONS // chips.DMA_ENGINES, PARTITIONS) / PARTITIONS
    return nbytes * np.maximum(byte_ns / at_work, lnc / chip.hbm_gbps(lnc))


def dma_transpose_ns(
    chip: Chip, lnc: int, nbytes: Grid, run_bytes: Grid = np.inf, on_chip: bool = False
) -> Grid:
    """`dma_ns` for a transposing transfer, from HBM or `on_chip`."""
    if on_chip:
        return nbytes / (chip.dma_gbps * chips.DMA_TRANSPOSE_ON_CHIP)
    at_best_ns = nbytes / (chip.dma_gbps * chips.DMA_TRANSPOSE_FROM_HBM)
    return np.maximum(at_best_ns, dma_ns(chip, lnc, nbytes, run_bytes))


def issue_ns(chip: Chip, instructions: Grid) -> Grid:
    """Making the descriptors of DMA instructions, which overlaps with moving bytes."""
    return instructions * chips.DMA_ISSUE_NS


def read_out_ns(chip: Chip, engine: str, instructions: Grid) -> Grid:
    """What `reduce_res` adds to instructions of the "vector" or "scalar" engine."""
    if engine == "vector":
        return instructions * chips.VECTOR_ACCUMULATOR_CYCLES / chip.vector_ghz
    return instructions * chips.SCALAR_ACCUMULATOR_CYCLES / chip.scalar_ghz


def gather_issue_ns(chip: Chip, instructions: Grid, runs: Grid) -> Grid:
    """`issue_ns` for gathers of so many `runs` in all, which keeps GpSimd busy."""
    return instructions * chips.GATHER_ISSUE_NS + runs * chips.GATHER_DESCRIPTOR_NS
