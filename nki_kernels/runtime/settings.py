"""Where kernels run and within what limits, per thread and task."""

import contextlib
import os
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from .. import checks
from ..chips import MAX_INSTRUCTIONS, TRN2, Chip, chip_named
from . import machine

MODES = ("simulator", "sdk-simulator", "baremetal")

T = TypeVar("T")


@dataclass(frozen=True)
class Settings:
    mode: str
    chip: Chip
    lnc: int
    device: int
    """Which logical core of a mesh runs the launch."""
    max_instructions: int = MAX_INSTRUCTIONS
    """What one of our launches may unroll to, per core."""
    max_launches: int = 4096
    """Of one call, on each device."""
    small_partial_bytes: int = 4 * 2**20
    """Partial results of this size are never worth a further round on a mesh."""
    max_loaded: int = 128
    """Kernels that stay loaded on one core. Beyond that, the one longest unused makes room."""


LIMITS = ("max_instructions", "max_launches", "small_partial_bytes", "max_loaded")


_CHOSEN: ContextVar[dict[str, Any]] = ContextVar("settings")


def chosen_mode() -> str | None:
    """The mode that `using` or the environment asks for, if either does."""
    return _CHOSEN.get({}).get("mode") or _from_environment("NKI_KERNELS_MODE", _mode)


def current() -> Settings:
    """What `using` has chosen; then the environment; then what the machine has."""
    chosen = _CHOSEN.get({})
    mode = chosen_mode() or ("baremetal" if machine.chips_present() else "simulator")
    chip = chosen.get("chip") or _from_environment("NEURON_PLATFORM_TARGET_OVERRIDE", chip_named)
    chip = chip or machine.detected_chip() or TRN2
    lnc = chosen.get("lnc") or _from_environment("NEURON_LOGICAL_NC_CONFIG", _lnc) or chip.max_lnc
    if lnc > chip.max_lnc and "chip" in chosen and "lnc" not in chosen:
        lnc = chip.max_lnc
    if lnc > chip.max_lnc:
        raise ValueError(f"lnc={lnc} is not possible on {chip.name}, which has no pairs: use lnc=1")
    limits = {name: chosen[name] for name in LIMITS if name in chosen}
    return Settings(mode, chip, lnc, chosen.get("device", 0), **limits)


@contextlib.contextmanager
def using(
    mode: str | None = None,
    target: str | None = None,
    lnc: int | None = None,
    *,
    device: int | None = None,
    max_instructions: int | None = None,
    max_launches: int | None = None,
    small_partial_bytes: int | None = None,
    max_loaded: int | None = None,
) -> Iterator[Settings]:
    """Within the block, run kernels in this mode, for this chip, at this LNC degree.

    The limits are those of `Settings`. Lower ones make more launches, which compile sooner.
    """
    changes: dict[str, Any] = {
        "mode": None if mode is None else _mode(mode),
        "chip": None if target is None else chip_named(target),
        "lnc": None if lnc is None else _lnc(lnc),
        "device": device,
    }
    values = (max_instructions, max_launches, small_partial_bytes, max_loaded)
    limits = zip(LIMITS, values, strict=True)
    changes |= {name: checks.integer(name, value) for name, value in limits if value is not None}
    chosen = _CHOSEN.get({}) | {name: value for name, value in changes.items() if value is not None}
    if lnc is None and target is not None and chosen.get("lnc", 1) > chosen["chip"].max_lnc:
        del chosen["lnc"]
    token = _CHOSEN.set(chosen)
    try:
        yield current()
    finally:
        _CHOSEN.reset(token)


def _mode(value: str) -> str:
    if value not in MODES:
        raise ValueError(f"mode {value!r} is unknown: use one of {', '.join(MODES)}")
    return value


def _lnc(value: object) -> int:
    if str(value) not in ("1", "2"):
        raise ValueError(f"lnc must be 1 or 2, not {value!r}")
    return int(str(value))


def _from_environment(variable: str, parse: Callable[[str], T]) -> T | None:
    text = os.environ.get(variable, "").strip()
    try:
        return parse(text) if text else None
    except ValueError as error:
        raise ValueError(f"{variable}: {error}") from None
