"""Cutting ranges and boxes: the arithmetic under every layout."""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TypeAlias, TypeVar

from nki_kernels.kernels.spans import ceil_div

Box: TypeAlias = tuple[range, ...]
Owner = TypeVar("Owner")


def split(span: range, parts: int) -> list[range]:
    """`parts` consecutive ranges whose lengths differ by at most one, the longer ones first."""
    length, longer = divmod(len(span), parts)
    cuts = [span.start + part * length + min(part, longer) for part in range(parts + 1)]
    return between(cuts)


def split_by_work(
    span: range, parts: int, work: Callable[[range], float], step: int
) -> list[range]:
    """`parts` consecutive ranges, cut at multiples of `step`, with the least work in the heaviest.

    `work` must not fall when a range grows.
    """
    stops = [*range(span.start + step - span.start % step, span.stop, step), span.stop]

    def cuts_within(limit: float) -> list[int]:
        cuts = [span.start]
        for _ in range(parts):
            fitting = bisect.bisect_right(stops, limit, key=lambda end: work(range(cuts[-1], end)))
            cuts.append(max(cuts[-1], stops[fitting - 1]) if fitting else cuts[-1])
        return cuts

    limits = range(math.ceil(work(span)) + 1)
    least = bisect.bisect_left(limits, True, key=lambda limit: cuts_within(limit)[-1] == span.stop)
    return between(cuts_within(least))


def between(cuts: Sequence[int]) -> list[range]:
    """The ranges from each cut to the next."""
    return [range(start, stop) for start, stop in itertools.pairwise(cuts)]


def boxes_of(flat: range, shape: Sequence[int]) -> list[Box]:
    """A few boxes that hold exactly the elements `flat` of an array of `shape`, counted by rows."""
    if not flat:
        return []
    if not shape:
        return [()]
    inner = math.prod(shape[1:])
    whole = range(ceil_div(flat.start, inner), flat.stop // inner)

    def within_row(part: range) -> list[Box]:
        row, start = divmod(part.start, inner)
        boxes = boxes_of(range(start, start + len(part)), shape[1:])
        return [(range(row, row + 1), *box) for box in boxes]

    if whole.start > whole.stop:
        return within_row(flat)
    return [
        *within_row(range(flat.start, whole.start * inner)),
        *([(whole, *map(range, shape[1:]))] if whole else []),
        *within_row(range(whole.stop * inner, flat.stop)),
    ]


def cells(boxes: Mapping[Owner, Box], done: Box = ()) -> Iterator[tuple[Box, tuple[Owner, ...]]]:
    """Cut overlapping boxes into disjoint cells, each with the owners of the boxes that hold it."""
    axis = len(done)
    if axis == len(next(iter(boxes.values()))):
        yield done, tuple(boxes)
        return
    edges = {edge for box in boxes.values() for edge in (box[axis].start, box[axis].stop)}
    for span in between(sorted(edges)):
        covering = {owner: box for owner, box in boxes.items() if span.start in box[axis]}
        if covering:
            yield from cells(covering, (*done, span))


def index_of(box: Box, within: Box | None = None) -> tuple[slice, ...]:
    """The index that takes `box` from a whole array, or from the part of it that is `within`."""
    starts = [0] * len(box) if within is None else [span.start for span in within]
    return tuple(slice(s.start - at, s.stop - at) for s, at in zip(box, starts, strict=True))


def shape_of(box: Box) -> tuple[int, ...]:
    return tuple(map(len, box))


def volume(box: Box) -> int:
    return math.prod(shape_of(box))
