"""`nk.matmul_chain`, and its description."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array, with_rank
from nki_kernels.chips import PARTITIONS
from nki_kernels.core.axes import Axes, batch_axes
from nki_kernels.core.op import Call, Op, Planner, Work
from nki_kernels.ops.matmul import cases, chain_plan
from nki_kernels.ops.matmul.chain_plan import MAX_SIZE, ChainProblem
from nki_kernels.ops.rows.activation_backward import ACTIVATIONS
from nki_kernels.ops.rows.sums import SUM
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.run import run_on


def matmul_chain(
    a: Array, b0: Array, b1: Array, *, activation: str | None = None, mesh: Mesh | int | None = None
) -> Array:
    """`activation(a @ b0) @ b1` in one kernel: the middle never goes to HBM.

    `a` is (M, K), `b0` (K, H) and `b1` (H, N), all bfloat16, float16 or float32. Leading
    dimensions broadcast, and `a` may be a vector, as in `numpy.matmul`. Sums are float32, and the
    middle is rounded to the inputs' dtype after the activation, just as by two calls of `matmul`.
    A `mesh` may share "batch", "m", "n" and "hidden", which is H.
    """
    a, b0, b1 = checks.array("a", a), checks.array("b0", b0), checks.array("b1", b1)
    checks.same_dtype(a=a, b0=b0, b1=b1)
    if activation is not None:
        checks.choice("activation", activation, ACTIVATIONS)
    batch = _check_shapes(a, b0, b1)
    arguments = {n: with_rank(x, len(batch) + 2) for n, x in {"a": a, "b0": b0, "b1": b1}.items()}
    call = Call(MATMUL_CHAIN, arguments | {"activation": activation}, {"out": a.dtype.name})
    shape = (*batch, *a.shape[-2:-1], b1.shape[-1])
    if b1.shape[-2] == 0:
        return call.zeros(shape, a.dtype)
    return run_on(mesh, call)["out"].reshape(shape)


def _check_shapes(a: Array, b0: Array, b1: Array) -> tuple[int, ...]:
    """The leading dimensions of the result."""
    for name, x, least, axes in (("a", a, 1, "M, K"), ("b0", b0, 2, "K, H"), ("b1", b1, 2, "H, N")):
        if x.ndim < least:
            raise ValueError(f"{name} has shape {x.shape}: reshape it to ({axes})")
    for left, x, right, y in (("a", a, "b0", b0), ("b0", b0, "b1", b1)):
        if x.shape[-1] != y.shape[-2]:
            raise ValueError(
                f"{left} has shape {x.shape} and {right} {y.shape}: "
                f"give {right} a row for each of {left}'s {x.shape[-1]} columns"
            )
    try:
        return np.broadcast_shapes(a.shape[:-2], b0.shape[:-2], b1.shape[:-2])
    except ValueError:
        raise ValueError(
            f"a, b0 and b1 have shapes {a.shape}, {b0.shape} and {b1.shape}: "
            "give them leading dimensions that broadcast"
        ) from None


def _operands(arguments: Mapping[str, Any]) -> Axes:
    batch = batch_axes(arguments["a"], arguments["b0"], arguments["b1"])
    return {"a": (*batch, "m", "k"), "b0": (*batch, "k", "hidden"), "b1": (*batch, "hidden", "n")}


def _results(arguments: Mapping[str, Any]) -> Axes:
    *batch, m, _ = _operands(arguments)["a"]
    return {"out": (*batch, m, "n") if arguments["a"].ndim > 1 else (*batch, "n")}


def _work(call: Call) -> Work:
    p = call.problem
    return Work(2 * p.items * p.m * p.h * (p.k + p.n), p.dtype)


def _simplified(call: Call) -> Call:
    for name, x in call.operands.items():
        if x.shape[-1] > MAX_SIZE:
            raise ValueError(
                f"{name} has shape {x.shape}, and a chain takes at most {MAX_SIZE} columns on one "
                "device: call nk.matmul twice instead"
            )
    a, b0, b1 = call.a, call.b0, call.b1
    if call.sizes["k"] == 0:  # The middle is activation(0), which need not be 0.
        a = call.zeros((*a.shape[:-1], 1), a.dtype)
        b0 = call.zeros((*b0.shape[:-2], 1, b0.shape[-1]), a.dtype)
    if math.prod(b0.shape[:-2] + b1.shape[:-2]) == 1:
        a, b0, b1 = (x.reshape(-1, x.shape[-1]) for x in (a, b0, b1))
    return call.given(a=a, b0=b0, b1=b1)


MATMUL_CHAIN = Op(
    function=matmul_chain,
    operands=_operands,
    results=_results,
    # The activation acts on each column of the middle alone, so its parts simply add up.
    reduction=SUM,
    mesh=("batch", "m", "n", "hidden"),
    cuts=[{"batch": 1}, {"m": 4 * PARTITIONS}, {"hidden": PARTITIONS}, {"m": 1, "n": PARTITIONS}],
    work=_work,
    simplified=_simplified,
    plans=Planner(ChainProblem.of, chain_plan.plans),
    launch=chain_plan.launch,
    schema="(Tensor a, Tensor b0, Tensor b1, str? activation=None) -> Tensor",
    autocast=True,
    cases=cases.CHAIN,
)
