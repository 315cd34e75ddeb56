"""A problem laid out on a mesh: which slice of each array goes to which device, and what returns.

Everything here is arithmetic on shapes. A shard is a range along every axis that can be cut.
"""

import itertools
import math
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from nki_kernels.core.axes import Spans, Tensor
from nki_kernels.core.partition import Box, cells, index_of, shape_of, split, volume
from nki_kernels.sharding import display
from nki_kernels.sharding.mesh import Mesh

PARTIAL_ITEMSIZE = 4
"""Results that are still to be merged travel as float32, or as int32."""
LAUNCH_ELEMENTS = 2**21
"""A merge reads and writes about this many elements in the time that its launch takes."""
SMALLEST_MERGE = LAUNCH_ELEMENTS // 8
"""Less than this is not worth giving to another device."""


@dataclass(frozen=True)
class Shard:
    """One call of the plain op on one device. Shards of a later round start after earlier ones."""

    device: int
    spans: Spans = field(hash=False)
    round: int = 0
    without: tuple[str, ...] = ()
    """Operands and results that it leaves to another shard, as they must count only once."""


@dataclass(frozen=True)
class Merge:
    """A kernel on `device` makes `box` of `result` from the partials of `shards`, in that order."""

    device: int
    result: str
    box: Box
    shards: tuple[int, ...]
    round: int


@dataclass(frozen=True)
class Layout:
    """How one call is spread over a mesh. Print it, or `draw` it."""

    op: str
    mesh: Mesh
    operands: dict[str, Tensor] = field(hash=False)
    results: dict[str, Tensor] = field(hash=False)
    shards: tuple[Shard, ...]
    merge_operands: tuple[str, ...] = ()
    """Operands that go to the merges instead of the shards, if there are merges: an epilogue's."""
    merged_with: dict[str, str] = field(default_factory=dict, hash=False)
    """A second result that the merge of a first one reads and makes: `lse` beside `out`."""
    round_along: tuple[tuple[str, ...], ...] = ()
    """Dimensions that rounds may cut, each with those that follow it in proportion."""

    @cached_property
    def tensors(self) -> dict[str, Tensor]:
        return self.operands | self.results

    @cached_property
    def devices(self) -> tuple[int, ...]:
        """The devices that have work. The rest of the mesh is idle."""
        return tuple(sorted({shard.device for shard in self.shards}))

    @property
    def rounds(self) -> int:
        return 1 + max(shard.round for shard in self.shards)

    @cached_property
    def partials(self) -> tuple[str, ...]:
        """The results in which shards overlap, so that what they return has to be merged."""
        return tuple(n for n, t in self.results.items() if self._returned(n) > math.prod(t.shape))

    @property
    def partial_bytes(self) -> int:
        """The size of all that is returned to be merged."""
        return PARTIAL_ITEMSIZE * sum(map(self._returned, self.partials))

    def on(self, device: int) -> tuple[Shard, ...]:
        """The shards of one device, in the order that it runs them."""
        return tuple(shard for shard in self.shards if shard.device == device)

    def inputs(self, task: Shard | Merge) -> dict[str, Box]:
        """The part of each operand that a shard or a merge reads."""
        late = self.merge_operands if self.partials else ()
        if isinstance(task, Merge):
            spans = self.results[task.result].spans(task.box)
            return {name: self.operands[name].box(spans) for name in late}
        names = (name for name in self.operands if name not in late + task.without)
        return {name: self.operands[name].box(task.spans) for name in names}

    def outputs(self, task: Shard | Merge) -> dict[str, Box]:
        """The part of each result that a shard or a merge returns."""
        if isinstance(task, Shard):
            return {n: t.box(task.spans) for n, t in self.results.items() if n not in task.without}
        spans = self.results[task.result].spans(task.box)
        names = (task.result, self.merged_with.get(task.result))
        return {name: self.results[name].box(spans) for name in names if name}

    def boxes(self, task: Shard | Merge) -> dict[str, Box]:
        return self.inputs(task) | self.outputs(task)

    def finished(self, task: Shard | Merge) -> dict[str, Box]:
        """Those of a task's outputs that are final."""
        boxes, merging = self.outputs(task).items(), isinstance(task, Merge)
        return {name: box for name, box in boxes if merging or name not in self.partials}

    @property
    def tasks(self) -> tuple[Shard | Merge, ...]:
        return (*self.shards, *self.merges)

    def nbytes(self, name: str, box: Box) -> int:
        """The size of a part of an operand or of a finished result."""
        return volume(box) * self.tensors[name].dtype.itemsize

    def slices(self, shard: Shard) -> dict[str, tuple[slice, ...]]:
        """The numpy index of a shard's part of each operand and result."""
        return {name: index_of(box) for name, box in self.boxes(shard).items()}

    def shapes(self, shard: Shard) -> dict[str, tuple[int, ...]]:
        """The shape of a shard's part of each operand and result."""
        return {name: shape_of(box) for name, box in self.boxes(shard).items()}

    @cached_property
    def merges(self) -> tuple[Merge, ...]:
        """Each goes to the least loaded device, and among those to one that holds a partial."""
        names = [name for name in self.partials if name not in self.merged_with.values()]
        unplaced, merges = itertools.chain(*map(self._merges_of, names)), []
        loads = [dict.fromkeys(self.devices, 0) for _ in range(self.rounds)]
        for merge in sorted(unplaced, key=lambda merge: -_merge_work(merge)):
            load = loads[merge.round]
            holders = [self.shards[index].device for index in merge.shards]
            device = min([*holders, *load], key=load.__getitem__)
            load[device] += _merge_work(merge) + LAUNCH_ELEMENTS
            merges.append(replace(merge, device=device))
        return tuple(sorted(merges, key=lambda merge: (merge.round, merge.device)))

    def draw(self, path: str | os.PathLike | None = None) -> Any:
        """A matplotlib figure of every array and its devices, also saved if `path` is given."""
        return display.draw(self, path)

    def __str__(self) -> str:
        return display.describe(self)

    def _holders(self, name: str) -> dict[int, Box]:
        """The part of a result that each shard returns, by the shard's index."""
        shards = ((i, shard) for i, shard in enumerate(self.shards) if name not in shard.without)
        return {index: self.results[name].box(shard.spans) for index, shard in shards}

    def _returned(self, name: str) -> int:
        return sum(map(volume, self._holders(name).values()))

    def _merges_of(self, name: str) -> Iterable[Merge]:
        """A result's merges, not yet placed, cut to about one device's share of their round."""
        whole = [
            Merge(0, name, box, owners, max(self.shards[index].round for index in owners))
            for box, owners in cells(self._holders(name))
        ]
        in_round: Counter[int] = Counter()
        for merge in whole:
            in_round[merge.round] += _merge_work(merge)
        devices = len(self.devices)
        named = [axis for axis, follows in enumerate(self.results[name].axes) if follows]
        if not named:
            yield from whole
            return
        for merge in whole:
            work, shape = _merge_work(merge), shape_of(merge.box)
            shares = round(work * devices / in_round[merge.round])
            parts = max(1, min(shares, work // SMALLEST_MERGE))
            # The outermost axis that is long enough is cut, which keeps the rows long.
            axis = max(named, key=lambda axis: min(shape[axis], 8 * parts))
            for span in filter(None, split(merge.box[axis], parts)):
                yield replace(merge, box=(*merge.box[:axis], span, *merge.box[axis + 1 :]))


def _merge_work(merge: Merge) -> int:
    return volume(merge.box) * (len(merge.shards) + 1)
