"""The cores of one launch. They take turns, changing where one must wait for the other."""

import contextvars
import threading
from collections.abc import Callable
from typing import Any

import numpy as np

from ..chips import Chip
from .faults import Site, refuse
from .following import ValuesNeeded
from .inexact import chip_errors_chosen
from .tensor import NkiTensor
from .uses import RECORDED


class _Abandoned(BaseException):
    """Unwinds a waiting core after the other has failed."""


class Machine:
    def __init__(
        self,
        chip: Chip,
        lnc: int,
        values: bool,
        following: bool,
        progress: Callable[[int], None] | None,
    ) -> None:
        self.chip = chip
        self.values = values
        self.following = following
        """Without values: whether it still follows those that it can know."""
        self.assumptions: dict[Site, str] = {}
        self.progress = progress
        self.lnc = lnc
        self.inexact = chip_errors_chosen()
        self.uses = RECORDED.get()
        self.shared: list[NkiTensor] = []
        """The tensors in shared HBM: each core's nth allocation is the same one."""
        self._offers: list[list[tuple[str, Any]]] = [[] for _ in range(lnc)]
        self._turns = [threading.Semaphore(0) for _ in range(lnc)]
        self._finished = [False for _ in range(lnc)]
        self._results: list[Any] = [None for _ in range(lnc)]
        self._thread: threading.Thread | None = None
        self._failure: BaseException | None = None
        self._kernel: Callable[[int], Any]

    def run(self, kernel: Callable[[int], Any]) -> Any:
        """Call the kernel with each core's index, and give what it returns on core 0.

        Core 1 gets a thread of its own only if core 0 has to wait for it.
        """
        self._kernel = kernel
        self._run_core(0)
        if self._thread:
            self._turns[1].release()
            self._thread.join()
        elif self.lnc == 2 and not self._failure:
            self._run_core(1)
        del self._kernel  # Without this cycle, the arrays are freed on return.
        if self._failure:
            raise self._failure
        return self._results[0]

    def need_values(self) -> None:
        if not self.values and not self.following:
            raise ValuesNeeded

    def meet(self, core: int, purpose: str, gift: Any = None) -> tuple[Any, bool]:
        """Wait for the other core to come with the same purpose.

        Gives what it brought, and whether this core came last.
        """
        mine, other = self._offers[core], 1 - core
        theirs = self._offers[other]
        mine.append((purpose, gift))
        came_last = len(theirs) >= len(mine)
        if not came_last and not self._finished[other]:
            self._yield_turn(core)
        if len(theirs) < len(mine):
            refuse(
                f"core {core} would hang: core {other} ends without reaching {purpose}", "deadlock"
            )
        their_purpose, their_gift = theirs[len(mine) - 1]
        if their_purpose != purpose:
            refuse(
                f"the cores would hang: one waits at {purpose}, the other at {their_purpose}",
                "deadlock",
            )
        return their_gift, came_last

    def _yield_turn(self, index: int) -> None:
        if self._thread is None:
            context = contextvars.copy_context()
            self._thread = threading.Thread(target=context.run, args=(self._run_second,))
            self._thread.start()
        else:
            self._turns[1 - index].release()
        self._turns[index].acquire()
        if self._failure:
            raise _Abandoned

    def _run_second(self) -> None:
        self._run_core(1)
        self._turns[0].release()

    def _run_core(self, index: int) -> None:
        try:
            with np.errstate(all="ignore"):
                self._results[index] = self._kernel(index)
        except BaseException as failure:
            self._failure = self._failure or failure
        finally:
            self._finished[index] = True
