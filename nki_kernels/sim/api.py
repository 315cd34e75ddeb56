"""The modules `nki`, `nki.isa` and `nki.language`, as a simulated kernel imports them."""

import functools
import importlib
import inspect
import os
import pkgutil
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

from ..chips import chip_named
from . import composites, isa, language, names, nl, numerics, records
from .core import running
from .faults import refuse
from .indices import DynamicSlice
from .isa.operands import REACH
from .launch import launch
from .nl import loops
from .published import namespaces, suggestion
from .tensor import NkiTensor


class Jitted:
    """What `nki.jit` makes. The runtime launches `func`; within a kernel it is a plain call."""

    def __init__(self, func: Callable[..., Any], lnc: int = 1) -> None:
        functools.update_wrapper(self, func)
        self.func = func
        self.lnc = lnc

    def __repr__(self) -> str:
        return self.func.__name__

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        running()
        return self.func(*args, **kwargs)

    def __getitem__(self, lnc: int) -> "Jitted":
        return Jitted(self.func, lnc)


def jit(func: Callable[..., Any] | None = None, **options: Any) -> Any:
    return jit if func is None else Jitted(func)


def simulate(kernel: Callable[..., Any]) -> Callable[..., Any]:
    """For host code in a kernel's own file. Like AWS's, it assumes trn3 unless told otherwise."""
    jitted = kernel if isinstance(kernel, Jitted) else Jitted(kernel)

    def run(*args: Any, **kwargs: Any) -> Any:
        chip = chip_named(os.environ.get("NEURON_PLATFORM_TARGET_OVERRIDE") or "trn3")
        arguments = inspect.signature(jitted.func).bind(*args, **kwargs).arguments
        return launch(jitted.func, arguments, chip, jitted.lnc)[0]

    return run


class _Missing:
    """Stands for a name that the simulator lacks, so that only running it is an error.

    Kernels may still import it, compare with it, and use it in annotations.
    """

    def __init__(self, module: str, name: str) -> None:
        self._module = module
        self._name = name

    def __repr__(self) -> str:
        return f"{self._module}.{self._name}"

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        published = namespaces().get(self._module)
        if published is None or self._name in published:
            refuse(f"the simulator lacks {self!r}", "not-simulated")
        refuse(f"{self._module} has no {self._name}{suggestion(self._name, published)}")

    def __getattr__(self, member: str) -> "_Missing":
        if member.startswith("_"):
            raise AttributeError(member)
        return _Missing(repr(self), member)

    def __getitem__(self, other: Any) -> "_Missing":
        return self

    __or__ = __ror__ = __getitem__


def _module(name: str, members: dict[str, Any]) -> ModuleType:
    def missing(member: str) -> _Missing:
        if member.startswith("__"):
            raise AttributeError(member)
        return _Missing(name, member)

    module = ModuleType(name)
    module.__dict__.update(members, __getattr__=missing)
    return module


def _published(namespace: str, *modules: ModuleType) -> dict[str, Any]:
    """What these modules define under the names of one of NKI's namespaces."""
    return {
        name: value
        for module in modules
        for name, value in vars(module).items()
        if name in namespaces()[namespace]
        and getattr(value, "__module__", module.__name__) == module.__name__
    }


def _modules_of(package: ModuleType) -> list[ModuleType]:
    found = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    return [importlib.import_module(module.name) for module in found]


_OPERATORS = {
    *(*numerics.BINARY, *numerics.UNARY, *numerics.BITWISE, *numerics.ACTIVATIONS),
    *(*numerics.REDUCTIONS, "sum", "prod", "log1p", "average", "prelu", "divide", "mod", "fmod"),
}

# AWS's kernels also import the enums from this module.
_CONSTANTS = _module("nki.isa.constants", _published("nki.isa", names))
_ISA = _module(
    "nki.isa",
    _published("nki.isa", *_modules_of(isa), language, names)
    | {f"{unit}_engine": names.engine[unit] for unit in (*REACH, "unknown")}
    | {"constants": _CONSTANTS},
)
_DTYPE_NAMES = {name.replace("bool", "bool_"): name for name in numerics.DTYPES}
_DTYPE = _module("nki.dtype", _DTYPE_NAMES)
_LANGUAGE = _module(
    "nki.language",
    _published("nki.language", language, composites, *_modules_of(nl), names, records)
    | {name: composites.Function(name) for name in _OPERATORS}
    | _DTYPE_NAMES
    | {buffer.name: buffer for buffer in names.MemoryRegion}
    | {
        "hbm": names.PRIVATE_HBM,
        "DType": str,
        "range": loops.static_range,
        "DynamicSlice": DynamicSlice,
        "NkiTensor": NkiTensor,
    },
)
_NKI = _module(
    "nki", {"jit": jit, "simulate": simulate, "isa": _ISA, "language": _LANGUAGE, "dtype": _DTYPE}
)
MODULES = {module.__name__: module for module in (_NKI, _ISA, _CONSTANTS, _LANGUAGE, _DTYPE)}


def module_named(name: str) -> ModuleType:
    """One of NKI's modules. Of those that the simulator lacks, every member says so when used."""
    return MODULES.get(name) or _module(name, {})
