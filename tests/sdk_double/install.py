"""Switching the double on for this process and its children, and off again."""

import contextlib
import os
import shlex
import sys
from pathlib import Path

import pytest

import nki_kernels.api  # noqa: F401 (for HOST_MODULES)
from nki_kernels.runtime import device, machine, sdk, source
from tests.sdk_double import runtime
from tests.sdk_double.host import VARIABLE, Host

SITE = Path(__file__).parent / "site"
PROJECT = Path(__file__).parents[2]
PROGRAMS = ("neuron-explorer", "neuron-ls")
SDK_MODULES = ("nki", "nrtpy", "nki_kernels.kernels")
HOST_MODULES = {name for name in sys.modules if name.startswith("nki_kernels.")}
"""Among them are the records that host and kernel share, which need no SDK and must stay."""


@contextlib.contextmanager
def installed(folder, programs=PROGRAMS, **settings):
    """A host with the double as its SDK, and the driver's files for its pretended chips."""
    folder.mkdir(parents=True, exist_ok=True)
    host = Host(folder)
    host.set(**settings)
    _write_driver_files(host)
    _write_programs(folder / "bin", programs)
    with isolated() as patch:
        patch.setenv(VARIABLE, str(folder))
        patch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
        patch.setenv("PYTHONPATH", f"{SITE}{os.pathsep}{PROJECT}", prepend=os.pathsep)
        patch.syspath_prepend(SITE)
        patch.setattr(machine, "DEVICE_FOLDER", folder / "dev")
        patch.setattr(machine, "SYSFS_FOLDER", folder / "sys")
        yield host


@contextlib.contextmanager
def isolated():
    """A process that has not met an SDK yet, and forgets the one that it meets in the block."""
    variables, modules = os.environ.copy(), _forget()
    for name in [name for name in os.environ if name.startswith(("NEURON_", "NKI_COMPILER_"))]:
        del os.environ[name]
    try:
        with pytest.MonkeyPatch.context() as patch:
            yield patch
    finally:
        _forget()
        sys.modules.update(modules)
        os.environ.clear()
        os.environ.update(variables)


def restart():
    """As if a new process had started: nothing is loaded, and no core is held."""
    device._cores.clear()
    runtime.reset()


def _forget():
    restart()
    for found in (machine.this_machine, source._function, sdk._recorded_version, sdk.neff_runtime):
        found.cache_clear()
    prefixes = tuple(f"{name}." for name in SDK_MODULES)
    names = [name for name in sys.modules if f"{name}.".startswith(prefixes)]
    forgotten = {name: sys.modules.pop(name) for name in names if name not in HOST_MODULES}
    for parent, _, child in (name.rpartition(".") for name in forgotten):
        if parent in sys.modules:
            vars(sys.modules[parent]).pop(child, None)
    return forgotten


def _write_driver_files(host):
    (host.folder / "dev").mkdir(exist_ok=True)
    for number in range(host["chips"]):
        (host.folder / f"dev/neuron{number}").touch()
        architecture = host.folder / f"sys/neuron{number}/neuron_core0/info/architecture"
        architecture.mkdir(parents=True, exist_ok=True)
        (architecture / "arch_type").write_text(f"NCv{host.chip.generation}\n")


def _write_programs(folder, programs):
    folder.mkdir(exist_ok=True)
    for program in programs:
        code = f"import sys; sys.path[:0] = {[str(PROJECT), str(SITE)]!r}\n"
        code += f"from tests.sdk_double.tools import main; main({program!r})"
        command = shlex.join([sys.executable, "-c", code])
        (folder / program).write_text(f'#!/bin/sh\nexec {command} "$@"\n')
        (folder / program).chmod(0o755)
