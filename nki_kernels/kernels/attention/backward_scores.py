"""The scores of one step of the backward pass: a block of queries against a block of keys.

They have queries on partitions, so that a row's numbers are per-partition operands, which cost
nothing. Each is rounded as the forward pass rounded it.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..tiles import TILE, block_matmul, broadcast_row, new_accumulator, new_block
from ..tiles.softmax import float_tile
from .backward_keys import Keys
from .backward_queries import Queries
from .backward_records import BackwardPlan, Operands
from .backward_schedule import Rows, Strip, Visit
from .backward_stacks import loaded
from .scores import add_bias, hide_masked, hide_outside_band, same_segment, squash


@dataclass
class Scores(nl.NKIObject):
    """Where a step lies in the score matrix, and its options' tiles: one a strip, or none."""

    row_start: int
    column_start: int
    bias: list[nl.NkiTensor]
    mask: list[nl.NkiTensor]
    tanh: list[nl.NkiTensor]


def load_scores(operands: Operands, rows: Rows, visit: Visit, strips: list[Strip]) -> Scores:
    bias = _load_strips(operands.bias, rows, visit, strips)
    mask = _load_strips(operands.mask, rows, visit, strips)
    return Scores(rows.start, visit.start, bias, mask, [])


def cap_scores(
    scores: Scores, queries: Queries, keys: Keys, strips: list[Strip], plan: BackwardPlan
) -> None:
    """The softcap's tanh, for all the strips in a row, since going between it and exp is slow."""
    for strip in strips:
        tanh = float_tile((strip.size, strip.width))
        products_psum = product(queries.q_t, keys.k_t, strip, keys.k.shape[3])
        squash(tanh, products_psum, plan.scale, plan.softcap)
        scores.tanh.append(tanh)


def score_factor(plan: BackwardPlan) -> float:
    """What takes q . k, or its tanh, to a score without its bias."""
    return plan.scale if plan.softcap == 0.0 else plan.softcap


def score_strip(
    scores: Scores, queries: Queries, keys: Keys, strip: Strip, turn: int, factor: float | None
) -> nl.NkiTensor:
    """The scores of strip number `turn`, in a fresh tile. With no `factor`, q . k or its tanh."""
    if len(scores.tanh) > 0:
        source = scores.tanh[turn]
    else:
        source = product(queries.q_t, keys.k_t, strip, keys.k.shape[3])
    if factor == None:
        return source
    tile = float_tile(source.shape)
    if len(scores.bias) > 0:
        add_bias(tile, source, factor, scores.bias[turn])
    else:
        nisa.activation(dst=tile, op=nl.copy, data=source, scale=factor)
    return tile


def hide(
    tile: nl.NkiTensor,
    fill: float,
    scores: Scores,
    queries: Queries,
    keys: Keys,
    strip: Strip,
    turn: int,
    plan: BackwardPlan,
) -> None:
    """Fill the places of hidden keys in a tile of strip number `turn`."""
    top = scores.row_start + strip.offset
    hide_outside_band(tile, plan.low, plan.high, top, scores.column_start, fill)
    if len(scores.mask) > 0:
        hide_masked(tile, scores.mask[turn], fill)
    if len(keys.ids) > 0:
        row_ids = queries.ids[strip.lane][0 : strip.size, strip.index, :]
        key_ids = keys.ids[strip.key_lane][0 : strip.size, 0 : strip.width]
        hide_masked(tile, same_segment(row_ids, key_ids), fill)


def product(rows_t: nl.NkiTensor, columns_t: nl.NkiTensor, strip: Strip, dim: int) -> nl.NkiTensor:
    """The strip's tile of rows @ columns.T, from stacks of their transposes."""
    product_psum = new_accumulator(strip.size, strip.width)
    stationary = rows_t[:, strip.lane, :, strip.offset : strip.offset + strip.size]
    block_matmul(product_psum, stationary, columns_t[:, strip.key_lane, :, 0 : strip.width], dim)
    return product_psum


def rows_of(stack: nl.NkiTensor, strip: Strip) -> nl.NkiTensor:
    """The strip's tile of a stack that has a row for each query."""
    return stack[0 : strip.size, strip.lane, strip.index, :]


def _load_strips(
    source_hbm: nl.NkiTensor | None, rows: Rows, visit: Visit, strips: list[Strip]
) -> list[nl.NkiTensor]:
    """A step's part of a bias or mask, loaded at once, as a tile for each strip."""
    if source_hbm == None:
        return []
    batches, heads, queries, keys = source_hbm.shape
    plane = source_hbm[rows.batch % batches, rows.head % heads]
    if keys > 1:
        plane = plane[:, visit.start : visit.start + strips[0].width]
    if queries > 1:
        block = loaded(plane[rows.start : rows.stop, :].expand_dim(0))[:, 0]
    else:
        block = new_block(min(TILE, rows.size), plane.shape[1], plane.dtype)
        broadcast_row(block[:, 0, :], plane)
    tiles = []
    for strip in strips:
        tile = block[0 : strip.size, strip.index if queries > 1 else 0, :]
        tiles.append(tile[:, 0 : strip.width] if keys > 1 else tile.broadcast(1, strip.width))
    return tiles
