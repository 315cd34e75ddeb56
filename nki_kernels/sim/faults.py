"""Errors and warnings that say which instruction broke a rule, and where the kernel issued it."""

import contextlib
import os
import sys
import warnings
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NoReturn, TypeAlias

from ..errors import KernelError, KernelWarning
from .rules import DEFAULTS, chosen_levels

Site: TypeAlias = tuple[str, int]
"""A file and a line of a kernel."""

Place: TypeAlias = tuple[str, Site]
"""What a kernel called, and where."""

_LAUNCH: ContextVar[tuple[dict[str, str], dict[tuple, KernelWarning]]] = ContextVar("findings")
"""Of the running launch: the level of each rule, and the warnings so far."""

_SIMULATOR = os.path.dirname(__file__) + os.sep
_SYNTAX = {
    "__getitem__": "indexing",
    "__setitem__": "assignment",
    "__iter__": "loop",
    "__bool__": "condition",
    "__getattr__": "attribute",
    "__init__": "record",
}


def caller() -> Place:
    """The NKI function that is running, and the line of the kernel that called it."""
    frame = sys._getframe(1)
    while (outer := frame.f_back) is not None:
        if not outer.f_code.co_filename.startswith(_SIMULATOR):
            name = frame.f_code.co_name
            called = repr(frame.f_locals["self"]) if name == "__call__" else name
            return called, (outer.f_code.co_filename, outer.f_lineno)
        frame = outer
    return frame.f_code.co_name, ("<unknown>", 0)


def _located(problem: str, at: Place) -> str:
    name, (file, line) = at
    return f"{file}:{line}: {_SYNTAX.get(name, name)}: {problem}"


def refuse(problem: str, rule: str = "invalid-call", at: Place | None = None) -> NoReturn:
    """Stop the kernel, by default at the NKI call that is running."""
    raise KernelError(_located(problem, at or caller()), rule)


def breach(rule: str, problem: str, at: Place | None = None) -> None:
    """Report a broken rule past which the kernel can run on. Its level decides whether it does."""
    launch, at = _LAUNCH.get(None), at or caller()
    if launch is None or launch[0][rule] == "error":
        refuse(problem, rule, at)
    levels, noted = launch
    if levels[rule] == "warn" and (rule, at) not in noted:
        noted[rule, at] = KernelWarning(_located(problem, at), rule)


@contextlib.contextmanager
def warnings_deferred() -> Iterator[None]:
    """Around a launch: it warns when it has ended, once for each line and rule."""
    noted: dict[tuple, KernelWarning] = {}
    token = _LAUNCH.set((DEFAULTS | chosen_levels(), noted))
    try:
        yield
    finally:
        _LAUNCH.reset(token)
    for warning in noted.values():
        warnings.warn(warning, stacklevel=4)
