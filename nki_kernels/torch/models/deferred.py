"""A tensor that is computed only if somebody reads it."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "is_meta", "requires_grad")
_DESCRIBING = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__}
_DESCRIBING |= {torch.is_floating_point, *(getattr(Tensor, name).__get__ for name in _PROPERTIES)}


class Deferred(Tensor):
    """transformers hands large masks and logits around, which the kernels have no use for."""

    _make: Callable[[], Tensor]
    _value: Tensor | None

    def __new__(
        cls, make: Callable[[], Tensor], shape: Sequence[int], dtype: torch.dtype, device: Any
    ) -> "Deferred":
        self = cls._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self._make, self._value = make, None
        return self

    def computed(self) -> Tensor:
        if self._value is None:
            with torch.inference_mode(False), torch.set_grad_enabled(self.requires_grad):
                self._value = self._make()
            del self._make
        return self._value

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIBING:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        if func in (Tensor.retain_grad, Tensor.register_hook):
            warnings.warn(
                "the fused loss doesn't pass through these logits, so they get none of its "
                "gradient: leave out labels=, and compute the loss from the logits",
                stacklevel=2,
            )
        if func is Tensor.to and _moves_nothing(*args, **kwargs or {}):
            return args[0]
        if func is Tensor.float:  # Trainers convert all that a model returns.
            return deferred(Tensor.float, args[:1], args[0].shape, torch.float32)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*_computed(args), **_computed(kwargs or {}))


def deferred(
    function: Callable[..., Tensor], inputs: Sequence[Any], shape: Sequence[int], dtype: torch.dtype
) -> Deferred:
    """`function(*inputs)`, with a gradient for each input."""
    return _Linked.apply(function, shape, dtype, *inputs)


def _moves_nothing(x: Tensor, *args: Any, **kwargs: Any) -> bool:
    """Wrappers move all arguments to the device that they are on already."""
    if any(isinstance(each, Tensor) for each in (*args, *kwargs.values())):
        return False
    like = torch.empty(0, dtype=x.dtype, device=x.device)
    return like.to(*args, **kwargs) is like


def _computed(values: Any) -> Any:
    return tree_map_only(Deferred, Deferred.computed, values)


class _Linked(torch.autograd.Function):
    """A custom autograd function takes a `Deferred` itself, and so sends its gradient here."""

    @staticmethod
    def forward(ctx: Any, function: Callable, shape: Any, dtype: Any, *inputs: Any) -> Deferred:
        ctx.function, ctx.inputs = function, inputs
        ctx.set_materialize_grads(False)
        return Deferred(lambda: function(*_computed(inputs)), shape, dtype, inputs[0].device)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_out: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, wanted = list(ctx.inputs), [i for i, x in enumerate(ctx.needs_input_grad[3:]) if x]
        gradients = {}
        if d_out is not None:
            for index in wanted:
                inputs[index] = inputs[index].detach().requires_grad_()
            with torch.enable_grad():
                out = ctx.function(*inputs)
            found = torch.autograd.grad(out, [inputs[index] for index in wanted], d_out)
            gradients = dict(zip(wanted, found, strict=True))
        return None, None, None, *map(gradients.get, range(len(inputs)))
