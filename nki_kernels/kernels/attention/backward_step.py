"""The arithmetic of one step of the backward pass: a block of queries against a block of keys.

Scores have queries on partitions, so `lse` and `delta` are per-partition operands that cost
nothing. Without options the scalar and vector engines each pass once over a score, straight
from PSUM, and the five matmuls are all that the tensor engine does.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..tiles import TILE, block_matmul, copy_tile, new_accumulator, new_block, spans
from ..tiles.softmax import float_tile
from .backward_keys import Keys
from .backward_queries import Queries
from .backward_records import BackwardPlan, Operands
from .backward_schedule import Rows, Strip, Visit
from .backward_sums import add_scaled, turn_block, zeros
from .scores import add_bias, hide_masked, hide_outside_band, load_broadcast, same_segment, squash


@dataclass
class Scores(nl.NKIObject):
    """One step's blocks in SBUF, and where they lie in the score matrix.

    `d_products` is the gradient of scale * q . k. `d_scores` is that of the biased scores, in
    float32, or None unless dbias is wanted. `bias` and `mask` have a tile a strip, or none.
    """

    row_start: int
    column_start: int
    weights: nl.NkiTensor
    d_products: nl.NkiTensor
    d_products_t: nl.NkiTensor
    d_scores: nl.NkiTensor
    bias: list[nl.NkiTensor]
    mask: list[nl.NkiTensor]


def load_scores(
    operands: Operands, rows: Rows, visit: Visit, strips: list[Strip], plan: BackwardPlan
) -> Scores:
    dtype = operands.q.dtype
    return Scores(
        row_start=rows.start,
        column_start=visit.start,
        weights=new_block(rows.size, visit.size, dtype),
        d_products=new_block(rows.size, visit.size, dtype),
        d_products_t=new_block(visit.size, rows.size, dtype),
        d_scores=zeros(rows.size, visit.size, nl.float32) if plan.dbias_dtype != "" else None,
        bias=_load_strips(operands.bias, rows, visit, strips),
        mask=_load_strips(operands.mask, rows, visit, strips),
    )


def differentiate(
    scores: Scores, queries: Queries, keys: Keys, strip: Strip, turn: int, plan: BackwardPlan
) -> None:
    """Recompute the weights of strip number `turn`, and find the gradients of its scores."""
    weights = _tile(scores.weights, strip)
    products_psum = _product(queries.q_t, keys.k_t, strip, queries.q.shape[2])
    tanh = _exponentiate(weights, products_psum, scores, queries, strip, turn, plan)
    _hide(weights, scores, queries, keys, strip, turn, plan)

    d_weights_psum = _product(queries.d_out_t, keys.v_t, strip, queries.d_out.shape[2])
    d_products = _tile(scores.d_products, strip)
    if scores.d_scores != None:
        d_scores = _tile(scores.d_scores, strip)
    else:
        d_scores = d_products if tanh == None else float_tile(weights.shape)
    nisa.scalar_tensor_tensor(
        dst=d_scores,
        data=d_weights_psum,
        op0=nl.subtract,
        operand0=_column(queries.delta, strip),
        op1=nl.multiply,
        operand1=weights,
    )
    if tanh != None:
        _through_softcap(d_products, d_scores, tanh)
    elif scores.d_scores != None:
        copy_tile(d_products, d_scores, "scalar")


def add_to_keys(scores: Scores, queries: Queries, keys: Keys, strip: Strip, begins: bool) -> None:
    """dv.T += d_out.T @ weights and dk.T += q.T @ d_products, in PSUM."""
    _add_product(keys.dv_psum, queries.d_out, scores.weights, strip, begins)
    _add_product(keys.dk_psum, queries.q, scores.d_products, strip, begins)


def turn_scores(scores: Scores, strips: list[Strip]) -> None:
    """Transpose `d_products`, since dq sums over keys. Strips of one width go together."""
    stop = strips[0].offset + strips[0].size
    for turn in range(len(strips)):
        strip = strips[turn]
        if turn + 1 == len(strips) or strips[turn + 1].width != strip.width:
            dst = scores.d_products_t[:, :, strip.offset : stop]
            turn_block(
                dst, scores.d_products[:, strip.index :, :], stop - strip.offset, strip.width
            )
            stop = strip.offset


def add_to_queries(
    scores: Scores, queries: Queries, keys: Keys, strips: list[Strip], scale: float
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
        add_scaled(queries.dq_t[:, :, start:stop], dims.start // TILE, dq_psum, scale)


def _exponentiate(
    weights: nl.NkiTensor,
    products_psum: nl.NkiTensor,
    scores: Scores,
    queries: Queries,
    strip: Strip,
    turn: int,
    plan: BackwardPlan,
) -> nl.NkiTensor | None:
    """weights = exp(score - lse), rounding each score as the forward pass did.

    Returns the softcap's tanh, if there is one.
    """
    source, scale, tanh = products_psum, plan.scale, None
    if plan.softcap != 0.0:
        tanh = float_tile(weights.shape)
        squash(tanh, source, scale, plan.softcap, zeros(strip.size, 1, nl.float32)[:, 0, :])
        source, scale = tanh, plan.softcap
    if len(scores.bias) > 0:
        biased = float_tile(weights.shape)
        add_bias(biased, source, scale, scores.bias[turn])
        source, scale = biased, 1.0
    shift = _column(queries.shift, strip)
    nisa.activation(dst=weights, op=nl.exp, data=source, scale=scale, bias=shift)
    return tanh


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


def _load_strips(
    source_hbm: nl.NkiTensor | None, rows: Rows, visit: Visit, strips: list[Strip]
) -> list[nl.NkiTensor]:
    """A bias or mask, strip by strip. One that is the same for all queries is loaded once."""
    if source_hbm == None:
        return []
    batch, head = rows.batch, rows.head
    tiles = []
    if source_hbm.shape[2] == 1:
        height = min(TILE, rows.size)
        shared = load_broadcast(source_hbm, batch, head, 0, height, visit.start, strips[0].width)
        for strip in strips:
            tiles.append(shared[0 : strip.size, 0 : strip.width])
        return tiles
    for strip in strips:
        top, width = rows.start + strip.offset, strip.width
        tiles.append(load_broadcast(source_hbm, batch, head, top, strip.size, visit.start, width))
    return tiles


def _tile(block: nl.NkiTensor, strip: Strip) -> nl.NkiTensor:
    return block[0 : strip.size, strip.index, 0 : strip.width]


def _column(block: nl.NkiTensor, strip: Strip) -> nl.NkiTensor:
    return block[0 : strip.size, strip.index, :]
