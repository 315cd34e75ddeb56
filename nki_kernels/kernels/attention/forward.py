"""Flash attention, forward: out = softmax(mask(softcap(scale * q @ k.T) + bias)) @ v.

Queries lie on the partitions and stay on chip while keys and values stream past:

    for job in blocks of queries:                    # of all the heads that share a key head
        for chunk in the blocks of keys it sees:
            for step in the job's strips of scores:  # up to thousands of keys wide
                score:   q @ k.T, scaled, with its row maxima     tensor, vector
                weigh:   exp and row sums, then a transpose       scalar, DMA
                gather:  weights @ v, added to the output         tensor

The loops are flattened into one list of steps, and the three stages work on different steps at
once: while step t is scored, t - 1 is weighed and t - lag is gathered. Steps are wide because the
online softmax's bookkeeping, paid once a step, competes with the scores for the vector engine.
"""

from __future__ import annotations

import nki
import nki.language as nl

from ..tiles import TILE, can_dma_transpose, share
from .forward_memory import (
    Buffers,
    Tensors,
    load_keys,
    load_queries,
    load_values,
    new_buffers,
    start_softmax,
    store_results,
)
from .forward_schedule import Box, ForwardPlan, Step, list_jobs, list_pieces, list_steps
from .forward_scores import finish_scores, score_piece, start_scores
from .forward_weights import gather_tiles, transpose_tiles, update_totals, weigh_strip


@nki.jit
def attention_kernel(
    q: nl.NkiTensor,
    k: nl.NkiTensor,
    v: nl.NkiTensor,
    bias: nl.NkiTensor | None,
    mask: nl.NkiTensor | None,
    q_ids: nl.NkiTensor | None,
    k_ids: nl.NkiTensor | None,
    sinks: nl.NkiTensor | None,
    plan: ForwardPlan,
) -> nl.NkiTensor | tuple[nl.NkiTensor, nl.NkiTensor]:
    """The output, and the log-sum-exp if the plan asks for it."""
    batch, heads, queries = q.shape[0], q.shape[1], q.shape[2]
    v_dim = v.shape[2] if plan.transpose_v else v.shape[3]
    out = nl.ndarray((batch, heads, queries, v_dim), dtype=plan.out_dtype, buffer=nl.shared_hbm)
    lse = None
    if plan.statistics:
        shape = (batch, heads, queries, 1 if plan.statistics == "lse" else 2)
        lse = nl.ndarray(shape, dtype=nl.float32, buffer=nl.shared_hbm)
    hbm = Tensors(q, k, v, bias, mask, q_ids, k_ids, sinks, out, lse, heads // k.shape[1])
    jobs = list_jobs(q.shape, hbm.group, k.shape[2], plan)
    if len(jobs) > 0:
        chunks, steps = list_steps(jobs, hbm.group, k.shape[2], sinks != None, plan)
        _run_pipeline(hbm, new_buffers(hbm, plan), jobs, chunks, steps, plan)
    if plan.statistics:
        return out, lse
    return out


def _run_pipeline(
    hbm: Tensors,
    sbuf: Buffers,
    jobs: list[Box],
    chunks: list[Box],
    steps: list[Step],
    plan: ForwardPlan,
) -> None:
    load_queries(hbm, sbuf, jobs[0], 0)
    load_keys(hbm, sbuf, chunks[0], 0, plan)
    for tick in range(len(steps) + plan.lag):
        _prefetch(hbm, sbuf, jobs, chunks, steps, tick, plan)
        _run_stages(hbm, sbuf, jobs, chunks, steps, tick, plan)
        if tick >= plan.lag and _changes(steps, tick - plan.lag + 1)[0]:
            store_results(hbm, sbuf, jobs, steps[tick - plan.lag].job, plan)


def _run_stages(
    hbm: Tensors,
    sbuf: Buffers,
    jobs: list[Box],
    chunks: list[Box],
    steps: list[Step],
    tick: int,
    plan: ForwardPlan,
) -> None:
    """Advance each stage by a step. They take turns, a piece's worth at a time.

    Engines run in program order, so a long run of one stage would starve the others, and any pause
    would halve the tensor engine's rate.
    """
    scored, weighed = _step_at(steps, tick), _step_at(steps, tick - 1)
    turned = None if can_dma_transpose(hbm.q.dtype) else _step_at(steps, tick - 2)
    gathered = _step_at(steps, tick - plan.lag)
    if gathered != None:
        update_totals(sbuf, gathered)
    if weighed != None and plan.softcap > 0:
        # All at once, as each change between exp and tanh reloads the scalar engine's table.
        for strip in range(len(weighed.starts)):
            weigh_strip(sbuf, weighed, strip)
        weighed = None
    pieces = []
    if scored != None:
        pieces = list_pieces(scored, plan)
        start_scores(sbuf, scored, plan)
    rounds = max(len(pieces), 1)
    for turn in range(rounds):
        if scored != None:
            job, chunk = jobs[scored.job], chunks[scored.chunk]
            score_piece(hbm, sbuf, job, chunk, scored, pieces[turn], plan)
        if weighed != None:
            strips = share(len(weighed.starts), rounds, turn)
            for strip in range(strips.start, strips.stop):
                weigh_strip(sbuf, weighed, strip)
        if turned != None:
            transpose_tiles(sbuf, turned, share(turned.width // TILE, rounds, turn))
        if gathered != None:
            job, chunk = jobs[gathered.job], chunks[gathered.chunk]
            tiles = share(gathered.width // TILE, rounds, turn)
            gather_tiles(hbm, sbuf, job, chunk, gathered, tiles, plan)
    if scored != None:
        finish_scores(sbuf, scored)


def _prefetch(
    hbm: Tensors,
    sbuf: Buffers,
    jobs: list[Box],
    chunks: list[Box],
    steps: list[Step],
    tick: int,
    plan: ForwardPlan,
) -> None:
    """A stage that starts on a job or a chunk has freed a buffer, so the next one is loaded."""
    scored, gathered = _step_at(steps, tick), _step_at(steps, tick - plan.lag)
    if scored != None:
        new_job, new_chunk = _changes(steps, scored.turn)
        if new_job:
            start_softmax(hbm, sbuf, jobs[scored.job], scored.job)
        if new_job and scored.job + 1 < len(jobs):
            load_queries(hbm, sbuf, jobs[scored.job + 1], scored.job + 1)
        if new_chunk and scored.chunk + 1 < len(chunks):
            load_keys(hbm, sbuf, chunks[scored.chunk + 1], scored.chunk + 1, plan)
    if tick == 0:
        load_values(hbm, sbuf, chunks[0], 0, plan)
    if gathered != None and _changes(steps, gathered.turn)[1] and gathered.chunk + 1 < len(chunks):
        load_values(hbm, sbuf, chunks[gathered.chunk + 1], gathered.chunk + 1, plan)


def _step_at(steps: list[Step], turn: int) -> Step | None:
    return steps[turn] if turn >= 0 and turn < len(steps) else None


def _changes(steps: list[Step], turn: int) -> tuple[bool, bool]:
    """Whether the job, and whether the chunk, changes on the way into this turn."""
    if turn == 0 or turn == len(steps):
        return True, True
    return steps[turn].job != steps[turn - 1].job, steps[turn].chunk != steps[turn - 1].chunk
