"""Sharding rules: the placements along one mesh dimension under which an op may run locally.

DTensor combines the rules over the mesh's dimensions, and moves the inputs to the cheapest.
It caches its choice by the arguments from an op's first integer or dtype on, so in every op such
an argument comes directly after the tensors.
"""

import itertools
import math
from typing import Any

import torch
from torch.distributed.tensor import Partial, Placement, Replicate, Shard
from torch.distributed.tensor.experimental import register_sharding

from nki_kernels.torch import attention_ops, decode_ops, sums  # noqa: F401 (defines the ops)

Rule = tuple[list[Placement | None], list[Placement | None]]
"""The outputs' placements and the inputs'. An absent input has None."""

OPS = torch.ops.nki_kernels
WHOLE = Replicate()


def _along(x: Any, axis: int | None) -> Placement | None:
    """Shard an axis, counted from the end. A tensor that broadcasts along it is replicated."""
    if x is None:
        return None
    if axis is None or x.ndim < -axis or x.shape[axis] == 1:
        return WHOLE
    return Shard(x.ndim + axis)


@register_sharding(OPS.matmul.default)
def _matmul(
    a: Any,
    b: Any,
    bias: Any = None,
    out_dtype: torch.dtype | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation: str | None = None,
) -> list[Rule]:
    rank = max(a.ndim, b.ndim)
    a_m, a_k = (-1, -2) if transpose_a else (-2, -1)
    b_k, b_n = (-1, -2) if transpose_b else (-2, -1)
    rules: list[Rule] = [([WHOLE], [WHOLE, WHOLE, _along(bias, None)])]
    axes = [(-2, a_m, None, None), (-1, None, b_n, -1)]  # of the result, a, b and bias
    axes += [(axis, axis, axis, None) for axis in range(-rank, -2)]
    for out_axis, a_axis, b_axis, bias_axis in axes:
        inputs = [_along(a, a_axis), _along(b, b_axis), _along(bias, bias_axis)]
        if inputs[:2] != [WHOLE, WHOLE]:
            rules.append(([Shard(rank + out_axis)], inputs))
    # A partial sum must be unrounded and have no epilogue; `matmul_ops.product` asks for one.
    exact = (out_dtype or a.tensor_meta.dtype) == torch.float32
    if exact and bias is None and activation is None:
        rules.append(([Partial()], [Shard(a.ndim + a_k), Shard(b.ndim + b_k), None]))
    return rules


@register_sharding([OPS.epilogue.default, OPS.activation_backward.default, OPS.add.default])
def _elementwise(x: Any, other: Any, *options: Any) -> list[Rule]:
    axes = [axis for axis in range(-x.ndim, 0) if x.shape[axis] != 1]
    return [([_along(x, axis)], [_along(x, axis), _along(other, axis)]) for axis in (None, *axes)]


def _groups_stay_whole(q: Any, k: Any) -> bool:
    """Whether any sharding of heads leaves each query head with its key head."""
    heads, key_heads = q.shape[1], k.shape[1]
    if key_heads in (1, heads):
        return True
    choices = itertools.product(*((1, size) for size in q.mesh.shape))
    # DTensor itself rules out more shards than key heads.
    return all(key_heads % shards == 0 for shards in map(math.prod, choices) if shards <= key_heads)


def _attention_inputs(*tensors: Any) -> list[list[Placement | None]]:
    """Placements of q, k, v, bias, mask, segment_ids and sinks: whole, by batch and by heads."""
    q, k, *_ = tensors
    splits: list[tuple[int | None, ...]] = [(None,) * 7]
    if q.shape[0] > 1:
        splits.append((-4, -4, -4, -4, -4, -2, None))
    if q.shape[1] > 1 and _groups_stay_whole(q, k):
        splits.append((-3, -3, -3, -3, -3, None, -1))
    return [[_along(x, axis) for x, axis in zip(tensors, axes, strict=True)] for axes in splits]


def _gradients(inputs: list[Placement | None], rows: Placement | None) -> list[Placement | None]:
    """An input that every device uses for its own rows gets a part of its gradient from each."""
    return [Partial() if place == WHOLE != rows else place or WHOLE for place in inputs]


@register_sharding(OPS.attention.default)
def _attention(*args: Any) -> list[Rule]:
    tensors = (*args, *[None] * 4)[:7]
    return [([inputs[0]] * 2, inputs) for inputs in _attention_inputs(*tensors)]


@register_sharding(OPS.attention_backward.default)
def _attention_backward(*args: Any) -> list[Rule]:
    q, k, v, _, _, _, d_lse, bias, mask, segment_ids, sinks, *numbers = (*args, *[None] * 10)[:16]
    rules: list[Rule] = []
    for inputs in _attention_inputs(q, k, v, bias, mask, segment_ids, sinks):
        rows = inputs[0]
        differentiated = [*inputs[:3], inputs[3] if numbers[-1] else None, inputs[6]]
        outputs = _gradients(differentiated, rows)
        results = [rows, rows, rows, None if d_lse is None else rows]
        rules.append((outputs, [*inputs[:3], *results, *inputs[3:]]))
    return rules


def _decode_inputs(*tensors: Any) -> list[list[Placement | None]]:
    """Placements of q, the caches, lengths, block_table and sinks: whole, by batch and by heads."""
    q, k, _, _, block_table, _ = tensors
    cache_batch = -4 if block_table is None else None  # pages belong to no one sequence
    splits: list[tuple[int | None, ...]] = [(None,) * 6]
    if q.shape[0] > 1:
        splits.append((-4, cache_batch, cache_batch, -1, -2, None))
    if q.shape[1] > 1 and _groups_stay_whole(q, k):
        splits.append((-3, -3, -3, None, None, -1))
    return [[_along(x, axis) for x, axis in zip(tensors, axes, strict=True)] for axes in splits]


@register_sharding(OPS.decode_attention.default)
def _decode_attention(*args: Any) -> list[Rule]:
    return [([inputs[0]] * 2, inputs) for inputs in _decode_inputs(*(*args, None, None)[:6])]


@register_sharding(OPS.decode_attention_backward.default)
def _decode_attention_backward(*args: Any) -> list[Rule]:
    rules: list[Rule] = []
    for inputs in _decode_inputs(*args[:6]):
        rows, d_lse = inputs[0], args[9]
        results = [rows, rows, rows, None if d_lse is None else rows]
        rules.append((_gradients([*inputs[:3], inputs[5]], rows), [*inputs, *results]))
    return rules
