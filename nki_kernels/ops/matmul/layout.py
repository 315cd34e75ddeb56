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
from typing import Any, TypeAlias

import numpy as np

from nki_kernels.chips import PARTITIONS, PSUM_BANK_BYTES, PSUM_BANK_COLUMNS, Chip
from nki_kernels.kernels.spans import ceil_div, round_up
from nki_kernels.ops.matmul.problem import PAIRED_DEPTH, MatmulProblem, itemsize

Grid: TypeAlias = Any
"""A number, or an array with one for each plan."""

TILE = PARTITIONS
BANK = PSUM_BANK_COLUMNS
ROW_ALIGNMENT_BYTES = 32
STORE_BYTES = 2048
"""A store moves at least this much of each partition, or making its descriptors takes longer."""
STRIPS_BYTES = 16384
"""Room for finished strips, which wait their turn behind large loads."""
SCRATCH_BYTES = 8 * PSUM_BANK_BYTES // 2
"""Left free for the epilogue's temporaries and for the compiler."""


def pieces(size: Grid, block: Grid, piece: int) -> Grid:
    """The pieces of at most `piece` when `size` is first cut into blocks."""
    return size // block * ceil_div(block, piece) + ceil_div(size % block, piece)


def block_bytes(rows: Grid, columns: Grid, dtype: str) -> Grid:
    """What a block of the tile layer takes of each partition."""
    row_bytes = round_up(columns * itemsize(dtype), ROW_ALIGNMENT_BYTES)
    return ceil_div(rows, TILE) * row_bytes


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
class Stream:
    """One operand on its way to the tensor engine. Its columns are those across K."""

    stored_dtype: str
    dtype: str
    k_last: bool
    route: str
    """"copy" or "transpose" by the DMA alone, "convert" or "unpair" after that; or "engine"."""
    width: Grid
    """The columns of a buffer."""
    buffers: Grid
    panels: Grid
    """How often `width` columns or fewer are loaded, over all of K."""
    columns: Grid
    """In all of those."""

    @property
    def lands(self) -> bool:
        """Whether an engine has to finish each chunk."""
        return self.route not in ("copy", "transpose")


@dataclass(frozen=True)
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

    @cached_property
    def downs(self) -> Grid:
        return ceil_div(self.share.m, self.block_m)

    @cached_property
    def acrosses(self) -> Grid:
        return ceil_div(self.share.n, self.block_n)

    @cached_property
    def blocks(self) -> Grid:
        return ceil_div(self.share.items, self.block_items) * self.downs * self.acrosses

    @cached_property
    def chunks(self) -> Grid:
        return self.share.over_parts(lambda depth: ceil_div(depth, self.block_k))

    @cached_property
    def depth_tiles(self) -> Grid:
        return self.share.over_parts(lambda depth: pieces(depth, self.block_k, TILE))

    @cached_property
    def row_tiles(self) -> Grid:
        return self.share.items * pieces(self.share.m, self.block_m, TILE)

    @cached_property
    def tiles(self) -> Grid:
        """Of the result, each a PSUM bank at most."""
        return self.row_tiles * pieces(self.share.n, self.block_n, BANK)

    @cached_property
    def double_row(self) -> bool:
        return itemsize(self.problem.rate_dtype(self.chip)) == 1

    @cached_property
    def paired(self) -> bool:
        """Every chunk must then be whole pairs of tiles."""
        whole = not any(np.any(size % PAIRED_DEPTH) for size in (self.block_k, *self.share.depths))
        return whole and not self.stacked and self.problem.suits_pairs(self.chip)

    @cached_property
    def matmuls_per_tile(self) -> Grid:
        if not self.double_row:
            return self.depth_tiles
        chunk = self.block_k

        def in_pairs(depth: Grid) -> Grid:
            return ceil_div(depth, TILE) - depth // (2 * TILE)

        return self.share.over_parts(
            lambda depth: depth // chunk * in_pairs(chunk) + in_pairs(depth % chunk)
        )

    @cached_property
    def a(self) -> Stream:
        return self._stream("a", self.share.m, self.block_m, uses=self.acrosses)

    @cached_property
    def b(self) -> Stream:
        return self._stream("b", self.share.n, self.block_n, uses=self.downs)

    @cached_property
    def store_rows(self) -> Grid:
        if self.stacked:
            return self.block_m
        tiles = ceil_div(STORE_BYTES, self.block_n * itemsize(self.problem.out_dtype))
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
        if self.stacked:
            return self.strips * ceil_div(self.block_m, TILE)
        ragged = (self.block_m > TILE) & ((self.block_m % TILE > 0) | (self.problem.m % TILE > 0))
        return self.strips + ragged * self.blocks

    @cached_property
    def term_loads(self) -> Grid:
        """How often the epilogue's terms are loaded."""
        if not self.stacked:
            return self.blocks
        return self.share.items if any(term.batched for term in self.problem.terms) else 1

    @cached_property
    def strip_bytes(self) -> Grid:
        return block_bytes(self.store_rows, self.block_n * self.block_items, self.problem.out_dtype)

    @cached_property
    def out_buffers(self) -> Grid:
        least = 3 if self.stacked else 2
        return np.minimum(np.maximum(least, STRIPS_BYTES // self.strip_bytes), self.strips)

    @cached_property
    def sbuf_bytes(self) -> Grid:
        """Of each partition, at the peak."""
        height, width = self.block_m, self.block_n
        total = SCRATCH_BYTES + self.out_buffers * self.strip_bytes
        total = total + self._stream_bytes(self.a) + self._stream_bytes(self.b)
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
        total = total + 2 * len(problem.terms) * self.term_loads + self.stores
        first_pieces = 2 * (1 + ceil_div(self.block_m, BANK) + ceil_div(self.block_n, BANK))
        per_transpose = (
            17 if self.transpose_engine == "vector" else 2 + 4 * (self.chip.generation < 3)
        )
        for stream in (self.a, self.b):
            total = total + self.loads(stream) * {"convert": 2, "unpair": 3}.get(stream.route, 1)
            total = total + per_transpose * self.engine_transposes(stream)
        return total + first_pieces

    def engine_transposes(self, stream: Stream) -> Grid:
        """The tiles of `stream` that an engine transposes, at most."""
        if stream.route != "engine":
            return 0
        return stream.panels * ceil_div(stream.width, TILE) * self.depth_tiles

    def loads(self, stream: Stream) -> Grid:
        """The DMA instructions for `stream`, at most. A short last tile takes one of its own."""
        if self.stacked and not stream.k_last:
            return stream.panels * self.depth_tiles
        if self.paired and not stream.k_last:
            return 2 * stream.panels * self.chunks
        if stream.route == "engine":
            ragged = (stream.width % TILE > 0) | (stream.columns % TILE > 0) | self._is_ragged
            return stream.panels * self.chunks * (1 + ((stream.width > TILE) & ragged))
        ragged_chunks = np.where(self.block_k % TILE, self.chunks, self.problem.k % TILE > 0)
        return stream.panels * (self.chunks + (self.block_k > TILE) * ragged_chunks)

    @cached_property
    def _is_ragged(self) -> bool:
        return self.problem.m % TILE > 0 or self.problem.n % TILE > 0

    def _stream(self, name: str, size: int, block: Grid, uses: Grid) -> Stream:
        """`uses` is the number of blocks of one result that read each panel."""
        problem, items = self.problem, self.share.items
        a_dtype, b_dtype = problem.engine_dtypes(self.chip)
        stored, dtype, k_last, batch = {
            "a": (problem.a_dtype, a_dtype, not problem.transpose_a, problem.a_batch),
            "b": (problem.b_dtype, b_dtype, problem.transpose_b, problem.b_batch),
        }[name]
        if not k_last:
            route = "copy"
        elif self.paired:
            route = "unpair"
        elif self.chip.generation < 3 or itemsize(stored) == 1:
            route = "engine"
        else:
            route = "transpose" if stored == dtype else "convert"
        passes, buffers = items * uses, self.prefetch + 1
        if self.resident == name or self.stacked:
            passes, buffers = min(math.prod(batch), items), np.maximum(buffers, self.chunks)
        panels = ceil_div(passes, self.block_items) * ceil_div(size, block)
        buffers = np.minimum(buffers, panels * self.chunks)
        width = block * np.minimum(self.block_items, math.prod(batch))
        return Stream(stored, dtype, k_last, route, width, buffers, panels, passes * size)

    def _stream_bytes(self, stream: Stream) -> Grid:
        landing = 0
        if stream.route == "convert":
            landing = block_bytes(self.block_k, stream.width, stream.stored_dtype)
        elif stream.route == "unpair":
            landing = block_bytes(self.block_k // 2, 2 * stream.width, stream.stored_dtype)
        elif stream.route == "engine":
            dtype = stream.dtype if itemsize(stream.dtype) > 1 else "bfloat16"
            landing = block_bytes(stream.width, self.block_k, dtype)
        ring = stream.buffers * block_bytes(self.block_k, stream.width, stream.dtype)
        return ring + (self.prefetch + 1) * landing
