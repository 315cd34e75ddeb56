"""The names of the simulator's rules, and what breaking each one does.

docs/simulator.md says what each asks for.
"""

import contextlib
import os
from collections.abc import Iterable, Iterator
from contextvars import ContextVar

from .published import suggestion

VARIABLE = "NKI_KERNELS_RULES"
LEVELS = ("error", "warn", "ignore")

FATAL = (
    "deadlock",
    "invalid-call",
    "not-simulated",
    "out-of-bounds",
    "shared-allocations",
    "unbounded-loop",
)
"""The rules past which a kernel has no meaning, so that it can't run on."""

DEFAULTS = {
    # Memory
    "ap-on-slice": "warn",
    "empty-view": "warn",
    "hbm-span": "warn",
    "missing-field": "warn",
    "output-buffer": "error",
    "overwritten-tile": "error",
    "private-output": "warn",
    "psum-capacity": "warn",
    "sbuf-capacity": "warn",
    "unwritten-output": "warn",
    "unwritten-read": "warn",
    # Matmuls and PSUM
    "accumulate-onto-copy": "error",
    "accumulate-onto-memset": "warn",
    "accumulate-unstarted": "error",
    "accumulation-groups": "warn",
    "long-accumulation": "warn",
    "matmul-overflow": "warn",
    "open-group-read": "warn",
    "psum-alignment": "warn",
    "psum-bank": "error",
    "shared-bank": "warn",
    # Other instructions
    "activation-range": "warn",
    "both-in-psum": "error",
    "carried-accumulator": "warn",
    "chip-generation": "error",
    "copy-with-bias": "warn",
    "dma-partitions": "warn",
    "engine-reach": "error",
    "enum-literal": "warn",
    "gather-index": "warn",
    "gpsimd-operator": "warn",
    "inexact-integers": "warn",
    "input-partitions": "warn",
    "number-kind": "warn",
    "operand-dtype": "error",
    "operand-rank": "warn",
    "partition-start": "error",
    "reversed-predicate": "warn",
    "stale-accumulator": "warn",
    "transpose-layout": "warn",
    # Run-time loops and offsets
    "batched-gather": "error",
    "indirect-sum": "error",
    "loop-in-no-reorder": "error",
    "loop-psum": "warn",
    "loop-scope": "error",
    "loop-traced-once": "error",
    "offset-operand": "warn",
    "old-loop": "warn",
    "unequal-loops": "error",
    # Two cores
    "barrier-operand": "warn",
    "duplicate-write": "warn",
    "race": "error",
    "unordered-access": "warn",
}

_CHOSEN: ContextVar[dict[str, str]] = ContextVar("rules")
_Names = str | Iterable[str]


@contextlib.contextmanager
def rules(*, warn: _Names = (), error: _Names = (), ignore: _Names = ()) -> Iterator[None]:
    """Within the block, breaking the named rules of the simulator warns, raises or does nothing."""
    chosen = dict(_CHOSEN.get({}))
    for level, names in zip(LEVELS, (error, warn, ignore), strict=True):
        for name in [names] if isinstance(names, str) else names:
            chosen[_checked(name)] = level
    token = _CHOSEN.set(chosen)
    try:
        yield
    finally:
        _CHOSEN.reset(token)


def chosen_levels() -> dict[str, str]:
    """What `rules` has chosen, over what the environment has."""
    levels = {}
    for entry in os.environ.get(VARIABLE, "").replace(",", " ").split():
        name, _, level = entry.partition("=")
        if level not in LEVELS:
            raise ValueError(f"{VARIABLE}: write {name}=warn, =error or =ignore, not {entry!r}")
        levels[_checked(name, f"{VARIABLE}: ")] = level
    return levels | _CHOSEN.get({})


def _checked(name: str, origin: str = "") -> str:
    if name in FATAL:
        raise ValueError(f"{origin}{name} is always an error: a kernel can't run on past it")
    if name not in DEFAULTS:
        hint = suggestion(str(name), DEFAULTS) or f": use one of {', '.join(sorted(DEFAULTS))}"
        raise ValueError(f"{origin}there is no rule {name!r}{hint}")
    return name
