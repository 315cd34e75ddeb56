"""Carrying out a layout: cut the operands, run the shards, merge, and put the results together."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from nki_kernels.arrays import Array
from nki_kernels.core.op import Arrays, Call
from nki_kernels.core.partition import Box, index_of
from nki_kernels.core.run import joined, run
from nki_kernels.core.split import parts_of
from nki_kernels.runtime.launches import is_intercepted, next_phase, note_transfer
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.dispatch import run_on_devices
from nki_kernels.sharding.layout import Layout, Merge, Shard
from nki_kernels.sharding.transfers import transfers


def execute(call: Call, layout: Layout) -> Arrays:
    """The whole results of a call. A shard that is past a limit is refused before any work."""
    execution = _Execution(call, layout)
    shapes = execution.each.without_values()
    for shard in layout.shards:
        parts_of(call.op.simplified(shapes.part(shard.spans, shard.without)))
    for step in transfers(layout):
        note_transfer(step.nbytes, step.microseconds(current().chip, current().lnc))
    for round_ in range(layout.rounds):
        execution.run_shards(round_)
        execution.run_merges(round_)
    next_phase()
    return {name: joined(call, name, execution.finished.pop(name)) for name in layout.results}


class _Execution:
    """The arrays of a call under way, each kept no longer than it is needed."""

    def __init__(self, call: Call, layout: Layout) -> None:
        self.call, self.each, self.layout = call, call.in_terms(layout.partials), layout
        self.copies: dict[tuple[str, Box], Array] = {}
        self.partials: dict[tuple[int, str], Array] = {}
        self.finished: dict[str, dict[Box, Array]] = {name: {} for name in layout.results}
        self.last_copy_use = {
            part: shard.round for shard in layout.shards for part in layout.inputs(shard).items()
        }
        self.last_partial_use = {
            (index, name): merge.round
            for merge in layout.merges
            for name in layout.outputs(merge)
            for index in merge.shards
        }

    def run_shards(self, round_: int) -> None:
        shards = {i: shard for i, shard in enumerate(self.layout.shards) if shard.round == round_}
        results = _phase([(s.device, partial(run, self._part(s))) for s in shards.values()])
        for (index, shard), arrays in zip(shards.items(), results, strict=True):
            self._finish(shard, arrays)
            self.partials |= {(index, n): x for n, x in arrays.items() if n in self.layout.partials}
        self.copies = {p: x for p, x in self.copies.items() if self.last_copy_use[p] > round_}

    def run_merges(self, round_: int) -> None:
        merges = [merge for merge in self.layout.merges if merge.round == round_]
        jobs = [(merge.device, partial(self._merged, merge)) for merge in merges]
        for merge, arrays in zip(merges, _phase(jobs), strict=True):
            self._finish(merge, arrays)
        self.partials = {
            p: x for p, x in self.partials.items() if self.last_partial_use[p] > round_
        }

    def _part(self, shard: Shard) -> Call:
        """A shard's call. Devices that need the same slice share one contiguous copy of it."""
        part, boxes = self.each.part(shard.spans, shard.without), self.layout.inputs(shard)
        for name, box in boxes.items():
            if (name, box) not in self.copies:
                view = part.arguments[name]
                copies = isinstance(view, np.ndarray) and not is_intercepted()
                copies = copies and name not in part.op.updates
                self.copies[name, box] = np.ascontiguousarray(view) if copies else view
        return part.given(**{name: self.copies[name, box] for name, box in boxes.items()})

    def _merged(self, merge: Merge) -> Arrays:
        def term(index: int, name: str, box: Box) -> Array:
            held = self.layout.results[name].box(self.layout.shards[index].spans)
            return self.partials[index, name][index_of(box, within=held)]

        boxes = self.layout.outputs(merge).items()
        terms = {name: [term(index, name, box) for index in merge.shards] for name, box in boxes}
        part = self.call.part(self.layout.results[merge.result].spans(merge.box))
        assert part.op.reduction is not None
        return part.op.reduction.merge(part, terms)

    def _finish(self, task: Shard | Merge, arrays: Arrays) -> None:
        for name, box in self.layout.finished(task).items():
            self.finished[name][box] = arrays[name]


def _phase(jobs: Sequence[tuple[int, Callable[[], Arrays]]]) -> list[Arrays]:
    next_phase()
    return run_on_devices(jobs)
