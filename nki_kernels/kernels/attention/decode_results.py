"""The end of a block of queries in decode: merging the cores, the sinks, dividing and storing."""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..spans import spans
from ..tiles import copy_tile, new_tile, softmax
from .decode_schedule import MOST_ZEROS
from .decode_steps import Step
from .indices import as_integers, filled
from .records import DecodeLaunch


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

    def store_empty(self, sequences: nl.NkiTensor) -> None:
        """The results of no key, for the sequences in a column. A negative number names none."""
        index, count = as_integers(sequences, nl.int32), sequences.shape[0]
        zeros = filled((count, min(self.out.size // count, MOST_ZEROS)), 0.0, self.out.dtype)
        _store_repeated(self.out, zeros, index)
        if self.form:
            state = filled((count, 1), -softmax.LOWEST), filled((count, 1), 0.0)
            row, rows = softmax.row_statistics(*state, self.form), new_tile(self.statistics.shape)
            copy_tile(rows, row.broadcast(1, rows.shape[1]))
            _store_repeated(self.statistics, rows.flatten_dims(1, 2), index)


def _store_repeated(hbm: nl.NkiTensor, tile: nl.NkiTensor, index: nl.NkiTensor) -> None:
    """Fill each sequence that the index names with its partition of the tile."""
    size = hbm.shape[1] * hbm.shape[2]
    for part in spans(0, size, tile.shape[1]):
        rows = hbm.ap([[size, tile.shape[0]], [1, part.size]], part.start, vector_offset=index)
        nisa.dma_copy(dst=rows, src=tile[:, 0 : part.size], oob_mode=nisa.oob_mode.skip)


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
