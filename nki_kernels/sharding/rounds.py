"""Running a layout in rounds, so that its partial results don't all exist at once.

Eight devices that share k each return the whole product in float32: sixteen times a bfloat16
result. Each round takes a part of every shard, and merges it before the next round begins.
"""

from collections.abc import Sequence
from dataclasses import replace

from nki_kernels.plan.arithmetic import ceil_div
from nki_kernels.sharding.layout import Layout, Shard
from nki_kernels.sharding.partition import split

SMALL_BYTES = 32 * 2**20
"""Partials of this size are never worth the further launches of another round."""


def in_rounds(layout: Layout, choices: Sequence[tuple[str, ...]]) -> Layout:
    """`layout`, with no round's partials much above half the size of its operands and results.

    Each choice names a dimension that shards may be cut along, then any that follow it in
    proportion, as query heads follow key heads. The longest is taken.
    """
    allowed = max(SMALL_BYTES, sum(tensor.nbytes for tensor in layout.tensors.values()) // 2)
    wanted = ceil_div(layout.partial_bytes, allowed)
    if wanted <= 1:
        return layout
    longest = {names: max(len(s.spans[names[0]]) for s in layout.shards) for names in choices}
    names = max(longest, key=longest.__getitem__)
    count = min(wanted, longest[names])
    # A count that divides the shards, if one is near, leaves a single shape to compile.
    count = next((near for near in range(count, 2 * count) if longest[names] % near == 0), count)
    shards = [part for shard in layout.shards for part in _cut(shard, names, count)]
    return replace(layout, shards=tuple(sorted(shards, key=lambda shard: shard.round)))


def _cut(shard: Shard, names: tuple[str, ...], count: int) -> list[Shard]:
    length = len(shard.spans[names[0]])
    parts = []
    for turn, part in enumerate(filter(None, split(range(length), count))):
        spans = dict(shard.spans)
        for name in names:
            ratio = len(spans[name]) // length
            spans[name] = spans[name][part.start * ratio : part.stop * ratio]
        parts.append(replace(shard, spans=spans, round=turn))
    return parts
