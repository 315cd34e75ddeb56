"""What one step of the decode kernel costs, in closed form."""

from dataclasses import dataclass

import numpy as np

from nki_kernels.chips import Chip
from nki_kernels.core import costs
from nki_kernels.kernels.spans import BANK, TILE, ceil_div
from nki_kernels.ops.attention.decode_problem import DecodeProblem

CLOSE_BYTES = 16
"""The tensor engine loads a stationary whose elements lie further apart at a quarter the rate."""


@dataclass(frozen=True)
class StepShape:
    """A step's sizes. It is one of `steps` on its queries, and bears that share of their cost."""

    problem: DecodeProblem
    partitions: int
    run: int
    heads: int
    sequences: int
    rows: int
    dma_transposes: bool
    pack: int
    """Keys of fp8 that are transposed together, or 0."""
    is_masked: bool
    steps: int
    splits_keys: bool

    @property
    def rounds(self) -> int:
        """Of matmuls, whose products add up to the scores."""
        return 2 if self.pack else ceil_div(self.problem.dim, TILE)

    @property
    def k_tiles(self) -> int:
        return self.heads * self.run * self.rounds // max(1, self.pack)

    @property
    def v_tiles(self) -> int:
        return self.heads * self.run * ceil_div(self.problem.v_dim, TILE)

    @property
    def transposes(self) -> int:
        return 0 if self.dma_transposes else self.k_tiles // (2 if self.pack else 1)

    @property
    def is_strided(self) -> bool:
        return self.dma_transposes and self.run * costs.itemsize(self.problem.dtype) > CLOSE_BYTES

    @property
    def gathers(self) -> int:
        problem = self.problem
        each = 2 * problem.slabs + problem.has_mask
        return problem.gathers * (each * self.sequences + (problem.page_size > 0))

    @property
    def instructions(self) -> float:
        """An upper bound."""
        problem, score_banks = self.problem, ceil_div(self.run, BANK // self.rows // 4 * 4)
        dims, v_dims = (max(2, ceil_div(dim, TILE)) for dim in (problem.dim, problem.v_dim))
        matmuls = self.transposes + self.k_tiles + self.v_tiles
        matmuls += self.run * problem.sums_by_matmul(self.heads)
        copies = self.transposes / 4 + (3 + dims) * score_banks + self.v_tiles // self.run
        loads = 3 * self.sequences + self.heads * self.dma_transposes + 14 * problem.has_mask
        loads += (
            problem.gathers * (13 + 14 * problem.walks) + 14 * (problem.slabs > 1) * problem.slabs
        )
        once = 40 + 4 * dims + 20 * problem.is_fp8
        others = self.gathers + 2 * self.sequences + 28 + 2 * v_dims + 20 * (self.pack == 1)
        return matmuls + copies + loads + others + once / self.steps

    def busy_ns(self, chip: Chip, lnc: int) -> float:
        """What the step adds to a full pipeline, where equally busy engines hinder each other."""
        engines = np.array(self._engines_ns(chip))
        if chip.generation < 3:  # its vector and scalar engines take turns at PSUM
            engines[1] += engines[2] / 2
        return max(self._load_ns(chip, lnc), float(np.linalg.norm(engines, 4)))

    def latency_ns(self, chip: Chip, lnc: int) -> float:
        """What it takes beyond that when there is no other step to overlap with."""
        # Fitted: the engines then take turns, and nothing overlaps a strided matmul.
        engines = self._engines_ns(chip)
        computing_ns = sum(engines) + self._subtracting_ns(chip)
        alone_ns = self._load_ns(chip, lnc) + computing_ns + 0.5 * self.is_strided * engines[0]
        return alone_ns - self.busy_ns(chip, lnc) + 1.5 * costs.DMA_LATENCY_NS * self.splits_keys

    def _load_ns(self, chip: Chip, lnc: int) -> float:
        problem, size = self.problem, self.problem.itemsize(chip)
        tiles, heads = self.heads * self.run, self.heads // self.sequences
        in_a_run = self.run
        if problem.cache_layout == "NHD":
            in_a_run = heads * self.run if heads == problem.kv_heads else heads
        k_bytes, v_bytes = (dim * size for dim in (problem.dim, problem.v_dim))
        count = tiles * self.partitions
        v_ns = costs.dma_ns(chip, lnc, count * v_bytes, in_a_run * v_bytes, self.partitions)
        k_ns = costs.dma_ns(chip, lnc, count * k_bytes, in_a_run * k_bytes, self.partitions)
        if problem.gathers:
            runs = 2 * problem.slabs * count / in_a_run + self.partitions * self.sequences
            issuing = costs.gather_issue_ns(chip, self.gathers, runs) + self._subtracting_ns(chip)
            return max(k_ns + v_ns, issuing)
        if self.dma_transposes:
            is_apart = problem.cache_layout == "NHD" and problem.kv_heads > 1
            k_ns = costs.dma_transpose_ns(
                chip, lnc, count * k_bytes, k_bytes if is_apart else np.inf
            )
        # A queue books one transfer ahead, so the values hide little of the keys' issuing.
        issuing = costs.issue_ns(chip, (self.heads if self.dma_transposes else 1) + 1 / self.steps)
        return max(k_ns + v_ns, issuing + max(v_ns, costs.issue_ns(chip, 1)))

    def _subtracting_ns(self, chip: Chip) -> float:
        is_gpsimds = self.problem.gpsimd_subtracts(chip)
        return costs.gpsimd_ns(chip, 2 * self.run * self.rows) * is_gpsimds

    def _engines_ns(self, chip: Chip) -> tuple[float, float, float]:
        """The time of the tensor, vector and scalar engines."""
        problem, size = self.problem, self.problem.itemsize(chip)
        dtype, queries = problem.dtype, self.rows // self.heads
        by_matmul = problem.sums_by_matmul(self.heads)
        qk_columns = 2 * self.partitions if self.is_strided else queries * max(1, self.pack)
        tensor = self.k_tiles * costs.matmul_ns(chip, dtype, self.partitions, qk_columns)
        tensor += self.v_tiles * costs.matmul_ns(chip, dtype, problem.v_dim, queries)
        each_ns = max(1, size / 2) * costs.matmul_ns(chip, "bfloat16", TILE, self.partitions)
        tensor += self.transposes * each_ns + 2 * costs.matmul_ns(chip, "float32", TILE, TILE)
        tensor += by_matmul * self.run * costs.matmul_ns(chip, dtype, self.rows, 1)
        scores, copied = self.run * self.rows, self.transposes * self.partitions
        cleared_dims = problem.v_dim + problem.dim * (chip.generation < 3 or self.pack > 0)
        cleared = self.is_masked * self.heads * self.run * cleared_dims * size / 4
        passes = (
            2
            + self.is_masked
            + self.rounds
            + problem.is_fp8
            - by_matmul
            - problem.gpsimd_subtracts(chip)
        )
        small = self.sequences + 14 + 6 * problem.gathers + 16 * problem.walks
        small += (5 + 6 * self.splits_keys) // self.steps
        vector = costs.vector_ns(
            chip, cleared + passes * scores + copied / 4 + problem.v_dim, small
        )
        return tensor, vector, costs.scalar_ns(chip, 2 * scores + 0.8 * copied, self.heads + 4)
