"""Sharing the batch and heads of any attention between devices."""

from collections.abc import Sequence

from nki_kernels.sharding.layout import Shard
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.partition import boxes_of, split

SINKS = ("sinks", "dsinks")
"""They count once in each row, so only the first place along the keys has them."""


def attention_shards(
    mesh: Mesh, batch: int, heads: int, kv_heads: int, by_keys: Sequence[dict[str, range]]
) -> tuple[Shard, ...]:
    """Every device's shards, given the ranges of each place along the mesh's keys."""
    items, by_heads = split(range(batch), mesh.batch), _head_spans(heads, kv_heads, mesh.heads)
    shards = []
    for device, place in enumerate(mesh.coordinates()):
        for head_spans in by_heads[place["heads"]]:
            spans = {"batch": items[place["batch"]], **head_spans, **by_keys[place["keys"]]}
            if all(spans.values()):
                shards.append(Shard(device, spans, without=SINKS if place["keys"] else ()))
    return tuple(shards)


def by_whole_heads(shards: Sequence[Shard]) -> tuple[tuple[str, ...], ...]:
    """What rounds may cut: whole heads, which leaves the balance between the keys as it is."""
    one_group = all(len(shard.spans["kv_heads"]) == 1 for shard in shards)
    return ("batch",), ("heads",) if one_group else ("kv_heads", "heads")


def _head_spans(heads: int, kv_heads: int, parts: int) -> list[list[dict[str, range]]]:
    """The heads of each part. A call takes whole groups, or some query heads of a single group.

    Groups are divided only if there are too few to go round, since their K and V are then
    loaded more than once and their gradients have to be summed.
    """
    group = heads // kv_heads
    unit = group if parts <= kv_heads else 1
    return [
        [
            {"heads": range(kv[0] * group + own[0], kv[-1] * group + own.stop), "kv_heads": kv}
            for kv, own in boxes_of(range(part.start * unit, part.stop * unit), (kv_heads, group))
        ]
        for part in split(range(heads // unit), parts)
    ]
