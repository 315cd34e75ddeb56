"""Flash attention, backward. With p = exp(score - lse) and delta = sum(d_out * out):

    dv = p.T @ d_out        ds = p * (d_out @ v.T - delta)
    dk = scale * ds.T @ q   dq = scale * ds @ k

    for each chunk of a key head's query blocks:      # stays on chip, with dq in float32
        for each block of keys that the chunk sees:   # a visit: dk and dv gather in PSUM
            for each query block that sees it:        # a step
                p, ds, and their three products
            add dk and dv to their float32 totals, which wait in HBM for the next chunk

The nest is flattened into one list of steps, and the pipeline runs across all its seams:

    step n + 2   load new keys and queries; earlier, if a stack holds several heads
    step n + 1   load the bias and mask; find delta for new queries
    step n       p, and a strip behind it ds; then the transpose of ds
    step n - 1   dv and dk, between those strips, while the other engines work on them
    step n - 2   dq, now that the transpose has arrived; store dk and dv
    step n - 3   store dq

Every sum has one owner and one order, so the results repeat bit for bit.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki
import nki.language as nl

from ..tiles import TILE, ceil_div
from .backward_bias import add_to_bias, clear_bias_gradient, new_bias_gradient
from .backward_keys import KeyTotals, add_visit, join_cores, load_totals, store_totals, store_unseen
from .backward_pipeline import Pipeline, lead, load_ahead, new_pipeline, prepare_next
from .backward_records import BackwardPlan, Operands, Results
from .backward_schedule import ends_stack, schedule, stack_of, step_at
from .backward_scores import cap_scores, hide, score_factor, score_strip
from .backward_stacks import new_stack, store_turned, store_zeros, zeroed
from .backward_step import (
    Blocks,
    add_to_keys,
    add_to_queries,
    differentiate,
    in_strip,
    new_blocks,
    new_key_sums,
    turn_gradients,
    weigh,
)


@dataclass
class Sums(nl.NKIObject):
    """The gradients under way."""

    blocks: list[Blocks]  # by step
    totals: list[KeyTotals]  # by visit: the lanes of a stack share one
    dk_psum: list[nl.NkiTensor]  # of the latest visit
    dv_psum: list[nl.NkiTensor]


@nki.jit
def attention_backward_kernel(
    q: nl.NkiTensor,
    k: nl.NkiTensor,
    v: nl.NkiTensor,
    out: nl.NkiTensor,
    lse: nl.NkiTensor,
    d_out: nl.NkiTensor,
    d_lse: nl.NkiTensor,
    row_sums: nl.NkiTensor,
    bias: nl.NkiTensor,
    mask: nl.NkiTensor,
    q_ids: nl.NkiTensor,
    k_ids: nl.NkiTensor,
    plan: BackwardPlan,
) -> tuple[nl.NkiTensor, ...]:
    """dq, dk and dv, and the parts of dbias if the plan gives it a dtype."""
    operands = Operands(q, k, v, out, lse, d_out, d_lse, row_sums, bias, mask, q_ids, k_ids)
    results = _new_results(operands, plan)
    rows, visits, steps, unseen = schedule(q.shape, k.shape, plan)
    if results.dbias != None:
        clear_bias_gradient(results.dbias, operands, rows, plan)
    _run_steps(operands, results, new_pipeline(rows, visits, steps), plan)
    for block in rows:
        if block.key_start == block.key_stop and block.lane == 0:
            store_zeros(stack_of(results.dq, block), plan.block)
    for visit in unseen:
        store_unseen(results, visit, plan)
    if plan.split_queries:
        join_cores(results, plan)
    if results.dbias != None:
        return results.dq, results.dk, results.dv, results.dbias
    return results.dq, results.dk, results.dv


def _run_steps(operands: Operands, results: Results, held: Pipeline, plan: BackwardPlan) -> None:
    # exp scales a plain score itself. Any other is scaled first, as `row_sums_kernel` does it.
    is_plain = operands.bias == None and operands.row_sums == None and operands.lse.shape[3] == 1
    sums = Sums([], [], [], [])
    for n in range(-lead(plan), len(held.steps) + 3):
        now = step_at(held.steps, n)
        _store(results, held, sums, n, plan)
        load_ahead(operands, held, n, plan)
        _begin_sums(operands, held, sums, n, plan)
        _run_strips(held, sums, n, None if is_plain else score_factor(plan), plan)
        _add_up(held, sums, n, plan.scale)
        if now.rows >= 0 and results.dbias != None:
            rows, visit = held.rows[now.rows], held.visits[now.visit]
            add_to_bias(results.dbias, operands, sums.blocks[n].d_scores, rows, visit)
        prepare_next(operands, held, n, score_factor(plan) if is_plain else 1.0)


def _store(results: Results, held: Pipeline, sums: Sums, n: int, plan: BackwardPlan) -> None:
    """Store what is finished. Only then fetch the next totals, which may be the very same."""
    last, older = step_at(held.steps, n - 1), step_at(held.steps, n - 2)
    oldest = step_at(held.steps, n - 3)
    if oldest.closes_rows and ends_stack(held.rows[oldest.rows]):
        store_turned(stack_of(results.dq, held.rows[oldest.rows]), held.queries[oldest.rows].totals)
    if older.closes_visit and ends_stack(held.visits[older.visit]):
        store_totals(results, held.visits[older.visit], sums.totals[older.visit], plan)
    if last.closes_visit and held.visits[last.visit].lane == 0:
        sums.totals.append(load_totals(results, held.visits[last.visit], nl.program_id(0), plan))
    elif last.closes_visit:
        sums.totals.append(sums.totals[-1])


def _begin_sums(operands: Operands, held: Pipeline, sums: Sums, n: int, plan: BackwardPlan) -> None:
    """Make room for ds of step n + 1, for dq of step n, and for dk and dv of step n - 1."""
    near, now = step_at(held.steps, n + 1), step_at(held.steps, n)
    last, dim = step_at(held.steps, n - 1), operands.q.shape[3]
    if near.rows >= 0:
        rows, visit = held.rows[near.rows], held.visits[near.visit]
        sums.blocks.append(new_blocks(rows, visit, held.strips[n + 1], operands.q.dtype, plan))
    if now.opens_rows and held.rows[now.rows].lane == 0:
        rows, dtype = held.rows[now.rows], plan.dq_dtype if now.closes_rows else nl.float32
        dq_t = new_stack(rows.lanes, dim, rows.size, dtype)
        is_covered = len(held.strips[n]) * TILE >= rows.size
        held.queries[now.rows].totals = dq_t if is_covered else zeroed(dq_t)
    if last.opens_visit:
        sums.dk_psum = new_key_sums(dim, held.visits[last.visit].size)
        sums.dv_psum = new_key_sums(operands.out.shape[3], held.visits[last.visit].size)


def _run_strips(
    held: Pipeline, sums: Sums, n: int, factor: float | None, plan: BackwardPlan
) -> None:
    """Find p and ds of step n, and between its strips multiply those of step n - 1."""
    now, last = step_at(held.steps, n), step_at(held.steps, n - 1)
    strips = held.strips[n] if now.rows >= 0 else []
    if len(strips) > 0:
        blocks, scores = sums.blocks[n], held.scores[n]
        queries, keys = held.queries[now.rows], held.keys[now.visit]
        if plan.softcap != 0.0:
            cap_scores(scores, queries, keys, strips, plan)
    for turn in range(plan.block // TILE + 1):
        if turn < len(strips):
            strip = strips[turn]
            weigh(blocks, score_strip(scores, queries, keys, strip, turn, factor), queries, strip)
        if turn > 0 and turn <= len(strips):
            strip, tanh = strips[turn - 1], scores.tanh[turn - 1] if plan.softcap != 0.0 else None
            hide(in_strip(blocks.weights, strip), 0.0, scores, queries, keys, strip, turn - 1, plan)
            differentiate(blocks, queries, keys, strip, tanh)
        if last.rows >= 0 and turn < len(held.strips[n - 1]):
            strip, begins = held.strips[n - 1][turn], last.opens_visit and turn == 0
            before, done = held.queries[last.rows], sums.blocks[n - 1]
            add_to_keys(sums.dv_psum, before.d_out, done.weights, strip, begins)
            add_to_keys(sums.dk_psum, before.q, done.d_products, strip, begins)
    if len(strips) > 0:
        turn_gradients(blocks, strips)


def _add_up(held: Pipeline, sums: Sums, n: int, scale: float) -> None:
    """Add to their totals dk and dv of a visit that has ended, and dq of step n - 2."""
    last, older = step_at(held.steps, n - 1), step_at(held.steps, n - 2)
    if last.closes_visit:
        totals, visit = sums.totals[last.visit], held.visits[last.visit]
        add_visit(totals.dv_t, sums.dv_psum, visit, 1.0)
        add_visit(totals.dk_t, sums.dk_psum, visit, scale)
    if older.rows >= 0:
        queries, keys = held.queries[older.rows], held.keys[older.visit]
        strips = held.strips[n - 2]
        add_to_queries(sums.blocks[n - 2], queries, keys, strips, scale, older.opens_rows)


def _new_results(operands: Operands, plan: BackwardPlan) -> Results:
    batches, kv_heads, keys, dim = operands.k.shape
    heads, queries, v_dim = operands.out.shape[1], operands.out.shape[2], operands.out.shape[3]
    dk_carry, dv_carry = None, None
    if plan.split_queries or heads // kv_heads * ceil_div(queries, plan.block) > plan.resident:
        cores = 2 if plan.split_queries else 1
        dk_carry = _in_hbm((cores, batches, kv_heads, dim, keys), nl.float32)
        dv_carry = _in_hbm((cores, batches, kv_heads, v_dim, keys), nl.float32)
    return Results(
        dq=_in_hbm(operands.q.shape, plan.dq_dtype),
        dk=_in_hbm(operands.k.shape, plan.dk_dtype),
        dv=_in_hbm(operands.v.shape, plan.dv_dtype),
        dbias=new_bias_gradient(operands, plan),
        dk_carry=dk_carry,
        dv_carry=dv_carry,
    )


def _in_hbm(shape: tuple[int, ...], dtype: str) -> nl.NkiTensor:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.shared_hbm)
