"""Running one op or kernel in a given mode, and what each mode needs."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from nki_kernels.runtime import sdk
from nki_kernels.runtime.device import require_chip
from nki_kernels.runtime.settings import current, using

P = ParamSpec("P")
R = TypeVar("R")


def simulate(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn`, running in our simulator."""
    return _in_mode("simulator", fn)


def baremetal(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn`, running on a chip. Without one, calling it raises a `RuntimeError`."""
    return _in_mode("baremetal", fn)


def require_mode() -> None:
    """Fail before any work if the current mode lacks the chip or the SDK that our kernels need."""
    mode = current().mode
    if mode == "baremetal":
        require_chip()
    elif mode == "sdk-simulator":
        sdk.sdk_simulator()
    if mode != "simulator":
        sdk.require_tracer()


def _in_mode(mode: str, fn: Callable[P, R]) -> Callable[P, R]:
    @functools.wraps(fn, updated=())
    def run(*args: P.args, **kwargs: P.kwargs) -> R:
        if mode == "baremetal":
            require_chip()
        with using(mode=mode):
            return fn(*args, **kwargs)

    return run
