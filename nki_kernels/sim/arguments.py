"""A launch's arguments as the kernel sees them."""

import copy
import enum
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from ..arrays import Spec
from ..chips import Chip
from ..errors import KernelError
from .faults import WARNINGS, Site, located
from .layouts import row_major
from .memory import Allocation, Storage
from .names import SHARED_HBM, NKIObject
from .tensor import NkiTensor


def site_of(kernel: Callable[..., Any]) -> Site:
    return kernel.__code__.co_filename, kernel.__code__.co_firstlineno


def received(kernel: Callable[..., Any], name: str, value: Any, chip: Chip, values: bool) -> Any:
    """Arrays become tensors in shared HBM, also inside tuples and `NKIObject`s."""
    if type(value) is tuple:
        return tuple(received(kernel, name, item, chip, values) for item in value)
    if isinstance(value, enum.Enum):
        return _own_member(kernel, value)
    if isinstance(value, NKIObject):
        value = copy.copy(value)
        for field, item in vars(value).items():
            vars(value)[field] = received(kernel, f"{name}.{field}", item, chip, values)
    elif isinstance(value, np.ndarray | Spec):
        return _tensor(name, value, site_of(kernel), chip, values)
    elif isinstance(value, int) and not -(2**31) <= value < 2**32:
        problem = f"{name} is {value}, and NKI's integers have 32 bits"
        WARNINGS.get()[(name,)] = located("argument", site_of(kernel), problem)
    return value


def _tensor(name: str, array: Any, site: Site, chip: Chip, values: bool) -> NkiTensor:
    if array.dtype.name == "float8_e4m3fn" and chip.generation < 4:
        problem = f"{name} is float8_e4m3fn, which needs trn3, not {chip.name}: use float8_e4m3"
        raise KernelError(located("argument", site, problem))
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8) if values else None
    storage = Storage(Allocation(name, SHARED_HBM, site, 1, array.nbytes), data)
    return NkiTensor(storage, array.dtype.name, array.shape, row_major(array.shape))


def _own_member(kernel: Callable[..., Any], member: enum.Enum) -> enum.Enum:
    """A kernel's modules are imported a second time, so its enums are not the host's."""
    package, home = kernel.__module__.partition(".")[0], _file_of(type(member).__module__)
    for name, module in list(sys.modules.items()):
        if home and name.startswith(f"{package}.") and _file_of(name) == home:
            return getattr(module, type(member).__name__, type(member))[member.name]
    return member


def _file_of(module: str) -> Path | None:
    file = getattr(sys.modules.get(module), "__file__", None)
    return Path(file).resolve() if file else None
