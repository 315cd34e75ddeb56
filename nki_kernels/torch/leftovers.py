"""Counting what PyTorch itself does between the kernels."""

import contextlib
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode_stack

from nki_kernels.torch import shadows

_COMPOSITE = torch.DispatchKey.CompositeImplicitAutograd
_FREE = {"_unsafe_view", "_local_scalar_dense", "lift_fresh", "resize_", "set_", "record_stream"}
_GATHERS = {"embedding", "index", "index_select", "gather"}
_SCATTERS = {"copy_", "index_copy_", "index_put_", "scatter_"}
_FILLS = {"zeros", "ones", "full", "fill_", "zero_", "scalar_tensor"}
_MOVES = {"cat", "stack", "clone", "_to_copy", "constant_pad_nd", "roll", "repeat", "flip"}
_MOVES |= {"index_put", "scatter", "slice_backward", "select_backward", "slice_scatter"}


@dataclass
class Leftover:
    """The calls of one of PyTorch's ops."""

    op: str
    kind: str
    """One of "arithmetic" and "copy", of floats; "indices", on integers alone; or "collective"."""
    count: int = 0
    nbytes: int = 0
    """Read and written, by all of them."""


class _Counter(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, note: Callable[[Leftover], None]) -> None:
        super().__init__()
        self._note = note

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if any(hasattr(kind, "__tensor_flatten__") for kind in types):
            return NotImplemented  # A DTensor or a Quantized comes back with the tensors within.
        if op.namespace not in ("aten", "c10d", "_c10d_functional") or FakeTensor in types:
            return op(*args, **kwargs)
        if _is_made_of_others(op):
            with self:
                return op._op_dk(_COMPOSITE, *args, **kwargs)
        made = shadows.call(op, args, kwargs)
        written = shadows.tensors_in(made) or shadows.changed_by(op, args, kwargs)
        if done := _described(op, shadows.tensors_in((args, kwargs)), written):
            self._note(done)
        return made


def counting(note: Callable[[Leftover], None]) -> AbstractContextManager[Any]:
    """Tell `note` of each op that PyTorch runs on this thread, unless it is told already."""
    if any(isinstance(mode, _Counter) for mode in _get_current_dispatch_mode_stack()):
        return contextlib.nullcontext()
    return _Counter(note)


@functools.cache
def _is_made_of_others(op: Any) -> bool:
    """As `reshape` is, of a view or a copy. Autograd takes those apart, but it isn't always on."""
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), _COMPOSITE)


def _described(op: Any, read: list[Tensor], written: list[Tensor]) -> Leftover | None:
    name = op.overloadpacket.__name__
    if op.namespace != "aten":
        is_traffic = name.startswith(("all", "reduce", "broadcast"))
        return Leftover(name, "collective", 1, _nbytes(read)) if is_traffic else None
    if op.is_view or name in _FREE or "empty" in name or not _nbytes(written):
        return None
    is_fill = name.removeprefix("new_").removesuffix("_like") in _FILLS
    if name in _GATHERS:
        read = written
    elif name in _SCATTERS:
        read = written = read[-1:]
    elif is_fill:
        read = []
    if not any(x.is_floating_point() for x in read + written):
        kind = "indices"
    else:
        kind = "copy" if name in _GATHERS | _SCATTERS | _MOVES or is_fill else "arithmetic"
    return Leftover(name, kind, 1, _nbytes(read + written))


def _nbytes(tensors: list[Tensor]) -> int:
    return sum(x.numel() * x.itemsize for x in tensors)
