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
import nki.isa as nisa
import nki.language as nl

from ..tiles import (
    BANK,
    TILE,
    block_matmul,
    can_dma_transpose,
    ceil_div,
    copy_tile,
    new_accumulator,
    slot,
    spans,
)
from ..tiles.softmax import accumulate, exponentiate, float_tile, inverse_total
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
from .forward_schedule import Box, ForwardPlan, Step, lane_head, list_jobs, list_steps
from .forward_scores import find_shifts, score_step
from .geometry import has_empty_rows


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
    if plan.with_lse:
        lse = nl.ndarray((batch, heads, queries), dtype=nl.float32, buffer=nl.shared_hbm)
    hbm = Tensors(q, k, v, bias, mask, q_ids, k_ids, sinks, out, lse, heads // k.shape[1])
    jobs = list_jobs(q.shape, hbm.group, k.shape[2], plan)
    if len(jobs) > 0:
        chunks, steps = list_steps(jobs, hbm.group, k.shape[2], plan)
        _run_pipeline(hbm, new_buffers(hbm, plan), jobs, chunks, steps, plan)
    if plan.with_lse:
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
    """A stage that starts on a job or chunk has finished with the one before, and so loads the
    next into that buffer."""
    load_queries(hbm, sbuf, jobs[0], 0)
    load_keys(hbm, sbuf, chunks[0], 0)
    load_values(hbm, sbuf, chunks[0], 0, plan)
    maxima, decays = [], []
    for tick in range(len(steps) + plan.lag):
        if tick < len(steps):
            step = steps[tick]
            if tick == 0 or steps[tick - 1].job != step.job:
                start_softmax(hbm, sbuf, jobs[step.job], step.job)
                if step.job + 1 < len(jobs):
                    load_queries(hbm, sbuf, jobs[step.job + 1], step.job + 1)
            if _starts_chunk(steps, tick) and step.chunk + 1 < len(chunks):
                load_keys(hbm, sbuf, chunks[step.chunk + 1], step.chunk + 1)
            maxima.append(
                score_step(hbm, sbuf, jobs[step.job], chunks[step.chunk], step, tick, plan)
            )
        if 1 <= tick and tick <= len(steps):
            decays.append(_weigh(hbm, sbuf, steps[tick - 1], tick - 1, maxima[tick - 1]))
        if tick < len(steps):
            find_shifts(sbuf, steps[tick], maxima[tick], _resumes(hbm, steps[tick]))
        turn = tick - plan.lag
        if turn >= 0:
            step = steps[turn]
            if _starts_chunk(steps, turn) and step.chunk + 1 < len(chunks):
                load_values(hbm, sbuf, chunks[step.chunk + 1], step.chunk + 1, plan)
            _gather(hbm, sbuf, jobs[step.job], chunks[step.chunk], step, turn, decays[turn], plan)
            if turn + 1 == len(steps) or steps[turn + 1].job != step.job:
                store_results(hbm, sbuf, jobs[step.job], step.job)


def _weigh(
    hbm: Tensors, sbuf: Buffers, step: Step, turn: int, maxima: nl.NkiTensor
) -> nl.NkiTensor:
    """Exponentiate and transpose a step. Returns the factor by which each lane's past decays."""
    scores = slot(sbuf.scores, turn)[0 : step.rows, :]
    weights = slot(sbuf.weights, turn)[0 : step.rows, 0 : step.width]
    decays = float_tile((step.rows, len(step.starts)))
    for strip in range(len(step.starts)):
        lane = step.lane + strip
        shift = slot(sbuf.shifts, step.job)[0 : step.rows, lane : lane + 1]
        total = slot(sbuf.totals, step.job)[0 : step.rows, lane : lane + 1]
        start = step.offsets[strip]
        stop = start + step.stops[strip] - step.starts[strip]
        if stop % TILE > 0:
            padding = weights[:, stop : ceil_div(stop, TILE) * TILE]
            nisa.memset(dst=padding, value=0.0, engine=nisa.engine.gpsimd)
        if _resumes(hbm, step):
            added = exponentiate(weights[:, start:stop], scores[:, start:stop], shift)
            decay, old_max = decays[:, strip : strip + 1], maxima[:, strip, maxima.shape[2] - 1]
            nisa.activation(dst=decay, op=nl.exp, data=old_max, bias=shift)
            nisa.activation(dst=total, op=nl.copy, data=total, scale=decay, bias=added)
        else:
            exponentiate(weights[:, start:stop], scores[:, start:stop], shift, total)
    _transpose(slot(sbuf.turned, turn)[:, 0 : step.width // TILE, 0 : step.rows], weights)
    return decays


def _transpose(turned: nl.NkiTensor, weights: nl.NkiTensor) -> None:
    """Turn (rows, tiles * 128) into (128, tiles, rows)."""
    rows, tiles = weights.shape[0], turned.shape[1]
    if can_dma_transpose(weights.dtype):
        nisa.dma_transpose(dst=turned, src=weights.reshape_dim(1, (tiles, TILE)), axes=(2, 1, 0))
    else:
        for bank in spans(0, tiles, BANK // TILE):
            turned_psum = nl.ndarray((TILE, bank.size, rows), dtype=nl.float32, buffer=nl.psum)
            for tile in range(bank.start, bank.stop):
                nisa.nc_transpose(
                    dst=turned_psum[:, tile - bank.start, :],
                    data=weights[:, tile * TILE : (tile + 1) * TILE],
                    engine=nisa.engine.tensor,
                )
            copy_tile(turned[:, bank.start : bank.stop, :], turned_psum, "scalar")


def _gather(
    hbm: Tensors,
    sbuf: Buffers,
    job: Box,
    chunk: Box,
    step: Step,
    turn: int,
    decays: nl.NkiTensor,
    plan: ForwardPlan,
) -> None:
    """Add weights @ v to each lane's sum. After a lane's last strip, divide by its total."""
    rows, strips = step.rows, len(step.starts)
    inverses = None
    if step.closes:
        totals = slot(sbuf.totals, step.job)[0:rows, step.lane : step.lane + strips]
        inverses = inverse_total(totals, _may_have_empty_rows(hbm, plan))
    for strip in range(strips):
        head, tile = lane_head(job, step.lane + strip), (step.lane + strip) // job.heads
        first_key = step.starts[strip] - chunk.start
        weights = slot(sbuf.turned, turn)[:, step.offsets[strip] // TILE :, 0:rows]
        values = slot(sbuf.values, step.chunk)[:, head // hbm.group, first_key // TILE :, :]
        result = new_accumulator(rows, values.shape[2])
        block_matmul(result, weights, values, step.stops[strip] - step.starts[strip])
        if not step.opens:
            accumulate(sbuf.sums[0][0:rows, head, tile, :], decays[:, strip : strip + 1], result)
            result = sbuf.sums[0][0:rows, head, tile, :]
        if inverses != None:
            output = slot(sbuf.outputs, step.job)[0:rows, head, tile, :]
            nisa.activation(
                dst=output, op=nl.copy, data=result, scale=inverses[:, strip : strip + 1]
            )
        elif step.opens:
            copy_tile(sbuf.sums[0][0:rows, head, tile, :], result, "scalar")


def _starts_chunk(steps: list[Step], turn: int) -> bool:
    return turn == 0 or steps[turn - 1].chunk != steps[turn].chunk


def _resumes(hbm: Tensors, step: Step) -> bool:
    """Whether the step's lanes have seen scores before. A sink counts as one."""
    return not step.opens or hbm.sinks != None


def _may_have_empty_rows(hbm: Tensors, plan: ForwardPlan) -> bool:
    is_masked = hbm.bias != None or hbm.mask != None or hbm.q_ids != None
    return is_masked or has_empty_rows(plan.low, plan.high, hbm.q.shape[2], hbm.k.shape[2])
