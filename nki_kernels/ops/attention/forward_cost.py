"""What the forward kernel takes under a plan, in closed form: SBUF, instructions and time."""

import functools
import math
from typing import NamedTuple

import numpy as np

from nki_kernels import chips
from nki_kernels.arrays import as_dtype
from nki_kernels.chips import PARTITIONS as TILE
from nki_kernels.chips import Chip
from nki_kernels.kernels.attention.records import ForwardBlocking
from nki_kernels.kernels.spans import ceil_div
from nki_kernels.ops.attention.problem import AttentionProblem

# What an instruction costs beyond its elements, in cycles of its engine.
_VECTOR_START = 140
_SCALAR_START = 205
_TABLE = 1560
_SMALL_TILES_BYTES = 6144
"""Room for constants, maxima and the like, which are not counted one by one."""


class Counts(NamedTuple):
    """The work of one query head. `loads` and `loaded_keys` are shared by the heads of a job."""

    lanes: int
    columns: int
    strips: int
    pieces: int
    jobs: int
    loads: int
    loaded_keys: int


class CoreWork(NamedTuple):
    """Estimates for the busier core. `tokens` counts the queries and keys that it loads."""

    lanes: float
    columns: float
    strips: float
    pieces: float
    steps: float
    jobs: float
    loads: float
    tokens: float


def pipeline_lag(chip: Chip, step: int) -> int:
    """Steps between scores and their product with the values. Each needs buffers.

    A very wide step outlasts its own transposes. On trn1 those are a stage of their own.
    """
    return 2 if step > 4096 and chip.generation >= 3 else 3


def sbuf_bytes(problem: AttentionProblem, chip: Chip, plan: ForwardBlocking) -> int:
    """An upper bound for a partition, with the output in float32."""
    size, kv_heads = problem.itemsize, ceil_div(plan.head_block, problem.group)
    lanes = plan.head_block * plan.query_block // TILE
    q_row, v_row = ceil_div(problem.dim, TILE) * TILE, ceil_div(problem.v_dim, 16) * 16
    outputs = 3 if problem.keys > plan.key_block else 2
    total = lanes * (2 * q_row * size + outputs * v_row * 4)
    total += 32 * max(4 * lanes, 256)
    total += 2 * kv_heads * plan.key_block // TILE * (q_row + v_row) * size
    total += plan.step * (2 * 4 + (2 * pipeline_lag(chip, plan.step) - 1) * size)
    # Options come a piece at a time. With room for three, their loads run ahead.
    total += 3 * plan.piece * _option_bytes(problem)
    if problem.has_segments:
        total += 2 * 4 * plan.key_block + 3 * plan.piece
    if chip.generation < 3:
        # Operands are loaded as stored before they are transposed.
        longest = max(plan.key_block, plan.query_block)
        total += 2 * longest // TILE * max(q_row, ceil_div(problem.v_dim, TILE) * TILE) * size
    return total + _SMALL_TILES_BYTES


def instructions(problem: AttentionProblem, chip: Chip, lnc: int, plan: ForwardBlocking) -> int:
    """An upper bound on what the busier core unrolls to."""
    work = _count(problem, plan)
    depth, tiles = ceil_div(problem.dim, TILE), work.columns // TILE
    per_piece = depth + 2 + 3 * (problem.scoring.is_capped) + 2 * problem.has_segments
    per_piece += 3 * (problem.bias_shape is not None) + 3 * (problem.mask_shape is not None)
    per_head = tiles + tiles * depth // 4 + tiles // 6 + work.pieces * per_piece
    per_head += work.strips * (13 + problem.has_segments) + work.lanes * 7
    per_job = work.jobs * 18
    per_kv_head = work.loads * 7
    if chip.generation < 3:
        per_head += tiles + tiles // 4 + work.strips + 2 * depth * work.lanes
        turning_k = depth * (16 if problem.mask_shape else 2)
        turning_v = 2 * ceil_div(problem.v_dim, TILE) * problem.transpose_v
        per_kv_head += (work.loaded_keys // TILE + work.loads) * (turning_k + turning_v)
    heads = _heads_per_core(problem, lnc, work.lanes)
    blocks, kv_heads = _blocks(problem, plan, heads)
    return int(heads * (per_head + 2 * work.jobs) + blocks * per_job + kv_heads * per_kv_head) + 20


def price_ns(problem: AttentionProblem, chip: Chip, lnc: int, plan: ForwardBlocking) -> float:
    """The launch, the busiest engine's time, and the filling and draining of the pipeline."""
    work = _core_work(problem, lnc, plan)
    busy = (*_compute_ns(problem, chip, work), *_dma_ns(problem, chip, lnc, work))
    first_keys = ceil_div(plan.head_block, problem.group) * min(plan.key_block, plan.piece)
    first_rows = plan.head_block * plan.query_block + first_keys / 2
    ramps = first_rows * _token_ns(problem, chip, lnc) + 3 * chips.DMA_LATENCY_NS
    ramps += min(max(busy) / work.steps, 1.5 * plan.step)
    # A step that is over before its transposes have arrived stalls the pipeline.
    shortest = chips.DMA_LATENCY_NS * (2 if pipeline_lag(chip, plan.step) == 3 else 6)
    stalls = work.steps * max(shortest - max(busy) / work.steps, 0) / 4
    # A large job's queries and output move in bursts, which hold the transposes up.
    burst = plan.head_block * plan.query_block * _token_ns(problem, chip, lnc)
    stalls += work.jobs * max(burst - 3 * chips.DMA_LATENCY_NS, 0)
    # Engines never overlap perfectly, least of all when several are nearly as busy.
    overlap = math.hypot(*(time**8 for time in busy)) ** (1 / 8)
    return chips.LAUNCH_NS + ramps + stalls + overlap


def _core_work(problem: AttentionProblem, lnc: int, plan: ForwardBlocking) -> CoreWork:
    work = _count(problem, plan)
    heads = _heads_per_core(problem, lnc, work.lanes)
    blocks, kv_heads = _blocks(problem, plan, heads)
    strips_a_step = max(plan.step * work.strips / work.columns - 0.5, 1)
    return CoreWork(
        lanes=heads * work.lanes,
        columns=heads * work.columns,
        strips=heads * work.strips,
        pieces=heads * work.pieces,
        steps=max(heads * work.strips / strips_a_step, blocks * max(work.jobs, work.loads)),
        jobs=blocks * work.jobs,
        loads=blocks * work.loads,
        tokens=kv_heads * work.loaded_keys + heads * problem.queries,
    )


def _compute_ns(problem: AttentionProblem, chip: Chip, work: CoreWork) -> tuple[float, ...]:
    """The busy time of the vector, scalar and tensor engines."""
    is_masked = problem.mask_shape is not None or problem.has_segments
    has_bias, is_capped = problem.bias_shape is not None, problem.scoring.is_capped
    resumed = work.strips - work.lanes
    passes = 1 + has_bias + problem.has_segments + (is_capped and is_masked and not has_bias)
    vector = passes * (work.columns + work.pieces * _VECTOR_START)
    vector += 1.5 * work.steps * _VECTOR_START + resumed * (problem.v_dim + _VECTOR_START)
    passes = 1 + (is_capped or (is_masked and not has_bias))
    scalar = passes * (work.columns + work.pieces * _SCALAR_START) + 3 * resumed * _SCALAR_START
    scalar += work.lanes * (problem.v_dim + _SCALAR_START) + is_capped * work.steps * 2 * _TABLE
    tensor = work.columns * (ceil_div(problem.dim, TILE) + (max(problem.v_dim, 64) + 16) / TILE)
    vector_ns = vector / chip.vector_ghz
    if chip.generation < 3:
        # Weights are transposed through PSUM, which the two engines can't use at once.
        evictions = work.columns * (1 + _SCALAR_START / 512)
        tensor, scalar = tensor + work.columns, scalar + evictions
        vector_ns += evictions / chip.scalar_ghz
    tensor *= 4 if problem.itemsize == 4 else 1
    return vector_ns, scalar / chip.scalar_ghz, tensor / chip.tensor_ghz


def _dma_ns(problem: AttentionProblem, chip: Chip, lnc: int, work: CoreWork) -> tuple[float, float]:
    """The time to move the bytes, and to issue the instructions."""
    moving = work.tokens * _token_ns(problem, chip, lnc)
    moving += work.columns * TILE * _option_bytes(problem) * lnc / chip.hbm_gbps(lnc)
    options = (problem.bias_shape is not None) + (problem.mask_shape is not None)
    issued = 3 * work.jobs + 2 * work.loads + options * work.pieces
    if chip.generation >= 3:
        rate = chip.dma_gbps * chips.DMA_TRANSPOSE_ON_CHIP
        moving += work.columns * TILE * problem.itemsize / rate
        issued += max(work.steps, work.columns / 1280)
    return moving, issued * chips.DMA_ISSUE_NS


def _token_ns(problem: AttentionProblem, chip: Chip, lnc: int) -> float:
    """Moving a key and its value, or a query and its output."""
    nbytes = (problem.dim + problem.v_dim) * problem.itemsize
    return nbytes * lnc / chip.hbm_gbps(lnc) + 2 * chips.DMA_RUN_NS / chips.DMA_ENGINES


def _count(problem: AttentionProblem, plan: ForwardBlocking) -> Counts:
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
    pieces = int((whole * ceil_div(key_block, piece) - (-rest // piece)).sum())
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


def _blocks(problem: AttentionProblem, plan: ForwardBlocking, heads: float) -> tuple[float, float]:
    """How many blocks of heads a core with `heads` has, and how many key heads they load."""
    groups = np.ceil(heads / problem.group)
    if plan.head_block < problem.group:
        blocks = groups * ceil_div(problem.group, plan.head_block)
        return blocks, blocks
    return np.ceil(groups * ceil_div(problem.heads, plan.head_block) / problem.kv_heads), groups


def _option_bytes(problem: AttentionProblem) -> int:
    """Bytes of bias and mask for each score."""
    bias = as_dtype(problem.bias_dtype).itemsize if problem.bias_dtype else 0
    return bias + (problem.mask_shape is not None)
