"""A plan spelled out for its kernel, which decides nothing."""

import functools
import math

from nki_kernels.chips import Chip
from nki_kernels.kernels.matmul.schedule import ChainSchedule, Route, Schedule, Stream, Strips
from nki_kernels.kernels.spans import TILE, ceil_div, round_up
from nki_kernels.plan import matmul_layout
from nki_kernels.plan.matmul import MatmulPlan, layout_of
from nki_kernels.plan.matmul_chain import ChainPlan
from nki_kernels.plan.matmul_problem import MatmulProblem


@functools.lru_cache(maxsize=4096)
def schedule(problem: MatmulProblem, chip: Chip, plan: MatmulPlan, scale: float) -> Schedule:
    """The schedule for a plan that has every field set."""
    layout = layout_of(problem, chip, plan)

    def stream(of: matmul_layout.Stream) -> Stream:
        renamed = {"engine": layout.transpose_engine, "copy": "copy" + " pairs" * layout.paired}
        route = renamed.get(of.route, of.route)
        sizes = layout.block_k, int(of.width), int(of.buffers), layout.prefetch
        return Stream(route, of.stored_dtype, of.dtype, *sizes)  # type: ignore[arg-type]

    columns = layout.block_n * layout.block_items
    return Schedule(
        a=stream(layout.a),
        b=stream(layout.b),
        out=Strips(int(layout.out_buffers), int(layout.store_rows), columns, problem.out_dtype),
        sum_dtype=problem.sum_dtype,
        factor=scale,
        activation=problem.activation,
        block_items=layout.block_items,
        block_m=layout.block_m,
        block_n=layout.block_n,
        split_k=plan.split_k or 1,
        resident=layout.resident,
        divide=layout.divide,
        core_cut=layout.share.cut,
    )


def chain_schedule(
    plan: ChainPlan, chip: Chip, dtype: str, k: int, h: int, n: int
) -> ChainSchedule:
    def stream(route: Route, depth: int, width: int, *kept: int) -> Stream:
        """It has a buffer for every chunk of what is `kept`."""
        buffers = max(plan.prefetch + 1, math.prod(map(ceil_div, kept, (depth, width))))
        return Stream(route, dtype, dtype, depth, width, buffers, plan.prefetch)

    hidden = round_up(ceil_div(h, 2), TILE) if plan.divide_hidden else h
    route: Route = "transpose" if chip.generation >= 3 else "tensor"
    return ChainSchedule(
        a=stream(route, plan.depth0, plan.block_m, *(k,) * plan.keep_a),
        b0=stream("copy", plan.depth0, plan.width0, *(k, hidden) * plan.keep_weights),
        b1=stream("copy", plan.depth1, plan.width1, *(hidden, n) * plan.keep_weights),
        out=Strips(2 + 2 * plan.stagger, round_up(plan.block_m, TILE), plan.width1, plan.out_dtype),
        activation=plan.activation,
        divide_hidden=plan.divide_hidden,
        stagger=plan.stagger,
    )
