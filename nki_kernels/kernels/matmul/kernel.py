"""Block-stationary matmul: `activation(scale * (a @ b) + bias) + residual`.

    for block in this core's blocks of the result:          partition.py
        for chunk in this core's chunks of K:               one step
            load the chunks of a and b for a later step     operands.py
            for tile in block:
                multiply the chunk into a fresh PSUM tile
                add it to the block's sums in SBUF          results.py
                on the last chunk, finish and store it      results.py, epilogue.py
        if the cores share K, swap sums and finish half     exchange.py

Loads run `prefetch` steps ahead, across the ends of blocks, so the tensor engine does not wait.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import nki
import nki.language as nl

from ..tiles import (
    BANK,
    TILE,
    Span,
    block_matmul,
    ceil_div,
    copy_tile,
    new_accumulator,
    new_block,
    new_ring,
    span,
    spans,
)
from .epilogue import Epilogue, load_epilogue
from .exchange import own_half, swap_halves, write_own_half
from .operands import Operand, chunk_of, load, new_operand, ready, reserve
from .partition import Block, core_blocks, core_chunks, matrix_for, matrix_index
from .results import Writer, add_tiles, write_tile
from .schedule import Schedule

# The first step loads `a` in pieces, of which the first has this many rows, to start early.
FIRST_PIECE = 256


@dataclass
class Tensors(nl.NKIObject):
    """The kernel's tensors in HBM, all of one rank. Those of the epilogue may be None."""

    a: nl.NkiTensor
    b: nl.NkiTensor
    scale: Any
    bias: Any
    residual: Any
    out: nl.NkiTensor


@nki.jit
def matmul_kernel(
    a: nl.NkiTensor, b: nl.NkiTensor, scale: Any, bias: Any, residual: Any, schedule: Schedule
) -> nl.NkiTensor:
    """Multiply batches of matrices. Leading dimensions broadcast."""
    shape = []
    for axis in range(len(a.shape) - 2):
        shape.append(max(a.shape[axis], b.shape[axis]))
    shape.append(a.shape[-1] if schedule.transpose_a else a.shape[-2])
    shape.append(b.shape[-2] if schedule.transpose_b else b.shape[-1])
    out = nl.ndarray(tuple(shape), dtype=schedule.out_dtype, buffer=nl.shared_hbm)
    assert schedule.divide != "none" or nl.num_programs(0) == 1, "planned for one core"
    assert schedule.divide == "none" or nl.num_programs(0) == 2, "planned for two cores"

    blocks = core_blocks(a, b, out, schedule)
    chunks = core_chunks(b.shape[-1] if schedule.transpose_b else b.shape[-2], schedule)
    if len(blocks) > 0:
        _main_loop(Tensors(a, b, scale, bias, residual, out), blocks, chunks, schedule)
    return out


def _main_loop(hbm: Tensors, blocks: list[Block], chunks: list[Span], schedule: Schedule) -> None:
    a, b = _new_operands(hbm, schedule)
    height, width = schedule.block_m, schedule.block_n
    swaps = schedule.divide == "k"
    sums = new_block(height, width, schedule.sum_dtype) if swaps or len(chunks) > 1 else None
    inbox = new_block(height, ceil_div(width, 2), schedule.sum_dtype) if swaps else None
    strips = new_ring(schedule.out_buffers, schedule.store_rows, width, schedule.out_dtype)
    writer = Writer(strips, schedule.store_rows, [])

    steps = len(blocks) * len(chunks)
    for step in range(min(schedule.prefetch, steps)):
        _fetch(hbm, a, b, blocks, chunks, step)
    for step in range(steps):
        block, turn = blocks[step // len(chunks)], step % len(chunks)
        own = own_half(block) if swaps else block
        finishes = turn == len(chunks) - 1 and own.width > 0
        loaded: Any = _load_epilogue(hbm, own, schedule) if finishes else None
        own_hbm = _block_of(hbm.out, own) if finishes else None
        if step + schedule.prefetch < steps:
            _fetch(hbm, a, b, blocks, chunks, step + schedule.prefetch)

        depth = chunks[turn].size
        a_sbuf, b_sbuf = ready(a, step, depth, block.height), ready(b, step, depth, block.width)
        for rows in spans(0, block.height, TILE):
            for columns in spans(0, block.width, BANK):
                partial = _multiply(a_sbuf, b_sbuf, rows, columns, depth, schedule.double_row)
                so_far = _tile_of_sums(sums, rows, columns)
                if finishes and not swaps:
                    write_tile(writer, own_hbm, loaded, rows, columns, partial, so_far)
                elif turn == 0:
                    copy_tile(so_far, partial, "scalar")
                else:
                    add_tiles(so_far, partial, so_far)

        if swaps and turn == len(chunks) - 1:
            swap_halves(inbox, sums, block)
            if finishes:
                write_own_half(writer, own_hbm, loaded, inbox, sums, block)


def _new_operands(hbm: Tensors, schedule: Schedule) -> tuple[Operand, Operand]:
    landings, engine = schedule.prefetch + 1, schedule.transpose_engine
    a_shape, b_shape = (schedule.block_k, schedule.block_m), (schedule.block_k, schedule.block_n)
    a_k_last, b_k_last = not schedule.transpose_a, schedule.transpose_b
    return (
        new_operand(
            hbm.a, a_k_last, schedule.a_dtype, a_shape, schedule.a_buffers, landings, engine
        ),
        new_operand(
            hbm.b, b_k_last, schedule.b_dtype, b_shape, schedule.b_buffers, landings, engine
        ),
    )


def _fetch(
    hbm: Tensors, a: Operand, b: Operand, blocks: list[Block], chunks: list[Span], step: int
) -> None:
    """Start the loads that `step` needs. The first step's come in pieces, in the order of use."""
    block, turn = blocks[step // len(chunks)], step % len(chunks)
    height, width = hbm.out.shape[-2], hbm.out.shape[-1]
    a_key = (matrix_index(hbm.a, hbm.out, block.item) * height + block.top) * len(chunks) + turn
    b_key = (matrix_index(hbm.b, hbm.out, block.item) * width + block.left) * len(chunks) + turn
    a_pieces = [span(0, block.height)] if reserve(a, a_key) else []
    b_pieces = [span(0, block.width)] if reserve(b, b_key) else []
    if step == 0:
        first = min(FIRST_PIECE, block.height)
        a_pieces = [span(0, first)] + spans(first, block.height, BANK)
        b_pieces = spans(0, block.width, BANK)
    a_hbm, b_hbm = matrix_for(hbm.a, hbm.out, block.item), matrix_for(hbm.b, hbm.out, block.item)
    _load_pieces(a, a_hbm, chunks[turn], block.top, a_pieces[:1])
    _load_pieces(b, b_hbm, chunks[turn], block.left, b_pieces)
    _load_pieces(a, a_hbm, chunks[turn], block.top, a_pieces[1:])


def _load_pieces(
    operand: Operand, matrix_hbm: nl.NkiTensor, depth: Span, origin: int, pieces: list[Span]
) -> None:
    for piece in pieces:
        across = span(origin + piece.start, origin + piece.stop)
        load(operand, chunk_of(operand, matrix_hbm, depth, across), piece.start)


def _multiply(
    a_sbuf: nl.NkiTensor,
    b_sbuf: nl.NkiTensor,
    rows: Span,
    columns: Span,
    depth: int,
    double_row: bool,
) -> nl.NkiTensor:
    partial_psum = new_accumulator(rows.size, columns.size)
    stationary = a_sbuf[:, :, rows.start : rows.stop]
    moving = b_sbuf[:, :, columns.start : columns.stop]
    block_matmul(partial_psum, stationary, moving, depth, double_row=double_row)
    return partial_psum


def _tile_of_sums(sums: Any, rows: Span, columns: Span) -> Any:
    if sums == None:
        return None
    return sums[0 : rows.size, rows.start // TILE, columns.start : columns.stop]


def _block_of(out: nl.NkiTensor, block: Block) -> nl.NkiTensor:
    matrix = matrix_for(out, out, block.item)
    return matrix[block.top : block.top + block.height, block.left : block.left + block.width]


def _load_epilogue(hbm: Tensors, block: Block, schedule: Schedule) -> Epilogue:
    terms = []
    for term in (hbm.scale, hbm.bias, hbm.residual):
        terms.append(None if term == None else matrix_for(term, hbm.out, block.item))
    epilogue = Epilogue(schedule.scale, terms[0], terms[1], schedule.activation, terms[2])
    rows = span(block.top, block.top + block.height)
    return load_epilogue(epilogue, rows, span(block.left, block.left + block.width))
