"""Choosing the fastest mesh when the caller gives only a number of devices.

Every mesh that fits is judged by the roofline of its largest share. The best few are then laid
out, and their shards priced by the op's own planner.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import lru_cache

from nki_kernels.chips import PARTITIONS
from nki_kernels.core import costs
from nki_kernels.core.axes import dimension_of
from nki_kernels.core.op import Call, Planner, Work
from nki_kernels.core.partition import volume
from nki_kernels.core.split import estimate
from nki_kernels.kernels.spans import ceil_div
from nki_kernels.runtime.settings import Settings, current
from nki_kernels.sharding.layout import PARTIAL_ITEMSIZE, Layout, Merge
from nki_kernels.sharding.mesh import Mesh, meshes_within
from nki_kernels.sharding.shards import axes_along, layout_on
from nki_kernels.sharding.transfers import transfers

FINALISTS = 12
LEVEL = 1.02
"""Layouts this close to the fastest count as level, and the one that moves the least wins."""


@dataclass(frozen=True)
class _Question:
    key: tuple
    settings: Settings
    call: Call = field(compare=False)


def fastest_mesh(call: Call, devices: int) -> Mesh:
    """The mesh of at most so many devices on which the call takes the least time."""
    call = call.without_values()
    problem = call.problem if isinstance(call.op.plans, Planner) else None
    tensors = tuple((call.operands | call.results).items())
    return _fastest(_Question((call.op, tensors, problem, call.pins), current(), call), devices)


@lru_cache(maxsize=256)
def _fastest(question: _Question, devices: int) -> Mesh:
    call, settings = question.call, question.settings
    work = call.op.work(call) or Work(0, "float32")
    lengths = {name: math.prod(axes_along(call, name).values()) for name in call.op.mesh}
    counts = {name: _useful_counts(length, devices) for name, length in lengths.items()}
    meshes = sorted(meshes_within(devices, counts), key=lambda m: _rough_us(call, work, lengths, m))
    layouts = [layout_on(call, mesh) for mesh in dict.fromkeys([*meshes[:FINALISTS], Mesh()])]
    times = [_layout_us(call, layout) for layout in layouts]
    level = [layout for layout, us in zip(layouts, times, strict=True) if us <= LEVEL * min(times)]
    return min(
        level,
        key=lambda layout: sum(
            t.microseconds(settings.chip, settings.lnc) for t in transfers(layout)
        ),
    ).mesh


def _useful_counts(length: int, devices: int) -> list[int]:
    """Those that leave a smaller largest share than fewer devices do, the most first."""
    return sorted({ceil_div(length, ceil_div(length, n)) for n in range(1, devices + 1)})[::-1]


def _rough_us(call: Call, work: Work, lengths: dict[str, int], mesh: Mesh) -> float:
    op, chip, lnc = call.op, current().chip, current().lnc
    flops, shares = work.flops, {}
    for name, length in lengths.items():
        share = ceil_div(length, getattr(mesh, name))
        shares[name] = share / length
        grain = min(PARTITIONS, max(cut.get(name, 1) for cut in op.cuts))
        flops *= ceil_div(share, grain) / ceil_div(length, grain)
    for name, counter in op.groups.items():
        shares[counter] = ceil_div(call.sizes[counter], getattr(mesh, name)) / call.sizes[counter]

    nbytes = merged = 0.0
    for name, tensor in (call.operands | call.results).items():
        dimensions = {dimension_of(axis) for axis in tensor.axes if axis}
        share_of_it = math.prod(shares.get(each, 1) for each in dimensions)
        if name in call.results and share_of_it > math.prod(shares[each] for each in lengths):
            partial = PARTIAL_ITEMSIZE * math.prod(tensor.shape) * share_of_it
            nbytes, merged = nbytes + partial, merged + partial
        else:
            nbytes += tensor.nbytes * share_of_it
    merge_us = chip.roofline_us(0, merged, work.dtype, lnc) if merged else 0
    return chip.roofline_us(flops, nbytes, work.dtype, lnc) + merge_us


def _layout_us(call: Call, layout: Layout) -> float:
    """In each round, the slowest device's shards and then the slowest device's merges."""
    each = call.in_terms(layout.partials)
    phases: dict[tuple[int, type], Counter[int]] = defaultdict(Counter)
    for task in layout.tasks:
        try:
            if isinstance(task, Merge):
                ns = _merge_ns(layout, task)
            else:
                ns = estimate(each.part(task.spans, task.without)).ns
        except ValueError:  # The shard is past a limit.
            return math.inf
        phases[task.round, type(task)][task.device] += round(ns)
    return sum(max(busy.values()) for busy in phases.values()) / 1e3


def _merge_ns(layout: Layout, merge: Merge) -> float:
    terms = PARTIAL_ITEMSIZE * len(merge.shards) * sum(map(volume, layout.outputs(merge).values()))
    others = (layout.inputs(merge) | layout.outputs(merge)).items()
    nbytes = terms + sum(layout.nbytes(name, box) for name, box in others)
    chip, lnc = current().chip, current().lnc
    # A small merge is all waiting: for each term's load in turn, and then for the store.
    waits = 2 * costs.DMA_LATENCY_NS + costs.issue_ns(chip, len(merge.shards))
    return 1e3 * chip.roofline_us(0, nbytes, "float32", lnc) + waits
