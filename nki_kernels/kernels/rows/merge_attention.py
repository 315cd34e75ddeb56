"""Attention over several ranges of keys to attention over all of them.

    row_max = max of row_max[i]
    weight[i] = exp(row_max[i] - row_max) * row_sum[i]
    row_sum = sum of weight[i]
    out = sum of weight[i] * outs[i] / row_sum

Rows are independent, so a partition takes a run of them. That makes the transfers long, and lets
one instruction work on the weights of a whole piece.
"""

from __future__ import annotations

import nki
import nki.isa as nisa
import nki.language as nl

from ..pieces import Piece, pieces
from ..tiles import TILE, core_share, load_tile, new_tile, slot, softmax
from .records import MergePlan


@nki.jit
def merge_kernel(
    outs: nl.NkiTensor, lses: nl.NkiTensor, plan: MergePlan
) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """Merge `outs`, (count, rows, dim), by their row_stats, (count, rows, 2), or lse, (..., 1)."""
    count, height, dim = outs.shape
    out = nl.ndarray((height, dim), dtype=plan.out_dtype, buffer=nl.shared_hbm)
    lse = softmax.new_statistics((height,), plan.statistics)
    ring = [new_tile((TILE, plan.run, dim), outs.dtype) for _ in range(3)]
    mine = core_share(height)
    for index, rows in enumerate(pieces(mine.start, mine.stop, plan.run)):
        weights, statistics = merge_weights(lses, rows, plan.statistics)
        nisa.dma_copy(dst=rows.of(lse), src=statistics)
        shape = (rows.partitions, rows.run, dim)
        sums, result = new_tile(shape), new_tile(shape, plan.out_dtype)
        for part in range(count):
            term = slot(ring, index * count + part)[0 : rows.partitions, 0 : rows.run]
            nisa.dma_copy(dst=term, src=rows.of(outs[part]))
            dst = result if part == count - 1 else sums
            _add_weighted(dst, term, weights[:, part], sums if part else None)
        nisa.dma_copy(dst=rows.of(out), src=result)
    return out, lse


def merge_weights(lses: nl.NkiTensor, rows: Piece, form: str) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """Each part's share of each row, as (partitions, count, run), and the rows' statistics."""
    count = lses.shape[0]
    parts = load_tile(rows.of(lses.permute((1, 0, 2))).permute((0, 2, 1, 3)), nl.float32)
    weights = new_tile(parts.shape[:3])
    neg_max = softmax.negated_max(parts[:, :, :, 0].permute((0, 2, 1)))
    softmax.exp_of_many_rows(weights, parts[:, :, :, 0], neg_max.expand_dim(1).broadcast(1, count))
    if parts.shape[3] == 2:
        nisa.tensor_tensor(dst=weights, data1=weights, data2=parts[:, :, :, 1], op=nl.multiply)
    row_sum = softmax.sum_rows(weights.permute((0, 2, 1)))
    inverse = softmax.inverse_sum(row_sum).expand_dim(1).broadcast(1, count)
    nisa.tensor_tensor(dst=weights, data1=weights, data2=inverse, op=nl.multiply)
    return weights, softmax.row_statistics(neg_max, row_sum, form)


def _add_weighted(
    dst: nl.NkiTensor, term: nl.NkiTensor, weights: nl.NkiTensor, sums: nl.NkiTensor | None
) -> None:
    """`dst = weights * term + sums`. The first term has no sums, and takes the idle engine."""
    for row in range(term.shape[1]):
        target, data, weight = dst[:, row], term[:, row], weights[:, row : row + 1]
        if sums is None:
            nisa.activation(dst=target, op=nl.copy, data=data, scale=weight)
        else:
            nisa.scalar_tensor_tensor(target, data, nl.multiply, weight, nl.add, sums[:, row])
