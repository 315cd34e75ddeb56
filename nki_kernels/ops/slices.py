"""Running a problem that is too large for one launch as several, all of one compiled shape."""

from collections.abc import Callable

import numpy as np

from nki_kernels.arrays import Array


def in_equal_slices(
    count: int, size: int, run: Callable[[slice], tuple[Array, ...]], axis: int = 0
) -> tuple[Array, ...]:
    """Join along `axis` what `run` returns for slices of `size` that cover `count`.

    The last slice reaches back into the one before, so as to be as long as the others.
    """
    if size >= count:
        return run(slice(0, count))
    parts = []
    for start in range(0, count, size):
        first = min(start, count - size)
        fresh = (*[slice(None)] * axis, slice(start - first, None))
        results = run(slice(first, first + size))
        parts.append([None if result is None else result[fresh] for result in results])
    return tuple(
        None if column[0] is None else np.concatenate(column, axis=axis)
        for column in zip(*parts, strict=True)
    )
