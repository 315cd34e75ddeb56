"""Choosing the factors of a mesh when the caller gives only a number of devices."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from typing import Protocol

from nki_kernels.chips import LAUNCH_NS, PARTITIONS, Chip
from nki_kernels.plan.arithmetic import round_up
from nki_kernels.sharding.layout import PARTIAL_ITEMSIZE, Layout, Merge, Shard
from nki_kernels.sharding.mesh import DIMENSIONS_OF, Mesh, meshes_of
from nki_kernels.sharding.partition import volume
from nki_kernels.sharding.rounds import in_rounds, rounds_needed
from nki_kernels.sharding.transfers import STEP_US, transfers


class Problem(Protocol):
    """An op's call, as far as laying it out goes. It is hashable."""

    @property
    def op(self) -> str: ...

    @property
    def compute_dtype(self) -> str: ...

    def layout(self, mesh: Mesh) -> Layout:
        """The layout on `mesh`, in a single round."""
        ...

    def flops(self, shard: Shard) -> float:
        """The tensor engine's work on a shard, idle rows of ragged tiles included."""
        ...

    def __hash__(self) -> int: ...


def whole_tiles(size: int) -> int:
    """`size` rounded up to the tiles that it occupies."""
    return round_up(size, PARTITIONS)


@lru_cache(maxsize=256)
def plan_layout(problem: Problem, mesh: Mesh | int, chip: Chip, lnc: int) -> Layout:
    """The layout on `mesh`, or for a number the cheapest of those that idle the fewest devices."""
    if isinstance(mesh, Mesh):
        return in_rounds(problem.layout(mesh))
    layouts = [problem.layout(each) for each in meshes_of(mesh, DIMENSIONS_OF[problem.op])]
    busy = max(len(layout.devices) for layout in layouts)
    fullest = (layout for layout in layouts if len(layout.devices) == busy)
    return in_rounds(min(fullest, key=lambda layout: _price(problem, layout, chip, lnc)))


def _price(problem: Problem, layout: Layout, chip: Chip, lnc: int) -> tuple[float, int]:
    """The time of the whole call, and to break a tie the bytes that it moves."""
    steps = transfers(layout)
    total_us = sum(step.microseconds(chip, lnc) for step in steps)
    for tasks in (layout.shards, layout.merges):
        total_us += _slowest_us(problem, layout, tasks, chip, lnc)
    # Each further round launches the shards and the merges again, with an exchange between.
    total_us += (rounds_needed(layout) - 1) * (2 * LAUNCH_NS / 1e3 + STEP_US)
    return total_us, sum(step.nbytes for step in steps)


def _slowest_us(
    problem: Problem, layout: Layout, tasks: Sequence[Shard | Merge], chip: Chip, lnc: int
) -> float:
    """The time of the device that takes longest over `tasks`, each at its roofline."""
    busy_us: dict[int, float] = defaultdict(float)
    for task in tasks:
        boxes = layout.inputs(task) | layout.finished(task)
        nbytes = sum(layout.nbytes(name, box) for name, box in boxes.items())
        partials = [box for name, box in layout.outputs(task).items() if name in layout.partials]
        copies = len(task.shards) if isinstance(task, Merge) else 1
        nbytes += copies * PARTIAL_ITEMSIZE * sum(map(volume, partials))
        flops = problem.flops(task) if isinstance(task, Shard) else 0.0
        busy_us[task.device] += chip.roofline_us(flops, nbytes, problem.compute_dtype, lnc)
    return max(busy_us.values(), default=0.0)
