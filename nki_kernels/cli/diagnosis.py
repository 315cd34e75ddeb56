"""What this machine has of the Neuron SDK and its chips, and how to mend what it lacks."""

import json
import os
import platform
import subprocess
from dataclasses import dataclass

import ml_dtypes
import numpy as np

import nki_kernels
from nki_kernels.runtime import explorer, machine, sdk
from nki_kernels.runtime.modes import require_mode
from nki_kernels.runtime.neffs import compiler_flags
from nki_kernels.runtime.settings import current
from nki_kernels.runtime.storage import cache_folder

_DRIVER = (
    "on a trn1, trn2 or trn3 instance, install the driver: the system package aws-neuronx-dkms"
)
_RUNTIME = (
    "install the system package aws-neuronx-runtime-lib, and put /opt/aws/neuron/lib on "
    "LD_LIBRARY_PATH; until then every call compiles again"
)


@dataclass(frozen=True)
class Finding:
    subject: str
    found: str
    remedy: str | None = None
    """What to do, if this is missing or wrong."""
    blocks: bool = False
    """Whether kernels can't run in the current mode because of it."""


def diagnose() -> list[Finding]:
    """The versions, the SDK, the chips and the settings. No finding names a user or a host."""
    return [*_versions(), *_sdk(), _chips(), *_settings()]


def diagnose_locally() -> list[Finding]:
    """`diagnose`, and what is no use to others: the cache, and who holds the cores."""
    holders = _holders() if machine.chips_present() else []
    return [*diagnose(), *holders, Finding("cache", str(cache_folder()))]


def _versions() -> list[Finding]:
    libraries = f"numpy {np.__version__}, ml_dtypes {ml_dtypes.__version__}"
    system = f"{platform.system()} {platform.machine()}"
    return [
        Finding("nki-kernels", nki_kernels.__version__),
        Finding("python", f"{platform.python_version()} on {system}, {libraries}"),
    ]


def _sdk() -> list[Finding]:
    findings = [_nki(), _package("neuronx-cc", sdk.INSTALL)]
    if sdk.installed_version("torch-neuronx"):
        findings.append(_package("torch-neuronx", sdk.INSTALL_TORCH))
    if machine.chips_present():
        runtime, program = sdk.neff_runtime(), sdk.find_program(*explorer.PROGRAMS)
        tools = "install the system package aws-neuronx-tools"
        findings += [
            Finding("runtime", runtime.name) if runtime else Finding("runtime", "none", _RUNTIME),
            Finding("profiler", os.path.basename(program or "none"), None if program else tools),
        ]
    return findings


def _nki() -> Finding:
    try:
        sdk.require_compiler()
        sdk.require_tracer()
    except sdk.SdkError as error:
        return Finding("nki", error.problem, error.remedy)
    return Finding("nki", sdk.installed_version("nki") or "of unknown version")


def _package(name: str, remedy: str) -> Finding:
    version = sdk.installed_version(name)
    if version is None:
        return Finding(name, "not installed", remedy)
    if sdk.is_placeholder(name):
        return Finding(name, f"{version} is PyPI's empty placeholder, not AWS's package", remedy)
    return Finding(name, version)


def _chips() -> Finding:
    count, chip = len(machine.this_machine().devices), machine.detected_chip()
    if not count:
        return Finding("chips", "none (there is no /dev/neuron0)", _DRIVER)
    if chip is None:
        remedy = f"if they are Trainium, set {sdk.TARGET_VARIABLE} to trn1, trn2 or trn3"
        return Finding("chips", f"{count}, of a kind that the driver doesn't tell", remedy)
    return Finding("chips", f"{count} x {chip.name}, {count * chip.cores_per_chip} physical cores")


def _settings() -> list[Finding]:
    try:
        settings, flags = current(), compiler_flags()
        cores = machine.logical_cores(settings.chip, settings.lnc)
    except ValueError as error:
        return [Finding("settings", str(error), "correct or unset that variable", blocks=True)]
    findings = [Finding("target", settings.chip.name), Finding("LNC", str(settings.lnc))]
    on_chip, present = settings.mode == "baremetal", machine.detected_chip()
    if on_chip and present not in (None, settings.chip):
        found = f"{settings.chip.name}, which is not this machine's chip"
        findings[0] = Finding("target", found, f"unset {sdk.TARGET_VARIABLE}", blocks=True)
    if machine.chips_present():
        remedy = None if cores else "unset NEURON_RT_VISIBLE_CORES and NEURON_RT_NUM_CORES"
        found = f"{cores} logical cores for this process"
        findings.append(Finding("cores", found, remedy, blocks=on_chip and not cores))
    if flags:
        findings.append(Finding("compiler flags", " ".join(flags)))
    return [*findings, _mode(settings.mode)]


def _mode(mode: str) -> Finding:
    try:
        require_mode()
    except RuntimeError:
        remedy = "mend what is missing above, or set NKI_KERNELS_MODE=simulator"
        return Finding("mode", f"{mode}, which can't run here", remedy, blocks=True)
    return Finding("mode", f"{mode}; times are {'measured' if mode == 'baremetal' else 'modelled'}")


def _holders() -> list[Finding]:
    program = sdk.find_program("neuron-ls")
    if program is None:
        return []
    try:
        listing = subprocess.run([program, "--json-output"], capture_output=True, timeout=20)
        holders = {
            f"process {process['pid']} ({process['command']!r})"
            for device in json.loads(listing.stdout)
            for process in device.get("neuron_processes") or ()
        }
    except (OSError, subprocess.TimeoutExpired, ValueError, TypeError, KeyError, AttributeError):
        return [Finding("in use by", "unknown", "run neuron-ls, whose answer could not be read")]
    remedy = "end them, or choose free cores with NEURON_RT_VISIBLE_CORES"
    return [Finding("in use by", ", ".join(sorted(holders)), remedy)] if holders else []
