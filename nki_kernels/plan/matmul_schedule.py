"""A plan spelled out for the matmul kernel, which decides nothing."""

import functools
from dataclasses import dataclass

from nki_kernels.chips import Chip
from nki_kernels.plan.matmul import MatmulPlan, layout_of
from nki_kernels.plan.matmul_problem import MatmulProblem


@dataclass(frozen=True)
class Schedule:
    """The fields that `MatmulPlan` and `MatmulProblem` also have mean what they do there."""

    transpose_a: bool
    transpose_b: bool
    a_dtype: str
    """In SBUF, as the tensor engine gets it."""
    b_dtype: str
    sum_dtype: str
    out_dtype: str
    scale: float
    """Used when there is no tensor of scales."""
    activation: str
    """Empty for none."""
    block_items: int
    block_m: int
    block_n: int
    block_k: int
    split_k: int
    divide: str
    core_cut: int
    """Where the second core's share of the divided axis begins."""
    outer: str
    """The axis of the outer loop over blocks, "m" or "n": that of the resident operand."""
    prefetch: int
    a_buffers: int
    b_buffers: int
    out_buffers: int
    store_rows: int
    """The rows of a block that are stored with one instruction."""
    double_row: bool
    paired: bool
    """Whether neighbours in K move as one element, so that the DMA can transpose 8 bits."""
    transpose_engine: str


@functools.lru_cache(maxsize=4096)
def schedule(problem: MatmulProblem, chip: Chip, plan: MatmulPlan, scale: float) -> Schedule:
    """The schedule for a plan that has every field set."""
    layout = layout_of(problem, chip, plan)
    return Schedule(
        transpose_a=problem.transpose_a,
        transpose_b=problem.transpose_b,
        a_dtype=layout.a.dtype,
        b_dtype=layout.b.dtype,
        sum_dtype=problem.sum_dtype,
        out_dtype=problem.out_dtype,
        scale=scale,
        activation=problem.activation or "",
        block_items=layout.block_items,
        block_m=layout.block_m,
        block_n=layout.block_n,
        block_k=layout.block_k,
        split_k=plan.split_k or 1,
        divide=layout.divide,
        core_cut=layout.share.cut,
        outer="n" if layout.resident == "b" else "m",
        prefetch=layout.prefetch,
        a_buffers=int(layout.a.buffers),
        b_buffers=int(layout.b.buffers),
        out_buffers=int(layout.out_buffers),
        store_rows=int(layout.store_rows),
        double_row=layout.double_row,
        paired=layout.paired,
        transpose_engine=layout.transpose_engine,
    )
