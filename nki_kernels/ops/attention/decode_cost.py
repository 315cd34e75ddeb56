"""What one step of the decode kernel costs, in closed form."""

from dataclasses import dataclass

import numpy as np

from nki_kernels.chips import (
    DMA_ENGINES,
    DMA_ISSUE_NS,
    DMA_RUN_NS,
    DMA_TRANSPOSE_FROM_HBM,
    PARTITIONS,
    Chip,
)
from nki_kernels.kernels.spans import ceil_div


@dataclass(frozen=True)
class StepShape:
    """A step's sizes. It bears an even share of what its unit costs to open and close."""

    lanes: int
    run: int
    heads: int
    sequences: int
    rows: int
    dma_turns: bool
    dim: int
    v_dim: int
    itemsize: int
    paged: bool
    unit_steps: int
    shared: bool

    @property
    def tiles(self) -> int:
        return self.heads * self.run

    @property
    def k_tiles(self) -> int:
        return self.tiles * ceil_div(self.dim, PARTITIONS)

    @property
    def v_tiles(self) -> int:
        return self.tiles * ceil_div(self.v_dim, PARTITIONS)

    @property
    def turned_tiles(self) -> int:
        return 0 if self.dma_turns else self.k_tiles

    @property
    def transfers(self) -> int:
        return 2 * self.heads + 1 if self.paged else 1 + (self.heads if self.dma_turns else 1)

    @property
    def instructions(self) -> float:
        """An upper bound."""
        matmuls = self.turned_tiles + self.k_tiles + self.v_tiles
        score_banks = ceil_div(self.run, 512 // self.rows)
        copies = self.turned_tiles / 4 + 4 * score_banks + self.v_tiles // self.run
        loads = self.transfers + 13 * self.paged
        return matmuls + copies + loads + 2 * self.sequences + 32 + 40 / self.unit_steps

    def busy_ns(self, chip: Chip, lnc: int) -> float:
        """What the step adds to a full pipeline, where equally busy engines hinder each other."""
        engines = np.array(self._engines_ns(chip))
        if chip.generation < 3:  # its vector and scalar engines take turns at PSUM
            engines[1] += engines[2] / 2
        return max(self._load_ns(chip, lnc), float(np.linalg.norm(engines, 2.5)))

    def latency_ns(self, chip: Chip, lnc: int) -> float:
        """What it takes beyond that when there is no other step to overlap with."""
        alone_ns = self._load_ns(chip, lnc) + 0.7 * sum(self._engines_ns(chip))
        return alone_ns - self.busy_ns(chip, lnc) + 3000 * self.shared

    def _load_ns(self, chip: Chip, lnc: int) -> float:
        rate = chip.dma_gbps / DMA_ENGINES
        k_bytes, v_bytes = (self.tiles * dim * self.itemsize for dim in (self.dim, self.v_dim))
        runs_ns = self.heads * DMA_RUN_NS
        k_ns = (
            k_bytes / rate / DMA_TRANSPOSE_FROM_HBM if self.dma_turns else k_bytes / rate + runs_ns
        )
        engine_ns = min(self.lanes, PARTITIONS // DMA_ENGINES) * (k_ns + v_bytes / rate + runs_ns)
        hbm_ns = self.lanes * (k_bytes + v_bytes) * lnc / chip.hbm_gbps(lnc)
        transfers = self.transfers + 1 / self.unit_steps
        return max(engine_ns, hbm_ns, transfers * DMA_ISSUE_NS)

    def _engines_ns(self, chip: Chip) -> tuple[float, float, float]:
        """The time of the tensor, vector and scalar engines."""
        passes = 4 if self.itemsize == 4 else 1
        matmul = (max(64, self.rows // self.heads) + 16) * passes
        tensor: float = (self.k_tiles + self.v_tiles) * matmul + 1200
        tensor += self.turned_tiles * (self.lanes + 16) * self.itemsize / 2
        scores, turned = self.run * self.rows, self.turned_tiles * self.lanes
        cleared = self.tiles * self.v_dim * self.itemsize / 4
        if chip.generation < 3:
            cleared += self.tiles * self.dim * self.itemsize / 4
        vector = cleared + 5 * scores + turned / 4 + 100 * self.sequences + 1400 + 600 * self.paged
        scalar = 3 * scores + 0.8 * turned + 210 * self.heads + 800
        vector += (500 + 600 * self.shared) / self.unit_steps
        return tensor / chip.tensor_ghz, vector / chip.vector_ghz, scalar / chip.scalar_ghz
