"""The gradient that three projections give their one input, as an op that devices can share."""

from collections.abc import Mapping
from typing import Any

from nki_kernels.arrays import Array, as_dtype
from nki_kernels.core.axes import Axes
from nki_kernels.core.op import Arrays, Call, Op, Priced, Work
from nki_kernels.ops.matmul.product import product
from nki_kernels.ops.qkv.arguments import WEIGHTS
from nki_kernels.ops.qkv.projection import head_axes
from nki_kernels.ops.rows.sums import SUM
from nki_kernels.sharding.run import run_on

_GRADIENTS = ("dq", "dk", "dv")


def qkv_input_gradient(
    dq: Array, dk: Array, dv: Array, wq: Array, wk: Array, wv: Array, head_dim: int, out_dtype: Any
) -> Array:
    """`dq @ wq + dk @ wk + dv @ wv`, rounded once. The gradients are (batch, tokens, out)."""
    call = Call(QKV_INPUT_GRADIENT, dict(locals()), {"out": as_dtype(out_dtype).name})
    return run_on(None, call)["out"]


def _operands(arguments: Mapping[str, Any]) -> Axes:
    rows = head_axes(arguments, arguments["head_dim"])
    gradients = {name: ("batch", "m", axis) for name, axis in zip(_GRADIENTS, rows, strict=True)}
    return gradients | {name: (axis, "hidden") for name, axis in zip(WEIGHTS, rows, strict=True)}


def _launch(call: Call, plan: None) -> Arrays:
    """Each product is an op that plans and cuts its own launches."""
    by_k = product(call.dk, call.wk, "float32")
    by_kv = product(call.dv, call.wv, "float32", residual=by_k)
    return {"out": product(call.dq, call.wq, call.dtypes["out"], residual=by_kv)}


def _work(call: Call) -> Work:
    columns = sum(call.arguments[name].size for name in _GRADIENTS)
    return Work(2 * columns * call.sizes["hidden"], call.dq.dtype.name)


QKV_INPUT_GRADIENT = Op(
    function=qkv_input_gradient,
    operands=_operands,
    results=lambda arguments: {"out": ("batch", "m", "hidden")},
    reduction=SUM,
    mesh=("batch", "m", "heads"),
    cuts=[{"batch": 1}, {"m": 1}, {"hidden": 1}],
    work=_work,
    plans=lambda call: Priced(None, 0, 0),
    launch=_launch,
    schema=(
        "(Tensor dq, Tensor dk, Tensor dv, Tensor wq, Tensor wk, Tensor wv, int head_dim, "
        "ScalarType out_dtype) -> Tensor"
    ),
    weights=WEIGHTS,
)
