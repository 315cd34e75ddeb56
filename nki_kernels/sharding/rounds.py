"""Running a layout in rounds, so that its partial results don't all exist at once.

Eight devices that share k each return the whole product in float32: sixteen times a bfloat16
result. Each round takes a part of every shard, and merges it before the next round begins.
"""

import itertools
from dataclasses import replace

from nki_kernels.core.partition import split
from nki_kernels.kernels.spans import ceil_div
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.layout import Layout, Shard


def rounds_needed(layout: Layout) -> int:
    """How many rounds keep the partials of each within half of the operands and results."""
    nbytes = sum(tensor.nbytes for tensor in layout.tensors.values())
    allowed = max(current().small_partial_bytes, nbytes // 2)
    length = _longest(layout)[0]
    count = max(1, min(ceil_div(layout.partial_bytes, allowed), length))
    # A count that divides the shards, if one is near, leaves a single shape to compile.
    return next((near for near in range(count, 2 * count) if length % near == 0), count)


def in_rounds(layout: Layout) -> Layout:
    """A layout of one round, cut into as many as it needs."""
    count, names = rounds_needed(layout), _longest(layout)[1]
    if count == 1:
        return layout
    shards = [part for shard in layout.shards for part in _cut(shard, names, count)]
    return replace(layout, shards=tuple(sorted(shards, key=lambda shard: shard.round)))


def _longest(layout: Layout) -> tuple[int, tuple[str, ...]]:
    """The length of the shards along the dimension to cut, and its names."""
    choices = itertools.product(layout.round_along, layout.shards)
    lengths = ((len(shard.spans[names[0]]), names) for names, shard in choices)
    return max(lengths, key=lambda pair: pair[0], default=(1, ()))


def _cut(shard: Shard, names: tuple[str, ...], count: int) -> list[Shard]:
    length = len(shard.spans[names[0]])
    parts = []
    for index, part in enumerate(filter(None, split(range(length), count))):
        spans = dict(shard.spans)
        for name in names:
            ratio = len(spans[name]) // length
            spans[name] = spans[name][part.start * ratio : part.stop * ratio]
        parts.append(replace(shard, spans=spans, round=index))
    return parts
