"""The forward pass's first stage: a step's scores, in SBUF, and their row maxima.

The vector engine sets the pace, so a plain score passes through it once: one instruction takes a
piece of several banks out of PSUM, scales it and finds its maximum. Each option adds a pass.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..tiles import BANK, TILE, Span, block_matmul, ceil_div, slot, span, spans
from ..tiles.softmax import HIDDEN, LOWEST, float_tile, scale_with_max
from .forward_memory import Buffers, Tensors
from .forward_schedule import Box, ForwardPlan, Step, lane_head, lane_queries
from .geometry import cut_on_left, cut_on_right, has_empty_rows
from .scores import (
    add_band,
    add_bias,
    hide_masked,
    hide_outside_band,
    load_broadcast,
    load_row_ids,
    same_segment,
    squash,
)


def score_step(
    hbm: Tensors, sbuf: Buffers, job: Box, chunk: Box, step: Step, turn: int, plan: ForwardPlan
) -> nl.NkiTensor:
    """Fill the step's scores. Returns the maxima as (rows, strips, pieces + 1), the last spare."""
    strips = len(step.starts)
    maxima = float_tile((step.rows, strips, ceil_div(plan.key_block, plan.piece) + 1))
    nisa.memset(dst=maxima, value=LOWEST, engine=nisa.engine.gpsimd)
    for strip in range(strips):
        head, rows = lane_head(job, step.lane + strip), lane_queries(job, step.lane + strip)
        q = slot(sbuf.queries, step.job)[:, head, :, rows.start - job.start : rows.stop - job.start]
        k = slot(sbuf.keys, step.chunk)[:, head // hbm.group]
        row_ids = None
        if hbm.q_ids != None:
            row_ids = load_row_ids(hbm.q_ids, job.batch, rows.start, rows.size)
        pieces = _even_pieces(step.starts[strip], step.stops[strip], plan.piece)
        for index in range(len(pieces)):
            keys = pieces[index]
            held = span(keys.start - chunk.start, keys.stop - chunk.start)
            keeps = []
            if hbm.mask != None:
                keeps.append(_load_piece(hbm.mask, job, head, rows, keys))
            if row_ids != None:
                key_ids = slot(sbuf.key_ids, step.chunk)[0 : rows.size, held.start : held.stop]
                keeps.append(same_segment(row_ids, key_ids))
            column = step.offsets[strip] + keys.start - step.starts[strip]
            scores = slot(sbuf.scores, turn)[0 : rows.size, column : column + keys.size]
            row_max = maxima[:, strip, index : index + 1]
            products = _multiply(hbm, sbuf, q, k[:, :, held.start : held.stop], rows, keys, plan)
            if _is_plain(hbm, plan) or not (_has_options(hbm, plan) or _is_cut(rows, keys, plan)):
                scale_with_max(scores, products, plan.scale, row_max)
            else:
                bias = None if hbm.bias == None else _load_piece(hbm.bias, job, head, rows, keys)
                _apply_options(scores, products, bias, sbuf.zero, plan)
                hide_outside_band(scores, plan.low, plan.high, rows.start, keys.start, HIDDEN)
                _hide_with_max(scores, keeps, row_max)
    return maxima


def find_shifts(sbuf: Buffers, step: Step, maxima: nl.NkiTensor, resumes: bool) -> None:
    """Update the lanes' shifts. If they had one, the maxima's spare column keeps its maximum."""
    shift = slot(sbuf.shifts, step.job)[0 : step.rows, step.lane : step.lane + len(step.starts)]
    if resumes:
        nisa.activation(dst=maxima[:, :, maxima.shape[2] - 1], op=nl.copy, data=shift, scale=-1.0)
    nisa.tensor_reduce(dst=shift, op=nl.maximum, data=maxima, axis=2, negate=True)


def _multiply(
    hbm: Tensors,
    sbuf: Buffers,
    q: nl.NkiTensor,
    k: nl.NkiTensor,
    rows: Span,
    keys: Span,
    plan: ForwardPlan,
) -> nl.NkiTensor:
    """q . k in PSUM. Plain scores get their band here, from the tensor engine's spare time."""
    products = nl.ndarray((rows.size, plan.piece), dtype=nl.float32, buffer=nl.psum)
    for bank in spans(0, keys.size, BANK):
        bank_psum = products[:, bank.start : bank.stop]
        block_matmul(bank_psum, q, k[:, :, bank.start : bank.stop], hbm.q.shape[3])
        if _is_plain(hbm, plan):
            corner = keys.start + bank.start
            add_band(bank_psum, sbuf.edges, plan.low, plan.high, rows.start, corner)
    return products[:, 0 : keys.size]


def _apply_options(
    scores: nl.NkiTensor,
    products: nl.NkiTensor,
    bias: nl.NkiTensor | None,
    zero: nl.NkiTensor,
    plan: ForwardPlan,
) -> None:
    """scores = softcap(scale * products) + bias."""
    source, factor = products, plan.scale
    if plan.softcap > 0:
        squash(scores, products, plan.scale, plan.softcap, zero[0 : scores.shape[0], :])
        source, factor = scores, plan.softcap
    if bias != None:
        add_bias(scores, source, factor, bias)
    else:
        nisa.activation(dst=scores, op=nl.copy, data=source, scale=factor)


def _hide_with_max(scores: nl.NkiTensor, keeps: list[nl.NkiTensor], row_max: nl.NkiTensor) -> None:
    """Hide the scores where any of `keeps` is 0, and find each row's maximum of the rest."""
    if len(keeps) == 0:
        nisa.tensor_reduce(dst=row_max, op=nl.maximum, data=scores, axis=1)
    else:
        for index in range(1, len(keeps)):
            hide_masked(scores, keeps[index], HIDDEN)
        nisa.select_reduce(
            dst=scores,
            predicate=keeps[0],
            on_true=scores,
            on_false=HIDDEN,
            reduce_res=row_max,
            reduce_cmd=nisa.reduce_cmd.reset_reduce,
        )


def _has_options(hbm: Tensors, plan: ForwardPlan) -> bool:
    return plan.softcap > 0 or hbm.bias != None or hbm.mask != None or hbm.q_ids != None


def _is_plain(hbm: Tensors, plan: ForwardPlan) -> bool:
    """Whether scaling is all that scores need, once `add_band` has done its part."""
    is_sparse = has_empty_rows(plan.low, plan.high, hbm.q.shape[2], hbm.k.shape[2])
    return not (_has_options(hbm, plan) or is_sparse or abs(plan.scale) < 1e-30)


def _is_cut(rows: Span, keys: Span, plan: ForwardPlan) -> bool:
    left = cut_on_left(plan.low, rows.stop, keys.start, keys.stop)
    right = cut_on_right(plan.high, rows.start, keys.start, keys.stop)
    return left[0] < left[1] or right[0] < right[1]


def _load_piece(source: nl.NkiTensor, job: Box, head: int, rows: Span, keys: Span) -> nl.NkiTensor:
    head = job.head + head
    return load_broadcast(source, job.batch, head, rows.start, rows.size, keys.start, keys.size)


def _even_pieces(start: int, stop: int, widest: int) -> list[Span]:
    """The fewest pieces, and of about one width: a short one would let the vector engine idle."""
    tiles = ceil_div(stop - start, TILE)
    return spans(start, stop, ceil_div(tiles, ceil_div(stop - start, widest)) * TILE)
