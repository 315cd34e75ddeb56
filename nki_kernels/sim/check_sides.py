"""Tells device helpers from host code in a file that has no kernel, by what they call."""

import ast
from collections.abc import Callable
from typing import Literal

from .check_rules import HOST_LIBRARIES
from .check_source import Definition, Function, Source, Sources, bound_names, dotted

Side = Literal["device", "host", "either"]


class Sides:
    """A function or class is device code if it calls nki.isa or nki.language, also through others.

    Failing that, it is host code if it calls a host library or launches a kernel. Plain Python
    could be either.
    """

    def __init__(self, sources: Sources, is_jit: Callable[[Source, ast.AST], bool]) -> None:
        self._sources = sources
        self._is_jit = is_jit
        self._known: dict[ast.AST, Side] = {}

    def of(self, definition: Definition) -> Side:
        source, node = definition
        if not isinstance(node, Function | ast.ClassDef):
            return "either"
        if node not in self._known:
            self._known[node] = "either"  # Ends a recursion.
            nodes = list(ast.walk(node))
            local = bound_names(nodes[1:])
            called = (dotted(call.func) for call in nodes if isinstance(call, ast.Call))
            sides = {
                self._of_call(source, name) for name in called if name and name[0] not in local
            }
            if "device" in sides or "host" in sides:
                self._known[node] = "device" if "device" in sides else "host"
        return self._known[node]

    def _of_call(self, source: Source, name: tuple[str, ...]) -> Side:
        callee = self._sources.meaning(source, name)
        if isinstance(callee, Definition):
            decorators = getattr(callee.node, "decorator_list", ())
            launches = any(self._is_jit(callee.source, decorator) for decorator in decorators)
            return "host" if launches else self.of(callee)
        if callee is None:
            return "either"
        if callee.removeprefix("neuronxcc.").startswith(("nki.isa.", "nki.language.")):
            return "device"
        return "host" if callee.partition(".")[0] in {"nki", *HOST_LIBRARIES} else "either"
