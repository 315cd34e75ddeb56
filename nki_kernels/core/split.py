"""Cutting a call that is too large for one launch into a grid of parts that are not."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter
from typing import NamedTuple, NoReturn

from nki_kernels.core.axes import Spans, Tensor, dimension_of
from nki_kernels.core.op import Call, Priced
from nki_kernels.core.partition import Box
from nki_kernels.core.plans import cheapest
from nki_kernels.kernels.spans import ceil_div
from nki_kernels.runtime.settings import current

MAX_ELEMENTS = 2**31 - 1
"""Of a tensor in a launch: a kernel's offsets are 32-bit."""
MAX_BYTES = 2**32 - 1
"""Of a tensor in a launch: a tile whose rows span more of HBM is reported to wrap around."""
MOST_SHAPES = 4
"""Of slices along a position. More are worth the merges that squares need."""


class Part(NamedTuple):
    spans: Spans
    fresh: Spans
    """What no earlier part has made. The last part reaches back, to have the others' shape."""
    without: tuple[str, ...] = ()
    """Operands and results that it leaves to another part, as they must count only once."""

    def boxes(self, call: Call) -> dict[str, Box]:
        """What it adds to each result."""
        return {n: t.box(self.fresh) for n, t in call.results.items() if n not in self.without}


class _Excess(NamedTuple):
    ratio: float
    """How many times over its limits a launch would be."""
    axes: Sequence[str | None]
    """Cutting any of these would help."""
    sizes: dict[str, int]


_ratio = attrgetter("ratio")


def parts_of(call: Call) -> list[Part]:
    """The parts of a simplified call, in the order that they run: none if it fits as it is."""
    if _excess(call).ratio <= 1:
        return []
    call = call.without_values()
    sizes = {axis: len(span) for axis, span in call.whole.items()}
    while (worst := _worst_excess(call, sizes)).ratio > 1:
        sizes |= _shortened(call, worst)
    parts = list(itertools.islice(_grid(call, sizes), current().max_launches + 1))
    if len(parts) > current().max_launches:
        _refuse(call)
    return _in_squares(call, sizes, parts) or parts


def typical_launch(call: Call) -> tuple[Call, int]:
    """The middle one of a call's launches, without values, and about how many there are."""
    call = call.op.simplified(call.without_values())
    if not (parts := parts_of(call)):
        return call, 1
    middle, summed = parts[(len(parts) - 1) // 2], summed_results(call, parts)
    launch, count = typical_launch(call.in_terms(summed).part(middle.spans, middle.without))
    return launch, count * len(parts)


def estimate(call: Call) -> Priced:
    """The planner's figures for all the launches of a call, without the merges between them."""
    launch, count = typical_launch(call)
    priced = cheapest(launch)
    assert priced is not None
    return Priced(priced.plan, count * priced.ns, count * priced.instructions)


def summed_results(call: Call, parts: list[Part]) -> set[str]:
    """Those of which several parts make the same box."""
    counts = Counter(place for part in parts for place in part.boxes(call).items())
    return {name for (name, _), count in counts.items() if count > 1}


def _in_squares(call: Call, sizes: dict[str, int], slices: list[Part]) -> list[Part]:
    """A grid of squares, in place of slices of many lengths, which are each compiled apart.

    Under a causal mask a square is either whole or on the diagonal. There are none for an op with
    a result along the second axis, or if they would take too many launches.
    """
    if call.op.positions is None or len(call.op.positions.axes) != 2:
        return []
    rows, columns = call.op.positions.axes
    shapes = {(len(part.spans[rows]), len(part.spans[columns])) for part in slices}
    if len(shapes) <= MOST_SHAPES or any(columns in t.axes for t in call.results.values()):
        return []
    grain = next(grains[rows] for grains in call.op.cuts if rows in grains)
    units = ceil_div(call.sizes[rows], grain)
    others = len(slices) // len({(part.spans[rows], part.spans[columns]) for part in slices})
    for count in (2**power for power in range(1, units.bit_length())):
        side = ceil_div(units, count) * grain
        if others * count * ceil_div(call.sizes[columns], side) > 2 * current().max_launches:
            break
        squares = sizes | {rows: side, columns: side}
        if _worst_excess(call, squares).ratio <= 1:
            parts = list(_grid(call, squares))
            return parts if len(parts) <= current().max_launches else []
    return []


def _worst_excess(call: Call, sizes: dict[str, int]) -> _Excess:
    samples = (call.part(p.spans, p.without) for p in _grid(call, sizes, _ends_and_middle))
    return max((_excess(call.op.simplified(part), part) for part in samples), key=_ratio)


def _excess(launch: Call, part: Call | None = None) -> _Excess:
    """Of `launch`, along the axes of the `part` that it was simplified from.

    Sizes come first, since planning a problem far past them may take long.
    """
    part = part or launch
    axes = part.op.operands(part.arguments)
    found = [
        _excess_of_size(part, tensor)
        for name, tensor in (part.operands | part.results).items()
        if not set(axes.get(name, ())) & set(part.op.gathered)
    ]
    for axis, most in part.op.longest.items():
        found.append(_Excess(launch.sizes[axis] / most, list(part.whole), part.sizes))
    if (worst := max(found, key=_ratio)).ratio > 1:
        return worst
    if (priced := cheapest(launch)) is None:
        # What overflows the chip under any plan is the depth of a sum.
        kept = {axis for tensor in part.results.values() for axis in tensor.axes}
        return _Excess(2, [axis for axis in part.whole if axis not in kept], part.sizes)
    return _Excess(priced.instructions / current().max_instructions, list(part.whole), part.sizes)


def _excess_of_size(part: Call, tensor: Tensor) -> _Excess:
    ratio = max(math.prod(tensor.shape) / MAX_ELEMENTS, tensor.nbytes / MAX_BYTES)
    is_stack = tensor.axes[:1] == (part.op.stacked,) and tensor.shape[0] > 1
    return _Excess(ratio, tensor.axes[:1] if is_stack else tensor.axes, part.sizes)


def _shortened(call: Call, excess: _Excess) -> dict[str, int]:
    """The first axis that can be cut further, with a size that covers it in even parts."""
    for grains in call.op.cuts:
        cuttable = {
            axis: _grain(call, axis, excess.sizes[axis], grains[dimension_of(axis)])
            for axis in call.whole
            if dimension_of(axis) in grains
            and (axis in excess.axes or call.op.groups.get(axis, "") in excess.axes)
        }
        cuttable = {axis: grain for axis, grain in cuttable.items() if excess.sizes[axis] > grain}
        if not cuttable:
            continue
        axis = max(cuttable, key=excess.sizes.__getitem__)
        # Axes that are cut together take turns, which keeps a part about square.
        ratio = min(excess.ratio, 2) if len(grains) > 1 else excess.ratio
        grain, size = cuttable[axis], excess.sizes[axis]
        most = max(1, min(int(size / ratio) // grain, ceil_div(size, grain) - 1))
        units = ceil_div(len(_extents(call, axis, most * grain)[0]), grain)
        return {axis: ceil_div(units, ceil_div(units, most)) * grain}
    raise ValueError(
        f"{_named(call)} can't be cut into launches within "
        f"max_instructions={current().max_instructions}: raise that" + _pin_less(call)
    )


def _grain(call: Call, axis: str, size: int, grain: int) -> int:
    """Whole groups, for as long as a part has several."""
    return group if (group := _group(call, axis)) and size > group else grain


def _group(call: Call, axis: str) -> int:
    counter = call.op.groups.get(axis)
    return call.sizes[axis] // call.sizes[counter] if counter else 0


def _extents(call: Call, axis: str, size: int) -> list[range]:
    """What parts of this size are cut from. One that holds less than a group stays within it."""
    whole, group = call.whole[axis], _group(call, axis)
    if size >= group:
        return [whole]
    return [whole[start : start + group] for start in whole[::group]]


def _grid(
    call: Call, sizes: dict[str, int], pick: Callable[[list], list] | None = None
) -> Iterator[Part]:
    """The parts of these sizes, less those that the positions rule out.

    With `pick`, only the first along each axis, or along a position those that it picks.
    """
    positions = call.op.positions
    last = positions.axes[-1] if positions else ""
    axes = [axis for axis in sizes if axis != last and axis not in call.op.groups.values()]
    _check_count(call, math.prod(ceil_div(call.sizes[axis], sizes[axis]) for axis in axes))
    cuts = [_cuts(call, axis, sizes[axis]) for axis in axes]
    if pick:
        varies = [bool(positions and axis in positions.axes) for axis in axes]
        cuts = [pick(cut) if varied else cut[:1] for cut, varied in zip(cuts, varies, strict=True)]
    for place in itertools.product(*cuts):
        spans = {axis: span for cut in place for axis, span in cut.spans.items()}
        fresh = {axis: span for cut in place for axis, span in cut.fresh.items()}
        if positions is None:
            yield Part(spans, fresh)
            continue
        reached = _reached(call, last, sizes[last], positions.reach(call, spans))
        for span in pick(reached) if pick else reached:
            without = () if span is reached[0] else positions.once
            yield Part(spans | {last: span}, fresh | {last: span}, without)


def _cuts(call: Call, axis: str, size: int) -> list[Part]:
    """The parts along one axis."""
    group, counter = _group(call, axis), call.op.groups.get(axis)
    names = {axis, counter} - {None} if size >= group else {axis}
    # An axis that some result is summed over must be covered exactly once.
    may_overlap = all(names.intersection(tensor.axes) for tensor in call.results.values())

    def with_groups(span: range) -> Spans:
        if counter is None:
            return {axis: span}
        return {axis: span, counter: range(span.start // group, ceil_div(span.stop, group))}

    cuts = []
    for extent in _extents(call, axis, size):
        for start in range(0, len(extent), size):
            fresh = extent[start : start + size]
            span = extent[-size:] if may_overlap and len(fresh) < size else fresh
            cuts.append(Part(with_groups(span), with_groups(fresh)))
    return cuts


def _reached(call: Call, axis: str, size: int, reach: range) -> list[range]:
    """Parts that cover `reach`. If a result has the axis they keep to one grid, to be summed."""
    _check_count(call, len(reach) / size)
    if any(axis in tensor.axes for tensor in call.results.values()):
        starts = range(reach.start - reach.start % size, reach.stop, size)
        return [call.whole[axis][start : start + size] for start in starts]
    return [reach[start : start + size] for start in range(0, len(reach), size)]


def _ends_and_middle(items: list) -> list:
    return [items[index] for index in sorted({0, len(items) // 2, len(items) - 1})]


def _check_count(call: Call, count: float) -> None:
    if count > current().max_launches:
        _refuse(call)


def _refuse(call: Call) -> NoReturn:
    settings = current()
    raise ValueError(
        f"{_named(call)} needs more than {settings.max_launches:,} launches of "
        f"{settings.max_instructions:,} instructions: cut it into smaller calls" + _pin_less(call)
    )


def _named(call: Call) -> str:
    shapes = [f"{name} {tensor.shape}" for name, tensor in call.operands.items()]
    return f"{call.op.name} of {', '.join(shapes[:3])}"


def _pin_less(call: Call) -> str:
    return ", or pin larger blocks" if call.pins and any(vars(call.pins).values()) else ""
