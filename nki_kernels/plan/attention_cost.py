"""What the forward kernel takes under a plan, in closed form: SBUF, instructions and time."""

import functools
from typing import NamedTuple

import numpy as np

from nki_kernels import chips
from nki_kernels.arrays import as_dtype
from nki_kernels.chips import PARTITIONS as TILE
from nki_kernels.chips import Chip
from nki_kernels.plan.attention_problem import AttentionProblem

# What an instruction costs beyond its elements, in cycles of its engine.
_VECTOR_START = 140
_SCALAR_START = 205
_SMALL_TILES_BYTES = 6144
"""Room for constants, maxima and the like, which are not counted one by one."""


class Blocking(NamedTuple):
    """The fields of an `AttentionPlan` that has all of them."""

    head_block: int
    query_block: int
    key_block: int
    step: int
    piece: int
    lag: int


class Counts(NamedTuple):
    """The work of one query head. `loads` and `loaded_keys` are shared by the heads of a job."""

    lanes: int
    columns: int
    strips: int
    pieces: int
    jobs: int
    loads: int
    loaded_keys: int


def sbuf_bytes(problem: AttentionProblem, chip: Chip, plan: Blocking) -> int:
    """An upper bound for a partition, with the output in float32."""
    size, kv_heads = problem.itemsize, _ceil(plan.head_block, problem.group)
    lanes = plan.head_block * plan.query_block // TILE
    q_row, v_row = _ceil(problem.dim, TILE) * TILE, _ceil(problem.v_dim, 16) * 16
    outputs = 3 if problem.keys > plan.key_block else 2
    total = lanes * (2 * q_row * size + outputs * v_row * 4 + 8 * (plan.lag + 4))
    total += 2 * kv_heads * plan.key_block // TILE * (q_row + v_row) * size
    total += plan.step * (2 * 4 + (2 + plan.lag) * size)
    # Options come a piece at a time. With room for three, their loads run ahead.
    total += 3 * plan.piece * _option_bytes(problem)
    if problem.has_segments:
        total += 2 * 4 * plan.key_block + 3 * plan.piece
    if chip.generation < 3:
        # Operands are loaded as stored before they are transposed.
        longest = max(plan.key_block, plan.query_block)
        total += 2 * longest // TILE * max(q_row, _ceil(problem.v_dim, TILE) * TILE) * size
    return total + _SMALL_TILES_BYTES


def instructions(problem: AttentionProblem, chip: Chip, lnc: int, plan: Blocking) -> int:
    """An upper bound on what the busier core unrolls to."""
    work = _count(problem, plan)
    depth, tiles = _ceil(problem.dim, TILE), work.columns // TILE
    per_piece = depth + 1 + 2 * (problem.softcap > 0) + 2 * problem.has_segments
    per_piece += 3 * (problem.bias_shape is not None) + 3 * (problem.mask_shape is not None)
    per_head = tiles + tiles * depth // 4 + work.pieces * per_piece
    per_head += work.strips * (13 + problem.has_segments) + work.lanes * 7
    per_job = work.jobs * 18
    per_kv_head = work.loads * 7
    if chip.generation < 3:
        per_head += tiles + tiles // 4 + work.strips + 2 * depth * work.lanes
        turning_k = depth * (16 if problem.mask_shape else 2)
        turning_v = 2 * _ceil(problem.v_dim, TILE) * problem.transpose_v
        per_kv_head += (work.loaded_keys // TILE + work.loads) * (turning_k + turning_v)
    heads = _heads_per_core(problem, lnc, work.lanes)
    blocks, kv_heads = _blocks(problem, plan, heads)
    return int(heads * (per_head + 2 * work.jobs) + blocks * per_job + kv_heads * per_kv_head) + 20


def price_ns(problem: AttentionProblem, chip: Chip, lnc: int, plan: Blocking) -> float:
    """The launch, the busiest engine's time, and the filling and draining of the pipeline."""
    work, size = _count(problem, plan), problem.itemsize
    heads = _heads_per_core(problem, lnc, work.lanes)
    blocks, kv_heads = _blocks(problem, plan, heads)
    columns, strips, pieces = heads * work.columns, heads * work.strips, heads * work.pieces
    resumed = strips - heads * work.lanes
    width = columns / strips
    steps = max(strips / max(plan.step // width, 1), blocks * work.jobs, blocks * work.loads)
    is_masked = problem.mask_shape is not None or problem.has_segments
    has_bias, is_capped = problem.bias_shape is not None, problem.softcap > 0

    passes = columns + pieces * _VECTOR_START
    vector = passes * (1 + has_bias + problem.has_segments) + 2 * steps * _VECTOR_START
    vector += resumed * (problem.v_dim + _VECTOR_START)
    scalar = columns + (strips + 3 * resumed) * _SCALAR_START
    scalar += heads * work.lanes * (problem.v_dim + _SCALAR_START)
    extra = is_capped + ((is_masked or is_capped) and not has_bias)
    scalar += extra * (columns + pieces * _SCALAR_START)
    tensor = columns * (_ceil(problem.dim, TILE) + max(problem.v_dim, 64) / TILE)
    rate = chip.hbm_gbps(lnc) / lnc
    key_ns = (problem.dim + problem.v_dim) * size / rate
    dma = (kv_heads * work.loaded_keys + heads * problem.queries) * key_ns
    dma += columns * TILE * _option_bytes(problem) / rate
    turning = TILE * size / (chip.dma_gbps * chips.DMA_TRANSPOSE_ON_CHIP)
    transfers = steps + 2 * blocks * (work.jobs + work.loads)
    transfers += pieces * (has_bias + (problem.mask_shape is not None))
    if chip.generation >= 3:
        dma += columns * turning
    else:
        tensor += columns
        scalar += columns * (1 + _SCALAR_START / 512)
    busy = (
        vector / chip.vector_ghz,
        scalar / chip.scalar_ghz,
        tensor * (4 if size == 4 else 1) / chip.tensor_ghz,
        dma,
        transfers * chips.DMA_ISSUE_NS,
    )
    first_keys = _ceil(plan.head_block, problem.group) * plan.key_block
    first_loads = plan.head_block * plan.query_block + first_keys / 2
    drain = columns / steps * (1 / chip.scalar_ghz + turning)
    ramps = first_loads * key_ns + drain + 3 * chips.DMA_LATENCY_NS
    # Engines never overlap perfectly, so the others' time counts a little.
    return chips.LAUNCH_NS + ramps + 0.95 * max(busy) + 0.02 * sum(busy)


def _count(problem: AttentionProblem, plan: Blocking) -> Counts:
    shape = (problem.queries, problem.keys, problem.low, problem.high)
    return _count_work(*shape, plan.query_block, plan.key_block, plan.piece)


@functools.lru_cache(maxsize=1024)
def _count_work(
    queries: int, keys: int, low: int, high: int, query_block: int, key_block: int, piece: int
) -> Counts:
    def seen(block: int) -> np.ndarray:
        """How many keys each block of queries visits, in whole tiles."""
        first = np.arange(0, queries, block)
        start = np.clip(first + low, 0, keys - 1) // TILE * TILE
        stop = np.minimum(np.minimum(first + block, queries) + high, keys)
        return np.maximum(-((start - stop) // TILE), 1) * TILE

    widths, reach = seen(TILE), seen(query_block)
    whole, rest = np.divmod(widths, key_block)
    strips = int((whole + (rest > 0)).sum())
    pieces = int((whole * _ceil(key_block, piece) - (-rest // piece)).sum())
    if keys <= key_block:
        loads, loaded_keys = 1, keys
    else:
        loads, loaded_keys = int(-(-reach // key_block).sum()), int(reach.sum())
        if reach.max() > key_block and low > 1 - queries:
            # A window slides across the chunks' edges, which may cut a lane's keys once more.
            strips, pieces = strips + len(widths), pieces + len(widths)
    return Counts(len(widths), int(widths.sum()), strips, pieces, len(reach), loads, loaded_keys)


def _heads_per_core(problem: AttentionProblem, lnc: int, lanes: int) -> float:
    """The query heads of the busier core. Half a head may be off by a lane of twice the mean."""
    each, odd = divmod(problem.batch * problem.kv_heads, lnc)
    part = 0.5 if problem.group % 2 == 0 else min(0.5 + 1 / lanes, 1)
    return (each + odd * part) * problem.group


def _blocks(problem: AttentionProblem, plan: Blocking, heads: float) -> tuple[float, float]:
    """How many blocks of heads a core with `heads` has, and how many key heads they load."""
    groups = np.ceil(heads / problem.group)
    if plan.head_block < problem.group:
        blocks = groups * _ceil(problem.group, plan.head_block)
        return blocks, blocks
    return np.ceil(groups * _ceil(problem.heads, plan.head_block) / problem.kv_heads), groups


def _option_bytes(problem: AttentionProblem) -> int:
    """Bytes of bias and mask for each score."""
    bias = as_dtype(problem.bias_dtype).itemsize if problem.bias_dtype else 0
    return bias + (problem.mask_shape is not None)


def _ceil(count: int, step: int) -> int:
    return -(-count // step)
