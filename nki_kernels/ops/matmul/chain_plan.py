"""Planning `activation(a @ b0) @ b1`: rows in a block, the weights' chunks, and what stays put."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Self

from nki_kernels.chips import Chip
from nki_kernels.core import costs
from nki_kernels.core.op import Arrays, Call, Priced
from nki_kernels.kernels.matmul.schedule import ChainSchedule, Route, Stream, Strips
from nki_kernels.kernels.spans import BANK, TILE, ceil_div, round_up
from nki_kernels.ops.matmul.layout import SCRATCH_BYTES, stream_bytes, strips_bytes
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current

MAX_SIZE = 1_000_000
"""Of K, H and N: beyond it a sum takes over 8,000 matmuls, or a chunk's rows span 4 GiB."""
HEIGHTS = (512, 384, 256, 128, 64, 16)


@dataclass(frozen=True)
class ChainProblem:
    """`items` products of (m, k) @ (k, h) @ (h, n)."""

    items: int
    m: int
    k: int
    h: int
    n: int
    dtype: str
    out_dtype: str
    activation: str = ""

    @classmethod
    def of(cls, call: Call) -> Self:
        m, k, h, n = (call.sizes[axis] for axis in ("m", "k", "hidden", "n"))
        items = math.prod(call.results["out"].shape[:-2])
        return cls(items, m, k, h, n, call.a.dtype.name, call.dtypes["out"], call.activation or "")


@dataclass(frozen=True)
class ChainPlan:
    divide_hidden: bool
    """Whether two cores divide the middle's columns, and so the weights, rather than the rows."""
    block_m: int
    """The rows whose middle is on chip at once."""
    depth0: int
    width0: int
    """A chunk of b0 is depth0 x width0, and one of b1 depth1 x width1."""
    depth1: int
    width1: int
    prefetch: int
    keep_a: bool
    """Whether a block's rows of `a` are loaded once, rather than for each panel of b0."""
    keep_weights: bool
    """Whether b0 and b1 are loaded once, rather than for each block."""
    stagger: bool
    """Whether a block's second product waits for the next block's first, to hide latencies."""


def plans(problem: ChainProblem, chip: Chip, lnc: int, pins: None) -> list[Priced]:
    """The plans that fit, by their rooflines. There are none if a few rows' middle overflows."""
    fitting = [
        _priced(problem, plan, chip, lnc)
        for plan in dict.fromkeys(_candidates(problem, lnc))
        if _sbuf_bytes(problem, plan, chip) <= chip.sbuf_bytes
    ]
    return sorted(fitting, key=lambda each: each.ns)


def launch(call: Call, plan: ChainPlan) -> Arrays:
    kernel = load("nki_kernels.kernels.matmul.chain:chain_kernel")
    return {"out": kernel(call.a, call.b0, call.b1, _schedule(call.problem, plan, current().chip))}


def _candidates(problem: ChainProblem, lnc: int) -> Iterator[ChainPlan]:
    """Each choice has first what is best if the rooflines are level."""
    depths = (256, 128, 512) if problem.dtype == "float32" else (512, 256, 1024)
    keeping = [(True, True)] * (problem.items == 1) + [(True, False), (False, False)]
    divisions = {False, lnc > 1 and problem.h > TILE}
    for divide, rows, keeps, prefetch in product(divisions, HEIGHTS, keeping, (8, 4, 2)):
        block_m, hidden = min(problem.m, rows), _hidden(problem, divide)
        # A panel's sums take at most 6 banks, which leaves PSUM room for a transpose.
        widths = [(768, 4 * BANK // ceil_div(block_m, TILE))] * (block_m <= 256) + [(BANK, BANK)]
        staggers = (problem.items * problem.m > block_m, False)
        for (width0, width1), depth, stagger in product(widths, depths, staggers):
            first = min(problem.k, depth), min(hidden, width0)
            second = min(hidden, max(TILE, depth * BANK // width1)), min(problem.n, width1)
            yield ChainPlan(divide, block_m, *first, *second, prefetch, *keeps, stagger)


def _hidden(problem: ChainProblem, divided: bool) -> int:
    return round_up(ceil_div(problem.h, 2), TILE) if divided else problem.h


def _schedule(problem: ChainProblem, plan: ChainPlan, chip: Chip) -> ChainSchedule:
    def stream(route: Route, depth: int, width: int, keeps: bool, *shape: int) -> Stream:
        """One that `keeps` its matrix of this `shape` has a buffer for every chunk."""
        chunks = ceil_div(shape[0], depth) * ceil_div(shape[1], width)
        buffers = max(plan.prefetch + 1, chunks if keeps else 0)
        return Stream(route, problem.dtype, problem.dtype, depth, width, buffers, plan.prefetch)

    k, h, n = problem.k, _hidden(problem, plan.divide_hidden), problem.n
    route: Route = "transpose" if chip.generation >= 3 else "tensor"
    strip_rows = round_up(plan.block_m, TILE)
    return ChainSchedule(
        a=stream(route, plan.depth0, plan.block_m, plan.keep_a, k, plan.block_m),
        b0=stream("copy", plan.depth0, plan.width0, plan.keep_weights, k, h),
        b1=stream("copy", plan.depth1, plan.width1, plan.keep_weights, h, n),
        out=Strips(2 + 2 * plan.stagger, strip_rows, plan.width1, problem.out_dtype),
        activation=problem.activation,
        divide_hidden=plan.divide_hidden,
        stagger=plan.stagger,
    )


def _sbuf_bytes(problem: ChainProblem, plan: ChainPlan, chip: Chip) -> int:
    schedule, hidden = _schedule(problem, plan, chip), _hidden(problem, plan.divide_hidden)
    streams = sum(map(stream_bytes, (schedule.a, schedule.b0, schedule.b1)))
    middles = (1 + plan.stagger) * costs.block_bytes(hidden, plan.block_m, problem.dtype)
    swapped = 2 * plan.divide_hidden * costs.block_bytes(plan.block_m, plan.width1, "float32")
    return SCRATCH_BYTES + streams + middles + swapped + strips_bytes(schedule.out)


def _priced(problem: ChainProblem, plan: ChainPlan, chip: Chip, lnc: int) -> Priced:
    """The longer of the matmuls and the transfers, and a bound on the instructions."""
    k, h, n, rows = problem.k, _hidden(problem, plan.divide_hidden), problem.n, plan.block_m
    k_tiles, h_tiles, row_tiles = (ceil_div(size, TILE) for size in (k, h, rows))
    cores = 1 if plan.divide_hidden else lnc
    tiles = ceil_div(problem.items * ceil_div(problem.m, min(TILE, rows)), cores)
    blocks = min(tiles, ceil_div(tiles, row_tiles) + problem.items - 1)
    core_rows, matmul_ns = tiles * min(TILE, rows), partial(costs.matmul_ns, chip, problem.dtype)
    first_ns = blocks * h_tiles * k_tiles * matmul_ns(TILE, core_rows / blocks)
    second_ns = tiles * h_tiles * ceil_div(n, BANK) * matmul_ns(rows, min(n, BANK))
    a_loads = 1 if plan.keep_a else ceil_div(h, plan.width0)
    moved = (1 if plan.keep_weights else blocks) * h * (k + n) + core_rows * (a_loads * k + n)
    ns = max(first_ns + second_ns, costs.dma_ns(chip, lnc, moved * costs.itemsize(problem.dtype)))
    if plan.divide_hidden:
        ns += costs.DMA_LATENCY_NS + costs.issue_ns(chip, tiles * ceil_div(n, plan.width1))

    steps = ceil_div(k, plan.depth0) * ceil_div(h, plan.width0)
    steps += ceil_div(h, plan.depth1) * ceil_div(n, plan.width1)
    transposes = costs.transpose_cost(chip, problem.dtype, a_loads * k_tiles * row_tiles)
    instructions = h_tiles * (k_tiles + 1) + row_tiles * ceil_div(n, BANK) * (h_tiles + 5)
    instructions += 4 * steps + transposes.instructions * (chip.generation < 3)
    return Priced(plan, costs.launch_ns(lnc) + float(ns), blocks * instructions + 20)
