"""The one place where an op asks whether a better plan than its planner's is known."""

import contextlib
import functools
import json
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from dataclasses import asdict, dataclass, field
from typing import Any

from nki_kernels.runtime.settings import current
from nki_kernels.tuning import cache, keys


@dataclass(frozen=True)
class Choice:
    """A plan that an op has to choose: the planner's answer, and a way to list the others."""

    op: str
    records: tuple[Any, ...]
    """The dataclasses that the plan depends on: the problem, and what the caller pinned."""
    planned: Any
    modules: tuple[str, ...]
    """The op's code. When that changes, an old winner proves nothing."""
    legal: Callable[[], Sequence[Any]] = field(compare=False)
    """Cheapest first. A cached plan is used only if it is one of them."""

    @property
    def key(self) -> cache.Key:
        return cache.Key(
            self.op, keys.problem_text(self.records), current().chip.name, current().lnc
        )

    @property
    def version(self) -> str:
        return keys.op_version(self.modules)


_chooser: ContextVar[Callable[[Choice], Any] | None] = ContextVar("chooser", default=None)


def tuned(choice: Choice) -> Any:
    """The plan that tuning found best, or else the planner's."""
    return (_chooser.get() or _from_cache)(choice)


@contextlib.contextmanager
def choosing(chooser: Callable[[Choice], Any]) -> Iterator[None]:
    """Within the block, ops take their plans from `chooser` and leave the cache alone."""
    token = _chooser.set(chooser)
    try:
        yield
    finally:
        _chooser.reset(token)


def noting(plans: list[Any]) -> contextlib.AbstractContextManager[None]:
    """Within the block, add each plan that an op takes to `plans`."""

    def chooser(choice: Choice) -> Any:
        plans.append(plan := _from_cache(choice))
        return plan

    return choosing(chooser)


def _from_cache(choice: Choice) -> Any:
    stored = cache.contents()
    if stored is None:
        return choice.planned
    found = _plan_in(stored, choice, current().chip.name, current().lnc, current().max_instructions)
    if not isinstance(found, str):
        return found
    cache.warn(
        f"is stale: its plan for {choice.op} {choice.key.problem} {found}. "
        "The planner chooses instead; tune again to replace it"
    )
    return choice.planned


@functools.lru_cache(maxsize=1024)
def _plan_in(stored: cache.Contents, choice: Choice, *settings: object) -> Any:
    """The plan to run with, or what is wrong with the stored one."""
    key = choice.key
    entries = [
        entry
        for entry in stored.entries
        if entry.key == key
        or (
            entry.kernel_version == keys.FIRST_VERSION
            and (entry.key.op, entry.key.chip, entry.key.lnc) == (key.op, key.chip, key.lnc)
            and keys.is_first_key_of(entry.key.problem, choice.records)
        )
    ]
    if not entries:
        return choice.planned
    fresh = [e for e in entries if e.kernel_version in (choice.version, keys.FIRST_VERSION)]
    if not fresh:
        return "was tuned on another version of the op"
    fresh.sort(key=lambda entry: (entry.source != "measured", entry.key != key))
    legal = (choice.planned, *choice.legal())
    matches = (plan for entry in fresh for plan in legal if _agrees(asdict(plan), entry.plan))
    return next(matches, "is not a legal plan")


def _agrees(plan: dict[str, Any], stored: dict[str, Any]) -> bool:
    shared = sorted(plan.keys() & stored.keys())
    ours, theirs = (json.dumps([fields[name] for name in shared]) for fields in (plan, stored))
    return bool(shared) and ours == theirs
