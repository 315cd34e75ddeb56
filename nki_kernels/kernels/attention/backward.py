"""Flash attention, backward. With p = exp(score - lse) and delta = sum(d_out * out):

    dv = p.T @ d_out        ds = p * (d_out @ v.T - delta)
    dk = scale * ds.T @ q   dq = scale * ds @ k

    for each chunk of a key head's query blocks:      # stays on chip, with dq in float32
        for each block of keys that the chunk sees:   # a visit: dk and dv gather in PSUM
            for each query block that sees it:        # a step
                p, ds, and their three products
            add dk and dv to their float32 totals, which wait in HBM for the next chunk

The nest is flattened into one list of steps, and the pipeline runs across all its seams:

    step n + 2   load new keys and queries
    step n + 1   load the bias and mask; find delta for new queries
    step n       p, and a strip behind it ds; then the transpose of ds
    step n - 1   dv and dk, between those strips, while the other engines work on them
    step n - 2   dq, now that the transpose has arrived; store dk and dv
    step n - 3   store dq

Every sum has one owner and one order, so the results repeat bit for bit.
"""

from __future__ import annotations

import nki
import nki.language as nl

from ..tiles import TILE, ceil_div
from .backward_bias import add_to_bias, clear_bias_gradient, new_bias_gradient
from .backward_keys import add_visit, clean_keys, join_cores, load_keys, load_totals, store_totals
from .backward_queries import find_row_terms, load_queries, load_row_terms
from .backward_records import BackwardPlan, Operands, Results
from .backward_schedule import Rows, Step, Visit, schedule, strips_of
from .backward_step import (
    add_to_keys,
    add_to_queries,
    cap_scores,
    differentiate,
    load_scores,
    turn_scores,
    weigh,
)
from .backward_sums import store_turned, store_zeros


@nki.jit
def attention_backward_kernel(
    q: nl.NkiTensor,
    k: nl.NkiTensor,
    v: nl.NkiTensor,
    out: nl.NkiTensor,
    lse: nl.NkiTensor,
    d_out: nl.NkiTensor,
    d_lse: nl.NkiTensor,
    bias: nl.NkiTensor,
    mask: nl.NkiTensor,
    q_ids: nl.NkiTensor,
    k_ids: nl.NkiTensor,
    plan: BackwardPlan,
) -> tuple[nl.NkiTensor, ...]:
    """dq, dk and dv, and the parts of dbias if the plan gives it a dtype."""
    operands = Operands(q, k, v, out, lse, d_out, d_lse, bias, mask, q_ids, k_ids)
    results = _new_results(operands, plan)
    rows, visits, steps, unseen = schedule(q.shape, k.shape, plan)
    if results.dbias != None:
        clear_bias_gradient(results.dbias, operands, rows, plan)
    _run_steps(operands, results, rows, visits, steps, plan)
    for block in rows:
        if block.key_start == block.key_stop:
            store_zeros(_dq_of(results, block), plan.block)
    for visit in unseen:
        store_totals(results, visit, load_totals(results, visit, 0, plan), plan)
    if plan.split_queries:
        join_cores(results, plan)
    if results.dbias != None:
        return results.dq, results.dk, results.dv, results.dbias
    return results.dq, results.dk, results.dv


def _run_steps(
    operands: Operands,
    results: Results,
    rows: list[Rows],
    visits: list[Visit],
    steps: list[Step],
    plan: BackwardPlan,
) -> None:
    """The pipeline. `held` lists what is on chip, by query block, by visit or by step."""
    held = {
        "terms": _slots(len(rows)),
        "queries": _slots(len(rows)),
        "keys": _slots(len(visits)),
        "totals": _slots(len(visits)),
        "strips": _slots(len(steps)),
        "scores": _slots(len(steps)),
    }
    for n in range(-2, len(steps) + 3):
        near, now = _at(steps, n + 1), _at(steps, n)
        _store(results, held, rows, visits, steps, n, plan)
        _load(operands, held, rows, visits, steps, n, plan)
        _run_strips(held, steps, n, plan)
        _add_up(held, visits, steps, n, plan.scale)
        if now.rows >= 0 and results.dbias != None:
            d_scores = held["scores"][n].d_scores
            add_to_bias(results.dbias, operands, d_scores, rows[now.rows], visits[now.visit])
        if near.opens_rows:
            find_row_terms(held["terms"][near.rows], rows[near.rows].size)
        if near.opens_visit and operands.mask != None:
            clean_keys(held["keys"][near.visit], visits[near.visit].size)


def _store(
    results: Results,
    held: dict[str, list],
    rows: list[Rows],
    visits: list[Visit],
    steps: list[Step],
    n: int,
    plan: BackwardPlan,
) -> None:
    """Store what is finished. Only then fetch the next totals, which may be the very same."""
    last, older, oldest = _at(steps, n - 1), _at(steps, n - 2), _at(steps, n - 3)
    totals = held["totals"]
    if oldest.closes_rows:
        store_turned(_dq_of(results, rows[oldest.rows]), held["queries"][oldest.rows].dq_t)
    if older.closes_visit:
        store_totals(results, visits[older.visit], totals[older.visit], plan)
    if last.closes_visit:
        totals[last.visit] = load_totals(results, visits[last.visit], nl.program_id(0), plan)


def _load(
    operands: Operands,
    held: dict[str, list],
    rows: list[Rows],
    visits: list[Visit],
    steps: list[Step],
    n: int,
    plan: BackwardPlan,
) -> None:
    """Load the keys and queries that are new in step n + 2, and the bias and mask of n + 1."""
    far, near = _at(steps, n + 2), _at(steps, n + 1)
    terms, queries, keys = held["terms"], held["queries"], held["keys"]
    strips, scores = held["strips"], held["scores"]
    if far.opens_visit:
        keys[far.visit] = load_keys(operands, visits[far.visit], plan)
    if far.opens_rows:
        terms[far.rows] = load_row_terms(
            operands.out, operands.lse, operands.d_out, operands.d_lse, rows[far.rows]
        )
        queries[far.rows] = load_queries(operands, rows[far.rows], terms[far.rows])
    if near.rows >= 0:
        block, visit = rows[near.rows], visits[near.visit]
        strips[n + 1] = strips_of(block, visit, near.opens_visit, plan)
        scores[n + 1] = load_scores(operands, block, visit, strips[n + 1], plan)


def _run_strips(held: dict[str, list], steps: list[Step], n: int, plan: BackwardPlan) -> None:
    """Find p and ds of step n, and between its strips multiply those of step n - 1."""
    now, last = _at(steps, n), _at(steps, n - 1)
    queries, keys, scores = held["queries"], held["keys"], held["scores"]
    strips = held["strips"][n] if now.rows >= 0 else []
    last_strips = held["strips"][n - 1] if last.rows >= 0 else []
    if len(strips) > 0 and plan.softcap != 0.0:
        cap_scores(scores[n], queries[now.rows], keys[now.visit], strips, plan)
    for turn in range(plan.block // TILE + 1):
        if turn < len(strips):
            weigh(scores[n], queries[now.rows], keys[now.visit], strips[turn], turn, plan)
        if turn > 0 and turn <= len(strips):
            strip = strips[turn - 1]
            differentiate(scores[n], queries[now.rows], keys[now.visit], strip, turn - 1, plan)
        if turn < len(last_strips):
            strip, begins = last_strips[turn], last.opens_visit and turn == 0
            add_to_keys(scores[n - 1], queries[last.rows], keys[last.visit], strip, begins)
    if len(strips) > 0:
        turn_scores(scores[n], strips)


def _add_up(
    held: dict[str, list], visits: list[Visit], steps: list[Step], n: int, scale: float
) -> None:
    """Add to the float32 totals dk and dv of a visit that has ended, and dq of step n - 2."""
    last, older = _at(steps, n - 1), _at(steps, n - 2)
    if last.closes_visit:
        add_visit(held["totals"][last.visit], held["keys"][last.visit], visits[last.visit], scale)
    if older.rows >= 0:
        queries, keys = held["queries"][older.rows], held["keys"][older.visit]
        strips = held["strips"][n - 2]
        add_to_queries(held["scores"][n - 2], queries, keys, strips, scale, older.opens_rows)


def _new_results(operands: Operands, plan: BackwardPlan) -> Results:
    batches, kv_heads, keys, dim = operands.k.shape
    heads, queries, v_dim = operands.out.shape[1], operands.out.shape[2], operands.out.shape[3]
    dk_carry, dv_carry = None, None
    if plan.split_queries or heads // kv_heads * ceil_div(queries, plan.block) > plan.resident:
        cores = 2 if plan.split_queries else 1
        dk_carry = _in_hbm((batches, kv_heads, cores, dim, keys), nl.float32)
        dv_carry = _in_hbm((batches, kv_heads, cores, v_dim, keys), nl.float32)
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


def _dq_of(results: Results, rows: Rows) -> nl.NkiTensor:
    return results.dq[rows.batch, rows.head, rows.start : rows.stop, :]


def _at(steps: list[Step], index: int) -> Step:
    """Step `index`, or one that asks for nothing while the pipeline fills and drains."""
    if index >= 0 and index < len(steps):
        return steps[index]
    return Step(-1, -1, False, False, False, False)


def _slots(count: int) -> list:
    slots: list = []
    for _ in range(count):
        slots.append(None)
    return slots
