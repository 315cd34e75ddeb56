"""Timing an op under its legal plans, and keeping the fastest.

The planner's own prices lead: its cheapest plans are tried first. The rest of the budget goes to
the plans most like the best so far, which is how a plan that the prices misjudge is found.
"""

import itertools
import math
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import asdict, dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from nki_kernels.runtime.report import Report
from nki_kernels.tuning import cache
from nki_kernels.tuning.lookup import Choice, choosing

Progress = Callable[[int, int], None]
"""Told the plans tried so far and the number to try."""


@dataclass(frozen=True)
class Trial:
    """One plan and the time of the whole call under it."""

    plan: Any
    latency_us: float


@dataclass(frozen=True)
class Tuning:
    """What a search found. A call that plans several launches shows the search of its first."""

    op: str
    plan: Any
    report: Report
    """The call with the winning plan."""
    planner_plan: Any
    planner_us: float
    legal_plans: int
    trials: tuple[Trial, ...] = field(repr=False)
    """Fastest first."""
    cache_file: Path | None
    """Where the result went, or None if it was not kept."""

    @property
    def latency_us(self) -> float:
        return self.report.latency_us

    @property
    def source(self) -> str:
        """How the times were taken: "measured" or "modelled"."""
        return self.report.source

    @property
    def speedup(self) -> float:
        """How many times as fast as the planner's choice the winner is."""
        return self.planner_us / self.latency_us

    def to_dict(self) -> dict[str, Any]:
        """The result in the types of JSON."""
        return {
            "op": self.op,
            "source": self.source,
            "plan": asdict(self.plan),
            "latency_us": self.latency_us,
            "planner_plan": asdict(self.planner_plan),
            "planner_us": self.planner_us,
            "speedup": self.speedup,
            "legal_plans": self.legal_plans,
            "trials": [asdict(trial) for trial in self.trials],
            "cache_file": self.cache_file and str(self.cache_file),
        }

    def __str__(self) -> str:
        kept = f"kept in {self.cache_file}" if self.cache_file else "not kept"
        return (
            f"{self.op}: tried {len(self.trials)} of {self.legal_plans} legal plans; {kept}\n"
            f"planner  {self.planner_us:,.1f} us {self.source}  {self.planner_plan}\n"
            f"best     {self.latency_us:,.1f} us {self.source}  {self.plan}\n"
            f"speedup  {self.speedup:.3f}"
        )


def search(
    time: Callable[[], Report], budget: int | None, save: bool, progress: Progress
) -> Tuning:
    """Tune each choice that the timed call makes, one after another, with `budget` plans each."""
    chosen: dict[Choice, Any] = {}

    def time_with(changes: dict[Choice, Any]) -> Report:
        with choosing(lambda c: changes.get(c) or chosen.setdefault(c, c.planned)):
            return time()

    best = planned = time_with({})
    if not chosen:
        raise ValueError("there is nothing to tune: the call is empty, or its op has no plans")
    legal = {choice: list(dict.fromkeys([choice.planned, *choice.legal()])) for choice in chosen}
    total = sum(min(len(plans), budget or len(plans)) for plans in legal.values())
    done = itertools.count(len(legal) + 1)
    progress(len(legal), total)
    times: dict[Choice, dict[Any, float]] = {}
    for choice, plans in legal.items():
        times[choice] = {choice.planned: best.latency_us}
        for plan in _worth_trying(plans, times[choice], budget or len(plans)):
            report = _unless_it_fails(partial(time_with, {choice: plan}), plan)
            times[choice][plan] = report.latency_us if report else math.inf
            if report and report.latency_us < best.latency_us:
                best, chosen[choice] = report, plan
            progress(next(done), total)

    saved = save and all(_store(choice, chosen[choice], best) for choice in legal)
    first = next(iter(legal))
    trials = sorted(itertools.starmap(Trial, times[first].items()), key=lambda t: t.latency_us)
    return Tuning(
        op=first.op,
        plan=chosen[first],
        report=best,
        planner_plan=first.planned,
        planner_us=planned.latency_us,
        legal_plans=len(legal[first]),
        trials=tuple(trial for trial in trials if trial.latency_us < math.inf),
        cache_file=cache.cache_file() if saved else None,
    )


def _unless_it_fails(time: Callable[[], Report], plan: Any) -> Report | None:
    """A plan that the compiler refuses must not cost the minutes spent on the others."""
    try:
        return time()
    except RuntimeError as error:
        warnings.warn(f"tuning skips {plan}: {error}", cache.TuningWarning, stacklevel=2)
        return None


def _worth_trying(plans: Sequence[Any], times: dict[Any, float], budget: int) -> Iterator[Any]:
    """The next plan to try, until `times`, which the caller fills, holds `budget` of them."""
    untried = {plan: tuple(vars(plan).values()) for plan in plans if plan not in times}
    while untried and len(times) < budget:
        plan = next(iter(untried))
        if 2 * len(times) >= budget and budget < len(plans):
            best = tuple(vars(min(times, key=times.__getitem__)).values())
            plan = min(untried, key=lambda other: sum(map(operator.ne, untried[other], best)))
        del untried[plan]
        yield plan


def _store(choice: Choice, plan: Any, report: Report) -> bool:
    entry = cache.Entry(choice.key, choice.version, report.source, asdict(plan), report.latency_us)
    return cache.store(entry)
