"""The arithmetic of RMSNorm on tiles of (partitions, rows, width), in float32.

    weight = offset_weight(weight, offset)
    inverse = inverse_rms(sum_squares(x), columns, eps)
    scale_rows(dst, x, inverse, weight)

A row that lies in several tiles adds up their `sum_squares` first.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from .blocks import new_tile

# The scalar engine's rsqrt holds from 2^-87 to 2^97.
LEAST_EPS = 2.0**-87
OVERFLOWS_PAST_RANGE = 2.0**31
# From these widths, an instruction for each row costs less than another pass over them all.
SUMMED_ALONE = 512
SCALED_ALONE = 64


def offset_weight(weight: nl.NkiTensor, offset: float) -> nl.NkiTensor:
    """offset + weight, unrounded."""
    if not offset:
        return weight
    result = new_tile(weight.shape)
    nisa.tensor_scalar(dst=result, data=weight, op0=nl.add, operand0=offset)
    return result


def sum_squares(x: nl.NkiTensor) -> nl.NkiTensor:
    """Of each row, as (partitions, rows)."""
    squares, sums = new_tile(x.shape), new_tile(x.shape[:2])
    if x.shape[1] > 1 and x.shape[2] < SUMMED_ALONE:
        nisa.activation(dst=squares, op=nl.square, data=x)
        nisa.tensor_reduce(dst=sums, op=nl.add, data=squares, axis=2)
        return sums
    for row in range(x.shape[1]):
        nisa.activation(
            dst=squares[:, row],
            op=nl.square,
            data=x[:, row],
            reduce_op=nl.add,
            reduce_res=sums[:, row : row + 1],
            reduce_cmd=nisa.reduce_cmd.reset_reduce,
        )
    return sums


def inverse_rms(sums: nl.NkiTensor, columns: int, eps: float) -> nl.NkiTensor:
    """1 / sqrt(sums / columns + eps). Past the range of rsqrt it is NaN, and not just any value."""
    mean, huge, inverse = (new_tile(sums.shape) for _ in range(3))
    nisa.tensor_scalar(
        mean, sums, nl.multiply, 1 / columns, op1=nl.add, operand1=max(eps, LEAST_EPS)
    )
    nisa.tensor_scalar(dst=huge, data=mean, op0=nl.multiply, operand0=OVERFLOWS_PAST_RANGE)
    nisa.scalar_tensor_tensor(
        dst=mean, data=huge, op0=nl.multiply, operand0=0.0, op1=nl.add, operand1=mean
    )
    nisa.activation(dst=inverse, op=nl.rsqrt, data=mean)
    return inverse


def scale_rows(
    dst: nl.NkiTensor, x: nl.NkiTensor, inverse: nl.NkiTensor, weight: nl.NkiTensor
) -> None:
    """dst = x * inverse * weight, rounded once. `weight` is (partitions, width)."""
    _, rows, width = x.shape
    if rows > 1 and width < SCALED_ALONE:
        unit = new_tile(x.shape)
        nisa.tensor_tensor(unit, x, inverse.expand_dim(2).broadcast(2, width), op=nl.multiply)
        nisa.tensor_tensor(dst, unit, weight.expand_dim(1).broadcast(1, rows), op=nl.multiply)
        return
    for row in range(rows):
        scaled_product(dst[:, row], x[:, row], inverse[:, row : row + 1], weight)


def scaled_product(
    dst: nl.NkiTensor, x: nl.NkiTensor, factor: nl.NkiTensor, other: nl.NkiTensor
) -> None:
    """dst = x * factor * other, with a factor for each partition."""
    nisa.scalar_tensor_tensor(
        dst=dst, data=x, op0=nl.multiply, operand0=factor, op1=nl.multiply, operand1=other
    )
