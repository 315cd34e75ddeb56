"""What a program can depend on, as text: names with their signatures, op schemas and flags.

`surface.json` is this module's output at the last release. At the next, write it again:

    python -m tests.released.surface > tests/released/surface.json
"""

import functools
import importlib
import inspect
import json
import pkgutil
import typing
from pathlib import Path

import typer

import nki_kernels
from nki_kernels.cli.application import application
from nki_kernels.sim.importer import import_simulated

MODULES = (
    "nki_kernels",
    "nki_kernels.torch",
    "nki_kernels.kernels.tiles",
    "nki_kernels.kernels.tiles.softmax",
)
NAMED_IN_THE_MANUAL = (
    "nki_kernels.cli.main:main",
    "nki_kernels.ops.matmul:matmul_plan",
    "nki_kernels.runtime.timeline:draw_roofline",
    "nki_kernels.sim.check:check",
)
RESULTS = (
    "nki_kernels:load()",
    "nki_kernels:timeline()",
    "nki_kernels:tune()",
    "nki_kernels.sim.check:check()",
)
"""Classes that programs know only as what a function returns, so they may move or be renamed."""
_OPERATORS = ("__call__", "__getitem__", "__iter__", "__len__")


def find(path):
    """The object at "module:name", or for "module:name()" the class that it returns."""
    module, _, name = path.partition(":")
    found = getattr(_imported(module), name.removesuffix("()"))
    if not name.endswith("()"):
        return found
    returned = typing.get_type_hints(found)["return"]
    return next(iter(typing.get_args(returned)), returned)


def _imported(module):
    if module.startswith("nki_kernels.kernels"):
        return import_simulated(str(Path(nki_kernels.__file__).parents[1]), module)
    return importlib.import_module(module)


def parameters(function):
    """A signature without its annotations, such as ["a", "*", "scale=None"]."""
    listed = []
    for parameter in inspect.signature(function).parameters.values():
        starred = any(each.startswith("*") for each in listed)
        if parameter.kind is parameter.KEYWORD_ONLY and not starred:
            listed.append("*")
        listed.append(str(parameter.replace(annotation=parameter.empty)))
    return listed


def members(cls):
    """The public fields and properties of a class, as None, and the parameters of its methods."""
    found = dict.fromkeys(getattr(cls, "__dataclass_fields__", ()))
    for base in reversed(cls.__mro__):
        for name in vars(base) if "nki_kernels" in base.__module__ else ():
            if not name.startswith("_") or name in _OPERATORS:
                member = getattr(cls, name)
                found[name] = parameters(member) if callable(member) else None
    return {name: value for name, value in found.items() if not name.startswith("_") or value}


def foreign_bases(cls):
    """What a class is besides its own: the exceptions that catch it, `tuple`, `nn.Linear`."""
    return [base.__name__ for base in cls.__mro__[:-1] if "nki_kernels" not in base.__module__]


def describe(path):
    """What a program may rely on at `path`."""
    found = find(path)
    if not inspect.isclass(found):
        return {"parameters": parameters(found)} if callable(found) else {}
    described = {"members": members(found), "bases": foreign_bases(found)}
    if not path.endswith("()") and not issubclass(found, Exception):
        described["parameters"] = parameters(found)
    return described


def public_paths():
    reference = importlib.import_module("nki_kernels_reference")
    formulas = pkgutil.iter_modules(reference.__path__, "nki_kernels_reference.")
    for name in (*MODULES, *(found.name for found in formulas)):
        module = _imported(name)
        yield from (f"{name}:{each}" for each in getattr(module, "__all__", _defined_in(module)))
    yield from (*NAMED_IN_THE_MANUAL, *RESULTS)


def _defined_in(module):
    return [
        name
        for name, value in vars(module).items()
        if not name.startswith("_")
        and (name.isupper() or getattr(value, "__module__", None) == module.__name__)
    ]


def schemas():
    import torch

    importlib.import_module("nki_kernels.torch")
    ours = (s for s in torch._C._jit_get_all_schemas() if s.name.startswith("nki_kernels::"))
    return {schema.name: str(schema) for schema in sorted(ours, key=str)}


@functools.cache
def flags():
    """By "command --flag", or "command 0" for its first argument: what it takes."""
    found = {}
    for name, command in typer.main.get_command(application()).commands.items():
        arguments = [each for each in command.params if each.param_type_name == "argument"]
        for parameter in command.params:
            spellings = [*parameter.opts, *parameter.secondary_opts]
            for spelling in [arguments.index(parameter)] if parameter in arguments else spellings:
                found[f"{name} {spelling}"] = _takes(parameter)
    return found


def _takes(parameter):
    return {
        "switch": getattr(parameter, "is_flag", False),
        "many": parameter.multiple or parameter.nargs == -1,
        "required": parameter.required,
        "default": str(parameter.default),
    }


def _with_a_line_each(sections):
    def lines(entries):
        return ",\n".join(f"  {json.dumps(key)}: {json.dumps(entries[key])}" for key in entries)

    body = ",\n".join(f'"{name}": {{\n{lines(entries)}\n}}' for name, entries in sections.items())
    return f"{{\n{body}\n}}"


if __name__ == "__main__":
    names = {path: describe(path) for path in public_paths()}
    print(_with_a_line_each({"names": names, "schemas": schemas(), "flags": flags()}))
