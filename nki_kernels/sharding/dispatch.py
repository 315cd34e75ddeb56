"""Running one job on each of several devices at once."""

import contextlib
import contextvars
import queue
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import TypeVar

from nki_kernels.errors import KernelError
from nki_kernels.runtime.launches import cancellable
from nki_kernels.runtime.settings import current, using

Result = TypeVar("Result")

SIMULATED_AT_ONCE = 2
"""Each simulated device holds its own SBUF and trace, and all share one Python interpreter."""


class ShardError(RuntimeError):
    """A device of a mesh failed, and the call gave no result. The cause is in `__cause__`."""


def run_on_devices(
    jobs: Sequence[tuple[int, Callable[[], Result]]], grace_seconds: float = 5.0
) -> list[Result]:
    """The results of (device, job) pairs. A device runs its jobs in order, on its own thread.

    The first failure stops the other devices and is raised with its device named. Launches that
    can't be interrupted are waited for, but for no longer than `grace_seconds`.
    """
    by_device = defaultdict(list)
    for index, (device, _) in enumerate(jobs):
        by_device[device].append(index)
    results: dict[int, Result] = {}
    endings: queue.SimpleQueue[tuple[int, BaseException | None]] = queue.SimpleQueue()
    stop, permits = threading.Event(), _permits()

    def work(device: int) -> None:
        try:
            with permits, using(device=device), cancellable(stop):
                for index in by_device[device]:
                    if not stop.is_set():
                        results[index] = jobs[index][1]()
        except BaseException as error:
            endings.put((device, error))
            stop.set()
        else:
            endings.put((device, None))

    threads = []
    try:
        for device in by_device:
            run = contextvars.copy_context().run
            name = f"nki-kernels device {device}"
            thread = threading.Thread(target=run, args=(work, device), name=name, daemon=True)
            thread.start()
            threads.append(thread)
        for _ in threads:
            device, error = endings.get()
            if error is not None:
                raise _naming(device, error) from error
    finally:
        stop.set()
        deadline = time.monotonic() + grace_seconds
        for thread in threads:
            thread.join(max(0.0, deadline - time.monotonic()))
    return [results.pop(index) for index in range(len(jobs))]


def _permits() -> contextlib.AbstractContextManager:
    if current().mode == "simulator":
        return threading.Semaphore(SIMULATED_AT_ONCE)
    return contextlib.nullcontext()


def _naming(device: int, error: BaseException) -> Exception:
    """Errors that the plain call documents keep their type, so the same handler catches them."""
    for kind in (ValueError, TypeError, KernelError):
        if isinstance(error, kind):
            return kind(f"device {device}: {error}")
    return ShardError(f"device {device} failed: {type(error).__name__}: {error}")
