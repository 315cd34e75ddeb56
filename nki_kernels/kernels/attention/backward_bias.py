"""The gradient of the bias: that of the scores, summed over the axes that the bias lacks.

A bias with all four axes gets each element from one step, which stores it in its final dtype.
For any other, each core sums into a float32 copy of its own in HBM, always in the same order.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..tiles import block_matmul, copy_tile, new_accumulator, new_block
from .backward_records import BackwardPlan, Operands
from .backward_schedule import Rows, Visit, stack_of
from .backward_stacks import add_stack, loaded, new_stack, pieces, store_zeros
from .stacks import store_stack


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
        store_zeros(dbias[nl.program_id(0)].flatten_dims(0, 2).expand_dim(0), plan.block)
        return
    for rows in blocks:
        planes = stack_of(dbias[0], rows)
        if rows.key_start > 0 and rows.lane == 0:
            store_zeros(planes[:, :, 0 : rows.key_start], plan.block)
        if rows.key_stop < keys and rows.lane == 0:
            store_zeros(planes[:, :, rows.key_stop : keys], plan.block)


def add_to_bias(
    dbias: nl.NkiTensor, operands: Operands, d_scores: nl.NkiTensor, rows: Rows, visit: Visit
) -> None:
    parts, batches, heads, queries, keys = dbias.shape
    target = dbias[nl.program_id(0) % parts, rows.batch % batches, rows.head % heads].expand_dim(0)
    d_scores = d_scores[:, :, 0 : visit.size].expand_dim(1)
    if keys > 1:
        target = target[:, :, visit.start : visit.stop]
    elif visit.size > 1:
        d_scores = _sum_of_columns(d_scores, rows.size)
    if queries > 1:
        target = target[:, rows.start : rows.stop, :]
    elif rows.size > 1:
        d_scores = _sum_of_rows(d_scores, rows.size)
    if _is_broadcast(operands):
        total = loaded(target)
        add_stack(total, d_scores, target.shape[1])
        d_scores = total
    store_stack(target, d_scores)


def _is_broadcast(operands: Operands) -> bool:
    for axis in range(3):
        if operands.bias.shape[axis] < operands.q.shape[axis]:
            return True
    return operands.bias.shape[3] < operands.k.shape[2]


def _sum_of_columns(stack: nl.NkiTensor, rows: int) -> nl.NkiTensor:
    total = new_stack(1, rows, 1, nl.float32)
    sources, totals = pieces(stack, rows), pieces(total, rows)
    for index in range(len(sources)):
        nisa.tensor_reduce(dst=totals[index], op=nl.add, data=sources[index], axis=3, keepdims=True)
    return total


def _sum_of_rows(stack: nl.NkiTensor, rows: int) -> nl.NkiTensor:
    ones = new_block(rows, 1, nl.float32)
    nisa.memset(dst=ones, value=1.0, engine=nisa.engine.gpsimd)
    total_psum = new_accumulator(1, stack.shape[3])
    block_matmul(total_psum, ones, stack[:, 0], rows)
    total = new_stack(1, 1, stack.shape[3], nl.float32)
    copy_tile(total[:, 0, 0, :], total_psum)
    return total
