"""The gradients through `nk.rms_norm`, their description, and the checks that the two share."""

import math
from collections.abc import Mapping
from typing import Any

from nki_kernels import checks
from nki_kernels.arrays import Array, Spec, with_rank
from nki_kernels.chips import PARTITIONS
from nki_kernels.core import costs
from nki_kernels.core.axes import Axes, row_axes
from nki_kernels.core.op import Arrays, Call, Case, Op, Priced, Work
from nki_kernels.kernels.rows.records import NormBackwardPlan
from nki_kernels.kernels.spans import BANK, ceil_div
from nki_kernels.ops.rows.sums import SUM
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.run import run_on

MAX_COLUMNS = 2**22
WIDTH = 2048
"""The columns of a block: long transfers, and room in SBUF to load the next block meanwhile."""


def rms_norm_backward(
    x: Array,
    weight: Array,
    d_out: Array,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    d_residual: Array | None = None,
    mesh: Mesh | int | None = None,
) -> tuple[Array, Array]:
    """The gradients of `x` and `weight`, in their dtypes, from that of `rms_norm`'s result.

    `d_residual` is added to that of x. It is the gradient that reaches x around the norm.
    """
    x, d_out = checks.array("x", x), checks.array("d_out", d_out)
    checks.same_dtype(x=x, d_out=d_out)
    arguments = norm_arguments(x, weight, eps, offset, d_out=d_out, d_residual=d_residual)
    dtypes = {"dx": x.dtype.name, "dweight": arguments["weight"].dtype.name}
    made = run_on(mesh, Call(RMS_NORM_BACKWARD, arguments, dtypes))
    return made["dx"].reshape(x.shape), made["dweight"]


def norm_arguments(
    x: Array, weight: Array, eps: float, offset: float, **like_x: Array | None
) -> dict[str, Any]:
    """Checked, for an `x` that is known to be an array."""
    weight, eps = checks.array("weight", weight), checks.eps(eps)
    if x.ndim == 0:
        raise ValueError("x has shape (), with no axis to normalize over: reshape it")
    columns = x.shape[-1]
    if tuple(weight.shape) != (columns,):
        raise ValueError(
            f"weight has shape {weight.shape}: for x of shape {x.shape} it must be ({columns},)"
        )
    if columns > MAX_COLUMNS:
        raise ValueError(f"x has rows of {columns} elements: pass rows of at most {MAX_COLUMNS}")
    options = {"eps": eps, "offset": checks.number("offset", offset)}
    others = {name: _like(x, name, array) for name, array in like_x.items()}
    return {"x": with_rank(x, 2), "weight": weight} | others | options


def _like(x: Array, name: str, array: Array | None) -> Array | None:
    if array is None:
        return None
    if (array := checks.array(name, array)).shape != x.shape:
        raise ValueError(f"{name} has shape {array.shape}: give it the shape of x, {x.shape}")
    return with_rank(array, 2)


def norm_operands(arguments: Mapping[str, Any], *like_x: str) -> Axes:
    return dict.fromkeys(("x", *like_x), row_axes(arguments["x"])) | {"weight": ("columns",)}


def as_matrices(call: Call) -> Call:
    shape = (math.prod(call.x.shape[:-1]), call.x.shape[-1])
    return call.given(
        **{n: getattr(call, n).reshape(shape) for n in call.operands if n != "weight"}
    )


def _plan(call: Call) -> Priced:
    *leading, columns = call.x.shape
    chip, lnc, size = current().chip, current().lnc, call.x.dtype.itemsize
    tiles, blocks = ceil_div(math.prod(leading), lnc * PARTITIONS), ceil_div(columns, WIDTH)
    stack = max(1, min(16, tiles // 4)) if columns <= PARTITIONS else 1
    # A column is in the inputs of three steps, the products of two, and the weight.
    resident = columns * (6 * size + 8 + 4) + WIDTH * 24 <= chip.sbuf_bytes
    plan = NormBackwardPlan(call.eps, call.offset, call.dtypes["dweight"], WIDTH, stack, resident)
    ns = costs.launch_ns(lnc) + costs.dma_ns(chip, lnc, 3 * tiles * PARTITIONS * columns * size)
    steps = ceil_div(tiles, stack) + 2 * (stack > 1)
    each = steps * ((12 if resident else 19) * blocks + 6)
    each += tiles * (3 * blocks + ceil_div(columns, PARTITIONS)) + 2 * blocks
    return Priced(plan, ns, each + 6 * ceil_div(columns, PARTITIONS * BANK) if tiles else 0)


def _launch(call: Call, plan: NormBackwardPlan) -> Arrays:
    if not call.x.size:
        return {}
    kernel = load("nki_kernels.kernels.rows.rms_norm_backward:rms_norm_backward_kernel")
    dx, dweight = kernel(call.x, call.weight.reshape(1, -1), call.d_out, call.d_residual, plan)
    return {"dx": dx, "dweight": dweight}


def _case(rows: int, columns: int, quick: bool = False, **options: Any) -> Case:
    x, weight = Spec((rows, columns), "bfloat16"), Spec((columns,), "bfloat16")
    return Case({"x": x, "weight": weight, "d_out": x} | options, quick)


RMS_NORM_BACKWARD = Op(
    function=rms_norm_backward,
    operands=lambda arguments: norm_operands(arguments, "d_out", "d_residual"),
    results=lambda arguments: {"dx": row_axes(arguments["x"]), "dweight": ("columns",)},
    mesh=("batch", "m"),
    cuts=[{"m": PARTITIONS}],
    reduction=SUM,
    work=lambda call: Work(0, call.x.dtype.name),
    simplified=as_matrices,
    plans=_plan,
    launch=_launch,
    schema="(Tensor x, Tensor weight, Tensor d_out, float eps=1e-06, float offset=0.0, "
    "Tensor? d_residual=None) -> (Tensor, Tensor)",
    cases={
        "two-blocks": _case(260, 2100, quick=True, offset=1.0),
        "narrow-rows": _case(2100, 100, d_residual=Spec((2100, 100), "bfloat16")),
        "read-twice": _case(3, 20_000),
    },
)
