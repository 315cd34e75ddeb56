"""The forward pass's first stage: a step's scores, in SBUF, and their row maxima.

The vector engine sets the pace, so a plain score passes through it once: one instruction takes a
piece of several banks out of PSUM, scales it and finds its maximum. Each option adds a pass.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..tiles import BANK, Span, block_matmul, ceil_div, slot, span, spans
from ..tiles.softmax import HIDDEN, LOWEST, float_tile, scale_with_max
from .forward_memory import Buffers, Tensors, lane_columns
from .forward_schedule import Box, ForwardPlan, Piece, Step, lane_head, lane_queries
from .geometry import cut_on_left, cut_on_right, has_empty_rows
from .scores import (
    add_band,
    add_bias,
    hide_masked,
    hide_outside_band,
    load_broadcast,
    same_segment,
    squash,
)

# The chip may flush a smaller scale to 0, and 0 * -inf is NaN.
SMALLEST_SCALE = 1e-30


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

    is_plain = _is_plain(hbm, rows, keys, plan)
    products = nl.ndarray((rows.size, keys.size), dtype=nl.float32, buffer=nl.psum)
    for bank in spans(0, keys.size, BANK):
        bank_psum = products[:, bank.start : bank.stop]
        block_matmul(bank_psum, q, k[:, :, bank.start : bank.stop], hbm.q.shape[3])
        if is_plain:
            add_band(
                bank_psum, sbuf.edges, plan.low, plan.high, rows.start, keys.start + bank.start
            )
    if is_plain:
        scale_with_max(scores, products[:, 0 : keys.size], plan.scale, row_max)
        return

    bias = None if hbm.bias == None else _load_piece(hbm.bias, job, head, rows, keys)
    keeps = [] if hbm.mask == None else [_load_piece(hbm.mask, job, head, rows, keys)]
    if hbm.q_ids != None:
        tile = lane // job.heads
        row_ids = slot(sbuf.query_ids, step.job)[0 : rows.size, 0, tile, :]
        key_ids = slot(sbuf.key_ids, step.chunk)[0 : rows.size, held.start : held.stop]
        keeps.append(same_segment(row_ids, key_ids))
    _cap_and_bias(scores, products[:, 0 : keys.size], bias, sbuf.zero, plan)
    hide_outside_band(scores, plan.low, plan.high, rows.start, keys.start, HIDDEN)
    _hide_with_max(scores, keeps, row_max)


def finish_scores(sbuf: Buffers, step: Step) -> None:
    """Update the shifts of the step's lanes. Their old maxima stay in `step.maxima`."""
    shifts = lane_columns(sbuf.shifts, step)
    nisa.tensor_reduce(dst=shifts, op=nl.maximum, data=step.maxima, axis=2, negate=True)


def _is_plain(hbm: Tensors, rows: Span, keys: Span, plan: ForwardPlan) -> bool:
    """Whether scaling is all that a piece needs, once the tensor engine has added the band."""
    if plan.softcap > 0 or hbm.bias != None or hbm.mask != None or hbm.q_ids != None:
        return False
    left = cut_on_left(plan.low, rows.stop, keys.start, keys.stop)
    right = cut_on_right(plan.high, rows.start, keys.start, keys.stop)
    if left[0] == left[1] and right[0] == right[1]:
        return True
    is_sparse = has_empty_rows(
        plan.low + rows.start, plan.high + rows.start, rows.size, hbm.k.shape[2]
    )
    return not is_sparse and abs(plan.scale) >= SMALLEST_SCALE


def _cap_and_bias(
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


def _load_piece(source: nl.NkiTensor, job: Box, head: int, rows: Span, keys: Span) -> nl.NkiTensor:
    head = job.head + head
    return load_broadcast(source, job.batch, head, rows.start, rows.size, keys.start, keys.size)
