"""Softmax over rows whose columns arrive a block at a time.

A row's state is two float32 numbers: `shift`, the negated maximum so far, and `total`, the sum of
exp(score + shift) so far. For each block:

    maxima = new_maxima(rows, pieces)
    scale_with_max(scores, products, scale, maxima[:, i : i + 1])    # for each piece of the block
    shift = next_shift(maxima, old_shift)                            # None for the first block
    block_total = exponentiate(weights, scores, shift)
    factor = decay(old_shift, shift)                                 # not for the first block
    accumulate(total, factor, block_total)
    accumulate(output, factor, weights_times_values)

and at the end `inverse_total` gives what to multiply the output by, and `log_sum_exp` the log of
the denominator. Hidden scores are -inf. The maximum never falls below float32's lowest number, so
a row with every score hidden has a total of 0 and makes no NaN.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

HIDDEN = float("-inf")
LOWEST = -3.4028234663852886e38
# A total is 0, or at least the 1 that the maximum adds. This is safe to invert and take the log of.
SMALLEST_TOTAL = 0.5


def float_tile(shape: tuple[int, ...]) -> nl.NkiTensor:
    """A fresh float32 tile in SBUF."""
    return nl.ndarray(shape, dtype=nl.float32, buffer=nl.sbuf)


def new_maxima(rows: int, pieces: int) -> nl.NkiTensor:
    """A column for the maximum of each piece of a block, and a last one that holds the floor."""
    maxima = float_tile((rows, pieces + 1))
    nisa.memset(dst=maxima, value=LOWEST, engine=nisa.engine.gpsimd)
    return maxima


def scale_with_max(
    dst: nl.NkiTensor, src: nl.NkiTensor, scale: float, row_max: nl.NkiTensor
) -> None:
    """dst = scale * src, and each row's maximum of it, in one pass. `src` may be in PSUM."""
    nisa.tensor_scalar_reduce(
        dst=dst, data=src, op0=nl.multiply, operand0=scale, reduce_op=nl.maximum, reduce_res=row_max
    )


def next_shift(maxima: nl.NkiTensor, old_shift: nl.NkiTensor | None) -> nl.NkiTensor:
    """The (rows, 1) negated maximum of a block's `maxima` and of the blocks before it."""
    shift = float_tile((maxima.shape[0], 1))
    nisa.tensor_reduce(dst=shift, op=nl.maximum, data=maxima, axis=1, negate=True)
    if old_shift != None:
        nisa.tensor_tensor(dst=shift, data1=shift, data2=old_shift, op=nl.minimum)
    return shift


def exponentiate(
    dst: nl.NkiTensor, scores: nl.NkiTensor, shift: nl.NkiTensor, total: nl.NkiTensor | None = None
) -> nl.NkiTensor:
    """dst = exp(scores + shift). Returns each row's sum, in `total` if that is given."""
    if total == None:
        total = float_tile((scores.shape[0], 1))
    exponentiate_part(dst, scores, shift, True, total)
    return total


def exponentiate_part(
    dst: nl.NkiTensor,
    scores: nl.NkiTensor,
    shift: nl.NkiTensor,
    is_first: bool,
    total: nl.NkiTensor | None,
) -> None:
    """`exponentiate` for some columns of a block. Only the last part is given `total`.

    Until then the sums are in the scalar engine's registers, so run the parts back to back.
    """
    nisa.activation(
        dst=dst,
        op=nl.exp,
        data=scores,
        bias=shift,
        reduce_op=nl.add,
        reduce_res=total,
        reduce_cmd=nisa.reduce_cmd.reset_reduce if is_first else nisa.reduce_cmd.reduce,
    )


def decay(old_shift: nl.NkiTensor, shift: nl.NkiTensor) -> nl.NkiTensor:
    """The (rows, 1) factor that brings sums made under `old_shift` under `shift`."""
    factor = float_tile(shift.shape)
    nisa.activation(dst=factor, op=nl.exp, data=old_shift, scale=-1.0, bias=shift)
    return factor


def accumulate(running: nl.NkiTensor, factor: nl.NkiTensor, block: nl.NkiTensor) -> None:
    """running = factor * running + block. `block` may be in PSUM."""
    nisa.scalar_tensor_tensor(
        dst=running, data=running, op0=nl.multiply, operand0=factor, op1=nl.add, operand1=block
    )


def add_sink(shift: nl.NkiTensor, total: nl.NkiTensor, sink: nl.NkiTensor) -> nl.NkiTensor:
    """Count one more score, `sink`, that has no value. All three are (rows, 1) float32.

    Updates `shift` and `total`, and returns the factor by which the output has decayed.
    """
    raised = float_tile(shift.shape)
    nisa.tensor_scalar(
        dst=raised, data=sink, op0=nl.multiply, operand0=-1.0, op1=nl.minimum, operand1=shift
    )
    factor = decay(shift, raised)
    weight = float_tile(shift.shape)
    nisa.activation(dst=weight, op=nl.exp, data=sink, bias=raised)
    accumulate(total, factor, weight)
    nisa.tensor_copy(dst=shift, src=raised, engine=nisa.engine.vector)
    return factor


def inverse_total(total: nl.NkiTensor, may_be_empty: bool = True) -> nl.NkiTensor:
    """1 / total, of any shape. It is finite for an empty row, whose output of 0 stays 0."""
    inverse = float_tile(total.shape)
    nisa.reciprocal(dst=inverse, data=_above_zero(total) if may_be_empty else total)
    return inverse


def log_sum_exp(shift: nl.NkiTensor, total: nl.NkiTensor) -> nl.NkiTensor:
    """log(total) - shift, and -inf for an empty row, for tiles of any one shape.

    The log may cost a switch of activation tables, so gather many rows' states for one call.
    """
    lse = float_tile(total.shape)
    nisa.activation(dst=lse, op=nl.log, data=_above_zero(total))
    nisa.tensor_tensor(dst=lse, data1=lse, data2=shift, op=nl.subtract)
    empty = nl.ndarray(total.shape, dtype=nl.uint8, buffer=nl.sbuf)
    nisa.tensor_scalar(dst=empty, data=total, op0=nl.equal, operand0=0.0)
    nisa.tensor_copy_predicated(dst=lse, src=HIDDEN, predicate=empty)
    return lse


def row_statistics(shift: nl.NkiTensor, total: nl.NkiTensor, form: str) -> nl.NkiTensor:
    """Along a new last axis, the "lse", or the "row_stats": the maximum and the total, apart.

    A partial result needs those, since float32 drops log(total) from an lse of -1e9.
    """
    if form == "lse":
        return log_sum_exp(shift, total).expand_dim(len(total.shape))
    stats = float_tile((*total.shape, 2))
    row_max, row_sum = (stats.select(len(total.shape), index) for index in (0, 1))
    nisa.tensor_scalar(dst=row_max, data=shift, op0=nl.multiply, operand0=-1.0)
    nisa.tensor_copy(dst=row_sum, src=total, engine=nisa.engine.vector)
    return stats


def _above_zero(total: nl.NkiTensor) -> nl.NkiTensor:
    raised = float_tile(total.shape)
    nisa.tensor_scalar(dst=raised, data=total, op0=nl.maximum, operand0=SMALLEST_TOTAL)
    return raised
