"""A strict double of torch-neuronx. It is no SDK and no chip: its values come from our simulator.

Its tensors can be moved and reshaped, but do arithmetic only on indices and never reach the host.
Its kernels take only contiguous device tensors. A backend can't be removed, so install it in a
child process.
"""

import dataclasses
import functools
import operator
import sys
import types

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

from nki_kernels.arrays import Spec
from nki_kernels.runtime.settings import current
from nki_kernels.sim.api import MODULES
from nki_kernels.sim.launch import launch
from nki_kernels.torch.tensors import from_numpy, numpy_dtype, to_numpy, torch_dtype
from tests.torch.helpers import assert_no_arithmetic

LAUNCHED = []
"""The name of each kernel that has run."""
_TRACED = []


class DeviceTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, held, device):
        layout = {"strides": held.stride(), "storage_offset": held.storage_offset()}
        layout["storage_size"] = held.untyped_storage().nbytes()
        tensor = cls._make_wrapper_subclass(
            cls, held.shape, dtype=held.dtype, device=device, **layout
        )
        tensor.held = held
        return tensor

    @classmethod
    def __torch_dispatch__(cls, op, types, args, kwargs):
        if op.namespace != "aten":
            return op._op_dk(torch.DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
        if op is torch.ops.aten._assert_tensor_metadata.default:
            return None
        assert_no_arithmetic(op, args)
        assert op is not torch.ops.aten._local_scalar_dense.default, "the host read a value"
        device = next(x.device for x in tree_leaves(args) if isinstance(x, cls))
        assert kwargs.pop("device", device) == device, "a tensor was copied off its device"
        result = op(*tree_map_only(cls, lambda x: x.held, args), **kwargs)
        return tree_map_only(torch.Tensor, lambda x: cls(x, device), result)


class Kernel:
    """What `nki.jit` returns. It writes its arguments in place, unless it is a graph's node."""

    def __init__(self, func, lnc=1, aliases=True):
        self.func, self.lnc, self.aliases = func, lnc, aliases

    def __getitem__(self, lnc):
        return type(self)(self.func, lnc)

    def __call__(self, **arguments):
        assert self.lnc == current().lnc, "the launch degree must be the runtime's"
        tensors = [x for x in arguments.values() if hasattr(x, "shape")]
        for x in tensors:
            assert type(x) is DeviceTensor, f"a kernel was given a {type(x).__name__}"
            assert x.is_contiguous()
            assert x.dtype not in (torch.bool, torch.int64)
        for record in filter(dataclasses.is_dataclass, arguments.values()):
            assert isinstance(record, MODULES["nki.language"].NKIObject)
        LAUNCHED.append(self.func.__name__)
        results = self.evaluate(arguments, lambda x: to_numpy(x.held), values=True)
        given = {to_numpy(x.held).ctypes.data: x for x in tensors if self.aliases}
        outputs = [
            given[x.ctypes.data]
            if x.ctypes.data in given
            else DeviceTensor(from_numpy(x), tensors[0].device)
            for x in results
        ]
        return outputs if len(outputs) > 1 else outputs[0]

    def evaluate(self, arguments, as_array, values):
        arrays = tree_map_only(torch.Tensor, as_array, arguments)
        in_place = [name for name, x in arrays.items() if self.aliases and hasattr(x, "shape")]
        options = {"values": values, "in_place": in_place}
        return tree_leaves(launch(self.func, arrays, current().chip, self.lnc, **options)[0])


class WrappedKernel(Kernel):
    """What `wrap_nki` returns: given fake tensors, it leaves a node in the graph."""

    def __call__(self, **arguments):
        tensors = {name: x for name, x in arguments.items() if isinstance(x, torch.Tensor)}
        constants = [x for name, x in arguments.items() if name not in tensors]
        assert " at 0x" not in str(constants), "compiled kernels are cached by this text"
        if not any(map(is_fake, tensors.values())):
            return super().__call__(**arguments)
        _TRACED.append((Kernel(self.func, self.lnc, aliases=False), arguments, list(tensors)))
        outputs = _node(list(tensors.values()), len(_TRACED) - 1)
        return tuple(outputs) if len(outputs) > 1 else outputs[0]


@torch.library.custom_op("neuron_double::launch", mutates_args=())
def _node(tensors: list[torch.Tensor], index: int) -> list[torch.Tensor]:
    kernel, arguments, names = _TRACED[index]
    return tree_leaves(kernel(**arguments | dict(zip(names, tensors, strict=True))))


@_node.register_fake
def _(tensors, index):
    kernel, arguments, _ = _TRACED[index]
    specs = kernel.evaluate(arguments, lambda x: Spec(x.shape, numpy_dtype(x.dtype)), values=False)
    return [tensors[0].new_empty(x.shape, dtype=torch_dtype(x.dtype)) for x in specs]


def add_device():
    _setup_privateuseone_for_python_backend("neuron")
    ranges = "arange.default", "arange.start", "arange.start_step"
    for name in (*ranges, "scalar_tensor.default", "empty_strided.default"):
        factory = operator.attrgetter(name)(torch.ops.aten)
        torch.library.impl(factory.name(), "PrivateUse1", functools.partial(_make, factory))
    torch.library.impl("aten::_copy_from", "PrivateUse1", _copy_nothing)


def _copy_nothing(source, target, non_blocking=False):
    """The caches of transformers start as `torch.tensor([], device=...)`."""
    assert not source.numel(), "values were sent"
    return target


def _make(factory, *args, device, **options):
    made = factory(*args, **options)
    has_floats = made.is_floating_point() and made.numel()
    assert "empty" not in str(factory) or not has_floats, "floats were sent"
    return DeviceTensor(made, device)


def add_packages():
    nki, torch_neuronx = types.ModuleType("nki"), types.ModuleType("torch_neuronx")
    nki.jit, nki.isa, nki.language = Kernel, MODULES["nki.isa"], MODULES["nki.language"]
    torch_neuronx.wrap_nki = lambda kernel: WrappedKernel(kernel.func)
    sys.modules.update({**MODULES, "nki": nki, "torch_neuronx": torch_neuronx})
