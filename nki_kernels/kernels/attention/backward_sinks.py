"""The gradient of the sinks: dsinks[h] = -sum over batch and queries of exp(sink - lse) * delta.

It needs no key, so it is a kernel of its own, and one pass over `out` and `d_out`.
"""

from __future__ import annotations

import nki
import nki.isa as nisa
import nki.language as nl

from ..tiles import BANK, TILE, broadcast_row, copy_tile, core_share, new_accumulator, spans
from ..tiles.softmax import float_tile
from .backward_queries import Queries, load_queries, prepare_queries, sink_weights
from .backward_records import Operands
from .backward_schedule import Rows
from .backward_stacks import new_stack, pieces, zeroed


@nki.jit
def sinks_gradient_kernel(
    out: nl.NkiTensor,
    lse: nl.NkiTensor,
    d_out: nl.NkiTensor,
    d_lse: nl.NkiTensor,
    row_sums: nl.NkiTensor,
    sinks: nl.NkiTensor,
    dtype: str,
) -> nl.NkiTensor:
    """dsinks as (heads, 1) of `dtype`. `sinks` is (heads,). `d_lse` and `row_sums` may be None."""
    operands = Operands(None, None, None, out, lse, d_out, d_lse, row_sums, None, None, None, None)
    batches, heads, queries, _ = out.shape
    dsinks = nl.ndarray((heads, 1), dtype=dtype, buffer=nl.shared_hbm)
    mine = core_share(heads)
    for head in range(mine.start, mine.stop):
        sink = float_tile((TILE, 1))
        broadcast_row(sink, sinks[head : head + 1].expand_dim(0))
        total = zeroed(new_stack(1, BANK, 1, nl.float32))
        for batch in range(batches):
            for part in spans(0, queries, BANK):
                rows = Rows(batch, head, part.start, part.stop, part.size, 0, 1, 0, 0)
                terms = load_queries(operands, rows)
                prepare_queries(terms, part.size, 1.0)
                _subtract_rows(total, terms, sink, part.size)
        nisa.dma_copy(dst=dsinks[head : head + 1, :], src=_sum_of_all(total, dtype))
    return dsinks


def _subtract_rows(total: nl.NkiTensor, terms: Queries, sink: nl.NkiTensor, size: int) -> None:
    """total -= exp(sink - lse) * delta, row by row."""
    if terms.inverse != None:
        nisa.tensor_tensor(dst=terms.delta, data1=terms.delta, data2=terms.inverse, op=nl.multiply)
    weights = sink_weights(terms, sink)
    for running, share, delta in zip(
        *(pieces(x, size) for x in (total, weights, terms.delta)), strict=True
    ):
        nisa.tensor_tensor(dst=share, data1=share, data2=delta, op=nl.multiply)
        nisa.tensor_tensor(dst=running, data1=running, data2=share, op=nl.subtract)


def _sum_of_all(total: nl.NkiTensor, dtype: str) -> nl.NkiTensor:
    by_partition, ones = float_tile((TILE, 1)), float_tile((TILE, 1))
    nisa.tensor_reduce(dst=by_partition, op=nl.add, data=total[:, 0, :, 0], axis=1)
    nisa.memset(dst=ones, value=1.0, engine=nisa.engine.gpsimd)
    sum_psum = new_accumulator(1, 1)
    nisa.nc_matmul(dst=sum_psum, stationary=ones, moving=by_partition, accumulate=False)
    result = nl.ndarray((1, 1), dtype=dtype, buffer=nl.sbuf)
    copy_tile(result, sum_psum)
    return result
