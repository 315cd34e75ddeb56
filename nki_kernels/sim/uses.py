"""The distinct ways in which kernels use each instruction, for comparing two libraries."""

import contextlib
import enum
import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple

from .faults import Site
from .numerics import Operator
from .published import namespaces
from .tensor import NkiTensor

_ISA = os.path.join(os.path.dirname(__file__), "isa", "")
_MEETINGS = ("core_barrier", "sendrecv", "sendrecv_compute")


class Use(NamedTuple):
    name: str
    engine: str
    operands: tuple[tuple[str, str, str], ...]
    """The parameter, memory and dtype of each tensor."""
    options: tuple[tuple[str, str], ...]
    """Each other argument that is not at its default. Of a number or a pattern, only the kind."""

    def __str__(self) -> str:
        operands = [f"{role}={dtype} {memory}" for role, memory, dtype in self.operands]
        options = [f"{name}={value}" for name, value in self.options]
        return f"{self.name}({', '.join(operands + options)}) on {self.engine}"


RECORDED: ContextVar[dict[Use, Site] | None] = ContextVar("uses", default=None)


@contextlib.contextmanager
def recorded_uses() -> Iterator[dict[Use, Site]]:
    """The uses of all that is simulated or traced in the block, each with its first line."""
    uses: dict[Use, Site] = {}
    token = RECORDED.set(uses)
    try:
        yield uses
    finally:
        RECORDED.reset(token)


def running_instruction() -> tuple[Callable[..., Any], dict[str, Any]]:
    """The function of `nki.isa` that is running, and its arguments but for the label, `name`."""
    published, frame, found = namespaces()["nki.isa"], sys._getframe(1), None
    while found is None or frame.f_code.co_filename.startswith(_ISA):
        if frame.f_code.co_name in published and frame.f_code.co_filename.startswith(_ISA):
            found = frame
        assert frame.f_back is not None
        frame = frame.f_back
    function, given = found.f_globals[found.f_code.co_name], found.f_locals
    return function, {name: given[name] for name in _defaults(function)}


@functools.cache
def _defaults(function: Callable[..., Any]) -> dict[str, Any]:
    parameters = inspect.signature(function).parameters
    return {name: parameters[name].default for name in parameters if name != "name"}


def running_use(engine: str, loops: int) -> Use:
    """Where the cores wait for each other, the run-time `loops` around it count as an option."""
    function, arguments = running_instruction()
    operands, options = [], []
    for name, value in arguments.items():
        tensors = value if name == "srcs" else [value] if isinstance(value, NkiTensor) else []
        for tensor in tensors:
            operands.append((name, tensor.buffer.name, tensor.dtype))
            if tensor.indirection:
                options.append((f"{name} offset", tensor.indirection.kind))
        if not tensors and repr(value) != repr(_defaults(function)[name]):
            options.append((name, _kind(value)))
    if loops and function.__name__ in _MEETINGS:
        options.append(("loops", str(loops)))
    return Use(function.__name__, engine, tuple(operands), tuple(options))


def _kind(value: Any) -> str:
    if isinstance(value, enum.Enum | Operator):
        return value.name
    if value is None or isinstance(value, bool):
        return str(value)
    if isinstance(value, tuple | list):
        return "sequence"
    return "number" if hasattr(value, "__float__") else type(value).__name__
