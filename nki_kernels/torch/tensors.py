"""Tensors as the arrays that the ops take: numpy views on the CPU, stand-ins on a Neuron device."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake

from nki_kernels.arrays import as_dtype
from nki_kernels.core.views import dense_strides
from nki_kernels.torch.shadows import values_of

NEURON_DEVICES = ("neuron", "xla")
FLOATS = (torch.float32, torch.bfloat16, torch.float16)


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    return as_dtype(str(dtype).removeprefix("torch."))


def torch_dtype(dtype: Any) -> torch.dtype:
    return getattr(torch, as_dtype(dtype).name)


def check_floats(**tensors: Tensor | None) -> None:
    """Refuse any dtype that the kernels don't compute in."""
    for name, tensor in tensors.items():
        if tensor is not None and tensor.dtype not in FLOATS:
            raise TypeError(
                f"{name} has dtype {tensor.dtype}, which the kernels don't compute in: "
                "convert it to torch.float32, torch.bfloat16 or torch.float16"
            )


def common_device(**tensors: Tensor) -> torch.device:
    """The one device that all these tensors are on, which must be one that the kernels run on."""
    first = next(iter(tensors))
    device = tensors[first].device
    for name, tensor in tensors.items():
        if tensor.device.type not in ("cpu", "meta", *NEURON_DEVICES):
            raise ValueError(
                f"{name} is on {tensor.device}, where the kernels don't run: "
                "move it to 'neuron' or 'xla' for a chip, or to 'cpu' for the simulator"
            )
        if tensor.device != device:
            raise ValueError(
                f"{name} is on {tensor.device} but {first} is on {device}: move them to one device"
            )
    return device


def with_rank(x: Tensor, rank: int) -> Tensor:
    """`x` with leading axes of size 1 added."""
    return x if x.ndim == rank else x[(None,) * (rank - x.ndim)]


def without_repeats(x: Tensor | None) -> Tensor | None:
    """An expanded tensor at its stored size, so that no launch copies it out."""
    if x is None or 0 not in x.stride():
        return x
    return x[tuple(slice(1) if stride == 0 else slice(None) for stride in x.stride())]


def to_numpy(tensor: Tensor) -> np.ndarray:
    """A view of a CPU tensor's memory, valid until its storage is resized.

    `Tensor.numpy` would forbid that for good, and FSDP frees parameters that way. It also knows no
    bfloat16 or fp8. The view's base is the whole storage, so an op can see what a slice is part of.
    """
    tensor, dtype = tensor.detach().resolve_neg(), numpy_dtype(tensor.dtype)
    if not tensor.numel():
        return np.zeros(tensor.shape, dtype)
    storage, size = tensor.untyped_storage(), tensor.itemsize
    whole = {"data": (storage.data_ptr(), False), "shape": (storage.nbytes(),), "typestr": "|u1"}
    memory = np.asarray(SimpleNamespace(__array_interface__=whole, owner=storage))
    strides = [stride * size for stride in tensor.stride()]
    return np.ndarray(tensor.shape, dtype, memory, int(tensor.storage_offset()) * size, strides)


def from_numpy(array: np.ndarray) -> Tensor:
    """A contiguous copy in PyTorch's own memory, which unlike numpy's can be resized."""
    bits = np.require(array, requirements=["C_CONTIGUOUS", "WRITEABLE"]).view(f"i{array.itemsize}")
    return torch.from_numpy(bits).view(torch_dtype(array.dtype)).clone()


def _on_indices(function: Callable[[Tensor, Tensor], Tensor]) -> Callable[..., "DeviceArray"]:
    """An operator for building tables of indices and masks. Only kernels compute on values."""

    def method(self: "DeviceArray", other: "DeviceArray") -> "DeviceArray":
        if self.tensor.is_floating_point():
            raise TypeError(f"the host does no arithmetic on a tensor of {self.tensor.dtype}")
        return DeviceArray(function(self.tensor, other.tensor))

    return method


@dataclass(frozen=True, eq=False)
class DeviceArray:
    """A tensor on a Neuron device with the members of `Spec`, so that an op can take it.

    It has no values on the host, and refuses to become a numpy array.
    """

    tensor: Tensor

    __add__, __and__ = _on_indices(torch.add), _on_indices(torch.logical_and)
    __lt__, __ge__ = _on_indices(torch.lt), _on_indices(torch.ge)

    @property
    def shape(self) -> tuple[int, ...]:
        # A kernel is compiled for one shape, so int() pins any size that torch.compile left open.
        return tuple(int(size) for size in self.tensor.shape)

    @property
    def dtype(self) -> np.dtype:
        return numpy_dtype(self.tensor.dtype)

    @property
    def ndim(self) -> int:
        return self.tensor.ndim

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def followed(self) -> np.ndarray | None:
        """Integers that the timing model may follow, as the chip would. No op reads them."""
        values = None if self.tensor.is_floating_point() else values_of(self.tensor)
        return None if values is None or is_fake(values) else to_numpy(values)

    def __getitem__(self, index: Any) -> "DeviceArray":
        return DeviceArray(self.tensor[index])

    def reshape(self, *shape: Any) -> "DeviceArray":
        return DeviceArray(self.tensor.reshape(*shape))

    def view(self, dtype: Any) -> "DeviceArray":
        """Only of booleans as bytes, which a conversion leaves as they are."""
        assert self.tensor.dtype in (torch.bool, torch.uint8)
        return DeviceArray(self.tensor.to(torch_dtype(np.dtype(dtype))))

    def transpose(self, *axes: Any) -> "DeviceArray":
        return DeviceArray(self.tensor.permute(*(axes or reversed(range(self.ndim)))))

    @property
    def _has_storage(self) -> bool:
        return not is_fake(self.tensor) and self.tensor.device.type != "xla"

    def in_memory(self) -> tuple["DeviceArray", int, tuple[int, ...]] | None:
        """Its whole storage, with its offset and strides.

        A graph's tensors have no storage. But one that only permutes a dense tensor stands for it.
        """
        tensor = self.tensor
        if not self._has_storage:
            strides = tuple(map(int, tensor.stride()))
            dense = tensor.permute(sorted(range(self.ndim), key=strides.__getitem__, reverse=True))
            is_permuted = dense.is_contiguous() and not tensor.is_contiguous()
            return (DeviceArray(dense.reshape(-1)), 0, strides) if is_permuted else None
        whole = self.strided((tensor.untyped_storage().nbytes() // tensor.itemsize,), (1,), 0)
        return whole, int(tensor.storage_offset()), tensor.stride()

    def strided(
        self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
    ) -> "DeviceArray":
        if not self._has_storage and (math.prod(shape), strides) == (
            self.size,
            dense_strides(shape),
        ):
            return self.reshape(shape)
        return DeviceArray(self.tensor.as_strided(shape, strides, offset))

    def placed(self, array: np.ndarray) -> "DeviceArray":
        """A host's array, on this one's device."""
        return DeviceArray(from_numpy(array).to(self.tensor.device))

    def __array_function__(self, function: Callable, types: Any, args: Any, kwargs: Any) -> Any:
        rule = _RULES.get(function)
        return NotImplemented if rule is None else DeviceArray(rule(*args, **kwargs))

    def __array__(self, *args: Any, **kwargs: Any) -> np.ndarray:
        raise TypeError(f"a tensor on {self.tensor.device} is never copied to the host")


def _filled(like: DeviceArray, fill_value: Any, dtype: Any = None, shape: Any = None) -> Tensor:
    return like.tensor.new_full(
        like.shape if shape is None else shape,
        fill_value,
        dtype=None if dtype is None else torch_dtype(dtype),
    )


_RULES: dict[Callable, Callable[..., Tensor]] = {
    np.concatenate: lambda parts, axis=0: torch.cat([part.tensor for part in parts], axis),
    np.stack: lambda parts, axis=0: torch.stack([part.tensor for part in parts], axis),
    np.broadcast_to: lambda array, shape: array.tensor.broadcast_to(shape),
    np.zeros_like: lambda like, dtype=None, shape=None: _filled(like, 0, dtype, shape),
    np.full_like: _filled,
}
