"""Flash attention, forward: out = softmax(mask(scores of q @ k.T + bias)) @ v.

Queries lie on the partitions and stay on chip while keys and values stream past:

    for each block of queries:                   # of all the heads that share a key head
        for each block of keys that it sees:
            for each step of their scores:       # 128 queries by up to thousands of keys
                q @ k.T, scaled, with its row maxima           tensor, vector
                p = exp and its row sums, then a transpose     scalar, DMA
                p @ v, added to the output                     tensor

The loops are flattened into one list of steps, and the three stages work on different steps at
once: the scores of step t, exp of t - 1, and p @ v of t - lag. Steps are wide because the online
softmax's bookkeeping, paid once a step, competes with the scores for the vector engine.
"""

from __future__ import annotations

import nki
import nki.language as nl

from ..tiles import TILE, can_dma_transpose, share
from .forward_memory import Memory, Operands
from .forward_schedule import Step, schedule
from .forward_scores import finish_scores, score_piece, start_scores
from .forward_weights import exp_strip, multiply_values, transpose_p, update_row_sums
from .records import ForwardLaunch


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
    launch: ForwardLaunch,
) -> nl.NkiTensor | tuple[nl.NkiTensor, nl.NkiTensor]:
    """The output, and the rows' statistics if the launch asks for them."""
    memory = Memory(Operands(q, k, v, bias, mask, q_ids, k_ids, sinks), launch)
    q_blocks, kv_blocks, steps = schedule(q.shape, k.shape, sinks is not None, launch)
    if steps:
        memory.begin(q_blocks, kv_blocks)
    for tick in range(len(steps) + launch.lag):
        lags = (0, 1, 2, launch.lag)
        due = [steps[tick - lag] if 0 <= tick - lag < len(steps) else None for lag in lags]
        memory.prefetch(due[0], due[3])
        _run_stages(memory, *due)
        if due[3] and due[3].closes_queries:
            memory.store_results(due[3].queries)
    return (memory.out, memory.lse) if launch.statistics else memory.out


def _run_stages(
    memory: Memory, qk: Step | None, exp: Step | None, flip: Step | None, pv: Step | None
) -> None:
    """Advance each stage by a step. They take turns, a piece's worth at a time.

    Engines run in program order, so a long run of one stage would starve the others, and any pause
    would halve the tensor engine's rate. Only on trn1 is the transpose a stage of its own.
    """
    if pv:
        update_row_sums(memory, pv)
    pieces = qk.pieces(memory.launch.piece) if qk else []
    if qk:
        start_scores(memory, qk)
    turns = max(len(pieces), 1)
    for turn in range(turns):
        if qk:
            score_piece(memory, qk, *pieces[turn])
        if exp:
            for strip in exp.strips[share(len(exp.strips), turns, turn).slice]:
                exp_strip(memory, exp, strip)
        if flip and not can_dma_transpose(memory.hbm.q.dtype):
            transpose_p(memory, flip, share(flip.width // TILE, turns, turn))
        if pv:
            multiply_values(memory, pv, share(pv.width // TILE, turns, turn))
    if qk:
        finish_scores(memory, qk)
