"""What RMSNorm needs as a matmul's prologue, where K lies down the partitions and tokens across.

Both `tokens.py` and the QKV projection norm their operand so, a run of tiles of K at a time.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from .. import tiles
from ..spans import BANK, TILE, Span, span, tile_runs
from ..tiles import new_tile, run_of
from ..tiles.norm import offset_weight


@dataclass
class Norm:
    """`x / sqrt(mean(x * x) + eps) * (offset + weight)`, where `weight` is (1, K) in HBM."""

    weight: nl.NkiTensor
    eps: float
    offset: float = 0.0
    column: nl.NkiTensor | None = None
    """The weight as a float32 block of (K, 1), once it is loaded."""

    def load(self) -> None:
        if self.column is not None:
            return
        depth = self.weight.shape[1]
        self.column = tiles.new_block(depth, 1, nl.float32)
        if tiles.can_dma_transpose(self.weight.dtype):
            tiles.load_block_transposed(self.column, self.weight)
        else:
            tiles.load_block(self.column, self.weight.reshape((depth, 1)))

    def gains(self, depth: Span) -> nl.NkiTensor:
        """`offset + weight` for a run of K, as (partitions, tiles)."""
        self.load()
        return offset_weight(run_of(self.column, depth)[:, :, 0], self.offset)


def norm_runs(depth: int, tokens: int) -> list[Span]:
    """The rows of K that each instruction takes. None is longer than the first."""
    return tile_runs(0, depth, max(1, BANK // tokens) * TILE)


class SquareSums:
    """Those of some tokens. They lie down the partitions, until a product with ones adds those."""

    counted = 0

    def add(self, x: nl.NkiTensor, depth: Span) -> None:
        """The next run of K. One that comes again is not counted again."""
        if depth.start < self.counted:
            return
        squares, self.counted = new_tile(x.shape), depth.stop
        nisa.activation(dst=squares, op=nl.square, data=x)
        if depth.start == 0:
            self.sums = squares
        else:
            sums = run_of(self.sums, span(0, depth.size))
            nisa.tensor_tensor(dst=sums, data1=sums, data2=squares, op=nl.add)

    def by_partition(self) -> nl.NkiTensor:
        """As (partitions, tokens)."""
        if self.sums.shape[1] == 1:
            return self.sums[:, 0]
        sums = new_tile(self.sums[:, 0].shape)
        nisa.tensor_reduce(dst=sums, op=nl.add, data=self.sums.permute((0, 2, 1)), axis=2)
        return sums
