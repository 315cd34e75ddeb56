"""Carrying out a layout: cut the operands, run the shards, merge, and put the results together."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

import numpy as np

from nki_kernels.arrays import Array
from nki_kernels.runtime.launches import is_intercepted, next_phase, note_transfer
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.dispatch import run_on_devices
from nki_kernels.sharding.layout import Layout, Merge, Shard
from nki_kernels.sharding.partition import Box, between, index_of
from nki_kernels.sharding.transfers import transfers

Arrays: TypeAlias = dict[str, Array]
RunShard: TypeAlias = Callable[[Shard, Arrays], Arrays]
"""From a shard and its operands to its results, by name."""
RunMerge: TypeAlias = Callable[[dict[str, list[Array]], Arrays], Arrays]
"""From the partials of each result, and the merge's own operands, to the finished results."""


def execute(layout: Layout, operands: Arrays, run_shard: RunShard, run_merge: RunMerge) -> Arrays:
    """The whole results of a call."""
    settings = current()
    for step in transfers(layout):
        note_transfer(step.nbytes, step.microseconds(settings.chip, settings.lnc))
    run = _Run(layout, operands)
    for turn in range(layout.rounds):
        run.shards(turn, run_shard)
        run.merges(turn, run_merge)
    next_phase()
    return {name: _assemble(run.finished.pop(name), t.shape) for name, t in layout.results.items()}


class _Run:
    """The arrays of a call in progress, each kept no longer than it is needed."""

    def __init__(self, layout: Layout, operands: Arrays) -> None:
        self.layout, self.operands = layout, operands
        self.cuts: dict[tuple[str, Box], Array] = {}
        self.partials: dict[tuple[int, str], Array] = {}
        self.finished: dict[str, dict[Box, Array]] = {name: {} for name in layout.results}
        self.last_cut_use = {
            part: shard.round for shard in layout.shards for part in layout.inputs(shard).items()
        }
        self.last_partial_use = {
            (index, name): merge.round
            for merge in layout.merges
            for name in layout.outputs(merge)
            for index in merge.shards
        }

    def shards(self, turn: int, run_shard: RunShard) -> None:
        shards = {i: shard for i, shard in enumerate(self.layout.shards) if shard.round == turn}
        results = _phase([(s.device, partial(run_shard, s, self._cut(s))) for s in shards.values()])
        for (index, shard), arrays in zip(shards.items(), results, strict=True):
            self._finish(shard, arrays)
            for name in self.layout.partials:
                if name not in shard.without:
                    self.partials[index, name] = arrays[name]
        self.cuts = {p: cut for p, cut in self.cuts.items() if self.last_cut_use.get(p, 0) > turn}

    def merges(self, turn: int, run_merge: RunMerge) -> None:
        merges = [merge for merge in self.layout.merges if merge.round == turn]
        jobs = [(m.device, partial(run_merge, self._parts(m), self._cut(m))) for m in merges]
        for merge, arrays in zip(merges, _phase(jobs), strict=True):
            self._finish(merge, arrays)
        self.partials = {p: a for p, a in self.partials.items() if self.last_partial_use[p] > turn}

    def _cut(self, task: Shard | Merge) -> Arrays:
        """A task's operands. Devices that need the same slice get the same array."""
        boxes = self.layout.inputs(task)
        for name, box in boxes.items():
            if (name, box) not in self.cuts:
                cut = self.operands[name][index_of(box)]
                copies = isinstance(cut, np.ndarray) and not is_intercepted()
                self.cuts[name, box] = np.ascontiguousarray(cut) if copies else cut
        return {name: self.cuts[name, box] for name, box in boxes.items()}

    def _parts(self, merge: Merge) -> dict[str, list[Array]]:
        def part(index: int, name: str, box: Box) -> Array:
            held = self.layout.results[name].box(self.layout.shards[index].spans)
            return self.partials[index, name][index_of(box, within=held)]

        boxes = self.layout.outputs(merge).items()
        return {name: [part(index, name, box) for index in merge.shards] for name, box in boxes}

    def _finish(self, task: Shard | Merge, arrays: Arrays) -> None:
        for name, box in self.layout.finished(task).items():
            self.finished[name][box] = arrays[name]


def _phase(jobs: Sequence[tuple[int, Callable[[], Arrays]]]) -> list[Arrays]:
    next_phase()
    return run_on_devices(jobs)


def _assemble(parts: dict[Box, Array], shape: tuple[int, ...]) -> Array:
    """One array from disjoint parts, each of which is let go as soon as it has been copied."""
    first = next(iter(parts))
    if len(parts) == 1 or not isinstance(parts[first], np.ndarray):
        return _concatenated(parts, axis=0)
    whole = np.empty(shape, parts[first].dtype)
    while parts:
        box, part = parts.popitem()
        whole[index_of(box)] = part
    return whole


def _concatenated(parts: Mapping[Box, Array], axis: int) -> Array:
    """The same for arrays that can't be assigned to, by joining slabs along one axis at a time."""
    if len(parts) == 1:
        return next(iter(parts.values()))
    edges = sorted({edge for box in parts for edge in (box[axis].start, box[axis].stop)})
    slabs = []
    for span in between(edges):
        cut = {box: (*box[:axis], span, *box[axis + 1 :]) for box in parts if span[0] in box[axis]}
        slab = {new: parts[box][index_of(new, within=box)] for box, new in cut.items()}
        slabs.append(_concatenated(slab, axis + 1))
    return slabs[0] if len(slabs) == 1 else np.concatenate(slabs, axis=axis)
