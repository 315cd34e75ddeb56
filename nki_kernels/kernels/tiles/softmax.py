"""The online softmax, for rows whose columns arrive a block at a time.

A row's state is two float32 numbers: its maximum so far, kept as `neg_max` since exp can only add
a bias, and `row_sum`, the sum of exp(score - maximum). For each block:

    neg_max = update_max(maxima, old_neg_max)     # from `scale_with_max`; None for the first block
    block_sum = exp_with_sum(p, scores, neg_max)
    alpha = find_alpha(old_neg_max, neg_max)      # not for the first block
    accumulate(row_sum, alpha, block_sum)
    accumulate(output, alpha, p_times_v)

At the end `inverse_sum` gives what to multiply the output by, and `log_sum_exp` the log of the
denominator. Hidden scores are -inf. The maximum never falls below float32's lowest number, so a
row with every score hidden has a sum of 0 and makes no NaN.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from .blocks import copy_tile, new_tile

HIDDEN = float("-inf")
LOWEST = -3.4028234663852886e38
# A row's sum is 0, or at least the 1 that its maximum adds. This is safe to invert, and for log.
SMALLEST_TOTAL = 0.5


def new_maxima(rows: int, pieces: int) -> nl.NkiTensor:
    """A column for the maximum of each piece of a block, and a last one that holds the floor."""
    maxima = new_tile((rows, pieces + 1))
    nisa.memset(dst=maxima, value=LOWEST, engine=nisa.engine.gpsimd)
    return maxima


def scale_with_max(
    dst: nl.NkiTensor, src: nl.NkiTensor, scale: float, row_max: nl.NkiTensor
) -> None:
    """dst = scale * src, and each row's maximum of it, in one pass. `src` may be in PSUM."""
    nisa.tensor_scalar_reduce(
        dst=dst, data=src, op0=nl.multiply, operand0=scale, reduce_op=nl.maximum, reduce_res=row_max
    )


def negated_max(scores: nl.NkiTensor) -> nl.NkiTensor:
    """The `neg_max` of whole rows, which lie along the last axis of a 3-D tile."""
    neg_max = new_tile(scores.shape[:2])
    nisa.tensor_reduce(dst=neg_max, op=nl.maximum, data=scores, axis=2, negate=True)
    nisa.tensor_scalar(dst=neg_max, data=neg_max, op0=nl.minimum, operand0=-LOWEST)
    return neg_max


def update_max(maxima: nl.NkiTensor, old_neg_max: nl.NkiTensor | None) -> nl.NkiTensor:
    """The (rows, 1) `neg_max` of a block's finite `maxima` and of the blocks before it."""
    neg_max = new_tile((maxima.shape[0], 1))
    nisa.tensor_reduce(dst=neg_max, op=nl.maximum, data=maxima, axis=1, negate=True)
    if old_neg_max is not None:
        nisa.tensor_tensor(dst=neg_max, data1=neg_max, data2=old_neg_max, op=nl.minimum)
    return neg_max


def exp_with_sum(
    p: nl.NkiTensor,
    scores: nl.NkiTensor,
    neg_max: nl.NkiTensor,
    row_sum: nl.NkiTensor | None = None,
    scale: nl.NkiTensor | float = 1.0,
) -> nl.NkiTensor:
    """p = exp(scale * scores + neg_max). Returns each row's sum, in `row_sum` if that is given."""
    row_sum = new_tile((scores.shape[0], 1)) if row_sum is None else row_sum
    nisa.activation(
        dst=p,
        op=nl.exp,
        data=scores,
        scale=scale,
        bias=neg_max,
        reduce_op=nl.add,
        reduce_res=row_sum,
        reduce_cmd=nisa.reduce_cmd.reset_reduce,
    )
    return row_sum


def exp_of_many_rows(p: nl.NkiTensor, scores: nl.NkiTensor, neg_max: nl.NkiTensor) -> None:
    """p = exp(scores + neg_max), where a partition holds several rows: all three have one shape."""
    nisa.tensor_tensor(dst=p, data1=scores, data2=neg_max, op=nl.add)
    nisa.activation(dst=p, op=nl.exp, data=p)


def sum_rows(p: nl.NkiTensor) -> nl.NkiTensor:
    """The sums along the last axis of a 3-D tile."""
    row_sum = new_tile(p.shape[:2])
    nisa.tensor_reduce(dst=row_sum, op=nl.add, data=p, axis=2)
    return row_sum


def find_alpha(old_neg_max: nl.NkiTensor, neg_max: nl.NkiTensor) -> nl.NkiTensor:
    """The (rows, 1) factor that brings sums made under the old maximum under the new."""
    alpha = new_tile(neg_max.shape)
    nisa.activation(dst=alpha, op=nl.exp, data=old_neg_max, scale=-1.0, bias=neg_max)
    return alpha


def accumulate(running: nl.NkiTensor, factor: nl.NkiTensor, block: nl.NkiTensor) -> None:
    """running = factor * running + block. `block` may be in PSUM."""
    nisa.scalar_tensor_tensor(
        dst=running, data=running, op0=nl.multiply, operand0=factor, op1=nl.add, operand1=block
    )


def add_sink(shift: nl.NkiTensor, total: nl.NkiTensor, sink: nl.NkiTensor) -> nl.NkiTensor:
    """Count one more score, `sink`, that has no value. All three are (rows, 1) float32.

    Updates `shift` and `total`, a `neg_max` and its `row_sum`, and returns alpha for the output.
    """
    neg_max, p = new_tile(shift.shape), new_tile(shift.shape)
    nisa.tensor_scalar(
        dst=neg_max, data=sink, op0=nl.multiply, operand0=-1.0, op1=nl.minimum, operand1=shift
    )
    alpha = find_alpha(shift, neg_max)
    nisa.activation(dst=p, op=nl.exp, data=sink, bias=neg_max)
    accumulate(total, alpha, p)
    copy_tile(shift, neg_max)
    return alpha


def inverse_sum(row_sum: nl.NkiTensor, may_be_empty: bool = True) -> nl.NkiTensor:
    """1 / row_sum, of any shape. It is finite for an empty row, whose output of 0 stays 0."""
    inverse = new_tile(row_sum.shape)
    nisa.reciprocal(dst=inverse, data=_above_zero(row_sum) if may_be_empty else row_sum)
    return inverse


def log_sum_exp(shift: nl.NkiTensor, total: nl.NkiTensor) -> nl.NkiTensor:
    """The lse of a `neg_max` and its `row_sum`, of any one shape. An empty row's is -inf."""
    lse, is_empty = new_tile(total.shape), new_tile(total.shape, nl.uint8)
    nisa.activation(dst=lse, op=nl.log, data=_above_zero(total))
    nisa.tensor_tensor(dst=lse, data1=lse, data2=shift, op=nl.subtract)
    nisa.tensor_scalar(dst=is_empty, data=total, op0=nl.equal, operand0=0.0)
    nisa.tensor_copy_predicated(dst=lse, src=HIDDEN, predicate=is_empty)
    return lse


def new_statistics(rows: tuple[int, ...], form: str) -> nl.NkiTensor:
    """A result in HBM for `row_statistics`."""
    return nl.ndarray((*rows, 1 if form == "lse" else 2), dtype=nl.float32, buffer=nl.shared_hbm)


def row_statistics(neg_max: nl.NkiTensor, row_sum: nl.NkiTensor, form: str) -> nl.NkiTensor:
    """Along a new last axis, the "lse", or the "row_stats": the maximum and the sum, apart.

    A partial result needs those, since float32 drops log(row_sum) from an lse of -1e9.
    """
    last = len(row_sum.shape)
    if form == "lse":
        return log_sum_exp(neg_max, row_sum).expand_dim(last)
    stats = new_tile((*row_sum.shape, 2))
    nisa.tensor_scalar(dst=stats.select(last, 0), data=neg_max, op0=nl.multiply, operand0=-1.0)
    copy_tile(stats.select(last, 1), row_sum)
    return stats


def _above_zero(row_sum: nl.NkiTensor) -> nl.NkiTensor:
    raised = new_tile(row_sum.shape)
    nisa.tensor_scalar(dst=raised, data=row_sum, op0=nl.maximum, operand0=SMALLEST_TOTAL)
    return raised


# Other names for the same, in which `shift` is a `neg_max` and `total` a `row_sum`.

float_tile = new_tile


def next_shift(maxima: nl.NkiTensor, old_shift: nl.NkiTensor | None) -> nl.NkiTensor:
    return update_max(maxima, old_shift)


def exponentiate(
    dst: nl.NkiTensor, scores: nl.NkiTensor, shift: nl.NkiTensor, total: nl.NkiTensor | None = None
) -> nl.NkiTensor:
    return exp_with_sum(dst, scores, shift, total)


def decay(old_shift: nl.NkiTensor, shift: nl.NkiTensor) -> nl.NkiTensor:
    return find_alpha(old_shift, shift)


def inverse_total(total: nl.NkiTensor, may_be_empty: bool = True) -> nl.NkiTensor:
    return inverse_sum(total, may_be_empty)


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
    command = nisa.reduce_cmd.reset_reduce if is_first else nisa.reduce_cmd.reduce
    nisa.activation(
        dst, nl.exp, scores, bias=shift, reduce_op=nl.add, reduce_res=total, reduce_cmd=command
    )
