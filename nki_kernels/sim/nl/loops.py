"""The loops of `nki.language`, and its other marks on a stretch of instructions."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from ..core import running
from ..faults import breach, caller, refuse
from ..indices import DynamicSlice, Register
from ..isa.registers import NkiScalar, VirtualRegister
from ..looping import assumed_iterations, iterations, may_sample, rare_iterations, sampled
from ..tensor import NkiTensor

Bound = Register | int


def static_range(start: int, stop: int | None = None, step: int = 1) -> range:
    return range(0, start, step) if stop is None else range(start, stop, step)


affine_range = sequential_range = static_range


def ds(start: Bound | NkiTensor, size: int) -> slice | DynamicSlice:
    if isinstance(start, Register | NkiTensor):
        return DynamicSlice(start, size)
    return slice(start, start + size)


def fori_loop(lower: Bound, upper: Bound, body_fun: Callable[..., Any], step: int = 1) -> None:
    in_register = any(isinstance(bound, VirtualRegister) for bound in (lower, upper))
    traced = True
    if isinstance(lower, int) and lower == 0 and _is_unknown(upper):
        if reason := getattr(body_fun, "rarely", None):
            upper = rare_iterations(caller(), reason)
            traced = upper > 0  # A profile spends no time on a body that it takes not to run.
        elif assumed := getattr(body_fun, "assumed", None):
            upper = assumed_iterations(caller(), *assumed)
    for index in _indices(lower, upper, step, traced):
        body_fun(VirtualRegister(index, frozen=True) if in_register else NkiScalar(index))


def _is_unknown(bound: Bound) -> bool:
    return _bound(bound) is None and not running().loops.rehearsing


def dynamic_range(
    start: Bound, stop: Bound | None = None, step: int = 1
) -> Iterator[VirtualRegister]:
    breach("old-loop", "NKI 0.7 has it only with NKI_COMPILER_FRONTEND=custom: use nl.fori_loop")
    lower, upper = (0, start) if stop is None else (start, stop)
    indices = _indices(lower, upper, step, traced=False)
    return (VirtualRegister(index, frozen=True) for index in indices)


def _indices(lower: Bound, upper: Bound, step: int, traced: bool) -> Iterator[int | None]:
    if not isinstance(step, int) or step < 1:
        refuse(f"step must be a positive compile-time integer, not {step!r}")
    first, end, at = _bound(lower), _bound(upper), caller()
    if first is None and not running().loops.rehearsing:
        running().machine.need_values()
        running().machine.assumptions[at[1]] = "it starts at 0, since its start is not known"
    start = first or 0
    are_fixed = traced and isinstance(lower, int) and isinstance(upper, int)
    if are_fixed and may_sample(indices := range(start, end or 0, step)):
        return sampled(at, indices)
    counts = iterations(at, lambda n: None if end is None else start + n * step < end, traced)
    return (None if count is None else start + count * step for count in counts)


def _bound(bound: Bound) -> int | None:
    if isinstance(bound, Register) and bound.dtype == "int32":
        running().loops.check_scalar(bound)
        return bound.value
    if not isinstance(bound, int):
        refuse(f"a bound must be an integer, a register or an int32 scalar, not {bound!r}")
    return bound


def while_loop(init: VirtualRegister, body_fun: Callable[..., VirtualRegister]) -> None:
    def goes_on(count: int) -> bool | None:
        return condition.is_set()

    condition = _condition(init)
    for _ in iterations(caller(), goes_on, traced=True):
        condition = _condition(body_fun(condition))


def _condition(register: Any) -> VirtualRegister:
    if not isinstance(register, VirtualRegister):
        refuse(f"init, and what body_fun returns, must be a register, not {register!r}")
    return register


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


def profiler_region_open(label: str, color: str = "") -> None:
    running().open_regions.append(caller())


def profiler_region_close() -> None:
    if not running().open_regions:
        refuse("no profiler region is open")
    running().open_regions.pop()
