"""From the lengths of a ragged batch to the entries of its table of work.

Every tile of a sequence's queries is a *candidate*. The tiles of a block that is nearly full make
one entry together, and the others one each. Two kinds of entry are *tall*, and save many turns: a
padded row that hides little, and the triangle with which a long causal sequence starts.

This module imports no NKI and has no branch on a value: the host runs it on numpy arrays, and a
kernel on tiles, with a number for each candidate.
"""

from itertools import pairwise
from typing import Any, NamedTuple, Protocol, TypeAlias

from ..spans import TILE, ceil_div
from .varlen_records import Batch, Bucket, Field

Values: TypeAlias = Any
"""Whole numbers, with numpy's operators and `clip`."""
MAX_KEYS = 2**22
BLOCK = 4 * TILE
"""The most queries of an entry, but for a tall one."""


class Reader(Protocol):
    """Looks numbers up in arrays of two axes. One of a single row serves every `row`."""

    def count(self, length: int) -> Values:
        """A row of 0, 1, 2 and so on."""

    def ascending(self, lengths: Any, most: int) -> Values:
        """A row of cumulative lengths, made to start at 0, never to fall, and to stay to `most`."""

    def differences(self, lengths: Any) -> Values:
        """The row of lengths that add up to those."""

    def rank(self, ascending: Values | tuple[int, ...], value: Values) -> Values:
        """How many of its numbers are below the value."""

    def pick(self, row: Values, index: Values, beyond: int) -> Values:
        """The number at an index, or past its end `beyond`."""

    def read(self, array: Any, row: Values, column: Values | int) -> Values:
        """array[row, column], which is inside it."""

    def run(self, array: Any, row: Values, low: Values, high: Values) -> tuple[Values, Values]:
        """Where the numbers from `low` to `high` start and end, in a sorted row."""


class Candidates(NamedTuple):
    """The first query of each, and the sequence that it is in. Query i owns key i + `shift`."""

    first: Values
    batch: Values
    q_start: Values
    q_end: Values
    k_start: Values
    k_end: Values
    shift: Values
    is_unmixed: Values = 1
    """Whether all the queries of its block have these keys."""
    tall_bucket: Values = 0
    tall_queries: Values = 0
    """If it starts a tall entry, that bucket's number and its queries."""


class Lengths(NamedTuple):
    """The arrays that say where sequences lie: the first two, or else any of the next four."""

    cu_seqlens_q: Any
    cu_seqlens_k: Any
    key_spans: Any
    query_offset: Any
    q_ids: Any
    k_ids: Any
    is_paged: bool

    def candidates(self, batch: Batch, size: int = TILE) -> int:
        """How many there are, if each has so many queries."""
        if self.cu_seqlens_q is not None:
            return batch.queries // size + self.cu_seqlens_q.shape[1]
        return batch.rows * _in_a_row(batch, size)

    def locate(self, reader: Reader, number: Values, batch: Batch, size: int = TILE) -> Candidates:
        """The candidates of these numbers, whatever their segments."""
        return (_padded if self.cu_seqlens_q is None else _packed)(
            reader, number, batch, self, size
        )

    def entries(
        self, reader: Reader, number: Values, batch: Batch, buckets: tuple[Bucket, ...]
    ) -> tuple[Values, dict[Field, Values]]:
        """For candidates by number: the bucket, or -1 if it starts no entry, and the fields."""
        tiles = self.locate(reader, number, batch)
        if len(buckets) - buckets[-1].is_row > len(_of_parts(buckets)):
            tiles = _with_triangles(tiles, buckets)
        if buckets[-1].is_row:
            is_whole = self._hides_little(reader, tiles, batch, buckets[-1].keys)
            tiles = _joined(tiles, is_whole, number, batch, buckets)
        if self.q_ids is not None:
            block = _of_parts(buckets)[-1].queries
            tiles = _within_segments(reader, tiles, block, self.q_ids, self.k_ids)
        return entries_of(reader, tiles, batch, buckets)

    def _hides_little(self, reader: Reader, tiles: Candidates, batch: Batch, keys: int) -> Values:
        """Whether a row fills 7/8 of a frame of so many keys. Skipping would cost it more."""
        end = tiles.k_end if batch.right is None else tiles.shift + (batch.queries + batch.right)
        real = end.clip(max=tiles.k_end) - tiles.k_start
        is_whole = (end - tiles.k_start <= keys) * (real > keys - keys // 8)
        if self.q_ids is not None:
            own, *ends = (
                reader.read(ids, tiles.batch, column)
                for ids in (self.q_ids, self.k_ids)
                for column in (0, ids.shape[1] - 1)
            )
            is_whole = is_whole * (own >= ends[0]) * (own <= ends[1]) * (own >= ends[2])
        return is_whole


def _packed(
    reader: Reader, number: Values, batch: Batch, lengths: Lengths, size: int
) -> Candidates:
    """The rows after the last sequence are one more, with no keys.

    Sequence s has the numbers from cu_q[s] // size + s on, which leaves each enough.
    """
    cu_q, cu_k = reader.ascending(lengths.cu_seqlens_q, batch.queries), lengths.cu_seqlens_k
    sequences = cu_q.shape[-1] - 1
    sequence = reader.rank(cu_q // size + reader.count(sequences + 1), number + 1) - 1
    q_start, q_end = (reader.pick(cu_q, sequence + n, batch.queries) for n in (0, 1))
    if lengths.is_paged:
        k_end = reader.pick(reader.differences(cu_k), sequence, 0).clip(0, batch.keys)
        k_start = k_end * 0
    else:
        cu_k = reader.ascending(cu_k, batch.keys)
        k_start, k_end = (reader.pick(cu_k, sequence + n, 0) for n in (0, 1))
    first = q_start + (number - sequence - q_start // size) * size
    row = sequence.clip(max=sequences - 1)
    return Candidates(first, row, q_start, q_end, k_start, k_end, k_end - q_end)


def _in_a_row(batch: Batch, size: int) -> int:
    return ceil_div(batch.queries, size) + 1


def offset_range(batch: Batch) -> tuple[int, int]:
    """The least and the most key that the first query of a padded row may own."""
    return min(0, batch.keys - batch.queries), batch.keys - batch.queries


def _padded(
    reader: Reader, number: Values, batch: Batch, lengths: Lengths, size: int
) -> Candidates:
    """A row is two sequences: the queries whose band ends before its keys start, and the rest."""
    each, spans, offsets = _in_a_row(batch, size), lengths.key_spans, lengths.query_offset
    row = (number // each).clip(max=batch.rows - 1)
    tile, zero = number - row * each, row * 0
    k_start, k_end, shift = zero, zero + batch.keys, zero + (batch.keys - batch.queries)
    if spans is not None:
        k_start, k_end = (reader.read(spans, row, n).clip(0, batch.keys) for n in (0, 1))
    if offsets is not None:
        shift = reader.read(offsets, row, 0).clip(*offset_range(batch))
    cut = zero if batch.right is None else (k_start - shift - batch.right).clip(0, batch.queries)
    blind = (cut + (size - 1)) // size
    is_late = tile >= blind
    first = tile * size + is_late * (cut - blind * size)
    q_end = cut + is_late * (batch.queries - cut)
    return Candidates(first, row, is_late * cut, q_end, k_start, k_end, shift)


def _with_triangles(tiles: Candidates, buckets: tuple[Bucket, ...]) -> Candidates:
    """A sequence whose first query owns its first key takes the largest that it nearly fills."""
    ahead = tiles.q_start + tiles.shift - tiles.k_start
    length = (tiles.q_end - tiles.q_start).clip(max=tiles.k_end - tiles.k_start)
    length, place = length * (ahead >= 0) * (ahead <= 0), tiles.first - tiles.q_start
    index = queries = place * 0
    for number, bucket in enumerate(buckets):
        if bucket.queries > BLOCK and not bucket.is_row:
            is_in = (length > bucket.queries - TILE) * (place < bucket.queries)
            index, queries = (
                index.clip(min=is_in * number),
                queries.clip(min=is_in * bucket.queries),
            )
    first = tiles.first.clip(min=(index > 0) * (place > 0) * tiles.q_end)
    return tiles._replace(first=first, tall_bucket=index, tall_queries=queries)


def _joined(
    tiles: Candidates, is_whole: Values, number: Values, batch: Batch, buckets: tuple[Bucket, ...]
) -> Candidates:
    """In a whole row the first candidate takes all the queries, and the others start past them."""
    later = (number - tiles.batch * _in_a_row(batch, TILE)).clip(max=1) * batch.queries
    return tiles._replace(
        first=tiles.first + is_whole * (later - tiles.first),
        q_end=tiles.q_end.clip(min=is_whole * batch.queries),
        tall_bucket=(is_whole * (len(buckets) - 1)).clip(min=tiles.tall_bucket),
        tall_queries=(is_whole * buckets[-1].queries).clip(min=tiles.tall_queries),
    )


def _within_segments(
    reader: Reader, tiles: Candidates, block: int, q_ids: Any, k_ids: Any
) -> Candidates:
    """Narrow the keys to those from the first query's segment to the last's. Ids are sorted."""
    last, start = (tiles.q_end - 1).clip(min=0), _block_start(tiles, block)
    places = (tiles.first, tiles.first + (TILE - 1), start, start + (block - 1))
    low, high, lowest, highest = (reader.read(q_ids, tiles.batch, x.clip(max=last)) for x in places)
    k_start, k_end = reader.run(k_ids, tiles.batch, low, high)
    return tiles._replace(
        k_start=k_start.clip(min=tiles.k_start),
        k_end=k_end.clip(max=tiles.k_end),
        is_unmixed=lowest >= highest,
    )


def entries_of(
    reader: Reader, tiles: Candidates, batch: Batch, buckets: tuple[Bucket, ...]
) -> tuple[Values, dict[Field, Values]]:
    parts = _of_parts(buckets)
    first, block = tiles.first, parts[-1].queries
    start = _block_start(tiles, block)
    fewest: Values = block - TILE
    if batch.left is None and block == BLOCK:  # Against many keys, three lone tiles cost more.
        fewest = fewest - (tiles.k_end - tiles.k_start > 2 * block) * TILE
    is_block = (tiles.q_end - start > fewest) * tiles.is_unmixed * int(block > TILE)
    size = (is_block * (block - TILE) + TILE).clip(min=tiles.tall_queries)
    end = (first + size).clip(max=tiles.q_end)
    k_start, k_end = tiles.k_start, tiles.k_end
    frame_end = k_end
    if batch.right is not None:
        frame_end = end + tiles.shift + batch.right
        k_end = k_end.clip(max=frame_end)
        if batch.left is None:  # Queries that see all keys are alike, however late they come.
            frame_end = frame_end.clip(max=k_end + size - 1)
        else:
            k_start = k_start.clip(min=first + tiles.shift - batch.left)
    need = ((frame_end - k_start).clip(max=MAX_KEYS) + is_block * MAX_KEYS) * (k_end > k_start)
    exists = (first < tiles.q_end) * (1 - is_block * (first > start))
    fields = (tiles.batch, first, end, k_start, k_end - 1, frame_end)
    index = reader.rank(_limits(parts), need).clip(min=tiles.tall_bucket)
    return exists * (index + 1) - 1, dict(zip(Field, fields, strict=True))


def _of_parts(buckets: tuple[Bucket, ...]) -> tuple[Bucket, ...]:
    """All but the tall ones."""
    return tuple(bucket for bucket in buckets if bucket.queries <= BLOCK)


def _block_start(tiles: Candidates, block: int) -> Values:
    return tiles.q_start + (tiles.first - tiles.q_start) // block * block


def _limits(buckets: tuple[Bucket, ...]) -> tuple[int, ...]:
    """The most that each bucket but the last takes, with the blocks' counted from `MAX_KEYS`."""
    limits = [0]
    for bucket, after in pairwise(buckets[1:]):
        keys = bucket.keys if after.queries == bucket.queries else MAX_KEYS
        limits.append(keys + MAX_KEYS * (bucket.queries > TILE))
    return tuple(limits)
