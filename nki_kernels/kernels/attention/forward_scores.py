"""The forward pass's first stage: a step's scores, in SBUF, and their row maxima.

The vector engine sets the pace, so a plain score passes through it once: one instruction takes a
piece of several banks out of PSUM, scales it and finds its maximum. Each option adds a pass.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..tiles import BANK, TILE, Span, block_matmul, ceil_div, new_accumulator, slot, span, spans
from ..tiles.softmax import HIDDEN, LOWEST, float_tile, scale_with_max
from .forward_memory import Buffers, Tensors, lane_columns
from .forward_schedule import Box, ForwardPlan, Piece, Step, lane_head, lane_queries
from .geometry import cut_on_left, cut_on_right, has_empty_rows
from .scores import (
    SMALLEST_NORMAL,
    add_bias,
    hide_edges,
    hide_masked,
    hide_outside_band,
    load_broadcast,
    same_segment,
    squash,
)


def start_scores(sbuf: Buffers, step: Step, plan: ForwardPlan) -> None:
    """Give each strip a place for each piece's maximum, and a last one for its lane's so far."""
    places = ceil_div(plan.key_block, plan.piece) + 1
    step.maxima = float_tile((step.rows, len(step.starts), places))
    nisa.memset(dst=step.maxima, value=LOWEST, engine=nisa.engine.gpsimd)
    if step.resumes:
        shifts = lane_columns(sbuf.shifts, step)
        nisa.activation(dst=step.maxima[:, :, places - 1], op=nl.copy, data=shifts, scale=-1.0)


def score_piece(
    hbm: Tensors, sbuf: Buffers, job: Box, chunk: Box, step: Step, piece: Piece, plan: ForwardPlan
) -> None:
    lane = step.lane + piece.strip
    head, rows, keys = lane_head(job, lane), lane_queries(job, lane), span(piece.start, piece.stop)
    held = span(keys.start - chunk.start, keys.stop - chunk.start)
    q = slot(sbuf.queries, step.job)[:, head, :, rows.start - job.start : rows.stop - job.start]
    k = slot(sbuf.keys, step.chunk)[:, head // hbm.group, :, held.start : held.stop]
    scores = slot(sbuf.scores, step.turn)[0 : rows.size, piece.column : piece.column + keys.size]
    row_max = step.maxima[:, piece.strip, piece.index : piece.index + 1]

    products = _products(q, k, hbm.q.shape[3])
    if _is_plain(hbm, rows, keys, plan):
        fill = HIDDEN if plan.scale > 0 else -HIDDEN
        hide_edges(products, sbuf.edges, plan.low, plan.high, rows.start, keys.start, fill)
        scale_with_max(scores, products, plan.scale, row_max)
        return

    bias = None if hbm.bias == None else _load_piece(hbm.bias, job, head, rows, keys)
    keep = None if hbm.mask == None else _load_piece(hbm.mask, job, head, rows, keys)
    if hbm.q_ids != None:
        row_ids = slot(sbuf.query_ids, step.job)[0 : rows.size, 0, lane // job.heads, :]
        key_ids = slot(sbuf.key_ids, step.chunk)[0 : rows.size, held.start : held.stop]
        keep = _both(same_segment(row_ids, key_ids), keep)
    origin = (rows.start, keys.start)
    _score_with_options(scores, row_max, products, bias, keep, origin, plan)


def finish_scores(sbuf: Buffers, step: Step) -> None:
    """Update the shifts of the step's lanes, and find the factors by which their pasts decay."""
    shifts = lane_columns(sbuf.shifts, step)
    nisa.tensor_reduce(dst=shifts, op=nl.maximum, data=step.maxima, axis=2, negate=True)
    if step.resumes:
        old_maxima = step.maxima[:, :, step.maxima.shape[2] - 1]
        step.decays = float_tile(shifts.shape)
        if len(step.starts) == 1:
            nisa.activation(dst=step.decays, op=nl.exp, data=old_maxima, bias=shifts)
        else:
            nisa.tensor_tensor(dst=step.decays, data1=old_maxima, data2=shifts, op=nl.add)
            nisa.activation(dst=step.decays, op=nl.exp, data=step.decays)


def _products(q: nl.NkiTensor, k: nl.NkiTensor, dim: int) -> nl.NkiTensor:
    """q @ k.T in PSUM. A tile takes one sum, or one-shot matmuls into a bank each."""
    products = new_accumulator(q.shape[2], k.shape[2])
    if dim > TILE:
        block_matmul(products, q, k, dim)
        return products
    for bank in spans(0, k.shape[2], BANK):
        bank_psum = products[:, bank.start : bank.stop]
        nisa.nc_matmul(dst=bank_psum, stationary=q[:, 0, :], moving=k[:, 0, bank.start : bank.stop])
    return products


def _is_cut(rows: Span, keys: Span, plan: ForwardPlan) -> bool:
    """Whether the band hides any of a piece."""
    left = cut_on_left(plan.low, rows.stop, keys.start, keys.stop)
    right = cut_on_right(plan.high, rows.start, keys.start, keys.stop)
    return left[0] < left[1] or right[0] < right[1]


def _is_plain(hbm: Tensors, rows: Span, keys: Span, plan: ForwardPlan) -> bool:
    """Whether scaling is all that a piece needs, once the edges of the band are hidden."""
    if plan.softcap > 0 or hbm.bias != None or hbm.mask != None or hbm.q_ids != None:
        return False
    if not _is_cut(rows, keys, plan):
        return True
    is_sparse = has_empty_rows(
        plan.low + rows.start, plan.high + rows.start, rows.size, hbm.k.shape[2]
    )
    return not is_sparse and abs(plan.scale) >= SMALLEST_NORMAL  # 0 * -inf is NaN


def _score_with_options(
    scores: nl.NkiTensor,
    row_max: nl.NkiTensor,
    products_psum: nl.NkiTensor,
    bias: nl.NkiTensor | None,
    keep: nl.NkiTensor | None,
    origin: tuple[int, int],
    plan: ForwardPlan,
) -> None:
    """scores = softcap(scale * products) + bias, hidden off the band and where `keep` is 0."""
    # A select that also finds the maximum saves a pass, if it reads finished scores from PSUM.
    selects = keep != None and (bias != None or plan.softcap == 0)
    target = products_psum if selects else scores
    source, factor = products_psum, plan.scale
    if plan.softcap > 0:
        squash(scores, products_psum, plan.scale, plan.softcap)
        source, factor = scores, plan.softcap
    if bias != None:
        add_bias(target, source, factor, bias)
        factor = 1.0
    elif plan.softcap == 0:
        nisa.activation(dst=target, op=nl.copy, data=source, scale=factor)
        factor = 1.0
    if selects:
        hide_outside_band(keep, plan.low, plan.high, origin[0], origin[1], 0.0)
        nisa.select_reduce(
            dst=scores,
            predicate=keep,
            on_true=target,
            on_false=HIDDEN,
            reduce_res=row_max,
            reduce_cmd=nisa.reduce_cmd.reset_reduce,
        )
    else:
        hide_outside_band(scores, plan.low, plan.high, origin[0], origin[1], HIDDEN)
        if keep != None:
            hide_masked(scores, keep, HIDDEN)
        scale_with_max(scores, scores, factor, row_max)


def _both(keep: nl.NkiTensor, other: nl.NkiTensor | None) -> nl.NkiTensor:
    if other != None:
        nisa.tensor_tensor(dst=keep, data1=keep, data2=other, op=nl.multiply)
    return keep


def _load_piece(source: nl.NkiTensor, job: Box, head: int, rows: Span, keys: Span) -> nl.NkiTensor:
    """A piece of a bias or mask, as a tile that may be written to."""
    head = job.head + head
    tile = load_broadcast(source, job.batch, head, rows.start, rows.size, keys.start, keys.size)
    if source.shape[3] > 1:
        return tile
    repeated = nl.ndarray(tile.shape, dtype=tile.dtype, buffer=nl.sbuf)
    nisa.tensor_copy(dst=repeated, src=tile, engine=nisa.engine.vector)
    return repeated
