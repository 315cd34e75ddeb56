"""`nk.grouped_matmul`, and its description."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from nki_kernels import checks
from nki_kernels.arrays import Array, with_rank
from nki_kernels.core.axes import Axes
from nki_kernels.core.op import Arrays, Call, Op, Priced, Reduction, Work
from nki_kernels.core.run import run
from nki_kernels.kernels.grouped.schedule import GroupedSchedule
from nki_kernels.kernels.spans import BANK, TILE
from nki_kernels.ops.grouped import cases
from nki_kernels.ops.grouped.plan import GroupedProblem
from nki_kernels.ops.grouped.product_plan import product_plan
from nki_kernels.ops.grouped.sizes import POSITIONS, check_sizes, rows_in_use, sizes_for_kernel
from nki_kernels.ops.matmul.weights import check_weight, format_of, stored
from nki_kernels.ops.rows.activation_backward import ACTIVATIONS
from nki_kernels.ops.rows.sums import sum_partials
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.run import run_on

_EPILOGUE = ("scale", "bias", "residual", "activation")


def grouped_matmul(
    a: Array,
    b: Array,
    group_sizes: Array,
    *,
    transpose_b: bool = False,
    scale: float | Array | None = None,
    bias: Array | None = None,
    activation: str | None = None,
    residual: Array | None = None,
    out_dtype: Any = None,
    mesh: Mesh | int | None = None,
) -> Array:
    """`activation(scale * (a[rows] @ b[group]) + bias) + residual` for the rows of each group.

    It follows `jax.lax.ragged_dot`. The sizes are data, so one compiled kernel serves them all.
    Rows past the last group give zeros.

    Args:
        a: (rows, K), sorted by group: bfloat16, float16 or float32.
        b: (groups, K, N), or (groups, N, K) with `transpose_b`. Under an `a` of 16 bits it may be
            an `nk.Quantized`, which is fastest in that second layout.
        group_sizes: (groups,) integers, which add up to at most the rows.
        scale: A number, one for each row (rows, 1), or one for each column as the bias.
            With as many rows as groups, (groups, 1) is taken for the rows.
        bias: (groups, N), or (N,) for all groups.
        activation: "relu", "gelu", "gelu_tanh", "silu", "sigmoid" or "tanh".
        residual: (rows, N).
        out_dtype: By default that of `a`.
        mesh: It may share "m", which is the rows, "n", "k" and "experts", which is the groups.
    """
    a = checks.array("a", a)
    b = check_weight("b", b, a, "a")
    transpose_b = checks.flag("transpose_b", transpose_b)
    located = check_sizes(group_sizes, a.shape[0] if a.ndim else 0)
    rows, groups, n = check_shapes(a, b, located["group_sizes"], transpose_b)
    if activation is not None:
        checks.choice("activation", activation, ACTIVATIONS)
    arguments = {"a": a, "b": b, "transpose_b": transpose_b}
    arguments |= located | {
        "scale": _check_scale(scale, rows, groups, n),
        "bias": None if bias is None else _by_group("bias", bias, groups, n),
        "activation": activation,
        "residual": None if residual is None else _check_residual(residual, rows, n),
    }
    dtype = checks.dtype_name(
        "out_dtype", a.dtype if out_dtype is None else out_dtype, checks.FLOATS
    )
    call = Call(GROUPED_MATMUL, arguments, {"out": dtype})
    return run_on(mesh, call)["out"] if groups else call.zeros((rows, n), dtype)


def check_shapes(a: Array, b: Array, sizes: Array, transpose_b: bool) -> tuple[int, int, int]:
    """The rows, the groups and N."""
    checks.rank("a", a, "rows", "K")
    checks.rank("b", b, "groups", *("NK" if transpose_b else "KN"))
    k, n = b.shape[1:][:: -1 if transpose_b else 1]
    if k != a.shape[1]:
        raise ValueError(
            f"a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}, so K is {a.shape[1]} "
            f"in a but {k} in b: make them equal, or set transpose_b if b is (groups, N, K)"
        )
    if tuple(sizes.shape) != (b.shape[0],):
        raise ValueError(
            f"group_sizes has shape {tuple(sizes.shape)} but b has {b.shape[0]} matrices: "
            f"pass a size for each, ({b.shape[0]},)"
        )
    return a.shape[0], b.shape[0], n


def _check_scale(scale: Any, rows: int, groups: int, n: int) -> float | Array | None:
    if not isinstance(scale, list | tuple) and not getattr(scale, "ndim", 0):
        return None if scale is None else checks.number("scale", scale)
    scale = checks.array("scale", scale)
    return scale if tuple(scale.shape) == (rows, 1) else _by_group("scale", scale, groups, n)


def _by_group(name: str, term: Any, groups: int, n: int) -> Array:
    """As (groups, 1, N), where a size may be 1."""
    term = checks.array(name, term)
    checks.broadcastable(name, term, (groups, n))
    count, columns = with_rank(term, 2).shape
    return term.reshape(count, 1, columns)


def _check_residual(residual: Any, rows: int, n: int) -> Array:
    residual = checks.array("residual", residual)
    if tuple(residual.shape) != (rows, n):
        raise ValueError(
            f"residual has shape {tuple(residual.shape)}: give it the result's, {(rows, n)}"
        )
    return residual


def _operands(arguments: Mapping[str, Any]) -> Axes:
    def term(name: str) -> tuple[str | int, ...]:
        shape = tuple(getattr(arguments.get(name), "shape", ()))
        if name == "scale" and shape == (arguments["a"].shape[0], 1):
            return ("m", 1)
        return ("experts", 1, "n") if len(shape) == 3 else ("experts", "n")

    return {
        "a": ("m", "n" if arguments["b"] is None else "k"),
        "b": ("experts", "n", "k") if arguments.get("transpose_b") else ("experts", "k", "n"),
        "group_sizes": ("experts",),
        "scale": term("scale"),
        "bias": term("bias"),
        "residual": ("m", "n"),
    }


def _partial(call: Call, results: Collection[str]) -> Call:
    return call.given(**dict.fromkeys(_EPILOGUE)).giving(out="float32")


def _merge(call: Call, terms: dict[str, list[Array]]) -> Arrays:
    """The epilogue has to know the groups, so it is the kernel's own, without the product."""
    if all(call.arguments[name] is None for name in _EPILOGUE):
        return {"out": sum_partials(terms["out"], out_dtype=call.dtypes["out"])}
    return run(call.given(a=sum_partials(terms["out"]), b=None))


def _work(call: Call) -> Work:
    (rows, groups), k, n = rows_in_use(call), call.sizes["k"], call.sizes["n"]
    weights = call.b.nbytes * groups // call.sizes["experts"]
    others = sum(t.nbytes for name, t in (call.operands | call.results).items() if name != "b")
    return Work(2 * rows * k * n, call.a.dtype.name, weights + others)


def _simplified(call: Call) -> Call:
    if call.sizes["k"]:
        return call
    # A kernel takes no empty tensor. What is left is the epilogue of sums that are zero.
    return call.given(a=call.zeros(call.results["out"].shape, "float32"), b=None)


def _plan(call: Call) -> Priced:
    settings, sizes = current(), (call.sizes[axis] for axis in ("m", "experts", "k", "n"))
    rows, groups, k, n = sizes
    dtypes = call.a.dtype.name, call.dtypes["out"]
    wide = call.residual is not None or call.b is None
    problem = GroupedProblem(rows, groups, k, n, *dtypes, call.transpose_b, wide, format_of(call.b))
    return product_plan(problem, settings.chip, settings.lnc, settings.max_instructions)


def _launch(call: Call, plan: GroupedSchedule) -> Arrays:
    factor, scales = (call.scale, None) if isinstance(call.scale, float) else (1.0, call.scale)
    schedule = replace(plan, factor=factor, activation=call.activation)
    kernel = load("nki_kernels.kernels.grouped.product:grouped_matmul_kernel")
    operands = call.a, *stored(call.b), sizes_for_kernel(call)
    return {"out": kernel(*operands, scales, call.bias, call.residual, call.origin, schedule)}


GROUPED_MATMUL = Op(
    function=grouped_matmul,
    operands=_operands,
    results=lambda arguments: {"out": ("m", "n")},
    reduction=Reduction(_partial, _merge, deferred=_EPILOGUE),
    positions=POSITIONS,
    mesh=("m", "n", "k", "experts"),
    cuts=[{"n": BANK}, {"k": TILE}, {"m": TILE}, {"experts": 1}],
    stacked="experts",
    work=_work,
    simplified=_simplified,
    plans=_plan,
    launch=_launch,
    schema=(
        "(Tensor a, Tensor b, Tensor group_sizes, Tensor? bias=None, ScalarType? out_dtype=None, "
        "bool transpose_b=False, str? activation=None) -> Tensor"
    ),
    autocast=True,
    weights=("b",),
    cases=cases.PRODUCT,
)
