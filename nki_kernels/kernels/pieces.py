"""Dealing consecutive things to the partitions in runs, which is what the DMA moves fastest.

A *piece* is `lanes * run` consecutive things, of which each of `lanes` partitions holds a *run*.
This module imports nothing, so the planners count the very pieces that the kernels loop over.
"""

LANES = 128


def pieces(start: int, stop: int, run: int, whole_runs: bool = False) -> list[tuple[int, int, int]]:
    """(first, lanes, run) for each piece of the range from `start` to `stop`.

    A short piece has shorter runs, which keeps every lane and DMA engine at work. With
    `whole_runs`, for a range that is a multiple of `run`, it has fewer lanes instead.
    """
    found = []
    while start < stop:
        size = run if whole_runs else max(1, min(run, (stop - start) // LANES))
        lanes = min(LANES, (stop - start) // size)
        found.append((start, lanes, size))
        start += lanes * size
    return found


def due(index: int, count: int) -> list[int]:
    """`[index]` if it is one of `count` steps, and nothing while a pipeline fills or drains."""
    return [index] if 0 <= index < count else []
