"""What the exact path takes under a plan, in closed form: SBUF, instructions and time."""

import functools
import math
from typing import NamedTuple

import numpy as np

from nki_kernels.chips import Chip
from nki_kernels.core import costs
from nki_kernels.kernels.attention.records import EXP_COLUMNS, Diagonals, ForwardBlocking
from nki_kernels.kernels.spans import BANK, TILE, ceil_div, round_up
from nki_kernels.ops.attention.problem import AttentionProblem

_SMALL_TILES_BYTES = 7168
"""Room for constants, maxima and the like, which are not counted one by one."""


class Work(NamedTuple):
    """Counts for the busier core. A strip is a tile of queries against a block of keys."""

    query_tiles: float
    columns: float
    strips: float
    pieces: float
    q_blocks: float
    kv_blocks: float
    loaded_keys: float


def pipeline_lag(problem: AttentionProblem, chip: Chip, plan: ForwardBlocking) -> int:
    """Steps between scores and their product with the values. Each needs buffers.

    A very wide step outlasts its own transposes. On trn1 those are a stage of their own.
    """
    if chip.generation < 3:
        return 3
    if plan.step > 4096:
        return 2
    return 4 if _sbuf_bytes(problem, chip, plan, 4) <= chip.sbuf_bytes else 3


def sbuf_bytes(problem: AttentionProblem, chip: Chip, plan: ForwardBlocking) -> int:
    """An upper bound for a partition, with the output in float32."""
    return _sbuf_bytes(problem, chip, plan, pipeline_lag(problem, chip, plan))


def _sbuf_bytes(problem: AttentionProblem, chip: Chip, plan: ForwardBlocking, lag: int) -> int:
    size, kv_heads = problem.itemsize, ceil_div(plan.head_block, problem.group)
    tiles = plan.head_block * plan.query_block // TILE
    q_row, v_row = round_up(problem.dim, TILE), round_up(problem.v_dim, 16)
    outputs = 3 if problem.keys > plan.key_block else 2
    total = tiles * (2 * q_row * size + outputs * v_row * 4) + 40 * max(4 * tiles, 256)
    total += 2 * kv_heads * plan.key_block // TILE * (q_row + v_row) * size
    total += plan.step * (4 * max(lag - 1, 2) + (2 * lag - 1) * size)
    # Options come a piece at a time. With room for three, their loads run ahead.
    total += 3 * plan.piece * problem.option_bytes
    if problem.has_segments:
        total += 2 * 4 * plan.key_block + 3 * plan.piece
    if problem.has_segments or problem.mask_shape:  # A tile's mask waits for its other heads.
        total += plan.key_block
    if chip.generation < 3:
        # Operands are loaded as stored before they are transposed.
        longest = max(plan.key_block, plan.query_block)
        total += 2 * longest // TILE * max(q_row, round_up(problem.v_dim, TILE)) * size
    return total + 2 * code_bytes(problem, plan) + _SMALL_TILES_BYTES


def code_bytes(problem: AttentionProblem, plan: ForwardBlocking) -> int:
    """The codes that drop weights, for a block of queries and one of keys."""
    codes = (plan.head_block + 1) * plan.query_block + plan.key_block
    return problem.drops * (2 * codes + 4 * problem.batch * problem.heads + 4 * BANK)


def instructions(problem: AttentionProblem, chip: Chip, lnc: int, plan: ForwardBlocking) -> int:
    """An upper bound on what the busier core unrolls to."""
    work, depth = work_of(problem, lnc, plan), ceil_div(problem.dim, TILE)
    squares, kv_heads = work.columns / TILE, ceil_div(plan.head_block, problem.group)
    per_piece = depth + 3 + 3 * problem.scoring.is_capped + 2 * problem.has_segments
    total = squares * (1 + depth / 4 + 1 / 6) + work.pieces * (per_piece + 3 * problem.option_loads)
    total += (problem.v_dim > BANK) * (squares + 2 * work.strips)
    total += problem.drops * (3 * (squares / 4 + 2 * work.strips) + work.query_tiles)
    total += work.strips * (14 + problem.has_segments) + work.query_tiles * 7
    total += work.q_blocks * (18 + 2 * plan.head_block) + work.kv_blocks * kv_heads * 7
    if chip.generation < 3:
        key_tiles = work.loaded_keys / TILE + work.kv_blocks * kv_heads
        operands = depth * (work.query_tiles + key_tiles)
        operands += ceil_div(problem.v_dim, TILE) * problem.transpose_v * key_tiles
        total += costs.transpose_cost(chip, problem.dtype, operands).instructions
        total += 1.25 * squares + work.strips
    return int(total) + 24


def price_ns(problem: AttentionProblem, chip: Chip, lnc: int, plan: ForwardBlocking) -> float:
    """The launch, the busiest engine's time, and the filling and draining of the pipeline."""
    work, latency = work_of(problem, lnc, plan), costs.DMA_LATENCY_NS
    strips_a_step = max(plan.step * work.strips / work.columns - 0.5, 1)
    steps = max(work.strips / strips_a_step, work.q_blocks, work.kv_blocks)
    busy = (*_compute_ns(problem, chip, work, steps), *_dma_ns(problem, chip, lnc, work, steps))
    step_ns, each_ns = max(busy) / steps, token_ns(problem, chip, lnc)
    first_keys = ceil_div(plan.head_block, problem.group) * min(plan.key_block, plan.piece)
    burst = plan.head_block * plan.query_block * each_ns
    ramps = burst + first_keys / 2 * each_ns + 3 * latency + min(step_ns, 1.5 * plan.step)
    # A step that is over before its transposes have arrived stalls the pipeline.
    shortest = latency * {2: 4, 3: 1.5, 4: 1}[pipeline_lag(problem, chip, plan)]
    stalls = steps * max(shortest - step_ns, 0) / 4
    # A large block's queries and output move in bursts, which hold the transposes up.
    stalls += work.q_blocks * max(burst - 2 * latency, 0)
    # Engines never overlap perfectly, least of all when several are nearly as busy.
    return costs.launch_ns(lnc) + ramps + stalls + math.hypot(*(ns**8 for ns in busy)) ** (1 / 8)


def _compute_ns(problem: AttentionProblem, chip: Chip, work: Work, steps: float) -> list[float]:
    """The busy time of the vector, scalar and tensor engines."""
    is_masked = problem.mask_shape is not None or problem.has_segments
    has_bias, is_capped = problem.bias_shape is not None, problem.scoring.is_capped
    resumed, squares = work.strips - work.query_tiles, work.columns / TILE
    passes = 1 + has_bias + problem.has_segments + (is_capped and is_masked and not has_bias)
    vector = passes * costs.vector_ns(chip, work.columns, work.pieces)
    vector += costs.vector_ns(chip, resumed * problem.v_dim, resumed + 3 * steps)
    vector += problem.drops * costs.vector_ns(chip, work.columns, work.columns / BANK)
    edges = (problem.low > 1 - problem.queries) + (problem.high < problem.keys - 1)
    vector += edges * work.query_tiles * costs.vector_ns(chip, TILE)
    vector += costs.read_out_ns(chip, "vector", work.pieces)
    exps = max(work.strips, work.columns / EXP_COLUMNS)
    scalar = costs.scalar_ns(chip, work.columns, exps) + costs.read_out_ns(chip, "scalar", exps)
    scalar += costs.scalar_ns(
        chip, work.query_tiles * problem.v_dim, work.query_tiles + 3 * resumed
    )
    if is_capped or (is_masked and not has_bias):
        scalar += costs.scalar_ns(chip, work.columns, work.pieces)
    qk_ns = ceil_div(problem.dim, TILE) * costs.matmul_ns(chip, problem.dtype, TILE, BANK)
    tensor = squares * (qk_ns / 4 + costs.matmul_ns(chip, problem.dtype, TILE, problem.v_dim))
    if chip.generation < 3:
        # p is transposed through PSUM, which the two engines can't use at once.
        copies = costs.scalar_ns(chip, work.columns, work.columns / BANK)
        tensor += costs.transpose_cost(chip, problem.dtype, squares, carrier=None).tensor_ns
        return [vector + copies, scalar + copies, tensor]
    return [vector, scalar, tensor]


def _dma_ns(
    problem: AttentionProblem, chip: Chip, lnc: int, work: Work, steps: float
) -> list[float]:
    """The time to move the bytes, and to issue the instructions."""
    moving = (work.loaded_keys + work.query_tiles * TILE) * token_ns(problem, chip, lnc)
    moving += costs.dma_ns(chip, lnc, work.columns * TILE * problem.option_bytes)
    issued = 3 * work.q_blocks + 2 * work.kv_blocks + problem.option_loads * work.pieces
    if chip.generation >= 3:
        p_bytes = work.columns * TILE * problem.itemsize
        moving += costs.dma_transpose_ns(chip, lnc, p_bytes, on_chip=True)
        issued += max(steps, work.columns / 1280)
    return [moving, costs.issue_ns(chip, issued)]


def token_ns(problem: AttentionProblem, chip: Chip, lnc: int) -> float:
    """Moving a key and its value, or a query and its output."""
    nbytes = (problem.dim + problem.v_dim) * problem.itemsize
    return costs.dma_ns(chip, lnc, nbytes, nbytes / 2)


@functools.lru_cache(maxsize=1024)
def work_of(problem: AttentionProblem, lnc: int, plan: ForwardBlocking) -> Work:
    sizes = (plan.query_block, plan.key_block, plan.piece)
    head = _work_of_a_head(problem.queries, problem.keys, problem.band, *sizes)
    # Half of an odd head may be off by a tile that has twice the mean work.
    each, odd = divmod(problem.batch * problem.kv_heads, lnc)
    groups = each + odd * (0.5 if problem.group % 2 == 0 else min(0.5 + 1 / head.query_tiles, 1))
    # The heads of a block share its loads.
    blocks = kv_heads = math.ceil(groups) * ceil_div(problem.group, plan.head_block)
    if plan.head_block >= problem.group:
        blocks = ceil_div(kv_heads * ceil_div(problem.heads, plan.head_block), problem.kv_heads)
    times = (*[groups * problem.group] * 4, blocks, blocks, kv_heads)
    return Work(*(count * by for count, by in zip(head, times, strict=True)))


@functools.lru_cache(maxsize=1024)
def _work_of_a_head(
    queries: int, keys: int, band: Diagonals, query_block: int, key_block: int, piece: int
) -> Work:
    def seen(block: int) -> np.ndarray:
        """How many keys each block of queries visits, in whole tiles."""
        first = np.arange(0, queries, block)
        start = np.clip(first + band.low, 0, keys - 1) // TILE * TILE
        stop = np.minimum(np.minimum(first + block, queries) + band.high, keys)
        return np.maximum(-((start - stop) // TILE), 1) * TILE

    widths, reach = seen(TILE), seen(query_block)
    whole, rest = np.divmod(widths, key_block)
    strips = int((whole + (rest > 0)).sum())
    pieces = int((whole * ceil_div(key_block, piece) - (-rest // piece)).sum())
    if keys <= key_block:
        loads, loaded_keys = 1, keys
    else:
        loads, loaded_keys = int(-(-reach // key_block).sum()), int(reach.sum())
        if reach.max() > key_block and band.low > 1 - queries:
            # A window slides across the blocks' edges, which may cut a tile's keys once more.
            strips, pieces = strips + len(widths), pieces + len(widths)
    return Work(len(widths), int(widths.sum()), strips, pieces, len(reach), loads, loaded_keys)
