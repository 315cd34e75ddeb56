"""The gating of an MLP alone, and its gradients: for layers whose linears can't be fused."""

from collections.abc import Mapping
from typing import Any

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.chips import PARTITIONS
from nki_kernels.core.axes import Axes
from nki_kernels.core.op import Arrays, Call, Op, Priced, Work
from nki_kernels.kernels.spans import ceil_div
from nki_kernels.ops.mlp import cases
from nki_kernels.ops.mlp.arguments import GATING_SCHEMA, check_gating, check_shape, gating_of
from nki_kernels.runtime.kernel import load
from nki_kernels.sharding.run import run_on

TILE_COLUMNS = 2048
_TILE_ELEMENTS = PARTITIONS * TILE_COLUMNS


def gated_activation(
    gate: Array,
    up: Array,
    *,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> Array:
    """`activation(gate) * up` in float32, rounded once. The options are those of `gated_mlp`."""
    return _elementwise(GATED_ACTIVATION, locals(), "gate", "up")["out"]


def gated_activation_backward(
    gate: Array,
    up: Array,
    d_out: Array,
    *,
    activation: str = "silu",
    limit: float | None = None,
    alpha: float = 1.0,
    up_offset: float = 0.0,
) -> tuple[Array, Array]:
    """The gradients of `gate` and `up`, from that of `gated_activation`'s result."""
    made = _elementwise(GATED_ACTIVATION_BACKWARD, locals(), "gate", "up", "d_out")
    return made["dgate"], made["dup"]


def _elementwise(op: Op, given: Mapping[str, Any], *operands: str) -> Arrays:
    arrays = {name: checks.array(name, given[name]) for name in operands}
    checks.same_dtype(**arrays)
    gate = arrays["gate"]
    for name in operands:
        check_shape(arrays, name, tuple(gate.shape), "gate")
    flat = {name: array.reshape(gate.size) for name, array in arrays.items()}
    dtypes = dict.fromkeys(op.results(flat), gate.dtype.name)
    made = run_on(None, Call(op, flat | check_gating(given), dtypes))
    return {name: result.reshape(gate.shape) for name, result in made.items()}


def _like_gate(arguments: Mapping[str, Any], *names: str) -> Axes:
    return dict.fromkeys(names, tuple(f"batch{axis}" for axis in range(arguments["gate"].ndim)))


def _plan(call: Call) -> Priced:
    each = 26 if "d_out" in call.arguments else 8
    return Priced(TILE_COLUMNS, 0, each * (ceil_div(call.gate.size, _TILE_ELEMENTS) + 2))


def _launch(call: Call, columns: int) -> Arrays:
    kernel = load(f"nki_kernels.kernels.mlp.activation:{call.op.name}_kernel")
    operands = (call.arguments[name] for name in call.operands)
    made = kernel(*operands, gating_of(call.arguments), columns)
    return dict(zip(call.dtypes, made if len(call.dtypes) > 1 else [made], strict=True))


_SHARED: dict[str, Any] = {
    "mesh": ("batch",),
    "cuts": [{"batch": _TILE_ELEMENTS}],
    "work": lambda call: Work(0, call.gate.dtype.name),
    "plans": _plan,
    "launch": _launch,
}
GATED_ACTIVATION_BACKWARD = Op(
    function=gated_activation_backward,
    operands=lambda arguments: _like_gate(arguments, "gate", "up", "d_out"),
    results=lambda arguments: _like_gate(arguments, "dgate", "dup"),
    schema=f"(Tensor gate, Tensor up, Tensor d_out, {GATING_SCHEMA}) -> (Tensor, Tensor)",
    cases=cases.elementwise("gate", "up", "d_out"),
    **_SHARED,
)
GATED_ACTIVATION = Op(
    function=gated_activation,
    operands=lambda arguments: _like_gate(arguments, "gate", "up"),
    results=lambda arguments: _like_gate(arguments, "out"),
    schema=f"(Tensor gate, Tensor up, {GATING_SCHEMA}) -> Tensor",
    backward=GATED_ACTIVATION_BACKWARD,
    cases=cases.elementwise("gate", "up"),
    **_SHARED,
)
