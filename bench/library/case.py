"""A row of one of the library's test tables."""

import dataclasses
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

from nki_kernels.sim.rules import rules
from nki_kernels.sim.trace import Trace

from ..peers import LIBRARY_MAIN, Peers
from .marks import NotExpectedToPass
from .suite import RANGE, suite_at, table
from .trial import Trial

T = TypeVar("T")


@dataclass(frozen=True)
class Case:
    kernels: tuple[str, ...]
    """Those that it runs, the most specific first."""
    label: str
    test: str
    """A file under test/integration/nkilib, and a test in it."""
    row: int = 0
    sizes: dict[str, Any] = field(default_factory=dict)
    """What replaces the row's values, where its table has nothing small."""
    arguments: dict[str, Any] = field(default_factory=dict)
    """What replaces arguments of the kernel."""
    commit: str = LIBRARY_MAIN
    target: str = "trn2"
    tolerated: tuple[str, ...] = ()
    """The simulator's rules that it breaks, though it gives the right result."""

    @property
    def name(self) -> str:
        return f"{self.kernels[0]}, {self.label}"

    def trace(self, peers: Peers) -> Trace:
        """The instructions that it runs."""
        return self.attempt(peers, lambda trial: trial.run()[1])

    def attempt(self, peers: Peers, action: Callable[[Trial], T]) -> T:
        """Have the library's test make the inputs, and act on its launch before it cleans up."""
        suite = suite_at(peers, self.commit)
        test = suite.test(self.test)
        arguments = table(test)[self.row]
        if arguments is None:
            raise NotExpectedToPass(f"row {self.row} of {self.test}")
        results: list[T] = []

        def execute(request: Any) -> None:
            request.kernel_input = request.kernel_input | self.arguments
            results.append(action(Trial(suite, request)))

        with rules(warn=self.tolerated):
            suite.run(test, self._resized(arguments), self.target, execute)
        if not results:
            raise NotExpectedToPass(f"row {self.row} of {self.test}")
        return results[0]

    def _resized(self, arguments: dict[str, Any]) -> dict[str, Any]:
        if not self.sizes:
            return arguments
        if RANGE in arguments:
            ((name, sizes),) = arguments[RANGE].tensors.items()
            tensors = {name: sizes | self.sizes}
            return arguments | {RANGE: dataclasses.replace(arguments[RANGE], tensors=tensors)}
        return arguments | self.sizes
