"""The arithmetic of one step of the backward pass: a block of queries against a block of keys.

Scores have queries on partitions, so `lse` and `delta` are per-partition operands that cost
nothing. Without options the scalar and vector engines each pass once over a score, straight
from PSUM, and the five matmuls are all that the tensor engine does.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..tiles import TILE, block_matmul, broadcast_row, copy_tile, new_accumulator, new_block, spans
from ..tiles.softmax import float_tile
from .backward_keys import Keys
from .backward_queries import Queries, loaded
from .backward_records import BackwardPlan, Operands
from .backward_schedule import Rows, Strip, Visit
from .backward_sums import add_scaled, turn_block, zeros
from .scores import add_bias, hide_masked, hide_outside_band, same_segment, squash


@dataclass
class Scores(nl.NKIObject):
    """One step's blocks in SBUF, and where they lie in the score matrix.

    `d_products` is the gradient of scale * q . k, and `d_scores` that of the biased scores, if
    dbias is wanted. Both are zero outside the strips. The lists have a tile a strip, or none.
    """

    row_start: int
    column_start: int
    weights: nl.NkiTensor
    d_products: nl.NkiTensor
    d_products_t: nl.NkiTensor
    d_scores: nl.NkiTensor
    bias: list[nl.NkiTensor]
    mask: list[nl.NkiTensor]
    tanh: list[nl.NkiTensor]


def load_scores(
    operands: Operands, rows: Rows, visit: Visit, strips: list[Strip], plan: BackwardPlan
) -> Scores:
    dtype = operands.q.dtype
    d_products, d_scores = _new_gradients(rows, visit, strips, dtype), None
    if plan.dbias_dtype == dtype and plan.softcap == 0.0:
        d_scores = d_products
    elif plan.dbias_dtype != "":
        d_scores = _new_gradients(rows, visit, strips, nl.float32)
    return Scores(
        row_start=rows.start,
        column_start=visit.start,
        weights=new_block(rows.size, visit.size, dtype),
        d_products=d_products,
        d_products_t=new_block(visit.size, rows.size, dtype),
        d_scores=d_scores,
        bias=_load_strips(operands.bias, rows, visit, strips),
        mask=_load_strips(operands.mask, rows, visit, strips),
        tanh=[],
    )


def cap_scores(
    scores: Scores, queries: Queries, keys: Keys, strips: list[Strip], plan: BackwardPlan
) -> None:
    """The softcap's tanh, for all the strips in a row, since going between it and exp is slow."""
    zero = zeros(TILE, 1, nl.float32)[:, 0, :]
    for strip in strips:
        tanh = float_tile((strip.size, strip.width))
        products_psum = _product(queries.q_t, keys.k_t, strip, queries.q.shape[2])
        squash(tanh, products_psum, plan.scale, plan.softcap, zero[0 : strip.size, :])
        scores.tanh.append(tanh)


def weigh(
    scores: Scores, queries: Queries, keys: Keys, strip: Strip, turn: int, plan: BackwardPlan
) -> None:
    """exp(score - lse) for strip number `turn`, rounding each score as the forward pass did."""
    weights = _tile(scores.weights, strip)
    if plan.softcap == 0.0:
        source, scale = _product(queries.q_t, keys.k_t, strip, queries.q.shape[2]), plan.scale
    else:
        source, scale = scores.tanh[turn], plan.softcap
    if len(scores.bias) > 0:
        biased = float_tile(weights.shape)
        add_bias(biased, source, scale, scores.bias[turn])
        source, scale = biased, 1.0
    shift = _column(queries.shift, strip)
    nisa.activation(dst=weights, op=nl.exp, data=source, scale=scale, bias=shift)


def differentiate(
    scores: Scores, queries: Queries, keys: Keys, strip: Strip, turn: int, plan: BackwardPlan
) -> None:
    """Mask the weights of strip number `turn`, and find the gradients of its scores."""
    weights = _tile(scores.weights, strip)
    if weights.dtype == nl.float32:
        # A huge score that is off by its last bit overflows exp. Slow matmuls leave time for this.
        nisa.tensor_scalar(dst=weights, data=weights, op0=nl.minimum, operand0=1.0)
    _hide(weights, scores, queries, keys, strip, turn, plan)

    d_weights_psum = _product(queries.d_out_t, keys.v_t, strip, queries.d_out.shape[2])
    d_products = _tile(scores.d_products, strip)
    if scores.d_scores != None:
        d_scores = _tile(scores.d_scores, strip)
    else:
        d_scores = d_products if plan.softcap == 0.0 else float_tile(weights.shape)
    nisa.scalar_tensor_tensor(
        dst=d_scores,
        data=d_weights_psum,
        op0=nl.subtract,
        operand0=_column(queries.delta, strip),
        op1=nl.multiply,
        operand1=weights,
    )
    if plan.softcap != 0.0:
        _through_softcap(d_products, d_scores, scores.tanh[turn])
    elif d_scores.dtype != d_products.dtype:
        copy_tile(d_products, d_scores, "scalar")


def add_to_keys(scores: Scores, queries: Queries, keys: Keys, strip: Strip, begins: bool) -> None:
    """dv.T += d_out.T @ weights and dk.T += q.T @ d_products, in PSUM."""
    _add_product(keys.dv_psum, queries.d_out, scores.weights, strip, begins)
    _add_product(keys.dk_psum, queries.q, scores.d_products, strip, begins)


def turn_scores(scores: Scores, strips: list[Strip]) -> None:
    """Transpose `d_products`, since dq sums over keys: all the strips in one instruction."""
    start, stop = strips[-1].offset, strips[0].offset + strips[0].size
    source = scores.d_products[:, strips[-1].index :, :]
    turn_block(scores.d_products_t[:, :, start:stop], source, stop - start, strips[0].width)


def add_to_queries(
    scores: Scores, queries: Queries, keys: Keys, strips: list[Strip], scale: float, begins: bool
) -> None:
    """dq.T += scale * k.T @ d_products.T, each tile of keys for the strips that reach it."""
    start, stop = strips[-1].offset, strips[0].offset + strips[0].size
    for dims in spans(0, keys.k.shape[2], TILE):
        dq_psum = new_accumulator(dims.size, stop - start)
        for part in spans(0, strips[0].width, TILE):
            first = stop
            for strip in strips:
                first = strip.offset if strip.width > part.start else first
            nisa.nc_matmul(
                dst=dq_psum[:, first - start : stop - start],
                stationary=keys.k[0 : part.size, part.start // TILE, dims.start : dims.stop],
                moving=scores.d_products_t[0 : part.size, part.start // TILE, first:stop],
                accumulate=part.start > 0,
            )
        add_scaled(queries.dq_t[:, :, start:stop], dims.start // TILE, dq_psum, scale, begins)


def _hide(
    weights: nl.NkiTensor,
    scores: Scores,
    queries: Queries,
    keys: Keys,
    strip: Strip,
    turn: int,
    plan: BackwardPlan,
) -> None:
    """Zero the weights of hidden keys, which `lse` doesn't bound, so they may have overflowed."""
    top = scores.row_start + strip.offset
    hide_outside_band(weights, plan.low, plan.high, top, scores.column_start, 0.0)
    if len(scores.mask) > 0:
        hide_masked(weights, scores.mask[turn], 0.0)
    if keys.ids != None:
        key_ids = keys.ids[0 : strip.size, 0 : strip.width]
        hide_masked(weights, same_segment(queries.ids[strip.index], key_ids), 0.0)


def _through_softcap(dst: nl.NkiTensor, d_scores: nl.NkiTensor, tanh: nl.NkiTensor) -> None:
    """dst = (1 - tanh ** 2) * d_scores."""
    square = float_tile(tanh.shape)
    zero = zeros(tanh.shape[0], 1, nl.float32)[:, 0, :]
    nisa.activation(dst=square, op=nl.square, data=tanh, bias=zero)
    nisa.scalar_tensor_tensor(
        dst=dst,
        data=square,
        op0=nl.subtract,
        operand0=1.0,
        reverse0=True,
        op1=nl.multiply,
        operand1=d_scores,
    )


def _product(rows_t: nl.NkiTensor, columns_t: nl.NkiTensor, strip: Strip, dim: int) -> nl.NkiTensor:
    """The strip's tile of rows @ columns.T, from their transposes."""
    product_psum = new_accumulator(strip.size, strip.width)
    stationary = rows_t[:, :, strip.offset : strip.offset + strip.size]
    block_matmul(product_psum, stationary, columns_t[:, :, 0 : strip.width], dim)
    return product_psum


def _add_product(
    sums_psum: list[nl.NkiTensor],
    left: nl.NkiTensor,
    right: nl.NkiTensor,
    strip: Strip,
    begins: bool,
) -> None:
    """sums += left.T @ right over the strip's rows, or sums = that if it `begins` them."""
    for dims in spans(0, left.shape[2], TILE):
        nisa.nc_matmul(
            dst=sums_psum[dims.start // TILE][:, 0 : strip.width],
            stationary=left[0 : strip.size, strip.index, dims.start : dims.stop],
            moving=_tile(right, strip),
            accumulate=not begins,
        )


def _new_gradients(rows: Rows, visit: Visit, strips: list[Strip], dtype: str) -> nl.NkiTensor:
    """A block for a step, with zeros wherever its strips don't reach."""
    if len(strips) * TILE < rows.size:
        return zeros(rows.size, visit.size, dtype)
    block = new_block(rows.size, visit.size, dtype)
    for strip in strips:
        if strip.width < visit.size:
            beyond = block[0 : strip.size, strip.index, strip.width : visit.size]
            nisa.memset(dst=beyond, value=0.0, engine=nisa.engine.gpsimd)
    return block


def _load_strips(
    source_hbm: nl.NkiTensor | None, rows: Rows, visit: Visit, strips: list[Strip]
) -> list[nl.NkiTensor]:
    """A step's part of a bias or mask, loaded at once, as a tile for each strip."""
    if source_hbm == None:
        return []
    batches, heads, queries, keys = source_hbm.shape
    plane = source_hbm[rows.batch if batches > 1 else 0, rows.head if heads > 1 else 0]
    if keys > 1:
        plane = plane[:, visit.start : visit.start + strips[0].width]
    if queries > 1:
        block = loaded(plane[rows.start : rows.stop, :])
    else:
        block = new_block(min(TILE, rows.size), plane.shape[1], plane.dtype)
        broadcast_row(block[:, 0, :], plane)
    tiles = []
    for strip in strips:
        tile = block[0 : strip.size, strip.index if queries > 1 else 0, :]
        tiles.append(tile[:, 0 : strip.width] if keys > 1 else tile.broadcast(1, strip.width))
    return tiles


def _tile(block: nl.NkiTensor, strip: Strip) -> nl.NkiTensor:
    return block[0 : strip.size, strip.index, 0 : strip.width]


def _column(block: nl.NkiTensor, strip: Strip) -> nl.NkiTensor:
    return block[0 : strip.size, strip.index, :]
