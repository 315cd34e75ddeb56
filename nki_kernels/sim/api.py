"""The modules `nki`, `nki.isa` and `nki.language`, as a simulated kernel imports them."""

import functools
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..arrays import DTYPES
from . import composites, language, names, numerics
from .core import running
from .faults import refuse
from .isa import dma, partitions, scalar_engine, selections, tensor_engine, vector_engine
from .numerics import Operator
from .tensor import NkiTensor


class Jitted:
    """What `nki.jit` makes. The runtime launches `func`; within a kernel it is a plain call."""

    def __init__(self, func: Callable[..., Any]) -> None:
        self.func = func
        functools.update_wrapper(self, func)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        running()
        return self.func(*args, **kwargs)

    def __getitem__(self, lnc: int) -> "Jitted":
        return self


def jit(func: Callable[..., Any] | None = None, **options: Any) -> Any:
    return jit if func is None else Jitted(func)


class _Missing:
    """Stands for a name that the simulator lacks, so that only using it is an error."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __repr__(self) -> str:
        return self.name

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        refuse(f"the simulator lacks {self.name}")


def _module(name: str, members: dict[str, Any]) -> ModuleType:
    def missing(member: str) -> _Missing:
        if member.startswith("__"):
            raise AttributeError(member)
        return _Missing(f"{name}.{member}")

    module = ModuleType(name)
    module.__dict__.update(members, __getattr__=missing)
    return module


def _functions(*modules: ModuleType) -> dict[str, Any]:
    return {
        name: value
        for module in modules
        for name, value in vars(module).items()
        if inspect.isfunction(value) and value.__module__ == module.__name__ and name[0] != "_"
    }


_ENUMS = (
    *(names.engine, names.reduce_cmd, names.dge_mode, names.oob_mode),
    *(names.matmul_perf_mode, names.nc_version, names.dma_engine),
)
_OPERATORS = {
    *(*numerics.BINARY, *numerics.UNARY, *numerics.BITWISE, *numerics.ACTIVATIONS),
    *(*numerics.REDUCTIONS, "sum", "prod", "divide", "mod", "fmod"),
}

_ISA = _module(
    "nki.isa",
    _functions(dma, partitions, scalar_engine, selections, tensor_engine, vector_engine)
    | {enum.__name__: enum for enum in _ENUMS}
    | {f"{engine.name}_engine": engine for engine in names.engine if engine.name != "dma"}
    | {"get_nc_version": language.get_nc_version},
)
_LANGUAGE = _module(
    "nki.language",
    _functions(language, composites)
    | {name: Operator(name) for name in _OPERATORS}
    | {name.replace("bool", "bool_"): name for name in DTYPES}
    | {buffer.name: buffer for buffer in names.MemoryRegion}
    | {"hbm": names.PRIVATE_HBM, "MemoryRegion": names.MemoryRegion, "DType": str}
    | {"NKIObject": names.NKIObject, "NkiTensor": NkiTensor, "tile_size": language.tile_size},
)
MODULES = {
    "nki": _module("nki", {"jit": jit, "isa": _ISA, "language": _LANGUAGE}),
    "nki.isa": _ISA,
    "nki.language": _LANGUAGE,
}


def module_named(name: str) -> ModuleType:
    """One of NKI's modules. Of those that the simulator lacks, every member says so when used."""
    return MODULES.get(name) or _module(name, {})
