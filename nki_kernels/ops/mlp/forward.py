"""`nk.gated_mlp`, and its description."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.chips import PARTITIONS
from nki_kernels.core.op import Arrays, Call, Op, Planner, Reduction, Work
from nki_kernels.ops.mlp import cases, plan
from nki_kernels.ops.mlp.arguments import (
    GATING_SCHEMA,
    WEIGHTS,
    array_axes,
    check_arrays,
    check_gating,
)
from nki_kernels.ops.mlp.launch import launch, run_tokens
from nki_kernels.ops.rows.sums import sum_partials
from nki_kernels.sharding.mesh import Mesh

TERMS = ("norm_weight", "residual", "gate_bias", "up_bias", "down_bias")
_ADDED_ONCE = ("down_bias", "residual")


def gated_mlp(
    x: Array,
    w_gate: Array,
    w_up: Array,
    w_down: Array,
    *,
    activation: str = "silu",
    norm_weight: Array | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    residual: Array | None = None,
    gate_bias: Array | None = None,
    up_bias: Array | None = None,
    down_bias: Array | None = None,
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
    out_dtype: Any = None,
    save: bool = False,
    mesh: Mesh | int | None = None,
) -> Any:
    """`(activation(h @ w_gate.T) * (h @ w_up.T)) @ w_down.T + residual`, with sums in float32.

    h is x, or `rms_norm(x, norm_weight)`. It and the middle are each rounded once to x's dtype.

    Args:
        x: (..., hidden), in bfloat16, float16 or float32.
        w_gate, w_up, w_down: (inner, hidden) twice and (hidden, inner), as `nn.Linear` keeps them.
            Any of them may be an `nk.Quantized`.
        activation: "silu", "gelu", "gelu_tanh", "relu", "sigmoid" or "tanh".
        norm_weight, eps, norm_offset: `rms_norm`'s weight, eps and offset. Gemma's offset is 1.
        residual: Of the result's shape, and often x itself.
        gate_bias, up_bias, down_bias: One number for each row of that weight.
        limit: Caps the gate from above and the other factor on both sides, before the activation.
        alpha, up_offset: The middle is `activation(alpha * gate) / alpha * (up + up_offset)`.
        out_dtype: By default that of x.
        save: Return (out, gate, up), for a backward pass. The last two are (inner, ...): the
            products with their biases, before the limit.
        mesh: An `nk.Mesh` of "batch", "m" (the tokens) and "inner", or a number of devices.
    """
    arguments = _checked(locals())
    dtype = arguments["x"].dtype.name
    dtypes = dict.fromkeys(GATED_MLP.wanted(arguments), dtype)
    if out_dtype is not None:
        dtypes["out"] = checks.dtype_name("out_dtype", out_dtype, checks.FLOATS)
    made = run_tokens(mesh, Call(GATED_MLP, arguments, dtypes))
    return (made["out"], made["gate"], made["up"]) if save else made["out"]


def _checked(given: Mapping[str, Any]) -> dict[str, Any]:
    arrays = check_arrays(given, (), TERMS)
    options = {"eps": checks.eps(given["eps"])}
    options["norm_offset"] = checks.number("norm_offset", given["norm_offset"])
    return arrays | options | check_gating(given) | {"save": checks.flag("save", given["save"])}


def _work(call: Call) -> Work:
    tokens, (columns, inner) = math.prod(call.x.shape[:-1]), call.w_down.shape
    return Work(2 * tokens * inner * (2 * call.x.shape[-1] + columns), call.x.dtype.name)


def _simplified(call: Call) -> Call:
    """Tokens become rows. A kernel takes no empty tensor, so an empty axis gets one zero."""
    tokens, arrays = math.prod(call.x.shape[:-1]), {}
    for name in call.operands:
        array = call.arguments[name]
        if name in ("x", "residual"):
            array = array.reshape(tokens, array.shape[-1])
        if 0 in array.shape:
            array = call.zeros(tuple(size or 1 for size in array.shape), call.x.dtype)
        arrays[name] = array
    dtypes = {name: dtype for name, dtype in call.dtypes.items() if call.results[name].nbytes}
    return replace(call.given(**arrays), dtypes=dtypes)


def _partial(call: Call, results: Collection[str]) -> Call:
    return call.given(**dict.fromkeys(_ADDED_ONCE)).giving(out="float32")


def _merge(call: Call, terms: dict[str, list[Array]]) -> Arrays:
    added = {"bias": call.down_bias, "residual": call.residual}
    return {"out": sum_partials(terms["out"], out_dtype=call.dtypes["out"], **added)}


GATED_MLP = Op(
    function=gated_mlp,
    operands=lambda arguments: array_axes(arguments, "x", *WEIGHTS, *TERMS),
    results=lambda arguments: array_axes(arguments, "out", "gate", "up"),
    saved=("gate", "up"),
    weights=WEIGHTS,
    reduction=Reduction(_partial, _merge, deferred=_ADDED_ONCE),
    mesh=("batch", "m", "inner"),
    cuts=[{"m": 8 * PARTITIONS}, {"inner": PARTITIONS}, {"m": 1}],
    longest={"inner": 2**19},  # A longer sum takes too many matmuls into one tile of PSUM.
    work=_work,
    simplified=_simplified,
    plans=Planner(plan.MlpProblem.of, plan.plans),
    launch=launch,
    schema=(
        "(Tensor x, Tensor w_gate, Tensor w_up, Tensor w_down, Tensor? norm_weight=None, "
        "Tensor? residual=None, Tensor? gate_bias=None, Tensor? up_bias=None, "
        "Tensor? down_bias=None, bool save=False, ScalarType? out_dtype=None, "
        f"float eps=1e-06, float norm_offset=0.0, {GATING_SCHEMA}) -> (Tensor, Tensor, Tensor)"
    ),
    autocast=True,
    cases=cases.FORWARD,
)
