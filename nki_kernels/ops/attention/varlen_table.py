"""Building the table of work on the host, where it can read the lengths."""

import numpy as np

from nki_kernels.kernels.attention.varlen_entries import Lengths
from nki_kernels.kernels.attention.varlen_records import Batch, Bucket, Field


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
    number = np.arange(lengths.candidates(batch))
    bucket, fields = lengths.entries(ArrayReader(), number, batch, buckets)
    rows = np.stack([fields[field] for field in Field], axis=1)
    table = np.zeros((len(buckets), capacity, len(Field)), np.int32)
    counts = np.bincount(bucket[bucket >= 0], minlength=len(buckets))
    for index, count in enumerate(counts):
        table[index, :count] = rows[bucket == index]
    return table, counts[None].astype(np.int32)
