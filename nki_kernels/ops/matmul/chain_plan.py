"""Planning `activation(a @ b0) @ b1`: rows in a block, the weights' chunks, and what stays put."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from nki_kernels.arrays import as_dtype
from nki_kernels.chips import (
    DMA_ENGINES,
    DMA_ISSUE_NS,
    DMA_RUN_NS,
    DMA_TRANSPOSE_FROM_HBM,
    LAUNCH_NS,
    Chip,
)
from nki_kernels.chips import PARTITIONS as TILE
from nki_kernels.chips import PSUM_BANK_COLUMNS as BANK
from nki_kernels.core.op import Arrays, Call, Priced
from nki_kernels.kernels.matmul.schedule import ChainSchedule, Route, Stream, Strips
from nki_kernels.kernels.spans import ceil_div, round_up
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current

MAX_SIZE = 1_000_000
"""Of K, H and N: beyond it a sum takes over 8,000 matmuls, or a chunk's rows span 4 GiB."""
SBUF_SHARE = 0.96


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
    activation: str
    out_dtype: str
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
    """The legal plans, cheapest first. There are none if even a few rows' middle overflows SBUF."""
    room = SBUF_SHARE * chip.sbuf_bytes
    layouts = {each.plan: each for each in _layouts(problem, chip, lnc) if each.sbuf_bytes <= room}
    priced = [Priced(plan, each.ns, each.instructions) for plan, each in layouts.items()]
    return sorted(priced, key=lambda each: each.ns)


def launch(call: Call, plan: ChainPlan) -> Arrays:
    kernel = load("nki_kernels.kernels.matmul.chain:chain_kernel")
    p = call.problem
    record = _schedule(plan, current().chip, p.dtype, p.k, p.h, p.n)
    return {"out": kernel(call.a, call.b0, call.b1, record)}


def _schedule(plan: ChainPlan, chip: Chip, dtype: str, k: int, h: int, n: int) -> ChainSchedule:
    def stream(route: Route, depth: int, width: int, *kept: int) -> Stream:
        """It has a buffer for every chunk of what is `kept`."""
        buffers = max(plan.prefetch + 1, math.prod(map(ceil_div, kept, (depth, width))))
        return Stream(route, dtype, dtype, depth, width, buffers, plan.prefetch)

    hidden = round_up(ceil_div(h, 2), TILE) if plan.divide_hidden else h
    route: Route = "transpose" if chip.generation >= 3 else "tensor"
    return ChainSchedule(
        a=stream(route, plan.depth0, plan.block_m, *(k,) * plan.keep_a),
        b0=stream("copy", plan.depth0, plan.width0, *(k, hidden) * plan.keep_weights),
        b1=stream("copy", plan.depth1, plan.width1, *(hidden, n) * plan.keep_weights),
        out=Strips(2 + 2 * plan.stagger, round_up(plan.block_m, TILE), plan.width1, plan.out_dtype),
        activation=plan.activation,
        divide_hidden=plan.divide_hidden,
        stagger=plan.stagger,
    )


@dataclass(frozen=True)
class _Product:
    """One of the two products of a block: weights of `depth` x `width`, in chunks."""

    depth: int
    width: int
    chunk_depth: int
    chunk_width: int

    @classmethod
    def cut(cls, depth: int, width: int, chunk_depth: int, chunk_width: int) -> "_Product":
        return cls(depth, width, min(depth, chunk_depth), min(width, chunk_width))

    @property
    def chunks(self) -> int:
        return ceil_div(self.depth, self.chunk_depth)

    @property
    def panels(self) -> int:
        return ceil_div(self.width, self.chunk_width)

    @property
    def steps(self) -> int:
        return self.chunks * self.panels


@dataclass(frozen=True)
class _Layout:
    problem: ChainProblem
    chip: Chip
    lnc: int
    divide_hidden: bool
    block_m: int
    first: _Product
    second: _Product
    prefetch: int
    stagger: bool
    keeps: str
    """What stays on chip: "nothing", a block of "a", or "all" of that and the weights."""

    @property
    def itemsize(self) -> int:
        return as_dtype(self.problem.dtype).itemsize

    @property
    def row_cores(self) -> int:
        return 1 if self.divide_hidden else self.lnc

    @property
    def sbuf_bytes(self) -> int:
        def block(rows: int, columns: int, itemsize: int = self.itemsize) -> int:
            return ceil_div(rows, TILE) * round_up(columns * itemsize, 32)

        first, second, rotating = self.first, self.second, self.prefetch + 1
        a_chunks = rotating if self.keeps == "nothing" else max(rotating, first.chunks)
        a_chunks += rotating * (self.chip.generation < 3)
        a_bytes = max(
            block(first.chunk_depth, self.block_m), block(self.block_m, first.chunk_depth)
        )
        b0_bytes, b1_bytes = (block(p.chunk_depth, p.chunk_width) for p in (first, second))
        weights = rotating * (b0_bytes + b1_bytes)
        if self.keeps == "all":
            weights = max(rotating, first.steps) * b0_bytes + max(rotating, second.steps) * b1_bytes
        return (
            a_chunks * a_bytes
            + weights
            + (1 + self.stagger) * block(second.depth, self.block_m)
            + (2 + 2 * self.stagger)
            * block(self.block_m, second.chunk_width, as_dtype(self.problem.out_dtype).itemsize)
            + self.divide_hidden * block(self.block_m, second.chunk_width, 8)
        )

    @property
    def a_loads(self) -> int:
        return self.first.panels if self.keeps == "nothing" else 1

    @property
    def instructions(self) -> int:
        first, second, row_tiles = self.first, self.second, ceil_div(self.block_m, TILE)
        k_tiles, h_tiles = ceil_div(first.depth, TILE), ceil_div(first.width, TILE)
        each_block = (
            h_tiles * (k_tiles + 1)
            + row_tiles * ceil_div(second.width, BANK) * (h_tiles + 3)
            + 2 * (first.steps + second.steps + second.panels + self.a_loads * first.chunks)
            + 6 * self.a_loads * k_tiles * row_tiles * (self.chip.generation < 3)
        )
        blocks = self.problem.items * ceil_div(self.problem.m, self.block_m)
        return ceil_div(blocks, self.row_cores) * each_block

    @property
    def ns(self) -> float:
        problem, size = self.problem, min(TILE, self.block_m)
        tiles = ceil_div(problem.items * ceil_div(problem.m, size), self.row_cores)
        rows = min(problem.m, tiles * size)
        whole, rest = divmod(rows, self.block_m)
        item_ns = whole * self._block_ns(self.block_m) + (self._block_ns(rest) if rest else 0)
        first_ns = self._load_ns(self.first.chunk_depth, self.first.chunk_width + self.block_m)
        last_ns = self._load_ns(self.block_m, self.second.chunk_width) + 3000 * self.divide_hidden
        # Weights that stay are loaded behind the first block's matmuls, but only in part.
        weights_ns = self._weights_ns(self.first) + self._weights_ns(self.second)
        kept_ns = 0.3 * weights_ns if self.keeps == "all" else 0
        fixed_ns = LAUNCH_NS + first_ns + last_ns + kept_ns
        return fixed_ns + item_ns * tiles / ceil_div(rows, size)

    @property
    def plan(self) -> ChainPlan:
        first, second = self.first, self.second
        return ChainPlan(
            self.problem.activation,
            self.problem.out_dtype,
            self.divide_hidden,
            self.block_m,
            *(first.chunk_depth, first.chunk_width, second.chunk_depth, second.chunk_width),
            self.prefetch,
            self.keeps != "nothing",
            self.keeps == "all",
            self.stagger,
        )

    def _block_ns(self, rows: int) -> float:
        """Each product takes the longer of its matmuls and its transfers."""
        first, second = self.first, self.second
        ns_a_cycle = (4 if self.itemsize == 4 else 1) / self.chip.tensor_ghz
        h_tiles = ceil_div(first.width, TILE)
        first_ns = ceil_div(first.depth, TILE) * h_tiles * max(64, rows) * ns_a_cycle
        second_ns = h_tiles * ceil_div(rows, TILE) * max(64, second.width) * ns_a_cycle
        a_bytes = first.depth * rows * self.itemsize
        a_ns = self.a_loads * max(
            a_bytes / (DMA_TRANSPOSE_FROM_HBM * self.chip.dma_gbps), first.chunks * DMA_ISSUE_NS
        )
        out_ns = second.panels * self._load_ns(rows, second.chunk_width)
        streams = (
            self.keeps != "all" or self.problem.items * self.problem.m <= self.row_cores * rows
        )
        return (
            _overlapped(first_ns, a_ns + streams * self._weights_ns(first))
            + _overlapped(second_ns, out_ns + streams * self._weights_ns(second))
            + (0 if self.stagger else 2000)
        )

    def _weights_ns(self, product: _Product) -> float:
        chunk_ns = self._load_ns(product.chunk_depth, product.chunk_width)
        chunks = product.depth * product.width / (product.chunk_depth * product.chunk_width)
        # With few bytes under way, the DMA idles through its latency.
        return chunks * max(chunk_ns, (chunk_ns + 1500) / self.prefetch)

    def _load_ns(self, rows: int, columns: int) -> float:
        row_ns = columns * self.itemsize * DMA_ENGINES / self.chip.dma_gbps + DMA_RUN_NS
        hbm_ns = rows * columns * self.itemsize * self.lnc / self.chip.hbm_gbps(self.lnc)
        return max(max(rows / DMA_ENGINES, min(rows, 8)) * row_ns, hbm_ns, DMA_ISSUE_NS)


def _overlapped(compute_ns: float, load_ns: float) -> float:
    """The longer of the two, and more if they are close, for then each sometimes waits."""
    return math.pow(compute_ns**12 + load_ns**12, 1 / 12)


def _layouts(problem: ChainProblem, chip: Chip, lnc: int) -> Iterator[_Layout]:
    heights = sorted({min(problem.m, rows) for rows in (16, 64, 128, 256, 384, 512)})
    depths = (256, 512, 1024) if problem.dtype != "float32" else (128, 256, 512)
    for divide_hidden, block_m in itertools.product({False, lnc > 1 and problem.h > TILE}, heights):
        hidden = round_up(ceil_div(problem.h, 2), TILE) if divide_hidden else problem.h
        # A panel's sums take at most 6 banks, which leaves PSUM room for a transpose.
        widths = [(BANK, BANK)]
        if block_m <= 256:
            widths.append((768, 4 * BANK // ceil_div(block_m, TILE)))
        staggers = {False, problem.items * problem.m > block_m}
        for (width0, width1), depth, prefetch, stagger in itertools.product(
            widths, depths, (2, 4, 8), staggers
        ):
            first = _Product.cut(problem.k, hidden, depth, width0)
            second = _Product.cut(hidden, problem.n, max(TILE, depth * BANK // width1), width1)
            for keeps in ("nothing", "a", "all") if problem.items == 1 else ("nothing", "a"):
                choices = divide_hidden, block_m, first, second, prefetch, stagger, keeps
                yield _Layout(problem, chip, lnc, *choices)
