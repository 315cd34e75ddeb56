"""The guard of the forward pass: which rows went wrong without their maximum, and what then.

A weight is 2 ** 24 * exp(score), and a row's totals are its weighted values and their sum. With a
`bound` on the values' magnitudes, which is at least 1, the row is right if

    nothing overflowed: row sum * bound is at most 2 ** 126, which NaN and infinity aren't; and
    underflow took nothing that matters: the row sum is at least 1, as with the maximum subtracted,
    or every total is far above what the keys can lose, each up to 2 ** -126 * bound.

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
MARGIN = 2.0**16
"""What a total must be, as a multiple of its greatest loss."""
MANTISSA_BITS, EXPONENT_BIAS = 23, 127


class Guard:
    """Keeps two numbers a partition for each of a few parts of this core's work."""

    def __init__(self, parts: int, keys: int) -> None:
        self.keys, self.largest_value = keys, filled((TILE, 1), 1 / TILE)
        self.row_sums, self.least_total = filled((TILE, parts), 0.0), filled((TILE, parts), 1.0)

    def watch(self, values: nl.NkiTensor) -> None:
        largest, magnitudes = new_tile((values.shape[0], 1)), new_tile(values.shape, values.dtype)
        nisa.tensor_scalar_reduce(magnitudes, values, nl.abs, 0.0, nl.maximum, largest)
        so_far = self.largest_value[0 : values.shape[0]]
        nisa.tensor_tensor(dst=so_far, data1=so_far, data2=largest, op=nl.maximum)

    def measure(self, totals: nl.NkiTensor, least: nl.NkiTensor) -> None:
        """Note the least magnitude among each row's totals."""
        magnitudes = new_tile(totals.shape)
        nisa.tensor_scalar(magnitudes, totals, nl.abs, 0.0, engine=nisa.engine.vector)
        nisa.tensor_reduce(dst=least, op=nl.minimum, data=magnitudes, axis=3)

    def count(self, part: int, row_sum: nl.NkiTensor, least: nl.NkiTensor) -> None:
        """Take in a block's rows. Their sums are added, since a maximum may pass over a NaN."""
        nisa.scalar_tensor_tensor(least, row_sum, nl.greater_equal, 1.0, nl.maximum, least)
        for kept, op, rows in (
            (self.row_sums, nl.add, row_sum),
            (self.least_total, nl.minimum, least),
        ):
            so_far, block = kept[:, nl.ds(part, 1)], new_tile((TILE, 1))
            nisa.tensor_reduce(dst=block, op=op, data=rows, axis=(1, 2))
            nisa.tensor_tensor(dst=so_far, data1=so_far, data2=block, op=op)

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
        ones, bound_psum = filled((TILE, TILE), 1.0), new_accumulator(TILE, 1)
        nisa.nc_matmul(dst=bound_psum, stationary=ones, moving=self.largest_value)
        bound, needed, good = new_tile((TILE, 1)), new_tile((TILE, 1)), self.row_sums
        copy_tile(bound, bound_psum)
        nisa.tensor_scalar(needed, bound, nl.multiply, MARGIN * self.keys * SMALLEST_NORMAL)
        nisa.tensor_scalar(good, good, nl.multiply, bound, op1=nl.less_equal, operand1=LARGEST)
        nisa.scalar_tensor_tensor(good, self.least_total, nl.greater, needed, nl.multiply, good)
        if nl.num_programs(0) == 2:
            other, theirs = 1 - nl.program_id(0), new_tile(good.shape)
            nisa.sendrecv(good, theirs, send_to_rank=other, recv_from_rank=other, pipe_id=0)
            nisa.tensor_tensor(dst=theirs, data1=theirs, data2=good, op=nl.multiply)
            good = theirs
        count_psum = new_accumulator(1, good.shape[1])
        nisa.nc_matmul(dst=count_psum, stationary=ones[:, 0:1], moving=good)
        failed = new_tile(count_psum.shape, nl.int32)
        nisa.tensor_scalar(dst=failed, data=count_psum, op0=nl.less, operand0=float(TILE))
        return failed


def filled(shape: tuple[int, ...], value: float) -> nl.NkiTensor:
    tile = new_tile(shape)
    nisa.memset(dst=tile, value=value, engine=nisa.engine.gpsimd)
    return tile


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
