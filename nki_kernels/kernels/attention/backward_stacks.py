"""Stacks (see `stacks`) in the backward pass: loading, adding, transposing and storing them.

Gradients gather with the head dim on partitions, and are turned on their way out.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..tiles import (
    TILE,
    alternating,
    can_dma_transpose,
    copy_tile,
    spans,
    transpose,
    transpose_block,
)
from .stacks import load_stack, load_stack_transposed, new_stacks, store_stack


def new_stack(heads: int, rows: int, columns: int, dtype: str) -> nl.NkiTensor:
    return new_stacks(1, heads, rows, columns, dtype)[0]


def zeroed(tile: nl.NkiTensor) -> nl.NkiTensor:
    """The tile, filled with zeros by the engine that has least to do."""
    nisa.memset(dst=tile, value=0.0, engine=nisa.engine.gpsimd)
    return tile


def pieces(stack: nl.NkiTensor, rows: int) -> list[nl.NkiTensor]:
    """The views of a stack that hold `rows` rows: its whole tiles, then a short last one."""
    whole, rest = rows // TILE, rows % TILE
    views = []
    if whole > 0:
        views.append(stack[:, :, 0:whole, :])
    if rest > 0:
        views.append(stack[0:rest, :, whole : whole + 1, :])
    return views


def loaded(matrices_hbm: nl.NkiTensor) -> nl.NkiTensor:
    """A fresh stack that holds a (heads, rows, columns) view of HBM."""
    heads, rows, columns = matrices_hbm.shape
    stack = new_stack(heads, rows, columns, matrices_hbm.dtype)
    load_stack(stack, matrices_hbm)
    return stack


def loaded_turned(matrices_hbm: nl.NkiTensor) -> nl.NkiTensor | None:
    """A fresh stack that holds their transposes, or None where the DMA can't make them."""
    if not can_dma_transpose(matrices_hbm.dtype):
        return None
    heads, rows, columns = matrices_hbm.shape
    stack = new_stack(heads, columns, rows, matrices_hbm.dtype)
    load_stack_transposed(stack, matrices_hbm, "tensor")
    return stack


def turned(stack: nl.NkiTensor, rows: int) -> nl.NkiTensor:
    """The transposes of a stack's matrices of `rows` rows, made by the tensor engine."""
    heads, columns = stack.shape[1], stack.shape[3]
    result = new_stack(heads, columns, rows, stack.dtype)
    for head in range(heads):
        transpose_block(result[:, head], stack[:, head], rows, columns, finite=True)
    return result


def add_scaled(total: nl.NkiTensor, product_psum: nl.NkiTensor, scale: float, begins: bool) -> None:
    """total += scale * product, or total = that if it `begins` the sum."""
    if begins:
        nisa.activation(dst=total, op=nl.copy, data=product_psum, scale=scale)
    else:
        nisa.scalar_tensor_tensor(
            dst=total,
            data=product_psum,
            op0=nl.multiply,
            operand0=scale,
            op1=nl.add,
            operand1=total,
        )


def add_stack(total: nl.NkiTensor, other: nl.NkiTensor, rows: int) -> None:
    """total += other, for two stacks of `rows` rows."""
    totals, others = pieces(total, rows), pieces(other, rows)
    for index in range(len(totals)):
        nisa.tensor_tensor(dst=totals[index], data1=totals[index], data2=others[index], op=nl.add)


def rounded(stack: nl.NkiTensor, rows: int, dtype: str) -> nl.NkiTensor:
    """A stack of `rows` rows as `dtype`."""
    if stack.dtype == dtype:
        return stack
    result = new_stack(stack.shape[1], rows, stack.shape[3], dtype)
    sources, targets = pieces(stack, rows), pieces(result, rows)
    for index in range(len(sources)):
        copy_tile(targets[index], sources[index], "scalar")
    return result


def store_turned(gradients_hbm: nl.NkiTensor, totals: nl.NkiTensor) -> None:
    """Round finished (dim, length) sums, and store them as (length, dim)."""
    heads, length, dim = gradients_hbm.shape
    totals = rounded(totals, dim, gradients_hbm.dtype)
    result = new_stack(heads, length, dim, totals.dtype)
    for dims in spans(0, dim, TILE):
        start = 0
        for target in pieces(result[:, :, :, dims.start : dims.stop], length):
            width, tiles = target.shape[0], target.shape[2]
            source = totals[0 : dims.size, :, dims.start // TILE, start : start + tiles * width]
            source = source.reshape_dim(2, (tiles, width))
            transpose(target, source, "dma", alternating, finite=True)
            start += tiles * width
    store_stack(gradients_hbm, result)


def store_zeros(matrices_hbm: nl.NkiTensor, block: int) -> None:
    """Fill a (heads, rows, columns) view of HBM with zeros, a square of `block` at a time."""
    heads, rows, columns = matrices_hbm.shape
    source = zeroed(new_stack(heads, min(rows, block), min(columns, block), matrices_hbm.dtype))
    for down in spans(0, rows, block):
        for across in spans(0, columns, block):
            store_stack(matrices_hbm[:, down.start : down.stop, across.start : across.stop], source)
