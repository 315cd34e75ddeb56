"""`nk.matmul`, and its description."""

import itertools
import math
from collections.abc import Collection, Mapping
from typing import Any

from nki_kernels.arrays import Array
from nki_kernels.chips import PARTITIONS, PSUM_BANK_COLUMNS
from nki_kernels.core.axes import Axes, batch_axes
from nki_kernels.core.op import Arrays, Call, Op, Planner, Reduction, Work
from nki_kernels.core.plans import plan_for
from nki_kernels.core.run import run
from nki_kernels.core.split import typical_launch
from nki_kernels.ops.matmul import cases, schedule
from nki_kernels.ops.matmul.arguments import TERMS, check_matmul
from nki_kernels.ops.matmul.plan import MatmulPlan, plans
from nki_kernels.ops.matmul.problem import MatmulProblem, sum_dtype
from nki_kernels.ops.rows.sums import sum_partials
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.run import call_of, run_on

_EPILOGUE = (*TERMS, "activation")


def matmul(
    a: Array,
    b: Array,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    scale: float | Array | None = None,
    bias: float | Array | None = None,
    activation: str | None = None,
    residual: Array | None = None,
    out_dtype: Any = None,
    compute_dtype: Any = None,
    split_k: int | None = None,
    plan: MatmulPlan | dict[str, Any] | None = None,
    mesh: Mesh | int | None = None,
) -> Array:
    """`activation(scale * (a @ b) + bias) + residual`, summed in float32 and rounded once.

    Leading dimensions broadcast, and vectors and empty dimensions work, as in `numpy.matmul`.

    Args:
        a: (..., M, K), or (..., K, M) with `transpose_a`. A float of 8, 16 or 32 bits, or int8.
        b: (..., K, N), or (..., N, K) with `transpose_b`, as `nn.Linear` keeps its weight.
            Under an `a` of 16 bits it may be an `nk.Quantized`, which is fastest as such a weight.
        scale: A number, one for each row (M, 1), or one for each column (1, N).
        bias: One for each column, (N,), or anything else that broadcasts to the result.
        activation: "relu", "gelu", "gelu_tanh", "silu", "sigmoid" or "tanh".
        residual: (..., M, N), or anything else that broadcasts to the result.
        out_dtype: By default the inputs' dtype, but bfloat16 for fp8. For int8 it is int32, or
            float32 with a scale, a float bias or residual, or an activation other than "relu".
        compute_dtype: "bfloat16", "float16" or "tfloat32", to multiply float32 inputs as that.
        split_k: The parts that K is divided into. By default the planner decides.
        plan: An `nk.MatmulPlan` with the fields to pin, or a dict of them.
        mesh: An `nk.Mesh`, or a number of devices, to shard the work over.
    """
    arguments, dtype, pins, shape = check_matmul(current().chip, locals())
    return run_on(mesh, Call(MATMUL, arguments, {"out": dtype}, pins))["out"].reshape(shape)


def product(a: Array, b: Array, out_dtype: str, **options: Any) -> Array:
    """A matmul within an op that has already counted its work."""
    given = {"a": a, "b": b, "out_dtype": out_dtype} | options
    arguments, dtype, pins, _ = check_matmul(current().chip, given)
    return run(Call(MATMUL, arguments, {"out": dtype}, pins))["out"]


def matmul_plan(a: Array, b: Array, **options: Any) -> MatmulPlan | None:
    """The plan that `matmul(a, b, **options)` runs with on one device. An empty result has none."""
    call = call_of(matmul, a, b, **options)
    return plan_for(typical_launch(call)[0]) if call and call.has_results else None


def _operands(arguments: Mapping[str, Any]) -> Axes:
    batch = batch_axes(arguments["a"], arguments["b"])
    a_axes = ("k", "m") if arguments.get("transpose_a") else ("m", "k")
    b_axes = ("n", "k") if arguments.get("transpose_b") else ("k", "n")
    terms = dict.fromkeys(TERMS, (*batch, "m", "n"))
    return {"a": (*batch, *a_axes), "b": (*batch, *b_axes), **terms}


def _partial(call: Call, results: Collection[str]) -> Call:
    sums = sum_dtype(call.a.dtype.name, call.dtypes["out"], call.sizes["k"])
    return call.given(**dict.fromkeys(_EPILOGUE)).giving(out=sums)


def _merge(call: Call, terms: dict[str, list[Array]]) -> Arrays:
    epilogue = {name: call.arguments[name] for name in _EPILOGUE}
    return {"out": sum_partials(terms["out"], out_dtype=call.dtypes["out"], **epilogue)}


def _work(call: Call) -> Work:
    return Work(2 * math.prod(call.sizes.values()), call.problem.rate_dtype(current().chip))


def _simplified(call: Call) -> Call:
    if call.sizes["k"] == 0:
        # A kernel takes no empty tensor. A sum of no products is a sum of one product of zeros.
        shapes = (tuple(n or 1 for n in x.shape) for x in (call.a, call.b))
        a, b = map(call.zeros, shapes, (call.problem.a_dtype, call.problem.b_dtype))
        call = call.given(a=a, b=b)
    return _batch_as_rows(_merged_batch(call))


def _merged_batch(call: Call) -> Call:
    """Merge neighbouring batch axes along which the same arrays broadcast. One always stays."""
    arrays = {name: call.arguments[name] for name in call.operands}
    axes = [axis for axis, size in enumerate(call.results["out"].shape[:-2]) if size > 1]
    runs = itertools.groupby(axes, lambda axis: [x.shape[axis] > 1 for x in arrays.values()])
    groups = [list(group) for _, group in runs] or [[]]

    def merged(array: Array) -> Array:
        batch = (math.prod(array.shape[axis] for axis in group) for group in groups)
        return array.reshape(*batch, *array.shape[-2:])

    return call.given(**{name: merged(array) for name, array in arrays.items()})


def _batch_as_rows(call: Call) -> Call:
    """Matrices of `a` that share a `b` are the rows of a taller one, which fills tiles better."""
    items, m, _ = call.results["out"].shape[-3:]
    varying = [
        name for name, x in call.operands.items() if name != "b" and x.shape[-3:-1] != (1, 1)
    ]
    stacked = {name: call.arguments[name] for name in varying}
    are_whole = all(x.shape[-3:-1] == (items, m) for x in stacked.values())
    if call.transpose_a or call.b.shape[-3] > 1 or not are_whole:
        return call
    rows = {n: x.reshape(*x.shape[:-3], 1, items * m, x.shape[-1]) for n, x in stacked.items()}
    return call.given(**rows)


MATMUL = Op(
    function=matmul,
    operands=_operands,
    results=lambda arguments: {"out": _operands(arguments)["residual"]},
    reduction=Reduction(_partial, _merge, deferred=_EPILOGUE),
    mesh=("batch", "m", "n", "k"),
    cuts=[
        {"batch": 1},
        {"m": PARTITIONS, "n": PSUM_BANK_COLUMNS},
        {"k": PARTITIONS},
        {"m": 1, "n": 1},  # Only blocks that were pinned very small bring one tile over the limit.
    ],
    work=_work,
    simplified=_simplified,
    plans=Planner(MatmulProblem.of, plans),
    launch=schedule.launch,
    schema=(
        "(Tensor a, Tensor b, Tensor? bias=None, ScalarType? out_dtype=None, "
        "bool transpose_a=False, bool transpose_b=False, str? activation=None, "
        "Tensor? residual=None) -> Tensor"
    ),
    autocast=True,
    weights=("b",),
    cases=cases.MATMUL,
)
