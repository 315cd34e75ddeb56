"""Running one op or kernel in a given mode."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from .settings import using

P = ParamSpec("P")
R = TypeVar("R")


def simulate(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn`, running in our simulator."""

    @functools.wraps(fn, updated=())
    def simulated(*args: P.args, **kwargs: P.kwargs) -> R:
        with using(mode="simulator"):
            return fn(*args, **kwargs)

    return simulated


def baremetal(fn: Callable[P, R]) -> Callable[P, R]:
    """`fn`, running on a chip. Without one, calling it raises a `RuntimeError`."""

    @functools.wraps(fn, updated=())
    def on_chip(*args: P.args, **kwargs: P.kwargs) -> R:
        from .device import require_chip

        require_chip()
        with using(mode="baremetal"):
            return fn(*args, **kwargs)

    return on_chip
