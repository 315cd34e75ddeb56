"""The plan of `moe`: which kernel, the largest chunks and blocks that fit, and the loops."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from nki_kernels.chips import Chip
from nki_kernels.core import costs
from nki_kernels.core.op import Priced
from nki_kernels.kernels.experts.records import (
    Experts,
    MlpSchedule,
    MoeSchedule,
)
from nki_kernels.kernels.grouped.schedule import Pass
from nki_kernels.kernels.matmul.schedule import Stream, Strips
from nki_kernels.kernels.spans import BANK, TILE, ceil_div
from nki_kernels.ops.experts.plan import (
    CHUNK_BYTES,
    MoeProblem,
    Product,
    block_choices,
    block_ns_of,
    bounded,
    of_both,
    product_of,
    room,
    sorted_price,
    term_strips,
    tile_ns_of,
    to_hidden,
)
from nki_kernels.ops.grouped import plan as grouped
from nki_kernels.ops.grouped.plan import ITERATION_NS
from nki_kernels.ops.matmul.layout import stream_bytes, strips_bytes

MOST_LONE_PAIRS = 32
"""So many pairs may each read their expert, if they are unlikely to share one."""
TRACKED_TILE_NS = 7000
"""A tile in a track issues all of its expert's loads. So long a product hides that."""
TRACKS = (3, 2)


@dataclass(frozen=True)
class _Mlp:
    """The forward pass's products."""

    problem: MoeProblem
    chip: Chip
    first: Product
    last: Product
    tracks: int = 0

    @classmethod
    def streamed(cls, problem: MoeProblem, chip: Chip, chunk_bytes: int, height: int) -> _Mlp:
        """Each block loads its expert, in chunks of this size."""
        experts = problem.experts
        hidden, inner, k_last = experts.hidden, experts.inner, not experts.transposed
        first = product_of(problem, chip, chunk_bytes, hidden, 2 * inner, _width(experts), k_last)
        # The scales of blocks can't go into the tokens if the halves take turns within a block.
        first = first.in_format(problem.gate_up_format, max(height, TILE * experts.interleaved))
        last = to_hidden(problem, chip, chunk_bytes, inner, k_last)
        return cls(problem, chip, first, last.in_format(problem.down_format, height))

    @classmethod
    def resident(cls, problem: MoeProblem, chip: Chip, tracks: int) -> _Mlp:
        """Each track has buffers for a whole expert, in the fewest chunks."""
        experts, dtype = problem.experts, problem.dtype

        def whole(k: int, n: int, width: int, panels: int) -> Product:
            stream = grouped.weight_stream(chip, dtype, not experts.transposed, k, width)
            return Product(
                k, n, dtype, replace(stream, buffers=tracks * panels, prefetch=tracks - 1)
            )

        hidden, inner, width = experts.hidden, experts.inner, _width(experts)
        halves, across = 1 if experts.interleaved else 2, grouped.even(hidden, 8 * BANK)
        panels = halves * ceil_div(2 * inner // halves, width)
        first = whole(hidden + problem.biases[0], 2 * inner, width, panels)
        last = whole(inner + problem.biases[1], hidden, across, ceil_div(hidden, across))
        return cls(problem, chip, first, last, tracks)

    @property
    def schedule(self) -> MlpSchedule:
        streams = self.first.stream, self.last.stream
        return MlpSchedule(self.problem.experts, self.problem.dtype, *streams, self.tracks)

    def rows(self, height: int) -> Stream:
        """Tracks get spare buffers: a gather that waits for one holds up the loads behind it."""
        rows = self.first.rows(self.chip, height, self.tracks + 2)
        return replace(rows, prefetch=self.first.stream.prefetch)

    def nbytes(self, height: int, unrolls: bool = True) -> int:
        middles = (1 + unrolls) * costs.block_bytes(self.last.k, height, self.problem.dtype)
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


def _width(experts: Experts) -> int:
    """The stored columns of a chunk of the first weight."""
    return grouped.even(experts.inner, BANK) * (2 if experts.interleaved else 1)


@lru_cache(maxsize=1024)
def forward_plan(
    problem: MoeProblem, out_dtype: str, saved_dtype: str | None, chip: Chip, lnc: int, limit: int
) -> Priced:
    if problem.tokens <= TILE and not saved_dtype:
        for chunk_bytes in CHUNK_BYTES[:2]:
            mlp = _Mlp.streamed(problem, chip, chunk_bytes, problem.tokens)
            if few := _few_tokens_plan(mlp, out_dtype, lnc, limit):
                return few
    for mlp, tallest in _candidates(problem, chip, lnc):
        layout = _Sorted(mlp, out_dtype, saved_dtype, lnc)
        if fits := layout.nbytes(tallest) <= room(problem, chip, lnc):
            break
    if mlp.tracks:
        loops = _loops_in_tracks(problem, tile_ns_of(problem, chip, 3), lnc)
    else:
        loops = grouped.passes_in_turns(problem.grouped(1, 1), lnc, tallest, layout.block_ns)
    return bounded(grouped.within(limit, loops, layout.priced), problem, fits, limit)


def _candidates(problem: MoeProblem, chip: Chip, lnc: int) -> Iterator[tuple[_Mlp, int]]:
    """With the tallest block, best first."""
    if not (problem.gate_up_format or problem.down_format) and tracks_pay(problem, chip, lnc):
        for mlp in (_Mlp.resident(problem, chip, tracks) for tracks in TRACKS):
            if not mlp.rows(TILE).landing:  # A skipped load leaves only its own target as it was.
                yield mlp, TILE
    for tallest, chunk_bytes in block_choices(problem):
        yield _Mlp.streamed(problem, chip, chunk_bytes, tallest), tallest


def tracks_pay(problem: MoeProblem, chip: Chip, lnc: int) -> bool:
    """Whether an expert's products take longer than its loads, and a tile's than issuing those."""
    tile_ns, tiles = tile_ns_of(problem, chip, 3), problem.pairs / problem.count / TILE + 1 / 2
    return tiles * tile_ns >= block_ns_of(problem, chip, lnc, 3, 1) and tile_ns >= TRACKED_TILE_NS


def _loops_in_tracks(problem: MoeProblem, tile_ns: float, lnc: int) -> list[Pass]:
    """The first takes all that most routings need: each expert's last tile is about half full."""
    spread = math.sqrt(problem.count / 12)
    tiles = ceil_div(round(problem.pairs / TILE + problem.count / 2 + spread), lnc)
    unroll = ceil_div(tiles, math.ceil(tiles / grouped.most_unrolled(tile_ns) / 2))
    ratio = 6 * ITERATION_NS / tile_ns
    rest = grouped.ladder(TILE, unroll / 3, tile_ns, step=4)
    return [Pass(TILE, unroll, slack=ratio / (ratio + unroll)), *rest]


class _Sorted:
    """The buffers of the kernel that sorts, and its price for some loops."""

    def __init__(self, mlp: _Mlp, out_dtype: str, saved_dtype: str | None, lnc: int) -> None:
        self.mlp, self.out_dtype, self.lnc = mlp, out_dtype, lnc
        self.out = term_strips(mlp.last.stream.width, out_dtype)
        self.saved = Strips(4, TILE, mlp.schedule.panel, saved_dtype) if saved_dtype else None

    def block_ns(self, height: int) -> float:
        problem, chip = self.mlp.problem, self.mlp.chip
        if self.mlp.tracks:
            return tile_ns_of(problem, chip, 3)
        return block_ns_of(problem, chip, self.lnc, 3, height)

    def nbytes(self, height: int) -> int:
        strips = strips_bytes(self.out) + (2 * strips_bytes(self.saved) if self.saved else 0)
        unrolls = bool(self.mlp.tracks) or grouped.most_unrolled(self.block_ns(TILE)) >= 2
        return self.mlp.nbytes(height, unrolls) + stream_bytes(self.mlp.rows(height)) + strips

    def priced(self, loops: Sequence[Pass]) -> Priced:
        mlp, saves = self.mlp, bool(self.saved)
        planned = tuple(of_both(loop, self.lnc, mlp.rows(loop.height)) for loop in loops)
        ns, count = sorted_price(mlp.problem, mlp.chip, self.lnc, loops, self.block_ns)
        for loop, each in zip(loops, planned, strict=True):
            count += loop.unroll * (mlp.instructions(each.height, saves) + each.height // TILE)
            chunks = loop.unroll * mlp.first.chunks
            count += grouped.load_instructions(mlp.chip, each.rows, chunks, True)
        schedule = MoeSchedule(mlp.schedule, planned, True, self.out_dtype, self.out, self.saved)
        return Priced(schedule, ns, count + 60 * saves)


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
    each, block_ns = mlp.instructions(tokens) + 20, block_ns_of(problem, chip, lnc, 3, 1)
    lone = tokens == 1 or problem.pairs <= min(MOST_LONE_PAIRS, problem.count // 4)
    blocks = ceil_div(problem.pairs if lone else min(problem.pairs, problem.count), lnc)
    if lone and (count := fixed + blocks * each) <= limit:
        schedule = MoeSchedule(mlp.schedule, (), False, out_dtype, out)
        return Priced(schedule, costs.launch_ns(lnc) + blocks * block_ns, count)

    def priced(loops: Sequence[Pass]) -> Priced:
        planned = tuple(replace(loop, unroll=lnc * loop.unroll) for loop in loops)
        ns = costs.launch_ns(lnc) + blocks * block_ns + (1 + len(loops) / 2) * ITERATION_NS
        count = fixed + sum(40 + loop.unroll * each for loop in loops)
        return Priced(MoeSchedule(mlp.schedule, planned, False, out_dtype, out), ns, count)

    return grouped.within(
        limit,
        grouped.ladder(tokens, min(blocks, grouped.most_unrolled(block_ns)), block_ns),
        priced,
    )
