"""Two matmuls in one kernel: `activation(a @ b0) @ b1`, with the middle kept in SBUF.

    for block in this core's blocks of up to 512 rows:
        for panel in b0's columns:      middle[panel] = activation(b0[:, panel].T @ a[block].T)
        for panel in b1's columns:      out[block, panel] = middle.T @ b1[:, panel]

The middle is computed transposed, which is how the second product needs it, so only `a` is ever
turned. A panel is summed in PSUM over chunks of its depth, one chunk a step, and loads run
`prefetch` steps ahead through both products. If the cores divide the middle's columns, they swap
halves of each panel of the result, as in a split-K matmul.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki
import nki.language as nl

from ..tiles import (
    BANK,
    TILE,
    Span,
    block_matmul,
    ceil_div,
    copy_tile,
    core_share,
    new_accumulator,
    new_block,
    new_ring,
    span,
    spans,
)
from .epilogue import Epilogue, activate
from .exchange import own_half, swap_halves, write_own_half
from .operands import Operand, chunk_of, load, new_operand, ready, reserve
from .partition import Block, item_count, matrix_for, matrix_index
from .results import Writer, write_tile


@dataclass
class ChainPlan(nl.NKIObject):
    """The fields of `nki_kernels.plan.matmul_chain.ChainPlan`, which describes them."""

    activation: str
    out_dtype: str
    divide_hidden: bool
    block_m: int
    depth0: int
    width0: int
    depth1: int
    width1: int
    prefetch: int
    a_buffers: int
    b0_buffers: int
    b1_buffers: int


@dataclass
class Step(nl.NKIObject):
    """A chunk of a panel of b0 or b1, for `height` rows from `top` of matrix `item`."""

    second: bool
    turn: int  # among the steps of the same product
    item: int
    top: int
    height: int
    left: int
    width: int
    start: int
    depth: int
    opens: bool
    closes: bool


@nki.jit
def chain_kernel(
    a: nl.NkiTensor, b0: nl.NkiTensor, b1: nl.NkiTensor, plan: ChainPlan
) -> nl.NkiTensor:
    """The three have one rank, and their leading dimensions broadcast."""
    shape = []
    for axis in range(len(a.shape) - 2):
        shape.append(max(a.shape[axis], b0.shape[axis], b1.shape[axis]))
    shape.extend([a.shape[-2], b1.shape[-1]])
    out = nl.ndarray(tuple(shape), dtype=plan.out_dtype, buffer=nl.shared_hbm)
    hidden = _core_hidden(b0.shape[-1], plan)
    steps = _steps(_core_blocks(out, plan), a.shape[-1], hidden, plan)
    if len(steps) > 0:
        _main_loop(out, (a, b0, b1), steps, hidden, plan)
    return out


def _main_loop(
    out: nl.NkiTensor,
    inputs: tuple[nl.NkiTensor, nl.NkiTensor, nl.NkiTensor],
    steps: list[Step],
    hidden: Span,
    plan: ChainPlan,
) -> None:
    a = _new_operand(inputs[0], True, (plan.depth0, plan.block_m), plan.a_buffers, plan)
    b0 = _new_operand(inputs[1], False, (plan.depth0, plan.width0), plan.b0_buffers, plan)
    b1 = _new_operand(inputs[2], False, (plan.depth1, plan.width1), plan.b1_buffers, plan)
    middle = new_block(hidden.size, plan.block_m, inputs[0].dtype)
    writer = Writer(new_ring(2, plan.block_m, plan.width1, out.dtype), BANK, [])
    sums: list[nl.NkiTensor] = []
    for index in range(-plan.prefetch, len(steps)):
        if index + plan.prefetch < len(steps):
            step = steps[index + plan.prefetch]
            if not step.second:
                _fetch(a, inputs[0], out, step, span(step.top, step.top + step.height))
            weights, weights_hbm = (b1, inputs[2]) if step.second else (b0, inputs[1])
            _fetch(weights, weights_hbm, out, step, span(step.left, step.left + step.width))
        if index < 0:
            continue
        step = steps[index]
        if step.second:
            first = (step.start - hidden.start) // TILE
            stationary = middle[:, first:, 0 : step.height]
            moving = ready(b1, step.turn, step.depth, step.width)[:, :, 0 : step.width]
        else:
            stationary = ready(b0, step.turn, step.depth, step.width)[:, :, 0 : step.width]
            moving = ready(a, step.turn, step.depth, step.height)[:, :, 0 : step.height]
        sums = _multiply(sums, stationary, moving, step)
        if step.closes and step.second:
            _write_panel(writer, out, sums, step, plan)
        elif step.closes:
            for tile in range(len(sums)):
                place = (step.left - hidden.start) // TILE + tile
                rows = sums[tile].shape[0]
                activate(middle[0:rows, place, 0 : step.height], sums[tile], plan.activation)


def _core_hidden(size: int, plan: ChainPlan) -> Span:
    if not plan.divide_hidden:
        return span(0, size)
    tiles = core_share(ceil_div(size, TILE))
    return span(tiles.start * TILE, min(size, tiles.stop * TILE))


def _core_blocks(out: nl.NkiTensor, plan: ChainPlan) -> list[Block]:
    """Cores that don't divide the middle divide the tiles of rows of all the matrices."""
    rows, width = out.shape[-2], out.shape[-1]
    size = min(TILE, plan.block_m)
    tiles = ceil_div(rows, size)
    count = item_count(out) * tiles
    mine = span(0, count) if plan.divide_hidden else core_share(count)
    blocks = []
    for item in range(item_count(out)):
        start, stop = (mine.start - item * tiles) * size, (mine.stop - item * tiles) * size
        for down in spans(max(start, 0), min(stop, rows), plan.block_m):
            blocks.append(Block(item, down.start, 0, down.size, width))
    return blocks


def _steps(blocks: list[Block], depth: int, hidden: Span, plan: ChainPlan) -> list[Step]:
    steps, turns = [], [0, 0]
    for block in blocks:
        panels = (spans(hidden.start, hidden.stop, plan.width0), spans(0, block.width, plan.width1))
        chunks = (spans(0, depth, plan.depth0), spans(hidden.start, hidden.stop, plan.depth1))
        for product in range(2):
            for panel in panels[product]:
                for chunk in chunks[product]:
                    step = Step(
                        second=product == 1,
                        turn=turns[product],
                        item=block.item,
                        top=block.top,
                        height=block.height,
                        left=panel.start,
                        width=panel.size,
                        start=chunk.start,
                        depth=chunk.size,
                        opens=chunk.start == chunks[product][0].start,
                        closes=chunk.stop == chunks[product][-1].stop,
                    )
                    steps.append(step)
                    turns[product] = step.turn + 1
    return steps


def _new_operand(
    hbm: nl.NkiTensor, k_last: bool, chunk: tuple[int, int], buffers: int, plan: ChainPlan
) -> Operand:
    return new_operand(hbm, k_last, hbm.dtype, chunk, buffers, plan.prefetch + 1, "tensor")


def _fetch(
    operand: Operand, hbm: nl.NkiTensor, out: nl.NkiTensor, step: Step, across: Span
) -> None:
    """Load a step's chunk of one operand, unless a buffer still holds it."""
    rows, columns = hbm.shape[-2], hbm.shape[-1]
    row, column = (across.start, step.start) if operand.k_last else (step.start, across.start)
    corner = (matrix_index(hbm, out, step.item) * rows + row) * columns + column
    if reserve(operand, corner):
        depth = span(step.start, step.start + step.depth)
        load(operand, chunk_of(operand, matrix_for(hbm, out, step.item), depth, across), 0)


def _multiply(
    sums: list[nl.NkiTensor], stationary: nl.NkiTensor, moving: nl.NkiTensor, step: Step
) -> list[nl.NkiTensor]:
    """Add `stationary.T @ moving` to a panel's PSUM tiles, which are listed row by row."""
    added: list[nl.NkiTensor] = []
    for rows in spans(0, stationary.shape[2], TILE):
        for columns in spans(0, moving.shape[2], BANK):
            tile = new_accumulator(rows.size, columns.size) if step.opens else sums[len(added)]
            left = stationary[:, :, rows.start : rows.stop]
            right = moving[:, :, columns.start : columns.stop]
            block_matmul(tile, left, right, step.depth, accumulate=not step.opens)
            added.append(tile)
    return added


def _write_panel(
    writer: Writer, out: nl.NkiTensor, sums: list[nl.NkiTensor], step: Step, plan: ChainPlan
) -> None:
    panel = Block(step.item, step.top, step.left, step.height, step.width)
    own = own_half(panel) if plan.divide_hidden else panel
    rows_hbm = matrix_for(out, out, step.item)[step.top : step.top + step.height, :]
    own_hbm = rows_hbm[:, own.left : own.left + own.width] if own.width > 0 else None
    plain = Epilogue(1.0, None, None, "", None)
    partials = new_block(step.height, step.width, nl.float32) if plan.divide_hidden else None
    for rows in spans(0, step.height, TILE):
        for columns in spans(0, step.width, BANK):
            tile = sums[rows.start // TILE * ceil_div(step.width, BANK) + columns.start // BANK]
            if partials == None:
                write_tile(writer, own_hbm, plain, rows, columns, tile, None)
            else:
                kept = partials[0 : rows.size, rows.start // TILE, columns.start : columns.stop]
                copy_tile(kept, tile, "scalar")
    if partials != None:
        inbox = new_block(step.height, ceil_div(step.width, 2), nl.float32)
        swap_halves(inbox, partials, panel)
        if own.width > 0:
            write_own_half(writer, own_hbm, plain, inbox, partials, panel)
