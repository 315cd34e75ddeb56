"""The few numbers that each query brings to the backward pass, and their care at huge scores."""

from __future__ import annotations

import math
from typing import Any

import nki.isa as nisa
import nki.language as nl

from ..tiles import new_tile, occupied
from ..tiles.softmax import LOWEST, inverse_sum

EXPONENT_BITS = 0x7F800000
# The most that a unit in the last place of lse counts for in exp. If p is summed again it may be
# far from 1, and so a score that is a unit lower can weigh next to nothing, as it should.
UNIT, RENORMALIZED_UNIT = 1.0, 16.0
# By rounding alone, the log of a row's sum of p may miss 0 by SLACK * (|lse| + SLACK_FLOOR).
# The floor comes to 6e-5, since a chip's exp errs by about 1e-5.
SLACK, SLACK_FLOOR = 2.0**-21, 128.0
# The same for bfloat16's lse, which carries the rounding of the forward pass's weights.
BFLOAT16_FLOOR = 1.25 * 2.0**-8 / SLACK
# No sum whose log is further from 0 is divided by.
WIDEST_LOG = 64.0


class RowTerms:
    """Float32 stacks of one number a row. For a score of factor * x:

    p = exp(gain * x + offset) * inverse, and ds = p * (d_out . v - delta)

    Ordinarily gain is the factor, offset is -lse, and there is no inverse.
    """

    def __init__(self, lse: nl.NkiTensor, factor: float, is_renormalized: bool) -> None:
        self.inverse: nl.NkiTensor = None
        if lse.shape[3] == 2:
            lse, self.inverse = lse[:, :, :, 0:1], inverse_sum(lse[:, :, :, 1:2])
        # A row with no key has an lse of -inf, which would make NaN of a score of -inf.
        nisa.tensor_scalar(dst=lse, data=lse, op0=nl.maximum, operand0=LOWEST)
        self.gain, self.offset = new_tile(lse.shape), new_tile(lse.shape)
        if self.inverse is not None:
            nisa.memset(dst=self.gain, value=factor, engine=nisa.engine.gpsimd)
            nisa.tensor_scalar(dst=self.offset, data=lse, op0=nl.multiply, operand0=-1.0)
            return
        damping = _damping(lse, RENORMALIZED_UNIT if is_renormalized else UNIT)
        nisa.activation(dst=self.gain, op=nl.copy, data=damping, scale=factor)
        _two_steps(self.offset, lse, nl.multiply, -1.0, nl.multiply, damping)

    def find_delta(
        self, delta: nl.NkiTensor, out: nl.NkiTensor, d_out: nl.NkiTensor, rows: int
    ) -> None:
        """delta = sum(d_out * out), for stacks of so many `rows`."""
        self.delta = delta
        for sums, left, right in zip(
            *(occupied(x, rows) for x in (delta, out, d_out)), strict=True
        ):
            products = new_tile(left.shape)
            nisa.tensor_tensor(dst=products, data1=left, data2=right, op=nl.multiply)
            nisa.tensor_reduce(dst=sums, op=nl.add, data=products, axis=3, keepdims=True)

    def correct(
        self, row_sums: nl.NkiTensor | None, d_lse: nl.NkiTensor | None, dtype: str
    ) -> None:
        """Take in the sums of the renormalizing pass, and the gradient of lse."""
        if row_sums is not None:
            shape, row_sum = self.offset.shape, row_sums[:, :, :, 0:1]
            finds_delta = row_sums.shape[3] > 1
            floor = BFLOAT16_FLOOR if finds_delta and dtype == nl.bfloat16 else SLACK_FLOOR
            is_whole = self._is_whole(row_sum, floor)
            divisor, self.inverse = new_tile(shape), new_tile(shape)
            nisa.memset(dst=divisor, value=1.0, engine=nisa.engine.vector)
            nisa.tensor_copy_predicated(dst=divisor, src=row_sum, predicate=is_whole)
            nisa.reciprocal(dst=self.inverse, data=divisor)
            if finds_delta:
                mean, weighted = new_tile(shape), row_sums[:, :, :, 1:2]
                nisa.tensor_tensor(dst=mean, data1=weighted, data2=self.inverse, op=nl.multiply)
                nisa.tensor_copy_predicated(dst=self.delta, src=mean, predicate=is_whole)
        if d_lse is not None:
            nisa.tensor_tensor(dst=self.delta, data1=self.delta, data2=d_lse, op=nl.subtract)

    def exp_of_sink(self, sink: nl.NkiTensor) -> nl.NkiTensor:
        """exp(gain * sink + offset), for a column that holds the sink. The factor must be 1."""
        p, sink = new_tile(self.gain.shape), sink[0 : self.gain.shape[0], :]
        _two_steps(p, self.gain, nl.multiply, sink, nl.add, self.offset)
        nisa.activation(dst=p, op=nl.exp, data=p)
        return p

    def _is_whole(self, row_sum: nl.NkiTensor, floor: float) -> nl.NkiTensor:
        """A sum too small for rounding to explain belongs to a slice of the keys, or to no key."""
        least, is_whole = new_tile(row_sum.shape), new_tile(row_sum.shape, nl.uint8)
        _two_steps(least, self.offset, nl.multiply, -1.0, nl.maximum, self.offset)
        widest, most = WIDEST_LOG / SLACK, math.exp(WIDEST_LOG)
        nisa.tensor_scalar(
            dst=least, data=least, op0=nl.add, operand0=floor, op1=nl.minimum, operand1=widest
        )
        nisa.activation(dst=least, op=nl.exp, data=least, scale=-SLACK)
        nisa.tensor_tensor(dst=is_whole, data1=row_sum, data2=least, op=nl.greater)
        _two_steps(is_whole, row_sum, nl.less, most, nl.multiply, is_whole)
        return is_whole


def _damping(lse: nl.NkiTensor, unit: float) -> nl.NkiTensor:
    """What score - lse is multiplied by: 1, or less, so that lse's last place counts for `unit`.

    A huge score that the two passes round differently then doesn't overflow exp.
    """
    damping = new_tile(lse.shape)
    # Flipping the bits of the exponent e, and dropping the others, gives 2 ** (1 - e).
    nisa.tensor_scalar(
        dst=damping.view(nl.int32),
        data=lse.view(nl.int32),
        op0=nl.bitwise_and,
        operand0=EXPONENT_BITS,
        op1=nl.bitwise_xor,
        operand1=EXPONENT_BITS,
        engine=nisa.engine.vector,
    )
    by = unit * 2.0**22  # The last place is 2 ** (e - 23).
    nisa.tensor_scalar(
        dst=damping, data=damping, op0=nl.minimum, operand0=1 / by, op1=nl.multiply, operand1=by
    )
    return damping


def _two_steps(
    dst: nl.NkiTensor, src: nl.NkiTensor, op0: Any, number: Any, op1: Any, other: nl.NkiTensor
) -> None:
    """dst = op1(op0(src, number), other). The instruction takes only three axes."""
    dst, src, other = (stack[:, :, :, 0] for stack in (dst, src, other))
    nisa.scalar_tensor_tensor(dst, src, op0, number, op1, other)
