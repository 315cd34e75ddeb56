"""The matmul custom op, and its gradients as further matmuls."""

import math
from typing import Any

import torch
from torch import Tensor

from nki_kernels.ops import activation_backward as activation_op
from nki_kernels.ops import matmul as matmul_op
from nki_kernels.sharding.merge import sum_partials
from nki_kernels.torch.launch import run
from nki_kernels.torch.library import as_in_forward, autocast_input, define, note_settings
from nki_kernels.torch.tensors import check_floats, numpy_dtype, with_rank

Gradients = tuple[Tensor | None, ...]


def _check(a: Tensor, b: Tensor, bias: Tensor | None) -> None:
    check_floats(a=a, b=b, bias=bias)
    if a.dtype != b.dtype:
        raise TypeError(
            f"the operands have dtypes {a.dtype} and {b.dtype}: "
            "convert one of them, or use torch.autocast"
        )
    if a.ndim < 2 or b.ndim < 2:
        raise ValueError(f"a and b have {a.ndim} and {b.ndim} dimensions: each needs 2 or more")
    if bias is not None and bias.ndim != 1:
        raise ValueError(f"bias has shape {tuple(bias.shape)}: give it one value for each column")


def _fake_matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None,
    out_dtype: torch.dtype | None,
    transpose_a: bool,
    transpose_b: bool,
    activation: str | None,
) -> Tensor:
    _check(a, b, bias)
    batch = torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    m, n = a.shape[-1 if transpose_a else -2], b.shape[-2 if transpose_b else -1]
    return a.new_empty((*batch, m, n), dtype=out_dtype)


@define(_fake_matmul, autocast=("a", "b"))
def matmul(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation: str | None = None,
) -> Tensor:
    """`activation(a @ b + bias)`, with the meanings of `nki_kernels.matmul`."""
    _check(a, b, bias)
    a, transpose_a = _as_stored(a, transpose_a)
    b, transpose_b = _as_stored(b, transpose_b)
    return run(
        matmul_op.matmul,
        a,
        b,
        bias=bias,
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        activation=activation,
        out_dtype=numpy_dtype(out_dtype or a.dtype),
    )


def _as_stored(x: Tensor, transposed: bool) -> tuple[Tensor, bool]:
    """Undo a view such as `weight.T`: the kernel reads either layout without a copy."""
    if x.ndim >= 2 and not x.is_contiguous() and x.mT.is_contiguous():
        return x.mT, not transposed
    return x, transposed


@define(lambda sums, bias, out_dtype, activation: sums.new_empty(sums.shape, dtype=out_dtype))
def epilogue(
    sums: Tensor, bias: Tensor | None, out_dtype: torch.dtype, activation: str | None
) -> Tensor:
    """`activation(sums + bias)` of a float32 product that was summed across devices."""
    dtype = numpy_dtype(out_dtype)
    return run(sum_partials, [sums], bias=bias, activation=activation, out_dtype=dtype)


@define(lambda x, d_out, out_dtype, activation: x.new_empty(x.shape, dtype=out_dtype))
def activation_backward(
    x: Tensor, d_out: Tensor, out_dtype: torch.dtype, activation: str
) -> Tensor:
    """`d_out` times the activation's slope at `x`."""
    dtype = numpy_dtype(out_dtype)
    return run(activation_op.activation_backward, x, d_out, activation, out_dtype=dtype)


def product(
    a: Tensor,
    b: Tensor,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation: str | None = None,
) -> Tensor:
    """The matmul op, which for DTensors sharded along K also finishes the sum across devices."""
    options = (bias, out_dtype, transpose_a, transpose_b, activation)
    if _sharded_on(a, -2 if transpose_a else -1) or _sharded_on(b, -1 if transpose_b else -2):
        return _ProductAcrossDevices.apply(autocast_input(a), autocast_input(b), *options)
    return matmul(a, b, *options)


def column_sums(x: Tensor, out_dtype: torch.dtype) -> Tensor:
    """(..., M, N) summed to (..., 1, N), in float32, as a product with ones."""
    return product(x.new_ones((1, x.shape[-2])), x, None, out_dtype)


def _sharded_on(x: Tensor, axis: int) -> bool:
    placements = getattr(x, "placements", ())
    return any(getattr(place, "dim", None) in (axis, x.ndim + axis) for place in placements)


def _save(ctx: Any, inputs: tuple, output: Tensor) -> None:
    a, b, bias, _, ctx.transpose_a, ctx.transpose_b, ctx.activation = inputs
    ctx.save_for_backward(a, b, bias)
    note_settings(ctx)


@as_in_forward
def _backward(ctx: Any, d_out: Tensor) -> Gradients:
    a, b, bias = ctx.saved_tensors
    flip_a, flip_b = ctx.transpose_a, ctx.transpose_b
    if ctx.activation is not None:
        # The fused forward never stored the activation's input, so it is computed again.
        sums = product(a, b, bias, torch.float32, flip_a, flip_b)
        d_out = activation_backward(sums, d_out, a.dtype, ctx.activation)
    d_out = d_out.to(a.dtype)

    d_a = d_b = d_bias = None
    if ctx.needs_input_grad[0]:
        terms = (b, d_out, flip_b, True) if flip_a else (d_out, b, False, not flip_b)
        d_a = _gradient(a, *terms)
    if ctx.needs_input_grad[1]:
        terms = (d_out, a, True, flip_a) if flip_b else (a, d_out, not flip_a, False)
        d_b = _gradient(b, *terms)
    if bias is not None and ctx.needs_input_grad[2]:
        d_bias = column_sums(d_out.flatten(0, -2), bias.dtype).reshape(bias.shape)
    return (d_a, d_b, d_bias, None, None, None, None)


def _gradient(of: Tensor, x: Tensor, y: Tensor, transpose_x: bool, transpose_y: bool) -> Tensor:
    """`x @ y`, summed over the batch axes along which `of` was broadcast.

    Those axes become part of K, so that one launch makes the whole sum in float32.
    """
    batch = torch.broadcast_shapes(x.shape[:-2], y.shape[:-2])
    own = (1,) * (len(batch) + 2 - of.ndim) + tuple(of.shape)
    summed = [axis for axis, size in enumerate(batch) if own[axis] == 1 and size != 1]
    if summed:
        x, y = (with_rank(t, len(own)) for t in (x, y))
        x, y = _fold(x, summed, k_first=transpose_x), _fold(y, summed, k_first=not transpose_y)
    return product(x, y, None, None, transpose_x, transpose_y).reshape(of.shape)


def _fold(x: Tensor, axes: list[int], k_first: bool) -> Tensor:
    """Merge batch axes into K, which is the first or the second of the last two axes."""
    kept = [axis for axis in range(x.ndim - 2) if axis not in axes]
    rows, columns = [x.ndim - 2], [x.ndim - 1]
    rows, columns = (axes + rows, columns) if k_first else (rows, axes + columns)
    matrix = [math.prod([x.shape[axis] for axis in group]) for group in (rows, columns)]
    return x.permute(kept + rows + columns).reshape([x.shape[axis] for axis in kept] + matrix)


matmul.register_autograd(_backward, setup_context=_save)


class _ProductAcrossDevices(torch.autograd.Function):
    """Partial sums travel as float32; bias, activation and rounding follow their sum, once."""

    @staticmethod
    def forward(
        a: Tensor,
        b: Tensor,
        bias: Tensor | None,
        out_dtype: torch.dtype | None,
        transpose_a: bool,
        transpose_b: bool,
        activation: str | None,
    ) -> Tensor:
        sums = matmul(a, b, None, torch.float32, transpose_a, transpose_b)
        out_dtype = out_dtype or a.dtype
        if bias is None and activation is None and out_dtype == torch.float32:
            return sums
        return epilogue(sums, bias, out_dtype, activation)

    setup_context = staticmethod(_save)
    backward = staticmethod(_backward)
