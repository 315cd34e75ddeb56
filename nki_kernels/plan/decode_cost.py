"""What one step of the decode kernel costs, in closed form."""

from dataclasses import dataclass

from nki_kernels.chips import DMA_ENGINES, DMA_ISSUE_NS, DMA_RUN_NS, PARTITIONS, Chip
from nki_kernels.plan.arithmetic import ceil_div


@dataclass(frozen=True)
class StepShape:
    """A step's sizes. It bears an even share of what its unit costs to open and close."""

    lanes: int
    run: int
    heads: int
    rows: int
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
    def instructions(self) -> float:
        """An upper bound."""
        k_tiles, v_tiles = ceil_div(self.dim, PARTITIONS), ceil_div(self.v_dim, PARTITIONS)
        matmuls = self.tiles * (2 * k_tiles + v_tiles) + self.run
        score_banks = ceil_div(self.run, 512 // self.rows)
        copies = k_tiles * (ceil_div(self.tiles, 4) + 2 * score_banks) + v_tiles * self.heads
        gathers = 4 * self.heads + 14 if self.paged else 0
        return matmuls + copies + gathers + 28 + 36 / self.unit_steps

    def load_ns(self, chip: Chip, lnc: int) -> float:
        engine_rate = chip.dma_gbps / DMA_ENGINES
        lane_bytes = self.tiles * (self.dim + self.v_dim) * self.itemsize
        lanes_an_engine = min(self.lanes, PARTITIONS // DMA_ENGINES)
        engine_ns = lanes_an_engine * (lane_bytes / engine_rate + 2 * self.heads * DMA_RUN_NS)
        hbm_ns = self.lanes * lane_bytes * lnc / chip.hbm_gbps(lnc)
        transfers = (2 * self.heads + 1 if self.paged else 2) + 2 / self.unit_steps
        return max(engine_ns, hbm_ns, transfers * DMA_ISSUE_NS)

    def compute_ns(self, chip: Chip) -> float:
        k_tiles, v_tiles = ceil_div(self.dim, PARTITIONS), ceil_div(self.v_dim, PARTITIONS)
        matmul = max(64, self.rows // self.heads) * (4 if self.itemsize == 4 else 1)
        tensor_ns = self.tiles * (k_tiles * (128 + matmul) + v_tiles * matmul) / chip.tensor_ghz
        vector_ns = 3 * self.run * self.rows / chip.vector_ghz
        return tensor_ns + vector_ns + 3500 + (1500 + 2000 * self.shared) / self.unit_steps
