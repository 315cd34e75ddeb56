"""Reaching the `forward` that a wrapper took from a module before its class was changed.

transformers' tensor parallelism and accelerate's offloading each set a function on the instance,
which calls the bound method that it found there.
"""

import contextlib
from collections.abc import Iterator
from types import CellType, FunctionType, MethodType
from typing import Any

from torch import nn


def captured(function: Any) -> list[Any]:
    """The values in a function's closure."""
    return [value for _, value in _cells(function)]


def home_of(function: Any) -> list[str]:
    """The path of the module that it is written in. A wrapper copies the `__module__` it wraps."""
    function = getattr(function, "func", function)  # of a partial
    names = getattr(function, "__globals__", {"__name__": type(function).__module__})
    return names.get("__name__", "").split(".")


def _cells(function: Any) -> Iterator[tuple[CellType, Any]]:
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # an empty one
            yield cell, cell.cell_contents


def switch_class(module: nn.Module, kind: type[nn.Module]) -> bool:
    """Give the module this class, unless a `forward` on the instance would go on hiding it."""
    old, new = MethodType(type(module).forward, module), MethodType(kind.forward, module)
    own = vars(module)
    names = [name for name, x in own.items() if isinstance(x, MethodType) and x == old]
    cells, wrappers = [], [x for x in own.values() if isinstance(x, FunctionType)]
    for wrapper in wrappers:
        for cell, value in _cells(wrapper):
            if isinstance(value, MethodType) and value == old:
                cells.append(cell)
            elif isinstance(value, FunctionType) and value not in wrappers:
                wrappers.append(value)
    if "forward" in own and not names and not cells:
        return False
    own.update(dict.fromkeys(names, new))
    for cell in cells:
        cell.cell_contents = new
    module.__class__ = kind
    return True
