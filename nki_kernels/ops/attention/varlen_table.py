"""Building the table of work on the host, where it can read the lengths."""

import numpy as np

from nki_kernels.kernels.attention.varlen_entries import Candidates, Lengths, entries_of
from nki_kernels.kernels.attention.varlen_records import Batch, Bucket, Field
from nki_kernels.kernels.spans import TILE


class ArrayReader:
    """A `Reader` for numpy arrays, which have been checked."""

    def count(self, length: int) -> np.ndarray:
        return np.arange(length)

    def ascending(self, lengths: np.ndarray, most: int) -> np.ndarray:
        return np.maximum.accumulate(lengths[0].astype(np.int64))

    def differences(self, lengths: np.ndarray) -> np.ndarray:
        return np.diff(lengths[0].astype(np.int64))

    def rank(self, ascending: np.ndarray | tuple[int, ...], value: np.ndarray) -> np.ndarray:
        return np.searchsorted(ascending, value)

    def pick(self, row: np.ndarray, index: np.ndarray, beyond: int) -> np.ndarray:
        return np.append(row, beyond)[index.clip(max=len(row))]

    def read(self, array: np.ndarray, row: np.ndarray, column: np.ndarray | int) -> np.ndarray:
        return array[row % len(array), column].astype(np.int64)

    def run(
        self, array: np.ndarray, row: np.ndarray, low: np.ndarray, high: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        # Each row is lifted above the one before it, so that one search serves them all.
        row, lift = row % len(array), 2**32
        ids = (array + lift * np.arange(len(array))[:, None]).ravel()
        start, end = (np.searchsorted(ids, x + lift * row) for x in (low, high + 1))
        return start - row * array.shape[1], end - row * array.shape[1]


def build_table(
    lengths: Lengths, batch: Batch, buckets: tuple[Bucket, ...], capacity: int
) -> tuple[np.ndarray, np.ndarray]:
    """(buckets, capacity, fields), and a row with the count of each bucket's entries."""
    count = lengths.candidates(batch)
    tiles = None if lengths.q_ids is None else _by_segment(lengths, batch)
    if tiles is not None and len(tiles.first) <= 3 * count // 2:
        bucket, fields = entries_of(ArrayReader(), tiles, batch, buckets)
    else:  # Short segments are better off sharing tiles.
        bucket, fields = lengths.entries(ArrayReader(), np.arange(count), batch, buckets)
    rows = np.stack([fields[field] for field in Field], axis=1)
    table = np.zeros((len(buckets), capacity, len(Field)), np.int32)
    counts = np.bincount(bucket[bucket >= 0], minlength=len(buckets))
    for index, count in enumerate(counts):
        table[index, :count] = rows[bucket == index]
    return table, counts[None].astype(np.int32)


def _by_segment(lengths: Lengths, batch: Batch) -> Candidates:
    """Tiles that start where the segments do, so that their blocks are whole and pad no keys."""
    reader, ids = ArrayReader(), np.broadcast_to(lengths.q_ids, (batch.rows, batch.queries))
    starts = np.flatnonzero(np.diff(ids, prepend=ids[:, :1] - 1))
    sizes = np.diff(starts, append=ids.size)
    counts = -(-sizes // TILE)
    segment = np.repeat(np.arange(len(starts)), counts)
    row, start = np.divmod(starts[segment], batch.queries)
    first = start + TILE * (np.arange(len(segment)) - (counts.cumsum() - counts)[segment])
    own = reader.read(ids, row, start)
    k_start, k_end = reader.run(lengths.k_ids, row, own, own)
    rows = lengths.locate(reader, row * (lengths.candidates(batch) // batch.rows), batch)
    keys = k_start.clip(min=rows.k_start), k_end.clip(max=rows.k_end)
    return Candidates(first, row, start, start + sizes[segment], *keys, rows.shift)
