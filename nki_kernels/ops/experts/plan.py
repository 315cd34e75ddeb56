"""Rules of thumb for the experts' kernels: the largest chunks and blocks that fit, and the loops.

No plan reads the ids, so one compiled kernel serves every routing.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import NamedTuple

from nki_kernels.arrays import Spec
from nki_kernels.chips import Chip
from nki_kernels.core import costs
from nki_kernels.core.op import Call, Priced
from nki_kernels.core.quantized import Quantized
from nki_kernels.kernels.experts.records import (
    COMBINED_COLUMNS,
    BackwardSchedule,
    Experts,
    MlpSchedule,
    MoeSchedule,
    RowsPass,
)
from nki_kernels.kernels.grouped.schedule import Pass
from nki_kernels.kernels.matmul.schedule import Format, Stream, Strips
from nki_kernels.kernels.spans import BANK, TILE, ceil_div, round_up
from nki_kernels.ops.experts.arguments import inner_of
from nki_kernels.ops.grouped import plan as grouped
from nki_kernels.ops.grouped.plan import ITERATION_NS, PREFETCH, GroupedProblem
from nki_kernels.ops.matmul.layout import stream_bytes, strips_bytes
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
MOST_LONE_PAIRS = 32
"""So many pairs may each read their expert, if they are unlikely to share one."""
GATHERS = {3: 3, 1: 6, 2: 4}
"""With scatters, for each tile of rows: in the forward pass, and the backward's two products."""
GATING_BLOCKS = 12
"""The float32 blocks that the gradient of a gating has in SBUF at once."""


@dataclass(frozen=True)
class MoeProblem:
    tokens: int
    top_k: int
    count: int
    experts: Experts
    dtype: str
    gate_up_format: Format | None
    down_format: Format | None

    @classmethod
    def of(cls, call: Call) -> MoeProblem:
        sizes, layout = call.sizes, (call.transposed, call.interleaved)
        experts = Experts(
            sizes["columns"], inner_of(call.arguments), gating_of(call.arguments), *layout
        )
        gate_up = call.w_gate_up
        if (
            isinstance(gate_up, Quantized) and gate_up.ndim == 4
        ):  # Joining the halves may cut its blocks.
            gate_up = gate_up.map(Spec.of).reshape(sizes["experts"], -1, sizes["columns"])
        formats = format_of(gate_up), format_of(call.w_down)
        count, dtype = sizes["experts"], call.x.dtype.name
        return cls(sizes["m"], sizes["top_k"], count, experts, dtype, *formats)

    @property
    def pairs(self) -> int:
        return self.tokens * self.top_k

    def grouped(self, k: int, n: int, out_dtype: str = "") -> GroupedProblem:
        return GroupedProblem(self.pairs, self.count, k, n, self.dtype, out_dtype or self.dtype)


class _Product(NamedTuple):
    """A block of rows times an expert's matrix of `k` x `n`, which comes as `stream`."""

    k: int
    n: int
    dtype: str
    stream: Stream

    def in_format(self, format: Format | None, height: int) -> _Product:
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


def _product(
    problem: MoeProblem, chip: Chip, chunk_bytes: int, k: int, n: int, width: int, k_last: bool
) -> _Product:
    tiles = max(1, chunk_bytes // costs.itemsize(problem.dtype) // width)
    depth = grouped.even(k, tiles * TILE)
    return _Product(
        k, n, problem.dtype, grouped.weight_stream(chip, problem.dtype, k_last, depth, width)
    )


def _to_hidden(problem: MoeProblem, chip: Chip, chunk_bytes: int, k: int, k_last: bool) -> _Product:
    """Its rows are scattered, so its panels are as wide as a chunk can be with all of K."""
    hidden, size = problem.experts.hidden, costs.itemsize(problem.dtype)
    banks = max(1, min(4, chunk_bytes // size // BANK // ceil_div(k, TILE)))
    width = min(hidden, round_up(ceil_div(hidden, ceil_div(hidden, banks * BANK)), BANK))
    return _product(problem, chip, chunk_bytes, k, hidden, width, k_last)


def _block_ns(problem: MoeProblem, chip: Chip, lnc: int, matrices: int, height: int) -> float:
    """For so many matrices of hidden x inner."""
    hidden, inner = problem.experts.hidden, problem.experts.inner
    matmuls = matrices * ceil_div(height, TILE) * ceil_div(hidden, TILE) * inner / BANK
    rows = min(
        ceil_div(problem.pairs, problem.count), max(height - TILE // 2, 0)
    )  # Spare ones are not moved.
    moved = costs.itemsize(problem.dtype) * hidden * (matrices * inner + 2 * rows)
    multiply_ns = matmuls * costs.matmul_ns(chip, problem.dtype, TILE, BANK)
    gathers = ceil_div(height, TILE) * GATHERS[matrices]
    issue_ns = costs.gather_issue_ns(chip, gathers, gathers * TILE)
    return float(max(multiply_ns, issue_ns, costs.dma_ns(chip, lnc, moved)))


def _choices(problem: MoeProblem) -> Iterator[tuple[int, int]]:
    """The tallest block and the bytes of a chunk, best first."""
    most = max(WORTH_A_MATRIX, round_up(problem.pairs // problem.count + TILE // 2, TILE))
    heights = grouped.tallest_heights(problem.grouped(1, 1), min(most, TALLEST))
    yield from itertools.product(heights[:-1] or heights, CHUNK_BYTES[:2])
    yield from itertools.product([TILE], CHUNK_BYTES)


def _of_both(loop: Pass, lnc: int, rows: Stream) -> RowsPass:
    return RowsPass(loop.height, lnc * loop.unroll, rows, slack=loop.slack)


def _sorted_price(
    problem: MoeProblem, chip: Chip, lnc: int, loops: Sequence[Pass], block_ns: Callable
) -> tuple[float, int]:
    """The time and the instructions of the sort, the table, the blocks' time, and the sums."""
    hidden, own = problem.experts.hidden, ceil_div(problem.tokens, lnc * TILE)
    sums = own * (14 + ceil_div(hidden, COMBINED_COLUMNS) * (3 * problem.top_k + 2))
    count = 80 + 5 * ceil_div(problem.pairs, lnc * TILE) + sums
    whole = problem.grouped(1, 1)
    ns = costs.dma_ns(chip, lnc, problem.pairs * hidden * costs.itemsize(problem.dtype) / lnc)
    ns += costs.launch_ns(lnc) + 2 * ITERATION_NS + grouped.mean_ns(whole, loops, block_ns) / lnc
    both_cores = [replace(each, unroll=lnc * each.unroll) for each in loops]
    return ns, count + grouped.table_instructions(whole, both_cores)


def _bounded(priced: Priced, problem: MoeProblem, fits: bool, limit: int) -> Priced:
    """What is too large for the chip counts as too many instructions, so that it is cut."""
    widest = max(problem.experts.hidden, 2 * problem.experts.inner)
    excess = max(
        problem.pairs / MOST_PAIRS, 4 * problem.pairs * widest / MOST_BYTES, 2 * (not fits)
    )
    least = int(limit * excess) + 1 if excess > 1 else 0
    return priced._replace(instructions=max(priced.instructions, least))


class _Mlp:
    """The forward pass's products, for a size of chunk."""

    def __init__(self, problem: MoeProblem, chip: Chip, chunk_bytes: int, height: int) -> None:
        self.problem, self.chip, experts = problem, chip, problem.experts
        hidden, inner, k_last = experts.hidden, experts.inner, not experts.transposed
        width = grouped.even(inner, BANK) * (2 if experts.interleaved else 1)
        first = _product(problem, chip, chunk_bytes, hidden, 2 * inner, width, k_last)
        # The scales of blocks can't go into the tokens if the halves take turns within a block.
        self.first = first.in_format(
            problem.gate_up_format, max(height, TILE * experts.interleaved)
        )
        last = _to_hidden(problem, chip, chunk_bytes, inner, k_last)
        self.last = last.in_format(problem.down_format, height)
        self.schedule = MlpSchedule(experts, problem.dtype, self.first.stream, self.last.stream)

    def nbytes(self, height: int) -> int:
        middles = 2 * costs.block_bytes(self.problem.experts.inner, height, self.problem.dtype)
        gated = costs.block_bytes(2 * height, self.schedule.panel, "float32")
        return self.first.nbytes(height) + self.last.nbytes(height) + middles + gated

    def instructions(self, height: int, saves: bool = False) -> int:
        squares = ceil_div(height, TILE) * ceil_div(self.problem.experts.inner, TILE)
        transposes = costs.transpose_cost(self.chip, self.problem.dtype, squares).instructions
        halves = 2 * ceil_div(self.problem.experts.inner, self.schedule.panel)
        first = self.first._replace(n=halves * self.schedule.panel)
        first = first._replace(stream=replace(first.stream, width=self.schedule.panel))
        count = first.instructions(self.chip, height, 5 + 4 * saves)
        return count + transposes + self.last.instructions(self.chip, height, 4)


@lru_cache(maxsize=1024)
def forward_plan(
    problem: MoeProblem, out_dtype: str, saved_dtype: str | None, chip: Chip, lnc: int, limit: int
) -> Priced:
    if problem.tokens <= TILE and not saved_dtype:
        for chunk_bytes in CHUNK_BYTES[:2]:
            mlp = _Mlp(problem, chip, chunk_bytes, problem.tokens)
            if few := _few_tokens_plan(mlp, out_dtype, lnc, limit):
                return few
    for tallest, chunk_bytes in _choices(problem):
        mlp = _Mlp(problem, chip, chunk_bytes, tallest)
        out = grouped.row_strips(mlp.last.stream.width, out_dtype)
        saved = Strips(4, TILE, mlp.schedule.panel, saved_dtype) if saved_dtype else None
        needed = mlp.nbytes(tallest) + stream_bytes(mlp.first.rows(chip, tallest, 2))
        needed += strips_bytes(out) + (2 * strips_bytes(saved) if saved else 0)
        if fits := needed <= grouped.room(chip, problem.count):
            break
    block_ns = partial(_block_ns, problem, chip, lnc, 3)

    def priced(loops: Sequence[Pass]) -> Priced:
        planned = [_of_both(p, lnc, mlp.first.rows(chip, p.height, 2)) for p in loops]
        ns, count = _sorted_price(problem, chip, lnc, loops, block_ns)
        for loop, each in zip(loops, planned, strict=True):
            count += loop.unroll * (
                mlp.instructions(each.height, bool(saved)) + each.height // TILE
            )
            count += grouped.load_instructions(
                chip, each.rows, loop.unroll * mlp.first.chunks, True
            )
        schedule = MoeSchedule(mlp.schedule, tuple(planned), True, out, saved)
        return Priced(schedule, ns, count + 60 * bool(saved))

    best = grouped.within(
        limit, grouped.passes_in_turns(problem.grouped(1, 1), lnc, tallest, block_ns), priced
    )
    return _bounded(best, problem, fits, limit)


def _few_tokens_plan(mlp: _Mlp, out_dtype: str, lnc: int, limit: int) -> Priced | None:
    """The loops halve their unrolling, so that few iterations make up any number of experts."""
    problem, chip = mlp.problem, mlp.chip
    tokens, hidden = problem.tokens, problem.experts.hidden
    out = Strips(1, tokens, ceil_div(hidden, lnc), out_dtype)
    needed = mlp.nbytes(tokens) + 2 * costs.block_bytes(hidden, tokens, problem.dtype)
    if needed + 4 * hidden * lnc + 8 * out.columns > grouped.room(chip, problem.count):
        return None
    fixed = (
        160 + 2 * problem.top_k + 4 * ceil_div(hidden, TILE) + 22 * ceil_div(problem.count, TILE)
    )
    each, block_ns = mlp.instructions(tokens) + 20, _block_ns(problem, chip, lnc, 3, 1)
    lone = tokens == 1 or problem.pairs <= min(MOST_LONE_PAIRS, problem.count // 4)
    blocks = ceil_div(problem.pairs if lone else min(problem.pairs, problem.count), lnc)
    if lone and (count := fixed + blocks * each) <= limit:
        schedule = MoeSchedule(mlp.schedule, (), False, out)
        return Priced(schedule, costs.launch_ns(lnc) + blocks * block_ns, count)

    def priced(loops: Sequence[Pass]) -> Priced:
        planned = tuple(replace(loop, unroll=lnc * loop.unroll) for loop in loops)
        ns = costs.launch_ns(lnc) + blocks * block_ns + (1 + len(loops) / 2) * ITERATION_NS
        count = fixed + sum(40 + loop.unroll * each for loop in loops)
        return Priced(MoeSchedule(mlp.schedule, planned, False, out), ns, count)

    return grouped.within(
        limit,
        grouped.ladder(tokens, min(blocks, grouped.most_unrolled(block_ns)), block_ns),
        priced,
    )


class _Gathered(NamedTuple):
    """A product of the backward pass, with its loops."""

    product: _Product
    loops: list[Pass]
    fits: bool


def _gathered(
    problem: MoeProblem,
    chip: Chip,
    lnc: int,
    product_for: Callable[[int], _Product],
    format: Format | None,
    blocks: int,
) -> _Gathered:
    """Its sink holds so many float32 `blocks` of a panel."""
    for tallest, chunk_bytes in _choices(problem):
        product = product_for(chunk_bytes).in_format(format, tallest)
        needed = product.nbytes(tallest) + stream_bytes(product.rows(chip, tallest))
        needed += costs.block_bytes(blocks * tallest + 4 * TILE, product.stream.width, "float32")
        if fits := needed <= grouped.room(chip, problem.count):
            break
    matrices = product.k * product.n // (problem.experts.hidden * problem.experts.inner)
    block_ns = partial(_block_ns, problem, chip, lnc, matrices)
    return _Gathered(
        product, grouped.passes_in_turns(problem.grouped(1, 1), lnc, tallest, block_ns), fits
    )


@lru_cache(maxsize=1024)
def backward_plan(
    problem: MoeProblem, dtypes: tuple[tuple[str, str], ...], chip: Chip, lnc: int, limit: int
) -> Priced:
    """`dtypes` has those of the gradients to make. Each of the kernel's loops gets a like share."""
    experts, wanted = problem.experts, dict(dtypes)
    hidden, inner, k_last = experts.hidden, experts.inner, experts.transposed
    way = -1 if experts.transposed else 1
    matrices = {"dw_gate_up": (2 * inner, hidden)[::way], "dw_down": (hidden, inner)[::way]}
    matrices |= {"dgate_up_bias": (1, 2 * inner), "ddown_bias": (1, hidden)}
    shapes = {name: (problem.count, *shape) for name, shape in matrices.items()}
    shapes |= {"dx": (problem.tokens, hidden), "dexpert_weights": (problem.pairs, 1)}
    share = limit // len(wanted)

    to_inner = partial(_product, k=hidden, n=inner, width=grouped.even(inner, BANK), k_last=k_last)
    middle = _gathered(
        problem, chip, lnc, partial(to_inner, problem, chip), problem.down_format, GATING_BLOCKS
    )
    to_hidden = partial(_to_hidden, problem, chip, k=2 * inner, k_last=k_last)
    tokens = _gathered(problem, chip, lnc, to_hidden, problem.gate_up_format, 0)
    first = _gathered_passes(problem, chip, lnc, middle, 30 + 2 * ceil_div(hidden, TILE), share)
    second = _gathered_passes(problem, chip, lnc, tokens, 2, share)
    outers = {
        name: grouped.outer_plan(problem.grouped(k, n, wanted[name]), chip, lnc, share)
        for name, (k, n) in matrices.items()
        if name in wanted
    }
    schedule = BackwardSchedule(
        experts,
        results=tuple((name, shapes[name], dtype) for name, dtype in dtypes),
        middle_passes=first.plan,
        down=middle.product.stream,
        down_bias=grouped.weight_stream(chip, problem.dtype, True, middle.product.stream.depth, 1),
        token_passes=second.plan,
        gate_up=tokens.product.stream,
        terms=grouped.row_strips(tokens.product.stream.width, wanted.get("dx", problem.dtype)),
        outers=tuple((name, priced.plan) for name, priced in outers.items()),
    )
    parts = [first, *outers.values(), *[second] * ("dx" in wanted)]
    total = Priced(schedule, sum(x.ns for x in parts), sum(x.instructions for x in parts))
    return _bounded(total, problem, middle.fits and tokens.fits, limit)


def _gathered_passes(
    problem: MoeProblem, chip: Chip, lnc: int, found: _Gathered, finishing: int, limit: int
) -> Priced:
    product, block_ns = found.product, partial(_block_ns, problem, chip, lnc, 1)

    def priced(loops: Sequence[Pass]) -> Priced:
        planned = [_of_both(p, lnc, product.rows(chip, p.height)) for p in loops]
        ns, count = _sorted_price(problem, chip, lnc, loops, block_ns)
        for loop, each in zip(loops, planned, strict=True):
            count += loop.unroll * product.instructions(chip, each.height, finishing)
            count += grouped.load_instructions(chip, each.rows, loop.unroll * product.chunks, True)
        return Priced(tuple(planned), ns, count)

    return grouped.within(limit, found.loops, priced)
