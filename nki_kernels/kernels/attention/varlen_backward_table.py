"""The table of work for the ragged backward pass, which the kernel makes from the lengths.

Each partition takes a chunk, and lists its entry under the smallest bucket that holds it. A chunk
that has far entries is also in one more list. `varlen_backward_entries.py` says what these are.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import nki.isa as nisa
import nki.language as nl

from ..spans import TILE, round_up
from ..tiles import copy_tile
from .indices import as_integers
from .numbers import Numbers, counted
from .varlen_backward_entries import Chunks, Entry, find_chunks
from .varlen_backward_records import BackwardBucket, VarlenBackwardLaunch
from .varlen_entries import Lengths
from .varlen_places import Places, Tokens
from .varlen_rows import Rows
from .varlen_table import Table, TileReader, summed


class TurnPlaces(Places):
    """The entries of a turn, and the rows of their tokens, which are found once for all heads."""

    def __init__(self, bucket: BackwardBucket, listed: nl.NkiTensor) -> None:
        super().__init__(bucket, listed, block_table=None)
        self.entries = [Entry(*self.fields(entry)) for entry in range(bucket.entries)]
        self._indices: dict[tuple, list[nl.NkiTensor]] = {}

    def index(self, rows: Rows, tokens: Tokens, wanted: Numbers | int | None) -> list[nl.NkiTensor]:
        """Unless `wanted` is None, it leaves out padding, and where that is 0 every token."""
        if (key := (rows.layout.numbering, tokens, wanted)) not in self._indices:
            batch, slots = self.in_pages(tokens, rows)
            real = None if wanted is None else self.is_real(tokens) * wanted
            self._indices[key] = rows.index(batch, 0, slots, real)
        return self._indices[key]


class WorkTable:
    """The lists of entries, and how many queries and keys those have, and how many add to sums."""

    def __init__(self, lengths: Lengths, launch: VarlenBackwardLaunch) -> None:
        self.launch, self.reader, buckets = launch, TileReader(), launch.buckets
        chunks = lengths.candidates(launch.batch, launch.chunk)
        capacity = round_up(chunks + max(bucket.entries for bucket in buckets), TILE)
        self.table = Table(len(buckets) + 1, capacity, len(Entry._fields))
        self.queries = self.keys = self.adding = counted((TILE, 1), 0, 0)
        for first in range(0, chunks, TILE):
            number = counted((TILE, 1), 0, 1, first)
            self._enter(find_chunks(self.reader, number, lengths, launch))
        total = partial(summed, counted((TILE, TILE), 0, 0, 1))
        self.queries, self.keys, self.adding = map(total, (self.queries, self.keys, self.adding))

    def for_each_far(self, turn: Callable[[BackwardBucket, TurnPlaces], None]) -> None:
        """Give `turn` each far entry alone, from a chunk's later keys to its earlier ones."""

        def chunk(bucket: BackwardBucket, listed: nl.NkiTensor) -> None:
            done = counted((TILE, 1), 0, 0)

            def next_entry() -> None:
                places = TurnPlaces(bucket, listed)
                (entry,) = places.entries
                copy_tile(entry.frame_end.tile, (entry.frame_end - done * bucket.keys).tile)
                copy_tile(entry.far.tile, done.tile)
                turn(bucket, places)
                copy_tile(done.tile, (done + 1).tile)

            repeat(TurnPlaces(bucket, listed).entries[0].far, next_entry)

        if self.launch.far:
            self._walk(len(self.launch.buckets), self.launch.far, chunk)

    def for_each_near(self, turn: Callable[[BackwardBucket, TurnPlaces], None]) -> None:
        """Give `turn` the entries of each bucket, a few at a time."""
        for index, bucket in enumerate(self.launch.buckets):
            self._walk(index, bucket, lambda of, listed: turn(of, TurnPlaces(of, listed)))

    def _walk(self, index: int, bucket: BackwardBucket, action: Callable) -> None:
        def body(first: int) -> None:
            action(bucket, self.table.rows[index][nl.ds(first, bucket.entries)])

        nl.fori_loop(0, _scalar(self.table.counts.columns()[index]), body, bucket.entries)

    def _enter(self, chunks: Chunks) -> None:
        """List the chunk of each partition."""
        launch, (entry, is_real, height, width, is_followed) = self.launch, chunks
        bucket, width = self._smallest(height, width)
        self.table.add((bucket + 1) * is_real - 1, entry)
        if launch.far:
            far_list = is_real * (entry.far > 0) * (len(launch.buckets) + 1) - 1
            self.table.add(far_list, entry._replace(frame_end=entry.frame_end - width))
        self.queries += is_real * height
        self.keys += is_real * (entry.last_key - entry.first_key + 1)
        self.adding += is_real * (is_followed + (width > launch.block))

    def _smallest(self, height: Numbers, width: Numbers) -> tuple[Numbers, Numbers]:
        """The first bucket that holds so many queries and keys, and its keys."""
        buckets = self.launch.buckets
        heights = self.reader.constants(tuple(each.queries for each in buckets))
        widths = self.reader.constants(tuple(each.keys for each in buckets))
        numbers, misfits = self.reader.count(len(buckets)), (heights < height) + (widths < width)
        bucket = (misfits * len(buckets) + numbers).reduced(nl.minimum)
        return bucket, (numbers.equals(bucket) * widths).sum()


def repeat(count: Numbers, action: Callable[[], None]) -> None:
    """Call `action` as often as a column says, in a run-time loop."""
    nl.fori_loop(0, _scalar(count), lambda _: action())


def _scalar(column: Numbers) -> int:
    return nisa.scalar_load(as_integers(column.tile[0:1], nl.int32))
