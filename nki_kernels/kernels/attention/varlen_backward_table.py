"""The table of work for the ragged backward pass, which the kernel makes from the lengths.

A sequence's queries are cut into *chunks*, from its end. A chunk with the last of the
keys that it sees is an *entry*, and is listed under the smallest bucket that holds it. If it sees
more keys than any bucket has, it is also listed as *far*, with the number of entries that it lacks.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import nki.isa as nisa
import nki.language as nl

from ..spans import TILE, round_up
from ..tiles import copy_tile, new_tile
from .indices import as_integers
from .numbers import Numbers, counted
from .varlen_backward_records import BackwardBucket, VarlenBackwardLaunch
from .varlen_entries import Candidates, Lengths
from .varlen_table import Table, TileReader, summed


class Entry(NamedTuple):
    """Each field is a column. Zeros make an entry that only fills up a turn, and stores nothing."""

    batch: Numbers
    q_start: Numbers
    q_end: Numbers
    k_start: Numbers
    k_end: Numbers
    shift: Numbers
    """From a query to its own key."""
    frame_end: Numbers
    """Where its keys end with their padding."""
    far: Numbers
    """The far entries of its chunk that run before it."""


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
            self._enter(lengths.locate(self.reader, number, launch.batch, launch.chunk), lengths)
        total = partial(summed, counted((TILE, TILE), 0, 0, 1))
        self.queries, self.keys, self.adding = map(total, (self.queries, self.keys, self.adding))

    def for_each(self, action: Callable[[BackwardBucket, list[Entry]], None]) -> None:
        """Give `action` the entries of each bucket, a turn's at a time."""
        for index, bucket in enumerate(self.launch.buckets):
            self._walk(index, bucket.entries, partial(action, bucket))

    def for_each_far(self, action: Callable[[list[Entry]], None]) -> None:
        """Give `action` each far entry alone, from a chunk's later keys to its earlier ones."""

        def chunk(listed: list[Entry]) -> None:
            entry = listed[0]._replace(far=listed[0].far * 0)

            def turn() -> None:
                action([entry])
                earlier = entry.frame_end - self.launch.buckets[-1].keys
                copy_tile(entry.frame_end.tile, earlier.tile)
                copy_tile(entry.far.tile, (entry.far + 1).tile)

            repeat(listed[0].far, turn)

        self._walk(len(self.launch.buckets), 1, chunk)

    def _walk(self, index: int, step: int, action: Callable[[list[Entry]], None]) -> None:
        listed = self.table.rows[index : index + 1].broadcast(0, TILE)

        def turn(first: int) -> None:
            rows = new_tile((TILE, step, listed.shape[2]))
            nisa.dma_copy(dst=rows, src=listed[:, nl.ds(first, step)])
            action([Entry._make(Numbers(rows[:, row]).columns()) for row in range(step)])

        nl.fori_loop(0, _scalar(self.table.counts.columns()[index]), turn, step)

    def _enter(self, found: Candidates, lengths: Lengths) -> None:
        """List the chunk of each partition."""
        launch = self.launch
        entry = _entry(self._chunk(found, lengths), launch)
        height, keys = entry.q_end - entry.q_start, entry.k_end - entry.k_start
        is_real, width = (height > 0) * (keys > 0), entry.frame_end - entry.k_start
        if launch.far:
            entry = entry._replace(far=(width - 1).clip(min=0) // launch.far.keys)
            # Only the buckets that are wider than a block take over the dq of far entries.
            width = (width - entry.far * launch.far.keys).clip((entry.far > 0) * (launch.block + 1))
        bucket, width = self._smallest(height, width)
        self.table.add((bucket + 1) * is_real - 1, entry)
        if launch.far:
            far_list = is_real * (entry.far > 0) * (len(launch.buckets) + 1) - 1
            self.table.add(far_list, entry._replace(frame_end=entry.frame_end - width))
        self.queries += is_real * height
        self.keys += is_real * keys
        self.adding += is_real * ((found.first > found.q_start) + (width > launch.block))

    def _chunk(self, found: Candidates, lengths: Lengths) -> Candidates:
        """As many chunks from its sequence's end as `first` is from the start."""
        end = found.q_end - (found.first - found.q_start)
        found = found._replace(q_start=(end - self.launch.chunk).clip(found.q_start), q_end=end)
        if lengths.q_ids is None:
            return found
        places = (x.clip(0, self.launch.batch.queries - 1) for x in (found.q_start, end - 1))
        ids = (self.reader.read(lengths.q_ids, found.batch, place) for place in places)
        start, end = self.reader.run(lengths.k_ids, found.batch, *ids)
        return found._replace(k_start=start.clip(found.k_start), k_end=end.clip(max=found.k_end))

    def _smallest(self, height: Numbers, width: Numbers) -> tuple[Numbers, Numbers]:
        """The first bucket that holds so many queries and keys, and its keys."""
        buckets = self.launch.buckets
        heights = self.reader.constants(tuple(each.queries for each in buckets))
        widths = self.reader.constants(tuple(each.keys for each in buckets))
        numbers, misfits = self.reader.count(len(buckets)), (heights < height) + (widths < width)
        bucket = (misfits * len(buckets) + numbers).reduced(nl.minimum)
        return bucket, (numbers.equals(bucket) * widths).sum()


def _entry(chunk: Candidates, launch: VarlenBackwardLaunch) -> Entry:
    """A chunk's queries whose band holds a key, and the keys that it holds for any of them."""
    _, batch, q_start, q_end, k_start, k_end, shift, _ = chunk
    left, right = launch.batch.left, launch.batch.right
    if right is not None:
        q_start = q_start.clip(min=k_start - shift - right)
    if left is not None:
        q_end = q_end.clip(max=k_end - shift + left)
        k_start = k_start.clip(min=q_start + shift - left)
    frame_end = k_end
    if right is not None:
        band_end = q_end + shift + right
        k_end = k_end.clip(max=band_end)
        frame_end = band_end if launch.follows_band else k_end
    if not launch.far:  # in case the bound on a sequence's keys was wrong
        k_start = k_start.clip(min=frame_end - launch.buckets[-1].keys)
    return Entry(batch, q_start, q_end, k_start, k_end, shift, frame_end, far=shift * 0)


def repeat(count: Numbers, action: Callable[[], None]) -> None:
    """Call `action` as often as a column says, in a run-time loop."""
    nl.fori_loop(0, _scalar(count), lambda _: action())


def _scalar(column: Numbers) -> int:
    return nisa.scalar_load(as_integers(column.tile[0:1], nl.int32))
