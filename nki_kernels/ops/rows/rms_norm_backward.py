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
from nki_kernels.kernels.rows.records import NormPlan
from nki_kernels.kernels.spans import BANK, ceil_div
from nki_kernels.ops.rows.sums import SUM, sum_partials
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
    mesh: Mesh | int | None = None,
) -> tuple[Array, Array]:
    """The gradients of `x` and `weight`, in their dtypes, from that of `rms_norm`'s result."""
    x, d_out = checks.array("x", x), checks.array("d_out", d_out)
    arguments = norm_arguments(x, weight, eps, offset)
    checks.same_dtype(x=x, d_out=d_out)
    if d_out.shape != x.shape:
        raise ValueError(f"d_out has shape {d_out.shape}: give it the shape of x, {x.shape}")
    dtypes = {"dx": x.dtype.name, "dweight": arguments["weight"].dtype.name}
    made = run_on(mesh, Call(RMS_NORM_BACKWARD, arguments | {"d_out": with_rank(d_out, 2)}, dtypes))
    return made["dx"].reshape(x.shape), made["dweight"]


def norm_arguments(x: Array, weight: Array, eps: float, offset: float) -> dict[str, Any]:
    """Checked, for an `x` that is known to be an array."""
    weight, eps = checks.array("weight", weight), checks.number("eps", eps)
    if x.ndim == 0:
        raise ValueError("x has shape (), with no axis to normalize over: reshape it")
    columns = x.shape[-1]
    if tuple(weight.shape) != (columns,):
        raise ValueError(
            f"weight has shape {weight.shape}: for x of shape {x.shape} it must be ({columns},)"
        )
    if columns > MAX_COLUMNS:
        raise ValueError(f"x has rows of {columns} elements: pass rows of at most {MAX_COLUMNS}")
    if eps < 0:
        raise ValueError(f"eps={eps} is negative: pass a small positive number, such as 1e-6")
    offset = checks.number("offset", offset)
    return {"x": with_rank(x, 2), "weight": weight, "eps": eps, "offset": offset}


def norm_operands(arguments: Mapping[str, Any]) -> Axes:
    return {"x": row_axes(arguments["x"]), "weight": ("columns",)}


def as_matrices(call: Call) -> Call:
    shape = (math.prod(call.x.shape[:-1]), call.x.shape[-1])
    return call.given(
        **{n: getattr(call, n).reshape(shape) for n in call.operands if n != "weight"}
    )


def _plan(call: Call) -> Priced:
    *leading, columns = call.x.shape
    chip, lnc, blocks = current().chip, current().lnc, ceil_div(columns, WIDTH)
    tiles = ceil_div(math.prod(leading), lnc * PARTITIONS)
    ns = 2 * costs.launch_ns(lnc) + costs.vector_ns(chip, 7 * tiles * columns, 14 * tiles * blocks)
    instructions = tiles * (17 * blocks + 6) + 5 * blocks + 4 * ceil_div(columns, BANK)
    return Priced(NormPlan(call.eps, call.offset, WIDTH), ns, instructions if tiles else 0)


def _launch(call: Call, plan: NormPlan) -> Arrays:
    if not call.x.size:
        return {}
    kernel = load("nki_kernels.kernels.rows.rms_norm_backward:rms_norm_backward_kernel")
    dx, of_cores = kernel(call.x, call.weight.reshape(1, -1), call.d_out, plan)
    terms = [of_cores[core] for core in range(of_cores.shape[0])]
    return {"dx": dx, "dweight": sum_partials(terms, out_dtype=call.dtypes["dweight"])}


_ROWS = Spec((260, 2100), "bfloat16")

RMS_NORM_BACKWARD = Op(
    function=rms_norm_backward,
    operands=lambda arguments: {**norm_operands(arguments), "d_out": row_axes(arguments["x"])},
    results=lambda arguments: {"dx": row_axes(arguments["x"]), "dweight": ("columns",)},
    mesh=("batch", "m"),
    cuts=[{"m": PARTITIONS}],
    longest={"m": 2**16},  # Every row keeps its sums on chip between the passes.
    reduction=SUM,
    work=lambda call: Work(0, call.x.dtype.name),
    simplified=as_matrices,
    plans=_plan,
    launch=_launch,
    schema="(Tensor x, Tensor weight, Tensor d_out, float eps=1e-06, float offset=0.0) "
    "-> (Tensor, Tensor)",
    cases={
        "two-blocks": Case(
            {"x": _ROWS, "weight": Spec((2100,), "bfloat16"), "d_out": _ROWS, "offset": 1.0},
            quick=True,
        )
    },
)
