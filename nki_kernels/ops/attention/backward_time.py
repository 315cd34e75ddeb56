"""How long a backward plan takes, from what each engine does for one key head."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from nki_kernels.chips import Chip
from nki_kernels.core import costs
from nki_kernels.kernels.attention.backward_records import BackwardBlocking
from nki_kernels.kernels.spans import BANK, TILE, ceil_div
from nki_kernels.ops.attention import backward_bias
from nki_kernels.ops.attention.backward_cost import Walk, step_shape
from nki_kernels.ops.attention.problem import AttentionProblem

# Fitted to the timing model: the norm that makes one time of the engines' times, the steps that
# filling and draining the pipeline adds, the share of the first loads that nothing hides, and what
# engines wait for each other in a step: in any, in one of a single strip, and there for each sum
# beyond the banks that the scores leave free.
NORM = 8.0
FILL_STEPS = 0.9
BARE_LOADS = 0.1
STEP_WAIT_NS = 150
LONE_STRIP_NS = 190
BANK_WAIT_NS = 270
FREE_BANKS = 6
_MOST_SAMPLED_TILES = 256


class Strips(NamedTuple):
    """Those of a walk, and their squares of 128."""

    strips: float
    squares: float
    full: float
    """The strips of plain sums whose ds the DMA transposes."""


@dataclass
class Timing:
    problem: AttentionProblem
    chip: Chip
    lnc: int
    plan: BackwardBlocking
    walk: Walk

    def launch_ns(self, walks: int) -> float:
        p, chip = self.problem, self.chip
        busy = self.tensor_ns(), self.vector_ns(), self.scalar_ns(), self.dma_ns(), self.issue_ns()
        walk_ns = float(np.linalg.norm(busy, NORM)) + self.step_wait_ns() * self.walk.steps
        fill_ns = FILL_STEPS * walk_ns + BARE_LOADS * self.plan.stack * self.dma_ns()
        fill_ns /= max(self.walk.steps, 1)
        exchange_ns = 0.0
        if self.plan.split_queries:
            sums = p.batch * p.kv_heads * p.keys * (p.dim + p.v_dim)
            blocks = ceil_div(p.batch * p.kv_heads * self.walk.kv_blocks, 2)
            exchange_ns = max(costs.dma_ns(chip, 2, 10 * sums), costs.issue_ns(chip, 4 * blocks))
            exchange_ns += 4 * costs.DMA_LATENCY_NS
        if backward_bias.sharing(p, self.plan, self.lnc).copies > 1:
            adding_ns = costs.dma_ns(chip, 2, 5 * math.prod(p.bias_shape or ()))
            exchange_ns += costs.launch_ns(self.lnc) + adding_ns
        return costs.launch_ns(self.lnc) + fill_ns + walks * walk_ns + exchange_ns

    def step_wait_ns(self) -> float:
        """A lone strip has no other to hide its latency, nor its sums' wait for a free bank."""
        strips, key_tiles = self.tiles
        sums = 0 if self.plan.transposed_sums else 2 * key_tiles
        lone_ns = LONE_STRIP_NS + max(sums - FREE_BANKS, 0) * BANK_WAIT_NS
        return STEP_WAIT_NS + lone_ns * (strips == 1)

    def tensor_ns(self) -> float:
        p, (strips, squares, _) = self.problem, self.counts

        def matmul_ns(moving: float) -> float:
            return costs.matmul_ns(self.chip, p.dtype, TILE, moving)

        dims, v_dims = ceil_div(p.dim, TILE), ceil_div(p.v_dim, TILE)
        total = strips * (dims + v_dims + p.drops) * matmul_ns(self.width)
        if self.plan.transposed_sums:
            total += strips * (2 * dims + v_dims) * matmul_ns(self.width)
        else:
            total += squares * (2 * matmul_ns(p.dim) + matmul_ns(p.v_dim))
        return total + self.transposed_squares * matmul_ns(TILE)

    def vector_ns(self) -> float:
        p, walk, chip = self.problem, self.walk, self.chip
        passes = 1 + p.option_loads + p.scoring.is_capped + 2 * (p.has_segments + p.drops)
        total = passes * self.counts.strips * costs.vector_ns(chip, self.width)
        deltas = 2 * self.tiles[0] * p.v_dim
        total += walk.q_blocks * costs.vector_ns(chip, deltas, 6 / self.plan.stack)
        squares = 0 if p.bias_grad else self.transposed_squares
        total += costs.vector_ns(chip, squares * TILE / (1 + (chip.generation >= 3)), squares / 2)
        kv_terms = walk.kv_loads if self.plan.transposed_sums else walk.steps
        dq_terms = self.counts.strips / self.tiles[0]
        later = self._sums(max(dq_terms - walk.q_blocks, 0), max(kv_terms - walk.kv_blocks, 0))
        return total + costs.vector_ns(chip, *later)

    def scalar_ns(self) -> float:
        """exp, each sum's first term and its rounding, and under a dbias the transposes of ds."""
        walk, passes = self.walk, 1 + 2 * self.problem.scoring.is_capped
        elements, instructions = self._sums(walk.q_blocks, walk.kv_blocks)
        elements *= 1 + (walk.steps > walk.q_blocks)
        total = passes * self.counts.strips * costs.scalar_ns(self.chip, self.width)
        squares = self.transposed_squares if self.problem.bias_grad else 0
        return total + costs.scalar_ns(
            self.chip, elements + squares * TILE, instructions + squares / 4
        )

    def dma_ns(self) -> float:
        p, walk, chip, lnc = self.problem, self.walk, self.chip, self.lnc
        rows, keys = step_shape(p, self.plan)
        queries, loaded, stored = walk.q_blocks * rows, walk.kv_loads * keys, walk.kv_blocks * keys
        q_row, v_row = p.dim * p.itemsize, p.v_dim * p.itemsize
        total = costs.dma_ns(chip, lnc, (2 * queries + loaded + stored) * q_row, q_row)
        total += costs.dma_ns(chip, lnc, (2 * queries + stored) * v_row, v_row)
        total += costs.dma_transpose_ns(chip, lnc, (queries + loaded) * (q_row + v_row))
        waiting = 8 * max(loaded - stored, 0) * (p.dim + p.v_dim)
        total += costs.dma_ns(
            chip, lnc, waiting, 4 * (keys if self.plan.transposed_sums else p.dim)
        )
        scores = walk.steps * rows * keys
        options = backward_bias.bytes_moved(p, self.plan, lnc, scores)
        total += costs.dma_ns(chip, lnc, options + scores * (p.mask_shape is not None), 2 * keys)
        if chip.generation < 3:
            return total
        on_chip = self.counts.full * TILE * BANK * p.itemsize
        if self.plan.transposed_sums:
            on_chip = self.counts.squares * TILE * TILE * p.itemsize
            on_chip += queries * q_row + stored * (q_row + v_row)
        return total + costs.dma_transpose_ns(chip, lnc, on_chip, on_chip=True)

    def issue_ns(self) -> float:
        """Of the loads, which outnumber the stores. A ragged block takes more instructions."""
        p, walk, stack = self.problem, self.walk, self.plan.stack

        def ragged(length: int, block: int) -> float:
            return (length % TILE > 0 and length % block > TILE) / ceil_div(length, block)

        for_queries = 6 + 2 * p.drops + 4 * ragged(p.queries, self.plan.query_block)
        for_keys = (3 + p.drops + ragged(p.keys, self.plan.block)) / ceil_div(stack, p.group)
        loads = walk.q_blocks * for_queries / stack + walk.kv_loads * for_keys
        loads += 2 * max(walk.kv_loads - walk.kv_blocks, 0) + walk.steps * p.option_loads
        return costs.issue_ns(self.chip, loads)

    @cached_property
    def counts(self) -> Strips:
        """Strips start on a block of keys, and end with the band."""
        p, block, tiles = self.problem, self.plan.block, ceil_div(self.problem.queries, TILE)
        top = np.arange(0, tiles, ceil_div(tiles, _MOST_SAMPLED_TILES)) * TILE
        start = np.clip(top + p.low, 0, p.keys) // block * block
        stop = np.clip(np.minimum(top + TILE, p.queries) + p.high, 0, p.keys)
        width = ceil_div(np.maximum(stop - start, 0), TILE) * TILE
        by_dma = block == BANK and p.queries > TILE and not p.bias_grad
        each = ceil_div(width, block), width // TILE, width // BANK * by_dma
        rows = tiles * self.walk.q_blocks / ceil_div(p.queries, self.plan.query_block)
        return Strips(*(rows * float(np.mean(count)) for count in each))

    @property
    def width(self) -> float:
        """Of an average strip."""
        return min(TILE * self.counts.squares / max(self.counts.strips, 1), self.problem.keys)

    @property
    def tiles(self) -> list[int]:
        """Of a step's queries, and of its keys."""
        return [ceil_div(size, TILE) for size in step_shape(self.problem, self.plan)]

    @property
    def transposed_squares(self) -> float:
        """Those of ds that the tensor engine transposes."""
        if self.chip.generation < 3:
            whole = self.walk.steps * self.tiles[0] * self.tiles[1]
            return whole if self.plan.transposed_sums else self.counts.squares
        by_dma = self.counts.full * (BANK // TILE)
        return 0 if self.plan.transposed_sums else self.counts.squares - by_dma

    def _sums(self, of_dq: float, of_dkv: float) -> tuple[float, float]:
        """The elements of a partition, and the instructions, that take so many terms from PSUM."""
        p, (rows, keys) = self.problem, self.tiles
        if self.plan.transposed_sums:
            dims, v_dims = ceil_div(p.dim, TILE), ceil_div(p.v_dim, TILE)
            dq, dkv = of_dq * dims, of_dkv * (dims + v_dims)
            return TILE * (dq * rows + dkv * keys), dq + dkv
        dq, dkv = of_dq * rows, of_dkv * keys
        return dq * p.dim + dkv * (p.dim + p.v_dim), dq + 2 * dkv
