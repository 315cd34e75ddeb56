"""Python files as the checker sees them: parsed, never run, with their imports followed."""

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path
from typing import NamedTuple

from .source_text import parse_file

Function = ast.FunctionDef | ast.AsyncFunctionDef
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef, ast.Lambda)


class Import(NamedTuple):
    """What an imported name stands for: a dotted path, after `level` leading dots."""

    level: int
    parts: tuple[str, ...]


@dataclass(eq=False)
class Source:
    """One file and the names that its top level binds."""

    path: Path
    tree: ast.Module
    names: dict[str, Import | ast.AST] = field(default_factory=dict)
    """An import, a function, a class, or the expression assigned."""
    star_imports: list[Import] = field(default_factory=list)

    def __post_init__(self) -> None:
        for node in scope_nodes(self.tree):
            if isinstance(node, ast.Import | ast.ImportFrom):
                self._bind_import(node)
            elif isinstance(node, Function | ast.ClassDef):
                self.names[node.name] = node
            elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
                self.names.setdefault(node.id, node)
            elif isinstance(node, ast.Assign | ast.AnnAssign) and node.value:
                for target in node.targets if isinstance(node, ast.Assign) else [node.target]:
                    if isinstance(target, ast.Name):
                        self.names[target.id] = node.value

    @cached_property
    def enclosing_names(self) -> dict[ast.AST, set[str]]:
        """For each function inside others, the names that those others bind."""
        enclosing: dict[ast.AST, set[str]] = {}
        for outer in ast.walk(self.tree):
            if isinstance(outer, Function):
                for inner in ast.walk(outer):
                    if isinstance(inner, Function) and inner is not outer:
                        enclosing.setdefault(inner, set()).update(bound_names(scope_nodes(outer)))
        return enclosing

    def _bind_import(self, node: ast.Import | ast.ImportFrom) -> None:
        for name, target in imported_names(node):
            if name == "*":
                self.star_imports.append(Import(target.level, target.parts[:-1]))
            else:
                self.names[name] = target


class Definition(NamedTuple):
    """A function, class or constant in one of the user's files."""

    source: Source
    node: ast.AST


Meaning = Definition | str | None
"""What an expression names: the user's code, a library's dotted name, or nothing known."""


class Sources:
    """Reads files once each, and finds what a dotted name means across them."""

    def __init__(self) -> None:
        self._read: dict[Path, Source] = {}
        self.meaning = cache(self._meaning)

    def read(self, path: Path) -> Source:
        """Raises `SyntaxError` or `OSError`. Python's own rules decide the encoding."""
        key = path.resolve()
        if key not in self._read:
            self._read[key] = Source(path, parse_file(path))
        return self._read[key]

    def _meaning(self, source: Source, parts: tuple[str, ...], hops: int = 0) -> Meaning:
        """What `parts`, joined by dots, means at the top level of `source`."""
        if not parts or hops > 20:
            return None
        bound = source.names.get(parts[0])
        if isinstance(bound, Import):
            return self._imported(source, Import(bound.level, bound.parts + parts[1:]), hops)
        if isinstance(bound, ast.Name | ast.Attribute) and (alias := dotted(bound)):
            return self.meaning(source, alias + parts[1:], hops + 1) or Definition(source, bound)
        if bound is not None:
            return Definition(source, bound)
        for star in source.star_imports:
            found = self._imported(source, Import(star.level, star.parts + parts), hops)
            if isinstance(found, Definition):
                return found
        return None

    def _imported(self, source: Source, target: Import, hops: int) -> Meaning:
        folders = list(source.path.resolve().parents)
        if target.level:
            folders = folders[target.level - 1 : target.level]
        elif target.parts[0] == "nki":
            folders = []
        for folder in folders:
            for length in range(len(target.parts), -1 if target.level else 0, -1):
                module = self._module(folder.joinpath(*target.parts[:length]))
                if module:
                    return self.meaning(module, target.parts[length:], hops + 1)
        return None if target.level else ".".join(target.parts)

    def _module(self, stem: Path) -> Source | None:
        for path in (stem / "__init__.py", stem.parent / f"{stem.name}.py"):
            try:
                return self.read(path)
            except (OSError, SyntaxError):
                continue
        return None


def dotted(node: ast.AST) -> tuple[str, ...]:
    """("nl", "tile_size", "pmax") for that expression; empty unless it is a plain dotted name."""
    parts: list[str] = []
    while isinstance(node, ast.Attribute):
        parts.insert(0, node.attr)
        node = node.value
    return (node.id, *parts) if isinstance(node, ast.Name) else ()


def imported_names(node: ast.Import | ast.ImportFrom) -> Iterator[tuple[str, Import]]:
    for alias in node.names:
        parts = tuple(alias.name.split("."))
        if isinstance(node, ast.ImportFrom):
            module = tuple(node.module.split(".")) if node.module else ()
            yield alias.asname or alias.name, Import(node.level, module + parts)
        else:
            yield alias.asname or parts[0], Import(0, parts if alias.asname else parts[:1])


def scope_nodes(scope: ast.AST) -> Iterator[ast.AST]:
    """The nodes under `scope` in source order, without entering inner functions and classes."""
    pending = list(ast.iter_child_nodes(scope))[::-1]
    while pending:
        node = pending.pop()
        yield node
        if not isinstance(node, _SCOPES):
            pending.extend(list(ast.iter_child_nodes(node))[::-1])


def executed_nodes(function: Function) -> Iterator[ast.AST]:
    """The nodes of a function's parameters and body, without annotations and decorators."""
    pending: list[ast.AST] = [function.args, *function.body]
    while pending:
        node = pending.pop()
        yield node
        skipped = (getattr(node, "annotation", None), getattr(node, "returns", None))
        pending.extend(child for child in ast.iter_child_nodes(node) if child not in skipped)


def bound_names(nodes: Iterable[ast.AST]) -> set[str]:
    """The names that these nodes assign, define, import or take as parameters."""
    names = set()
    for node in nodes:
        match node:
            case ast.Name(id=name, ctx=ast.Store()) | ast.arg(arg=name):
                names.add(name)
            case ast.Import() | ast.ImportFrom():
                names.update(name for name, _ in imported_names(node))
            case _ if isinstance(getattr(node, "name", None), str):
                names.add(node.name)  # type: ignore[attr-defined]
    return names
