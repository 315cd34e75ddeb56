"""Sharding rules: the placements along one mesh dimension under which an op may run locally.

DTensor combines the rules over the mesh's dimensions, and moves the inputs to the cheapest.
It caches its choice by the arguments from an op's first integer or dtype on, so in every op such
an argument comes directly after the tensors.
"""

import functools
import itertools
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from nki_kernels.core.axes import dimension_of, followed, times
from nki_kernels.core.op import Op
from nki_kernels.torch import ops, sums  # noqa: F401 (they define the ops)
from nki_kernels.torch.library import DESCRIBED, Arguments, named, parameters, result_dtype

Rule = tuple[list[Placement | None], list[Placement | None]]
"""The outputs' placements and the inputs'. An absent input has None."""

OPS = torch.ops.nki_kernels
WHOLE = Replicate()


def _rules(op: Op, *args: Any) -> list[Rule]:
    """Everything whole, or sharded along any one axis that the op's meshes may share."""
    arguments = named(op.schema, args)
    positions = op.positions.axes if op.positions and not op.positions.only_adds else ()
    tensors = [name for name, x in parameters(op.schema).items() if "Tensor" in str(x.type)]
    sizes, axes = op.sizes_of(arguments), op.axes_of(arguments)

    multiples = {axis for own in axes.values() for axis in own if times(axis) > 1}

    def inputs(names: set[str | None]) -> list[Placement | None]:
        places = {n: _along(axes.get(n, ()), names) for n in tensors}
        places |= dict.fromkeys(_added_once(op, names), Partial())
        return [None if arguments[n] is None else places[n] for n in tensors]

    rules: list[Rule] = [([WHOLE] * len(op.results(arguments)), inputs(set()))]
    for axis, size in sizes.items():
        counter = op.groups.get(axis)
        if size == 1 or dimension_of(axis) not in op.mesh or axis in positions:
            continue
        if counter and not _groups_stay_whole(size, sizes[counter], args[0].mesh.shape):
            continue
        if axis in multiples and size % _shards_along(axis, axes, arguments):
            continue
        names = {axis, counter} - {None}
        outputs = [_output(op, result, arguments, names) for result in op.results(arguments)]
        if None not in outputs:
            rules.append((outputs, inputs(names)))
    return rules


def _added_once(op: Op, names: set[str | None]) -> tuple[str, ...]:
    """The operands of which each device adds a share, and their gradients, which each has whole."""
    return op.positions.once if op.positions and op.positions.axes[-1] in names else ()


def _along(axes: tuple[str | None, ...], names: set[str | None]) -> Placement:
    """A tensor that lacks the axis, or broadcasts along it, is replicated."""
    return next((Shard(index) for index, axis in enumerate(axes) if axis in names), WHOLE)


def _output(op: Op, result: str, arguments: Arguments, names: set[str | None]) -> Placement | None:
    """None if the devices' results can't be put together by PyTorch's collectives."""
    if result not in op.wanted(arguments) or result in _added_once(op, names):
        return WHOLE
    place = _along(followed(op.shape_of(result, arguments), op.results(arguments)[result]), names)
    if place != WHOLE:
        return place
    if op.source_of(result, arguments) or result in op.saved:  # Each has those of its own rows.
        return Partial()
    # A partial sum has no epilogue, and is rounded only on request: see `matmul_ops._gradient`.
    dtype = result_dtype(op, result, arguments, lambda x: x.tensor_meta.dtype)
    reduction = op.reduction
    is_sum = reduction and all(arguments.get(name) is None for name in reduction.deferred)
    return Partial() if is_sum and dtype in (torch.float32, arguments.get("out_dtype")) else None


def _shards_along(axis: str, axes: Mapping[str, tuple], arguments: Arguments) -> int:
    """How many parts the operands have that axis in, as they come."""
    ways = {
        dimension: arguments[name].mesh.size(dimension)
        for name, own in axes.items()
        for dimension, place in enumerate(arguments[name].placements)
        if hasattr(place, "dim") and own[place.dim] == axis
    }
    return math.prod(ways.values())


def _divides_evenly(size: int, mesh: tuple[int, ...]) -> bool:
    """However the mesh may shard an axis. DTensor itself rules out more shards than elements."""
    choices = itertools.product(*((1, each) for each in mesh))
    return all(size % shards == 0 for shards in map(math.prod, choices) if shards <= size)


def _groups_stay_whole(members: int, groups: int, mesh: tuple[int, ...]) -> bool:
    """Whether any sharding leaves each query head with its key head."""
    return groups in (1, members) or _divides_evenly(groups, mesh)


def _elementwise(x: Any, *others: Any) -> list[Rule]:
    names = tuple(map(str, range(x.ndim)))

    def place(tensor: Any, axis: str) -> Placement | None:
        return None if tensor is None else _along(followed(tuple(tensor.shape), names), {axis})

    axes = ("", *filter(None, followed(tuple(x.shape), names)))
    return [([place(x, axis)], [place(each, axis) for each in (x, *others)]) for axis in axes]


@register_sharding(OPS.total.default)
def _total(x: Any) -> list[Rule]:
    summed: list[Rule] = [([Partial()], [Shard(axis)]) for axis in range(x.ndim)]
    return [([WHOLE], [WHOLE]), *summed]


@register_sharding(OPS.add.default)
def _add(x: Any, y: Any, out_dtype: Any) -> list[Rule]:
    return _elementwise(x, y)


@register_sharding(OPS.epilogue.default)
def _epilogue(x: Any, bias: Any, dtype: Any, activation: Any, residual: Any = None) -> list[Rule]:
    return _elementwise(x, bias, residual)


for _op in (op for op in DESCRIBED if not op.updates):  # DTensor might hand those a copy.
    register_sharding(getattr(OPS, _op.name).default)(functools.partial(_rules, _op))
