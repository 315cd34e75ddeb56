"""Gradients in the making: float32 blocks with the head dim on partitions, and their way out."""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..tiles import (
    TILE,
    can_dma_transpose,
    copy_block,
    new_accumulator,
    new_block,
    spans,
    store_block,
    transpose_block,
)


def pieces(block: nl.NkiTensor, rows: int) -> list[nl.NkiTensor]:
    """The views of a block that hold `rows` rows: its whole tiles, then a short last one."""
    whole, rest = rows // TILE, rows % TILE
    views = []
    if whole > 0:
        views.append(block[:, 0:whole, :])
    if rest > 0:
        views.append(block[0:rest, whole : whole + 1, :])
    return views


def zeros(rows: int, columns: int, dtype: str) -> nl.NkiTensor:
    """A block of zeros, made by the engine that has least to do."""
    block = new_block(rows, columns, dtype)
    nisa.memset(dst=block, value=0.0, engine=nisa.engine.gpsimd)
    return block


def new_accumulators(rows: int, columns: int) -> list[nl.NkiTensor]:
    """A PSUM tile for each tile of a block."""
    tiles = []
    for part in spans(0, rows, TILE):
        tiles.append(new_accumulator(part.size, columns))
    return tiles


def add_scaled(
    total: nl.NkiTensor, index: int, product_psum: nl.NkiTensor, scale: float, is_zero: bool
) -> None:
    """Add scale * product to a block's tile. If that `is_zero`, spare the vector engine."""
    tile = total[0 : product_psum.shape[0], index, :]
    if is_zero:
        nisa.activation(dst=tile, op=nl.copy, data=product_psum, scale=scale)
    else:
        nisa.scalar_tensor_tensor(
            dst=tile, data=product_psum, op0=nl.multiply, operand0=scale, op1=nl.add, operand1=tile
        )


def add_block(total: nl.NkiTensor, other: nl.NkiTensor, rows: int) -> None:
    """total += other, for two blocks of `rows` rows."""
    totals, others = pieces(total, rows), pieces(other, rows)
    for index in range(len(totals)):
        nisa.tensor_tensor(dst=totals[index], data1=totals[index], data2=others[index], op=nl.add)


def turn_block(dst: nl.NkiTensor, src: nl.NkiTensor, rows: int, columns: int) -> None:
    """`transpose_block`, by the DMA engines where they can: one instruction for whole tiles."""
    if not can_dma_transpose(src.dtype):
        transpose_block(dst, src, rows, columns)
        return
    top = 0
    for across in pieces(src, rows):
        height, tiles = across.shape[0], across.shape[1]
        left = 0
        for down in pieces(dst, columns):
            width, count = down.shape[0], down.shape[1]
            source = across[:, :, left : left + count * width].reshape_dim(2, (count, width))
            target = down[:, :, top : top + tiles * height].reshape_dim(2, (tiles, height))
            nisa.dma_transpose(dst=target.permute((0, 2, 1, 3)), src=source, axes=(3, 1, 2, 0))
            left += count * width
        top += tiles * height


def rounded(total: nl.NkiTensor, rows: int, columns: int, dtype: str) -> nl.NkiTensor:
    """A float32 block as `dtype`."""
    if dtype == nl.float32:
        return total
    result = new_block(rows, columns, dtype)
    copy_block(result, total, rows, columns, "scalar")
    return result


def store_turned(gradient_hbm: nl.NkiTensor, total: nl.NkiTensor) -> None:
    """Round a finished (dim, length) sum, and store it as (length, dim)."""
    length, dim = gradient_hbm.shape
    turned = new_block(length, dim, gradient_hbm.dtype)
    turn_block(turned, rounded(total, dim, length, gradient_hbm.dtype), dim, length)
    store_block(gradient_hbm, turned)


def store_zeros(matrix_hbm: nl.NkiTensor, block: int) -> None:
    """Fill a 2-D view of HBM with zeros, a square of `block` at a time."""
    rows, columns = matrix_hbm.shape
    source = zeros(min(rows, block), min(columns, block), matrix_hbm.dtype)
    for down in spans(0, rows, block):
        for across in spans(0, columns, block):
            store_block(matrix_hbm[down.start : down.stop, across.start : across.stop], source)
