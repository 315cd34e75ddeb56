"""A stack of query blocks on chip in the backward pass, and the numbers that each row needs."""

from __future__ import annotations

import math
from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..tiles import TILE, ceil_div
from ..tiles.softmax import LOWEST, float_tile, inverse_total
from .backward_records import Operands
from .backward_schedule import Rows, batches_to_load, stack_of
from .backward_stacks import loaded, loaded_turned, pieces, turned, zeroed
from .stacks import load_stack

_EXPONENT_BITS = 0x7F800000
# A float32 below twice this has units in the last place of at most 1.
_LAST_EXACT_POWER = 2.0**23
# The most that a unit in the last place of lse counts for in an exponent. Where the weights are
# summed again they may be far from 1, and so a score a unit lower can weigh next to nothing.
_STEP_ALONE = 1.0
_STEP_RENORMALIZED = 16.0
# How far a row's weights may sum from 1 by rounding alone: _SLACK * (|lse| + _SLACK_FLOOR).
# The floor comes to 6e-5, since a chip's exp errs by about 1e-5.
_SLACK = 2.0**-21
_SLACK_FLOOR = 128.0
# The log of the largest total that is divided by, and less that of the smallest.
_WIDEST = 64.0


@dataclass
class Queries(nl.NKIObject):
    """Stacks in SBUF, or None. Those named `_t` have the dim on partitions."""

    q: nl.NkiTensor
    q_t: nl.NkiTensor
    out: nl.NkiTensor
    d_out: nl.NkiTensor
    d_out_t: nl.NkiTensor
    lse: nl.NkiTensor
    d_lse: nl.NkiTensor
    sums: nl.NkiTensor  # from `row_sums_kernel`
    ids: list[nl.NkiTensor]  # a block for each lane
    gain: nl.NkiTensor = None  # a weight is exp(gain * x + shift), for a score of factor * x
    shift: nl.NkiTensor = None
    inverse: nl.NkiTensor = None  # with `sums`: what brings the sum of those weights to 1
    delta: nl.NkiTensor = None  # the weights' mean gradient, under the weights, less d_lse
    totals: nl.NkiTensor = None  # what the steps add to: dq, or the sums


def load_queries(operands: Operands, rows: Rows) -> Queries:
    """Load the stack that begins with `rows`, of whichever operands there are."""
    q, out, d_out = operands.q, operands.out, operands.d_out
    d_lse, sums = operands.d_lse, operands.row_sums
    return Queries(
        lse=_loaded_rows(stack_of(operands.lse, rows)),
        q_t=None if q == None else loaded_turned(stack_of(q, rows)),
        out=None if out == None else loaded(stack_of(out, rows)),
        d_out=None if d_out == None else loaded(stack_of(d_out, rows)),
        d_lse=None if d_lse == None else _loaded_rows(stack_of(d_lse.expand_dim(3), rows)),
        sums=None if sums == None else _loaded_rows(stack_of(sums, rows)),
        d_out_t=None if q == None or d_out == None else loaded_turned(stack_of(d_out, rows)),
        q=None if q == None else loaded(stack_of(q, rows)),
        ids=[] if operands.q_ids == None else _load_ids(operands.q_ids, rows, q.shape[1]),
    )


def prepare_queries(queries: Queries, size: int, factor: float) -> None:
    """Make what isn't loaded. Scores will still have to be multiplied by `factor`."""
    if queries.q_t == None and queries.q != None:
        queries.q_t = turned(queries.q, size)
    if queries.d_out_t == None and queries.d_out != None and queries.q != None:
        queries.d_out_t = turned(queries.d_out, size)
    make_finite(queries)
    widest_step = (
        _STEP_ALONE if queries.sums is None and queries.out != None else _STEP_RENORMALIZED
    )
    is_exact = queries.inverse is not None
    queries.gain, queries.shift = _exponent_terms(queries.lse, factor, widest_step, is_exact)
    if queries.out != None:
        find_delta(queries, size)


def make_finite(queries: Queries) -> None:
    """A row with no key has an lse of -inf, which would make NaN of a score of -inf."""
    if queries.lse.shape[3] == 2:
        queries.inverse = inverse_total(queries.lse[:, :, :, 1:2])
        queries.lse = queries.lse[:, :, :, 0:1]
    nisa.tensor_scalar(dst=queries.lse, data=queries.lse, op0=nl.maximum, operand0=LOWEST)


def sink_weights(queries: Queries, sink: nl.NkiTensor) -> nl.NkiTensor:
    """exp(sink - lse) for a column that holds the sink, as the keys' weights are made."""
    weights, sink = float_tile(queries.lse.shape), sink[0 : queries.lse.shape[0], :]
    nisa.scalar_tensor_tensor(
        dst=weights,
        data=queries.gain,
        op0=nl.multiply,
        operand0=sink,
        op1=nl.add,
        operand1=queries.shift,
    )
    nisa.activation(dst=weights, op=nl.exp, data=weights)
    return weights


def find_delta(queries: Queries, size: int) -> None:
    """Find `delta`, and given `sums` also `inverse`. `lse` must be finite."""
    delta = new_rows(queries.lse.shape[1], size, 1)
    outs, d_outs = pieces(queries.out, size), pieces(queries.d_out, size)
    deltas = pieces(delta, size)
    for index in range(len(outs)):
        products = float_tile(outs[index].shape)
        nisa.tensor_tensor(dst=products, data1=outs[index], data2=d_outs[index], op=nl.multiply)
        nisa.tensor_reduce(dst=deltas[index], op=nl.add, data=products, axis=3, keepdims=True)
    if queries.sums != None:
        queries.inverse = _use_sums(queries.sums, queries.shift, delta)
    if queries.d_lse != None:
        nisa.tensor_tensor(dst=delta, data1=delta, data2=queries.d_lse, op=nl.subtract)
    queries.delta = delta


def new_rows(heads: int, rows: int, columns: int) -> nl.NkiTensor:
    """A float32 stack of a few numbers a row, zero past a ragged end so that it is used whole."""
    stack = float_tile((min(rows, TILE), heads, ceil_div(rows, TILE), columns))
    return zeroed(stack) if rows > TILE and rows % TILE > 0 else stack


def _loaded_rows(rows_hbm: nl.NkiTensor) -> nl.NkiTensor:
    stack = new_rows(rows_hbm.shape[0], rows_hbm.shape[1], rows_hbm.shape[2])
    load_stack(stack, rows_hbm)
    return stack


def _load_ids(ids_hbm: nl.NkiTensor, rows: Rows, heads: int) -> list[nl.NkiTensor]:
    blocks: list[nl.NkiTensor] = []
    for batch in batches_to_load(ids_hbm, rows, heads):
        if batch < 0:
            blocks.append(blocks[-1])
        else:
            line = ids_hbm[batch : batch + 1, rows.start : rows.stop]
            blocks.append(_loaded_rows(line.expand_dim(2))[:, 0])
    return blocks


def _exponent_terms(
    lse: nl.NkiTensor, factor: float, widest_step: float, is_exact: bool
) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """(c * factor, -c * lse), where c is 1 unless a unit in the last place of lse is over 1.

    There c is the inverse of that unit. A huge score that the two passes round differently then
    changes its weight by a small factor and doesn't overflow exp, at no cost for each score.
    """
    c, gain, shift = float_tile(lse.shape), float_tile(lse.shape), float_tile(lse.shape)
    if is_exact:
        nisa.memset(dst=gain, value=factor, engine=nisa.engine.gpsimd)
        nisa.tensor_scalar(dst=shift, data=lse, op0=nl.multiply, operand0=-1.0)
        return gain, shift
    # Flipping the bits of the exponent e, and dropping the others, gives 2 ** (1 - e).
    nisa.tensor_scalar(
        dst=c.view(nl.int32),
        data=lse.view(nl.int32),
        op0=nl.bitwise_and,
        operand0=_EXPONENT_BITS,
        op1=nl.bitwise_xor,
        operand1=_EXPONENT_BITS,
        engine=nisa.engine.vector,
    )
    half = widest_step * _LAST_EXACT_POWER / 2
    nisa.tensor_scalar(
        dst=c, data=c, op0=nl.minimum, operand0=1 / half, op1=nl.multiply, operand1=half
    )
    nisa.activation(dst=gain, op=nl.copy, data=c, scale=factor)
    nisa.scalar_tensor_tensor(
        dst=shift, data=lse, op0=nl.multiply, operand0=-1.0, op1=nl.multiply, operand1=c
    )
    return gain, shift


def _use_sums(sums: nl.NkiTensor, shift: nl.NkiTensor, delta: nl.NkiTensor) -> nl.NkiTensor:
    """1 / total for rows that are whole, else 1. Their `delta` is replaced if `sums` has one.

    A total that the rounding of lse can't explain belongs to a slice of the keys, or to no key.
    """
    shape, total = shift.shape, sums[:, :, :, 0:1]
    least, divisor = float_tile(shape), float_tile(shape)
    _magnitude(least, shift)
    nisa.tensor_scalar(
        dst=least,
        data=least,
        op0=nl.add,
        operand0=_SLACK_FLOOR,
        op1=nl.minimum,
        operand1=_WIDEST / _SLACK,
    )
    nisa.activation(dst=least, op=nl.exp, data=least, scale=-_SLACK)
    is_whole = nl.ndarray(shape, dtype=nl.uint8, buffer=nl.sbuf)
    nisa.tensor_tensor(dst=is_whole, data1=total, data2=least, op=nl.greater)
    nisa.scalar_tensor_tensor(
        dst=is_whole,
        data=total,
        op0=nl.less,
        operand0=math.exp(_WIDEST),
        op1=nl.multiply,
        operand1=is_whole,
    )

    nisa.memset(dst=divisor, value=1.0, engine=nisa.engine.vector)
    nisa.tensor_copy_predicated(dst=divisor, src=total, predicate=is_whole)
    inverse = float_tile(shape)
    nisa.reciprocal(dst=inverse, data=divisor)
    if sums.shape[3] > 1:
        mean, weighted = float_tile(shape), sums[:, :, :, 1:2]
        nisa.tensor_tensor(dst=mean, data1=weighted, data2=inverse, op=nl.multiply)
        nisa.tensor_copy_predicated(dst=delta, src=mean, predicate=is_whole)
    return inverse


def _magnitude(dst: nl.NkiTensor, src: nl.NkiTensor) -> None:
    nisa.scalar_tensor_tensor(
        dst=dst, data=src, op0=nl.multiply, operand0=-1.0, op1=nl.maximum, operand1=src
    )
