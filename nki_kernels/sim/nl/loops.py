"""The loops of `nki.language`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ..core import running
from ..faults import refuse
from ..isa.registers import VirtualRegister, register_alloc

Bound = VirtualRegister | int


def static_range(start: int, stop: int | None = None, step: int = 1) -> range:
    return range(0, start, step) if stop is None else range(start, stop, step)


affine_range = sequential_range = static_range


def dynamic_range(
    start: Bound, stop: Bound | None = None, step: int = 1
) -> Iterator[VirtualRegister]:
    """The trace holds every turn of the loop, as if it were unrolled."""
    if not isinstance(step, int) or step < 1:
        refuse(f"step must be a positive compile-time integer, not {step!r}")
    bounds = (0, start) if stop is None else (start, stop)
    first, end = (b.value() if isinstance(b, VirtualRegister) else b for b in bounds)
    return (
        VirtualRegister(register_alloc(turn).tile, turn, frozen=True)
        for turn in range(first, end, step)
    )


def fori_loop(lower: Bound, upper: Bound, body_fun: Callable[..., Any], step: int = 1) -> None:
    for counter in dynamic_range(lower, upper, step):
        body_fun(counter)


def while_loop(init: VirtualRegister, body_fun: Callable[..., VirtualRegister]) -> None:
    while init:
        init = body_fun(init)


@contextlib.contextmanager
def no_reorder() -> Iterator[None]:
    core = running()
    outer, core.in_order, first = core.in_order, True, len(core.program.instructions)
    try:
        yield
    finally:
        core.in_order = outer
    if not outer:
        core.program.in_order.append((first, len(core.program.instructions)))
