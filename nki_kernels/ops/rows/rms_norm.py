"""`nk.rms_norm`, its description, and the rule of thumb that plans it."""

import math
from typing import Any

from nki_kernels import checks
from nki_kernels.arrays import Array, Spec
from nki_kernels.core import costs
from nki_kernels.core.axes import row_axes
from nki_kernels.core.op import Arrays, Call, Case, Op, Priced, Work
from nki_kernels.kernels.rows.records import WIDE_ROW, NormPlan
from nki_kernels.kernels.spans import TILE, ceil_div
from nki_kernels.ops.rows.rms_norm_backward import (
    RMS_NORM_BACKWARD,
    as_matrices,
    norm_arguments,
    norm_operands,
)
from nki_kernels.ops.rows.softmax_plan import MAX_STACK, STEP_ELEMENTS
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.run import run_on


def rms_norm(
    x: Array,
    weight: Array,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    mesh: Mesh | int | None = None,
) -> Array:
    """`x / sqrt(mean(x * x) + eps) * (offset + weight)` over the last axis. Gemma's offset is 1.

    It is computed in float32 and rounded once to x's dtype; `weight` may have another. A `mesh`
    may share "m", the rows of each matrix, and "batch".
    """
    x = checks.array("x", x)
    call = Call(RMS_NORM, norm_arguments(x, weight, eps, offset), {"out": x.dtype.name})
    return run_on(mesh, call)["out"].reshape(x.shape)


def _plan(call: Call) -> Priced:
    chip, lnc, size = current().chip, current().lnc, call.x.dtype.itemsize
    rows, columns = ceil_div(math.prod(call.x.shape[:-1]), lnc), call.x.shape[-1]
    # An element of a step is in four inputs, a result, a square, and the weight and its offset.
    room = int(0.9 * chip.sbuf_bytes) // (5 * size + 8 + call.weight.dtype.itemsize)
    # A folded row costs about as much as 64 columns of a flat step.
    folded = columns > min(room, 64 * rows)
    width, depth = (ceil_div(columns, TILE), rows) if folded else (columns, rows // TILE)
    chunk = columns if width <= room else STEP_ELEMENTS * TILE
    stack = max(1, min(MAX_STACK, STEP_ELEMENTS // width, depth // 2))
    steps = ceil_div(rows, stack) if folded else ceil_div(rows, stack * TILE) + 2
    visits = 1 if chunk == columns else 2 * ceil_div(columns, chunk)
    each = (15 if folded else 8) + 2 * (stack if width >= WIDE_ROW else 1)
    ns = costs.launch_ns(lnc) + costs.dma_ns(chip, lnc, 2 * rows * columns * size)
    plan = NormPlan(call.eps, call.offset, chunk, folded, stack)
    return Priced(plan, ns, steps * visits * each + 4)


def _launch(call: Call, plan: NormPlan) -> Arrays:
    kernel = load("nki_kernels.kernels.rows.rms_norm:rms_norm_kernel")
    return {"out": kernel(call.x, call.weight.reshape(1, -1), plan)}


def _case(rows: int, columns: int, dtype: str, quick: bool = False, **options: Any) -> Case:
    operands = {"x": Spec((rows, columns), dtype), "weight": Spec((columns,), dtype)}
    return Case(operands | options, quick)


RMS_NORM = Op(
    function=rms_norm,
    operands=norm_operands,
    results=lambda arguments: {"out": row_axes(arguments["x"])},
    mesh=("batch", "m"),
    cuts=[{"m": 1}],
    work=lambda call: Work(0, call.x.dtype.name),
    simplified=as_matrices,
    plans=_plan,
    launch=_launch,
    schema="(Tensor x, Tensor weight, float eps=1e-06, float offset=0.0) -> Tensor",
    backward=RMS_NORM_BACKWARD,
    cases={
        "many-rows": _case(300, 600, "bfloat16", quick=True),
        "narrow-rows": _case(2100, 20, "float16"),
        "few-rows": _case(9, 4100, "bfloat16", offset=1.0),
        "read-twice": _case(1, 1_000_000, "float32"),
    },
)
