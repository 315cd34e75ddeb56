"""`tune`: find the fastest plan for a call, and remember it for later ones."""

from collections.abc import Callable
from typing import Any

from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress

from nki_kernels import checks
from nki_kernels.runtime.benchmarking import benchmark
from nki_kernels.runtime.profiling import profile
from nki_kernels.runtime.report import Report
from nki_kernels.runtime.settings import current
from nki_kernels.tuning.search import Tuning, search

DEFAULT_TRIALS = 32


def tune(
    op: Callable[..., Any],
    *args: Any,
    trials: int | None = DEFAULT_TRIALS,
    save: bool = True,
    progress: bool | Callable[[int, int], None] | None = None,
    **options: Any,
) -> Tuning:
    """Time `op(*args, **options)` under its legal plans, and have later calls use the fastest.

    On a chip the times are measured, and elsewhere modelled. `Spec`s serve as arguments. What the
    options pin, such as `split_k`, stays pinned, and the result serves calls that pin the same.

    Args:
        trials: How many plans to try, or None for all that are legal.
        save: Whether to write the winner to the tuning cache.
        progress: Whether to show a progress bar. By default it is shown on a terminal.
            A function is told the plans tried so far and the number to try, instead.
    """
    if not callable(op):
        raise TypeError("tune takes the op first, as in nk.tune(nk.matmul, a, b)")
    budget = None if trials is None else checks.integer("trials", trials)
    save = checks.flag("save", save)

    def time() -> Report:
        if current().mode == "baremetal":
            return benchmark()(op)(*args, **options)
        return profile(op, *args, **options)

    if callable(progress):
        return search(time, budget, save, progress)
    console = Console(stderr=True)
    shown = console.is_terminal if progress is None else checks.flag("progress", progress)
    columns = (*Progress.get_default_columns(), MofNCompleteColumn())
    with Progress(*columns, console=console, disable=not shown) as bar:
        task = bar.add_task("Timing plans", total=None)
        return search(
            time, budget, save, lambda n, total: bar.update(task, completed=n, total=total)
        )
