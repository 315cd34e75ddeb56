"""Running a numpy op on tensors: in the simulator for the CPU, through torch-neuronx on a chip."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves, tree_map_only

from nki_kernels.arrays import Spec
from nki_kernels.runtime.call import Launch
from nki_kernels.runtime.launches import intercepting
from nki_kernels.runtime.sdk import as_argument, kernel_of
from nki_kernels.runtime.settings import chosen_mode, using
from nki_kernels.torch.profiling import watching
from nki_kernels.torch.tensors import DeviceArray, from_numpy, numpy_dtype, to_numpy, torch_dtype

_ARRAYS = (np.ndarray, DeviceArray, Spec)


def run(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `op` with an array for each tensor, and give a tensor for each array that it returns."""
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
    device, traced = tensors[0].device, is_fake(tensors[0])
    if device.type == "cpu":
        as_array: Callable[[Tensor], Any] = to_numpy
        executor: Any = using(mode=chosen_mode() or "simulator")
    else:
        as_array = _stand_in
        executor = intercepting(functools.partial(_launch, device))
    args, kwargs = tree_map_only(Tensor, as_array, (args, kwargs))
    kwargs = tree_map_only(torch.dtype, numpy_dtype, kwargs)
    with executor, contextlib.nullcontext() if traced else watching(op.__name__, tensors):
        results = op(*args, **kwargs)
    return tree_map_only(_ARRAYS, functools.partial(_as_tensor, device), results)


def _stand_in(tensor: Tensor) -> DeviceArray:
    # Lengths, pages and ids are int64 by PyTorch's default, and the chip has 32-bit integers.
    return DeviceArray(tensor.to(torch.int32) if tensor.dtype == torch.int64 else tensor)


def _as_tensor(device: torch.device, array: Any) -> Tensor:
    if isinstance(array, DeviceArray):
        return array.tensor.contiguous()
    if isinstance(array, Spec):  # under nk.profile, which computes nothing and drops the result
        return torch.zeros(array.shape, dtype=torch_dtype(array.dtype), device=device)
    return from_numpy(array).to(device)


def _launch(device: torch.device, call: Launch) -> Any:
    """Launch AWS's compiled kernel on device tensors, or add it to the graph that is traced."""
    torch_neuronx = _import_torch_neuronx(device)
    kernel = kernel_of(call.source)
    arguments = tree_map_only(_ARRAYS, functools.partial(_as_operand, device), call.bound(kernel))
    if device.type == "neuron":  # torch-neuronx for XLA has no wrap_nki, and needs none
        kernel = torch_neuronx.wrap_nki(kernel)
    results = kernel[call.lnc](**{name: as_argument(x) for name, x in arguments.items()})
    return DeviceArray(results) if isinstance(results, Tensor) else tuple(map(DeviceArray, results))


def _as_operand(device: torch.device, array: Any) -> Tensor:
    tensor = _as_tensor(device, array)
    return tensor.to(torch.uint8) if tensor.dtype == torch.bool else tensor


def _import_torch_neuronx(device: torch.device) -> Any:
    try:
        importlib.import_module("nki")
        return importlib.import_module("torch_neuronx")
    except ImportError as error:
        raise RuntimeError(
            f"tensors on {device} need AWS's nki and torch-neuronx, which don't import ({error}). "
            "Install 'nki-kernels[torch-neuron]' from AWS's index; `nki-kernels doctor` says how"
        ) from error
