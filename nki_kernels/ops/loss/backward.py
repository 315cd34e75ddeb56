"""`nk.linear_cross_entropy_backward`, and its description."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.core.axes import Axes
from nki_kernels.core.op import Arrays, Call, Op, Work
from nki_kernels.kernels.loss.schedule import LossSchedule
from nki_kernels.ops.loss import arguments as shared
from nki_kernels.ops.loss import cases
from nki_kernels.ops.loss.plan import plan
from nki_kernels.ops.matmul.weights import format_of
from nki_kernels.ops.rows.sums import SUM
from nki_kernels.runtime.kernel import load
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.run import run_on

_SOURCES = ("x", "weight", "bias")


def linear_cross_entropy_backward(
    x: Array,
    weight: Array,
    labels: Array,
    lse: Array,
    d_out: Array | float,
    *,
    d_lse: Array | float | None = None,
    bias: Array | None = None,
    ignore_index: int = -100,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    divisor: float | Array | None = None,
    x_grad: bool = True,
    weight_grad: bool = True,
    bias_grad: bool = True,
    mesh: Mesh | int | None = None,
) -> tuple[Array | None, Array | None, Array | None]:
    """The gradients of `x`, `weight` and `bias`, each in its own dtype.

    `lse` is from `linear_cross_entropy`, whose options these are. `d_out` is the gradient of each
    token's loss, or one number for all, and `d_lse` likewise. A gradient is None if its flag is
    off, or if its operand is absent or quantized.
    """
    return gradients(**locals())


def gradients(mesh: Any = None, **given: Any) -> tuple[Array | None, Array | None, Array | None]:
    """The same, also for a weight that is a shard: see `check_loss`."""
    arguments, shape = shared.check_loss(given), checks.array("x", given["x"]).shape
    for name in ("lse", "d_out", "d_lse"):
        absent = name == "d_lse" and given[name] is None
        arguments[name] = None if absent else _by_token(name, given[name], shape[:-1])
    arguments |= {f"{x}_grad": checks.flag(f"{x}_grad", given[f"{x}_grad"]) for x in _SOURCES}
    arguments["weight_grad"] &= not format_of(arguments["weight"])
    op = LINEAR_CROSS_ENTROPY_BACKWARD
    call = Call(
        op, arguments, {name: arguments[name[1:]].dtype.name for name in op.wanted(arguments)}
    )
    if call.labels.size == 0:
        made = {name: call.zeros(each.shape, each.dtype) for name, each in call.results.items()}
    else:
        made = run_on(mesh, call) if call.dtypes else {}
    return (
        made["dx"].reshape(shape) if "dx" in made else None,
        made.get("dweight"),
        made.get("dbias"),
    )


def _by_token(name: str, value: Any, shape: tuple[int, ...]) -> Array:
    """An upstream gradient may also be one number for all."""
    if not hasattr(value, "shape") and np.ndim(value) == 0:
        value = np.float32(checks.number(name, value))
    array = checks.array(name, value, ["float32"] if name == "lse" else checks.FLOATS)
    if tuple(array.shape) != shape and (name == "lse" or array.size != 1):
        raise ValueError(f"{name} has shape {tuple(array.shape)}: give it the labels', {shape}")
    return array.reshape(1) if array.size == 1 else array


def _results(arguments: Mapping[str, Any]) -> Axes:
    return {f"d{name}": shared.operand_axes(arguments)[name] for name in _SOURCES}


def _work(call: Call) -> Work:
    """The logits, which are computed again, count too."""
    products = 1 + len(call.dtypes.keys() - {"dbias"})
    return Work(2 * products * math.prod(call.sizes.values()), call.x.dtype.name)


def _launch(call: Call, schedule: LossSchedule) -> Arrays:
    kernel = load("nki_kernels.kernels.loss.backward:cross_entropy_backward_kernel")
    upstream = map(shared.as_column, (call.lse, call.d_out, call.d_lse))
    ones = np.full_like(call.x, 1, shape=(call.sizes["m"], 1)) if "dbias" in call.dtypes else None
    made = kernel(
        *shared.kernel_operands(call), *upstream, ones, shared.loss_of(call.arguments), schedule
    )
    return dict(zip(call.dtypes, made, strict=True))


LINEAR_CROSS_ENTROPY_BACKWARD = Op(
    function=linear_cross_entropy_backward,
    operands=shared.operand_axes,
    results=_results,
    reduction=SUM,
    positions=shared.POSITIONS,
    mesh=shared.MESH,
    cuts=shared.CUTS,
    longest=shared.LONGEST,
    work=_work,
    simplified=shared.simplified,
    plans=plan,
    launch=_launch,
    schema=(
        "(Tensor x, Tensor weight, Tensor labels, Tensor lse, Tensor d_out, Tensor? d_lse=None, "
        "Tensor? bias=None, Tensor? divisor=None, int ignore_index=-100, float? softcap=None, "
        "float label_smoothing=0., int first_class=0, int? classes=None, bool x_grad=True, "
        "bool weight_grad=True, bool bias_grad=True) -> (Tensor, Tensor, Tensor)"
    ),
    weights=("weight",),
    cases=cases.BACKWARD,
)
