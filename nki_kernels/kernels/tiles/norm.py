"""The arithmetic of RMSNorm on tiles of (partitions, rows, width), in float32.

    weight = offset_weight(weight, offset)
    inverse = inverse_rms(sum_squares(x), columns, eps)
    scale_rows(dst, x, inverse, weight)

A row that lies in several tiles adds up their `sum_squares` first.
"""

from __future__ import annotations

import math

import nki.isa as nisa
import nki.language as nl

from .blocks import new_tile

# The scalar engine's rsqrt holds from 2^-87 to 2^97.
LEAST_EPS, LARGEST_MEAN = 2.0**-87, 2.0**97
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


def sum_squares(x: nl.NkiTensor, engine: str = "scalar") -> nl.NkiTensor:
    """Of each row, as (partitions, rows). Wide rows take only the "scalar" or "vector" engine."""
    squares, sums = new_tile(x.shape), new_tile(x.shape[:2])
    if x.shape[1] > 1 and x.shape[2] < SUMMED_ALONE:
        nisa.activation(dst=squares, op=nl.square, data=x)
        nisa.tensor_reduce(dst=sums, op=nl.add, data=squares, axis=2)
        return sums
    for row in range(x.shape[1]):
        if engine == "vector":
            dot(sums[:, row : row + 1], x[:, row], x[:, row])
            continue
        nisa.activation(
            dst=squares[:, row],
            op=nl.square,
            data=x[:, row],
            reduce_op=nl.add,
            reduce_res=sums[:, row : row + 1],
            reduce_cmd=nisa.reduce_cmd.reset_reduce,
        )
    return sums


def dot(dst: nl.NkiTensor, first: nl.NkiTensor, second: nl.NkiTensor) -> None:
    """The sum of each partition's products, in one pass of the vector engine."""
    terms, summed = new_tile(first.shape), {"reduce_op": nl.add, "reduce_res": dst}
    nisa.scalar_tensor_tensor(terms, first, nl.multiply, 1.0, nl.multiply, second, **summed)


def side_product(first: nl.NkiTensor, second: nl.NkiTensor) -> nl.NkiTensor:
    """In float32, by GpSimd, which leaves the faster engines free."""
    product = new_tile(first.shape)
    nisa.tensor_tensor(product, first, second, op=nl.multiply, engine=nisa.engine.gpsimd)
    return product


def inverse_rms(sums: nl.NkiTensor, columns: int, eps: float) -> nl.NkiTensor:
    """1 / sqrt(sums / columns + eps). Past the range of rsqrt it is NaN, and not just any value."""
    mean, inverse, gain = new_tile(sums.shape), new_tile(sums.shape), OVERFLOWS_PAST_RANGE
    floor = gain * max(eps, LEAST_EPS) if eps < LARGEST_MEAN else math.inf
    nisa.tensor_scalar(mean, sums, nl.multiply, gain / columns, op1=nl.add, operand1=floor)
    nisa.scalar_tensor_tensor(mean, mean, nl.multiply, 0.0, nl.add, mean)  # Infinity becomes NaN.
    nisa.activation(dst=inverse, op=nl.rsqrt, data=mean, scale=1 / gain)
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


def scale_and_add(
    dst: nl.NkiTensor, x: nl.NkiTensor, factors: nl.NkiTensor, term: nl.NkiTensor | None = None
) -> None:
    """dst = x * factors + term, with a factor for each row, rounded once."""
    _, rows, width = x.shape
    if rows > 1 and width < SCALED_ALONE:
        scaled = dst if term is None else new_tile(x.shape)
        nisa.tensor_tensor(scaled, x, factors.expand_dim(2).broadcast(2, width), op=nl.multiply)
        if term is not None:
            nisa.tensor_tensor(dst=dst, data1=scaled, data2=term, op=nl.add)
        return
    for row in range(rows):
        scaling = (dst[:, row], x[:, row], nl.multiply, factors[:, row : row + 1])
        if term is None:
            nisa.tensor_scalar(*scaling, engine=nisa.engine.vector)
        else:
            nisa.scalar_tensor_tensor(*scaling, nl.add, term[:, row])


def scaled_product(
    dst: nl.NkiTensor, x: nl.NkiTensor, factor: nl.NkiTensor | float, other: nl.NkiTensor
) -> None:
    """dst = x * factor * other, with a factor for each partition."""
    nisa.scalar_tensor_tensor(
        dst=dst, data=x, op0=nl.multiply, operand0=factor, op1=nl.multiply, operand1=other
    )
