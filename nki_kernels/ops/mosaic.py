"""A result put together from launches that each make a part of it, or a term of a part."""

import numpy as np

from nki_kernels.arrays import Array, as_dtype
from nki_kernels.sharding.merge import sum_partials

_MOST_TERMS = 8
"""The terms of one part that wait at a time, so that memory doesn't grow with the launches."""

_Place = tuple[tuple[int, int], ...]


class Mosaic:
    """An array of `like`'s shape. Terms are summed by a kernel, in float32, in the order given."""

    def __init__(self, like: Array, dtype: str) -> None:
        self.dtype = dtype
        self._like = like
        self._terms: dict[_Place, list[Array]] = {}

    def add(self, slices: tuple[slice, ...], terms: list[Array]) -> None:
        """Add terms, or none, to a part. Parts form a grid; an axis of size 1 takes any slice."""
        axes = zip(slices, self._like.shape, strict=True)
        place = tuple(part.indices(size)[:2] if size > 1 else (0, 1) for part, size in axes)
        waiting = self._terms.setdefault(place, [])
        if len(waiting) >= _MOST_TERMS:
            waiting[:] = [sum_partials(waiting, out_dtype="float32")]
        waiting.extend(terms)

    def whole(self) -> Array:
        """The array, rounded once. A part without terms is zeros."""
        if not self._terms:
            return np.zeros_like(self._like, dtype=as_dtype(self.dtype))
        return self._joined(sorted(self._terms), axis=0)

    def _joined(self, places: list[_Place], axis: int) -> Array:
        if len(places) == 1:
            return self._sum(places[0])
        runs: dict[tuple[int, int], list[_Place]] = {}
        for place in places:
            runs.setdefault(place[axis], []).append(place)
        parts = [self._joined(run, axis + 1) for run in runs.values()]
        return np.concatenate(parts, axis=axis) if len(parts) > 1 else parts[0]

    def _sum(self, place: _Place) -> Array:
        terms = self._terms[place]
        if not terms:
            shape = tuple(stop - start for start, stop in place)
            return np.zeros_like(self._like, dtype=as_dtype(self.dtype), shape=shape)
        if len(terms) == 1 and terms[0].dtype.name == self.dtype:
            return terms[0]
        return sum_partials(terms, out_dtype=self.dtype)
