"""A weight in 8 bits as a tensor that autograd, torch.compile and DTensor take for a plain one."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import astuple
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import return_and_correct_aliasing

from nki_kernels.arrays import Array
from nki_kernels.core import quantized
from nki_kernels.kernels.matmul.schedule import Format
from nki_kernels.ops.matmul.weights import stored
from nki_kernels.torch.tensors import DeviceArray, check_floats

aten = torch.ops.aten

RULES: dict[Any, Callable[..., Any]] = {}
"""What an op does with a `Quantized`, by the op. The custom ops that take one add themselves."""
_FROZEN = "it is frozen, so resize the model or merge its adapters before you quantize it"


class Quantized(Tensor):
    """`nki_kernels.Quantized` as a frozen tensor. `quantize` makes one.

    Its shape is the weight's, and its dtype that of the activations which it multiplies. It can be
    sliced, transposed, moved, copied and saved. It never turns into floats unless it is asked to.
    """

    codes: Tensor
    """(..., in, out), as bytes: PyTorch has no dtype for the fp8 that stops at 240."""
    scales: Tensor
    format: Format
    transposed: bool
    """Whether this is the view `weight.mT`."""
    shares_scales = False
    """Whether this is a view with a scale that other codes have too, which makes it read-only."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls,
        codes: Tensor,
        scales: Tensor,
        format: Format,
        dtype: torch.dtype,
        transposed: bool = False,
    ) -> Quantized:
        shape = [*codes.shape[:-2], codes.shape[-1], codes.shape[-2]]
        strides = list(torch._prims_common.make_contiguous_strides_for(shape))
        if transposed:
            shape[-2:], strides[-2:] = shape[:-3:-1], strides[:-3:-1]
        return Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=codes.device)

    def __init__(
        self,
        codes: Tensor,
        scales: Tensor,
        format: Format,
        dtype: torch.dtype,
        transposed: bool = False,
    ) -> None:
        self.codes, self.scales, self.format, self.transposed = codes, scales, format, transposed

    def requires_grad_(self, mode: bool = True) -> Quantized:
        """It stays frozen, also when all of a model's parameters are told to learn."""
        return self

    def as_arrays(self, as_array: Callable[[Tensor], Array]) -> quantized.Quantized:
        """What the numpy ops take."""
        if self.transposed:
            raise ValueError("this op takes a quantized weight only as it was made, not transposed")
        codes, scales = as_array(self.codes.mT), as_array(self.scales)
        return quantized.Quantized.of(codes, scales, self.format)

    def dequantize(self) -> Tensor:
        """The values as a plain tensor on the same device. They are worked out on the host."""
        from_host = self.cpu().mT if self.transposed else self.cpu()
        values = torch.from_numpy(from_host.as_arrays(Tensor.numpy).dequantize())  # type: ignore[attr-defined]
        return (values.mT if self.transposed else values).to(self.device, self.dtype)

    @property
    def description(self) -> str:
        """All but its two tensors, as a custom op can take it."""
        return repr((astuple(self.format), str(self.dtype).removeprefix("torch."), self.transposed))

    @classmethod
    def described(cls, codes: Tensor, scales: Tensor, description: str) -> Quantized:
        format, dtype, transposed = ast.literal_eval(description)
        return cls(codes, scales, Format(*format), getattr(torch, dtype), transposed)

    def __tensor_flatten__(self) -> tuple[list[str], str]:
        return ["codes", "scales"], self.description

    @staticmethod
    def __tensor_unflatten__(inner: dict[str, Tensor], description: str, *_: Any) -> Quantized:
        return Quantized.described(inner["codes"], inner["scales"], description)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if op.overloadpacket not in RULES:
            if (made := op.decompose(*args, **kwargs)) is not NotImplemented:
                return made
            raise NotImplementedError(f"{op} can't take a quantized weight: {_remedy(op)}")
        made = RULES[op.overloadpacket](*args, **kwargs)
        is_view = op.is_view and isinstance(made, Quantized)
        return return_and_correct_aliasing(op, args, kwargs, made) if is_view else made

    def __repr__(self) -> str:  # type: ignore[override]
        block = f", block={self.format.block}" if self.format.in_blocks else ""
        where = f"dtype={self.dtype}, device='{self.device}'"
        return f"Quantized({tuple(self.shape)}, {self.format.dtype!r}{block}, {where})"


def _remedy(op: Any) -> str:
    if "c10d" in op.namespace:
        return "quantize the DTensor, or distribute it with src_data_rank=None"
    return _FROZEN if op._schema.is_mutable else "call dequantize() on it first"


torch.serialization.add_safe_globals([Quantized, Format])


def _rule(*ops: Any) -> Callable[[Callable], Callable]:
    def register(function: Callable) -> Callable:
        RULES.update(dict.fromkeys(ops, function))
        return function

    return register


def _each(w: Quantized, function: Callable[[Tensor], Tensor], dtype: Any = None) -> Quantized:
    return Quantized(
        function(w.codes), function(w.scales), w.format, dtype or w.dtype, w.transposed
    )


def _viewed(w: Quantized, view: Callable[[quantized.Quantized], quantized.Quantized]) -> Quantized:
    """The numpy class knows which scales go with which codes."""
    arrays = view(w.as_arrays(DeviceArray))
    codes, scales = stored(arrays)
    assert scales is not None
    made = Quantized(codes.tensor, scales.tensor, arrays.format, w.dtype)
    return _view_of(w, made, cuts_blocks=made.format.block != w.format.block)


def _view_of(w: Quantized, view: Quantized, cuts_blocks: bool = False) -> Quantized:
    view.shares_scales |= w.shares_scales or cuts_blocks
    return view


def _cuts_blocks(w: Quantized, axis: int, index: Any) -> bool:
    if axis < w.ndim - 2 or not isinstance(index, slice):
        return False
    length = w.shape[axis]
    size, offset = w.format.block[axis - w.ndim] or length, w.format.offset[axis - w.ndim]
    return any(0 < edge < length and (offset + edge) % size for edge in index.indices(length)[:2])


@_rule(aten.detach, aten.alias)
def _alias(w: Quantized) -> Quantized:
    return _view_of(w, _each(w, Tensor.detach))


@_rule(aten.clone)
def _clone(w: Quantized, **options: Any) -> Quantized:
    return _each(w, lambda x: x.clone(memory_format=torch.contiguous_format))


@_rule(aten._to_copy)
def _to(w: Quantized, dtype: Any = None, device: Any = None, **options: Any) -> Quantized:
    """Another dtype alone shares the codes and scales, so autocast costs nothing."""
    check_floats(**{"a quantized weight": torch.empty(0, dtype=dtype or w.dtype, device="meta")})
    if dtype in (None, w.dtype) or device not in (None, w.device):
        return _each(w, lambda x: x.to(device or w.device, copy=True), dtype)
    return _view_of(w, _each(w, Tensor.detach, dtype))


@_rule(aten.empty_like)
def _empty_like(w: Quantized, dtype: Any = None, device: Any = None, **options: Any) -> Quantized:
    return _each(w, lambda x: x.new_empty(x.shape, device=device), dtype)


@_rule(aten.copy_)
def _copy(w: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    alike = isinstance(w, Quantized) and isinstance(source, Quantized) and w.shape == source.shape
    if not alike or (w.format, w.transposed) != (source.format, source.transposed):  # type: ignore[attr-defined]
        kinds = (repr(x) if isinstance(x, Quantized) else "a plain tensor" for x in (source, w))
        remedy = "quantize the two alike" if isinstance(w, Quantized) else _FROZEN
        raise TypeError("{} can't be copied into {}: {}".format(*kinds, remedy))
    assert isinstance(w, Quantized)
    assert isinstance(source, Quantized)
    if w.shares_scales:
        raise ValueError(
            f"{w!r} is a view that shares scales with the rest of its weight, which a copy into it "
            "would change: copy whole channels or blocks"
        )
    w.codes.copy_(source.codes, non_blocking)
    w.scales.copy_(source.scales, non_blocking)
    return w


@_rule(aten.t, aten.transpose)
def _transpose(w: Quantized, first: int = 0, second: int = 1) -> Quantized:
    order = list(range(w.ndim))
    order[first], order[second] = order[second], order[first]
    return _permute(w, order)


@_rule(aten.permute)
def _permute(w: Quantized, order: list[int]) -> Quantized:
    *batch, rows, columns = (axis % w.ndim for axis in order)
    if min(rows, columns) < w.ndim - 2:
        raise ValueError("the last two axes of a quantized weight must stay the last two")
    codes, scales = (x.permute(*batch, -2, -1) for x in (w.codes, w.scales))
    transposed = w.transposed != (rows > columns)
    return _view_of(w, Quantized(codes, scales, w.format, w.dtype, transposed))


@_rule(aten.view, aten._unsafe_view)
def _view(w: Quantized, shape: list[int]) -> Quantized:
    return _alias(w) if tuple(shape) == w.shape else _viewed(w, lambda x: x.reshape(*shape))


def _indexed(w: Quantized, axis: int, index: Any) -> Quantized:
    if w.transposed:
        swapped = {w.ndim - 1: w.ndim - 2, w.ndim - 2: w.ndim - 1}.get(axis, axis)
        return _transpose(_indexed(_transpose(w, -1, -2), swapped, index), -1, -2)
    view = _viewed(w, lambda x: x[(*[slice(None)] * axis, index)])
    return _view_of(w, view, _cuts_blocks(w, axis, index))


@_rule(aten.slice)
def _slice(
    w: Quantized, axis: int = 0, start: Any = None, stop: Any = None, step: int = 1
) -> Quantized:
    return _indexed(w, axis % w.ndim, slice(start, stop, step))


@_rule(aten.select)
def _select(w: Quantized, axis: int, index: int) -> Quantized:
    return _indexed(w, axis % w.ndim, index)


@_rule(aten.unsqueeze)
def _unsqueeze(w: Quantized, axis: int) -> Quantized:
    return _indexed(w, axis % (w.ndim + 1), None)


@_rule(aten.split)
def _split(w: Quantized, size: int, axis: int = 0) -> list[Quantized]:
    return [_slice(w, axis, start, start + size) for start in range(0, w.shape[axis] or 1, size)]


@_rule(aten.mm)
def _mm(x: Tensor, w: Quantized) -> Tensor:
    """PyTorch's own linear layer comes to this or to `addmm`, and so does its gradient."""
    return torch.ops.nki_kernels.matmul(x, w)


@_rule(aten.addmm)
def _addmm(bias: Tensor, x: Tensor, w: Quantized, beta: float = 1, alpha: float = 1) -> Tensor:
    if (beta, alpha) != (1, 1):
        raise NotImplementedError(
            "addmm with beta or alpha can't take a quantized weight: call dequantize() on it first"
        )
    return torch.ops.nki_kernels.matmul(x, w, bias)
