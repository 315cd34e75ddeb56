"""Import a kernel's source with `nki` bound to the simulator, for those modules alone.

A kernel's modules are imported a second time, under a private package, and given an `__import__`
of their own. Nothing named `nki` enters `sys.modules`, so the real SDK stays as it was.
"""

import builtins
import functools
import hashlib
import importlib
import importlib.machinery
import importlib.util
import os
import sys
from collections.abc import Sequence
from types import CodeType, ModuleType
from typing import Any

from .api import module_named
from .source_text import parse_file

PREFIX = "_nki_simulated_"
DOT = "\N{MIDDLE DOT}"
"""Stands in a module's name for a dot in its file's name."""
DEVICE_CODE = "nki_kernels.kernels"
OUR_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(__file__)))


def import_simulated(root: str, name: str) -> ModuleType:
    """The module `name` from the folder `root`."""
    return importlib.import_module(f"{_package_for(root)}.{name}")


def forget(root: str) -> None:
    """Drop what was imported from `root`, so that edited files are read again."""
    package = _package_for(root)
    for name in list(sys.modules):
        if name.startswith(f"{package}.") and not name.startswith(f"{package}.nki_kernels"):
            del sys.modules[name]
    importlib.invalidate_caches()


@functools.cache
def _package_for(root: str) -> str:
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    name = PREFIX + hashlib.sha256(os.fsencode(root)).hexdigest()[:12]
    _add_empty_package(name, root)
    if root == OUR_ROOT:
        # Kernels need none of the host's code, which this package's own `__init__` would import.
        _add_empty_package(f"{name}.nki_kernels", os.path.join(root, "nki_kernels"))
    return name


def _add_empty_package(name: str, folder: str) -> None:
    spec = importlib.machinery.ModuleSpec(name, None, is_package=True)
    spec.submodule_search_locations = [folder]
    module = sys.modules.setdefault(name, importlib.util.module_from_spec(spec))
    parent, _, child = name.rpartition(".")
    if parent:
        setattr(sys.modules[parent], child, module)


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if not name.startswith(PREFIX):
            return None
        if DOT in name and path:
            file = os.path.join(path[0], name.rpartition(".")[2].replace(DOT, ".") + ".py")
            return importlib.util.spec_from_file_location(name, file, loader=_Loader(name, file))
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec and spec.origin and spec.origin.endswith(".py"):
            spec.loader = _Loader(name, spec.origin)
        return spec


class _Loader(importlib.machinery.SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        # No bytecode cache: it misses an edit within the same second, and litters a checkout.
        return self.source_to_code(parse_file(self.path), self.path)

    def exec_module(self, module: ModuleType) -> None:
        root = sys.modules[module.__name__.partition(".")[0]].__path__[0]
        own_import = functools.partial(_import, root)
        module.__dict__["__builtins__"] = vars(builtins) | {"__import__": own_import}
        super().exec_module(module)


def _import(
    root: str,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Sequence[str] = (),
    level: int = 0,
) -> ModuleType:
    """`__import__` for a module under `root`."""
    top = name.partition(".")[0]
    # Some of AWS's kernels still take their annotations from the old package.
    if level == 0 and (top == "nki" or name == "neuronxcc.nki.typing"):
        return module_named(name if fromlist else top)
    home = None if level else _home(root, name)
    if home is None:
        try:
            return builtins.__import__(name, globals, locals, fromlist, level)
        except ImportError as error:
            home = root_of(top) if error.name == "nki" and not level else None
            if home is None:
                raise
    package = _package_for(home)
    module = builtins.__import__(f"{package}.{name}", fromlist=fromlist)
    return module if fromlist else sys.modules[f"{package}.{top}"]


def _home(root: str, name: str) -> str | None:
    """The folder from which to import a module again, if it may hold device code."""
    top = name.partition(".")[0]
    if top == "nki_kernels":
        return OUR_ROOT if name.startswith(DEVICE_CODE) else None
    if top.startswith("nki"):
        beside = importlib.machinery.PathFinder.find_spec(top, [root])
        return root if beside else root_of(top)
    # Among installed packages, a neighbour is just another library.
    installed = os.path.basename(root) in ("site-packages", "dist-packages")
    if not installed and top not in sys.stdlib_module_names:
        spec = importlib.machinery.PathFinder.find_spec(top, [root])
        if spec and (spec.origin or not importlib.util.find_spec(top)):
            return root
    return None


def root_of(top: str) -> str | None:
    """The folder that holds a top-level module or package, found without importing it."""
    spec = importlib.util.find_spec(top)
    if spec and spec.submodule_search_locations:
        return os.path.dirname(next(iter(spec.submodule_search_locations)))
    return os.path.dirname(spec.origin) if spec and spec.origin else None
