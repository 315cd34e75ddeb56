"""The forward pass's exact path: an online softmax, which subtracts each row's true maximum.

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

from dataclasses import replace

from ..tiles import TILE, can_dma_transpose, share
from .exact_memory import Memory
from .exact_schedule import Step, schedule
from .exact_scores import finish_scores, score_piece, start_scores
from .exact_weights import exp_strip, multiply_values, transpose_p, update_row_sums
from .forward_tensors import Block, Tensors


def attend_exactly(hbm: Tensors, blocks: list[Block]) -> None:
    """Compute and store the results of these blocks of queries."""
    if not blocks:
        return
    steps = schedule(hbm, [replace(block, index=index) for index, block in enumerate(blocks)])
    memory, launch = Memory(hbm, steps), hbm.launch
    for tick in range(len(steps) + launch.lag):
        lags = (0, 1, 2, launch.lag)
        due = [steps[tick - lag] if 0 <= tick - lag < len(steps) else None for lag in lags]
        memory.prefetch(due[0], due[3])
        _run_stages(memory, *due)
        if due[3] and due[3].closes_queries:
            memory.store_results(due[3].queries)


def _run_stages(
    memory: Memory, qk: Step | None, exp: Step | None, flip: Step | None, pv: Step | None
) -> None:
    """Advance each stage by a step. They take turns, a piece's worth at a time.

    Engines run nearly in program order, so a long run of one stage would starve the others, and a
    pause would halve the tensor engine's rate. Only on trn1 is the transpose a stage of its own.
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
        if flip and not can_dma_transpose(memory.hbm.dtype):
            transpose_p(memory, flip, share(flip.width // TILE, turns, turn))
        if pv:
            multiply_values(memory, pv, share(pv.width // TILE, turns, turn))
    if qk:
        finish_scores(memory, qk)
