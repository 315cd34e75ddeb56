"""Progress of a long run, on standard error: a bar in a terminal, a line now and then elsewhere."""

import contextlib
import threading
import time
from collections.abc import Iterator

from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from nki_kernels.cli.options import console


class Stages:
    """What a command is doing now, and how much of that is done."""

    def __init__(self, bar: Progress) -> None:
        self._bar = bar
        self._task = bar.add_task("starting", total=None)

    def begin(self, description: str, total: float | None = None) -> None:
        finished, self._task = self._task, self._bar.add_task(description, total=total)
        self._bar.remove_task(finished)

    def advance(self, amount: float = 1) -> None:
        self._bar.advance(self._task, amount)

    def __str__(self) -> str:
        task = self._bar.tasks[-1]
        return task.description + (f", {task.percentage:.0f}%" if task.total else "")


@contextlib.contextmanager
def showing_progress(line_every_s: float = 5.0) -> Iterator[Stages]:
    """Show the stages until the block ends. A short run leaves no trace."""
    errors = console(stderr=True)
    columns = (TextColumn("{task.description}", markup=False), BarColumn(), TaskProgressColumn())
    bar = Progress(
        *columns, TimeElapsedColumn(), console=errors, transient=True, redirect_stdout=False
    )
    stages = Stages(bar)
    if errors.is_terminal:
        with bar:
            yield stages
        return
    done, started = threading.Event(), time.monotonic()

    def print_lines() -> None:
        while not done.wait(line_every_s):
            errors.print(f"[{time.monotonic() - started:.0f} s] {stages}")

    printer = threading.Thread(target=print_lines, daemon=True)
    printer.start()
    try:
        yield stages
    finally:
        done.set()
        printer.join()
