"""The skeleton of softmax, RMSNorm and RoPE: steps that are loaded, worked on and stored.

A kernel subclasses `Step` with its own stages, and `run_steps` keeps the loads ahead of those.
A step holds several rows in a tile of (partitions, stack, width), in one of two layouts:

    flat      a partition has `stack` whole rows: for many short rows
    folded    each of `stack` rows is spread over all the partitions: for few or long ones

In between, a flat row can be cut into a few parts that lie on neighbouring partitions. That makes
shorter steps, where there are too few rows to fill a pipeline with whole ones.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import itemgetter, methodcaller
from typing import Any, ClassVar

import nki.isa as nisa
import nki.language as nl

from ..pieces import pieces
from ..pipeline import Stage, run_pipeline
from ..spans import TILE, Span, ceil_div, spans
from ..tiles import copy_tile, load_tile, new_accumulator, new_tile

PREFETCH = 2


@dataclass(kw_only=True)
class Step:
    """A step's part of `out` and `x` in HBM: whole rows if it is folded, or else a tile's view."""

    out: nl.NkiTensor
    x: nl.NkiTensor
    folded: bool = False
    shared: Callable[[], Any] = lambda: None
    """Loads what several steps read, such as a weight. It is cached, so the first of them does."""
    padding: ClassVar[float] = 0.0
    """What fills the places that a fold leaves empty."""

    def load(self) -> None:
        self.tile = load_rows(self.x, self.folded, self.padding)
        self.shared()

    def store(self, result: nl.NkiTensor) -> None:
        parts = _folded_parts(result, self.out) if self.folded else [(result, self.out)]
        for part, part_hbm in parts:
            nisa.dma_copy(dst=part_hbm, src=part)


def run_steps(steps: Sequence[Step], *stages: Stage) -> None:
    run_pipeline(steps, (-PREFETCH, methodcaller("load")), *stages)


def stacks_of(rows: Span, stack: int, folded: bool) -> list[Callable[[Any], nl.NkiTensor]]:
    """For each step, what takes its part out of a matrix."""
    if folded:
        return [itemgetter(part.slice) for part in spans(rows.start, rows.stop, stack)]
    return [part.of for part in pieces(rows.start, rows.stop, stack)]


def load_rows(rows_hbm: nl.NkiTensor, folded: bool, padding: float = 0.0) -> nl.NkiTensor:
    """A step's tile, from its part of a matrix."""
    if not folded:
        return load_tile(rows_hbm)
    rows, columns = rows_hbm.shape
    tile = new_tile((TILE, rows, ceil_div(columns, TILE)), rows_hbm.dtype)
    if columns % TILE:
        nisa.memset(dst=tile[:, :, columns // TILE], value=padding, engine=nisa.engine.gpsimd)
    for part, part_hbm in _folded_parts(tile, rows_hbm):
        nisa.dma_copy(dst=part, src=part_hbm)
    return tile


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


def _folded_parts(tile: nl.NkiTensor, rows_hbm: nl.NkiTensor) -> Iterator[tuple]:
    """Pairs of views, of SBUF and of HBM. What a fold leaves over goes down the last column."""
    width, rest = divmod(rows_hbm.shape[1], TILE)
    if width:
        runs_hbm = rows_hbm[:, 0 : width * TILE].reshape_dim(1, (TILE, width))
        yield tile[:, :, 0:width], runs_hbm.permute((1, 0, 2))
    if rest:
        yield tile[0:rest, :, width], rows_hbm[:, width * TILE :].permute((1, 0))
