"""The block-stationary loop: a block of the result stays on chip while K streams past.

    for block in this core's blocks:
        for chunk in this core's chunks of K:                   one step
            load the chunks of a and b for a later step         operands.py
            for tile in block:
                multiply the chunk into a fresh PSUM tile
                add that to the block's sums in SBUF
                or, on the last chunk, finish and store it      results.py
        if the cores share K, swap sums and finish half         exchange.py

Loads run `prefetch` steps ahead, across the ends of blocks, so the tensor engine does not wait.
"""

from __future__ import annotations

import nki.language as nl

from ..tiles import BANK, TILE, Span, copy_tile, new_block, new_ring, span, spans
from .exchange import own_half, swap_halves, write_own_half
from .operands import Operand, chunk_of, load, multiply, new_operand, prepare, reserve
from .partition import Block, matrix_for, matrix_index
from .results import Writer, add_tiles, write_tile
from .schedule import Schedule
from .tensors import Tensors, load_terms, result_of


def multiply_blocks(
    hbm: Tensors, blocks: list[Block], chunks: list[Span], schedule: Schedule
) -> None:
    height, width = schedule.block_m, schedule.block_n
    a, b = new_operand(hbm.a, "a", height, schedule), new_operand(hbm.b, "b", width, schedule)
    swaps = schedule.divide == "k"
    sums = new_block(height, width, schedule.sum_dtype) if swaps or len(chunks) > 1 else None
    inbox = new_block(height, width, schedule.sum_dtype) if swaps else None
    strips = new_ring(schedule.out_buffers, schedule.store_rows, width, schedule.out_dtype)
    writer = Writer(strips, schedule.store_rows, [])

    steps = len(blocks) * len(chunks)
    for step in range(min(schedule.prefetch, steps)):
        _fetch(hbm, a, b, blocks, chunks, step)
    prepare(a, b, 0, 0, 1)
    for step in range(steps):
        block, turn = blocks[step // len(chunks)], step % len(chunks)
        own = own_half(block) if swaps else block
        finishes = turn == len(chunks) - 1 and own.width > 0
        loaded = load_terms(hbm, own, schedule) if finishes else None
        own_hbm = result_of(hbm, own) if finishes else None
        if step + schedule.prefetch < steps:
            _fetch(hbm, a, b, blocks, chunks, step + schedule.prefetch)

        downs, acrosses = spans(0, block.height, TILE), spans(0, block.width, BANK)
        for tile in range(len(downs) * len(acrosses)):
            rows, columns = downs[tile // len(acrosses)], acrosses[tile % len(acrosses)]
            partial_psum = multiply(a, b, step, rows, columns, schedule.double_row)
            prepare(a, b, step + 1, tile, len(downs) * len(acrosses))
            so_far = _tile_of(sums, rows, columns)
            if loaded != None and not swaps:
                write_tile(writer, own_hbm, loaded, rows, columns, partial_psum, so_far)
            elif turn == 0:
                copy_tile(so_far, partial_psum, "scalar")
            else:
                add_tiles(so_far, partial_psum, so_far)

        if swaps and turn == len(chunks) - 1:
            swap_halves(inbox, sums, block)
            if loaded != None:
                write_own_half(writer, own_hbm, loaded, inbox, sums, block)


def _fetch(
    hbm: Tensors, a: Operand, b: Operand, blocks: list[Block], chunks: list[Span], step: int
) -> None:
    """Start the loads that `step` needs. The first step's come in pieces, in the order of use."""
    block, turn = blocks[step // len(chunks)], step % len(chunks)
    depth, height, width = chunks[turn], hbm.out.shape[-2], hbm.out.shape[-1]
    a_key = (matrix_index(hbm.a, hbm.out, block.item) * height + block.top) * len(chunks) + turn
    b_key = (matrix_index(hbm.b, hbm.out, block.item) * width + block.left) * len(chunks) + turn
    a_pieces = [span(0, block.height)] if reserve(a, a_key, depth.size, block.height) else []
    b_pieces = [span(0, block.width)] if reserve(b, b_key, depth.size, block.width) else []
    if step == 0:
        a_pieces = [span(0, min(TILE, block.height))] + spans(TILE, block.height, BANK)
        b_pieces = spans(0, block.width, BANK)
    a_hbm, b_hbm = matrix_for(hbm.a, hbm.out, block.item), matrix_for(hbm.b, hbm.out, block.item)
    _load_pieces(b, b_hbm, depth, block.left, b_pieces[:1])
    _load_pieces(a, a_hbm, depth, block.top, a_pieces[:1])
    _load_pieces(b, b_hbm, depth, block.left, b_pieces[1:])
    _load_pieces(a, a_hbm, depth, block.top, a_pieces[1:])


def _load_pieces(
    operand: Operand, matrix_hbm: nl.NkiTensor, depth: Span, origin: int, pieces: list[Span]
) -> None:
    for piece in pieces:
        across = span(origin + piece.start, origin + piece.stop)
        load(operand, chunk_of(operand, matrix_hbm, depth, across), piece.start)


def _tile_of(sums: nl.NkiTensor | None, rows: Span, columns: Span) -> nl.NkiTensor | None:
    if sums == None:
        return None
    return sums[0 : rows.size, rows.start // TILE, columns.start : columns.stop]
