"""`nk.gated_mlp_backward`: one kernel of its own, and then a matmul for each gradient."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.chips import PARTITIONS
from nki_kernels.core.axes import Axes
from nki_kernels.core.op import Arrays, Call, Op, Priced, Work
from nki_kernels.ops.matmul.product import product
from nki_kernels.ops.matmul.weights import format_of
from nki_kernels.ops.mlp import cases
from nki_kernels.ops.mlp.arguments import (
    GATING_SCHEMA,
    WEIGHTS,
    array_axes,
    check_arrays,
    check_gating,
    gating_of,
)
from nki_kernels.ops.mlp.launch import run_tokens
from nki_kernels.ops.mlp.middle_backward import middle_backward
from nki_kernels.ops.rows.sums import SUM
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.mesh import Mesh

_NEEDED = ("x", *WEIGHTS, "gate", "up", "d_out")
_BIASES = ("gate_bias", "up_bias")
_SOURCES = ("x", *WEIGHTS, *_BIASES)


def gated_mlp_backward(
    x: Array,
    w_gate: Array,
    w_up: Array,
    w_down: Array,
    gate: Array,
    up: Array,
    d_out: Array,
    *,
    gate_bias: Array | None = None,
    up_bias: Array | None = None,
    x_grad: bool = True,
    w_gate_grad: bool = True,
    w_up_grad: bool = True,
    w_down_grad: bool = True,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    mesh: Mesh | int | None = None,
) -> tuple[Array | None, ...]:
    """The gradients of x, the three weights and the two biases, each in that array's dtype.

    `gate` and `up` are what `gated_mlp` saved. If that had a norm, pass the normed tokens as `x`,
    and their gradient on to `rms_norm_backward`. A gradient is None if its flag is off, its bias
    is not given, or its weight is quantized.
    """
    arguments = _checked(locals())
    wanted = GATED_MLP_BACKWARD.wanted(arguments)
    dtypes = {name: arguments[name.removeprefix("d")].dtype.name for name in wanted}
    made = run_tokens(mesh, Call(GATED_MLP_BACKWARD, arguments, dtypes))
    return tuple(made.get(f"d{name}") for name in _SOURCES)


def _checked(given: Mapping[str, Any]) -> dict[str, Any]:
    arrays = check_arrays(given, ("gate", "up", "d_out"), _BIASES)
    flags = {name: checks.flag(name, x) for name, x in given.items() if name.endswith("_grad")}
    flags |= {f"{name}_grad": False for name in WEIGHTS if format_of(arrays[name])}
    return arrays | flags | check_gating(given)


def _results(arguments: Mapping[str, Any]) -> Axes:
    return {f"d{name}": axes for name, axes in array_axes(arguments, *_SOURCES).items()}


def _work(call: Call) -> Work:
    """A gradient of x takes two products, and the middle's is always needed."""
    hidden, columns = call.x.shape[-1], call.d_out.shape[-1]
    depths = {"dx": 2 * hidden, "dw_gate": hidden, "dw_up": hidden, "dw_down": columns}
    depth = columns + sum(depths.get(name, 0) for name in call.dtypes)
    return Work(2 * call.gate.size * depth, call.x.dtype.name)


def _simplified(call: Call) -> Call:
    tokens, inner = math.prod(call.x.shape[:-1]), call.gate.shape[0]
    rows = {name: call.arguments[name] for name in ("x", "d_out")}
    rows = {name: array.reshape(tokens, array.shape[-1]) for name, array in rows.items()}
    return call.given(
        **rows, gate=call.gate.reshape(inner, tokens), up=call.up.reshape(inner, tokens)
    )


def _plan(call: Call) -> Priced:
    """Each step is an op that plans and cuts its own launches."""
    (flops, dtype, _), settings = _work(call), current()
    nbytes = sum(tensor.nbytes for tensor in (call.operands | call.results).values())
    return Priced(None, 1e3 * settings.chip.roofline_us(flops, nbytes, dtype, settings.lnc), 0)


def _launch(call: Call, plan: None) -> Arrays:
    gating, needs_middle = gating_of(call.arguments), "dw_down" in call.dtypes
    made = middle_backward(call.d_out, call.w_down, call.gate, call.up, gating, needs_middle)
    return {name: _gradient(call, name, made) for name in call.dtypes}


def _gradient(call: Call, name: str, made: Arrays) -> Array:
    """What `made` holds is (inner, tokens)."""
    dtype = call.dtypes[name]
    if name == "dx":
        by_gate = product(made["dgate"], call.w_gate, "float32", transpose_a=True)
        return product(made["dup"], call.w_up, dtype, transpose_a=True, residual=by_gate)
    if name == "dw_down":
        return product(call.d_out, made["middle"], dtype, transpose_a=True, transpose_b=True)
    d_product = made["dgate" if "gate" in name else "dup"]
    if name.endswith("bias"):
        return product(d_product, np.full_like(call.x, 1, shape=(call.x.shape[0], 1)), dtype)
    return product(d_product, call.x, dtype)


GATED_MLP_BACKWARD = Op(
    function=gated_mlp_backward,
    operands=lambda arguments: array_axes(arguments, *_NEEDED, *_BIASES),
    results=_results,
    weights=WEIGHTS,
    reduction=SUM,
    mesh=("batch", "m", "inner"),
    cuts=[{"m": PARTITIONS, "inner": PARTITIONS}],
    work=_work,
    simplified=_simplified,
    plans=_plan,
    launch=_launch,
    schema=(
        "(Tensor x, Tensor w_gate, Tensor w_up, Tensor w_down, Tensor gate, Tensor up, "
        "Tensor d_out, Tensor? gate_bias=None, Tensor? up_bias=None, bool x_grad=True, "
        f"bool w_gate_grad=True, bool w_up_grad=True, bool w_down_grad=True, {GATING_SCHEMA}) "
        "-> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)"
    ),
    cases=cases.BACKWARD,
)
