"""Building the table of work on the chip, from lengths that the host can't read.

    for each 128 candidates, one on each partition:
        find each one's bucket and fields                # see varlen_entries.py
        count those of its bucket that come before it    # a matmul with a triangle
        scatter the fields to that row of its bucket

Each core builds all of it for itself, so the two need no barrier.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence

import nki.isa as nisa
import nki.language as nl

from ..spans import TILE, spans
from ..tiles import copy_tile, new_accumulator, new_tile
from .forward_tensors import across
from .indices import as_integers, load_numbers
from .numbers import Numbers, counted
from .varlen_entries import Lengths
from .varlen_records import Field, VarlenLaunch

RUN_COLUMNS = 2048
"""The ids that are searched at a time."""


class TileReader:
    """A `Reader` for tensors in HBM. A row is held whole on every partition."""

    def __init__(self) -> None:
        self.count = functools.cache(lambda length: counted((TILE, length), 1, 0))
        self.ascending = functools.cache(self._ascending)
        self.differences = functools.cache(_differences)
        self.constants = functools.cache(_constants)

    def _ascending(self, lengths: nl.NkiTensor, most: int) -> Numbers:
        inside = Numbers(load_numbers(lengths)).clip(0, most) * (self.count(lengths.shape[1]) > 0)
        row = new_tile(inside.shape)
        nisa.tensor_tensor_scan(row, inside.tile, inside.tile, 0.0, nl.maximum, nl.maximum)
        return Numbers(row)

    def rank(self, ascending: Numbers | tuple[int, ...], value: Numbers) -> Numbers:
        row = self.constants(ascending) if isinstance(ascending, tuple) else ascending
        return (row < value).sum()

    def pick(self, row: Numbers, index: Numbers, beyond: int) -> Numbers:
        length = row.shape[1]
        picked = (self.count(length).equals(index) * row).sum()
        return picked + (index >= length) * beyond if beyond else picked

    def read(self, array: nl.NkiTensor, row: Numbers, column: Numbers | int) -> Numbers:
        index = row * (array.shape[1] if array.shape[0] > 1 else 0) + column
        return _gathered(array.reshape((array.size, 1)), index, slice(0, 1))

    def run(
        self, array: nl.NkiTensor, row: Numbers, low: Numbers, high: Numbers
    ) -> tuple[Numbers, Numbers]:
        start = end = row * 0
        for some in spans(0, array.shape[1], RUN_COLUMNS):
            ids = _gathered(array, row * int(array.shape[0] > 1), some.slice)
            start, end = start + ids.count(nl.less, low), end + ids.count(nl.less_equal, high)
        return start, end


class Table:
    """Its `rows` in HBM are (buckets, capacity, fields). The capacity is a multiple of 128."""

    def __init__(self, buckets: int, capacity: int, fields: int) -> None:
        self._hbm = nl.ndarray((buckets * capacity, fields), dtype=nl.int32, buffer=nl.private_hbm)
        self.rows = self._hbm.reshape((buckets, capacity, fields))
        zeros = new_tile((TILE, self._hbm.size // TILE), nl.int32)
        nisa.memset(dst=zeros, value=0, engine=nisa.engine.gpsimd)
        nisa.dma_copy(dst=self._hbm.reshape(zeros.shape), src=zeros)
        self._is_earlier = counted((TILE, TILE), 1, -1) > 0
        self._everyone = self._is_earlier >= 0
        self._buckets = counted((TILE, buckets), 1, 0)
        self._starts = self._ends = self._buckets * capacity

    @property
    def counts(self) -> Numbers:
        """The entries in each bucket, on every partition."""
        return self._ends - self._starts

    def add(self, bucket: Numbers, values: Sequence[Numbers]) -> None:
        """An entry from each partition, but for those whose bucket is -1."""
        is_in, row = self._buckets.equals(bucket), new_tile((TILE, len(values)), nl.int32)
        place = ((self._ends + summed(self._is_earlier, is_in) + 1) * is_in).sum() - 1
        self._ends = self._ends + summed(self._everyone, is_in)
        for column, value in enumerate(values):
            copy_tile(row[:, nl.ds(column, 1)], value.tile)
        index = as_integers(place.tile, nl.int32)
        target = self._hbm.ap(_row_pattern(len(values)), vector_offset=index)
        nisa.dma_copy(dst=target, src=row, oob_mode=nisa.oob_mode.skip)


def build_table(launch: VarlenLaunch, lengths: Lengths) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """The table in HBM, and a row in SBUF with the count of each bucket's entries."""
    reader, table = TileReader(), Table(len(launch.buckets), launch.capacity, len(Field))
    for first in range(0, lengths.candidates(launch.batch), TILE):
        number = counted((TILE, 1), 0, 1, first)
        bucket, fields = lengths.entries(reader, number, launch.batch, launch.buckets)
        table.add(bucket, [fields[field] for field in Field])
    return table.rows, as_integers(table.counts.tile[0:1], nl.int32)


def _row_pattern(columns: int) -> list[list[int]]:
    return [[columns, TILE], [1, columns]]


def summed(which: Numbers, values: Numbers) -> Numbers:
    """On partition i, the sum of the values of each partition j where `which` is 1 at (j, i)."""
    sums_psum, sums = new_accumulator(TILE, values.shape[1]), new_tile(values.shape)
    nisa.nc_matmul(dst=sums_psum, stationary=which.tile, moving=values.tile)
    copy_tile(sums, sums_psum)
    return Numbers(sums)


def _gathered(array: nl.NkiTensor, rows: Numbers, columns: slice) -> Numbers:
    tile, index = new_tile((TILE, columns.stop - columns.start)), as_integers(rows.tile, nl.int32)
    source = array.ap(_row_pattern(tile.shape[1]), columns.start, vector_offset=index)
    nisa.dma_copy(dst=tile, src=source)
    return Numbers(tile)


def _differences(lengths: nl.NkiTensor) -> Numbers:
    """The sums may pass what float32 holds, and only GpSimd is exact in int32."""
    sums, each = across(lengths, nl.int32), new_tile((TILE, lengths.shape[1] - 1), nl.int32)
    nisa.tensor_tensor(each, sums[:, 1:], sums[:, :-1], nl.subtract, engine=nisa.engine.gpsimd)
    return Numbers(as_integers(each, nl.float32))


def _constants(values: tuple[int, ...]) -> Numbers:
    row = new_tile((TILE, len(values)))
    for column, value in enumerate(values):
        nisa.memset(dst=row[:, nl.ds(column, 1)], value=float(value), engine=nisa.engine.gpsimd)
    return Numbers(row)
