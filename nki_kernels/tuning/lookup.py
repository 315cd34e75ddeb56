"""The one place where an op asks whether a better plan than its planner's is known."""

import contextlib
import functools
import json
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from typing import Any, TypeVar

from nki_kernels.runtime.settings import current
from nki_kernels.tuning import cache

Plan = TypeVar("Plan")


@dataclass(frozen=True)
class Choice:
    """A plan that an op had to choose: the planner's answer, and a way to list the others."""

    key: cache.Key
    planned: Any
    legal: Callable[[], Sequence[Any]] = field(compare=False)


_chooser: ContextVar[Callable[[Choice], Any] | None] = ContextVar("chooser", default=None)


def tuned(op: str, problem: Hashable, planned: Plan, legal: Callable[[], Sequence[Plan]]) -> Plan:
    """The plan that tuning found best for `problem`, or else `planned`.

    `problem` is known by its repr, which must cover whatever the caller pinned. `legal` lists
    the plans that fit it, cheapest first; a cached plan is used only if it is one of them.
    """
    settings = current()
    choice = Choice(cache.Key(op, repr(problem), settings.chip.name, settings.lnc), planned, legal)
    chooser = _chooser.get() or _from_cache
    return chooser(choice)


@contextlib.contextmanager
def choosing(chooser: Callable[[Choice], Any]) -> Iterator[None]:
    """Within the block, ops take their plans from `chooser` and leave the cache alone."""
    token = _chooser.set(chooser)
    try:
        yield
    finally:
        _chooser.reset(token)


def _from_cache(choice: Choice) -> Any:
    entries = cache.entries_for(choice.key)
    if not entries:
        return choice.planned
    fresh = [entry for entry in entries if entry.kernel_version == cache.kernel_version()]
    if not fresh:
        return _planned_instead(choice, "was tuned on another version of the kernels")
    best = max(fresh, key=lambda entry: entry.source == "measured")
    plan = _legal_plan(choice, json.dumps(best.plan, sort_keys=True))
    return _planned_instead(choice, "is not a legal plan") if plan is None else plan


@functools.lru_cache(maxsize=1024)
def _legal_plan(choice: Choice, wanted: str) -> Any:
    plans = (choice.planned, *choice.legal())
    return next((p for p in plans if json.dumps(asdict(p), sort_keys=True) == wanted), None)


def _planned_instead(choice: Choice, reason: str) -> Any:
    cache.warn(
        f"is stale: its plan for {choice.key.op} {choice.key.problem} {reason}. "
        "The planner chooses instead; tune again to replace it"
    )
    return choice.planned
