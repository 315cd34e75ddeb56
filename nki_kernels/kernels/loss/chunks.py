"""The vocabulary in chunks of classes. A run-time loop takes them, so the kernel stays small."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

import nki.isa as nisa
import nki.language as nl

from ..matmul.kernel import multiply
from ..matmul.results import Sink
from ..matmul.schedule import Schedule
from ..tiles import ceil_div
from .schedule import ChunkSchedule, LossSchedule


class Classes(NamedTuple):
    """Chunk `number`, which may be a run-time scalar, after so many of `step` classes."""

    plan: ChunkSchedule
    number: Any
    step: int
    is_last: bool

    def rows(self, tensor: nl.NkiTensor) -> nl.NkiTensor:
        return tensor[nl.ds(self.number * self.step, self.plan.classes), :]

    def columns(self, tensor: nl.NkiTensor) -> nl.NkiTensor:
        return tensor[:, nl.ds(self.number * self.step, self.plan.classes)]

    def multiply(
        self,
        sink: Sink,
        a: nl.NkiTensor,
        weight: nl.NkiTensor,
        scales: nl.NkiTensor | None,
        schedule: Schedule,
    ) -> None:
        """A product with this chunk of the weight. Codes in 8 bits have a column for each class."""
        if not (format := schedule.b.format):
            multiply(sink, a, self.rows(weight), schedule)
            return
        assert scales is not None
        height, offset = format.block[0], format.offset[0]
        blocks = ceil_div(offset + self.plan.classes, height)
        scales = scales[nl.ds(self.number * (self.step // height), blocks), :]
        multiply(sink, a, self.columns(weight.view(format.dtype)), schedule, scales)


def for_each_chunk(schedule: LossSchedule, body: Callable[[Classes], None]) -> None:
    step = schedule.full.classes
    if schedule.count:
        nl.fori_loop(0, schedule.count, lambda i: body(Classes(schedule.full, i, step, False)))
    body(Classes(schedule.last, schedule.count, step, True))


def hand_over(tensor: nl.NkiTensor) -> None:
    """Wait until the other core, if there is one, is done with a tensor in shared HBM."""
    if nl.num_programs(0) > 1:
        nisa.core_barrier(data=tensor, cores=(0, 1))
