"""Running a run-time loop, which the trace holds as if it were unrolled."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from .core import Core, running
from .faults import Place, breach
from .iterations import Iteration, Loop, check_progress, check_repeats
from .trace import Repeat

WORST_CASE: ContextVar[bool] = ContextVar("worst_case", default=False)
EVERY_ITERATION: ContextVar[bool] = ContextVar("every_iteration", default=False)


@contextlib.contextmanager
def worst_case() -> Iterator[None]:
    """Within the block, profiles also run the loops that their kernels mark as `rarely` run."""
    token = WORST_CASE.set(True)
    try:
        yield
    finally:
        WORST_CASE.reset(token)


@contextlib.contextmanager
def every_iteration() -> Iterator[None]:
    """Within the block, traces of shapes hold even the iterations that others could stand for."""
    token = EVERY_ITERATION.set(True)
    try:
        yield
    finally:
        EVERY_ITERATION.reset(token)


def may_sample(indices: range) -> bool:
    """Whether a loop's iterations all cost the same: its body is fixed, and no value is read."""
    core = running()
    reads_values = core.machine.values or core.machine.following
    return len(indices) > 2 and not (reads_values or core.loops.running or EVERY_ITERATION.get())


def sampled(at: Place, indices: range) -> Iterator[int]:
    """The first index, and the second, which stands for all the others."""
    program = running().program
    for count in iterations(at, lambda count: count < 2, traced=True):
        mark, before = len(program.loop_marks) - 1, program.iterations
        yield indices[count or 0]
        if count == 1:
            marks, inner = len(program.loop_marks), program.iterations - before
            program.repeats.append(Repeat(mark, marks, len(indices) - 2, 1 + inner))


def rare_iterations(at: Place, reason: str) -> int:
    """The count of a loop that runs once or, as its kernel says is usual, not at all."""
    usual = f"the usual case, not the rare one in which {reason} (see nk.worst_case)"
    running().machine.assumptions[at[1]] = f"1 iteration: {reason}" if WORST_CASE.get() else usual
    return int(WORST_CASE.get())


def assumed_iterations(at: Place, count: int, case: str) -> int:
    """The count that a kernel gives for a loop, in some `case`, if no known value decides it."""
    running().machine.need_values()
    running().machine.assumptions[at[1]] = f"as many iterations as {case}"
    return count


def iterations(
    at: Place, goes_on: Callable[[int], bool | None], traced: bool
) -> Iterator[int | None]:
    """Count a loop's iterations, for as long as `goes_on` says of the next one.

    Where it can't tell, the loop goes on until one of its offsets would leave a tensor. If there
    are none, the compiler still traces the body, so it is rehearsed once, with the count None.
    """
    core, loop = running(), Loop(at, traced)
    if core.in_order:
        breach("loop-in-no-reorder", "put nl.no_reorder inside the loop's body, not around it", at)
    core.loops.begun.append(loop)
    if not core.loops.rehearsing:
        yield from _run(core, loop, goes_on)
    if traced and loop.count == 0 and not loop.assumed:
        yield from _rehearse(core, loop)


def _run(core: Core, loop: Loop, goes_on: Callable[[int], bool | None]) -> Iterator[int]:
    program, outer = core.program, list(core.loops.running)
    seen: set[tuple[int, ...]] = set()
    while (verdict := goes_on(loop.count)) is not False:
        if verdict is None:
            core.machine.need_values()
            loop.assumed = True
        iteration, start, counted = Iteration(loop), len(program.instructions), program.iterations
        core.loops.running.append(iteration)
        program.loop_marks.append(start)
        yield loop.count
        core.loops.running[:] = outer
        if loop.assumed and _is_one_too_many(core, iteration):
            _undo(core, start, counted)
            break
        check_repeats(iteration)
        if loop.assumed:
            check_progress(iteration, seen)
        loop.count += 1
        program.iterations += 1
    program.loop_marks.append(len(program.instructions))
    if loop.assumed:
        _note_assumption(core, loop, [each for each in outer if each.loop.assumed])


def _rehearse(core: Core, loop: Loop) -> Iterator[None]:
    before = core.values, core.loops.rehearsing
    core.values, core.loops.rehearsing = False, True
    core.loops.running.append(Iteration(loop))
    yield None
    core.loops.running.pop()
    core.values, core.loops.rehearsing = before


def _is_one_too_many(core: Core, iteration: Iteration) -> bool:
    """Whether it has left a tensor. The cores of a pair run equally often, so either may have."""
    here = iteration.overran or (iteration.skipped and not iteration.offsets)
    if core.machine.lnc == 1:
        return here
    there, _ = core.machine.meet(core.index, "the end of a run-time loop's body", here)
    return here or there


def _note_assumption(core: Core, loop: Loop, assumed_outer: list[Iteration]) -> None:
    if loop.count == 0 and assumed_outer:
        assumed_outer[-1].overran = True
    else:
        most = f"{loop.count} iterations, the most that keep its offsets within their tensors"
        core.machine.assumptions.setdefault(loop.at[1], most)


def _undo(core: Core, start: int, iterations: int) -> None:
    """Take the instructions from `start` on out of the trace."""
    program = core.program
    program.iterations = iterations
    del program.instructions[start:]
    program.loop_marks[:] = [mark for mark in program.loop_marks if mark < start]
    program.in_order[:] = [span for span in program.in_order if span[0] < start]
    while program.tiles and program.tiles[-1].first >= start:
        program.tiles.pop().first = -1
    for tile in program.tiles:
        tile.last = min(tile.last, start - 1)
