"""`nk.grouped_outer`, the gradient of a grouped matmul's weights, and its description."""

from typing import Any

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.core.op import Arrays, Call, Op, Priced, Work
from nki_kernels.kernels.grouped.schedule import OuterSchedule
from nki_kernels.kernels.spans import BANK, TILE
from nki_kernels.ops.grouped import cases
from nki_kernels.ops.grouped.plan import GroupedProblem, outer_plan
from nki_kernels.ops.grouped.sizes import POSITIONS, check_sizes, rows_in_use, sizes_for_kernel
from nki_kernels.ops.rows.sums import SUM
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.run import run_on


def grouped_outer(
    left: Array,
    right: Array,
    group_sizes: Array,
    *,
    out_dtype: Any = None,
    mesh: Mesh | int | None = None,
) -> Array:
    """`left[rows].T @ right[rows]` for the rows of each group: (groups, K, N).

    `left` is (rows, K) and `right` (rows, N). The rest is as in `grouped_matmul`, whose `b` has
    the gradient `grouped_outer(a, d_out, group_sizes)`. A group without rows gives exactly 0.
    """
    left, right = checks.array("left", left), checks.array("right", right)
    checks.same_dtype(left=left, right=right)
    check_sides(left, right)
    arguments = {"left": left, "right": right} | check_sizes(group_sizes, left.shape[0])
    dtype = left.dtype if out_dtype is None else out_dtype
    dtype = checks.dtype_name("out_dtype", dtype, checks.FLOATS)
    call = Call(GROUPED_OUTER, arguments, {"out": dtype})
    if left.shape[0] == 0:
        return call.zeros(call.results["out"].shape, dtype)
    return run_on(mesh, call)["out"]


def check_sides(left: Array, right: Array) -> None:
    checks.rank("left", left, "rows", "K")
    checks.rank("right", right, "rows", "N")
    if left.shape[0] != right.shape[0]:
        raise ValueError(
            f"left has shape {tuple(left.shape)} and right {tuple(right.shape)}: "
            "give them the same rows"
        )


def _work(call: Call) -> Work:
    return Work(2 * rows_in_use(call)[0] * call.sizes["k"] * call.sizes["n"], call.left.dtype.name)


def _plan(call: Call) -> Priced:
    settings, (rows, k), n = current(), call.left.shape, call.right.shape[1]
    dtypes = call.left.dtype.name, call.dtypes["out"]
    problem = GroupedProblem(rows, call.sizes["experts"], k, n, *dtypes)
    return outer_plan(problem, settings.chip, settings.lnc, settings.max_instructions)


def _launch(call: Call, plan: OuterSchedule) -> Arrays:
    kernel = load("nki_kernels.kernels.grouped.outer:grouped_outer_kernel")
    return {"out": kernel(call.left, call.right, sizes_for_kernel(call), call.origin, plan)}


GROUPED_OUTER = Op(
    function=grouped_outer,
    operands=lambda arguments: {
        "left": ("m", "k"),
        "right": ("m", "n"),
        "group_sizes": ("experts",),
    },
    results=lambda arguments: {"out": ("experts", "k", "n")},
    reduction=SUM,
    positions=POSITIONS,
    mesh=("m", "n", "k", "experts"),
    cuts=[{"k": TILE, "n": BANK}, {"experts": 1}, {"m": TILE}],
    stacked="experts",
    work=_work,
    plans=_plan,
    launch=_launch,
    schema="(Tensor left, Tensor right, Tensor group_sizes, ScalarType? out_dtype=None) -> Tensor",
    autocast=True,
    cases=cases.OUTER,
)
