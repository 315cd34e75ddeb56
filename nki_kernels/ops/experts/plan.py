"""What the plans of the experts' kernels share: the problem, its products, and their prices.

No plan reads the ids, so one compiled kernel serves every routing.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from nki_kernels.arrays import Spec
from nki_kernels.chips import Chip
from nki_kernels.core import costs
from nki_kernels.core.op import Call, Priced
from nki_kernels.core.quantized import Quantized
from nki_kernels.kernels.experts.records import (
    COMBINED_BYTES,
    Experts,
    RowsPass,
)
from nki_kernels.kernels.grouped.schedule import Pass
from nki_kernels.kernels.matmul.schedule import Format, Stream, Strips
from nki_kernels.kernels.spans import BANK, TILE, ceil_div, round_up
from nki_kernels.ops.experts.arguments import BIASES, inner_of
from nki_kernels.ops.grouped import plan as grouped
from nki_kernels.ops.grouped.plan import ITERATION_NS, PREFETCH, GroupedProblem
from nki_kernels.ops.matmul.layout import stream_bytes
from nki_kernels.ops.matmul.weights import format_of, scaling_cost, streamed
from nki_kernels.ops.mlp.arguments import gating_of

CHUNK_BYTES = (16384, 8192, 4096, 2048)
"""Of each partition, in a chunk of a weight: the choices, best first."""
TALLEST = 8 * TILE
WORTH_A_MATRIX = 4 * TILE
"""So many rows take longer to multiply than their matrix to load, so no more need to share it."""
MOST_PAIRS = 2**18
MOST_BYTES = 2**31
"""Of a launch's matrix with a row for each pair, which lies in HBM."""
GATHERS = {3: 3, 1: 6, 2: 4}
"""With scatters, for each tile of rows: in the forward pass, and the backward's two products."""


@dataclass(frozen=True)
class MoeProblem:
    tokens: int
    top_k: int
    count: int
    experts: Experts
    dtype: str
    gate_up_format: Format | None
    down_format: Format | None
    biases: tuple[bool, ...]
    """Whether the first products have one, and the last."""

    @classmethod
    def of(cls, call: Call) -> MoeProblem:
        sizes, layout = call.sizes, (call.transposed, call.interleaved)
        experts = Experts(
            sizes["columns"], inner_of(call.arguments), gating_of(call.arguments), *layout
        )
        gate_up = call.w_gate_up
        if isinstance(gate_up, Quantized) and gate_up.ndim == 4:
            # Joining the halves may cut its blocks.
            gate_up = gate_up.map(Spec.of).reshape(sizes["experts"], -1, sizes["columns"])
        formats = format_of(gate_up), format_of(call.w_down)
        count, dtype = sizes["experts"], call.x.dtype.name
        biases = tuple(call.arguments[name] is not None for name in BIASES)
        return cls(sizes["m"], sizes["top_k"], count, experts, dtype, *formats, biases)

    @property
    def pairs(self) -> int:
        return self.tokens * self.top_k

    def grouped(self, k: int, n: int, out_dtype: str = "") -> GroupedProblem:
        return GroupedProblem(self.pairs, self.count, k, n, self.dtype, out_dtype or self.dtype)


class Product(NamedTuple):
    """A block of rows times an expert's matrix of `k` x `n`, which comes as `stream`."""

    k: int
    n: int
    dtype: str
    stream: Stream

    def in_format(self, format: Format | None, height: int) -> Product:
        return self._replace(stream=streamed(self.stream, format, height))

    @property
    def chunks(self) -> int:
        return ceil_div(self.k, self.stream.depth)

    @property
    def panels(self) -> int:
        return ceil_div(self.n, self.stream.width)

    def nbytes(self, height: int) -> int:
        sums = costs.block_bytes(height, self.stream.width, "float32") * (self.chunks > 1)
        return stream_bytes(self.stream) + 2 * sums

    def instructions(self, chip: Chip, height: int, finishing: int) -> int:
        """Of one block, with so many more to finish each tile."""
        tiles = ceil_div(height, TILE) * self.panels * ceil_div(self.stream.width, BANK)
        steps = self.panels * self.chunks
        loads = grouped.load_instructions(chip, self.stream, steps, False)
        loads += scaling_cost(chip, self.stream, height, steps, steps, self.panels).instructions
        return loads + tiles * (ceil_div(self.k, TILE) + self.chunks + finishing) + 6 * self.panels

    def rows(self, chip: Chip, height: int, least_buffers: int = PREFETCH + 1) -> Stream:
        """The block's own, which stay for all the panels."""
        buffers = max(self.chunks, least_buffers)
        return grouped.rows_stream(chip, self.dtype, self.stream.depth, height, buffers)


def product_of(
    problem: MoeProblem, chip: Chip, chunk_bytes: int, k: int, n: int, width: int, k_last: bool
) -> Product:
    tiles = max(1, chunk_bytes // costs.itemsize(problem.dtype) // max(width, TILE))
    depth = grouped.even(k, tiles * TILE)
    return Product(
        k, n, problem.dtype, grouped.weight_stream(chip, problem.dtype, k_last, depth, width)
    )


def to_hidden(problem: MoeProblem, chip: Chip, chunk_bytes: int, k: int, k_last: bool) -> Product:
    """Its rows are scattered, so its panels are as wide as a chunk can be with all of K."""
    hidden, size = problem.experts.hidden, costs.itemsize(problem.dtype)
    banks = max(1, min(4, chunk_bytes // size // BANK // ceil_div(k, TILE)))
    width = min(hidden, round_up(ceil_div(hidden, ceil_div(hidden, banks * BANK)), BANK))
    return product_of(problem, chip, chunk_bytes, k, hidden, width, k_last)


def tile_ns_of(problem: MoeProblem, chip: Chip, matrices: int) -> float:
    """Multiplying a tile of rows by so many matrices of hidden x inner."""
    matmuls = matrices * ceil_div(problem.experts.hidden, TILE) * problem.experts.inner / BANK
    return float(matmuls * costs.matmul_ns(chip, problem.dtype, TILE, BANK))


def block_ns_of(problem: MoeProblem, chip: Chip, lnc: int, matrices: int, height: int) -> float:
    """For so many matrices of hidden x inner."""
    hidden, inner = problem.experts.hidden, problem.experts.inner
    # A block's spare rows are not moved.
    rows = min(ceil_div(problem.pairs, problem.count), max(height - TILE // 2, 0))
    moved = costs.itemsize(problem.dtype) * hidden * (matrices * inner + 2 * rows)
    multiply_ns = ceil_div(height, TILE) * tile_ns_of(problem, chip, matrices)
    gathers = ceil_div(height, TILE) * GATHERS[matrices]
    issue_ns = costs.gather_issue_ns(chip, gathers, gathers * TILE)
    return float(max(multiply_ns, issue_ns, costs.dma_ns(chip, lnc, moved)))


def block_choices(problem: MoeProblem) -> Iterator[tuple[int, int]]:
    """The tallest block and the bytes of a chunk, best first."""
    most = max(WORTH_A_MATRIX, round_up(problem.pairs // problem.count + TILE // 2, TILE))
    heights = grouped.tallest_heights(problem.grouped(1, 1), min(most, TALLEST))
    yield from itertools.product(heights[:-1] or heights, CHUNK_BYTES[:2])
    yield from itertools.product([TILE], CHUNK_BYTES)


def of_both(loop: Pass, lnc: int, rows: Stream) -> RowsPass:
    return RowsPass(loop.height, lnc * loop.unroll, rows, slack=loop.slack)


def sorted_price(
    problem: MoeProblem, chip: Chip, lnc: int, loops: Sequence[Pass], block_ns: Callable
) -> tuple[float, int]:
    """The time and the instructions of the sort, the table, the blocks' time, and the sums."""
    hidden, own = problem.experts.hidden, ceil_div(problem.tokens, lnc * TILE)
    sums = 24 + own * ceil_div(4 * hidden, COMBINED_BYTES) * (3 * problem.top_k + 2)
    places = ceil_div(problem.pairs, lnc * TILE)
    count = 90 + (3 + 2 * ceil_div(problem.count + 2, BANK)) * places + sums
    whole = problem.grouped(1, 1)
    ns = costs.dma_ns(chip, lnc, problem.pairs * hidden * costs.itemsize(problem.dtype) / lnc)
    ns += costs.launch_ns(lnc) + 2 * ITERATION_NS + grouped.mean_ns(whole, loops, block_ns) / lnc
    both_cores = [replace(each, unroll=lnc * each.unroll) for each in loops]
    return ns, count + grouped.table_instructions(whole, both_cores)


def term_strips(width: int, out_dtype: str) -> Strips:
    """For the pairs' terms of a sum. In float16 one could overflow where the sum doesn't."""
    return grouped.row_strips(width, "float32" if out_dtype == "float16" else out_dtype)


def room(problem: MoeProblem, chip: Chip, lnc: int) -> int:
    """For a loop's body, beside this core's pairs and their weights."""
    return grouped.room(chip, problem.count) - 8 * (problem.pairs // (lnc * TILE) + problem.top_k)


def bounded(priced: Priced, problem: MoeProblem, fits: bool, limit: int) -> Priced:
    """What is too large for the chip counts as too many instructions, so that it is cut."""
    widest = max(problem.experts.hidden, 2 * problem.experts.inner)
    excess = max(
        problem.pairs / MOST_PAIRS, 4 * problem.pairs * widest / MOST_BYTES, 2 * (not fits)
    )
    least = int(limit * excess) + 1 if excess > 1 else 0
    return priced._replace(instructions=max(priced.instructions, least))
