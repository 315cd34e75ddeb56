"""The gradient of the bias: that of the scores, summed over the axes that the bias lacks.

A bias with all four axes gets each element from one step, which stores it in its final dtype.
For any other, each core sums into a float32 copy of its own in HBM, always in the same order.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..tiles import block_matmul, copy_tile, new_accumulator, new_block, store_block
from .backward_queries import loaded
from .backward_records import BackwardPlan, Operands
from .backward_schedule import Rows, Visit
from .backward_sums import add_block, pieces, store_zeros


def new_bias_gradient(operands: Operands, plan: BackwardPlan) -> nl.NkiTensor | None:
    """The output: the bias's shape, after an axis of parts that are still to be summed."""
    if plan.dbias_dtype == "":
        return None
    parts = nl.num_programs(0) if _is_broadcast(operands) else 1
    batches, heads, queries, keys = operands.bias.shape
    shape = (parts, batches, heads, queries, keys)
    return nl.ndarray(shape, dtype=plan.dbias_dtype, buffer=nl.shared_hbm)


def clear_bias_gradient(
    dbias: nl.NkiTensor, operands: Operands, blocks: list[Rows], plan: BackwardPlan
) -> None:
    """Zero what this core will add to, and what belongs to it but no step will store."""
    keys = dbias.shape[4]
    if _is_broadcast(operands):
        store_zeros(dbias[nl.program_id(0)].flatten_dims(0, 2), plan.block)
        return
    for rows in blocks:
        plane = dbias[0, rows.batch, rows.head, rows.start : rows.stop, :]
        if rows.key_start > 0:
            store_zeros(plane[:, 0 : rows.key_start], plan.block)
        if rows.key_stop < keys:
            store_zeros(plane[:, rows.key_stop : keys], plan.block)


def add_to_bias(
    dbias: nl.NkiTensor, operands: Operands, d_scores: nl.NkiTensor, rows: Rows, visit: Visit
) -> None:
    parts, batches, heads, queries, keys = dbias.shape
    part = nl.program_id(0) if parts > 1 else 0
    target = dbias[part, rows.batch if batches > 1 else 0, rows.head if heads > 1 else 0]
    if keys > 1:
        target = target[:, visit.start : visit.stop]
    elif visit.size > 1:
        d_scores = _sum_of_columns(d_scores, rows.size)
    if queries > 1:
        target = target[rows.start : rows.stop, :]
    elif rows.size > 1:
        d_scores = _sum_of_rows(d_scores, rows.size)
    if _is_broadcast(operands):
        total = loaded(target)
        add_block(total, d_scores, target.shape[0])
        d_scores = total
    store_block(target, d_scores)


def _is_broadcast(operands: Operands) -> bool:
    for axis in range(3):
        if operands.bias.shape[axis] < operands.q.shape[axis]:
            return True
    return operands.bias.shape[3] < operands.k.shape[2]


def _sum_of_columns(block: nl.NkiTensor, rows: int) -> nl.NkiTensor:
    total = new_block(rows, 1, nl.float32)
    sources, totals = pieces(block, rows), pieces(total, rows)
    for index in range(len(sources)):
        nisa.tensor_reduce(dst=totals[index], op=nl.add, data=sources[index], axis=2, keepdims=True)
    return total


def _sum_of_rows(block: nl.NkiTensor, rows: int) -> nl.NkiTensor:
    ones = new_block(rows, 1, nl.float32)
    nisa.memset(dst=ones, value=1.0, engine=nisa.engine.gpsimd)
    total_psum = new_accumulator(1, block.shape[2])
    block_matmul(total_psum, ones, block, rows)
    total = new_block(1, block.shape[2], nl.float32)
    copy_tile(total[:, 0, :], total_psum)
    return total
