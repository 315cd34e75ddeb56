"""The run-time loops of one core, and what their bodies may do.

The simulator calls a body for every iteration, and the compiler only once. So it checks that every
call issues what the first did, and that nothing is carried but memory from before the loop.
"""

import itertools
from dataclasses import dataclass, field
from typing import Any

from .faults import Place, Site, breach, refuse
from .indices import Register
from .memory import Allocation
from .names import PSUM
from .tensor import NkiTensor
from .uses import running_instruction


@dataclass(eq=False)
class Loop:
    at: Place
    traced: bool
    """Whether it is one of NKI 0.7's, whose body is a function."""
    count: int = 0
    assumed: bool = False
    """Whether its end hangs on values that a trace of shapes lacks."""
    first_body: list[tuple[Site, list]] | None = None


@dataclass(eq=False)
class Iteration:
    loop: Loop
    body: list[tuple[Site, list]] = field(default_factory=list)
    """Its own instructions and arithmetic with their arguments, but not an inner loop's."""
    offsets: list[int] = field(default_factory=list)
    """The known run-time offsets that it has used."""
    overran: bool = False
    """Whether one of them was out of bounds."""
    skipped: bool = False
    """Whether `oob_mode.skip` left out a whole transfer, as past the end of its tensor."""


@dataclass
class Loops:
    begun: list[Loop] = field(default_factory=list)
    running: list[Iteration] = field(default_factory=list)
    """The outermost first."""
    born_in: dict[Allocation, Iteration] = field(default_factory=dict)
    rehearsing: bool = False
    """Whether it is in a body that runs no times: its calls are checked, and have no effect."""

    @property
    def innermost(self) -> Iteration | None:
        return self.running[-1] if self.running else None

    def check(self, site: Site, operands: dict[str, NkiTensor]) -> None:
        """Of an instruction that is issued in a loop, or after one."""
        now = self.innermost
        for role, tensor in operands.items():
            birth = self.born_in.get(tensor.storage.allocation)
            if self._has_ended(birth):
                problem = f"{role} ({tensor}) was allocated in a loop's body, and ends with it"
                breach("loop-scope", f"{problem}: allocate it before the loop")
            elif now and tensor.buffer is PSUM and birth is not now:
                problem = f"PSUM can't be carried between iterations: allocate {role} ({tensor})"
                breach("loop-psum", f"{problem} in the loop's body")
            if tensor.indirection and isinstance(tensor.indirection.offsets, Register):
                self.check_scalar(tensor.indirection.offsets)
        if now:
            self.record(site, *running_instruction()[1].values())

    def check_scalar(self, scalar: Register) -> None:
        if self._has_ended(scalar.born_in):
            problem = "the scalar was made in a loop's body, and ends with it"
            breach("loop-scope", f"{problem}: compute it from the index, or store it in a tile")

    def record(self, site: Site, *arguments: Any) -> None:
        """Note a step of the running body, which its other calls must repeat."""
        if self.innermost and self.innermost.loop.traced:
            self.innermost.body.append((site, self._as_compiled(arguments)))

    def _has_ended(self, birth: Iteration | None) -> bool:
        return birth is not None and birth.loop.traced and birth not in self.running

    def _as_compiled(self, value: Any) -> Any:
        """What the compiler keeps of an argument."""
        if isinstance(value, tuple | list):
            return [self._as_compiled(item) for item in value]
        if not isinstance(value, NkiTensor):
            return value.dtype if isinstance(value, Register) else repr(value)
        home = value.storage.allocation
        place = (home.site, home.name) if home in self.born_in else home
        return place, value.dtype, value.shape, value.strides, value.offset


def check_repeats(iteration: Iteration) -> None:
    loop = iteration.loop
    if loop.first_body is None:
        loop.first_body = iteration.body
    for first, again in itertools.zip_longest(loop.first_body, iteration.body):
        if first != again:
            problem = "the body is traced once, but here it differs from its first call"
            remedy = "keep what changes in a tile, and not in Python"
            breach("loop-traced-once", f"{problem}: {remedy}", (loop.at[0], (again or first)[0]))
            return


def check_progress(iteration: Iteration, seen: set[tuple[int, ...]]) -> None:
    """A loop of unknown length is taken to run until an offset leaves its tensor. One must move."""
    if tuple(iteration.offsets) in seen:
        problem = "its length depends on data, and no run-time offset in it sets a limit"
        remedy = "pass the real integer array, since a Spec, floats and huge arrays aren't read"
        refuse(f"{problem}: {remedy}", "unbounded-loop", iteration.loop.at)
    seen.add(tuple(iteration.offsets))


def check_pair(first: list[Loop], second: list[Loop]) -> None:
    """The two cores of a pair must run the same loops, equally often."""
    for ours, theirs in itertools.zip_longest(first, second):
        if ours is None or theirs is None:
            problem = f"only core {int(ours is None)} has this run-time loop"
        elif ours.assumed or theirs.assumed:
            return  # From here on, the counts are only guesses.
        elif ours.count != theirs.count:
            problem = f"it runs {ours.count} times on core 0, and {theirs.count} on core 1"
        else:
            continue
        remedy = "the compiler needs the same loops and counts on both (NCC_IXGM002)"
        breach("unequal-loops", f"{problem}: {remedy}", (ours or theirs).at)
        return
