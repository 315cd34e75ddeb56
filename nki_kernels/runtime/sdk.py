"""AWS's Neuron SDK: finding its parts, saying what is wrong with them, and its simulator."""

import contextlib
import dataclasses
import functools
import importlib
import importlib.metadata
import importlib.util
import inspect
import os
import shutil
import sys
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType, new_class
from typing import Any

from packaging.version import InvalidVersion, Version

from nki_kernels.runtime.call import Launch
from nki_kernels.runtime.source import Source
from nki_kernels.sim.importer import DEVICE_CODE, PREFIX

_INDEX = "--extra-index-url https://pip.repos.neuron.amazonaws.com"
INSTALL = f'pip install --upgrade "nki>=0.7.0" "neuronx-cc==2.*" {_INDEX}'
INSTALL_TORCH = f'pip install --upgrade "torch-neuronx>=2.9" {_INDEX}'
TARGET_VARIABLE = "NEURON_PLATFORM_TARGET_OVERRIDE"
LNC_VARIABLE = "NEURON_LOGICAL_NC_CONFIG"
FLAGS_VARIABLE = "NEURON_CC_FLAGS"
FRONTEND_VARIABLE = "NKI_COMPILER_FRONTEND"

_PLACEHOLDER = "the installed `nki` is PyPI's empty placeholder, not the Neuron SDK"
_environment_lock = threading.RLock()


class SdkError(RuntimeError):
    """The SDK is missing, or can't build this kernel."""

    def __init__(self, problem: str, remedy: str = INSTALL) -> None:
        super().__init__(problem, remedy)
        self.problem, self.remedy = problem, remedy

    def __str__(self) -> str:
        return f"{self.problem}. To mend: {self.remedy}"


@dataclasses.dataclass(frozen=True)
class NeffRuntime:
    """The Python binding of the Neuron Runtime, which loads a compiled kernel and runs it."""

    name: str
    model: Any
    tensor: Any


def sdk_simulator() -> Callable[..., Any]:
    """`nki.simulate`, or a RuntimeError that says why there is none and how to get it."""
    with contextlib.suppress(ImportError, OSError, AttributeError):
        return importlib.import_module("nki").simulate
    require_compiler()
    raise SdkError("this nki is too old to have nki.simulate")


def sdk_problem() -> str | None:
    """Why this machine can compile no kernel at all, if it can't. `INSTALL` mends every cause."""
    try:
        nki = importlib.import_module("nki")
    except (ImportError, OSError) as error:
        return _why_no_nki(error)
    if not hasattr(nki, "jit"):
        return _PLACEHOLDER
    if _is_older("nki", "0.5.dev0"):
        return f"nki {installed_version('nki')} is too old"
    if is_placeholder("neuronx-cc"):
        return "the installed neuronx-cc is PyPI's empty placeholder, not AWS's compiler"
    return None


def require_compiler() -> None:
    """Raise unless there is an SDK that compiles kernels, if only with the old parser."""
    if problem := sdk_problem():
        raise SdkError(problem)


def require_tracer() -> None:
    """Raise unless the SDK traces ordinary Python, in which this package's kernels are written."""
    need = "the kernels and the tile layer of nki-kernels need"
    frontend = os.environ.get(FRONTEND_VARIABLE, "")
    parses = frontend.strip().lower() in ("custom", "parser")
    unset = f"unset {FRONTEND_VARIABLE}"
    if _is_older("nki", "0.7.0"):
        fault = "too old" if _is_older("nki", "0.7.dev0") else "a beta"
        raise SdkError(
            f"nki {installed_version('nki')} is {fault}: {need} 0.7.0, from Neuron SDK 2.33",
            f"{unset}; {INSTALL}" if parses else INSTALL,
        )
    if parses:
        raise SdkError(
            f"{FRONTEND_VARIABLE}={frontend} selects NKI's old parser: {need} its tracer", unset
        )


def require_frontend_for(source: Source) -> None:
    """A kernel that uses none of our device code is left to whichever frontend its author chose."""
    try:
        require_tracer()
    except SdkError:
        if _reaches_our_device_code(source.imported(simulated=True), set()):
            raise


def _reaches_our_device_code(module: ModuleType, seen: set[ModuleType]) -> bool:
    """Follows the simulator's import of a kernel, whose modules all lie in private packages."""
    name = module.__name__.partition(".")[2]
    seen.add(module)
    used = {inspect.getmodule(value) for value in vars(module).values()} - seen
    private = (each for each in used if each and each.__name__.startswith(PREFIX))
    return name.startswith(DEVICE_CODE) or any(_reaches_our_device_code(m, seen) for m in private)


def kernel_of(source: Source) -> Any:
    """The kernel as AWS's `nki.jit` wraps it."""
    require_frontend_for(source)
    return source.function(simulated=False)


def as_argument(value: Any) -> Any:
    """A plain dataclass as an `NKIObject`, the one kind of record that AWS documents as such."""
    if type(value) is tuple:
        return tuple(map(as_argument, value))
    base = importlib.import_module("nki.language").NKIObject
    if not dataclasses.is_dataclass(type(value)) or isinstance(value, base):
        return value
    record: Any = object.__new__(_derived(type(value), base))  # type: ignore[arg-type]
    for field in dataclasses.fields(value):
        object.__setattr__(record, field.name, as_argument(getattr(value, field.name)))
    return record


@functools.cache
def _derived(cls: type, base: type) -> type:
    return new_class(cls.__name__, (cls, base))


def is_placeholder(package: str) -> bool:
    """Whether `neuronx-cc` or `torch-neuronx` is PyPI's empty package: AWS's start at 1.11."""
    return _is_older(package, "1.11")


def installed_version(package: str) -> str | None:
    """The version of a package of the SDK, by its name on the index; None if it is absent."""
    return _recorded_version(package) or getattr(sys.modules.get(package), "__version__", None)


@functools.cache
def _recorded_version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


@functools.cache
def neff_runtime() -> NeffRuntime | None:
    """`nrtpy`, or the copy of it in `nki`, under either name of its classes; else None."""
    for name in ("nrtpy", "nki.runtime"):
        try:
            module = importlib.import_module(name)
        except (ImportError, OSError):
            continue
        for prefix in ("Nrtpy", "Spike"):
            model, tensor = (getattr(module, prefix + kind, None) for kind in ("Model", "Tensor"))
            if model and tensor:
                return NeffRuntime(f"{name}.{prefix}Model", model, tensor)
    return None


def search_path() -> str:
    """Where the SDK's programs may be: beside this Python, on PATH, or where AWS puts them."""
    folders = (str(Path(sys.executable).parent), os.environ.get("PATH"), "/opt/aws/neuron/bin")
    return os.pathsep.join(filter(None, folders))


def find_program(*names: str) -> str | None:
    """The path of the first of these programs that is installed."""
    return next(filter(None, (shutil.which(name, path=search_path()) for name in names)), None)


def run_sdk_simulator(call: Launch) -> Any:
    """Run one launch in `nki.simulate`."""
    with _targeting(call.chip.name):
        return launch(call, sdk_simulator())


def launch(call: Launch, wrapper: Callable[..., Any] | None = None) -> Any:
    """`kernel[lnc](*arguments)` with AWS's `nki`, or that call through `wrapper`."""
    kernel = kernel_of(call.source)
    arguments = {name: as_argument(value) for name, value in call.bound(kernel).items()}
    given = inspect.signature(call.source.function(simulated=True)).bind(**arguments)
    launched = kernel[call.lnc]
    result = (wrapper(launched) if wrapper else launched)(*given.args, **given.kwargs)
    return tuple(result) if isinstance(result, list) else result


@contextlib.contextmanager
def _targeting(target: str) -> Iterator[None]:
    """The SDK takes its target only from the environment, which all threads share."""
    with _environment_lock:
        before = os.environ.get(TARGET_VARIABLE)
        os.environ[TARGET_VARIABLE] = target
        try:
            yield
        finally:
            if before is None:
                del os.environ[TARGET_VARIABLE]
            else:
                os.environ[TARGET_VARIABLE] = before


def _why_no_nki(error: Exception) -> str:
    found = None if "nki" in sys.modules else importlib.util.find_spec("nki")
    if found is None:
        if installed_version("neuronx-cc") and not is_placeholder("neuronx-cc"):
            return "this Neuron SDK has no `nki` package: it is too old, or partly installed"
        return "the Neuron SDK is not installed: there is no `nki` package"
    folders = found.submodule_search_locations or ()
    if not any(next(Path(folder).glob("isa*"), None) for folder in folders):
        return _PLACEHOLDER
    return f"the Neuron SDK's `nki` fails to import ({error})"


def _is_older(package: str, than: str) -> bool:
    """A version that is unknown, or unreadable, gets the benefit of the doubt."""
    try:
        return Version(installed_version(package) or "") < Version(than)
    except InvalidVersion:
        return False
