"""The gradient of the sinks: dsinks[h] = -sum over batch and queries of exp(sink - lse) * delta.

It needs no key, so it is a kernel of its own, and one pass over `out` and `d_out`.
"""

from __future__ import annotations

import nki
import nki.isa as nisa
import nki.language as nl

from ..layouts import heads_first
from ..spans import BANK, TILE, span, spans
from ..tiles import (
    copy_tile,
    core_share,
    load_stack,
    new_accumulator,
    new_stack,
    new_tile,
    occupied,
)
from .backward_blocks import BackwardInputs, Queries, new_rows, repeated, zeroed
from .scores import fill_where_zero


@nki.jit
def sinks_gradient_kernel(
    out: nl.NkiTensor,
    lse: nl.NkiTensor,
    d_out: nl.NkiTensor,
    d_lse: nl.NkiTensor | None,
    row_sums: nl.NkiTensor | None,
    sinks: nl.NkiTensor,
    places: nl.NkiTensor | None,
    end: nl.NkiTensor | None,
    tokens_first: bool,
    dtype: str,
) -> nl.NkiTensor:
    """dsinks as (heads, 1) of `dtype`. Queries whose `places` are not before `end` are left out."""
    out, d_out = heads_first(out, tokens_first), heads_first(d_out, tokens_first)
    hbm = BackwardInputs(lse, out=out, d_out=d_out, d_lse=d_lse, row_sums=row_sums)
    batch, heads, length, _ = out.shape
    dsinks = nl.ndarray((heads, 1), dtype=dtype, buffer=nl.shared_hbm)
    mine, end = core_share(heads), None if end is None else repeated(end, TILE)
    for head in spans(mine.start, mine.stop, 1):
        sink = repeated(sinks[head.slice].expand_dim(0), TILE)
        sums = zeroed(new_stack(1, BANK, 1, nl.float32))
        for entry in range(batch):
            for tokens in spans(0, length, BANK):
                queries = Queries(head.shifted(entry * heads), tokens, sees=span(0, 0))
                queries.load(hbm)
                queries.prepare()
                is_used = None if places is None else _is_before(places[tokens.slice], end)
                _subtract_rows(sums, queries, sink, is_used)
        nisa.dma_copy(dst=dsinks[head.slice, :], src=_sum_of_all(sums, dtype))
    return dsinks


def _is_before(places_hbm: nl.NkiTensor, end: nl.NkiTensor) -> nl.NkiTensor:
    """A stack with 1 or 0 for each place."""
    places = new_rows(1, places_hbm.size, 1)
    load_stack(places, places_hbm.reshape((1, places_hbm.size, 1)))
    is_before = new_tile(places.shape, nl.uint8)
    nisa.tensor_scalar(is_before, places, nl.less, end[0 : places.shape[0]])
    return is_before


def _subtract_rows(
    sums: nl.NkiTensor, queries: Queries, sink: nl.NkiTensor, is_used: nl.NkiTensor | None
) -> None:
    """sums -= exp(sink - lse) * delta, row by row."""
    rows, p = queries.rows, queries.rows.exp_of_sink(sink)
    if rows.inverse is not None:
        nisa.tensor_tensor(dst=rows.delta, data1=rows.delta, data2=rows.inverse, op=nl.multiply)
    for factor in () if is_used is None else (p, rows.delta):
        fill_where_zero(factor, is_used, 0.0)
    views = (occupied(x, queries.tokens.size) for x in (sums, p, rows.delta))
    for running, weights, delta in zip(*views, strict=True):
        nisa.tensor_tensor(dst=weights, data1=weights, data2=delta, op=nl.multiply)
        nisa.tensor_tensor(dst=running, data1=running, data2=weights, op=nl.subtract)


def _sum_of_all(sums: nl.NkiTensor, dtype: str) -> nl.NkiTensor:
    by_partition, ones, result = new_tile((TILE, 1)), new_tile((TILE, 1)), new_tile((1, 1), dtype)
    nisa.tensor_reduce(dst=by_partition, op=nl.add, data=sums[:, 0, :, 0], axis=1)
    nisa.memset(dst=ones, value=1.0, engine=nisa.engine.gpsimd)
    sum_psum = new_accumulator(1, 1)
    nisa.nc_matmul(dst=sum_psum, stationary=ones, moving=by_partition)
    copy_tile(result, sum_psum)
    return result
