"""What a backward plan takes, in closed form: instructions, SBUF and time."""

from dataclasses import dataclass

import numpy as np

from nki_kernels.chips import DMA_ISSUE_NS, DMA_TRANSPOSE_ON_CHIP, PARTITIONS, TABLE_LOAD_NS, Chip
from nki_kernels.kernels.spans import ceil_div
from nki_kernels.ops.attention.problem import AttentionProblem

# What the vector and scalar engines spend on an instruction, beside a cycle for each element.
_VECTOR_OVERHEAD = 145
_SCALAR_OVERHEAD = 200
# Beyond this many query blocks a walk is bounded and not counted, so that planning stays quick.
_MOST_COUNTED_BLOCKS = 2**14
# The steps from a load to the last store that depends on it.
PIPELINE_DEPTH = 5
# The most instructions that dsinks takes for each head, and for each block of its queries.
SINKS_PER_HEAD = 8
SINKS_PER_BLOCK = 46


@dataclass(frozen=True)
class Walk:
    """What one core does for one key head: its query blocks, visits of key blocks, and steps."""

    blocks: int
    visits: int
    steps: int
    key_blocks: int


def walk(problem: AttentionProblem, block: int, resident: int, cores: int, shifted: bool) -> Walk:
    """The busier core's walk, if `cores` share a key head.

    With `shifted` it is an upper bound for any slice of this size, wherever the band crosses it.
    """
    key_blocks = _tiles(problem.keys, block)
    if shifted or problem.group * problem.queries > _MOST_COUNTED_BLOCKS * block:
        blocks = _tiles(problem.group * _tiles(problem.queries, block), cores)
        seen = min(key_blocks, max(problem.high - problem.low, 0) // block + 3)
        visits = _tiles(blocks, resident) * min(key_blocks, seen + cores * resident)
        return Walk(blocks, min(visits, blocks * seen), blocks * seen, key_blocks)
    top = np.arange(0, problem.queries, block)[::-1].repeat(problem.group)
    start = np.clip(top + problem.low, 0, problem.keys)
    stop = np.clip(np.minimum(top + block, problem.queries) + problem.high, 0, problem.keys)
    first, last = start // block, np.where(start < stop, -(-stop // block), start // block)
    owner = (np.arange(len(top)) + 1) // 2 % cores
    walks = []
    for core in np.unique(owner):
        lows, highs = first[owner == core], last[owner == core]
        chunks = np.arange(0, len(lows), resident)
        visits = int((np.maximum.reduceat(highs, chunks) - np.minimum.reduceat(lows, chunks)).sum())
        steps = int((highs - lows).sum())
        walks.append((len(lows), min(visits, steps), steps))
    blocks, visits, steps = (max(counts) for counts in zip(*walks, strict=True))
    return Walk(blocks, visits, steps, key_blocks)


def instructions(
    problem: AttentionProblem, chip: Chip, block: int, counts: Walk, bias_grad: bool
) -> int:
    """An upper bound on the instructions of a walk."""
    strips = _tiles(min(block, problem.queries))
    columns = _tiles(min(block, problem.keys))
    dims, v_dims = _tiles(problem.dim), _tiles(problem.v_dim)
    by_dma = chip.generation >= 3

    def turn(rows: int, columns: int) -> int:
        return 4 if by_dma else rows * columns + max(rows, columns) + 2

    has_bias, has_mask = problem.bias_shape is not None, problem.mask_shape is not None
    strip = 2 * (dims + v_dims) + 2 + 5 * problem.scoring.is_capped + 2 * problem.has_segments
    strip += has_bias + has_mask + bias_grad + 2
    step = strips * strip + dims * (columns + 1) + (1 if by_dma else turn(strips, columns))
    step += problem.scoring.is_capped + has_bias + has_mask + (strips + 11) * bias_grad
    # The band cuts at most two steps at each end of a query block, and lengths are ragged once.
    edges = min(counts.steps, 4 * counts.blocks) * (3 + bias_grad) * strips
    edges += 5 * min(counts.steps, counts.blocks + problem.group * counts.key_blocks)
    queries = 52 + 2 * turn(strips, dims) + turn(strips, v_dims)
    visit = 13 + dims + v_dims + turn(columns, dims) + turn(columns, v_dims)
    visit += (6 + 2 * columns * dims) * (problem.mask_shape is not None)
    finish = 26 + turn(columns, dims) + turn(columns, v_dims)
    cleared = 2 * (counts.key_blocks + 1) * (counts.blocks + problem.group) * bias_grad
    total = counts.steps * step + edges + counts.blocks * queries + counts.visits * visit
    return total + counts.key_blocks * finish + cleared


def sbuf_bytes(
    problem: AttentionProblem, block: int, resident: int, stack: int, bias_grad: bool
) -> int:
    """An upper bound on the bytes of a partition in use at once."""
    tiles = _tiles(min(block, max(problem.queries, problem.keys)))
    size, length = problem.itemsize, tiles * PARTITIONS
    q, v = (_tiles(dim) * length for dim in (problem.dim, problem.v_dim))
    held = 2 * size * (q + v) + 4 * q + 64 * tiles
    # Two more query blocks are loading, and three are on their way out with their dq alone.
    staying = 1 if problem.keys <= block else resident
    queries = (staying + 2) * held + 16 * v + (12 + 2 * size) * q
    keys = size * (PIPELINE_DEPTH * q + 3 * (q + v)) + (8 + 2 * size) * (q + v)
    keys += 12 * length * problem.has_segments
    options = 8 * (problem.bias_shape is not None) + 2 * (problem.mask_shape is not None)
    scores = (7 * size + options + 12 * bias_grad + 4 * problem.scoring.is_capped) * tiles * length
    # A stack lasts for several steps, so fewer of them are under way at once than single blocks.
    stacks = max(1.0, 0.7 * stack)
    return (
        int(stacks * queries + max(1.0, 0.7 * _tiles(stack, problem.group)) * keys)
        + scores
        + 12 * length
    )


def walk_ns(
    problem: AttentionProblem,
    chip: Chip,
    lnc: int,
    block: int,
    stack: int,
    counts: Walk,
    bias_grad: bool,
) -> float:
    """The time of a walk: that of the engine with the most to do."""
    rows, keys = min(block, problem.queries), min(block, problem.keys)
    strips, dims, v_dims = _tiles(rows), _tiles(problem.dim), _tiles(problem.v_dim)
    has_bias, has_mask = problem.bias_shape is not None, problem.mask_shape is not None
    has_cap = problem.scoring.is_capped
    # Strips end with the band, so on average they are narrower than a block of keys.
    pairs = problem.visible_pairs * counts.blocks / _tiles(problem.queries, block)
    width = min(keys, pairs / max(counts.steps * rows, 1) + PARTITIONS / 2)

    columns = strips * (3 * dims + 2 * v_dims) * max(width, 64)
    tensor = counts.steps * columns * (4 if problem.itemsize == 4 else 1) / chip.tensor_ghz

    passes = 1 + has_bias + has_mask + 2 * (problem.has_segments + has_cap + bias_grad)
    vector = counts.steps * strips * passes * (width + _VECTOR_OVERHEAD)
    sums = counts.steps * dims + counts.visits * (dims + v_dims) + 2 * v_dims * counts.blocks
    vector += sums * (keys + _VECTOR_OVERHEAD)
    scalar = counts.steps * strips * (1 + 2 * has_cap) * (width + _SCALAR_OVERHEAD)
    scalar = scalar / chip.scalar_ghz + counts.steps * has_cap * 2 * TABLE_LOAD_NS

    both = problem.dim + problem.v_dim
    carried = 8 if counts.visits > counts.key_blocks else problem.itemsize
    moved = counts.visits * keys * both * (carried + 2 * problem.itemsize)
    moved += counts.blocks * rows * both * 4 * problem.itemsize
    moved += counts.steps * rows * keys * (2 * has_bias + has_mask + 4 * bias_grad)
    dma = moved * lnc / chip.hbm_gbps(lnc)
    if chip.generation >= 3:
        turned = counts.steps * rows * keys * problem.itemsize
        dma += turned / (DMA_TRANSPOSE_ON_CHIP * chip.dma_gbps)
    else:
        vector += counts.steps * strips * _tiles(keys) * (PARTITIONS + _VECTOR_OVERHEAD)
    issued: float = counts.steps * (1 + has_bias + has_mask + 2 * bias_grad)
    ragged = 1.5 if max(rows, keys) > PARTITIONS and (rows % PARTITIONS or keys % PARTITIONS) else 1
    issued += ragged * (
        7 * counts.visits / _tiles(stack, problem.group) + 8 * counts.blocks / stack
    )
    issue = issued * DMA_ISSUE_NS

    busy = (tensor, vector / chip.vector_ghz, scalar, dma, issue)
    # No overlap is perfect: of two plans with one bottleneck, the one that does less else wins.
    return 0.95 * max(busy) + 0.05 * sum(busy)


def _tiles(count: int, size: int = PARTITIONS) -> int:
    return ceil_div(count, size)
