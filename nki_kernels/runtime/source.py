"""Finding a kernel's source, and importing it against the simulator or against AWS's SDK."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import sys
import threading
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from ..sim.importer import DEVICE_CODE, DOT, OUR_ROOT, forget, import_simulated, root_of

_IMPORTING = threading.RLock()
_IMPORTED: dict[tuple[str, bool], dict[str, str]] = {}
"""By root and kind of import: the version of each module when it was imported."""


@dataclass(frozen=True)
class Source:
    """The function `name` of the module `module`, which is imported from the folder `root`."""

    root: str
    module: str
    name: str
    version: str
    """A hash of the files that it may import, when it was loaded."""

    @property
    def file(self) -> Path:
        *folders, stem = self.module.split(".")
        return Path(self.root, *folders, stem.replace(DOT, ".") + ".py")

    def function(self, simulated: bool) -> Any:
        """The plain function for our simulator, or AWS's `nki.jit` kernel."""
        return _function(self, simulated)

    def imported(self, simulated: bool) -> ModuleType:
        with _IMPORTING:
            versions = _IMPORTED.setdefault((self.root, simulated), {})
            edited = versions.setdefault(self.module, self.version) != self.version
            versions[self.module] = self.version
            if not simulated:
                return _import_real(self, edited)
            if edited:
                forget(self.root)
            return import_simulated(self.root, self.module)


@functools.lru_cache(maxsize=256)
def _function(source: Source, simulated: bool) -> Callable[..., Any]:
    module = source.imported(simulated)
    function = getattr(module, source.name, None)
    if not callable(function):
        names = [name for name, value in vars(module).items() if hasattr(value, "func")]
        hint = f": it has {', '.join(names)}" if names else ""
        raise ValueError(f"{module.__file__} has no kernel {source.name!r}{hint}")
    if simulated:
        return getattr(function, "func", function)
    is_plain = inspect.isfunction(function)
    return importlib.import_module("nki").jit(function) if is_plain else function


def _import_real(source: Source, edited: bool) -> ModuleType:
    """Import against AWS's SDK, with the source's folder searched first for its siblings."""
    sys.path.insert(0, source.root)
    try:
        importlib.invalidate_caches()
        if source.file.is_file() and (DOT in source.module or "." not in source.module):
            return _import_file(source)
        if edited:
            sys.modules.pop(source.module, None)
        return importlib.import_module(source.module)
    finally:
        sys.path.remove(source.root)


def _import_file(source: Source) -> ModuleType:
    """Under a private name, so that a user's kernels.py hides no other module of that name."""
    package, dot, stem = source.module.rpartition(".")
    name = f"{package}{dot}_nki_loaded_{source.version[:12]}_{stem}"
    if name not in sys.modules:
        spec = importlib.util.spec_from_file_location(name, source.file)
        assert spec is not None
        assert spec.loader is not None
        sys.modules[name] = importlib.util.module_from_spec(spec)
        try:
            spec.loader.exec_module(sys.modules[name])
        except BaseException:
            del sys.modules[name]
            raise
    return sys.modules[name]


def find_source(reference: str) -> Source:
    """The source of "file.py:function" or "package.module:function"."""
    place, _, name = reference.rpartition(":")
    if not place or not name.isidentifier():
        raise ValueError(
            f"{reference!r} names no kernel: write file.py:function or package.module:function"
        )
    if place.startswith(f"{DEVICE_CODE}."):
        return Source(OUR_ROOT, place, name, _our_version())
    root, module = _locate_file(Path(place)) if place.endswith(".py") else _locate_module(place)
    top = root / module.partition(".")[0]
    files = top.rglob("*.py") if top.is_dir() and "." in module else root.glob("*.py")
    return Source(str(root), module, name, _version(sorted(files), _our_version()))


def _locate_file(path: Path) -> tuple[Path, str]:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: no such file")
    root, parts = path.resolve().parent, [path.resolve().stem.replace(".", DOT)]
    while (root / "__init__.py").exists() and "." not in root.name:
        root, parts = root.parent, [root.name, *parts]
    return root, ".".join(parts)


def _locate_module(module: str) -> tuple[Path, str]:
    top = module.partition(".")[0]
    root = root_of(top) if top.isidentifier() else None
    path = Path(root or "", *module.split("."))
    if root is None or not (path.with_suffix(".py").is_file() or path.is_dir()):
        raise ValueError(f"there is no module {module!r}: install it, or name its .py file")
    return Path(root), module


@functools.cache
def _our_version() -> str:
    return _version(sorted(Path(OUR_ROOT, *DEVICE_CODE.split(".")).rglob("*.py")), "")


def _version(files: list[Path], seed: str) -> str:
    digest = hashlib.sha256(seed.encode())
    for file in files:
        try:
            digest.update(file.read_bytes())
        except OSError:
            continue  # What can't be read can't be imported either.
    return digest.hexdigest()
