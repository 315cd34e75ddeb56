"""A product with a bias, as one more row of K: `(rows, 1) @ (matrix; bias)`.

An epilogue would need the bias in every partition, and a pass of the vector engine. This row fits
in the last tile of K unless that is full. Both operands take all of K as one chunk.
"""

from __future__ import annotations

from collections.abc import Callable

import nki.isa as nisa
import nki.language as nl

from ..matmul.partition import Block
from ..matmul.schedule import Stream
from ..tiles import TILE, Span, span
from .rows import GatheredRows, GroupMatrices, RowIds
from .table import GroupBlock

Load = Callable[[Span, Span], None]


class BiasedMatrices(GroupMatrices):
    """`bias` is (groups, 1, columns), in the matrices' dtype."""

    def __init__(self, hbm: nl.NkiTensor, stream: Stream, bias: nl.NkiTensor) -> None:
        super().__init__(hbm, stream)
        self.bias = bias

    def loader(self, target: nl.NkiTensor, block: Block, depth: Span, across: Span) -> Load:
        assert isinstance(block, GroupBlock)
        k, bias_hbm = depth.size - 1, self.bias[block.group_or_none][:, across.slice]
        load_matrix = _up_to(k, super().loader(target, block, span(0, k), across))

        def load(rows: Span, columns: Span) -> None:
            load_matrix(rows, columns)
            if rows.stop > k:
                row = target[k % TILE : k % TILE + 1, k // TILE, columns.slice]
                nisa.dma_copy(row, bias_hbm[:, columns.slice], oob_mode=nisa.oob_mode.skip)

        return load


class RowsWithOnes(GatheredRows):
    def __init__(self, hbm: nl.NkiTensor, stream: Stream, ids: RowIds) -> None:
        super().__init__(hbm, stream, ids)
        for buffer in self.unused:
            end_in_ones(buffer)

    def loader(self, target: nl.NkiTensor, block: Block, depth: Span, across: Span) -> Load:
        k = depth.size - 1
        return _up_to(k, super().loader(target, block, span(0, k), across))


def end_in_ones(block: nl.NkiTensor) -> None:
    """Before its other rows are written, since an engine can't begin at just any partition."""
    nisa.memset(dst=block[:, block.shape[1] - 1], value=1.0, engine=nisa.engine.gpsimd)


def _up_to(k: int, load: Load) -> Load:
    def clipped(rows: Span, columns: Span) -> None:
        if rows.start < k:
            load(span(rows.start, min(rows.stop, k)), columns)

    return clipped
