"""The skeleton of the kernels that reduce each row and then rescale it.

A step holds several rows in a tile of (partitions, stack, width), in one of two layouts:

    flat      a partition has `stack` whole rows: for many short rows
    folded    each of `stack` rows is spread over all the partitions: for few or long ones

In between, a flat row can be cut into a few parts that lie on neighbouring partitions. That makes
shorter steps, where there are too few rows to fill a pipeline with whole ones.
"""

from __future__ import annotations

from collections.abc import Iterator

import nki.isa as nisa
import nki.language as nl

from ..pieces import pieces
from ..spans import TILE, Span, ceil_div, spans
from ..tiles import copy_tile, new_accumulator, new_tile


def stacks_of(rows: Span, stack: int, folded: bool) -> list[tuple[slice, int]]:
    """The rows of each step, and how many of them a partition holds or has a part of."""
    if folded:
        return [(part.slice, part.size) for part in spans(rows.start, rows.stop, stack)]
    return [(part.slice, part.run) for part in pieces(rows.start, rows.stop, stack)]


def load_rows(rows_hbm: nl.NkiTensor, stack: int, folded: bool, padding: float) -> nl.NkiTensor:
    """A step's tile. `padding` fills what a fold leaves empty."""
    rows, columns = rows_hbm.shape
    if folded:
        tile = new_tile((TILE, rows, ceil_div(columns, TILE)), rows_hbm.dtype)
        if columns % TILE:
            nisa.memset(dst=tile[:, :, columns // TILE], value=padding, engine=nisa.engine.gpsimd)
    else:
        tile = new_tile((rows // stack, stack, columns), rows_hbm.dtype)
    for part, part_hbm in _matching_parts(tile, rows_hbm, folded):
        nisa.dma_copy(dst=part, src=part_hbm)
    return tile


def store_rows(rows_hbm: nl.NkiTensor, tile: nl.NkiTensor, folded: bool) -> None:
    for part, part_hbm in _matching_parts(tile, rows_hbm, folded):
        nisa.dma_copy(dst=part_hbm, src=part)


def sum_of_partitions(tile: nl.NkiTensor, times: float = 1.0) -> nl.NkiTensor:
    """Each column's sum, in all 128 partitions: only a matmul carries values between them."""
    constant = new_tile((tile.shape[0], TILE))
    nisa.memset(dst=constant, value=times, engine=nisa.engine.gpsimd)
    sums_psum, sums = new_accumulator(TILE, tile.shape[1]), new_tile((TILE, tile.shape[1]))
    nisa.nc_matmul(dst=sums_psum, stationary=constant, moving=tile)
    copy_tile(sums, sums_psum)
    return sums


def sum_of_neighbours(tile: nl.NkiTensor, count: int) -> nl.NkiTensor:
    """The sums over runs of `count` partitions, a power of two up to 32, in each of the run."""
    for distance in (2**power for power in range(count.bit_length() - 1)):
        swapped = new_tile(tile.shape)
        nisa.nc_stream_shuffle(swapped, tile, [index ^ distance for index in range(32)])
        nisa.tensor_tensor(dst=tile, data1=tile, data2=swapped, op=nl.add)
    return tile


def _matching_parts(tile: nl.NkiTensor, rows_hbm: nl.NkiTensor, folded: bool) -> Iterator[tuple]:
    """Pairs of views, of SBUF and of HBM. What a fold leaves over goes down the last column."""
    if not folded:
        yield tile, rows_hbm.reshape(tile.shape)
        return
    width, rest = divmod(rows_hbm.shape[1], TILE)
    if width:
        runs_hbm = rows_hbm[:, 0 : width * TILE].reshape_dim(1, (TILE, width))
        yield tile[:, :, 0:width], runs_hbm.permute((1, 0, 2))
    if rest:
        yield tile[0:rest, :, width], rows_hbm[:, width * TILE :].permute((1, 0))
