"""What a backward plan takes, in closed form: instructions, SBUF and time."""

from typing import NamedTuple

import numpy as np

from nki_kernels.chips import Chip
from nki_kernels.core import costs
from nki_kernels.kernels.attention.records import BackwardBlocking
from nki_kernels.kernels.spans import TILE, ceil_div
from nki_kernels.ops.attention.problem import AttentionProblem

# Beyond this many query blocks a walk is bounded and not counted, so that planning stays quick.
_MOST_COUNTED_BLOCKS = 2**14
# The steps from a load to the last store that depends on it.
_PIPELINE_DEPTH = 5
# The most instructions that dsinks takes for each head, and for each block of its queries.
SINKS_PER_HEAD = 8
SINKS_PER_BLOCK = 46


class Walk(NamedTuple):
    """What the busier core does for one key head. A block of keys may be loaded several times."""

    q_blocks: int
    kv_loads: int
    steps: int
    kv_blocks: int


def walk(problem: AttentionProblem, plan: BackwardBlocking) -> Walk:
    block, resident, kv_blocks = plan.block, plan.resident, ceil_div(problem.keys, plan.block)
    if problem.group * problem.queries > _MOST_COUNTED_BLOCKS * block:
        q_blocks = ceil_div(problem.group * ceil_div(problem.queries, block), plan.cores)
        seen = min(kv_blocks, max(problem.high - problem.low, 0) // block + 3)
        loads = ceil_div(q_blocks, resident) * min(kv_blocks, seen + plan.cores * resident)
        return Walk(q_blocks, min(loads, q_blocks * seen), q_blocks * seen, kv_blocks)
    top = np.arange(0, problem.queries, block)[::-1].repeat(problem.group)
    start = np.clip(top + problem.low, 0, problem.keys)
    stop = np.clip(np.minimum(top + block, problem.queries) + problem.high, 0, problem.keys)
    first, last = start // block, np.where(start < stop, -(-stop // block), start // block)
    owner = (np.arange(len(top)) + 1) // 2 % plan.cores
    walks = []
    for core in np.unique(owner):
        lows, highs = first[owner == core], last[owner == core]
        passes = np.arange(0, len(lows), resident)
        loads = int((np.maximum.reduceat(highs, passes) - np.minimum.reduceat(lows, passes)).sum())
        steps = int((highs - lows).sum())
        walks.append((len(lows), min(loads, steps), steps, kv_blocks))
    return Walk(*map(max, zip(*walks, strict=True)))


def instructions(problem: AttentionProblem, chip: Chip, block: int, counts: Walk) -> int:
    """An upper bound on the instructions of a walk."""
    strips, columns = _tiles(min(block, problem.queries)), _tiles(min(block, problem.keys))
    dims, v_dims, bias_grad = _tiles(problem.dim), _tiles(problem.v_dim), problem.bias_grad

    def transpose(rows: int, columns: int, by_dma: int = 4) -> int:
        return by_dma if chip.generation >= 3 else rows * columns + max(rows, columns) + 4

    strip = 2 * (dims + v_dims) + 4 + 5 * problem.scoring.is_capped + 2 * problem.has_segments
    strip += problem.option_loads + bias_grad
    step = strips * strip + dims * (columns + 1) + transpose(strips, columns, by_dma=1)
    step += problem.option_loads + (strips + 11) * bias_grad
    # The band cuts at most two steps at each end of a query block, and lengths are ragged once.
    edges = min(counts.steps, 4 * counts.q_blocks) * (3 + bias_grad) * strips
    edges += 5 * min(counts.steps, counts.q_blocks + problem.group * counts.kv_blocks)
    queries = 52 + 2 * transpose(strips, dims) + transpose(strips, v_dims)
    both = transpose(columns, dims) + transpose(columns, v_dims)
    load = 13 + dims + v_dims + both + (6 + 2 * columns * dims) * (problem.mask_shape is not None)
    cleared = 2 * (counts.kv_blocks + 1) * (counts.q_blocks + problem.group) * bias_grad
    total = counts.steps * step + edges + counts.q_blocks * queries + counts.kv_loads * load
    return total + counts.kv_blocks * (26 + both) + cleared


def sbuf_bytes(problem: AttentionProblem, plan: BackwardBlocking) -> int:
    """An upper bound on the bytes of a partition in use at once."""
    tiles = _tiles(min(plan.block, max(problem.queries, problem.keys)))
    size, length = problem.itemsize, tiles * TILE
    q, v = (_tiles(dim) * length for dim in (problem.dim, problem.v_dim))
    held = 2 * size * (q + v) + 4 * q + 64 * tiles
    # Two more query blocks are loading, and three are on their way out with their dq alone.
    staying = 1 if problem.keys <= plan.block else plan.resident
    queries = (staying + 2) * held + 16 * v + (12 + 2 * size) * q
    keys = size * (_PIPELINE_DEPTH * q + 3 * (q + v)) + (8 + 2 * size) * (q + v)
    keys += 12 * length * problem.has_segments
    options = 8 * (problem.bias_shape is not None) + 2 * (problem.mask_shape is not None)
    scores = 7 * size + options + 12 * problem.bias_grad + 4 * problem.scoring.is_capped
    # A stack lasts for several steps, so fewer of them are under way at once than single blocks.
    stacks, kv_stacks = (max(1, 0.7 * n) for n in (plan.stack, ceil_div(plan.stack, problem.group)))
    return int(stacks * queries + kv_stacks * keys) + (scores * tiles + 12) * length


def walk_ns(
    problem: AttentionProblem, chip: Chip, lnc: int, plan: BackwardBlocking, counts: Walk
) -> float:
    """The time of a walk: that of the engine with the most to do."""
    rows, keys = min(plan.block, problem.queries), min(plan.block, problem.keys)
    strips, dims, v_dims = counts.steps * _tiles(rows), _tiles(problem.dim), _tiles(problem.v_dim)
    is_capped, size = problem.scoring.is_capped, problem.itemsize
    # Strips end with the band, so on average they are narrower than a block of keys.
    pairs = problem.visible_pairs * counts.q_blocks / ceil_div(problem.queries, plan.block)
    width = min(keys, pairs / max(counts.steps * rows, 1) + TILE / 2)

    tensor = strips * (3 * dims + 2 * v_dims) * costs.matmul_ns(chip, problem.dtype, TILE, width)
    passes = 1 + problem.option_loads + 2 * (problem.has_segments + problem.bias_grad) + is_capped
    sums = counts.steps * dims + counts.kv_loads * (dims + v_dims) + 2 * v_dims * counts.q_blocks
    vector = passes * strips * costs.vector_ns(chip, width) + sums * costs.vector_ns(chip, keys)
    scalar = strips * (1 + 2 * is_capped) * costs.scalar_ns(chip, width)

    both, scores = problem.dim + problem.v_dim, counts.steps * rows * keys
    waiting = 8 if counts.kv_loads > counts.kv_blocks else size
    tokens = counts.kv_loads * keys * (waiting + 2 * size) + counts.q_blocks * rows * 4 * size
    dma = costs.dma_ns(
        chip, lnc, tokens * both + scores * (problem.option_bytes + 4 * problem.bias_grad)
    )
    if chip.generation >= 3:
        dma += costs.dma_transpose_ns(chip, lnc, scores * size, on_chip=True)
    else:
        transposes = costs.transpose_cost(chip, problem.dtype, strips * _tiles(keys), carrier=None)
        tensor, vector = tensor + transposes.tensor_ns, vector + transposes.copy_ns
    ragged = 1.5 if max(rows, keys) > TILE and (rows % TILE or keys % TILE) else 1
    blocks = (
        7 * counts.kv_loads / ceil_div(plan.stack, problem.group) + 8 * counts.q_blocks / plan.stack
    )
    issued = counts.steps * (1 + problem.option_loads + 2 * problem.bias_grad) + ragged * blocks

    busy = (tensor, vector, scalar, dma, costs.issue_ns(chip, issued))
    # No overlap is perfect: of two plans with one bottleneck, the one that does less else wins.
    return 0.95 * max(busy) + 0.05 * sum(busy)


def _tiles(count: int) -> int:
    return ceil_div(count, TILE)
