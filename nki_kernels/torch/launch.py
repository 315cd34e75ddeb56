"""Running a numpy op on tensors: in the simulator for the CPU, through torch-neuronx on a chip."""

import contextlib
import functools
import importlib
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map_only

from nki_kernels.arrays import Spec
from nki_kernels.runtime.call import Launch
from nki_kernels.runtime.kernel import run_launch, split_updated
from nki_kernels.runtime.launches import intercepting, is_intercepted
from nki_kernels.runtime.profiling import outputs_of
from nki_kernels.runtime.sdk import as_argument, kernel_of
from nki_kernels.runtime.settings import chosen_mode, using
from nki_kernels.sharding.run import call_of
from nki_kernels.torch.profiling import is_profiling, watching
from nki_kernels.torch.quantized import Quantized
from nki_kernels.torch.shadows import remember, tensors_in, values_of
from nki_kernels.torch.tensors import (
    NEURON_DEVICES,
    DeviceArray,
    from_numpy,
    numpy_dtype,
    to_numpy,
    torch_dtype,
)

_ARRAYS = (np.ndarray, DeviceArray, Spec)


def run(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Call `op` with an array for each tensor, and give a tensor for each array that it returns."""
    tensors = tensors_in((args, kwargs))
    device, traced = tensors[0].device, is_fake(tensors[0])
    as_array: Callable[[Tensor], Any] = _stand_in
    if device.type in NEURON_DEVICES:
        executor: Any = intercepting(functools.partial(_launch, device))
    elif device.type == "meta" or (is_profiling() and not is_intercepted()):
        executor = intercepting(functools.partial(_rehearse, device))
        _check_values(op, args, kwargs)
    else:
        as_array, executor = to_numpy, using(mode=chosen_mode() or "simulator")

    def converted(tensor: Tensor) -> Any:
        """What an op takes from the CPU, beside a device's tensors, the host may read."""
        if tensor.device == device:
            return as_array(tensor)
        return as_array(tensor.to(device)) if traced else to_numpy(tensor)

    args, kwargs = _as_arrays(converted, (args, kwargs))
    kwargs = tree_map_only(torch.dtype, numpy_dtype, kwargs)
    with executor, contextlib.nullcontext() if traced else watching(op.__name__, tensors):
        results = op(*args, **kwargs)
    return tree_map_only(_ARRAYS, functools.partial(_as_tensor, device), results)


def _as_arrays(as_array: Callable[[Tensor], Any], values: Any) -> Any:
    def convert(x: Tensor) -> Any:
        return x.as_arrays(as_array) if isinstance(x, Quantized) else as_array(x)

    return tree_map_only(Tensor, convert, values)


def _stand_in(tensor: Tensor) -> DeviceArray:
    # Lengths, pages and ids are int64 by PyTorch's default, and the chip has 32-bit integers.
    return DeviceArray(tensor.to(torch.int32) if tensor.dtype == torch.int64 else tensor)


def _as_tensor(device: torch.device, array: Any) -> Tensor:
    if isinstance(array, DeviceArray):
        return array.tensor.contiguous()
    if isinstance(array, Spec):  # under nk.profile, which computes nothing and drops the result
        return torch.zeros(array.shape, dtype=torch_dtype(array.dtype), device=device)
    values = from_numpy(array)
    tensor = values.to(device)
    if tensor.is_meta and not tensor.is_floating_point():
        remember(tensor, values)
    return tensor


def _launch(device: torch.device, call: Launch) -> Any:
    """Launch AWS's compiled kernel on device tensors, or add it to the graph that is traced."""
    torch_neuronx = _import_torch_neuronx(device)
    kernel = kernel_of(call.source)
    arguments = tree_map_only(_ARRAYS, functools.partial(_as_tensor, device), call.bound(kernel))
    if device.type == "neuron":  # torch-neuronx for XLA has no wrap_nki, and needs none
        kernel = torch_neuronx.wrap_nki(kernel)
    results = kernel[call.lnc](**{name: as_argument(x) for name, x in arguments.items()})
    _keep_updates(call, split_updated(results, call)[1])
    return DeviceArray(results) if isinstance(results, Tensor) else tuple(map(DeviceArray, results))


def _keep_updates(call: Launch, updated: dict[str, Tensor]) -> None:
    """A kernel writes a dense tensor in place. Any other went in as a copy, as a graph's may."""
    for name, tensor in updated.items():
        if tensor is not (target := call.arguments[name].tensor):
            target.copy_(tensor)


def _rehearse(device: torch.device, call: Launch) -> Any:
    """A chip's launch, for a profile. Of meta tensors it computes only tables of indices."""
    operands = tree_map_only(_ARRAYS, functools.partial(_as_tensor, device), call.arguments)
    with _disable_current_modes():
        known = all(values_of(x) is not None for x in tensors_in(operands))
        made = None if device.type == "cpu" else outputs_of(call)
        if made is None or (known and any(x.dtype.kind in "iu" for x in tree_leaves(made))):
            arrays = tree_map_only(Tensor, lambda x: to_numpy(cast(Tensor, values_of(x))), operands)
            made = run_launch(replace(call, arguments=arrays), chosen_mode() or "simulator")
        results = split_updated(made, call)[0]
        fresh = tree_map_only(_ARRAYS, lambda x: DeviceArray(_as_tensor(device, x)), results)
    _keep_updates(call, {name: operands[name] for name in call.updated})
    returned = (*fresh, *(call.arguments[name] for name in call.updated))
    return returned if isinstance(made, tuple) else returned[0]


def _check_values(op: Callable[..., Any], args: Any, kwargs: Any) -> None:
    """A profile hides lengths and indices from the op, which must still refuse wrong ones."""
    tensors = tensors_in((args, kwargs))
    if tensors[0].is_cpu and not all(x.is_floating_point() for x in tensors):
        args, kwargs = _as_arrays(to_numpy, (args, kwargs))
        call_of(op, *args, **tree_map_only(torch.dtype, numpy_dtype, kwargs))


def _import_torch_neuronx(device: torch.device) -> Any:
    try:
        importlib.import_module("nki")
        return importlib.import_module("torch_neuronx")
    except ImportError as error:
        raise RuntimeError(
            f"tensors on {device} need AWS's nki and torch-neuronx, which don't import ({error}). "
            "Install 'nki-kernels[torch-neuron]' from AWS's index; `nki-kernels doctor` says how"
        ) from error
