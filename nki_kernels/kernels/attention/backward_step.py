"""The arithmetic of one step of the backward pass, from its scores to their three products.

Without options the scalar and vector engines each pass once over a score, straight from PSUM,
and the five matmuls are all that the tensor engine does.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..tiles import (
    TILE,
    alternating,
    ceil_div,
    copy_tile,
    new_accumulator,
    new_block,
    spans,
    transpose,
)
from ..tiles.softmax import float_tile
from .backward_keys import Keys
from .backward_queries import Queries
from .backward_records import BackwardPlan
from .backward_schedule import Rows, Strip, Visit
from .backward_scores import product, rows_of
from .backward_stacks import add_scaled, zeroed


@dataclass
class Blocks(nl.NKIObject):
    """One step's blocks in SBUF.

    `d_products` is the gradient of scale * q . k, and `d_scores` that of the biased scores, if
    dbias is wanted. Both are whole tiles, with zeros outside the strips.
    """

    weights: nl.NkiTensor
    d_products: nl.NkiTensor
    d_products_t: nl.NkiTensor
    d_scores: nl.NkiTensor


def new_blocks(
    rows: Rows, visit: Visit, strips: list[Strip], dtype: str, plan: BackwardPlan
) -> Blocks:
    height, width = _padded(rows.size), _padded(visit.size)
    d_products, d_scores = _new_gradients(height, width, strips, dtype), None
    if plan.dbias_dtype == dtype and plan.softcap == 0.0:
        d_scores = d_products
    elif plan.dbias_dtype != "":
        d_scores = _new_gradients(height, width, strips, nl.float32)
    weights = new_block(rows.size, visit.size, dtype)
    return Blocks(weights, d_products, new_block(width, height, dtype), d_scores)


def in_strip(block: nl.NkiTensor, strip: Strip) -> nl.NkiTensor:
    return block[0 : strip.size, strip.index, 0 : strip.width]


def weigh(blocks: Blocks, scores: nl.NkiTensor, queries: Queries, strip: Strip) -> None:
    """exp(score - lse). Those of hidden keys aren't bounded by `lse`, and may overflow."""
    gain, shift = rows_of(queries.gain, strip), rows_of(queries.shift, strip)
    weights = in_strip(blocks.weights, strip)
    nisa.activation(dst=weights, op=nl.exp, data=scores, scale=gain, bias=shift)


def differentiate(
    blocks: Blocks, queries: Queries, keys: Keys, strip: Strip, tanh: nl.NkiTensor | None
) -> None:
    """Find the gradients of a strip's scores, from its masked weights."""
    weights, d_products = in_strip(blocks.weights, strip), in_strip(blocks.d_products, strip)
    if queries.inverse != None:
        inverse = rows_of(queries.inverse, strip)
        nisa.tensor_scalar(
            dst=weights,
            data=weights,
            op0=nl.multiply,
            operand0=inverse,
            op1=nl.minimum,
            operand1=1.0,
        )
    d_weights_psum = product(queries.d_out_t, keys.v_t, strip, queries.d_out.shape[3])
    if blocks.d_scores != None:
        d_scores = in_strip(blocks.d_scores, strip)
    else:
        # The vector engine reads two float32 tiles twice as fast if one is in PSUM.
        d_scores = d_products if tanh == None else d_weights_psum
    nisa.scalar_tensor_tensor(
        dst=d_scores,
        data=d_weights_psum,
        op0=nl.subtract,
        operand0=rows_of(queries.delta, strip),
        op1=nl.multiply,
        operand1=weights,
    )
    if tanh != None:
        _through_softcap(d_products, d_scores, tanh)
    elif blocks.d_scores is not None and blocks.d_scores is not blocks.d_products:
        copy_tile(d_products, d_scores, "scalar")


def new_key_sums(dim: int, keys: int) -> list[nl.NkiTensor]:
    """A visit's dk.T or dv.T in PSUM: a tile for each 128 of the dim."""
    tiles = []
    for dims in spans(0, dim, TILE):
        tiles.append(new_accumulator(dims.size, keys))
    return tiles


def add_to_keys(
    sums_psum: list[nl.NkiTensor],
    stack: nl.NkiTensor,
    block: nl.NkiTensor,
    strip: Strip,
    begins: bool,
) -> None:
    """sums += stack.T @ block over the strip's rows, or sums = that if it `begins` them."""
    for dims in spans(0, stack.shape[3], TILE):
        nisa.nc_matmul(
            dst=sums_psum[dims.start // TILE][:, 0 : strip.width],
            stationary=stack[0 : strip.size, strip.lane, strip.index, dims.start : dims.stop],
            moving=in_strip(block, strip),
            accumulate=not begins,
        )


def turn_gradients(blocks: Blocks, strips: list[Strip]) -> None:
    """Transpose `d_products`, since dq sums over keys. By DMA, that is one instruction."""
    first, count = strips[-1].index, ceil_div(strips[0].width, TILE)
    height, width = blocks.d_products.shape[0], blocks.d_products_t.shape[0]
    source = blocks.d_products[:, first : first + len(strips), 0 : count * width]
    target = blocks.d_products_t[:, 0:count, first * TILE : first * TILE + len(strips) * height]
    target = target.reshape_dim(2, (len(strips), height)).permute((0, 2, 1, 3))
    transpose(target, source.reshape_dim(2, (count, width)), "dma", alternating, finite=True)


def add_to_queries(
    blocks: Blocks, queries: Queries, keys: Keys, strips: list[Strip], scale: float, begins: bool
) -> None:
    """dq.T += scale * k.T @ d_products.T, each tile of keys for the strips that reach it."""
    start, stop = strips[-1].offset, strips[0].offset + strips[0].size
    k, dq_t = keys.k[:, strips[0].key_lane], queries.totals[:, strips[0].lane]
    for dims in spans(0, k.shape[2], TILE):
        dq_psum = new_accumulator(dims.size, stop - start)
        for part in spans(0, strips[0].width, TILE):
            first = _first_reaching(strips, part.start)
            nisa.nc_matmul(
                dst=dq_psum[:, first - start : stop - start],
                stationary=k[0 : part.size, part.start // TILE, dims.start : dims.stop],
                moving=blocks.d_products_t[0 : part.size, part.start // TILE, first:stop],
                accumulate=part.start > 0,
            )
        add_scaled(dq_t[0 : dims.size, dims.start // TILE, start:stop], dq_psum, scale, begins)


def _first_reaching(strips: list[Strip], key: int) -> int:
    """The offset of the earliest strip that holds this key of the block."""
    first = strips[0].offset
    for strip in strips:
        first = strip.offset if strip.width > key else first
    return first


def _through_softcap(dst: nl.NkiTensor, d_scores: nl.NkiTensor, tanh: nl.NkiTensor) -> None:
    """dst = (1 - tanh ** 2) * d_scores."""
    square = float_tile(tanh.shape)
    nisa.activation(dst=square, op=nl.square, data=tanh)
    nisa.scalar_tensor_tensor(
        dst=dst,
        data=square,
        op0=nl.subtract,
        operand0=1.0,
        reverse0=True,
        op1=nl.multiply,
        operand1=d_scores,
    )


def _padded(count: int) -> int:
    """A count of rows or columns that makes tiles of one size."""
    return count if count < TILE else ceil_div(count, TILE) * TILE


def _new_gradients(height: int, width: int, strips: list[Strip], dtype: str) -> nl.NkiTensor:
    """A block for a step, with zeros wherever its strips don't reach."""
    block = new_block(height, width, dtype)
    if len(strips) * strips[0].size < height:
        return zeroed(block)
    for strip in strips:
        if strip.width < width:
            zeroed(block[:, strip.index, strip.width : width])
    return block
