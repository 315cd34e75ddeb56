"""What the forward kernel takes under a plan, in closed form: SBUF, instructions and time.

The exact path is part of every kernel, so it counts towards the first two. See `exact_cost.py`.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from nki_kernels.chips import Chip
from nki_kernels.core import costs
from nki_kernels.kernels.attention.records import (
    DIVIDED_HEADS,
    FIRST_LOAD,
    STEP_ROWS,
    WATCHED_KEYS,
    Diagonals,
    ForwardBlocking,
    key_masks,
)
from nki_kernels.kernels.spans import BANK, TILE, ceil_div, round_up, span
from nki_kernels.ops.attention import exact_cost
from nki_kernels.ops.attention.problem import AttentionProblem

PART_NS = 60_000
"""The least work in a part of the guard. Computing one again costs about 20 us more than that."""
MAX_PARTS = 16
RUN_STALL_NS = 40
"""Fitted: what the engines lose when the sums in PSUM change, or the block of queries."""


class Spare(NamedTuple):
    """The engines that take the sums out of PSUM, and that divide them."""

    copier: str
    divider: str


SPARES = (Spare("vector", "vector"), Spare("scalar", "vector"), Spare("scalar", "scalar"))


class Steps(NamedTuple):
    """Counts for the busier core. A run is a step's rows against one block of keys."""

    rows: float
    runs: float
    steps: float
    key_tiles: float
    columns: float


def can_guard(problem: AttentionProblem, chip: Chip) -> bool:
    """Whether the kernel can do without row maxima. Rows that the band leaves empty would fail."""
    is_sparse = problem.band.has_empty_rows(span(0, problem.queries), problem.keys)
    is_narrow = problem.dim <= TILE and problem.v_dim < BANK
    return chip.generation >= 3 and problem.dtype == "bfloat16" and is_narrow and not is_sparse


def squares(problem: AttentionProblem) -> int:
    """The most in a step. Two steps take the banks of PSUM that the sums and any draws leave."""
    return 4 if problem.drops else 12


def parts(problem: AttentionProblem, chip: Chip, lnc: int, plan: ForwardBlocking) -> int:
    if plan.exact:
        return 1
    blocks = math.ceil(exact_cost.work_of(problem, lnc, plan).q_blocks)
    # Options that are data slow the exact path down, which leaves less time to start parts.
    least_ns = PART_NS * (2.5 if problem.option_loads or problem.has_segments else 1)
    return max(min(int(_usual_ns(problem, chip, lnc, plan) / least_ns), blocks, MAX_PARTS), 1)


def sbuf_bytes(problem: AttentionProblem, chip: Chip, plan: ForwardBlocking) -> int:
    """An upper bound for a partition, with the output in float32."""
    exact = exact_cost.sbuf_bytes(problem, chip, plan)
    if plan.exact:
        return exact
    tiles, keys = plan.head_block * plan.query_block // TILE, plan.key_block
    v_row, step = round_up(problem.v_dim + 1, 16), squares(problem) * TILE
    # Beside a block and the next, those of the last three steps are still in use.
    steps = plan.head_block * ceil_div(plan.query_block, STEP_ROWS)
    blocks = 2 + ceil_div(3, steps)
    if problem.is_banded and problem.keys <= keys:
        steps *= max(ceil_div(problem.queries, plan.query_block) // 2, 1)
    else:
        steps *= ceil_div(keys, step)
    kv_heads = (2 + ceil_div(3, steps)) * ceil_div(plan.head_block, problem.group)
    total = blocks * tiles * (2 * TILE + 8 * v_row + 32) + 32 * v_row
    total += kv_heads * keys // TILE * 2 * (TILE + v_row)
    total += step * (8 + 4 * (problem.bias_shape is not None or problem.scoring.is_capped))
    # Tiles of options are made ahead, and kept for the other heads.
    held = 5 * step + 2 * keys * (plan.head_block > 1)
    total += held * (problem.option_bytes + 3 * (problem.mask_shape is not None))
    total += problem.has_segments * (2 * held + 4 * blocks * plan.query_block)
    total += blocks * exact_cost.code_bytes(problem, plan) + 4 * step * problem.drops
    return max(total + 40 * tiles + 2048, exact + 512)


def instructions(problem: AttentionProblem, chip: Chip, lnc: int, plan: ForwardBlocking) -> int:
    """An upper bound on what the busier core unrolls to."""
    exact = exact_cost.instructions(problem, chip, lnc, plan)
    if plan.exact:
        return exact
    work, steps = exact_cost.work_of(problem, lnc, plan), _steps(problem, lnc, plan)
    drops, kv_heads = problem.drops, ceil_div(plan.head_block, problem.group)
    loads = (problem.bias_shape is not None) + _has_keep(problem)
    total = work.columns / TILE * (1 + drops) + work.strips * (1 + drops)
    total += steps.key_tiles * (1 + 2 * drops + problem.has_segments + loads / 2)
    total += steps.steps * (1 + 3 * problem.scoring.is_capped + 5 * loads)
    total += 2 * steps.steps * problem.has_segments + 8 * steps.rows
    total += 4 * work.query_tiles * problem.is_banded + work.q_blocks * (28 + 2 * plan.head_block)
    total += (
        (work.kv_blocks + plan.key_block / FIRST_LOAD) * kv_heads * (7 + 8 * problem.option_loads)
    )
    if problem.mask_shape is not None:
        total += problem.batch * (4 * ceil_div(problem.keys, TILE**2) + 16) * problem.is_banded
        total += 4 * work.q_blocks + steps.rows
    total += 2 * (work.loaded_keys / WATCHED_KEYS + 2 * work.kv_blocks * kv_heads)
    return exact + int(total) + 40 * parts(problem, chip, lnc, plan)


def price_ns(problem: AttentionProblem, chip: Chip, lnc: int, plan: ForwardBlocking) -> float:
    """The usual time. That of the exact path counts a little, so that it has good steps too."""
    exact = exact_cost.price_ns(problem, chip, lnc, plan)
    return exact if plan.exact else 0.99 * _usual_ns(problem, chip, lnc, plan) + 0.01 * exact


def spare_engines(problem: AttentionProblem, chip: Chip, lnc: int, plan: ForwardBlocking) -> Spare:
    return min(SPARES, key=lambda spare: _busy_ns(problem, chip, lnc, plan, spare))


def _usual_ns(problem: AttentionProblem, chip: Chip, lnc: int, plan: ForwardBlocking) -> float:
    """The launch, the busiest engine's time, and the filling and draining of the pipeline."""
    token_ns = exact_cost.token_ns(problem, chip, lnc)
    first_keys = ceil_div(plan.head_block, problem.group) * min(plan.key_block, FIRST_LOAD)
    if problem.low > 1 - problem.queries and problem.keys <= plan.key_block:
        first_keys *= 2 * ceil_div(plan.key_block, FIRST_LOAD)  # A window starts on the last keys.
    ramps = (plan.head_block * plan.query_block + first_keys / 2) * token_ns
    ramps += 2 * costs.DMA_LATENCY_NS + 1500 + 1500 * (lnc - 1)
    busy = min(_busy_ns(problem, chip, lnc, plan, spare) for spare in SPARES)
    changes = _steps(problem, lnc, plan).runs + exact_cost.work_of(problem, lnc, plan).q_blocks
    return costs.launch_ns(lnc) + ramps + busy + RUN_STALL_NS * changes


def _busy_ns(
    problem: AttentionProblem, chip: Chip, lnc: int, plan: ForwardBlocking, spare: Spare
) -> float:
    """Engines never overlap perfectly, least of all when several are nearly as busy."""
    work, steps = exact_cost.work_of(problem, lnc, plan), _steps(problem, lnc, plan)
    scalar, tensor, vector = _scores_ns(problem, chip, plan, work, steps)
    columns, tiles = problem.v_dim + 1, work.query_tiles
    divisions = steps.rows / (min(plan.head_block, DIVIDED_HEADS) if problem.queries <= TILE else 1)
    vector += costs.vector_ns(chip, tiles * (1.5 * columns + 6), 3 * divisions + 6 * work.q_blocks)
    key_tiles = math.ceil(problem.batch * problem.kv_heads / lnc) * ceil_div(problem.keys, TILE)
    on_chip = ceil_div(plan.head_block, problem.group) * plan.key_block
    watched = key_tiles * TILE / min(on_chip, WATCHED_KEYS)
    vector += costs.vector_ns(chip, key_tiles * columns, 3 * watched)
    # The scalar engine can't add to the totals of an earlier block of keys.
    copied, divided = (tiles * (engine == "scalar") for engine in spare)
    scalar += costs.scalar_ns(chip, (copied + divided) * columns, copied + divided)
    vector += costs.vector_ns(chip, (work.strips - copied) * columns, work.strips - copied)
    vector += costs.vector_ns(chip, (tiles - divided) * columns / 2, tiles - divided)
    gpsimd = _pairing_ns(problem, chip, plan, steps)
    busy = (scalar, tensor, vector, gpsimd, *_dma_ns(problem, chip, lnc, plan))
    return float(math.hypot(*(ns**12 for ns in busy)) ** (1 / 12))


def _scores_ns(
    problem: AttentionProblem,
    chip: Chip,
    plan: ForwardBlocking,
    work: exact_cost.Work,
    steps: Steps,
) -> tuple[float, float, float]:
    """What the scores and weights take of the scalar, tensor and vector engines."""
    width, tiles = steps.columns / steps.key_tiles, work.columns / TILE
    scalar = costs.scalar_ns(chip, steps.columns, steps.steps)
    if problem.scoring.is_capped:  # No table has both tanh and the log of an lse.
        scalar = 2 * scalar + 2 * work.q_blocks * costs.TABLE_LOAD_NS
    scores_ns = steps.key_tiles * _matmul_ns(chip, width)
    tensor = scores_ns + tiles * _matmul_ns(chip, problem.v_dim + 1)
    passes = (problem.bias_shape is not None) + (_has_keep(problem) or problem.has_segments) / 2
    if _has_keep(problem):  # The first head that takes a mask is slower than the others.
        passes += 0.5 / _sharing(problem.mask_shape, plan)
    vector = passes * costs.vector_ns(chip, steps.columns, steps.steps)
    if problem.has_segments:
        vector += costs.vector_ns(chip, steps.columns / 2, steps.key_tiles) / plan.head_block
    if problem.drops:
        tensor += scores_ns + tiles * _matmul_ns(chip, 1)
        vector += costs.vector_ns(chip, steps.columns, steps.key_tiles)
    return scalar, tensor, vector


def _pairing_ns(
    problem: AttentionProblem, chip: Chip, plan: ForwardBlocking, steps: Steps
) -> float:
    """What GpSimd takes to pair a mask's bytes for the DMA, however few the queries of a step."""
    shape = problem.mask_shape
    if shape is None or min(shape[2:]) == 1:
        return 0.0
    sharing = _sharing(shape, plan)
    elements = 2 * TILE * steps.key_tiles + steps.columns * (sharing > 1)
    return costs.gpsimd_ns(chip, elements, steps.steps) / sharing


@functools.lru_cache(maxsize=256)
def _matmul_ns(chip: Chip, moving: float) -> float:
    return float(costs.matmul_ns(chip, "bfloat16", TILE, moving))


def _dma_ns(
    problem: AttentionProblem, chip: Chip, lnc: int, plan: ForwardBlocking
) -> tuple[float, float]:
    """The time to move the bytes, and to issue the instructions."""
    work, steps = exact_cost.work_of(problem, lnc, plan), _steps(problem, lnc, plan)
    moving = (work.loaded_keys + work.query_tiles * TILE) * exact_cost.token_ns(problem, chip, lnc)
    issued = 2.0 * (work.q_blocks + work.kv_blocks)
    scores = steps.columns * TILE
    if shape := problem.bias_shape:
        issued += steps.steps / _sharing(shape, plan)
        nbytes = scores * costs.itemsize(problem.bias_dtype or "") / _sharing(shape, plan)
        moving += (min(shape[2:]) > 1) * costs.dma_transpose_ns(chip, lnc, nbytes)
    if (shape := problem.mask_shape) and _has_keep(problem):
        issued += steps.steps / _sharing(shape, plan)
        nbytes = (min(shape[2:]) > 1) * scores / _sharing(shape, plan)
        moving += costs.dma_ns(chip, lnc, nbytes)
        moving += costs.dma_transpose_ns(chip, lnc, nbytes, on_chip=True)
    elif shape and (shape[1] > 1 or problem.keys > plan.key_block):
        issued += 2 * work.kv_blocks
    return moving, costs.issue_ns(chip, issued)


def _sharing(shape: tuple[int, ...] | None, plan: ForwardBlocking) -> int:
    """The heads that one load of a bias or mask serves."""
    return plan.head_block if shape and shape[1] == 1 else 1


def _has_keep(problem: AttentionProblem) -> bool:
    """Whether the mask takes a pass over the weights, as one of keys doesn't."""
    return problem.mask_shape is not None and not key_masks(problem.mask_shape, problem.group)


@functools.lru_cache(maxsize=1024)
def _steps(problem: AttentionProblem, lnc: int, plan: ForwardBlocking) -> Steps:
    sizes = (plan.query_block, plan.key_block, squares(problem))
    head = _steps_of_a_head(problem.queries, problem.keys, problem.band, *sizes)
    heads = exact_cost.work_of(problem, lnc, plan).query_tiles / ceil_div(problem.queries, TILE)
    return Steps(*(count * heads for count in head))


@functools.lru_cache(maxsize=1024)
def _steps_of_a_head(
    queries: int, keys: int, band: Diagonals, query_block: int, key_block: int, most: int
) -> Steps:
    first = np.arange(0, queries, TILE)
    first = first[first % query_block % STEP_ROWS == 0]
    last = np.append(first[1:], queries)
    start = np.clip(first + band.low, 0, keys - 1) // TILE
    tiles = np.maximum(ceil_div(np.minimum(last + band.high, keys), TILE) - start, 1)
    widest = most // ceil_div(last - first, TILE)
    whole, rest = np.divmod(tiles, key_block // TILE)
    runs = int((whole + (rest > 0)).sum())
    steps = int((whole * ceil_div(key_block // TILE, widest) + ceil_div(rest, widest)).sum())
    # A window slides across the blocks' edges, which may cut the rows' keys once more.
    cut = len(first) * (keys > key_block and band.low > 1 - queries)
    columns = int((tiles * (last - first)).sum())
    return Steps(len(first), runs + cut, steps + cut, int(tiles.sum()), columns)
