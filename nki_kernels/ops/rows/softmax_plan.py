"""Planning softmax by a rule of thumb: how rows lie on the partitions, and how many make a step."""

import itertools
import math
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
    """The plans that fit, each priced at the roofline. The rule's comes first."""
    rows, columns, size = (
        ceil_div(problem.rows, lnc),
        problem.columns,
        costs.itemsize(problem.dtype),
    )
    # An element of a step is in three inputs, two float32 powers and a result; the rest is slack.
    room = min(16384, int(0.9 * chip.sbuf_bytes) // (4 * size + 8))
    chunk = columns if columns <= room * TILE else 4096 * TILE
    visits = 1 if chunk == columns else 2 * ceil_div(columns, chunk)
    ns = costs.launch_ns(lnc) + costs.dma_ns(chip, lnc, (2 + (visits > 1)) * rows * columns * size)
    priced = []
    # Folding costs each row as much as a flat step pays for about 128 columns.
    for folded in (True,) if columns > room else (columns > TILE * rows, columns <= TILE * rows):
        width = ceil_div(columns, TILE) if folded else columns
        runs, is_wide = rows if folded else rows // TILE, width >= WIDE_ROW
        most = max(1, min(MAX_STACK, room // (width + 4), runs))
        best = max(1, min(STEP_ELEMENTS // width, runs // 4, 4 if is_wide else most))
        stacks = sorted((2**n for n in range(most.bit_length())), key=lambda s: (s > best, -s))
        thirds = (
            ((1, 0, 2) if width >= 4 * TILE else (0, 1, 2)) if is_wide and visits == 1 else (0,)
        )
        for stack, scalar_thirds in itertools.product(stacks, thirds):
            steps = ceil_div(rows, stack) if folded else ceil_div(rows, stack * TILE) + 2
            instructions = steps * visits * (2 * stack * is_wide + (24 if folded else 14))
            priced.append(
                Priced(SoftmaxPlan(folded, stack, chunk, scalar_thirds), ns, instructions)
            )
    return priced
