"""A launch's arguments as the kernel sees them."""

import dataclasses
import enum
import functools
import os
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from ..arrays import Spec
from .assignment import AssignableTensor
from .faults import Site, breach
from .layouts import row_major
from .machine import Machine
from .memory import Allocation, Storage
from .names import SHARED_HBM
from .records import NKIObject
from .tensor import NkiTensor


def site_of(kernel: Callable[..., Any]) -> Site:
    return kernel.__code__.co_filename, kernel.__code__.co_firstlineno


def received(kernel: Callable[..., Any], name: str, value: Any, machine: Machine) -> Any:
    """Arrays become tensors in shared HBM, also inside tuples and records."""
    if isinstance(value, np.ndarray | Spec):
        return _tensor(name, value, site_of(kernel), machine)
    if isinstance(value, enum.Enum):
        return _own_class(kernel, type(value))[value.name]
    if isinstance(value, tuple):
        items = [received(kernel, name, item, machine) for item in value]
        return _own_class(kernel, type(value))(*items) if hasattr(value, "_fields") else (*items,)
    if fields := _fields(value):
        record = object.__new__(_own_class(kernel, type(value)))
        for field in fields:
            item = received(kernel, f"{name}.{field}", getattr(value, field), machine)
            object.__setattr__(record, field, item)
        return record
    return value


def tensors_in(value: Any) -> Iterator[NkiTensor]:
    """Those in an argument as it was received, or in what a kernel returns."""
    if isinstance(value, NkiTensor):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from tensors_in(item)
    elif not isinstance(value, enum.Enum):
        for field in _fields(value):
            yield from tensors_in(getattr(value, field))


def _fields(value: Any) -> list[str]:
    if isinstance(value, type) or not (
        isinstance(value, NKIObject) or dataclasses.is_dataclass(value)
    ):
        return []
    if hasattr(value, "__dict__"):
        return list(vars(value))
    return [field.name for field in dataclasses.fields(value)]  # type: ignore[arg-type]


def _tensor(name: str, array: Any, site: Site, machine: Machine) -> NkiTensor:
    chip = machine.chip
    if array.dtype.name == "float8_e4m3fn" and chip.generation < 4:
        problem = f"{name} is float8_e4m3fn, which needs trn3, not {chip.name}: use float8_e4m3"
        breach("chip-generation", problem, (f"argument {name}", site))
    storage = Storage(Allocation(name, SHARED_HBM, site, 1, array.nbytes), None)
    if machine.values:
        storage.data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    elif machine.following and isinstance(array, np.ndarray) and array.dtype.kind in "iub":
        storage.data = array.flatten().view(np.uint8)
    else:
        storage.hidden = True
    return AssignableTensor(storage, array.dtype.name, array.shape, row_major(array.shape))


def _own_class(kernel: Callable[..., Any], kind: type) -> Any:
    """A kernel's modules are imported a second time, so its classes are not the host's."""
    package, home = kernel.__module__.partition(".")[0], _file_of(kind.__module__)
    return _twin(package, home, kind, sys.modules.get(kernel.__module__)) if home else kind


@functools.lru_cache(maxsize=256)
def _twin(package: str, file: str, kind: type, importer: ModuleType | None) -> type:
    """The class as `package` has it. An edited kernel has another `importer`, and other classes."""
    for name, module in list(sys.modules.items()):
        if name.startswith(f"{package}.") and _file_of(name) == file:
            return getattr(module, kind.__qualname__, kind)
    return kind


def _file_of(module: str) -> str | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return file and os.path.realpath(file)
