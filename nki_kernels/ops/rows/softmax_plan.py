"""Planning softmax: whether rows lie flat or are folded over the lanes, and how many a step."""

import itertools
import math
from dataclasses import dataclass
from typing import Self

from nki_kernels.arrays import as_dtype
from nki_kernels.chips import (
    DMA_ENGINES,
    DMA_ISSUE_NS,
    DMA_RUN_NS,
    LAUNCH_NS,
    PARTITIONS,
    Chip,
)
from nki_kernels.core.op import Arrays, Call, Priced
from nki_kernels.kernels.rows.records import WIDE_ROW, SoftmaxPlan
from nki_kernels.kernels.spans import ceil_div
from nki_kernels.runtime.kernel import load

MAX_COLUMNS = 2**29
MAX_STACK = 512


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
    """The legal plans, cheapest first."""
    # An element of a step is in three inputs, two float32 powers and a result; the rest is slack.
    room = min(16384, int(0.9 * chip.sbuf_bytes) // (4 * as_dtype(problem.dtype).itemsize + 8))
    core_rows = ceil_div(problem.rows, lnc)
    priced = []
    for folded in (False, True):
        width = ceil_div(problem.columns, PARTITIONS) if folded else problem.columns
        most = min(MAX_STACK, room // (width + 4), core_rows // (1 if folded else PARTITIONS))
        if width > room and not folded:
            continue
        chunk = problem.columns if width <= room else 4096 * PARTITIONS
        for power, thirds in itertools.product(range(max(1, most).bit_length()), range(3)):
            plan = SoftmaxPlan(folded, 2**power, chunk, thirds)
            if not thirds or (width >= WIDE_ROW and chunk == problem.columns):
                priced.append(_priced(problem, plan, chip, lnc))
    return sorted(priced, key=lambda each: each.ns)


def _priced(problem: SoftmaxProblem, plan: SoftmaxPlan, chip: Chip, lnc: int) -> Priced:
    folded, stack, chunk = plan.folded, plan.stack, plan.chunk
    width = ceil_div(chunk, PARTITIONS) if folded else chunk
    step_rows = stack if folded else stack * PARTITIONS
    visits = 1 if chunk == problem.columns else 2 * ceil_div(problem.columns, chunk)
    instructions = visits * (2 * stack * (width >= WIDE_ROW) + (24 if folded else 14))
    ragged_steps = 0 if folded else 2
    core_rows = ceil_div(problem.rows, lnc)
    lanes = PARTITIONS if folded else min(PARTITIONS, core_rows)
    stages = _stage_ns(problem, plan, lanes, width, chip, lnc)
    steps = visits * max(ceil_div(core_rows, step_rows), 1)
    launch_ns = LAUNCH_NS + (steps - 1) * max(stages) + sum(stages)
    return Priced(plan, launch_ns, (ceil_div(core_rows, step_rows) + ragged_steps) * instructions)


def _stage_ns(
    problem: SoftmaxProblem, plan: SoftmaxPlan, lanes: int, width: int, chip: Chip, lnc: int
) -> tuple[float, float, float]:
    """A step's time on the DMA, the vector engine and the scalar engine."""
    folded, stack, elements = plan.folded, plan.stack, plan.stack * width
    lane_bytes = 2 * elements * as_dtype(problem.dtype).itemsize
    ragged = folded and problem.columns % PARTITIONS > 0
    runs = 2 * (stack * (1 + ragged) if folded else 1)
    engine_ns = lane_bytes * DMA_ENGINES / chip.dma_gbps + runs * DMA_RUN_NS
    dma_ns = max(
        min(lanes, PARTITIONS // DMA_ENGINES) * engine_ns,
        lanes * lane_bytes * lnc / chip.hbm_gbps(lnc),
        2 * (1 + ragged) * DMA_ISSUE_NS,
    )
    share = plan.scalar_thirds / 3
    vector, scalar = 4 * elements + 600, elements + 200
    if width >= WIDE_ROW or stack == 1:
        vector = elements + round((1 - share) * stack * (width + 100))
        scalar = stack * (width + 270) + round(share * stack * (width + 200))
    vector_ns = (vector + 8 * stack) / chip.vector_ghz + (1500 if folded else 500)
    return dma_ns, vector_ns, scalar / chip.scalar_ghz
