"""A tensor that is computed only if somebody reads it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "is_meta", "requires_grad")
_DESCRIBING = {Tensor.size, Tensor.dim, Tensor.numel, Tensor.is_floating_point, Tensor.__len__}
_DESCRIBING |= {getattr(Tensor, name).__get__ for name in _PROPERTIES}


class Deferred(Tensor):
    """transformers hands large masks and logits around, which the kernels have no use for."""

    _make: Callable[[], Tensor]
    _value: Tensor | None

    def __new__(
        cls,
        make: Callable[[], Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: Any,
        requires_grad: bool = False,
    ) -> "Deferred":
        self = cls._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=device, requires_grad=requires_grad
        )
        self._make, self._value = make, None
        return self

    def computed(self) -> Tensor:
        if self._value is None:
            with torch.set_grad_enabled(self.requires_grad):
                self._value = self._make()
            del self._make
        return self._value

    def then(
        self, step: Callable[[Tensor], Tensor], shape: Sequence[int], dtype: torch.dtype
    ) -> "Deferred":
        """`step(self)`, deferred too."""
        return type(self)(
            lambda: step(self.computed()), shape, dtype, self.device, self.requires_grad
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _DESCRIBING:
            with torch._C.DisableTorchFunctionSubclass():
                return func(*args, **kwargs or {})
        if func is Tensor.float:  # Trainers convert all that a model returns.
            return args[0].then(Tensor.float, args[0].shape, torch.float32)
        return cls.__torch_dispatch__(func, types, args, kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(Deferred, Deferred.computed, (args, kwargs or {}))
        return func(*args, **kwargs)
