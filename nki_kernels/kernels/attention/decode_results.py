"""The end of a block of queries in decode: merging the cores, the sinks, dividing and storing."""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..spans import spans
from ..tiles import new_tile, softmax
from .decode_steps import Step
from .indices import as_integers
from .records import DecodeLaunch

MOST_ZEROS = 4096
"""Of a sequence in one transfer."""


class Results:
    def __init__(self, q: nl.NkiTensor, launch: DecodeLaunch) -> None:
        self.form, rows = launch.statistics, q.shape[:2]
        self.out = nl.ndarray((*rows, launch.cache.v.dim), launch.out_dtype, buffer=nl.shared_hbm)
        self.statistics: nl.NkiTensor = (
            softmax.new_statistics(rows, self.form) if self.form else None
        )

    def finish(self, step: Step) -> None:
        if not step.stores:
            return
        v_dim = self.out.shape[2]
        neg_max = _merge_cores(step) if step.swaps else step.neg_max
        out, row_sum = step.sums[:, 0:v_dim], step.sums[:, v_dim:]
        if step.sinks is not None:
            alpha = softmax.add_sink(neg_max, row_sum, step.sinks)
            nisa.tensor_scalar(dst=out, data=out, op0=nl.multiply, operand0=alpha)
        result, inverse = new_tile(out.shape, self.out.dtype), softmax.inverse_sum(row_sum)
        nisa.tensor_scalar(dst=result, data=out, op0=nl.multiply, operand0=inverse)
        _store(step, self.out, result)
        if self.form:
            _store(step, self.statistics, softmax.row_statistics(neg_max, row_sum, self.form)[:, 0])

    def clear(self, sequences: nl.NkiTensor) -> None:
        """Write zeros for the sequences in a column. A negative number names none."""
        index = as_integers(sequences, nl.int32)
        for hbm in (self.out, self.statistics) if self.form else (self.out,):
            count, size = sequences.shape[0], hbm.shape[1] * hbm.shape[2]
            zeros = new_tile((count, min(size, MOST_ZEROS)), hbm.dtype)
            nisa.memset(dst=zeros, value=0.0)
            for part in spans(0, size, MOST_ZEROS):
                rows = hbm.ap([[size, count], [1, part.size]], part.start, vector_offset=index)
                nisa.dma_copy(dst=rows, src=zeros[:, 0 : part.size], oob_mode=nisa.oob_mode.skip)


def _store(step: Step, hbm: nl.NkiTensor, tile: nl.NkiTensor) -> None:
    oob_mode = nisa.oob_mode.error if step.target is None else nisa.oob_mode.skip
    nisa.dma_copy(dst=step.rows_of(hbm, step.target), src=tile, oob_mode=oob_mode)


def _merge_cores(step: Step) -> nl.NkiTensor:
    """Add the other core's sums to ours, and return the `neg_max` of both."""
    columns, neg_max = step.sums.shape[1], new_tile(step.neg_max.shape)
    their_sums, their_neg_max = step.theirs[:, 0:columns], step.theirs[:, columns:]
    nisa.tensor_tensor(dst=neg_max, data1=step.neg_max, data2=their_neg_max, op=nl.minimum)
    their_alpha = softmax.find_alpha(their_neg_max, neg_max)
    nisa.tensor_scalar(dst=their_sums, data=their_sums, op0=nl.multiply, operand0=their_alpha)
    softmax.accumulate(step.sums, softmax.find_alpha(step.neg_max, neg_max), their_sums)
    return neg_max
