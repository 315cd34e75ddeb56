"""Cutting a matmul that is too large for one launch into equal ones that are not."""

import functools
import math
from dataclasses import replace

from nki_kernels.chips import MAX_INSTRUCTIONS, Chip
from nki_kernels.plan.arithmetic import ceil_div
from nki_kernels.plan.launch_limit import check_launches
from nki_kernels.plan.matmul import UNPINNED, MatmulPlan, plan_matmul
from nki_kernels.plan.matmul_layout import BANK, TILE
from nki_kernels.plan.matmul_problem import MatmulProblem, itemsize

MAX_TENSOR_BYTES = 2**31 - 1
"""For each tensor of a launch: offsets are 32-bit, and a tile whose rows span 4 GiB wraps."""


@functools.lru_cache(maxsize=4096)
def launch_problem(
    problem: MatmulProblem, chip: Chip, lnc: int, pins: MatmulPlan = UNPINNED
) -> MatmulProblem:
    """The problem of each launch: `problem` itself, or a part of it that is within the limits.

    If K is cut, the launches give unrounded sums, and leave the epilogue to be done after them.
    """
    work = f"a matmul of {problem.items:,} x ({problem.m:,} x {problem.k:,} x {problem.n:,})"
    part = problem
    while (excess := _excess(part, chip, lnc, pins)) > 1:
        part = _cut(problem, part, excess)
        check_launches(launch_count(problem, part), work, pins != UNPINNED)
    return part


def launch_count(problem: MatmulProblem, part: MatmulProblem) -> int:
    return math.prod(map(ceil_div, _sizes(problem), _sizes(part)))


def price_us(problem: MatmulProblem, chip: Chip, lnc: int, pins: MatmulPlan = UNPINNED) -> float:
    """The planner's estimate for all the launches of a problem."""
    part = launch_problem(problem, chip, lnc, pins)
    return launch_count(problem, part) * plan_matmul(part, chip, lnc, pins).price_us


def _sizes(problem: MatmulProblem) -> tuple[int, ...]:
    return (*problem.batch, problem.m, problem.n, problem.k)


def _excess(part: MatmulProblem, chip: Chip, lnc: int, pins: MatmulPlan) -> float:
    """How many times over its limits one launch of `part` would be."""
    residual_bytes = (
        part.items * part.m * part.n * (itemsize(part.residual.dtype) if part.residual else 0)
    )
    too_large = max(*part.tensor_bytes, residual_bytes) / MAX_TENSOR_BYTES
    if too_large > 1:
        return too_large
    return plan_matmul(part, chip, lnc, pins).instructions / MAX_INSTRUCTIONS


def _cut(problem: MatmulProblem, part: MatmulProblem, excess: float) -> MatmulProblem:
    """`part` with one axis shorter: the batch, else the longer of M and N, and K as the last."""

    def shorter(whole: int, size: int, unit: int) -> int:
        """Down by the excess, or by half if that is less, in pieces that cover `whole` evenly."""
        wanted = max(1, int(size / min(excess, 2)) // unit) * unit
        return ceil_div(whole, ceil_div(whole, wanted) * unit) * unit

    if part.items > 1:
        axis = next(axis for axis, size in enumerate(part.batch) if size > 1)
        size = shorter(problem.batch[axis], part.batch[axis], 1)
        a_batch, b_batch = (
            (*batch[:axis], min(size, batch[axis]), *batch[axis + 1 :])
            for batch in (part.a_batch, part.b_batch)
        )
        return replace(part, a_batch=a_batch, b_batch=b_batch)
    if part.n > max(part.m, BANK):
        return replace(part, n=shorter(problem.n, part.n, BANK))
    if part.m > TILE:
        return replace(part, m=shorter(problem.m, part.m, TILE))
    sums = problem.sum_dtype
    bare = replace(part, out_dtype=sums, scale=None, bias=None, activation=None, residual=None)
    if part.k > TILE:
        return replace(bare, k=shorter(problem.k, part.k, TILE))
    # Only blocks that were pinned very small bring one tile over the limit.
    return replace(part, m=ceil_div(part.m, 2), n=ceil_div(part.n, 2))
