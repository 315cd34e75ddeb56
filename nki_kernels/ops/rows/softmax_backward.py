"""The gradient through `nk.softmax`, and its description."""

from nki_kernels import checks
from nki_kernels.arrays import Array, Spec
from nki_kernels.chips import PARTITIONS
from nki_kernels.core import costs
from nki_kernels.core.axes import row_axes
from nki_kernels.core.op import Arrays, Call, Case, Op, Priced, Work
from nki_kernels.kernels.spans import ceil_div
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.run import run_on

WIDTH = 4096
"""The columns of a block: long transfers, and room in SBUF to load the next block meanwhile."""


def softmax_backward(out: Array, d_out: Array, *, mesh: Mesh | int | None = None) -> Array:
    """The gradient of x, from `out = softmax(x)` and its gradient, of the same shape and dtype."""
    out, d_out = checks.array("out", out), checks.array("d_out", d_out)
    checks.same_dtype(out=out, d_out=d_out)
    if out.shape != d_out.shape or out.ndim == 0:
        raise ValueError(f"out has shape {out.shape} and d_out {d_out.shape}: pass equal rows")
    call = Call(SOFTMAX_BACKWARD, {"out": out, "d_out": d_out}, {"dx": out.dtype.name})
    return run_on(mesh, call)["dx"]


def _as_matrices(call: Call) -> Call:
    shape = (-1, call.sizes["columns"])
    return call.given(out=call.out.reshape(shape), d_out=call.d_out.reshape(shape))


def _plan(call: Call) -> Priced:
    (rows, columns), chip, lnc = call.out.shape, current().chip, current().lnc
    blocks = ceil_div(rows, lnc * PARTITIONS) * ceil_div(columns, WIDTH)
    ns = costs.vector_ns(chip, 3 * blocks * min(columns, WIDTH), 4 * blocks)
    return Priced(WIDTH, costs.launch_ns(lnc) + ns, instructions=9 * blocks)


def _launch(call: Call, width: int) -> Arrays:
    kernel = load("nki_kernels.kernels.rows.softmax_backward:softmax_backward_kernel")
    return {"dx": kernel(call.out, call.d_out, width)}


_ROWS = Spec((130, 5000), "bfloat16")

SOFTMAX_BACKWARD = Op(
    function=softmax_backward,
    operands=lambda arguments: dict.fromkeys(("out", "d_out"), row_axes(arguments["out"])),
    results=lambda arguments: {"dx": row_axes(arguments["out"])},
    mesh=("batch", "m"),
    cuts=[{"m": PARTITIONS}],
    work=lambda call: Work(0, call.out.dtype.name),
    simplified=_as_matrices,
    plans=_plan,
    launch=_launch,
    schema="(Tensor out, Tensor d_out) -> Tensor",
    cases={"two-blocks": Case({"out": _ROWS, "d_out": _ROWS}, quick=True)},
)
