"""Attention of a few new tokens over a KV cache whose lengths are known only at run time.

    out = softmax(mask(cap(scale * q @ k.T))) @ v

The time goes into reading the cache, so the loop keeps the DMA busy and hides the rest behind it.
Each step (see `decode_steps`) is spread over several turns of the loop:

    4 turns early    look its pages up in the table
    2 turns early    work out where its keys lie
    1 turn early     load its keys and values
    its own turn     turn the keys; scores, masks and maxima; clear the unused values
    1 turn late      raise the shift; weights; weights @ values
    2 turns late     add that to its unit's sums; after its last step, swap them between cores
    later            merge them, divide by the total and store the result

Within a turn, the order puts other work between each result and the engine that waits for it.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki
import nki.isa as nisa
import nki.language as nl

from ..pieces import due
from ..tiles import TILE, copy_tile, load_block_transposed, new_block
from ..tiles.softmax import accumulate, add_sink, decay, float_tile, inverse_total, row_statistics
from .decode_cache import (
    Positions,
    clear_unused,
    load_piece,
    load_positions,
    load_turned,
    locate,
    look_up,
    visibility,
)
from .decode_softmax import (
    add_step,
    lane_totals,
    masked_maxima,
    raise_shift,
    score,
    turn_keys,
    weigh,
    weighted_values,
)
from .decode_steps import DecodePlan, Step, core_steps, shares_keys

# A swap between the cores queues behind the loads, which run several steps ahead.
SWAP_LAG = 10


@dataclass
class Loads(nl.NKIObject):
    """What the early turns have made, with an entry for each step so far."""

    pages: list[list[nl.NkiTensor]]
    places: list[nl.NkiTensor]
    keys: list[nl.NkiTensor]
    values: list[nl.NkiTensor]
    queries: list[nl.NkiTensor]
    sinks: list[nl.NkiTensor]


@dataclass
class Partials(nl.NKIObject):
    """Likewise for the later turns. `shifts` and `sums` cover a unit's steps up to that one."""

    seen: list[nl.NkiTensor]
    scores: list[nl.NkiTensor]
    maxima: list[nl.NkiTensor]
    shifts: list[nl.NkiTensor]
    weights: list[nl.NkiTensor]
    totals: list[nl.NkiTensor]
    outputs: list[list[nl.NkiTensor]]
    sums: list[nl.NkiTensor]
    received: list[nl.NkiTensor]


@nki.jit
def decode_kernel(
    q: nl.NkiTensor,
    k_cache: nl.NkiTensor,
    v_cache: nl.NkiTensor,
    lengths: nl.NkiTensor,
    first_keys: nl.NkiTensor,
    table: nl.NkiTensor,
    sinks: nl.NkiTensor,
    plan: DecodePlan,
) -> nl.NkiTensor | tuple[nl.NkiTensor, nl.NkiTensor]:
    """`q`, `sinks` and the results have a row for each token of each head of each sequence.

    `decode_cache` describes the other tensors.
    """
    out, lse = _new_results(q.shape[0], plan)
    steps = core_steps(lengths.shape[1], q.shape[0], plan)
    positions = load_positions(lengths, first_keys, plan)
    ones = _column(1.0)
    loads, made = Loads([], [], [], [], [], []), Partials([], [], [], [], [], [], [], [], [])
    finish_lag = SWAP_LAG if shares_keys(plan) else 3
    for turn in range(-4, len(steps) + finish_lag):
        for i in due(turn + 4, len(steps)):
            loads.pages.append(look_up(steps[i], positions, table, plan))
        for i in due(turn + 1, len(steps)):
            step, place = steps[i], loads.places[i]
            loads.keys.append(_load_keys(k_cache, step, place, plan))
            loads.queries.append(_load_queries(q, step) if step.opens_unit else loads.queries[-1])
            loads.values.append(load_piece(v_cache, step, place, plan))
            loads.sinks.append(_load_sinks(sinks, step))
        for i in due(turn + 2, len(steps)):
            loads.places.append(locate(steps[i], loads.pages[i], positions, k_cache.shape[0], plan))
        _attend(turn, steps, loads, made, positions, ones, plan)
        for i in due(turn - finish_lag, len(steps)):
            if steps[i].closes_unit and steps[i].owner == nl.program_id(0):
                shift, sums, received = made.shifts[i], made.sums[i], made.received[i]
                _finish(out, lse, steps[i], shift, sums, received, loads.sinks[i])
    return (out, lse) if plan.statistics else out


def _attend(
    turn: int,
    steps: list[Step],
    loads: Loads,
    made: Partials,
    positions: Positions,
    ones: nl.NkiTensor,
    plan: DecodePlan,
) -> None:
    """A turn's arithmetic: on its own step, and on the two before."""
    own, late, last = due(turn, len(steps)), due(turn - 1, len(steps)), due(turn - 2, len(steps))
    for i in late:
        old_shift = None if steps[i].opens_unit else made.shifts[i - 1]
        made.shifts.append(raise_shift(made.maxima[i], old_shift))
    for i in own:
        made.seen.append(visibility(steps[i], positions, plan))
        turned = [loads.keys[i]] if plan.dma_turns else turn_keys(loads.keys[i], made.seen[i])
        made.scores.append(score(loads.queries[i], turned, plan))
    for i in late:
        made.weights.append(weigh(made.scores[i], made.shifts[i], loads.values[i].dtype))
    for i in own:
        made.maxima.append(masked_maxima(made.scores[i], made.seen[i]))
    for i in last:
        before, factor = None, None
        if not steps[i].opens_unit:
            before, factor = made.sums[i - 1], decay(made.shifts[i - 1], made.shifts[i])
        made.sums.append(add_step(before, factor, made.outputs[i], made.totals[i], ones))
        swaps = steps[i].closes_unit and shares_keys(plan)
        made.received.append(_swap(made.shifts[i], made.sums[i]) if swaps else None)
    for i in late:
        made.totals.append(lane_totals(made.scores[i]))
        made.outputs.append(weighted_values(made.weights[i], loads.values[i]))
    for i in own:
        clear_unused(loads.values[i], made.seen[i])


def _new_results(rows: int, plan: DecodePlan) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    out = nl.ndarray((rows, plan.v_dim), dtype=plan.out_dtype, buffer=nl.shared_hbm)
    if not plan.statistics:
        return out, None
    return out, nl.ndarray(
        (rows, 1 if plan.statistics == "lse" else 2), dtype=nl.float32, buffer=nl.shared_hbm
    )


def _column(value: float) -> nl.NkiTensor:
    column = float_tile((TILE, 1))
    nisa.memset(dst=column, value=value)
    return column


def _load_keys(
    k_cache: nl.NkiTensor, step: Step, place: nl.NkiTensor, plan: DecodePlan
) -> nl.NkiTensor:
    if plan.dma_turns:
        return load_turned(k_cache, step, plan)
    return load_piece(k_cache, step, place, plan)


def _load_queries(q: nl.NkiTensor, step: Step) -> nl.NkiTensor:
    queries = new_block(q.shape[1], step.rows, q.dtype)
    load_block_transposed(queries, q[step.row : step.row + step.rows, :])
    return queries


def _load_sinks(sinks: nl.NkiTensor, step: Step) -> nl.NkiTensor | None:
    if sinks == None or not step.closes_unit:
        return None
    column = float_tile((step.rows, 1))
    nisa.dma_copy(dst=column, src=sinks[step.row : step.row + step.rows, :])
    return column


def _swap(shift: nl.NkiTensor, sums: nl.NkiTensor) -> nl.NkiTensor:
    """The other core's sums, with its shift in their spare place."""
    last = sums.shape[1] - 1
    copy_tile(sums[:, last : last + 1], shift)
    theirs = float_tile(sums.shape)
    other = 1 - nl.program_id(0)
    nisa.sendrecv(src=sums, dst=theirs, send_to_rank=other, recv_from_rank=other, pipe_id=0)
    return theirs


def _merge(shift: nl.NkiTensor, sums: nl.NkiTensor, theirs: nl.NkiTensor) -> nl.NkiTensor:
    """Add the other core's sums to ours, and return the shift of both."""
    last = sums.shape[1] - 1
    their_shift, their_sums = theirs[:, last : last + 1], theirs[:, 0:last]
    merged = float_tile(shift.shape)
    nisa.tensor_tensor(dst=merged, data1=shift, data2=their_shift, op=nl.minimum)
    their_factor = decay(their_shift, merged)
    nisa.tensor_scalar(dst=their_sums, data=their_sums, op0=nl.multiply, operand0=their_factor)
    accumulate(sums[:, 0:last], decay(shift, merged), their_sums)
    return merged


def _finish(
    out: nl.NkiTensor,
    lse: nl.NkiTensor | None,
    step: Step,
    shift: nl.NkiTensor,
    sums: nl.NkiTensor,
    theirs: nl.NkiTensor | None,
    sinks: nl.NkiTensor | None,
) -> None:
    """Divide a unit's output by its total, and store it."""
    if theirs != None:
        shift = _merge(shift, sums, theirs)
    v_dim = out.shape[1]
    output, total = sums[:, 0:v_dim], sums[:, v_dim : v_dim + 1]
    if sinks != None:
        factor = add_sink(shift, total, sinks)
        nisa.tensor_scalar(dst=output, data=output, op0=nl.multiply, operand0=factor)
    result = nl.ndarray(output.shape, dtype=out.dtype, buffer=nl.sbuf)
    nisa.tensor_scalar(dst=result, data=output, op0=nl.multiply, operand0=inverse_total(total))
    stop = step.row + step.rows
    nisa.dma_copy(dst=out[step.row : stop, :], src=result)
    if lse != None:
        form = "lse" if lse.shape[1] == 1 else "row_stats"
        nisa.dma_copy(dst=lse[step.row : stop, :], src=row_statistics(shift, total, form)[:, 0, :])
