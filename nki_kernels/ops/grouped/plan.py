"""Rules of thumb for kernels over groups: the heights of blocks, the loops, and their buffers.

No plan reads the sizes. It knows the rows and the groups, and so the mean size.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

from nki_kernels.chips import LOOP_ITERATION_NS, Chip
from nki_kernels.core import costs
from nki_kernels.core.op import Priced
from nki_kernels.kernels.grouped.schedule import GroupedSchedule, OuterSchedule, Pass, ProductPass
from nki_kernels.kernels.matmul.schedule import ENGINES, Format, Route, Stream, Strips
from nki_kernels.kernels.spans import BANK, TILE, ceil_div, round_up
from nki_kernels.ops.matmul.layout import STRIPS_BYTES, stream_bytes, strips_bytes
from nki_kernels.ops.matmul.weights import scaling_cost, streamed

ITERATION_NS = 2 * LOOP_ITERATION_NS
"""What an iteration costs, with the filling and the draining of its pipeline."""
MOST_UNROLLED = 16
TOP_RUNG = 32
"""The most that a `ladder` unrolls."""
ITERATIONS_WORTH = 40
"""An iteration need not be longer than so many times its own cost."""
MANY_GROUPS = 16
"""From so many on, the cores can take whole groups in turn and still end together."""
TALLER_BY = 1.1
"""A height gets a pass of its own if the next one up takes so much longer."""
PREFETCH = 2
CHUNK_BYTES = 2048
"""Of each row, in a chunk of K."""
RESERVED_BYTES = 24576
"""Of each partition, for the table's tiles, the epilogue's temporaries and the compiler."""


@dataclass(frozen=True)
class GroupedProblem:
    """`rows` in so many `groups`, each of which has a matrix of `k` x `n`."""

    rows: int
    groups: int
    k: int
    n: int
    dtype: str
    out_dtype: str
    transpose_b: bool = False
    has_residual: bool = False
    format: Format | None = None
    """That of matrices in 8 bits."""


def passes(rows: int, groups: int, tallest: int, block_ns: Callable[[int], float]) -> list[Pass]:
    """The loops for blocks of up to `tallest` rows, given the time of a block of each height.

    Unrolling saves iterations, but on average half of a loop's last one is wasted.
    """
    heights = [tallest]
    for height in range(tallest - TILE, 0, -TILE):
        own_ns, taller_ns = block_ns(height), block_ns(heights[-1])
        if taller_ns >= min(TALLER_BY * own_ns, own_ns + ITERATION_NS):
            heights.append(height)
    blocks = max(min(groups, rows), ceil_div(rows, tallest))

    def unroll(height: int) -> int:
        best = math.sqrt(2 * blocks / len(heights) * ITERATION_NS / block_ns(height))
        return max(1, min(round(best), MOST_UNROLLED, blocks, ceil_div(rows, height - TILE + 1)))

    return [Pass(height, unroll(height)) for height in heights]


def ladder(height: int, blocks: int, block_ns: float) -> list[Pass]:
    """Loops that halve their unrolling, so that few iterations make up any number of blocks."""
    most = max(1, min(blocks, TOP_RUNG, int(ITERATIONS_WORTH * ITERATION_NS / block_ns)))
    unrolls = [2 ** (most.bit_length() - 1)]
    while (
        unrolls[-1] > 1 and unrolls[-1] * block_ns > 2 * ITERATION_NS
    ):  # Else empty blocks cost less.
        unrolls.append(unrolls[-1] // 2)
    return [Pass(height, unroll) for unroll in unrolls]


def passes_in_turns(
    problem: GroupedProblem, lnc: int, tallest: int, block_ns: Callable
) -> list[Pass]:
    """`passes` for many small groups, which the cores take in turn: with the blocks of one core.

    Shorter blocks fill up a taller loop's last iteration, which wastes only that difference.
    """
    heights = [tallest]
    for height in range(tallest - TILE, 0, -TILE):
        if block_ns(heights[-1]) > TALLER_BY * block_ns(height):
            heights.append(height)
    blocks = max(min(problem.groups, problem.rows), ceil_div(problem.rows, tallest))
    blocks, loops = ceil_div(blocks, lnc), []
    for height, shorter in itertools.pairwise(heights):
        expected = blocks / (2 if shorter <= problem.rows / problem.groups else 16)
        best = math.sqrt(2 * expected * ITERATION_NS / (block_ns(height) - block_ns(shorter)))
        loops.append(Pass(height, 2 ** round(math.log2(max(1, min(best, expected))))))
    return loops + ladder(heights[-1], blocks, block_ns(heights[-1]))


def rows_stream(chip: Chip, dtype: str, depth: int, height: int, buffers: int) -> Stream:
    """For gathered rows that become rows of the result."""
    return Stream(_transposing(chip, dtype), dtype, dtype, depth, height, buffers, PREFETCH)


def weight_stream(chip: Chip, dtype: str, k_last: bool, depth: int, width: int) -> Stream:
    """For a group's matrix, of which each chunk is used once."""
    route: Route = _transposing(chip, dtype) if k_last else "copy"
    return Stream(route, dtype, dtype, depth, width, PREFETCH + 1, PREFETCH)


def row_strips(width: int, dtype: str) -> Strips:
    buffers = max(2, min(8, STRIPS_BYTES // costs.block_bytes(TILE, width, dtype)))
    return Strips(buffers, TILE, width, dtype)


def room(chip: Chip, groups: int) -> int:
    """The bytes of each partition that a loop's body may take."""
    return chip.sbuf_bytes - RESERVED_BYTES - 32 * groups


def _transposing(chip: Chip, dtype: str) -> Route:
    """A DMA that gathers transposes only 16-bit elements."""
    return "transpose" if chip.generation >= 3 and costs.itemsize(dtype) == 2 else "tensor"


def even(size: int, most: int) -> int:
    """The whole tiles that cut `size` into the fewest and evenest parts of at `most` so many."""
    return min(size, round_up(ceil_div(size, ceil_div(size, most)), TILE))


def tallest_heights(problem: GroupedProblem, most: int) -> range:
    """For the tallest block, best first. Twice the mean holds most groups whole."""
    wanted = min(max(2 * problem.rows // problem.groups, 2 * TILE), problem.rows, most)
    return range(round_up(wanted, TILE), 0, -TILE)


def within(limit: int, loops: Sequence[Pass], plan: Callable[[Sequence[Pass]], Priced]) -> Priced:
    """The plan for these loops, or for less of them if that would pass `limit` instructions."""
    while (priced := plan(loops)).instructions > limit:
        if any(each.unroll > 1 for each in loops):
            halved = (replace(each, unroll=ceil_div(each.unroll, 2)) for each in loops)
            loops = list(dict.fromkeys(halved))
        elif len(loops) > 1:
            loops = loops[len(loops) > 2 :: 2]
        else:
            break
    return priced


def table_instructions(problem: GroupedProblem, loops: Sequence[Pass]) -> int:
    slots = problem.rows // loops[0].height + problem.groups + max(each.unroll for each in loops)
    return 50 + 22 * ceil_div(slots, TILE) + sum(29 + 5 * each.unroll for each in loops)


def load_instructions(chip: Chip, stream: Stream, chunks: int, gathered: bool) -> int:
    """For so many chunks. The first of an iteration comes in pieces."""
    depth, width = ceil_div(stream.depth, TILE), ceil_div(stream.width, TILE)
    count = (chunks + 2) * 2 * (1 if not gathered else width if stream.k_last else depth)
    if stream.route in ENGINES:
        count += costs.transpose_cost(chip, stream.dtype, chunks * depth * width).instructions
    return count + 2 * width


def mean_ns(problem: GroupedProblem, loops: Sequence[Pass], block_ns: Callable) -> float:
    """With groups of one size."""
    used = min(problem.groups, problem.rows)
    size = ceil_div(problem.rows, used)
    blocks = ceil_div(size, loops[0].height)
    each_ns = block_ns(round_up(ceil_div(size, blocks), TILE)) + ITERATION_NS / loops[0].unroll
    return float(used * blocks * each_ns)


@lru_cache(maxsize=1024)
def product_plan(problem: GroupedProblem, chip: Chip, lnc: int, limit: int) -> Priced:
    """A block's rows stay in SBUF while its group's matrix streams past, if K lets them."""
    k, size = problem.k, costs.itemsize(problem.dtype)
    divide_columns = lnc == 1 or problem.n >= 2 * BANK or problem.groups < 8
    turns, n = (1, ceil_div(problem.n, lnc)) if divide_columns else (lnc, problem.n)
    depth = even(k, CHUNK_BYTES // size // (2 if chip.generation < 3 else 1))
    width = min(n, BANK * max(2 if problem.format else 1, CHUNK_BYTES // size // k))
    chunks, panels = ceil_div(k, depth), ceil_div(n, width)

    def product_pass(keeps: bool, each: Pass) -> ProductPass:
        buffers = max(PREFETCH + 1, keeps * chunks)
        a = rows_stream(chip, problem.dtype, depth, each.height, buffers)
        b = weight_stream(chip, problem.dtype, problem.transpose_b, depth, width)
        b, strips = streamed(b, problem.format, each.height), row_strips(width, problem.out_dtype)
        return ProductPass(each.height, each.unroll * turns, a, b, strips)

    def block_ns(height: int) -> float:
        matmuls = height // TILE * ceil_div(k, TILE) * n / min(n, BANK)
        multiply_ns = matmuls * costs.matmul_ns(chip, problem.dtype, TILE, min(n, BANK))
        moved = k * n * (1 if problem.format else size) + size * height * (k + n)
        return max(multiply_ns, costs.dma_ns(chip, lnc, moved))

    def priced(keeps: bool, loops: Sequence[Pass]) -> Priced:
        planned = tuple(product_pass(keeps, each) for each in loops)
        count = table_instructions(problem, planned) + 16 * ceil_div(problem.n, 4096)
        for loop, each in zip(loops, planned, strict=True):
            steps, tiles = loop.unroll * panels * chunks, each.height // TILE
            a_loads = loop.unroll * chunks if keeps else steps
            count += load_instructions(chip, each.a, a_loads, gathered=True)
            count += load_instructions(chip, each.b, steps, gathered=False)
            scaling = scaling_cost(chip, each.b, each.height, steps, steps, steps // chunks)
            count += scaling.instructions
            sums = tiles * ceil_div(width, BANK) * (ceil_div(k, TILE) + chunks + 4)
            count += loop.unroll * panels * (sums + 3 * tiles + 2)
        ns = costs.launch_ns(lnc) + mean_ns(problem, loops, block_ns) / turns
        return Priced(GroupedSchedule(planned, problem.n, divide_columns), ns, count)

    def fits(keeps: bool, height: int) -> bool:
        needed = _product_bytes(problem, product_pass(keeps, Pass(height, 1)))
        return needed <= room(chip, problem.groups)

    # A lone tile of rows waits for the weights, so it is better to load taller blocks again.
    heights = tallest_heights(problem, 12 * TILE)
    choices = [*((True, h) for h in heights[:-1] or heights), *((False, h) for h in heights)]
    keeps, tallest = next(choice for choice in choices if fits(*choice))
    loops = passes(ceil_div(problem.rows, turns), problem.groups // turns, tallest, block_ns)
    return within(limit, loops, partial(priced, keeps))


def _product_bytes(problem: GroupedProblem, plan: ProductPass) -> int:
    wide = (problem.k > plan.a.depth) + problem.has_residual
    blocks = costs.block_bytes(wide * plan.height + 2 * TILE, plan.b.width, "float32")
    return stream_bytes(plan.a) + stream_bytes(plan.b) + strips_bytes(plan.out) + blocks


@lru_cache(maxsize=1024)
def outer_plan(problem: GroupedProblem, chip: Chip, lnc: int, limit: int) -> Priced:
    """A block's rows are the depth of one sum in PSUM, so the taller it is, the narrower."""
    k, n, size = problem.k, problem.n, costs.itemsize(problem.dtype)
    in_turns = problem.groups >= MANY_GROUPS
    if not in_turns and (n >= k or k <= TILE):
        n = ceil_div(n, lnc)
    elif not in_turns:
        k = round_up(ceil_div(k, lnc), TILE)
    buffer_bytes = (room(chip, problem.groups) - 2 * STRIPS_BYTES) // 4
    tallest = tallest_heights(problem, buffer_bytes // (BANK * size) * TILE)[0]

    def outer_pass(dtype: str, each: Pass) -> ProductPass:
        widest = min(4 * BANK, buffer_bytes // (each.height // TILE * size) // BANK * BANK)
        down, across = even(k, widest), min(n, widest)
        left, right = (
            Stream("copy", problem.dtype, problem.dtype, each.height, width, 2, 1)
            for width in (down, across)
        )
        tiles = min(ceil_div(down, TILE), 4 * BANK // across)  # Narrow results take taller strips.
        strips = replace(row_strips(tiles * across, dtype), rows=tiles * TILE, columns=across)
        return ProductPass(each.height, each.unroll, left, right, strips)

    def block_ns(height: int) -> float:
        matmuls = height // TILE * ceil_div(k, TILE) * n / min(n, BANK)
        multiply_ns = matmuls * costs.matmul_ns(chip, problem.dtype, TILE, min(n, BANK))
        moved = k * n * costs.itemsize(problem.out_dtype) + size * height * (k + n)
        return max(multiply_ns, costs.dma_ns(chip, lnc, moved))

    def instructions(each: ProductPass) -> int:
        panels = each.unroll * ceil_div(k, each.a.width) * ceil_div(n, each.b.width)
        sums = ceil_div(each.b.width, BANK) * (each.height // TILE + 1)
        loads = (load_instructions(chip, x, panels, gathered=True) for x in (each.a, each.b))
        return panels * ceil_div(each.a.width, TILE) * (sums + 3) + sum(loads) + 20 * each.unroll

    def priced(loops: Sequence[Pass]) -> Priced:
        short = tuple(outer_pass(problem.out_dtype, each) for each in loops)
        # Long groups are few, so their last blocks get fewer heights, and no unrolling.
        heights = list(dict.fromkeys(each.height for each in loops))
        rarely = heights[:: ceil_div(len(heights), 4)] if problem.rows > heights[0] else []
        long = tuple(outer_pass("float32", Pass(height, 1)) for height in rarely)
        count = sum(map(instructions, short + long + long[:1]))
        count += (1 + bool(long)) * table_instructions(problem, loops)
        turns = lnc if in_turns else 1
        ns = costs.launch_ns(lnc) + mean_ns(problem, loops, block_ns) / turns
        short = tuple(replace(each, unroll=turns * each.unroll) for each in short)
        return Priced(
            OuterSchedule(short, long, in_turns), ns, count + 6 * sum(p.unroll for p in short)
        )

    rows = max(problem.rows, problem.groups)  # An idle group takes a block too.
    if in_turns:
        return within(
            limit, passes_in_turns(replace(problem, rows=rows), lnc, tallest, block_ns), priced
        )
    return within(limit, passes(rows, problem.groups, tallest, block_ns), priced)
