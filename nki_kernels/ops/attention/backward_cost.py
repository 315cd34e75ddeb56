"""What a backward plan takes at most, in closed form: instructions and SBUF."""

from functools import partial
from typing import NamedTuple

import numpy as np

from nki_kernels.chips import Chip
from nki_kernels.kernels.attention.backward_records import BackwardBlocking
from nki_kernels.kernels.spans import BANK, TILE, ceil_div, round_up
from nki_kernels.ops.attention.backward_bias import sharing
from nki_kernels.ops.attention.problem import AttentionProblem

# Beyond this many query blocks a walk is bounded and not counted, so that planning stays quick.
_MOST_COUNTED_BLOCKS = 2**14
# The steps from a load to the last store that depends on it.
_PIPELINE_DEPTH = 5
# More than the instructions of one launch allow.
_MOST_HEADS = 2048
# The instructions, beyond those that a walk has to spare, that decide on a renormalizing pass.
SKIP_CHECK = 20
# The most instructions that dsinks takes for each head, and for each block of its queries.
SINKS_PER_HEAD = 8
SINKS_PER_BLOCK = 54


class Walk(NamedTuple):
    """What the busier core does for one key head. A block of keys may be loaded several times."""

    q_blocks: int
    kv_loads: int
    steps: int
    kv_blocks: int


def walk(problem: AttentionProblem, plan: BackwardBlocking) -> Walk:
    block, resident, kv_blocks = plan.block, plan.resident, ceil_div(problem.keys, plan.block)
    rows = plan.query_block
    in_turn = problem.group if sharing(problem, plan, plan.cores).splits_positions else 1
    if problem.group * problem.queries > _MOST_COUNTED_BLOCKS * rows:
        q_blocks = round_up(
            ceil_div(problem.group * ceil_div(problem.queries, rows), plan.cores), in_turn
        )
        seen = min(kv_blocks, max(problem.high - problem.low, 0) // block + rows // block + 2)
        loads = ceil_div(q_blocks, resident) * min(
            kv_blocks, seen + plan.cores * resident * rows // block
        )
        return Walk(q_blocks, min(loads, q_blocks * seen), q_blocks * seen, kv_blocks)
    top = np.arange(0, problem.queries, rows)[::-1].repeat(problem.group)
    start = np.clip(top + problem.low, 0, problem.keys)
    stop = np.clip(np.minimum(top + rows, problem.queries) + problem.high, 0, problem.keys)
    first, last = start // block, np.where(start < stop, -(-stop // block), start // block)
    owner = (np.arange(len(top)) // in_turn + 1) // 2 % plan.cores
    walks = []
    for core in np.unique(owner):
        lows, highs = first[owner == core], last[owner == core]
        passes = np.arange(0, len(lows), resident)
        loads = int((np.maximum.reduceat(highs, passes) - np.minimum.reduceat(lows, passes)).sum())
        steps = int((highs - lows).sum())
        walks.append((len(lows), min(loads, steps), steps, kv_blocks))
    return Walk(*map(max, zip(*walks, strict=True)))


def instructions(
    problem: AttentionProblem, chip: Chip, plan: BackwardBlocking, counts: Walk
) -> int:
    """An upper bound on the instructions of a walk."""
    strips, columns = map(_tiles, step_shape(problem, plan))
    dims, v_dims, bias_grad = _tiles(problem.dim), _tiles(problem.v_dim), problem.bias_grad

    transpose, step = partial(transposing, chip), step_instructions(problem, chip, plan)
    # The band cuts two steps at each end of a square query block, and lengths are ragged once.
    edges = (
        min(counts.steps, 4 * counts.q_blocks * plan.query_block // plan.block)
        * (3 + bias_grad)
        * strips
    )
    edges += 5 * min(counts.steps, counts.q_blocks + problem.group * counts.kv_blocks)
    queries = 52 + 2 * transpose(strips, dims) + transpose(strips, v_dims) + 3 * problem.drops
    both = transpose(columns, dims) + transpose(columns, v_dims, 2 * columns + 2)
    load = 13 + dims + v_dims + both + (6 + 2 * columns * dims) * (problem.mask_shape is not None)
    cleared = 3 * counts.kv_blocks * counts.q_blocks * plan.cores * bias_grad
    total = counts.steps * step + edges + counts.q_blocks * queries + counts.kv_loads * load
    return total + counts.kv_blocks * (26 + both) + cleared


def step_instructions(problem: AttentionProblem, chip: Chip, plan: BackwardBlocking) -> int:
    """At most, without the band's edges."""
    strips, columns = map(_tiles, step_shape(problem, plan))
    dims, v_dims, bias_grad = _tiles(problem.dim), _tiles(problem.v_dim), problem.bias_grad
    if plan.transposed_sums:
        products = (
            strips * (dims + v_dims)
            + dims * (columns + 1)
            + strips * transposing(chip, 1, columns, 1)
        )
    else:
        banks, v_banks = ceil_div(problem.dim, BANK), ceil_div(problem.v_dim, BANK)
        products = (banks + v_banks) * columns * (strips + 1) + banks * strips * (columns + 1)
        products += strips * (columns + 2)
    strip = dims + v_dims + 4 + 5 * problem.scoring.is_capped + 2 * problem.has_segments
    strip += problem.option_loads + bias_grad + 4 * problem.drops
    return strips * strip + products + problem.option_loads + (strips + 13) * bias_grad


def transposing(chip: Chip, rows: int, columns: int, by_dma: int = 4) -> int:
    """The most instructions that transpose so many tiles."""
    return by_dma if chip.generation >= 3 else rows * columns + 2 * max(rows, columns) + 3


def sbuf_bytes(problem: AttentionProblem, plan: BackwardBlocking) -> int:
    """An upper bound on the bytes of a partition in use at once."""
    tiles = _tiles(min(plan.block, max(problem.queries, problem.keys)))
    size, length = problem.itemsize, tiles * TILE
    q, v = (_tiles(dim) * length for dim in (problem.dim, problem.v_dim))
    held = 2 * size * (q + v) + 4 * q + 64 * tiles
    # Two more query blocks are loading, and three are on their way out with their dq alone.
    staying = 1 if problem.keys <= plan.block else plan.resident * plan.together
    queries = (staying + 2) * held + 16 * v + (12 + 2 * size) * q
    keys = size * (_PIPELINE_DEPTH * q + 3 * (q + v)) + (8 + 2 * size) * (q + v)
    keys += 12 * length * problem.has_segments
    options = 8 * (problem.bias_shape is not None) + 2 * (problem.mask_shape is not None)
    scores = 7 * size + options + 4 * problem.scoring.is_capped
    scores += (10 + 8 * problem.scoring.is_capped) * problem.bias_grad
    if problem.drops:  # the codes, and the weights that are kept
        queries, keys = queries + 2 * (staying + 4) * length, keys + 6 * length
        scores += 3 * size + 4
    # A stack lasts for several steps, so fewer of them are under way at once than single blocks.
    stacks, kv_stacks = (max(1, 0.7 * n) for n in (plan.stack, ceil_div(plan.stack, problem.group)))
    signs = 4 * min(problem.batch * problem.heads, _MOST_HEADS) * problem.drops
    by_queries = stacks * queries + (scores * tiles + 12) * length
    return int(by_queries * plan.query_block / plan.block + kv_stacks * keys) + signs


def step_shape(problem: AttentionProblem, plan: BackwardBlocking) -> tuple[int, int]:
    return min(plan.query_block, problem.queries), min(plan.block, problem.keys)


def _tiles(count: int) -> int:
    return ceil_div(count, TILE)
