"""Rules of thumb for kernels over groups: the heights of blocks, the loops, and their buffers.

No plan reads the sizes. It knows the rows and the groups, and so the mean size.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from nki_kernels.chips import LOOP_ITERATION_NS, Chip
from nki_kernels.core import costs
from nki_kernels.core.op import Priced
from nki_kernels.kernels.grouped.schedule import OuterSchedule, Pass, ProductPass
from nki_kernels.kernels.matmul.schedule import ENGINES, Format, Route, Stream, Strips
from nki_kernels.kernels.spans import BANK, TILE, ceil_div, round_up
from nki_kernels.ops.matmul.layout import STRIPS_BYTES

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


def _heights(tallest: int, block_ns: Callable[[int], float]) -> list[int]:
    heights = [tallest]
    for height in range(tallest - TILE, 0, -TILE):
        own_ns, taller_ns = block_ns(height), block_ns(heights[-1])
        if taller_ns >= min(TALLER_BY * own_ns, own_ns + ITERATION_NS):
            heights.append(height)
    return heights


def passes(rows: int, groups: int, tallest: int, block_ns: Callable[[int], float]) -> list[Pass]:
    """The loops for blocks of up to `tallest` rows, given the time of a block of each height.

    Unrolling saves iterations, but on average half of a loop's last one is wasted.
    """
    heights = _heights(tallest, block_ns)
    blocks = max(min(groups, rows), ceil_div(rows, tallest))

    def unroll(height: int) -> int:
        best = math.sqrt(2 * blocks / len(heights) * ITERATION_NS / block_ns(height))
        return max(1, min(round(best), MOST_UNROLLED, blocks, ceil_div(rows, height - TILE + 1)))

    return [Pass(height, unroll(height)) for height in heights]


def ladder(height: int, blocks: float, spare_ns: float, step: int = 2) -> list[Pass]:
    """Loops that unroll less and less, so that few iterations make up any number of `blocks`.

    `spare_ns` is what each block that an iteration lacks wastes. An iteration runs if that is less
    than what the next loops' own would cost.
    """
    unrolls = [2 ** int(math.log2(max(1, min(blocks, TOP_RUNG))))]
    while unrolls[-1] > 1 and unrolls[-1] * spare_ns > step * ITERATION_NS:
        unrolls.append(ceil_div(unrolls[-1], step))
    ratio = (step - 1) * ITERATION_NS / spare_ns
    return [Pass(height, unroll, slack=ratio / (ratio + unroll)) for unroll in unrolls]


def most_unrolled(block_ns: float) -> float:
    return ITERATIONS_WORTH * ITERATION_NS / block_ns


def passes_in_turns(
    problem: GroupedProblem, lnc: int, tallest: int, block_ns: Callable
) -> list[Pass]:
    """`passes` for many small groups, which the cores take in turn: with the blocks of one core.

    Shorter blocks fill up a taller loop's last iteration, which wastes only that difference.
    """
    heights = _heights(tallest, block_ns)
    blocks = max(min(problem.groups, problem.rows), ceil_div(problem.rows, tallest))
    loops, mean = [], min(problem.rows / problem.groups, tallest)
    for height, shorter in itertools.pairwise([*heights, 0]):
        is_usual = shorter <= mean <= height
        expected = ceil_div(blocks, lnc) / (8 if not is_usual else 2 if len(heights) > 1 else 1)
        spare_ns = block_ns(height) - (block_ns(shorter) if shorter else 0)
        rungs = min(expected, most_unrolled(block_ns(height)))
        loops += ladder(height, rungs, spare_ns, step=4 if shorter else 2)
    return loops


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
            loops = list({(each.height, each.unroll): each for each in halved}.values())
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


def product_ns(chip: Chip, dtype: str, m: int, k: int, n: int) -> float:
    """The tensor engine's time, with m and k in whole tiles."""
    matmuls = ceil_div(m, TILE) * ceil_div(k, TILE) * n / min(n, BANK)
    return matmuls * costs.matmul_ns(chip, dtype, TILE, min(n, BANK))


@lru_cache(maxsize=1024)
def outer_plan(problem: GroupedProblem, chip: Chip, lnc: int, limit: int) -> Priced:
    """A block's rows are the depth of one sum in PSUM, so the taller it is, the narrower."""
    layout = _OuterLayout(problem, chip, lnc)
    most = layout.buffer_bytes // (BANK * costs.itemsize(problem.dtype)) * TILE
    tallest = tallest_heights(problem, most)[0]
    rows = max(problem.rows, problem.groups)  # An idle group takes a block too.
    if layout.in_turns:
        loops = passes_in_turns(replace(problem, rows=rows), lnc, tallest, layout.block_ns)
    else:
        loops = passes(rows, problem.groups, tallest, layout.block_ns)
    return within(limit, loops, layout.priced)


class _OuterLayout:
    """A core's part of a group's result, `k` x `n`, and its buffers: two for each side."""

    def __init__(self, problem: GroupedProblem, chip: Chip, lnc: int) -> None:
        self.problem, self.chip, self.lnc = problem, chip, lnc
        self.k, self.n, self.in_turns = problem.k, problem.n, problem.groups >= MANY_GROUPS
        if not self.in_turns and (self.n >= self.k or self.k <= TILE):
            self.n = ceil_div(self.n, lnc)
        elif not self.in_turns:
            self.k = round_up(ceil_div(self.k, lnc), TILE)
        self.buffer_bytes = (room(chip, problem.groups) - 2 * STRIPS_BYTES) // 4

    def buffers(self, loop: Pass, out_dtype: str) -> ProductPass:
        dtype = self.problem.dtype
        banks = self.buffer_bytes // costs.block_bytes(loop.height, BANK, dtype)
        down, across = even(self.k, min(banks, 4) * BANK), min(self.n, min(banks, 4) * BANK)
        left, right = (Stream("copy", dtype, dtype, loop.height, w, 2, 1) for w in (down, across))
        tiles = min(ceil_div(down, TILE), 4 * BANK // across)  # Narrow results take taller strips.
        strips = replace(row_strips(tiles * across, out_dtype), rows=tiles * TILE, columns=across)
        return ProductPass(loop.height, loop.unroll, left, right, strips, slack=loop.slack)

    def block_ns(self, height: int) -> float:
        k, n, dtype = self.k, self.n, self.problem.dtype
        moved = k * n * costs.itemsize(self.problem.out_dtype)
        moved += height * (k + n) * costs.itemsize(dtype)
        multiply_ns = product_ns(self.chip, dtype, k, height, n)
        return max(multiply_ns, costs.dma_ns(self.chip, self.lnc, moved))

    def instructions(self, plan: ProductPass) -> int:
        panels = plan.unroll * ceil_div(self.k, plan.a.width) * ceil_div(self.n, plan.b.width)
        sums = ceil_div(plan.b.width, BANK) * (plan.height // TILE + 1)
        loads = (load_instructions(self.chip, x, panels, gathered=True) for x in (plan.a, plan.b))
        return panels * ceil_div(plan.a.width, TILE) * (sums + 3) + sum(loads) + 20 * plan.unroll

    def priced(self, loops: Sequence[Pass]) -> Priced:
        problem, turns = self.problem, self.lnc if self.in_turns else 1
        short = tuple(self.buffers(each, problem.out_dtype) for each in loops)
        # Long groups are few, so their last blocks get fewer heights, and no unrolling.
        heights = list(dict.fromkeys(each.height for each in loops))
        rarely = heights[:: ceil_div(len(heights), 4)] if problem.rows > heights[0] else []
        long = tuple(self.buffers(Pass(height, 1), "float32") for height in rarely)
        count = sum(map(self.instructions, short + long + long[:1]))
        count += (1 + bool(long)) * table_instructions(problem, loops)
        short = tuple(replace(each, unroll=turns * each.unroll) for each in short)
        count += 6 * sum(each.unroll for each in short)
        ns = costs.launch_ns(self.lnc) + mean_ns(problem, loops, self.block_ns) / turns
        return Priced(OuterSchedule(short, long, self.in_turns), ns, count)
