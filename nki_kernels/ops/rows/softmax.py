"""`nk.softmax`, and its description."""

from nki_kernels import checks
from nki_kernels.arrays import Array, Spec, with_rank
from nki_kernels.core.axes import row_axes
from nki_kernels.core.op import Call, Case, Op, Planner, Work
from nki_kernels.ops.rows import softmax_plan
from nki_kernels.ops.rows.softmax_backward import SOFTMAX_BACKWARD
from nki_kernels.ops.rows.softmax_plan import MAX_COLUMNS, SoftmaxProblem
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.run import run_on


def softmax(x: Array, *, mesh: Mesh | int | None = None) -> Array:
    """The softmax of `x` over its last axis, computed in float32 and rounded once to x's dtype.

    `x` is bfloat16, float16 or float32, and its rows may be longer than SBUF. An element of -inf
    gets 0, and a row of nothing else gets zeros, as in `attention`. A `mesh` may share "m",
    the rows of each matrix, and "batch".
    """
    x = checks.array("x", x)
    if x.ndim == 0:
        raise ValueError("x has shape (), with no axis to take the softmax over: reshape it")
    columns = x.shape[-1]
    if columns > MAX_COLUMNS:
        raise ValueError(f"x has rows of {columns} elements: pass rows of at most {MAX_COLUMNS}")
    call = Call(SOFTMAX, {"x": with_rank(x, 2)}, {"out": x.dtype.name})
    return run_on(mesh, call)["out"].reshape(x.shape)


SOFTMAX = Op(
    function=softmax,
    operands=lambda arguments: {"x": row_axes(arguments["x"])},
    results=lambda arguments: {"out": row_axes(arguments["x"])},
    mesh=("batch", "m"),
    cuts=[{"m": 1}],
    work=lambda call: Work(0, call.x.dtype.name),
    simplified=lambda call: call.given(x=call.x.reshape(-1, call.x.shape[-1])),
    plans=Planner(SoftmaxProblem.of, softmax_plan.plans),
    launch=softmax_plan.launch,
    schema="(Tensor x) -> Tensor",
    backward=SOFTMAX_BACKWARD,
    cases={
        "short-rows": Case({"x": Spec((200, 300), "bfloat16")}, quick=True),
        "narrow-rows": Case({"x": Spec((2100, 20), "float16")}),
        "longer-than-sbuf": Case({"x": Spec((130, 70000), "float32")}),
        "read-twice": Case({"x": Spec((2, 1_200_000), "float32")}),
    },
)
