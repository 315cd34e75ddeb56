"""Finds what AWS's compiler would refuse in a kernel's text, without running anything.

Only device code is judged: the `nki.jit` functions of a file, with every function and class that
they reach, also through imports of the user's other files. A file with no `nki.jit` function is
taken for a library of helpers: all of its functions are judged, but for those that call numpy,
torch or jax and nothing of NKI's.
"""

import ast
import builtins
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from os import PathLike
from pathlib import Path

from .check_rules import Objection, judge_kernel_parameters, judge_name, judge_syntax, outside
from .check_source import (
    Definition,
    Function,
    Meaning,
    Source,
    Sources,
    bound_names,
    dotted,
    imported_names,
    scope_nodes,
)

_JITS = ("nki.jit", "nki.simulate", "neuronxcc.nki.jit", "torch_neuronx.nki_jit")
_BASES = ("nki.language.NKIObject", "enum.Enum", "enum.IntEnum")
_PREDEFINED = frozenset((*dir(builtins), "__file__", "__class__"))
_RUN_TIME_LOOPS = ("nki.language.fori_loop", "nki.language.while_loop")


@dataclass(frozen=True, order=True)
class Finding:
    """One objection. An error will not compile; a warning is disputed or undocumented."""

    path: str
    line: int
    column: int
    severity: str
    message: str

    def __str__(self) -> str:
        return f"{self.path}:{self.line}:{self.column}: {self.severity}: {self.message}"


@dataclass(frozen=True)
class Verdict:
    findings: tuple[Finding, ...]
    functions: int
    """How many device functions were judged."""


def check(*paths: str | PathLike[str]) -> Verdict:
    """Check files, and in folders the Python files that import nki.

    Raises `OSError` for a path that cannot be read. A file that is not Python is a finding.
    """
    checker = _Checker()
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
    def __init__(self) -> None:
        self.sources = Sources()
        self.findings: set[Finding] = set()
        self.functions = 0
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
        for kernel in kernels:
            self._reach(kernel)
        if not kernels:
            for helper in scope_nodes(source.tree):
                definition = Definition(source, helper)
                if self._is_helper(definition) or self._is_nki_class(definition):
                    self._reach(definition)
        while self._pending:
            definition = self._pending.pop()
            self._report(definition.source, self._judge(definition))

    def _report(self, source: Source, objections: Iterable[Objection]) -> None:
        for node, message, severity in objections:
            line, column = getattr(node, "lineno", 1), getattr(node, "col_offset", 0) + 1
            self.findings.add(Finding(str(source.path), line, column, severity, message))

    def _meaning(self, source: Source, node: ast.AST) -> Meaning:
        return self.sources.meaning(source, dotted(node))

    def _reach(self, definition: Definition) -> None:
        if definition.node not in self._seen:
            self._seen.add(definition.node)
            self._pending.append(definition)

    def _kernels(self, source: Source) -> Iterator[Definition]:
        """The functions under a jit decorator, and those handed to `nki.jit` in a call."""
        for node in ast.walk(source.tree):
            kernel: Meaning = None
            if isinstance(node, Function):
                for decorator in node.decorator_list:
                    jit = decorator.func if isinstance(decorator, ast.Call) else decorator
                    if (name := self._meaning(source, jit)) in _JITS:
                        self._report(source, judge_name(jit, str(name)))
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

    def _is_helper(self, definition: Definition) -> bool:
        source, node = definition
        if not isinstance(node, Function):
            return False
        called = (call.func for call in ast.walk(node) if isinstance(call, ast.Call))
        meanings = (self._meaning(source, function) for function in called)
        libraries = {name.partition(".")[0] for name in meanings if isinstance(name, str)}
        return "nki" in libraries or libraries.isdisjoint(("numpy", "torch", "jax"))

    def _is_nki_class(self, definition: Definition, depth: int = 0) -> bool:
        source, node = definition
        if not isinstance(node, ast.ClassDef) or depth > 20:
            return False
        for base in node.bases:
            meaning = self._meaning(source, base)
            if meaning in _BASES or dotted(base) == ("NKIObject",):
                return True
            if isinstance(meaning, Definition) and self._is_nki_class(meaning, depth + 1):
                return True
        return False

    def _judge(self, definition: Definition) -> Iterator[Objection]:
        source, node = definition
        if isinstance(node, Function):
            self.functions += 1
            yield from self._judge_function(source, node)
        elif isinstance(node, ast.ClassDef):
            if not self._is_nki_class(definition):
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
        if isinstance(value, ast.Lambda):
            yield from judge_syntax(value)
        elif isinstance(value, ast.Tuple | ast.List | ast.Dict):
            for item in ast.iter_child_nodes(value):
                yield from self._judge_constant(source, item)
        elif isinstance(meaning := self._meaning(source, value), str):
            yield from judge_name(value, meaning)
        elif meaning:
            self._reach(meaning)

    def _judge_function(self, source: Source, function: Function) -> Iterator[Objection]:
        nodes = list(_executed(function))
        calls: dict[ast.AST, ast.Call] = {n.func: n for n in nodes if isinstance(n, ast.Call)}
        prefixes = {node.value for node in nodes if isinstance(node, ast.Attribute)}
        local = bound_names(nodes)
        if isinstance(function, ast.AsyncFunctionDef):
            yield from judge_syntax(function)
        for kind in filter(self._is_nki_class, self._annotated_classes(source, function)):
            self._reach(kind)
        for node in nodes:
            if not self._is_excused(source, node, calls.values()):
                yield from judge_syntax(node)
            if node not in prefixes and (parts := dotted(node)) and parts[0] not in local:
                yield from self._judge_reference(source, function, node, calls.get(node))

    def _is_excused(self, source: Source, node: ast.AST, calls: Iterable[ast.Call]) -> bool:
        """AWS documents one `with`, and inner functions as the bodies of run-time loops."""
        if isinstance(node, ast.With):
            opened = [getattr(item.context_expr, "func", item.context_expr) for item in node.items]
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
            yield outside(node, f"a closure over {name}", "pass it as an argument")
        elif isinstance(meaning := self._meaning(source, node), str):
            yield from judge_name(node, meaning, call)
        elif meaning:
            self._reach(meaning)
        elif not (name in source.names or source.star_imports or name in _PREDEFINED):
            yield Objection(node, f"{name} is not defined")


def _library_imports(source: Source) -> Iterator[tuple[ast.AST, str]]:
    for node in scope_nodes(source.tree):
        if isinstance(node, ast.Import):
            yield from ((node, alias.name) for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.level:
            yield from ((node, ".".join(target.parts)) for _, target in imported_names(node))


def _executed(function: Function) -> Iterator[ast.AST]:
    """The nodes of a function's parameters and body, without annotations and decorators."""
    pending: list[ast.AST] = [function.args, *function.body]
    while pending:
        node = pending.pop()
        yield node
        skipped = (getattr(node, "annotation", None), getattr(node, "returns", None))
        pending.extend(child for child in ast.iter_child_nodes(node) if child not in skipped)
