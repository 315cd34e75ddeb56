"""A plan spelled out for its kernel, which decides nothing."""

import functools
from dataclasses import asdict, fields
from typing import Any

import numpy as np

from nki_kernels.chips import Chip
from nki_kernels.core.op import Arrays, Call
from nki_kernels.kernels.matmul.schedule import Schedule, Stream, Strips
from nki_kernels.ops.matmul.layout import Layout, Share
from nki_kernels.ops.matmul.plan import MatmulPlan
from nki_kernels.ops.matmul.problem import MatmulProblem
from nki_kernels.ops.matmul.weights import stored
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current


def launch(call: Call, plan: MatmulPlan) -> Arrays:
    factor, scales = (call.scale, None) if isinstance(call.scale, float) else (1.0, call.scale)
    record = schedule(call.problem, current().chip, plan, factor)
    kernel = load("nki_kernels.kernels.matmul.kernel:matmul_kernel")
    b, b_scales = stored(call.b)
    return {"out": kernel(call.a, b, scales, call.bias, call.residual, record, b_scales)}


@functools.lru_cache(maxsize=4096)
def schedule(problem: MatmulProblem, chip: Chip, plan: MatmulPlan, scale: float) -> Schedule:
    """The schedule for a plan that has every field set."""
    layout = layout_of(problem, chip, plan)
    return Schedule(
        a=_with_ints(Stream, layout.a),
        b=_with_ints(Stream, layout.b),
        out=_with_ints(Strips, layout.out),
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


def layout_of(problem: MatmulProblem, chip: Chip, plan: MatmulPlan) -> Layout:
    chosen = asdict(plan)
    share = Share.of(problem, chosen["divide"], chosen.pop("split_k"))
    return Layout(problem, chip, share, stacked=plan.block_items != 1, **chosen)


def _with_ints(kind: Any, record: Any) -> Any:
    """A layout's sizes are numpy's numbers, which a kernel can't take."""
    return kind(**{f.name: np.asarray(getattr(record, f.name)).item() for f in fields(kind)})
