"""The guard of the forward pass: which rows went wrong without their maximum, and what then.

A weight is 2 ** 24 * exp(score), and a row's totals are its weighted values and their sum. The row
is right if nothing overflowed, and underflow took nothing that matters. That holds if

    the totals' magnitudes add up to at most 2 ** 126, which NaN and infinity don't; and
    the row sum is at least 1, as it would be with the maximum subtracted,
    or every total is 2 ** 32 times what all the keys together can lose. A weight that underflows
    takes its value along, so that only counts if no value is above 2 ** 20.

So a row passes if its largest score is between about -60 and 65. A row with no key doesn't,
unless it is known to have none.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import nki.isa as nisa
import nki.language as nl

from ..branches import rarely
from ..spans import TILE
from ..tiles import copy_tile, new_accumulator, new_tile
from ..tiles.softmax import LOWEST
from .scores import SMALLEST_NORMAL

AGAIN = "attention computes blocks again"
HEADROOM_BITS = 24
LARGEST = 2.0**126
LARGEST_VALUE = 2.0**20
MANTISSA_BITS, EXPONENT_BIAS = 23, 127


class Guard:
    """Keeps a verdict for each of a few parts of this core's work: the least of its rows' marks.

    A row has 0 if it fails, 1 if it passes as long as values are small, and else 2 or more.
    """

    def __init__(self, parts: int, keys: int) -> None:
        self.smallest = keys * SMALLEST_NORMAL * 2**32
        self.marks, self.has_large = new_tile((TILE, parts)), new_tile((TILE, 1))
        nisa.memset(dst=self.marks, value=2.0, engine=nisa.engine.gpsimd)
        nisa.memset(dst=self.has_large, value=0.0, engine=nisa.engine.gpsimd)

    def watch(self, values: nl.NkiTensor) -> None:
        largest, magnitudes = new_tile((values.shape[0], 1)), new_tile(values.shape, values.dtype)
        nisa.tensor_scalar_reduce(magnitudes, values, nl.abs, 0.0, nl.maximum, largest)
        flag = self.has_large[0 : values.shape[0]]
        nisa.scalar_tensor_tensor(flag, largest, nl.greater, LARGEST_VALUE, nl.maximum, flag)

    def measure(self, totals: nl.NkiTensor, sizes: nl.NkiTensor) -> None:
        """Note the least magnitude among each row's totals, and the sum of them all."""
        magnitudes = new_tile(totals.shape)
        nisa.tensor_scalar(magnitudes, totals, nl.abs, 0.0, engine=nisa.engine.vector)
        nisa.tensor_reduce(dst=sizes[:, 0], op=nl.minimum, data=magnitudes, axis=2)
        nisa.tensor_reduce(dst=sizes[:, 1], op=nl.add, data=magnitudes, axis=2)

    def judge(self, part: int, row_sum: nl.NkiTensor, sizes: nl.NkiTensor) -> None:
        good, worst = new_tile(row_sum.shape), new_tile((TILE, 1))
        nisa.tensor_scalar(good, row_sum, nl.greater_equal, 1.0, op1=nl.multiply, operand1=2.0)
        nisa.scalar_tensor_tensor(good, sizes[:, 0], nl.greater_equal, self.smallest, nl.add, good)
        nisa.scalar_tensor_tensor(good, sizes[:, 1], nl.less_equal, LARGEST, nl.multiply, good)
        nisa.tensor_reduce(dst=worst, op=nl.minimum, data=good, axis=(1, 2))
        marks = self.marks[:, nl.ds(part, 1)]
        nisa.tensor_tensor(dst=marks, data1=marks, data2=worst, op=nl.minimum)

    def recompute(self, parts: Sequence[Callable[[], None]]) -> None:
        """Call each of the parts that failed. Where none did, that takes one branch."""
        failed = self._failed()

        def each_part() -> None:
            for part, attend in enumerate(parts):
                rarely(failed[:, nl.ds(part, 1)], attend, AGAIN)

        if len(parts) == 1:
            each_part()
        else:
            any_failed = new_tile((1, 1), nl.int32)
            nisa.tensor_reduce(dst=any_failed, op=nl.maximum, data=failed, axis=1)
            rarely(any_failed, each_part, AGAIN)

    def _failed(self) -> nl.NkiTensor:
        """A row with 1 or 0 for each part. The cores of a pair must branch alike, so they agree."""
        ones, needed = new_tile((TILE, TILE)), new_tile((TILE, 1))
        nisa.memset(dst=ones, value=1.0, engine=nisa.engine.gpsimd)
        large_psum, below = new_accumulator(TILE, 1), new_tile(self.marks.shape)
        nisa.nc_matmul(dst=large_psum, stationary=ones, moving=self.has_large)
        nisa.tensor_scalar(needed, large_psum, nl.minimum, 1.0, op1=nl.add, operand1=1.0)
        nisa.tensor_scalar(dst=below, data=self.marks, op0=nl.less, operand0=needed)
        if nl.num_programs(0) == 2:
            other, theirs = 1 - nl.program_id(0), new_tile(below.shape)
            nisa.sendrecv(below, theirs, send_to_rank=other, recv_from_rank=other, pipe_id=0)
            nisa.tensor_tensor(dst=theirs, data1=theirs, data2=below, op=nl.maximum)
            below = theirs
        count_psum = new_accumulator(1, below.shape[1])
        nisa.nc_matmul(dst=count_psum, stationary=ones[:, 0:1], moving=below)
        failed = new_tile(count_psum.shape, nl.int32)
        nisa.tensor_scalar(dst=failed, data=count_psum, op0=nl.greater, operand0=0.0)
        return failed


def as_max_and_sum(
    row_sum: nl.NkiTensor, empty: nl.NkiTensor | None
) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """The same denominators as an online softmax's `neg_max` and `row_sum`.

    Their exponents stand in for the maxima. That leaves sums from 1 to 2, within the range of log.
    """
    sums, neg_max = new_tile(row_sum.shape), new_tile(row_sum.shape)
    bits, exponents = sums.view(nl.int32), new_tile(row_sum.shape, nl.int32)
    copy_tile(sums, row_sum)
    nisa.tensor_scalar(dst=exponents, data=bits, op0=nl.right_shift, operand0=MANTISSA_BITS)
    unit = float(EXPONENT_BIAS + HEADROOM_BITS)
    nisa.tensor_scalar(
        neg_max, exponents, nl.subtract, unit, op1=nl.multiply, operand1=-math.log(2)
    )
    mantissa, one = 2**MANTISSA_BITS - 1, EXPONENT_BIAS << MANTISSA_BITS
    nisa.tensor_scalar(bits, bits, nl.bitwise_and, mantissa, op1=nl.bitwise_or, operand1=one)
    if empty is not None:
        empty = empty if empty.shape == sums.shape else empty.broadcast(1, sums.shape[1])
        nisa.tensor_tensor(dst=sums, data1=sums, data2=empty, op=nl.subtract)
        nisa.scalar_tensor_tensor(neg_max, empty, nl.multiply, -LOWEST, nl.add, neg_max)
    return neg_max, sums
