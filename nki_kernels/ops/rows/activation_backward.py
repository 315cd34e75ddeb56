"""The gradient through the activation of a matmul's epilogue."""

from collections.abc import Mapping
from typing import Any

from nki_kernels import checks
from nki_kernels.arrays import Array, Spec
from nki_kernels.chips import PARTITIONS
from nki_kernels.core.op import Arrays, Call, Case, Op, Priced, Work
from nki_kernels.kernels.spans import ceil_div
from nki_kernels.runtime.kernel import load
from nki_kernels.sharding.run import run_on

ACTIVATIONS = ("relu", "gelu", "gelu_tanh", "silu", "sigmoid", "tanh")
"""Those that a matmul's epilogue can apply."""
_TILE_ELEMENTS = PARTITIONS * 2048


def activation_backward(x: Array, d_out: Array, activation: str, *, out_dtype: Any = None) -> Array:
    """`d_out` times the slope of `activation` at `x`, in `d_out`'s dtype unless told another."""
    x, d_out = checks.array("x", x), checks.array("d_out", d_out)
    activation = checks.choice("activation", activation, ACTIVATIONS)
    out_dtype = d_out.dtype if out_dtype is None else out_dtype
    dtype = checks.dtype_name("out_dtype", out_dtype, checks.FLOATS)
    if x.shape != d_out.shape:
        raise ValueError(f"d_out has shape {d_out.shape}: give it the shape of x, {x.shape}")
    flat = {"x": x.reshape(x.size), "d_out": d_out.reshape(x.size), "activation": activation}
    return run_on(None, Call(ACTIVATION_BACKWARD, flat, {"dx": dtype}))["dx"].reshape(x.shape)


def _axes(arguments: Mapping[str, Any]) -> tuple[str, ...]:
    return tuple(f"batch{index}" for index in range(arguments["x"].ndim))


def _launch(call: Call, plan: None) -> Arrays:
    kernel = load("nki_kernels.kernels.rows.activation_backward:activation_backward_kernel")
    return {"dx": kernel(call.x, call.d_out, call.activation, call.dtypes["dx"])}


def _case(rows: int, columns: int, activation: str, quick: bool = False) -> Case:
    x = Spec((rows, columns), "bfloat16")
    return Case({"x": x, "d_out": x, "activation": activation}, quick)


ACTIVATION_BACKWARD = Op(
    function=activation_backward,
    operands=lambda arguments: dict.fromkeys(("x", "d_out"), _axes(arguments)),
    results=lambda arguments: {"dx": _axes(arguments)},
    mesh=("batch",),
    cuts=[{"batch": _TILE_ELEMENTS}],
    work=lambda call: Work(0, call.dtypes["dx"]),
    plans=lambda call: Priced(None, 0, 13 * (ceil_div(call.x.size, _TILE_ELEMENTS) + 1)),
    launch=_launch,
    schema="(Tensor x, Tensor d_out, ScalarType out_dtype, str activation) -> Tensor",
    cases={
        **{name: _case(130, 70, name, quick=name == "gelu") for name in ACTIVATIONS},
        "silu": _case(1000, 515, "silu"),
    },
)
