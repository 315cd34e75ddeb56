"""The nodes of the graph that the model plays."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from ..trace import Instruction

JOIN = Instruction("join", "", ("", 0), (), (), "")
"""Takes no engine and no time. It stands for all that it waits for."""
ITERATION = JOIN._replace(name="iteration")
"""A join that begins an iteration of a run-time loop."""


@dataclass(slots=True, eq=False)
class Event:
    """One instruction on the timeline. Times are nanoseconds after the kernel begins."""

    core: int
    queue: str
    """Empty for a join."""
    instruction: Instruction
    index: int
    """In the program. A join has that of the last event that it stands for."""
    waiters: list["Event"] = field(default_factory=list)
    """They start once this one's result is there."""
    followers: list["Event"] = field(default_factory=list)
    """They are in its queue, and only may not overtake it."""
    needs: int = 0
    """How many events it waits for or follows."""
    banks: tuple[int, ...] = ()
    """The PSUM banks that it touches, if it runs on the vector or scalar engine."""
    form: int = 0
    """Events of one form cost the same."""
    place: int = 0
    """In its queue."""
    times: int = 1
    """How often it runs, if its iteration stands for others."""
    repeats: tuple["Event", int, int] | None = None
    """For the join that ends such an iteration: the one that begins it, how many others there
    are, and how many of its starts of iterations the joins between the two have not paid for."""

    missing: int = 0
    """While it is scheduled: how many of its `needs` are still open."""
    ready: float = 0.0
    start: float = 0.0
    end: float = 0.0
    """Its engine is busy from `start` to `end`."""
    done: float = 0.0
    """When its result is there."""

    def wait_for(self, others: Iterable["Event"]) -> None:
        for other in others:
            other.waiters.append(self)
            self.needs += 1

    def follow(self, others: Iterable["Event"]) -> None:
        for other in others:
            other.followers.append(self)
            self.needs += 1


def joined(events: list[Event], joins: list[Event], kind: Instruction = JOIN) -> Event:
    """A new join of these events, which is added to `joins`."""
    join = Event(-1, "", kind, max((event.index for event in events), default=0))
    join.wait_for(events)
    joins.append(join)
    return join
