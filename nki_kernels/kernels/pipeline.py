"""Software pipelines: engines run in program order, so a kernel staggers its steps itself."""

from collections.abc import Callable, Sequence
from itertools import zip_longest
from typing import Any, TypeAlias

Stage: TypeAlias = tuple[int, Callable[[Any], Any]]
"""(lag, function of a step). A stage with a negative lag runs ahead, as loads do."""


def run_pipeline(steps: Sequence[Any], *stages: Stage | list[Stage]) -> None:
    """At each tick, run the stages in the order given, each on step number `tick - lag`.

    The stages in a list are generators, which take turns at each `yield`.
    """
    groups = [entry if isinstance(entry, list) else [entry] for entry in stages]
    lags = [lag for group in groups for lag, _ in group]
    for tick in range(min(lags), len(steps) + max(lags)):
        for group in groups:
            due = [stage(steps[tick - lag]) for lag, stage in group if 0 <= tick - lag < len(steps)]
            if len(group) > 1:
                list(zip_longest(*due))
