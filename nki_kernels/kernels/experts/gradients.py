"""The end of the backward pass's first product: from a block's d_middle to all that follows.

The sorted order's matrix has a row for each pair, in x's dtype, and these columns:

    d_gate and d_up, as the weights order them | the weighted middle | 1 | the weight

The last two are what the pair counts for in the gradients of the two biases.
"""

from __future__ import annotations

from typing import NamedTuple

import nki.isa as nisa
import nki.language as nl

from ..grouped.rows import gather, scatter
from ..grouped.table import GroupBlock
from ..matmul.gated import gating_gradients
from ..matmul.partition import Block, Tile
from ..matmul.results import add_tiles
from ..tiles import TILE, Span, copy_tile, new_tile, span
from ..tiles.norm import dot
from .mlp import halves
from .pairs import SortedPairs
from .records import Experts


class Rows(NamedTuple):
    """Matrices in HBM. All but `in_order` have their rows by the pairs' numbers."""

    gate: nl.NkiTensor
    up: nl.NkiTensor
    d_weights: nl.NkiTensor
    in_order: nl.NkiTensor


class Kept:
    """Leaves a panel's sums in a block of SBUF."""

    def __init__(self, sums: nl.NkiTensor) -> None:
        self.sums = sums

    def open(self, block: Block) -> None:
        pass

    def write(self, tile: Tile, partial: nl.NkiTensor, earlier: nl.NkiTensor | None) -> None:
        add_tiles(tile.of(self.sums), partial, earlier)

    def close(self) -> None:
        pass


class Gradients(Kept):
    """Takes one block's panels of `width`. `dots` has a column for each one's share of d_weight."""

    def __init__(
        self, rows: Rows, dots: nl.NkiTensor, order: SortedPairs, experts: Experts, width: int
    ) -> None:
        self.rows, self.dots, self.order = rows, dots, order
        self.experts, self.width = experts, width

    def open(self, block: Block) -> None:
        assert isinstance(block, GroupBlock)
        self.block, self.weights = block, self.order.weights(block)
        self.gate, self.up = (self._new(block.columns.size, self.rows.gate.dtype) for _ in range(2))
        for half, saved in ((self.gate, self.rows.gate), (self.up, self.rows.up)):
            gather(half, saved[:, block.columns.slice], self.order.pairs(block))
        self.sums = new_tile(self.gate.shape)

    def close(self) -> None:
        columns, inner, both = self.block.columns, self.experts.inner, halves(self.experts)
        is_last = columns.stop == inner
        after = span(2 * inner + columns.start, 2 * inner + columns.stop + 2 * is_last)
        runs = _joined([*(half.stored(columns) for half in both), after])
        staged = {run: self._new(run.size, self.rows.in_order.dtype) for run in runs}
        d_gate, d_up = (half.of(_part(staged, half.stored(columns))) for half in both)
        middle, d_middle = new_tile(self.sums.shape), new_tile(self.sums.shape)
        self._weigh(d_middle, self.sums)
        gating_gradients(d_gate, d_up, middle, d_middle, self.gate, self.up, self.experts.gating)
        self._weigh(_part(staged, after)[:, :, 0 : columns.size], middle)
        panel = columns.start // self.width
        for tile in range(middle.shape[1]):
            dot(self.dots[:, tile, panel : panel + 1], self.sums[:, tile], middle[:, tile])
        if is_last:
            self._finish_rows(_part(staged, after)[:, :, columns.size :])
        for run, block_sbuf in staged.items():
            scatter(self.rows.in_order[:, run.slice], block_sbuf, self.block.row_ids)

    def _finish_rows(self, factors: nl.NkiTensor) -> None:
        nisa.memset(dst=factors[:, :, 0:1], value=1.0)
        copy_tile(factors[:, :, 1:2], self.weights)
        d_weights = self._new(1, self.rows.d_weights.dtype)
        nisa.tensor_reduce(dst=d_weights[:, :, 0], op=nl.add, data=self.dots, axis=2)
        scatter(self.rows.d_weights, d_weights, self.order.pairs(self.block))

    def _new(self, columns: int, dtype: str) -> nl.NkiTensor:
        return new_tile((TILE, self.weights.shape[1], columns), dtype)

    def _weigh(self, dst: nl.NkiTensor, rows: nl.NkiTensor) -> None:
        for tile in range(rows.shape[1]):
            nisa.activation(dst[:, tile], nl.copy, rows[:, tile], scale=self.weights[:, tile])


def _joined(parts: list[Span]) -> list[Span]:
    """Ascending spans, with those that touch as one. A scatter takes long, however narrow."""
    runs = parts[:1]
    for part in parts[1:]:
        runs += [span(runs.pop().start, part.stop) if part.start <= runs[-1].stop else part]
    return runs


def _part(staged: dict[Span, nl.NkiTensor], columns: Span) -> nl.NkiTensor:
    run = next(run for run in staged if run.start <= columns.start < run.stop)
    return staged[run][:, :, columns.shifted(-run.start).slice]
