"""Finds what AWS's compiler would refuse in a kernel's text, without running anything.

Only device code is judged: the `nki.jit` functions of a file, with every function and class that
they reach, also through imports of the user's other files. A file with no `nki.jit` function is
taken for a library of helpers, and `check_sides.py` tells which of them run on the device.
"""

import ast
import builtins
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cache
from os import PathLike
from pathlib import Path

from .check_rules import (
    Objection,
    judge_kernel_parameters,
    judge_name,
    judge_parsed_name,
    judge_syntax,
    judge_traced_condition,
    judge_traced_name,
    outside,
)
from .check_sides import Sides
from .check_source import (
    Definition,
    Function,
    Meaning,
    Source,
    Sources,
    bound_names,
    dotted,
    executed_nodes,
    imported_names,
    scope_nodes,
)

_JITS = ("nki.jit", "nki.simulate", "neuronxcc.nki.jit", "torch_neuronx.nki_jit")
_RECORDS = ("nki.language.NKIObject",)
_ENUMS = ("enum.Enum", "enum.IntEnum")
_REGISTERS = ("nki.isa.register_alloc", "nki.isa.scalar_load")
_PREDEFINED = frozenset((*dir(builtins), "__file__", "__class__"))
_OUR_KERNELS = Path(__file__).resolve().parents[1] / "kernels"
_RUN_TIME_LOOPS = ("nki.language.fori_loop", "nki.language.while_loop")


class Frontend(StrEnum):
    """How the compiler reads a kernel's Python."""

    PARSER = "parser"
    """NKI 0.3 to 0.6 parse a subset of Python."""
    TRACER = "tracer"
    """NKI 0.7 runs ordinary Python, and records its calls into NKI."""


@dataclass(frozen=True, order=True)
class Finding:
    """One objection. An error will not compile; a warning is disputed or undocumented."""

    path: str
    line: int
    column: int
    severity: str
    message: str
    kind: str = ""

    def __str__(self) -> str:
        return f"{self.path}:{self.line}:{self.column}: {self.severity}: {self.message}"


@dataclass(frozen=True)
class Verdict:
    findings: tuple[Finding, ...]
    functions: int
    """How many device functions were judged."""

    def condensed(self) -> list[Finding]:
        """Every error, and of each kind of warning the first in each file, with their number."""
        groups: dict[object, list[Finding]] = {}
        for finding in self.findings:
            key = (finding.path, finding.kind) if finding.severity == "warning" else finding
            groups.setdefault(key, []).append(finding)
        return [
            replace(first, message=f"{first.message} (and {len(more)} more in this file)")
            if more
            else first
            for first, *more in groups.values()
        ]


def check(*paths: str | PathLike[str], frontend: str = Frontend.PARSER) -> Verdict:
    """Check files, and in folders the Python files that import nki.

    Raises `OSError` for a path that cannot be read. A file that is not Python is a finding.
    """
    if frontend not in list(Frontend):
        raise ValueError(f"frontend must be 'parser' or 'tracer', not {frontend!r}")
    checker = _Checker(Frontend(frontend), [Path(path).resolve() for path in paths])
    for path in map(Path, paths):
        if not path.is_dir():
            checker.check_file(path, named=True)
            continue
        for folder_file in sorted(path.rglob("*.py")):
            hidden = any(part.startswith(".") for part in folder_file.relative_to(path).parts)
            if folder_file.is_file() and not hidden:
                checker.check_file(folder_file, named=False)
    return Verdict(tuple(sorted(checker.findings)), checker.functions)


class _Checker:
    def __init__(self, frontend: Frontend, asked: list[Path]) -> None:
        self.sources = Sources()
        self.findings: set[Finding] = set()
        self.functions = 0
        self._frontend = frontend
        self._asked = asked
        self._is_parsed = cache(self._needs_the_parser)
        self._sides = Sides(self.sources, self._is_jit)
        self._seen: set[ast.AST] = set()
        self._pending: list[Definition] = []

    def check_file(self, path: Path, named: bool) -> None:
        try:
            source = self.sources.read(path)
        except SyntaxError as error:
            where = (str(path), error.lineno or 1, max(error.offset or 1, 1))
            self.findings.add(Finding(*where, "error", f"not valid Python: {error.msg}"))
            return
        imports = list(_library_imports(source))
        if not (named or any("nki" in name.split(".") for _, name in imports)):
            return
        for node, name in imports:
            if name.startswith(("nki.isa.", "nki.language.")) and not name.endswith("*"):
                self._report(source, judge_name(node, name))
        kernels = list(self._kernels(source))
        for start in kernels or self._helpers(source, named):
            self._reach(start)
        while self._pending:
            definition = self._pending.pop()
            self._report(definition.source, self._judge(definition))

    def _needs_the_parser(self, source: Source) -> bool:
        """This package's own device code requires the tracer, whoever calls it."""
        path = source.path.resolve()
        is_asked_for = any(path.is_relative_to(asked) for asked in self._asked)
        return self._frontend is Frontend.PARSER and (
            is_asked_for or not path.is_relative_to(_OUR_KERNELS)
        )

    def _report(self, source: Source, objections: Iterable[Objection]) -> None:
        for node, message, severity, kind in objections:
            line, column = getattr(node, "lineno", 1), getattr(node, "col_offset", 0) + 1
            place = (str(source.path), line, column)
            self.findings.add(Finding(*place, severity, message, kind or message))

    def _meaning(self, source: Source, node: ast.AST) -> Meaning:
        return self.sources.meaning(source, dotted(node))

    def _reach(self, definition: Definition) -> None:
        if definition.node not in self._seen:
            self._seen.add(definition.node)
            self._pending.append(definition)

    def _is_jit(self, source: Source, decorator: ast.AST) -> bool:
        return self._meaning(source, _called(decorator)) in _JITS

    def _kernels(self, source: Source) -> Iterator[Definition]:
        """The functions under a jit decorator, and those handed to `nki.jit` in a call."""
        for node in ast.walk(source.tree):
            kernel: Meaning = None
            if isinstance(node, Function):
                for decorator in node.decorator_list:
                    if self._is_jit(source, decorator):
                        jit = _called(decorator)
                        self._report(source, judge_name(jit, str(self._meaning(source, jit))))
                        kernel = Definition(source, node)
            elif isinstance(node, ast.Call) and self._meaning(source, node.func) in _JITS:
                kernel = self._meaning(source, node.args[0]) if node.args else None
            if isinstance(kernel, Definition) and isinstance(kernel.node, Function):
                self._report(kernel.source, judge_kernel_parameters(kernel.node.args))
                for kind in self._annotated_classes(kernel.source, kernel.node):
                    self._reach(kind)
                yield kernel

    def _annotated_classes(self, source: Source, function: Function) -> Iterator[Definition]:
        for parameter in function.args.args:
            kind = parameter.annotation and self._meaning(source, parameter.annotation)
            if isinstance(kind, Definition) and isinstance(kind.node, ast.ClassDef):
                yield kind

    def _helpers(self, source: Source, named: bool) -> list[Definition]:
        """Where device code starts in a file that has no kernel."""
        definitions = [Definition(source, node) for node in scope_nodes(source.tree)]
        sides = {definition: self._sides.of(definition) for definition in definitions}
        helpers = [d for d in definitions if sides[d] == "device" or self._is_record(d)]
        if named and not helpers:
            return [d for d in definitions if sides[d] == "either" and isinstance(d.node, Function)]
        return helpers

    def _is_record(self, definition: Definition) -> bool:
        return self._derives(definition, _RECORDS)

    def _is_nki_class(self, definition: Definition) -> bool:
        return self._derives(definition, _RECORDS + _ENUMS)

    def _derives(self, definition: Definition, bases: tuple[str, ...], depth: int = 0) -> bool:
        source, node = definition
        if not isinstance(node, ast.ClassDef) or depth > 20:
            return False
        for base in node.bases:
            meaning = self._meaning(source, base)
            if meaning in bases or dotted(base) == ("NKIObject",):
                return True
            if isinstance(meaning, Definition) and self._derives(meaning, bases, depth + 1):
                return True
        return False

    def _judge(self, definition: Definition) -> Iterator[Objection]:
        source, node = definition
        if isinstance(node, Function):
            self.functions += 1
            yield from self._judge_function(source, node)
        elif isinstance(node, ast.ClassDef):
            if self._is_parsed(source) and not self._is_nki_class(definition):
                what = f"the class {node.name}, which is not derived from nl.NKIObject,"
                yield outside(node, what, "derive it from nl.NKIObject")
            for member in (*node.bases, *node.body):
                if isinstance(member, Function):
                    self._reach(Definition(source, member))
                elif isinstance(base := self._meaning(source, member), Definition):
                    self._reach(base)
        else:
            yield from self._judge_constant(source, node)

    def _judge_constant(self, source: Source, value: ast.AST) -> Iterator[Objection]:
        """Python computes a module's constants, so only what they hold reaches the device."""
        if isinstance(value, ast.Lambda) and self._is_parsed(source):
            yield from judge_syntax(value)
        elif isinstance(value, ast.Tuple | ast.List | ast.Dict):
            for item in ast.iter_child_nodes(value):
                yield from self._judge_constant(source, item)
        elif isinstance(meaning := self._meaning(source, value), str):
            yield from judge_name(value, meaning)
        elif meaning:
            self._reach(meaning)

    def _judge_function(self, source: Source, function: Function) -> Iterator[Objection]:
        nodes = list(executed_nodes(function))
        calls: dict[ast.AST, ast.Call] = {n.func: n for n in nodes if isinstance(n, ast.Call)}
        prefixes = {node.value for node in nodes if isinstance(node, ast.Attribute)}
        local = bound_names(nodes)
        if isinstance(function, ast.AsyncFunctionDef):
            yield from judge_syntax(function)
        registers = self._registers(source, nodes)
        for node in nodes:
            if not self._is_parsed(source):
                yield from judge_traced_condition(node, registers)
            elif not self._is_excused(source, node, calls.values()):
                yield from judge_syntax(node)
        for kind in filter(self._is_nki_class, self._annotated_classes(source, function)):
            self._reach(kind)
        for node in nodes:
            if node not in prefixes and (parts := dotted(node)) and parts[0] not in local:
                yield from self._judge_reference(source, function, node, calls.get(node))

    def _registers(self, source: Source, nodes: Iterable[ast.AST]) -> set[str]:
        """The names that hold a register wherever these nodes assign them."""
        registers, others = set[str](), set[str]()
        for node in nodes:
            if isinstance(node, ast.Assign):
                is_register = self._meaning(source, _called(node.value)) in _REGISTERS
                (registers if is_register else others).update(bound_names(node.targets))
        return registers - others

    def _is_excused(self, source: Source, node: ast.AST, calls: Iterable[ast.Call]) -> bool:
        """AWS documents one `with`, and inner functions as the bodies of run-time loops."""
        if isinstance(node, ast.With):
            opened = [_called(item.context_expr) for item in node.items]
            return all(self._meaning(source, name) == "nki.language.no_reorder" for name in opened)
        return isinstance(node, ast.FunctionDef) and any(
            self._meaning(source, call.func) in _RUN_TIME_LOOPS
            and any(dotted(part) == (node.name,) for part in ast.walk(call))
            for call in calls
        )

    def _judge_reference(
        self, source: Source, function: Function, node: ast.AST, call: ast.Call | None
    ) -> Iterator[Objection]:
        name = dotted(node)[0]
        if name in source.enclosing_names.get(function, ()):
            if self._is_parsed(source):
                yield outside(node, f"a closure over {name}", "pass it as an argument")
        elif isinstance(meaning := self._meaning(source, node), str):
            if self._is_parsed(source):
                yield from judge_parsed_name(node, meaning, call)
            else:
                yield from judge_traced_name(node, meaning)
            yield from judge_name(node, meaning, call)
        elif meaning:
            self._reach(meaning)
        elif not (name in source.names or source.star_imports or name in _PREDEFINED):
            yield Objection(node, f"{name} is not defined")


def _called(node: ast.AST) -> ast.AST:
    return node.func if isinstance(node, ast.Call) else node


def _library_imports(source: Source) -> Iterator[tuple[ast.AST, str]]:
    for node in scope_nodes(source.tree):
        if isinstance(node, ast.Import):
            yield from ((node, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ((node, ".".join(target.parts)) for _, target in imported_names(node))
