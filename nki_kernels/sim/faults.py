"""Errors and warnings that say which instruction broke a rule, and where the kernel issued it."""

import os
import sys
from contextvars import ContextVar
from typing import NoReturn, TypeAlias

from ..errors import KernelError

Site: TypeAlias = tuple[str, int]
"""A file and a line of a kernel."""

WARNINGS: ContextVar[dict[tuple, str]] = ContextVar("warnings")
"""Those of the running launch, one for each line and kind. They are raised when it ends."""

_SIMULATOR = os.path.dirname(__file__) + os.sep
_SYNTAX = {
    "__getitem__": "indexing",
    "__setitem__": "assignment",
    "__iter__": "loop",
    "__bool__": "condition",
    "__getattr__": "attribute",
}


def caller() -> tuple[str, Site]:
    """The NKI function that is running, and the line of the kernel that called it."""
    frame = sys._getframe(1)
    while (outer := frame.f_back) is not None:
        if not outer.f_code.co_filename.startswith(_SIMULATOR):
            name = frame.f_code.co_name
            called = repr(frame.f_locals["self"]) if name == "__call__" else name
            return called, (outer.f_code.co_filename, outer.f_lineno)
        frame = outer
    return frame.f_code.co_name, ("<unknown>", 0)


def located(name: str, site: Site, problem: str) -> str:
    return f"{site[0]}:{site[1]}: {_SYNTAX.get(name, name)}: {problem}"


def refuse(problem: str) -> NoReturn:
    """Stop the kernel at the NKI call that is running."""
    raise KernelError(located(*caller(), problem))


def warn(problem: str) -> None:
    """Note something unsafe about the NKI call that is running."""
    name, site = caller()
    rule = sys._getframe(1)
    WARNINGS.get().setdefault((site, rule.f_code, rule.f_lineno), located(name, site, problem))
