"""The guard of the forward pass: which rows went wrong without their maximum, and what then.

A weight is 2 ** 24 * exp(score), and a row's totals are its weighted values and their sum. The row
is right if nothing overflowed, and underflow took nothing that matters. That holds if

    the totals' magnitudes add up to at most 2 ** 126, which NaN and infinity don't; and
    the row sum is at least 1, as it would be with the maximum subtracted,
    or every total is 2 ** 32 times what all the keys together can lose. A weight that underflows
    takes its value along, so that counts on no value being above 2 ** 20.

So a row passes if its largest score is between about -60 and 65. A row with no key doesn't,
unless it is known to have none.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import nki.isa as nisa
import nki.language as nl

from ..branches import rarely
from ..spans import TILE, share
from ..tiles import copy_tile, new_accumulator, new_tile
from ..tiles.softmax import LOWEST
from .forward_schedule import Block
from .scores import SMALLEST_NORMAL

AGAIN = "attention computes blocks again"
HEADROOM_BITS = 24
LARGEST = 2.0**126
LARGEST_VALUE = 2.0**20
MANTISSA_BITS, EXPONENT_BIAS = 23, 127


class Guard:
    """Keeps a verdict for each of a few parts of this core's blocks."""

    def __init__(self, blocks: list[Block], parts: int, keys: int) -> None:
        self.parts = [blocks[share(len(blocks), parts, part).slice] for part in range(parts)]
        self.part_of = {block: part for part, some in enumerate(self.parts) for block in some}
        self.smallest = keys * SMALLEST_NORMAL * 2**32
        self.passed = new_tile((TILE, parts))
        nisa.memset(dst=self.passed, value=1.0, engine=nisa.engine.gpsimd)

    def watch(self, values: nl.NkiTensor) -> None:
        """A value that is too large fails every part."""
        largest, magnitudes = new_tile((values.shape[0], 1)), new_tile(values.shape, values.dtype)
        nisa.tensor_scalar_reduce(magnitudes, values, nl.abs, 0.0, nl.maximum, largest)
        passed = self.passed[0 : values.shape[0]]
        each = largest.broadcast(1, passed.shape[1])
        nisa.scalar_tensor_tensor(passed, each, nl.less_equal, LARGEST_VALUE, nl.multiply, passed)

    def measure(self, totals: nl.NkiTensor, sizes: nl.NkiTensor) -> None:
        """Note the least magnitude among each row's totals, and the sum of them all."""
        magnitudes = new_tile(totals.shape)
        nisa.tensor_scalar(magnitudes, totals, nl.abs, 0.0, engine=nisa.engine.vector)
        nisa.tensor_reduce(dst=sizes[:, 0], op=nl.minimum, data=magnitudes, axis=2)
        nisa.tensor_reduce(dst=sizes[:, 1], op=nl.add, data=magnitudes, axis=2)

    def judge(self, block: Block, row_sum: nl.NkiTensor, sizes: nl.NkiTensor) -> None:
        good, worst = new_tile(row_sum.shape), new_tile((TILE, 1))
        nisa.tensor_scalar(dst=good, data=row_sum, op0=nl.greater_equal, operand0=1.0)
        nisa.scalar_tensor_tensor(good, sizes[:, 0], nl.greater_equal, self.smallest, nl.add, good)
        nisa.scalar_tensor_tensor(good, sizes[:, 1], nl.less_equal, LARGEST, nl.multiply, good)
        nisa.tensor_reduce(dst=worst, op=nl.minimum, data=good, axis=(1, 2))
        passed = self.passed[:, nl.ds(self.part_of[block], 1)]
        nisa.tensor_tensor(dst=passed, data1=passed, data2=worst, op=nl.minimum)

    def recompute(self, attend: Callable[[list[Block]], None]) -> None:
        """Call `attend` on each part that failed. Where none did, that takes one branch."""
        failed = self._failed()

        def each_part() -> None:
            for part, blocks in enumerate(self.parts):
                rarely(failed[:, nl.ds(part, 1)], partial(attend, blocks), AGAIN)

        if len(self.parts) == 1:
            each_part()
        else:
            any_failed = new_tile((1, 1), nl.int32)
            nisa.tensor_reduce(dst=any_failed, op=nl.maximum, data=failed, axis=1)
            rarely(any_failed, each_part, AGAIN)

    def _failed(self) -> nl.NkiTensor:
        """A row with 1 or 0 for each part. The cores of a pair must branch alike, so they agree."""
        passed, shape = self.passed, self.passed.shape
        if nl.num_programs(0) == 2:
            other, theirs = 1 - nl.program_id(0), new_tile(shape)
            nisa.sendrecv(passed, theirs, send_to_rank=other, recv_from_rank=other, pipe_id=0)
            nisa.tensor_tensor(dst=theirs, data1=theirs, data2=passed, op=nl.minimum)
            passed = theirs
        ones, count_psum = new_tile((TILE, 1)), new_accumulator(1, shape[1])
        nisa.memset(dst=ones, value=1.0, engine=nisa.engine.gpsimd)
        nisa.nc_matmul(dst=count_psum, stationary=ones, moving=passed)
        failed = new_tile(count_psum.shape, nl.int32)
        nisa.tensor_scalar(dst=failed, data=count_psum, op0=nl.less, operand0=float(TILE))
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
        empty = empty.expand_dim(1).broadcast(1, sums.shape[1])
        nisa.tensor_tensor(dst=sums, data1=sums, data2=empty, op=nl.subtract)
        nisa.scalar_tensor_tensor(neg_max, empty, nl.multiply, -LOWEST, nl.add, neg_max)
    return neg_max, sums
