"""A first pass over the scores, for what the rounding of `lse` and `out` has lost of each row.

With w = exp(score - lse), a row's total is sum(w), and its weighted sum is sum(w * d_out . v).
The backward kernel, which makes the same w, then has p = w / total and delta = weighted / total.
That matters in float32, and under a bias so large that lse has no bits left for the total.
"""

from __future__ import annotations

from dataclasses import replace

import nki
import nki.isa as nisa
import nki.language as nl

from ..tiles import broadcast_row, copy_tile
from ..tiles.softmax import HIDDEN, float_tile
from .backward_pipeline import Pipeline, lead, load_ahead, new_pipeline, prepare_next
from .backward_queries import Queries, load_queries, new_rows, prepare_queries, sink_weights
from .backward_records import BackwardPlan, Operands
from .backward_schedule import Rows, ends_stack, schedule, stack_of, step_at
from .backward_scores import cap_scores, hide, product, rows_of, score_factor, score_strip
from .backward_stacks import zeroed
from .stacks import store_stack


@nki.jit
def row_sums_kernel(
    q: nl.NkiTensor,
    k: nl.NkiTensor,
    v: nl.NkiTensor,
    lse: nl.NkiTensor,
    d_out: nl.NkiTensor,
    sinks: nl.NkiTensor,
    bias: nl.NkiTensor,
    mask: nl.NkiTensor,
    q_ids: nl.NkiTensor,
    k_ids: nl.NkiTensor,
    plan: BackwardPlan,
) -> nl.NkiTensor:
    """Float32 (batch, heads, queries, 2). Without `v` and `d_out`, only the totals: (..., 1)."""
    operands = Operands(q, k, v, None, lse, d_out, None, None, bias, mask, q_ids, k_ids)
    shape = (q.shape[0], q.shape[1], q.shape[2], 1 if v == None else 2)
    sums = nl.ndarray(shape, dtype=nl.float32, buffer=nl.shared_hbm)
    rows, visits, steps, _ = schedule(q.shape, k.shape, plan)
    held = new_pipeline(rows, visits, steps)
    for n in range(-lead(plan), len(steps)):
        now = step_at(steps, n)
        load_ahead(operands, held, n, plan)
        if now.rows >= 0:
            block, queries = rows[now.rows], held.queries[now.rows]
            if now.opens_rows and block.lane == 0:
                queries.totals = zeroed(new_rows(block.lanes, block.size, shape[3]))
            if now.opens_rows and sinks != None:
                _begin_with_sink(queries, sinks, block)
            _add_step(held, n, plan)
            if now.closes_rows and ends_stack(block):
                store_stack(stack_of(sums, block), queries.totals)
        prepare_next(operands, held, n, 1.0)
    for block in rows:
        if block.key_start == block.key_stop:
            alone = replace(block, lane=0, lanes=1)
            queries = load_queries(replace(operands, q=None, d_out=None, q_ids=None), alone)
            prepare_queries(queries, block.size, 1.0)
            queries.totals = zeroed(new_rows(1, block.size, shape[3]))
            if sinks != None:
                _begin_with_sink(queries, sinks, alone)
            store_stack(stack_of(sums, alone), queries.totals)
    return sums


def _begin_with_sink(queries: Queries, sinks_hbm: nl.NkiTensor, rows: Rows) -> None:
    sink = float_tile((queries.lse.shape[0], 1))
    broadcast_row(sink, sinks_hbm[rows.head : rows.head + 1].expand_dim(0))
    total = queries.totals[:, rows.lane, :, 0]
    copy_tile(total, sink_weights(queries, sink)[:, rows.lane, :, 0])


def _add_step(held: Pipeline, n: int, plan: BackwardPlan) -> None:
    step, strips, scores = held.steps[n], held.strips[n], held.scores[n]
    queries, keys = held.queries[step.rows], held.keys[step.visit]
    if plan.softcap != 0.0:
        cap_scores(scores, queries, keys, strips, plan)
    totals = queries.totals[:, strips[0].lane]
    added = zeroed(float_tile(totals.shape))
    for turn in range(len(strips)):
        strip = strips[turn]
        weights = score_strip(scores, queries, keys, strip, turn, score_factor(plan))
        hide(weights, HIDDEN, scores, queries, keys, strip, turn, plan)
        nisa.activation(
            dst=weights,
            op=nl.exp,
            data=weights,
            scale=rows_of(queries.gain, strip),
            bias=rows_of(queries.shift, strip),
            reduce_op=nl.add,
            reduce_res=added[0 : strip.size, strip.index, 0:1],
            reduce_cmd=nisa.reduce_cmd.reset_reduce,
        )
        if keys.v_t != None:
            d_weights_psum = product(queries.d_out_t, keys.v_t, strip, queries.d_out.shape[3])
            nisa.tensor_tensor(dst=weights, data1=d_weights_psum, data2=weights, op=nl.multiply)
            weighted = added[0 : strip.size, strip.index, 1:2]
            nisa.tensor_reduce(dst=weighted, op=nl.add, data=weights, axis=1)
    nisa.tensor_tensor(dst=totals, data1=totals, data2=added, op=nl.add)
