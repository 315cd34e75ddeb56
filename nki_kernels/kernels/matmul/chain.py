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

from ..pieces import due
from ..tiles import (
    BANK,
    TILE,
    Span,
    block_matmul,
    can_dma_transpose,
    ceil_div,
    copy_tile,
    core_share,
    load_block,
    load_block_transposed,
    new_accumulator,
    new_block,
    new_ring,
    slot,
    span,
    spans,
    transpose_block,
)
from .epilogue import Epilogue, activate
from .exchange import own_half, swap_halves, write_own_half
from .partition import Block, item_count, matrix_for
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
    keep_a: bool
    keep_weights: bool
    stagger: bool


@dataclass
class Step(nl.NKIObject):
    """A chunk of a panel of b0 or b1, for `height` rows from `top` of matrix `item`."""

    second: bool
    block: int
    item: int
    top: int
    height: int
    left: int
    width: int
    start: int
    depth: int
    opens: bool
    closes: bool
    a_from: int  # the step that loads this one's chunk of `a`: itself, or an earlier one
    weights_from: int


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
        _main_loop(out, a, (b0, b1), steps, hidden, plan)
    return out


def _main_loop(
    out: nl.NkiTensor,
    a: nl.NkiTensor,
    weights: tuple[nl.NkiTensor, nl.NkiTensor],
    steps: list[Step],
    hidden: Span,
    plan: ChainPlan,
) -> None:
    middles = new_ring(2 if plan.stagger else 1, hidden.size, plan.block_m, a.dtype)
    writer = Writer(
        new_ring(4 if plan.stagger else 2, plan.block_m, plan.width1, out.dtype), BANK, []
    )
    a_chunks, weight_chunks = [], []
    sums: list[nl.NkiTensor] = []
    for index in range(-plan.prefetch, len(steps)):
        ahead = index + plan.prefetch
        if ahead < len(steps):
            step = steps[ahead]
            matrix = matrix_for(weights[1] if step.second else weights[0], out, step.item)
            a_chunks.append(_load_a(a, out, step) if step.a_from == ahead else None)
            weight_chunks.append(
                _load_weights(matrix, step) if step.weights_from == ahead else None
            )
        if index < 0:
            continue
        step = steps[index]
        middle = slot(middles, step.block)
        if step.a_from == index and not can_dma_transpose(a.dtype):
            a_chunks[index] = _turned(a_chunks[index], step)
        if step.second:
            rows = middle[:, (step.start - hidden.start) // TILE :, 0 : step.height]
            sums = _multiply(sums, rows, weight_chunks[step.weights_from], step)
        else:
            sums = _multiply(sums, weight_chunks[step.weights_from], a_chunks[step.a_from], step)
        if step.closes and step.second:
            _write_panel(writer, out, sums, step, plan)
        elif step.closes:
            for tile in range(len(sums)):
                place = (step.left - hidden.start) // TILE + tile
                dst = middle[0 : sums[tile].shape[0], place, 0 : step.height]
                activate(dst, sums[tile], plan.activation)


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
    """With `stagger`, a block's second product comes after the next block's first."""
    steps: list[Step] = []
    firsts: list[int] = []  # where each of the two products starts for the first block
    lag = 1 if plan.stagger else 0
    for turn in range(len(blocks) + lag):
        for product in range(2):
            for index in due(turn - product * lag, len(blocks)):
                if index == 0:
                    firsts.append(len(steps))
                sizes = (
                    (hidden, span(0, blocks[index].width)) if product else (span(0, depth), hidden)
                )
                _add_steps(steps, blocks[index], index, product == 1, sizes, firsts[product], plan)
    return steps


def _add_steps(
    steps: list[Step],
    block: Block,
    index: int,
    second: bool,
    sizes: tuple[Span, Span],
    first: int,
    plan: ChainPlan,
) -> None:
    """The steps of one product of a block. `sizes` are the rows and columns of its weights."""
    rows, columns = sizes
    start = len(steps)
    for panel in spans(columns.start, columns.stop, plan.width1 if second else plan.width0):
        for chunk in spans(rows.start, rows.stop, plan.depth1 if second else plan.depth0):
            a_from = start + chunk.start // plan.depth0 if plan.keep_a else len(steps)
            step = Step(
                second=second,
                block=index,
                item=block.item,
                top=block.top,
                height=block.height,
                left=panel.start,
                width=panel.size,
                start=chunk.start,
                depth=chunk.size,
                opens=chunk.start == rows.start,
                closes=chunk.stop == rows.stop,
                a_from=-1 if second else a_from,
                weights_from=first + len(steps) - start if plan.keep_weights else len(steps),
            )
            steps.append(step)


def _load_a(a: nl.NkiTensor, out: nl.NkiTensor, step: Step) -> nl.NkiTensor:
    """A chunk of `a`: transposed if the DMA can do that, and else as it is stored."""
    rows_hbm = matrix_for(a, out, step.item)[step.top : step.top + step.height, :]
    chunk_hbm = rows_hbm[:, step.start : step.start + step.depth]
    if can_dma_transpose(a.dtype):
        chunk = new_block(step.depth, step.height, a.dtype)
        load_block_transposed(chunk, chunk_hbm)
    else:
        chunk = new_block(step.height, step.depth, a.dtype)
        load_block(chunk, chunk_hbm)
    return chunk


def _turned(stored: nl.NkiTensor, step: Step) -> nl.NkiTensor:
    chunk = new_block(step.depth, step.height, stored.dtype)
    transpose_block(chunk, stored, step.height, step.depth)
    return chunk


def _load_weights(matrix_hbm: nl.NkiTensor, step: Step) -> nl.NkiTensor:
    chunk = new_block(step.depth, step.width, matrix_hbm.dtype)
    rows_hbm = matrix_hbm[step.start : step.start + step.depth, :]
    load_block(chunk, rows_hbm[:, step.left : step.left + step.width])
    return chunk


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
        inbox = new_block(step.height, step.width, nl.float32)
        swap_halves(inbox, partials, panel)
        if own.width > 0:
            write_own_half(writer, own_hbm, plain, inbox, partials, panel)
