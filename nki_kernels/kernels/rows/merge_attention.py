"""Attention over several ranges of keys to attention over all of them.

    row_max = max of row_max[i]
    weight[i] = exp(row_max[i] - row_max) * row_sum[i]
    row_sum = sum of weight[i]
    out = sum of weight[i] * outs[i] / row_sum

Rows are independent, so a partition takes several consecutive ones. That makes the transfers
long, and lets one instruction work on the weights of all of a block's rows.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki
import nki.isa as nisa
import nki.language as nl

from ..tiles import TILE, Span, core_share, slot, span, spans
from ..tiles.softmax import LOWEST, float_tile, inverse_total, row_statistics


@dataclass
class MergePlan(nl.NKIObject):
    """`depth` is the number of rows that a partition takes in one block."""

    depth: int
    out_dtype: str
    statistics: str


@nki.jit
def merge_kernel(
    outs: nl.NkiTensor, lses: nl.NkiTensor, plan: MergePlan
) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """Merge `outs`, (count, rows, dim), by their row_stats, (count, rows, 2), or lse, (..., 1)."""
    count, height, dim = outs.shape
    out = nl.ndarray((height, dim), dtype=plan.out_dtype, buffer=nl.shared_hbm)
    lse = nl.ndarray(
        (height, 1 if plan.statistics == "lse" else 2), dtype=nl.float32, buffer=nl.shared_hbm
    )
    landings = []
    for _ in range(3):
        landings.append(nl.ndarray((TILE, plan.depth, dim), dtype=outs.dtype, buffer=nl.sbuf))

    turn = 0
    for rows in _blocks(core_share(height), plan.depth):
        partitions, depth = _grid(rows)
        weights = _weights(lse, lses, rows, plan.statistics)
        total = float_tile((partitions, depth, dim))
        result = nl.ndarray((partitions, depth, dim), dtype=plan.out_dtype, buffer=nl.sbuf)
        for part in range(count):
            landing = slot(landings, turn)[0:partitions, 0:depth, :]
            turn += 1
            nisa.dma_copy(dst=landing, src=_on_grid(outs[part], rows))
            dst = result if part == count - 1 else total
            _add_weighted(dst, landing, weights[:, part, :], total, part == 0)
        nisa.dma_copy(dst=_on_grid(out, rows), src=result)
    return out, lse


def _blocks(rows: Span, depth: int) -> list[Span]:
    """Blocks that give every partition equally many rows, and a last one of less than a tile."""
    whole = rows.stop - rows.size % TILE
    blocks = spans(rows.start, whole, TILE * depth)
    if whole < rows.stop:
        blocks.append(span(whole, rows.stop))
    return blocks


def _grid(rows: Span) -> tuple[int, int]:
    """The partitions that a block uses, and the rows in each."""
    return min(rows.size, TILE), max(1, rows.size // TILE)


def _on_grid(tensor_hbm: nl.NkiTensor, rows: Span) -> nl.NkiTensor:
    return tensor_hbm[rows.start : rows.stop].reshape_dim(0, _grid(rows))


def _weights(lse_hbm: nl.NkiTensor, lses_hbm: nl.NkiTensor, rows: Span, form: str) -> nl.NkiTensor:
    """Each part's share of each row, as (partitions, count, depth). Stores the merged lse."""
    count = lses_hbm.shape[0]
    partitions, depth = _grid(rows)
    weights = float_tile((partitions, count, depth))
    lses_on_grid = lses_hbm[:, rows.start : rows.stop].reshape_dim(1, (partitions, depth))
    stats = float_tile((partitions, count, depth, lses_hbm.shape[2]))
    nisa.dma_copy(dst=stats, src=lses_on_grid.permute((1, 0, 2, 3)))
    maxima = stats[:, :, :, 0]

    # The maximum has a floor, so a row that is empty in every part makes no NaN.
    shift, total = float_tile((partitions, depth)), float_tile((partitions, depth))
    by_row = weights.permute((0, 2, 1))
    nisa.tensor_reduce(
        dst=shift, op=nl.maximum, data=maxima.permute((0, 2, 1)), axis=2, negate=True
    )
    nisa.tensor_scalar(dst=shift, data=shift, op0=nl.minimum, operand0=-LOWEST)
    nisa.tensor_tensor(dst=weights, data1=maxima, data2=_for_each(shift, count), op=nl.add)
    nisa.activation(dst=weights, op=nl.exp, data=weights)
    if stats.shape[3] == 2:
        nisa.tensor_tensor(dst=weights, data1=weights, data2=stats[:, :, :, 1], op=nl.multiply)
    nisa.tensor_reduce(dst=total, op=nl.add, data=by_row, axis=2)
    inverse = _for_each(inverse_total(total), count)
    nisa.tensor_tensor(dst=weights, data1=weights, data2=inverse, op=nl.multiply)
    nisa.dma_copy(dst=_on_grid(lse_hbm, rows), src=row_statistics(shift, total, form))
    return weights


def _for_each(tile: nl.NkiTensor, count: int) -> nl.NkiTensor:
    return tile.expand_dim(1).broadcast(1, count)


def _add_weighted(
    dst: nl.NkiTensor, part: nl.NkiTensor, weights: nl.NkiTensor, total: nl.NkiTensor, first: bool
) -> None:
    """`dst = weights * part + total`. The first part has no total, and takes the idle engine."""
    for row in range(part.shape[1]):
        weight = weights[:, row : row + 1]
        if first:
            nisa.activation(dst=dst[:, row, :], op=nl.copy, data=part[:, row, :], scale=weight)
        else:
            nisa.scalar_tensor_tensor(
                dst=dst[:, row, :],
                data=part[:, row, :],
                op0=nl.multiply,
                operand0=weight,
                op1=nl.add,
                operand1=total[:, row, :],
            )
