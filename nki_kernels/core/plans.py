"""Choosing the plan of a launch: the planner's cheapest, unless tuning has found a better one."""

import functools
import itertools
from collections.abc import Hashable
from typing import Any

from nki_kernels.chips import Chip
from nki_kernels.core.costs import launch_ns
from nki_kernels.core.op import Call, Planner, Priced
from nki_kernels.runtime.settings import current
from nki_kernels.tuning.lookup import Choice, tuned


def cheapest(call: Call) -> Priced | None:
    """The planner's choice for the whole call as one launch, or None if nothing fits the chip."""
    if not isinstance(call.op.plans, Planner):
        return call.op.plans(call)
    settings = current()
    where = settings.chip, settings.lnc, settings.max_instructions
    return _cheapest(call.op.plans, call.problem, call.pins, *where)


def plan_for(call: Call) -> Any:
    """The plan that a call which fits one launch runs under."""
    planner, priced, settings = call.op.plans, cheapest(call), current()
    assert priced is not None
    if not isinstance(planner, Planner):
        return priced.plan
    problem, pins = call.problem, call.pins

    def legal() -> list[Any]:
        plans = planner.plans(problem, settings.chip, settings.lnc, pins)
        return [each.plan for each in plans if each.instructions <= settings.max_instructions]

    return tuned(Choice(call.op.name, (problem, pins), priced.plan, call.op.modules, legal))


@functools.lru_cache(maxsize=4096)
def _cheapest(
    planner: Planner, problem: Hashable, pins: Hashable, chip: Chip, lnc: int, limit: int
) -> Priced | None:
    plans = iter(planner.plans(problem, chip, lnc, pins))
    best = next(plans, None)
    if best is None or best.instructions <= limit:
        return best

    def with_launches(priced: Priced) -> float:
        """A slower plan is better, if it saves launches that would cost more."""
        return priced.ns + launch_ns(lnc) * ((priced.instructions - 1) // limit)

    close = itertools.takewhile(lambda each: each.ns < with_launches(best), plans)
    return min([best, *close], key=with_launches)
