"""How many parts of its work attention computes again, counted in the simulator's traces."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nki_kernels.runtime.call import Launch
from nki_kernels.runtime.launches import intercepting
from nki_kernels.sim.launch import launch


@dataclass
class Counts:
    parts: int = 0
    again: int = 0


@contextlib.contextmanager
def recomputed_parts() -> Iterator[Counts]:
    """Simulate the launches in the block, and count the parts of those that have a guard."""
    counts = Counts()

    def simulate(call: Launch) -> Any:
        function = call.source.function(simulated=True)
        arguments = call.bound(function)
        results, trace = launch(function, arguments, call.chip, call.lnc)
        record, iterations = arguments.get("launch"), trace.programs[0].iterations
        if record is not None and not getattr(record, "exact", True):
            counts.parts += record.parts
            # Where there are several parts, one more loop encloses theirs.
            counts.again += max(iterations - (record.parts > 1), 0)
        return results

    with intercepting(simulate):
        yield counts
