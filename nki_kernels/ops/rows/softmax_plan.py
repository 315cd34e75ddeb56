"""Planning softmax by a rule of thumb: how rows lie on the partitions, and how many make a step."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from nki_kernels.chips import Chip
from nki_kernels.core import costs
from nki_kernels.core.op import Arrays, Call, Priced
from nki_kernels.kernels.rows.records import WIDE_ROW, SoftmaxPlan
from nki_kernels.kernels.spans import TILE, ceil_div
from nki_kernels.runtime.kernel import load

MAX_COLUMNS = 2**29
MAX_STACK = 512
STEP_ELEMENTS = 2048
"""Of a partition: enough to hide what instructions cost, and few enough to fill the pipeline."""


@dataclass(frozen=True)
class SoftmaxProblem:
    rows: int
    columns: int
    dtype: str

    @classmethod
    def of(cls, call: Call) -> Self:
        return cls(math.prod(call.x.shape[:-1]), call.x.shape[-1], call.x.dtype.name)


def launch(call: Call, plan: SoftmaxPlan) -> Arrays:
    return {"out": load("nki_kernels.kernels.rows.softmax:softmax_kernel")(call.x, plan)}


def plans(problem: SoftmaxProblem, chip: Chip, lnc: int, pins: None) -> list[Priced]:
    """The plans that fit, the rule's first. Its layout costs the roofline, and the other more."""
    rows, columns = ceil_div(problem.rows, lnc), problem.columns
    size = costs.itemsize(problem.dtype)
    # An element of a step is in three inputs, two float32 powers and a result; the rest is slack.
    room = min(16384, int(0.9 * chip.sbuf_bytes) // (4 * size + 8))
    # Folding costs each row as much as a flat step pays for about 128 columns.
    folds = columns > TILE * rows
    layouts = {True: 1} if columns > room else {folds: 1, not folds: 4}
    passes = 2 if columns <= room * TILE else 3
    ns = costs.launch_ns(lnc) + costs.dma_ns(chip, lnc, passes * rows * columns * size)
    return [
        Priced(plan, ns * slowdown, _instructions(plan, rows, columns))
        for folded, slowdown in layouts.items()
        for plan in _candidates(rows, columns, folded, room)
    ]


def _candidates(rows: int, columns: int, folded: bool, room: int) -> Iterator[SoftmaxPlan]:
    """First the tallest stack that leaves four steps, and at most four wide rows in one."""
    width, depth = (ceil_div(columns, TILE), rows) if folded else (columns, rows // TILE)
    if width > room:
        yield SoftmaxPlan(folded, 1, 4096 * TILE)
        return
    most = max(1, min(MAX_STACK, room // (width + 4), depth))
    best = max(1, min(STEP_ELEMENTS // width, depth // 4, 4 if width >= WIDE_ROW else most))
    stacks = [2**power for power in range(most.bit_length())]
    for stack in sorted(stacks, key=lambda stack: (stack > best, -stack)):
        for thirds in (1, 0, 2) if width >= 4 * TILE else range(3 if width >= WIDE_ROW else 1):
            yield SoftmaxPlan(folded, stack, columns, thirds)


def _instructions(plan: SoftmaxPlan, rows: int, columns: int) -> int:
    if not plan.folded:
        steps = ceil_div(rows, plan.stack * TILE) + 2
        return steps * (14 + 2 * plan.stack * (columns >= WIDE_ROW))
    visits = 1 if plan.chunk == columns else 2 * ceil_div(columns, plan.chunk)
    is_wide = ceil_div(columns, TILE) >= WIDE_ROW
    return ceil_div(rows, plan.stack) * visits * (24 + 2 * plan.stack * is_wide)
