"""Which Neuron chips this machine has, read from the driver's files and never from the network."""

import functools
import os
import re
from dataclasses import dataclass
from pathlib import Path

from nki_kernels.chips import CHIPS, Chip

DEVICE_FOLDER = Path("/dev")
SYSFS_FOLDER = Path("/sys/devices/virtual/neuron_device")


@dataclass(frozen=True)
class Machine:
    """What the Neuron driver shows."""

    devices: tuple[Path, ...]
    """One file for each chip."""
    chip: Chip | None
    """None without a chip, and for one that the driver names in a way that we don't know."""


@functools.cache
def this_machine() -> Machine:
    """The chips of this machine, looked for once."""
    found = DEVICE_FOLDER.glob("neuron*")
    devices = tuple(sorted(path for path in found if re.fullmatch(r"neuron\d+", path.name)))
    return Machine(devices, _identify(SYSFS_FOLDER / devices[0].name) if devices else None)


def chips_present() -> bool:
    """Whether the driver offers at least one Neuron chip."""
    return bool(this_machine().devices)


def detected_chip() -> Chip | None:
    """The generation of this machine's chips, if it has any and the driver tells."""
    return this_machine().chip


def logical_cores(chip: Chip, lnc: int) -> int:
    """How many logical cores this process may use: 0 without a chip."""
    fitted = len(this_machine().devices) * chip.cores_per_chip // lnc
    allowed = _allowed_cores()
    return fitted if allowed is None else min(fitted, allowed)


def visible_cores() -> list[int] | None:
    """The cores that `NEURON_RT_VISIBLE_CORES` lists, such as "2" or "0-3,6"; None if unset."""
    text = os.environ.get("NEURON_RT_VISIBLE_CORES", "").strip()
    if not text:
        return None
    cores: list[int] = []
    for part in text.split(","):
        span = re.fullmatch(r"\s*(\d{1,4})(?:-(\d{1,4}))?\s*", part)
        if span is None:
            raise ValueError(f"NEURON_RT_VISIBLE_CORES={text!r} must list cores, as in 0-3 or 0,2")
        cores += range(int(span[1]), int(span[2] or span[1]) + 1)
    return cores


def _allowed_cores() -> int | None:
    listed = visible_cores()
    if listed is not None:
        return len(listed)
    count = os.environ.get("NEURON_RT_NUM_CORES", "").strip()
    return int(count) if count.isdecimal() else None


def _identify(device: Path) -> Chip | None:
    """The chip by its core's architecture ("NCv3"), or else by its instance type ("Trn2")."""
    architecture = _read(device / "neuron_core0/info/architecture/arch_type")
    instance = _read(device / "info/architecture/instance_type").replace("inf2", "trn1")
    for chip in CHIPS.values():
        if architecture == f"ncv{chip.generation}":
            return chip
    return next((chip for chip in CHIPS.values() if instance.startswith(chip.name)), None)


def _read(path: Path) -> str:
    try:
        return path.read_text(errors="replace").strip().lower()
    except OSError:
        return ""
