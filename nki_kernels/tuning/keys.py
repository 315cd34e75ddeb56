"""What a tuned plan is kept under: its problem as text, and the version of its op."""

import ast
import dataclasses
import functools
import hashlib
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

FIRST_VERSION = "fb17f7d09dd690ee"
"""Release 0.1.0 had one version for all ops. Its plans hold for as long as they are legal."""
_BARE_FIELDS = {bool: "bias_grad", int: "splits"}
"""Its problems are the `repr` of a tuple, in which these stand without a name."""
_ROOT = Path(__file__).parents[2]
_OPS_CODE = ("nki_kernels.kernels.", "nki_kernels.ops.")


def problem_text(records: Iterable[Any]) -> str:
    """The fields that aren't at their defaults, so that a new option leaves old keys alone."""
    return json.dumps(_fields(records, with_defaults=False), sort_keys=True)


def is_first_key_of(text: str, records: tuple[Any, ...]) -> bool:
    """Whether `text` is how release 0.1.0 wrote the problem of these records."""
    stored, (every, stated) = _first_fields(text), _as_json(records)
    return bool(stored) and stated.keys() <= stored.keys() and stored.items() <= every.items()


@functools.cache
def op_version(modules: tuple[str, ...]) -> str:
    """A digest of the code of these modules, and of the kernels and op modules that they reach."""
    trees: dict[Path, ast.Module] = {}
    waiting = list(modules)
    while waiting:
        stem = _ROOT.joinpath(*waiting.pop().split("."))
        for file in (stem.with_suffix(".py"), stem / "__init__.py"):
            if file not in trees and file.is_file():
                trees[file] = ast.parse(file.read_bytes())
                waiting += [
                    name for name in _named(trees[file], file) if name.startswith(_OPS_CODE)
                ]
    code = "".join(_without_prose(file, trees[file]) for file in sorted(trees))
    return hashlib.sha256(code.encode()).hexdigest()[:16]


def _fields(records: Iterable[Any], with_defaults: bool) -> dict[str, Any]:
    found = {}
    for record in filter(None, records):
        for field in dataclasses.fields(record):
            value = getattr(record, field.name)
            if value is not None and (with_defaults or value != field.default):
                found[field.name] = _plain(value, with_defaults)
    return found


def _plain(value: Any, with_defaults: bool) -> Any:
    if isinstance(value, tuple):
        return [_plain(each, with_defaults) for each in value]
    return _fields([value], with_defaults) if dataclasses.is_dataclass(value) else value


@functools.lru_cache(maxsize=16)
def _as_json(records: tuple[Any, ...]) -> list[dict[str, Any]]:
    return json.loads(
        json.dumps([_fields(records, with_defaults) for with_defaults in (True, False)])
    )


@functools.cache
def _first_fields(text: str) -> dict[str, Any]:
    def read(node: ast.expr) -> Any:
        if not isinstance(node, ast.Call):
            return json.loads(json.dumps(ast.literal_eval(node)))
        values = {keyword.arg: read(keyword.value) for keyword in node.keywords}
        return {name: value for name, value in values.items() if value is not None}

    fields: dict[str, Any] = {}
    try:
        whole = ast.parse(text, mode="eval").body
        for item in map(read, whole.elts if isinstance(whole, ast.Tuple) else [whole]):
            if item is not None:
                fields |= item if isinstance(item, dict) else {_BARE_FIELDS[type(item)]: item}
    except (SyntaxError, ValueError, TypeError, KeyError, RecursionError):
        return {}
    return fields


def _named(tree: ast.Module, file: Path) -> Iterator[str]:
    """The modules that a file takes something from, or names in a "module:kernel"."""
    imported = _imported(tree, file)
    yield from map(_home, imported.values())
    for node in ast.walk(tree):
        match node:
            case ast.Constant(str(text)) if ":" in text:
                yield text.partition(":")[0]
            case ast.Attribute(ast.Name(name), member) if name in imported:
                yield _home(f"{imported[name]}.{member}")


def _imported(tree: ast.Module, file: Path) -> dict[str, str]:
    """The dotted name of each thing that a file imports, by its name there."""
    package = file.relative_to(_ROOT).parts[:-1]
    found: dict[str, str] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = ".".join([*base, *filter(None, [node.module])])
            found |= {each.asname or each.name: f"{module}.{each.name}" for each in node.names}
    return found


@functools.cache
def _home(dotted: str) -> str:
    """The module that defines a name. A package only passes it on, among much that isn't used."""
    path, (parent, _, name) = _ROOT.joinpath(*dotted.split(".")), dotted.rpartition(".")
    if path.with_suffix(".py").is_file():
        return dotted
    index = path.with_name("__init__.py")
    passed_on = _imported(ast.parse(index.read_bytes()), index) if index.is_file() else {}
    return parent if passed_on.get(name, dotted) == dotted else _home(passed_on[name])


def _without_prose(file: Path, tree: ast.Module) -> str:
    """The lines of code as they are written, since `ast.unparse` differs between Pythons."""
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.Expr))
    docstrings = [node for node in statements if isinstance(node.value, ast.Constant)]
    prose = {n for node in docstrings for n in range(node.lineno, (node.end_lineno or 0) + 1)}
    lines = enumerate(file.read_text(encoding="utf-8").splitlines(), 1)
    return "\n".join(line for n, line in lines if n not in prose and line.strip()[:1] not in "#")
