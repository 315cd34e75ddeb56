"""The gradient of the sinks: dsinks[h] = -sum over batch and queries of exp(sink - lse) * delta.

It needs no key, so it is a kernel of its own, and one pass over `out` and `d_out`.
"""

from __future__ import annotations

import nki
import nki.isa as nisa
import nki.language as nl

from ..spans import BANK, TILE, span, spans
from ..tiles import copy_tile, core_share, new_accumulator, new_stack, new_tile, occupied
from .backward_blocks import BackwardInputs, Queries, repeated, zeroed


@nki.jit
def sinks_gradient_kernel(
    out: nl.NkiTensor,
    lse: nl.NkiTensor,
    d_out: nl.NkiTensor,
    d_lse: nl.NkiTensor | None,
    row_sums: nl.NkiTensor | None,
    sinks: nl.NkiTensor,
    dtype: str,
) -> nl.NkiTensor:
    """dsinks as (heads, 1) of `dtype`. `sinks` is (heads,)."""
    hbm = BackwardInputs(lse, out=out, d_out=d_out, d_lse=d_lse, row_sums=row_sums)
    batch, heads, length, _ = out.shape
    dsinks = nl.ndarray((heads, 1), dtype=dtype, buffer=nl.shared_hbm)
    mine = core_share(heads)
    for head in spans(mine.start, mine.stop, 1):
        sink = repeated(sinks[head.slice].expand_dim(0), TILE)
        sums = zeroed(new_stack(1, BANK, 1, nl.float32))
        for entry in range(batch):
            for tokens in spans(0, length, BANK):
                queries = Queries(head.shifted(entry * heads), tokens, sees=span(0, 0))
                queries.load(hbm)
                queries.prepare()
                _subtract_rows(sums, queries, sink)
        nisa.dma_copy(dst=dsinks[head.slice, :], src=_sum_of_all(sums, dtype))
    return dsinks


def _subtract_rows(sums: nl.NkiTensor, queries: Queries, sink: nl.NkiTensor) -> None:
    """sums -= exp(sink - lse) * delta, row by row."""
    rows = queries.rows
    if rows.inverse is not None:
        nisa.tensor_tensor(dst=rows.delta, data1=rows.delta, data2=rows.inverse, op=nl.multiply)
    views = (occupied(x, queries.tokens.size) for x in (sums, rows.exp_of_sink(sink), rows.delta))
    for running, p, delta in zip(*views, strict=True):
        nisa.tensor_tensor(dst=p, data1=p, data2=delta, op=nl.multiply)
        nisa.tensor_tensor(dst=running, data1=running, data2=p, op=nl.subtract)


def _sum_of_all(sums: nl.NkiTensor, dtype: str) -> nl.NkiTensor:
    by_partition, ones, result = new_tile((TILE, 1)), new_tile((TILE, 1)), new_tile((1, 1), dtype)
    nisa.tensor_reduce(dst=by_partition, op=nl.add, data=sums[:, 0, :, 0], axis=1)
    nisa.memset(dst=ones, value=1.0, engine=nisa.engine.gpsimd)
    sum_psum = new_accumulator(1, 1)
    nisa.nc_matmul(dst=sum_psum, stationary=ones, moving=by_partition)
    copy_tile(result, sum_psum)
    return result
