"""Walking a kernel's argument, which may be tuples and records within each other."""

import copy
import dataclasses
import enum
from collections.abc import Callable
from functools import cached_property
from typing import Any

from ..sim.records import NKIObject


def mapped(function: Callable[[Any], Any], value: Any) -> Any:
    """A copy of the tuples and records, with `function` applied to all else in them."""
    if isinstance(value, tuple):
        items = [mapped(function, item) for item in value]
        return value._make(items) if hasattr(value, "_make") else tuple(items)
    fields = _fields(value)
    if fields is None:
        return function(value)
    record = copy.copy(value)
    for name, item in fields.items():
        object.__setattr__(record, name, mapped(function, item))
    return record


def leaves(value: Any) -> list[Any]:
    if isinstance(value, tuple):
        return [leaf for item in value for leaf in leaves(item)]
    fields = _fields(value)
    return [value] if fields is None else leaves(tuple(fields.values()))


def described(value: Any) -> str:
    """As `repr`, but a record shows all its fields, whatever its own `repr` leaves out."""
    if type(value) is tuple:
        return f"({', '.join(map(described, value))}{',' * (len(value) == 1)})"
    fields = value._asdict() if hasattr(value, "_asdict") else _fields(value)
    if fields is None:
        return repr(value)
    listed = ", ".join(f"{name}={described(item)}" for name, item in fields.items())
    return f"{type(value).__qualname__}({listed})"


def _fields(value: Any) -> dict[str, Any] | None:
    """Of a dataclass or an `NKIObject`, without what it has only cached. All else has none."""
    kind: Any = type(value)
    is_record = dataclasses.is_dataclass(kind) or isinstance(value, NKIObject)
    if not is_record or isinstance(value, enum.Enum) or hasattr(value, "__array_function__"):
        return None
    names = vars(value) if hasattr(value, "__dict__") else kind.__dataclass_fields__
    return {
        name: getattr(value, name)
        for name in names
        if not isinstance(getattr(kind, name, None), cached_property)
    }
