"""A batch of small matrices, `block_items` of them a step, side by side in one block.

Making the descriptors of a transfer takes longer than multiplying two small matrices. So here
a whole stack of them is loaded, and stored, with one. Each matrix is one block and one chunk.
"""

from __future__ import annotations

import nki.language as nl

from ..tiles import BANK, TILE, Span, new_ring, slot, span, spans, store_stack
from .operands import Operand, load, multiply, new_operand, prepare, reserve
from .partition import Block
from .results import finish_tile
from .schedule import Schedule
from .tensors import Tensors, load_terms


def multiply_stacks(hbm: Tensors, stacks: list[Span], schedule: Schedule) -> None:
    """The tensors have one leading dimension, which `stacks` cut."""
    m, n, count = schedule.block_m, schedule.block_n, schedule.block_items
    a = new_operand(hbm.a, "a", m * min(count, hbm.a.shape[0]), schedule)
    b = new_operand(hbm.b, "b", n * min(count, hbm.b.shape[0]), schedule)
    results = new_ring(schedule.out_buffers, m, n * count, schedule.out_dtype)
    for step in range(min(schedule.prefetch, len(stacks))):
        _fetch(hbm, a, b, stacks[step], schedule)
    prepare(a, b, 0, 0, 1)
    loaded = None
    for step in range(len(stacks)):
        stack, result = stacks[step], slot(results, step)
        if step + schedule.prefetch < len(stacks):
            _fetch(hbm, a, b, stacks[step + schedule.prefetch], schedule)
        for place in range(stack.size):
            if loaded == None or _terms_vary(hbm):
                loaded = load_terms(hbm, Block(stack.start + place, 0, 0, m, n), schedule)
            prepare(a, b, step + 1, place, stack.size)
            a_left, b_left = place % hbm.a.shape[0] * m, place % hbm.b.shape[0] * n
            for rows in spans(0, m, TILE):
                for columns in spans(0, n, BANK):
                    a_part, b_part = _moved(rows, a_left), _moved(columns, b_left)
                    sum_psum = multiply(a, b, step, a_part, b_part, schedule.double_row)
                    across = _moved(columns, place * n)
                    dst = result[0 : rows.size, rows.start // TILE, across.start : across.stop]
                    finish_tile(dst, sum_psum, None, loaded, rows, columns, place)
        store_stack(hbm.out[stack.start : stack.stop], result)


def _fetch(hbm: Tensors, a: Operand, b: Operand, stack: Span, schedule: Schedule) -> None:
    _fetch_operand(b, hbm.b, stack, schedule.block_k, schedule.block_n)
    _fetch_operand(a, hbm.a, stack, schedule.block_k, schedule.block_m)


def _fetch_operand(
    operand: Operand, batch_hbm: nl.NkiTensor, stack: Span, depth: int, width: int
) -> None:
    items = stack if batch_hbm.shape[0] > 1 else span(0, 1)
    if reserve(operand, items.start, depth, items.size * width):
        stack_hbm = batch_hbm[items.start : items.stop]
        load(operand, stack_hbm.flatten_dims(0, 1) if operand.k_last else stack_hbm, 0)


def _terms_vary(hbm: Tensors) -> bool:
    for term in (hbm.scale, hbm.bias, hbm.residual):
        if term != None and term.shape[0] > 1:
            return True
    return False


def _moved(piece: Span, by: int) -> Span:
    return span(piece.start + by, piece.stop + by)
