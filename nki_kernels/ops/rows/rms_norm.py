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

STEPS = 16
"""Of a core: with fewer, filling and draining the pipeline shows."""


def rms_norm(
    x: Array,
    weight: Array,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    residual: Array | None = None,
    mesh: Mesh | int | None = None,
) -> Array:
    """`x / sqrt(mean(x * x) + eps) * (offset + weight)` over the last axis. Gemma's offset is 1.

    A `residual` of x's shape is added to that. It is all computed in float32 and rounded once to
    x's dtype; the others may have another. A `mesh` may share "m", the rows, and "batch".
    """
    x = checks.array("x", x)
    arguments = norm_arguments(x, weight, eps, offset, residual=residual)
    return run_on(mesh, Call(RMS_NORM, arguments, {"out": x.dtype.name}))["out"].reshape(x.shape)


def _plan(call: Call) -> Priced:
    chip, lnc, size = current().chip, current().lnc, call.x.dtype.itemsize
    rows, columns = ceil_div(math.prod(call.x.shape[:-1]), lnc), call.x.shape[-1]
    # An element of a step is in four inputs, a result, a square, a product, and the weight and
    # its offset. A residual adds two more inputs.
    added = 0 if call.residual is None else call.residual.dtype.itemsize
    element = 5 * size + 12 + call.weight.dtype.itemsize + 2 * added
    room, parts = int(0.9 * chip.sbuf_bytes) // element, _parts(rows, columns)
    ns = costs.launch_ns(lnc) + costs.dma_ns(chip, lnc, rows * columns * (2 * size + added))
    if parts > 1 and rows * parts >= TILE and columns // parts <= room:
        plan = NormPlan(call.eps, call.offset, columns, parts=parts)
        return Priced(plan, ns, ceil_div(rows * parts, TILE) * (7 + 2 * parts.bit_length()) + 2)
    # A folded row costs about as much as 64 columns of a flat step.
    folded = columns > min(room, 64 * rows)
    width, depth = (ceil_div(columns, TILE), rows) if folded else (columns, rows // TILE)
    chunk = columns if width <= room else STEP_ELEMENTS * TILE
    stack = max(1, min(MAX_STACK, STEP_ELEMENTS // width, depth // 2))
    steps = ceil_div(rows, stack) if folded else ceil_div(rows, stack * TILE) + 2
    visits = 1 if chunk == columns else 2 * ceil_div(columns, chunk)
    each = (16 if folded else 9) + 2 * (stack if width >= WIDE_ROW else 1) + 4 * bool(added)
    plan = NormPlan(call.eps, call.offset, chunk, folded, stack)
    return Priced(plan, ns, steps * visits * each + 4)


def _parts(rows: int, columns: int) -> int:
    """The fewest that give a core enough steps, while a part still makes a long transfer."""
    parts = 1
    while parts < 32 and columns % (2 * parts) == 0:
        width, partitions = columns // parts, rows * parts
        fills_partitions = partitions < TILE and width >= 512
        fills_pipeline = partitions < STEPS * TILE and width >= 2048
        if not (fills_partitions or fills_pipeline or width > 4096):
            break
        parts *= 2
    return parts


def _launch(call: Call, plan: NormPlan) -> Arrays:
    kernel = load("nki_kernels.kernels.rows.rms_norm:rms_norm_kernel")
    return {"out": kernel(call.x, call.weight.reshape(1, -1), call.residual, plan)}


def _case(rows: int, columns: int, dtype: str, quick: bool = False, **options: Any) -> Case:
    operands = {"x": Spec((rows, columns), dtype), "weight": Spec((columns,), dtype)}
    return Case(operands | options, quick)


RMS_NORM = Op(
    function=rms_norm,
    operands=lambda arguments: norm_operands(arguments, "residual"),
    results=lambda arguments: {"out": row_axes(arguments["x"])},
    mesh=("batch", "m"),
    cuts=[{"m": 1}],
    work=lambda call: Work(0, call.x.dtype.name),
    simplified=as_matrices,
    plans=_plan,
    launch=_launch,
    schema="(Tensor x, Tensor weight, float eps=1e-06, float offset=0.0, Tensor? residual=None) "
    "-> Tensor",
    backward=RMS_NORM_BACKWARD,
    cases={
        "many-rows": _case(300, 600, "bfloat16", quick=True),
        "narrow-rows": _case(2100, 20, "float16"),
        "few-rows": _case(9, 4101, "bfloat16", offset=1.0),
        "rows-in-parts": _case(70, 4096, "bfloat16", residual=Spec((70, 4096), "bfloat16")),
        "read-twice": _case(1, 1_000_000, "float32"),
    },
)
