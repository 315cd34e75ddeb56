"""What follows from a choice of blocks: a core's share, its buffers, and counts of its work.

The block sizes may be numpy arrays. Then so is everything here, and a whole grid of plans is
sized at the cost of one.
"""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, reduce
from itertools import starmap

import numpy as np

from nki_kernels.chips import PSUM_BANK_BYTES, Chip
from nki_kernels.core.costs import Grid, TransposeCost, block_bytes, itemsize, transpose_cost
from nki_kernels.kernels.matmul.schedule import ENGINES, Route, Stream, Strips
from nki_kernels.kernels.spans import BANK, TILE, ceil_div
from nki_kernels.ops.matmul.problem import PAIRED_DEPTH, MatmulProblem
from nki_kernels.ops.matmul.weights import ScalingCost, scales_bytes, scaling_cost, streamed

STORE_BYTES = 2048
"""A store moves at least this much of each partition, or making its descriptors takes longer."""
STRIPS_BYTES = 16384
"""Room for finished strips, which wait their turn behind large loads."""
SCRATCH_BYTES = 8 * PSUM_BANK_BYTES // 2
"""Left free for the epilogue's temporaries and for the compiler."""


def count_tiles(size: Grid, block: Grid, tile: int) -> Grid:
    """The tiles of at most `tile` when `size` is first cut into blocks."""
    return size // block * ceil_div(block, tile) + ceil_div(size % block, tile)


def stream_bytes(stream: Stream) -> Grid:
    """What the buffers of an operand take of each partition."""
    landings = (stream.prefetch + 1) * block_bytes(*stream.landing) if stream.landing else 0
    buffers = stream.buffers * block_bytes(stream.depth, stream.width, stream.dtype)
    return buffers + landings + scales_bytes(stream)


def strips_bytes(strips: Strips) -> Grid:
    return strips.buffers * block_bytes(strips.rows, strips.columns, strips.dtype)


@dataclass(frozen=True)
class Share:
    """The first core's share of a problem, which is never smaller than the second's."""

    items: int
    m: int
    k: int
    n: int
    cut: int
    """Where the divided axis is cut."""
    parts: tuple[Counter[int], ...]
    """How many parts of K there are of each depth: for each core, if the cores divide K."""

    @classmethod
    def of(cls, problem: MatmulProblem, divide: str, split_k: int) -> "Share":
        sizes = {"batch": problem.items, "m": problem.m, "k": problem.k, "n": problem.n}
        cut = 0
        if divide != "none":
            # Rows and depth are cut between tiles, as half a tile takes as long as a whole one.
            unit = TILE if divide in ("m", "k") and sizes[divide] > TILE else 1
            cut = sizes[divide] = ceil_div(sizes[divide], 2 * unit) * unit
        halves = [(cut, ceil_div(split_k, 2)), (problem.k - cut, split_k // 2)]
        parts = tuple(starmap(_parts, halves if divide == "k" else [(problem.k, split_k)]))
        return cls(sizes["batch"], sizes["m"], sizes["k"], sizes["n"], cut, parts)

    @property
    def depths(self) -> set[int]:
        """Of the parts of K."""
        return set().union(*self.parts)

    def over_parts(self, count: Callable[[int], Grid]) -> Grid:
        """The sum of `count(depth)` over a core's parts, for whichever core has more.

        That may be the second: its fewer and longer parts can end in more short chunks.
        """
        sums = (sum(times * count(depth) for depth, times in core.items()) for core in self.parts)
        return reduce(np.maximum, sums)


def _parts(depth: int, count: int) -> Counter[int]:
    """Whole tiles, dealt out as evenly as can be. The last part ends where `depth` does."""
    tiles, longer = divmod(ceil_div(depth, TILE), count)
    parts = Counter({(tiles + 1) * TILE: longer, tiles * TILE: count - longer - 1})
    return parts + Counter({tiles * TILE - -depth % TILE: 1})


@dataclass(frozen=True)
class Traffic(Stream):
    """A stream, and how much passes through it."""

    panels: Grid
    """How often `width` columns or fewer are loaded, over all of K."""
    columns: Grid
    """In all of those."""


@dataclass
class Layout:
    """Block sizes are at most the share's. Stacks have whole matrices as blocks and chunks."""

    problem: MatmulProblem
    chip: Chip
    share: Share
    divide: str
    resident: str
    transpose_engine: str
    stacked: bool
    block_items: Grid
    block_m: Grid
    block_n: Grid
    block_k: Grid
    prefetch: Grid

    def __post_init__(self) -> None:
        share = self.share
        self.lnc = 1 if self.divide == "none" else 2
        self.downs, self.acrosses = ceil_div(share.m, self.block_m), ceil_div(share.n, self.block_n)
        self.blocks = ceil_div(share.items, self.block_items) * self.downs * self.acrosses
        self.chunks = share.over_parts(lambda depth: ceil_div(depth, self.block_k))
        self.depth_tiles = share.over_parts(lambda depth: count_tiles(depth, self.block_k, TILE))
        self.row_tiles = share.items * count_tiles(share.m, self.block_m, TILE)
        self.tiles = self.row_tiles * count_tiles(share.n, self.block_n, BANK)
        self.a = self._traffic("a", share.m, self.block_m, uses=self.acrosses)
        self.b = self._traffic("b", share.n, self.block_n, uses=self.downs)

    @cached_property
    def paired(self) -> bool:
        """Every chunk must then be whole pairs of tiles."""
        whole = not any(np.any(size % PAIRED_DEPTH) for size in (self.block_k, *self.share.depths))
        return whole and not self.stacked and self.problem.suits_pairs(self.chip)

    @cached_property
    def matmuls_per_tile(self) -> Grid:
        if itemsize(self.problem.rate_dtype(self.chip)) > 1:
            return self.depth_tiles
        chunk = self.block_k

        def in_pairs(depth: Grid) -> Grid:
            return ceil_div(depth, TILE) - depth // (2 * TILE)

        return self.share.over_parts(
            lambda depth: depth // chunk * in_pairs(chunk) + in_pairs(depth % chunk)
        )

    @cached_property
    def store_rows(self) -> Grid:
        if self.stacked:
            return self.block_m
        least = STORE_BYTES // (1 + (self.block_k >= BANK))  # A deep step leaves time for more.
        tiles = ceil_div(least, self.block_n * itemsize(self.problem.out_dtype))
        return np.minimum(tiles, ceil_div(self.block_m, TILE)) * TILE

    @cached_property
    def strips(self) -> Grid:
        if self.stacked:
            return self.blocks
        whole, rest = divmod(self.share.m, self.block_m)
        downs = whole * ceil_div(self.block_m, self.store_rows) + ceil_div(rest, self.store_rows)
        return self.share.items * downs * self.acrosses

    @cached_property
    def stores(self) -> Grid:
        """The DMA instructions for the strips, at most."""
        ragged = (self.block_m > TILE) & ((self.block_m % TILE > 0) | (self.problem.m % TILE > 0))
        return self.strips + ragged * self.blocks

    @cached_property
    def term_loads(self) -> Grid:
        """How often the epilogue's terms are loaded."""
        if not self.stacked:
            return self.blocks
        return self.share.items if any(term.batched for term in self.problem.terms) else 1

    @cached_property
    def out(self) -> Strips:
        strip = self.store_rows, self.block_n * self.block_items, self.problem.out_dtype
        buffers = np.maximum(3 if self.stacked else 2, STRIPS_BYTES // block_bytes(*strip))
        return Strips(np.minimum(buffers, self.strips), *strip)

    @cached_property
    def sbuf_bytes(self) -> Grid:
        """Of each partition, at the peak."""
        height, width = self.block_m, self.block_n
        total = SCRATCH_BYTES + strips_bytes(self.out) + stream_bytes(self.a) + stream_bytes(self.b)
        # Cores that swap their sums need as much again to receive in.
        sums = 2 if self.divide == "k" else self.chunks > 1
        total = total + sums * block_bytes(height, width, "float32")
        for term in self.problem.terms:
            rows, columns = 1 if term.per == "column" else height, 1 if term.per == "row" else width
            # Unless steps lie between them, the next block's terms load while these are in use.
            total = total + block_bytes(rows, columns, term.dtype) * (1 + (self.chunks == 1))
        return total

    @cached_property
    def instructions(self) -> Grid:
        """An upper bound for either core."""
        problem = self.problem
        per_sum = 2 if problem.is_integer else 1
        finish = len(problem.terms) + 2 * bool(problem.activation) + 1 + 2 * (self.divide == "k")
        total = self.tiles * (self.matmuls_per_tile + per_sum * self.chunks + finish)
        last_half = ceil_div(self.block_k, TILE) + per_sum + finish + 2 * bool(problem.b_format)
        total = total + last_half * (self.chunks > 1)
        total = total + 2 * len(problem.terms) * self.term_loads + self.stores
        first_pieces = 2 * (3 + ceil_div(self.block_m, BANK) + ceil_div(self.block_n, BANK))
        for stream in (self.a, self.b):
            total = total + self.loads(stream) * {"convert": 2, "unpair": 3}.get(stream.route, 1)
            total = total + self.transposes(stream).instructions
        return total + first_pieces + self.scaling.instructions

    @cached_property
    def scaling(self) -> ScalingCost:
        """What it takes to apply the scales of `b`, if it has any."""
        steps = self.blocks * self.chunks
        loads = self.b.panels * self.chunks
        return scaling_cost(self.chip, self.b, self.block_m, steps, loads, self.blocks)

    def transposes(self, stream: Traffic) -> TransposeCost:
        """The work of the engines that transpose `stream`, if any do."""
        tiles = stream.panels * ceil_div(stream.width, TILE) * self.depth_tiles
        if stream.landing is None or stream.route not in ENGINES:
            return TransposeCost(0, 0, 0, 0)
        carrier = None if self.problem.is_integer else "bfloat16"
        return transpose_cost(self.chip, stream.landing[2], tiles, stream.route, carrier)

    def loads(self, stream: Traffic) -> Grid:
        """The DMA instructions for `stream`, at most. A short last tile takes one of its own."""
        if stream.route == "copy pairs":
            return 2 * stream.panels * self.chunks
        if stream.route in ENGINES:
            ragged = bool(self.problem.m % TILE or self.problem.n % TILE)
            ragged = ragged | (stream.width % TILE > 0) | (stream.columns % TILE > 0)
            return stream.panels * self.chunks * (1 + ((stream.width > TILE) & ragged))
        ragged_chunks = np.where(self.block_k % TILE, self.chunks, self.problem.k % TILE > 0)
        return stream.panels * (self.chunks + (self.block_k > TILE) * ragged_chunks)

    def _traffic(self, name: str, size: int, block: Grid, uses: Grid) -> Traffic:
        """`uses` is the number of blocks of one result that read each panel."""
        problem, items = self.problem, self.share.items
        a_dtype, b_dtype = problem.engine_dtypes(self.chip)
        stored, dtype, k_last, batch = {
            "a": (problem.a_dtype, a_dtype, not problem.transpose_a, problem.a_batch),
            "b": (problem.b_dtype, b_dtype, problem.transpose_b, problem.b_batch),
        }[name]
        route: Route = "transpose" if stored == dtype else "convert"
        if self.paired:
            route = "unpair" if k_last else "copy pairs"
        elif not k_last:
            route = "copy"
        elif self.chip.generation < 3 or itemsize(stored) == 1:
            route = "vector" if self.transpose_engine == "vector" else "tensor"
        passes, buffers = items * uses, self.prefetch + 1
        if self.resident == name or self.stacked:
            passes, buffers = min(math.prod(batch), items), np.maximum(buffers, self.chunks)
        panels = ceil_div(passes, self.block_items) * ceil_div(size, block)
        buffers = np.minimum(buffers, panels * self.chunks)
        width = block * np.minimum(self.block_items, math.prod(batch))
        sizes = self.block_k, width, buffers, self.prefetch
        traffic = Traffic(route, stored, dtype, *sizes, panels, passes * size)
        return streamed(traffic, problem.b_format if name == "b" else None, self.share.m)
