"""From a call and a mesh to each device's shards, by the op's description."""

import itertools
import math

from nki_kernels.core.axes import Spans, dimension_of
from nki_kernels.core.op import Call
from nki_kernels.core.partition import boxes_of, split
from nki_kernels.sharding.layout import Layout, Shard
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.rounds import in_rounds


def layout_on(call: Call, mesh: Mesh) -> Layout:
    op, reduction = call.op, call.op.reduction
    shares = {name: _shares(call, name, getattr(mesh, name)) for name in op.mesh}
    shards = []
    for device, place in enumerate(mesh.coordinates()):
        without = op.positions.once if op.positions and place[op.positions.axes[-1]] else ()
        for each in itertools.product(*(shares[name][place[name]] for name in op.mesh)):
            spans = call.whole | {axis: span for spans in each for axis, span in spans.items()}
            if all(spans.values()):
                shards.append(Shard(device, spans, without=without))
    layout = Layout(
        op.name,
        mesh,
        call.operands,
        call.results,
        tuple(shards),
        tuple(name for name in call.operands if reduction and name in reduction.deferred),
        dict(reduction.merged_with) if reduction else {},
        _round_along(call, shards),
    )
    return in_rounds(layout)


def axes_along(call: Call, dimension: str) -> dict[str, int]:
    """The axes that a dimension of the mesh cuts, with their sizes."""
    return {axis: len(s) for axis, s in call.whole.items() if dimension_of(axis) == dimension}


def _shares(call: Call, dimension: str, count: int) -> list[list[Spans]]:
    """For each place along a dimension of the mesh, its parts of the problem."""
    positions, sizes = call.op.positions, axes_along(call, dimension)
    if positions and dimension == positions.axes[-1]:
        shares = [[spans] for spans in positions.shares(call, count)]
        return shares + [[]] * (count - len(shares))
    if dimension in call.op.groups:
        return _grouped_shares(call, dimension, count)
    return [
        [dict(zip(sizes, box, strict=True)) for box in boxes_of(share, tuple(sizes.values()))]
        for share in split(range(math.prod(sizes.values())), count)
    ]


def _grouped_shares(call: Call, axis: str, count: int) -> list[list[Spans]]:
    """A part is whole groups, or some of one group.

    Groups are divided only if there are too few to go round, since what they share is then loaded
    more than once and its gradient has to be summed.
    """
    counter = call.op.groups[axis]
    groups = call.sizes[counter]
    size = call.sizes[axis] // groups
    unit = size if count <= groups else 1
    return [
        [
            {axis: range(some[0] * size + own[0], some[-1] * size + own.stop), counter: some}
            for some, own in boxes_of(range(share.start * unit, share.stop * unit), (groups, size))
        ]
        for share in split(range(groups * size // unit), count)
    ]


def _round_along(call: Call, shards: list[Shard]) -> tuple[tuple[str, ...], ...]:
    """What rounds may cut: the first result's axes, but no position, as that would upset shares."""
    op = call.op
    along: list[tuple[str, ...]] = []
    for axis in filter(None, next((result.axes for result in call.results.values()), ())):
        counter = op.groups.get(axis)
        if counter and any(len(shard.spans[counter]) > 1 for shard in shards):
            along.append((counter, axis))
        elif not (op.positions and axis in op.positions.axes):
            along.append((axis,))
    return tuple(along)
