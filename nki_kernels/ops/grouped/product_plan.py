"""The plan of a grouped matmul: a block's rows stay in SBUF while its matrix streams past."""

from collections.abc import Sequence
from functools import lru_cache

from nki_kernels.chips import Chip
from nki_kernels.core import costs
from nki_kernels.core.op import Priced
from nki_kernels.kernels.grouped.schedule import GroupedSchedule, Pass, ProductPass
from nki_kernels.kernels.spans import BANK, TILE, ceil_div
from nki_kernels.ops.grouped import plan as grouped
from nki_kernels.ops.grouped.plan import CHUNK_BYTES, PREFETCH, GroupedProblem
from nki_kernels.ops.matmul.layout import stream_bytes, strips_bytes
from nki_kernels.ops.matmul.weights import scaling_cost, streamed

TALLEST = 14 * TILE
"""Taller blocks save little, and each height is more to compile."""


@lru_cache(maxsize=1024)
def product_plan(problem: GroupedProblem, chip: Chip, lnc: int, limit: int) -> Priced:
    # A lone tile of rows waits for the weights, so it is better to load taller blocks again.
    heights = grouped.tallest_heights(problem, TALLEST)
    keeping, streaming = (_Layout(problem, chip, lnc, keeps) for keeps in (True, False))
    choices = [*((keeping, h) for h in heights[:-1] or heights), *((streaming, h) for h in heights)]
    layout, tallest = next((layout, height) for layout, height in choices if layout.fits(height))
    if problem.rows <= 2 * TILE * problem.groups:
        loops = grouped.passes_in_turns(problem, layout.turns, tallest, layout.block_ns)
    else:
        share = ceil_div(problem.rows, layout.turns), problem.groups // layout.turns
        loops = grouped.passes(*share, tallest, layout.block_ns)
    return grouped.within(limit, loops, layout.priced)


class _Layout:
    """A core's chunks and panels. One that `keeps` a block's rows has a buffer for each chunk."""

    def __init__(self, problem: GroupedProblem, chip: Chip, lnc: int, keeps: bool) -> None:
        self.problem, self.chip, self.lnc, self.keeps = problem, chip, lnc, keeps
        self.divide_columns = lnc == 1 or problem.n >= 2 * BANK or problem.groups < 8
        self.turns = 1 if self.divide_columns else lnc
        self.columns = ceil_div(problem.n * self.turns, lnc)
        deepest = CHUNK_BYTES // costs.itemsize(problem.dtype)
        self.depth = grouped.even(problem.k, deepest // (2 if chip.generation < 3 else 1))
        banks = max(2 if problem.format else 1, deepest // problem.k)
        self.width = min(self.columns, min(banks, 4) * BANK)
        self.chunks = ceil_div(problem.k, self.depth)

    def buffers(self, loop: Pass) -> ProductPass:
        problem, chip = self.problem, self.chip
        count = max(PREFETCH + 1, self.keeps * self.chunks)
        a = grouped.rows_stream(chip, problem.dtype, self.depth, loop.height, count)
        b = grouped.weight_stream(chip, problem.dtype, problem.transpose_b, self.depth, self.width)
        b = streamed(b, problem.format, loop.height)
        strips = grouped.row_strips(self.width, problem.out_dtype)
        return ProductPass(loop.height, loop.unroll * self.turns, a, b, strips)

    def fits(self, height: int) -> bool:
        plan, wide = self.buffers(Pass(height, 1)), (self.chunks > 1) + self.problem.has_residual
        needed = costs.block_bytes(wide * height + 2 * TILE, self.width, "float32")
        needed += stream_bytes(plan.a) + stream_bytes(plan.b) + strips_bytes(plan.out)
        return needed <= grouped.room(self.chip, self.problem.groups)

    def block_ns(self, height: int) -> float:
        problem = self.problem
        k, n, size = problem.k, self.columns, costs.itemsize(problem.dtype)
        moved = k * n * (1 if problem.format else size) + size * height * (k + n)
        multiply_ns = grouped.product_ns(self.chip, problem.dtype, height, k, n)
        return max(multiply_ns, costs.dma_ns(self.chip, self.lnc, moved))

    def instructions(self, loop: Pass) -> int:
        plan, tiles = self.buffers(loop), loop.height // TILE
        panels = loop.unroll * ceil_div(self.columns, self.width)
        steps = panels * self.chunks
        row_loads = loop.unroll * self.chunks if self.keeps else steps
        loads = grouped.load_instructions(self.chip, plan.a, row_loads, gathered=True)
        loads += grouped.load_instructions(self.chip, plan.b, steps, gathered=False)
        loads += scaling_cost(self.chip, plan.b, loop.height, steps, steps, panels).instructions
        each_sum = ceil_div(self.problem.k, TILE) + self.chunks + 4
        return loads + panels * (tiles * (ceil_div(self.width, BANK) * each_sum + 3) + 2)

    def priced(self, loops: Sequence[Pass]) -> Priced:
        problem, planned = self.problem, tuple(map(self.buffers, loops))
        count = grouped.table_instructions(problem, planned) + sum(map(self.instructions, loops))
        zeroing = 16 * ceil_div(problem.n, 4096)
        ns = costs.launch_ns(self.lnc) + grouped.mean_ns(problem, loops, self.block_ns) / self.turns
        return Priced(GroupedSchedule(planned, problem.n, self.divide_columns), ns, count + zeroing)
