"""What follows from a choice of blocks: a core's share, its buffers, and counts of its work.

The block sizes may be numpy arrays. Then so is everything here, and a whole grid of plans is
sized at the cost of one.
"""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from nki_kernels.chips import PARTITIONS, PSUM_BANK_BYTES, Chip
from nki_kernels.plan.matmul_problem import MatmulProblem, itemsize

Grid: TypeAlias = Any
"""A number, or an array with one for each plan."""

TILE = PARTITIONS
BANK = PSUM_BANK_BYTES // 4
ROW_ALIGNMENT_BYTES = 32
STORE_BYTES = 2048
"""A store moves at least this much of each partition, or making its descriptors takes longer."""
STRIPS_BYTES = 16384
"""Room for finished strips, which wait their turn behind large loads."""
SCRATCH_BYTES = 8 * PSUM_BANK_BYTES // 2
"""Left free for the epilogue's temporaries and for the compiler."""


def ceil_div(count: Grid, step: Grid) -> Grid:
    return -(-count // step)


def pieces(size: Grid, block: Grid, piece: int) -> Grid:
    """The pieces of at most `piece` when `size` is first cut into blocks."""
    return size // block * ceil_div(block, piece) + ceil_div(size % block, piece)


def block_bytes(rows: Grid, columns: Grid, dtype: str) -> Grid:
    """What a block of the tile layer takes of each partition."""
    row_bytes = ceil_div(columns * itemsize(dtype), ROW_ALIGNMENT_BYTES) * ROW_ALIGNMENT_BYTES
    return ceil_div(rows, TILE) * row_bytes


@dataclass(frozen=True)
class Share:
    """The first core's share of a problem, which is never smaller than the second's."""

    items: int
    m: int
    k: int
    n: int
    parts: int
    cut: int
    """Where the divided axis is cut."""

    @classmethod
    def of(cls, problem: MatmulProblem, divide: str, split_k: int) -> "Share":
        sizes = {"batch": problem.items, "m": problem.m, "k": problem.k, "n": problem.n}
        cut = 0
        if divide != "none":
            # Rows and depth are cut between tiles, as half a tile takes as long as a whole one.
            unit = TILE if divide in ("m", "k") and sizes[divide] > TILE else 1
            cut = sizes[divide] = ceil_div(sizes[divide], 2 * unit) * unit
        parts = ceil_div(split_k, 2) if divide == "k" else split_k
        return cls(sizes["batch"], sizes["m"], sizes["k"], sizes["n"], parts, cut)

    @property
    def longest_part(self) -> int:
        return min(self.k, ceil_div(ceil_div(self.k, TILE), self.parts) * TILE)

    def over_parts(self, count: Any) -> Grid:
        """The sum over the parts of K of `count(depth of the part)`."""
        tiles, longer = divmod(ceil_div(self.k, TILE), self.parts)
        last = tiles * TILE - -self.k % TILE
        others = longer * count((tiles + 1) * TILE) + (self.parts - longer - 1) * count(
            tiles * TILE
        )
        return others + count(last)


@dataclass(frozen=True)
class Stream:
    """One operand on its way to the tensor engine."""

    stored_dtype: str
    dtype: str
    k_last: bool
    route: str
    """"copy" or "transpose" by DMA alone; else "convert" after it, or "engine" transposes."""
    size: int
    """Of the core's share, across K."""
    block: Grid
    passes: Grid
    """How often a matrix of that share is loaded, summed over the batch."""
    buffers: Grid


@dataclass(frozen=True)
class Layout:
    """Block sizes are at most the share's."""

    problem: MatmulProblem
    chip: Chip
    share: Share
    divide: str
    resident: str
    transpose_engine: str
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
        return self.share.items * self.downs * self.acrosses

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
    def matmuls_per_tile(self) -> Grid:
        if not self.double_row:
            return self.depth_tiles
        chunk, pair = self.block_k, 2 * TILE
        return self.depth_tiles - self.share.over_parts(
            lambda depth: depth // chunk * (chunk // pair) + depth % chunk // pair
        )

    @cached_property
    def a(self) -> Stream:
        problem = self.problem
        operand = problem.a_dtype, problem.engine_dtypes(self.chip)[0], not problem.transpose_a
        return self._stream("a", *operand, self.share.m, self.block_m, self.acrosses)

    @cached_property
    def b(self) -> Stream:
        problem = self.problem
        operand = problem.b_dtype, problem.engine_dtypes(self.chip)[1], problem.transpose_b
        return self._stream("b", *operand, self.share.n, self.block_n, self.downs)

    @cached_property
    def store_rows(self) -> Grid:
        tiles = ceil_div(STORE_BYTES, self.block_n * itemsize(self.problem.out_dtype))
        return np.minimum(tiles, ceil_div(self.block_m, TILE)) * TILE

    @cached_property
    def strips(self) -> Grid:
        share = self.share
        whole, rest = divmod(share.m, self.block_m)
        downs = whole * ceil_div(self.block_m, self.store_rows) + ceil_div(rest, self.store_rows)
        return share.items * downs * self.acrosses

    @cached_property
    def strip_bytes(self) -> Grid:
        return block_bytes(self.store_rows, self.block_n, self.problem.out_dtype)

    @cached_property
    def out_buffers(self) -> Grid:
        return np.minimum(np.maximum(2, STRIPS_BYTES // self.strip_bytes), self.strips)

    @cached_property
    def sbuf_bytes(self) -> Grid:
        """Of each partition, at the peak."""
        height, width = self.block_m, self.block_n
        total = SCRATCH_BYTES + self.out_buffers * self.strip_bytes
        total = total + self._stream_bytes(self.a) + self._stream_bytes(self.b)
        if self.divide == "k":
            total = total + block_bytes(height, ceil_div(width, 2), "float32")
        keeps_sums = (self.chunks > 1) | (self.divide == "k")
        total = total + keeps_sums * block_bytes(height, width, "float32")
        for term in self.problem.terms:
            rows, columns = {"row": (height, 1), "column": (1, width)}.get(
                term.per, (height, width)
            )
            # The next block's vectors load while this block's are in use.
            total = total + block_bytes(rows, columns, term.dtype) * (1 + (term.per != "element"))
        return total

    @cached_property
    def instructions(self) -> Grid:
        """An upper bound for either core."""
        problem = self.problem
        per_sum = 2 if problem.is_integer else 1
        finish = len(problem.terms) + 2 * bool(problem.activation) + 1
        if self.divide == "k":
            finish += 2
        per_tile = self.matmuls_per_tile + per_sum * self.chunks + finish
        first_pieces = 2 * (1 + ceil_div(self.block_m, BANK) + ceil_div(self.block_n, BANK))
        return (
            self.tiles * per_tile
            + self._stream_instructions(self.a)
            + self._stream_instructions(self.b)
            + first_pieces
            + 2 * len(problem.terms) * self.blocks
            + self.strips
            + self.blocks
        )

    def engine_transposes(self, stream: Stream) -> Grid:
        """The tiles of `stream` that an engine transposes."""
        tiles = stream.passes * pieces(stream.size, stream.block, TILE) * self.depth_tiles
        return tiles * (stream.route == "engine")

    def loads(self, stream: Stream) -> Grid:
        """The chunks of `stream` that are loaded."""
        return stream.passes * ceil_div(stream.size, stream.block) * self.chunks

    def _stream(
        self, name: str, stored: str, dtype: str, k_last: bool, size: int, block: Grid, uses: Grid
    ) -> Stream:
        if not k_last:
            route = "copy"
        elif self.chip.generation < 3 or itemsize(stored) == 1:
            route = "engine"
        else:
            route = "transpose" if stored == dtype else "convert"
        passes, buffers = self.share.items * uses, self.prefetch + 1
        if self.resident == name:
            batch = self.problem.a_batch if name == "a" else self.problem.b_batch
            passes = min(math.prod(batch), self.share.items)
            buffers = np.maximum(buffers, self.chunks)
        buffers = np.minimum(buffers, passes * ceil_div(size, block) * self.chunks)
        return Stream(stored, dtype, k_last, route, size, block, passes, buffers)

    def _stream_bytes(self, stream: Stream) -> Grid:
        landing = 0
        if stream.route == "convert":
            landing = block_bytes(self.block_k, stream.block, stream.stored_dtype)
        elif stream.route == "engine":
            dtype = stream.dtype if itemsize(stream.dtype) > 1 else "bfloat16"
            landing = block_bytes(stream.block, self.block_k, dtype)
        ring = stream.buffers * block_bytes(self.block_k, stream.block, stream.dtype)
        return ring + (self.prefetch + 1) * landing

    def _stream_instructions(self, stream: Stream) -> Grid:
        per_transpose = 16 if self.transpose_engine == "vector" else 2
        per_load = 4 if stream.route == "convert" else 2
        return per_load * self.loads(stream) + per_transpose * self.engine_transposes(stream)
