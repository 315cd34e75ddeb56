"""Dealing consecutive things to the partitions in runs, which is what the DMA moves fastest."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from .spans import TILE


class Piece(NamedTuple):
    """The things from `start` on, of which each of so many `partitions` holds a `run`."""

    start: int
    partitions: int
    run: int

    @property
    def slice(self) -> slice:
        return slice(self.start, self.start + self.partitions * self.run)

    def of(self, hbm: Any) -> Any:
        """Its part of a tensor's first axis, as two axes: (partitions, run)."""
        return hbm[self.slice].reshape_dim(0, (self.partitions, self.run))


def pieces(start: int, stop: int, run: int, whole_runs: bool = False) -> Iterator[Piece]:
    """The range from `start` to `stop`, in pieces.

    A short piece has shorter runs, which keeps every DMA engine at work. With `whole_runs`, for a
    range that is a multiple of `run`, it has fewer partitions instead.
    """
    while start < stop:
        size = run if whole_runs else max(1, min(run, (stop - start) // TILE))
        partitions = min(TILE, (stop - start) // size)
        yield Piece(start, partitions, size)
        start += partitions * size
