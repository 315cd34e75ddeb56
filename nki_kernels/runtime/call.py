"""One launch of a kernel, as a value."""

import dataclasses
import functools
import hashlib
import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..arrays import DTYPES, Spec
from ..chips import Chip
from ..sim.records import NKIObject
from .nested import described, leaves, mapped
from .source import Source

MAX_FOLLOWED = 2**22
MAX_FOLLOWED_BYTES = 2**12
"""The most elements of an integer array whose values a profile follows, and of an 8-bit one."""
ALIASED = ".must_alias_input"
"""In a NEFF, this ends the name of an input that the kernel returns. Its output lacks it."""


@dataclass(frozen=True)
class Record:
    """The fields of a plan, on their way to the `NKIObject` class that the kernel names."""

    kind: str
    fields: tuple[tuple[str, Any], ...]


@dataclass(frozen=True, eq=False)
class Launch:
    source: Source
    arguments: dict[str, Any]
    """By parameter name."""
    chip: Chip
    lnc: int
    device: int
    integers: dict[str, Any] = dataclasses.field(default_factory=dict)
    """Of a recorded call: the arguments with integer arrays, whose values a profile follows."""
    updated: tuple[str, ...] = ()
    """The arrays that the kernel writes in place, and returns after its results, in this order."""

    @functools.cached_property
    def key(self) -> tuple:
        """All that a compiled kernel depends on. Its `repr` is the same in every process."""
        shapes = tuple((name, described(each)) for name, each in self.shapes().arguments.items())
        source = self.source
        return (source.module, source.name, source.version, self.chip.name, self.lnc, shapes)

    def shapes(self) -> "Launch":
        """This call with a `Spec` for each array."""
        arguments = {name: mapped(_without_values, each) for name, each in self.arguments.items()}
        return dataclasses.replace(self, arguments=arguments, integers={})

    def recorded(self) -> "Launch":
        """As `shapes`, but with a copy of what may be lengths and indices."""
        known = {name: mapped(_known, value) for name, value in self.arguments.items()}
        integers = {
            name: mapped(_with_integers, value)
            for name, value in known.items()
            if any(map(_is_followed, leaves(value)))
        }
        return dataclasses.replace(self.shapes(), integers=self.integers or integers)

    @functools.cached_property
    def digest(self) -> bytes:
        """Of the values in `integers`."""
        digest = hashlib.blake2b()
        for name, value in self.integers.items():
            for place, leaf in enumerate(leaves(value)):
                if _is_followed(leaf):
                    digest.update(f"{name} {place}".encode() + leaf.tobytes())
        return digest.digest()

    def bound(self, function: Callable[..., Any]) -> dict[str, Any]:
        """The keyword arguments for one import of the kernel, with records as its own classes."""
        return {
            name: _scope(function, self.source)[value.kind](**dict(value.fields))
            if isinstance(value, Record)
            else value
            for name, value in (self.arguments | self.integers).items()
        }


def is_array(value: Any) -> bool:
    return hasattr(value, "__array_function__")


def _without_values(value: Any) -> Any:
    return Spec.of(value) if is_array(value) else value


def _known(value: Any) -> Any:
    """A stand-in for a device tensor may hold integers that only the timing model sees."""
    followed = getattr(value, "followed", None)
    return value if followed is None else followed


def _is_followed(value: Any) -> bool:
    """Large arrays of integers are data, such as quantized weights."""
    if not isinstance(value, np.ndarray) or value.dtype.kind not in "iu":
        return False
    return value.size <= (MAX_FOLLOWED_BYTES if value.itemsize == 1 else MAX_FOLLOWED)


def _with_integers(value: Any) -> Any:
    if _is_followed(value):
        return np.array(value, value.dtype.newbyteorder("="), order="C")
    return _without_values(value)


def _scope(function: Callable[..., Any], source: Source) -> Mapping[str, Any]:
    plain = inspect.unwrap(getattr(function, "func", function))
    return getattr(plain, "__globals__", None) or vars(source.imported(simulated=False))


def arguments_for(source: Source, args: tuple, kwargs: dict[str, Any]) -> dict[str, Any]:
    """Match a caller's arguments to the kernel's parameters, in the forms that a launch takes."""
    function = source.function(simulated=True)
    signature, records = _parameters(function)
    try:
        given = signature.bind(*args, **kwargs).arguments
    except TypeError as error:
        raise TypeError(f"{source.name}: {error}") from None
    return {
        name: _record(name, value, *records[name])
        if name in records and value is not None
        else _plain(name, value)
        for name, value in given.items()
    }


@functools.lru_cache(maxsize=256)
def _parameters(function: Any) -> tuple[inspect.Signature, dict[str, tuple[str, Any]]]:
    """The signature, and the `NKIObject` dataclass that each parameter is annotated with."""
    signature, records = inspect.signature(function), {}
    for name, parameter in signature.parameters.items():
        kind = getattr(parameter.annotation, "__name__", str(parameter.annotation))
        found = function.__globals__.get(kind)
        if dataclasses.is_dataclass(found) and isinstance(found, type):  # noqa: SIM102
            if issubclass(found, NKIObject):
                records[name] = (kind, found)
    return signature, records


def _record(name: str, value: Any, kind: str, cls: Any) -> Record:
    fields = []
    for field in dataclasses.fields(cls):
        lookup = value.get if isinstance(value, Mapping) else functools.partial(getattr, value)
        item = lookup(field.name, field.default)
        if item is dataclasses.MISSING:
            raise TypeError(f"{name} lacks {field.name!r}, which the kernel's {kind} needs")
        fields.append((field.name, _plain(f"{name}.{field.name}", item)))
    return Record(kind, tuple(fields))


def _plain(name: str, value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, list):
        raise TypeError(f"{name} is a list, which a kernel can't take: pass a tuple or an array")
    if type(value) is tuple:
        return tuple(_plain(name, item) for item in value)
    if not is_array(value):
        return value
    if value.dtype.name not in (*DTYPES, "int64"):
        raise TypeError(f"{name} is {value.dtype}, which the chip lacks: convert it first")
    if value.ndim == 0 or value.size == 0:
        raise ValueError(f"{name} has shape {value.shape}: a kernel takes no empty or 0-d array")
    return value
