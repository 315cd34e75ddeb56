"""Broadcasting and adding, where PyTorch's own would do the sums, in forward or in backward."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from nki_kernels.ops.rows.sums import sum_partials
from nki_kernels.torch.autograd import as_in_forward, note_settings
from nki_kernels.torch.launch import run
from nki_kernels.torch.library import Arguments, define
from nki_kernels.torch.matmul_ops import column_sums, like_first
from nki_kernels.torch.tensors import check_floats


def broadcast(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`x.expand(shape)`, whose gradient is summed by a kernel."""
    if tuple(x.shape) == tuple(shape):
        return x
    return _Broadcast.apply(x, tuple(shape)) if x.requires_grad else x.expand(shape)


class _Broadcast(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return x.expand(shape)

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple, output: Tensor) -> None:
        ctx.shape = inputs[0].shape
        note_settings(ctx)

    @staticmethod
    @as_in_forward
    def backward(ctx: Any, d_out: Tensor) -> tuple[Tensor, None]:
        own = (1,) * (d_out.ndim - len(ctx.shape)) + tuple(ctx.shape)
        summed = [axis for axis, size in enumerate(d_out.shape) if own[axis] != size]
        if summed:
            before = list(range(summed[0]))
            after = [axis for axis in range(summed[0], d_out.ndim) if axis not in summed]
            matrix = [math.prod([d_out.shape[axis] for axis in axes]) for axes in (summed, after)]
            terms = d_out.permute(before + summed + after).reshape(*own[: summed[0]], *matrix)
            d_out = column_sums(terms, d_out.dtype)
        return d_out.reshape(ctx.shape), None


def rounded(x: Tensor, like: Tensor) -> Tensor:
    """`x` in the dtype of `like`."""
    return x if x.dtype == like.dtype else run(sum_partials, [x], out_dtype=like.dtype)


def _add(arguments: Arguments) -> Tensor:
    """`x + y` in float32, rounded once. They have one shape, and any float dtypes."""
    x, y = arguments["x"], arguments["y"]
    check_floats(x=x, y=y)
    if x.shape != y.shape:
        raise ValueError(f"x has shape {tuple(x.shape)} and y {tuple(y.shape)}: make them equal")
    x_rows, y_rows = (term[None, None].flatten(0, -2) for term in (x, y))
    total = run(sum_partials, [x_rows], residual=y_rows, out_dtype=arguments["out_dtype"])
    return total.reshape(x.shape)


add = define("add", "(Tensor x, Tensor y, ScalarType out_dtype) -> Tensor", _add, like_first)
add.register_autograd(lambda ctx, d_out: (d_out, d_out, None))


def broadcast_add(x: Tensor, y: Tensor, out_dtype: torch.dtype) -> Tensor:
    shape = torch.broadcast_shapes(x.shape, y.shape)
    return add(broadcast(x, shape), broadcast(y, shape), out_dtype)


def plus(x: Tensor, y: Tensor | None) -> Tensor:
    """`x + y` for one shape, or x alone."""
    return x if y is None else add(x, y, torch.promote_types(x.dtype, y.dtype))


def forked(x: Tensor) -> tuple[Tensor, Tensor]:
    """`x` for two readers, whose gradients a kernel adds."""
    return _Fork.apply(x) if x.requires_grad and torch.is_grad_enabled() else (x, x)


def unshared(*tensors: Any) -> list[Any]:
    """With a tensor of its own for each repeat, as torch.compile needs for a Function's inputs."""
    found = list(tensors)
    for index, tensor in enumerate(tensors):
        earlier = [before for before in range(index) if tensors[before] is tensor]
        if earlier and tensor is not None:
            found[earlier[0]], second = forked(found[earlier[0]])
            found[index] = second.view_as(second)
    return found


class _Fork(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> tuple[Tensor, Tensor]:
        note_settings(ctx)
        return x.view_as(x), x.view_as(x)

    @staticmethod
    @as_in_forward
    def backward(ctx: Any, first: Tensor, second: Tensor) -> Tensor:
        return plus(first, second)
