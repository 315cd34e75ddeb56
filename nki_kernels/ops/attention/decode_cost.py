"""What one step of the decode kernel costs, in closed form."""

from dataclasses import dataclass

import numpy as np

from nki_kernels.chips import Chip
from nki_kernels.core import costs
from nki_kernels.kernels.spans import BANK, TILE, ceil_div

CLOSE_BYTES = 16
"""The tensor engine loads a stationary whose elements lie further apart at a quarter the rate."""


@dataclass(frozen=True)
class StepShape:
    """A step's sizes. It is one of `steps` on its queries, and bears that share of their cost."""

    partitions: int
    run: int
    heads: int
    sequences: int
    rows: int
    dma_transposes: bool
    dim: int
    v_dim: int
    dtype: str
    paged: bool
    steps: int
    splits_keys: bool

    @property
    def k_tiles(self) -> int:
        return self.heads * self.run * ceil_div(self.dim, TILE)

    @property
    def v_tiles(self) -> int:
        return self.heads * self.run * ceil_div(self.v_dim, TILE)

    @property
    def transposes(self) -> int:
        return 0 if self.dma_transposes else self.k_tiles

    @property
    def is_strided(self) -> bool:
        return self.dma_transposes and self.run * costs.itemsize(self.dtype) > CLOSE_BYTES

    @property
    def transfers(self) -> int:
        return 2 * self.heads + 1 if self.paged else 1 + (self.heads if self.dma_transposes else 1)

    @property
    def instructions(self) -> float:
        """An upper bound."""
        matmuls = self.transposes + self.k_tiles + self.v_tiles
        dims, v_dims = (max(2, ceil_div(dim, TILE)) for dim in (self.dim, self.v_dim))
        score_banks = ceil_div(self.run, BANK // self.rows)
        copies = self.transposes / 4 + (3 + dims) * score_banks + self.v_tiles // self.run
        loads = self.transfers + 13 * self.paged
        return (
            matmuls
            + copies
            + loads
            + 2 * self.sequences
            + 28
            + 2 * v_dims
            + (40 + 4 * dims) / self.steps
        )

    def busy_ns(self, chip: Chip, lnc: int) -> float:
        """What the step adds to a full pipeline, where equally busy engines hinder each other."""
        engines = np.array(self._engines_ns(chip))
        if chip.generation < 3:  # its vector and scalar engines take turns at PSUM
            engines[1] += engines[2] / 2
        return max(self._load_ns(chip, lnc), float(np.linalg.norm(engines, 2.5)))

    def latency_ns(self, chip: Chip, lnc: int) -> float:
        """What it takes beyond that when there is no other step to overlap with."""
        # Fitted: the engines then mostly take turns, and nothing overlaps a strided matmul.
        engines = self._engines_ns(chip)
        alone_ns = (
            self._load_ns(chip, lnc) + 0.7 * sum(engines) + 0.5 * self.is_strided * engines[0]
        )
        return alone_ns - self.busy_ns(chip, lnc) + 1.5 * costs.DMA_LATENCY_NS * self.splits_keys

    def _load_ns(self, chip: Chip, lnc: int) -> float:
        runs = self.heads * self.partitions
        k_run, v_run = (
            self.run * dim * costs.itemsize(self.dtype) for dim in (self.dim, self.v_dim)
        )
        moving = costs.dma_ns(chip, lnc, runs * v_run, v_run, self.partitions)
        if self.dma_transposes:
            moving += costs.dma_transpose_ns(chip, lnc, runs * k_run)
        else:
            moving += costs.dma_ns(chip, lnc, runs * k_run, k_run, self.partitions)
        if self.paged:
            return max(
                moving, costs.gather_issue_ns(chip, self.transfers, 2 * runs + self.partitions)
            )
        return max(moving, costs.issue_ns(chip, self.transfers + 1 / self.steps))

    def _engines_ns(self, chip: Chip) -> tuple[float, float, float]:
        """The time of the tensor, vector and scalar engines."""
        size, queries = costs.itemsize(self.dtype), self.rows // self.heads
        qk_columns = 2 * self.partitions if self.is_strided else queries
        tensor = self.k_tiles * costs.matmul_ns(chip, self.dtype, self.partitions, qk_columns)
        tensor += self.v_tiles * costs.matmul_ns(chip, self.dtype, self.v_dim, queries)
        tensor += (
            self.transposes * size / 2 * costs.matmul_ns(chip, "bfloat16", TILE, self.partitions)
        )
        tensor += 2 * costs.matmul_ns(chip, "float32", TILE, TILE)
        scores, copied = self.run * self.rows, self.transposes * self.partitions
        cleared = self.heads * self.run * (self.v_dim + self.dim * (chip.generation < 3)) * size / 4
        small = self.sequences + 14 + 6 * self.paged + (5 + 6 * self.splits_keys) / self.steps
        vector = costs.vector_ns(chip, cleared + 5 * scores + copied / 4 + self.v_dim, small)
        return tensor, vector, costs.scalar_ns(chip, 3 * scores + 0.8 * copied, self.heads + 4)
