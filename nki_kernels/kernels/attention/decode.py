"""Attention of a few new tokens over a KV cache whose lengths are known only at run time.

    out = softmax(mask(cap(scale * q @ k.T))) @ v

The time goes into reading the cache, so the loop keeps the DMA busy and hides the rest behind it.
A turn of it works on four steps (see `decode_steps`):

    step + 3    find its pages
    step + 2    load its keys and values
    step + 1    turn its keys, and clear its unused values
    step        scores, online softmax, weights @ values; after a unit's last step, the result

A unit's state is its `shift` (see `tiles.softmax`) and its `sums`: the output, then the total.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki
import nki.isa as nisa
import nki.language as nl

from ..tiles import TILE, copy_tile, load_block_transposed, new_block
from ..tiles.softmax import accumulate, add_sink, decay, float_tile, inverse_total, log_sum_exp
from .decode_cache import clear_unused, load_piece, load_positions, locate, visibility
from .decode_softmax import add_totals, add_values, raise_shift, score, turn_keys, weigh
from .decode_steps import DecodePlan, Step, core_steps, shares_keys


@dataclass
class Loaded(nl.NKIObject):
    """A step's operands in SBUF. Only the step that opens a unit has `queries` and `sinks`."""

    keys: nl.NkiTensor
    values: nl.NkiTensor
    seen: nl.NkiTensor
    queries: nl.NkiTensor
    sinks: nl.NkiTensor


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
    """`q` is (batch, heads * tokens, dim) and `sinks` (heads * tokens, 1) or None.

    `decode_cache` describes the other tensors.
    """
    batch, rows, _ = q.shape
    out = nl.ndarray((batch, rows, plan.v_dim), dtype=plan.out_dtype, buffer=nl.shared_hbm)
    lse = None
    if plan.return_lse:
        lse = nl.ndarray((batch, rows, 1), dtype=nl.float32, buffer=nl.shared_hbm)
    steps = core_steps(batch, rows, plan)
    positions = load_positions(lengths, first_keys, plan)
    zero, ones = _column(0.0, nl.float32), _column(1.0, nl.float32)

    places, loaded = [], []
    turned, queries, unit_sinks, shift, sums = [], None, None, None, None
    for turn in range(-3, len(steps)):
        if 0 <= turn + 2 and turn + 2 < len(steps):
            step = steps[turn + 2]
            operands = Loaded(
                queries=_load_queries(q, step) if step.opens_unit else None,
                keys=load_piece(k_cache, step, places[turn + 2], plan),
                values=load_piece(v_cache, step, places[turn + 2], plan),
                sinks=_load_sinks(sinks, step) if step.opens_unit and sinks != None else None,
                seen=visibility(step, positions, plan),
            )
            loaded.append(operands)
        if turn + 3 < len(steps):
            places.append(locate(steps[turn + 3], positions, table, k_cache.shape[0], plan))
        if turn >= 0:
            step, operands = steps[turn], loaded[turn]
            if step.opens_unit:
                queries, unit_sinks, shift = operands.queries, operands.sinks, None
                sums = float_tile((step.rows, plan.v_dim + 2))
            scores = score(queries, turned, operands.seen, zero, plan)
            old_shift, shift = shift, raise_shift(scores, shift)
            weights = weigh(scores, shift, q.dtype)
            factor = None if step.opens_unit else decay(old_shift, shift)
            clear_unused(operands.values, operands.seen)
            add_values(sums[:, 0 : plan.v_dim], factor, weights, operands.values)
            add_totals(sums[:, plan.v_dim : plan.v_dim + 1], factor, scores, ones)
            if step.closes_unit:
                _finish(out, lse, step, shift, sums, unit_sinks, plan)
        if 0 <= turn + 1 and turn + 1 < len(steps):
            operands = loaded[turn + 1]
            if nisa.get_nc_version() < nisa.nc_version.gen3:
                clear_unused(operands.keys, operands.seen)  # trn1's transposes spread NaN
            turned = turn_keys(operands.keys)
    return (out, lse) if plan.return_lse else out


def _column(value: float, dtype: str) -> nl.NkiTensor:
    column = nl.ndarray((TILE, 1), dtype=dtype, buffer=nl.sbuf)
    nisa.memset(dst=column, value=value)
    return column


def _load_queries(q: nl.NkiTensor, step: Step) -> nl.NkiTensor:
    queries = new_block(q.shape[2], step.rows, q.dtype)
    load_block_transposed(queries, q[step.sequence, step.row : step.row + step.rows, :])
    return queries


def _load_sinks(sinks: nl.NkiTensor, step: Step) -> nl.NkiTensor:
    column = float_tile((step.rows, 1))
    nisa.dma_copy(dst=column, src=sinks[step.row : step.row + step.rows, :])
    return column


def _merge_cores(shift: nl.NkiTensor, sums: nl.NkiTensor) -> nl.NkiTensor:
    """Add the other core's sums to ours, and return the shift of both."""
    last = sums.shape[1] - 1
    copy_tile(sums[:, last : last + 1], shift)
    theirs = float_tile(sums.shape)
    other = 1 - nl.program_id(0)
    nisa.sendrecv(src=sums, dst=theirs, send_to_rank=other, recv_from_rank=other, pipe_id=0)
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
    sinks: nl.NkiTensor | None,
    plan: DecodePlan,
) -> None:
    """Divide a unit's output by its total, and store it."""
    if shares_keys(plan):
        shift = _merge_cores(shift, sums)
    if step.owner != nl.program_id(0):
        return
    output, total = sums[:, 0 : plan.v_dim], sums[:, plan.v_dim : plan.v_dim + 1]
    if sinks != None:
        factor = add_sink(shift, total, sinks)
        nisa.tensor_scalar(dst=output, data=output, op0=nl.multiply, operand0=factor)
    result = nl.ndarray(output.shape, dtype=plan.out_dtype, buffer=nl.sbuf)
    nisa.tensor_scalar(dst=result, data=output, op0=nl.multiply, operand0=inverse_total(total))
    stop = step.row + step.rows
    nisa.dma_copy(dst=out[step.sequence, step.row : stop, :], src=result)
    if lse != None:
        nisa.dma_copy(dst=lse[step.sequence, step.row : stop, :], src=log_sum_exp(shift, total))
