"""Cutting an axis into spans, of which the last may be short.

This module imports no NKI, so the planners count the very spans that the kernels loop over.
"""

from dataclasses import dataclass

TILE = 128
"""The partitions of SBUF, and the rows and columns of the tensor engine."""
BANK = 512
"""The float32 columns of a PSUM bank: the widest result of one matmul instruction."""


@dataclass(unsafe_hash=True)  # Not frozen, since users' kernels may assign to its fields.
class Span:
    """The `size` indices from `start` up to `stop`. Index with it as `x[rows.slice]`."""

    start: int
    stop: int
    size: int

    @property
    def slice(self) -> slice:
        return slice(self.start, self.stop)

    def shifted(self, by: int) -> "Span":
        return span(self.start + by, self.stop + by)


def span(start: int, stop: int) -> Span:
    return Span(start, stop, stop - start)


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step


def spans(start: int, stop: int, step: int) -> list[Span]:
    """The range from `start` to `stop` in pieces of `step`."""
    return [span(first, min(first + step, stop)) for first in range(start, stop, step)]


def share(count: int, parts: int, index: int) -> Span:
    """Part `index` of `count` things cut into `parts`. Earlier parts get the odd ones."""
    size, odd = divmod(count, parts)
    return span(index * size + min(index, odd), (index + 1) * size + min(index + 1, odd))


def whole_tiles(size: int, parts: int, index: int, tile: int = TILE) -> Span:
    """`share` of an axis that is cut only between tiles."""
    tiles = share(ceil_div(size, tile), parts, index)
    return span(min(size, tiles.start * tile), min(size, tiles.stop * tile))


def even_spans(whole: Span, most: int, tile: int = TILE) -> list[Span]:
    """The fewest parts of up to `most`, about equal, and cut only between tiles."""
    count = ceil_div(whole.size, most)
    return [whole_tiles(whole.size, count, i, tile).shifted(whole.start) for i in range(count)]


def tile_runs(start: int, stop: int, step: int) -> list[Span]:
    """`spans` of whole tiles, and then any short last tile alone."""
    whole = max(stop // TILE * TILE, start)
    return [*spans(start, whole, step), *spans(whole, stop, TILE)]
