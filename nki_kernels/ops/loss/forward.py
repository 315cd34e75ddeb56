"""`nk.linear_cross_entropy`, and its description."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.core.axes import Axes
from nki_kernels.core.op import Arrays, Call, Op, Reduction, Work
from nki_kernels.kernels.loss.schedule import LossSchedule
from nki_kernels.ops.loss import arguments as shared
from nki_kernels.ops.loss import cases
from nki_kernels.ops.loss.backward import LINEAR_CROSS_ENTROPY_BACKWARD
from nki_kernels.ops.loss.plan import plan
from nki_kernels.runtime.kernel import load
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.run import run_on


def linear_cross_entropy(
    x: Array,
    weight: Array,
    labels: Array,
    *,
    bias: Array | None = None,
    ignore_index: int = -100,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    divisor: float | Array | None = None,
    return_lse: bool = False,
    mesh: Mesh | int | None = None,
) -> Array | tuple[Array, Array]:
    """Each token's cross entropy of `x @ weight.T + bias`, in float32. No logit reaches HBM.

    Args:
        x: (..., hidden), in bfloat16, float16 or float32.
        weight: (classes, hidden), as `nn.Linear` keeps it. It may be an `nk.Quantized`.
        labels: (...), integers: a class for each token, or `ignore_index` for a loss of 0.
        bias: (classes,). Without a softcap, a class with -inf is never predicted.
        softcap: The logits become `softcap * tanh(logits / softcap)`.
        label_smoothing: The share of the target that is spread evenly over all classes.
        divisor: One number that divides every loss, such as a batch's count of labels.
        return_lse: Also give each token's log-sum-exp, which the gradients need.
        mesh: It may share "batch", "m", which is the tokens, and "n", which is the classes.
    """
    checks.flag("return_lse", return_lse)
    out, lse = losses(**locals())
    return (out, lse) if return_lse else out


def losses(mesh: Any = None, terms: bool = False, **given: Any) -> tuple[Array, Array]:
    """The loss and the lse; or their `terms`, if the weight is a shard: see `check_loss`."""
    arguments = shared.check_loss(given) | {"terms": terms}
    made = run_on(mesh, Call(LINEAR_CROSS_ENTROPY, arguments, dict.fromkeys(_RESULTS, "float32")))
    shape = (*checks.array("x", given["x"]).shape[:-1], *[2] * terms)
    return made["out"].reshape(shape), made["lse"].reshape(shape)


def merge_losses(out: Array, lse: Array, **arguments: Any) -> tuple[Array, Array]:
    """The results from their terms, which are stacked: each is (parts, ..., 2)."""
    labels, terms = arguments["labels"], arguments.get("terms", False)
    if labels.size == 0:
        return out[0, ..., 0], lse[0, ..., 0]
    stacks = (each.reshape(each.shape[0], labels.size, 2) for each in (out, lse))
    kernel = load("nki_kernels.kernels.loss.merge:merge_kernel")
    made = kernel(
        *stacks,
        shared.as_column(labels),
        shared.check_divisor(arguments["divisor"]),
        shared.loss_of(arguments),
        terms,
    )
    out, lse = (each.reshape(*labels.shape, *[2] * terms) for each in made)
    return out, lse


_RESULTS = ("out", "lse")


def _results(arguments: Mapping[str, Any]) -> Axes:
    tokens = shared.token_axes(arguments)
    return dict.fromkeys(_RESULTS, (*tokens, 2) if arguments.get("terms") else tokens)


def _partial(call: Call, results: Collection[str]) -> Call:
    return call.given(terms=True, divisor=None)


def _merge(call: Call, terms: dict[str, list[Array]]) -> Arrays:
    made = merge_losses(*(np.stack(terms[name]) for name in _RESULTS), **call.arguments)
    return dict(zip(_RESULTS, made, strict=True))


def _launch(call: Call, schedule: LossSchedule) -> Arrays:
    kernel = load("nki_kernels.kernels.loss.forward:cross_entropy_kernel")
    made = kernel(
        *shared.kernel_operands(call), shared.loss_of(call.arguments), schedule, call.terms
    )
    return dict(zip(_RESULTS, made, strict=True))


LINEAR_CROSS_ENTROPY = Op(
    function=linear_cross_entropy,
    operands=shared.operand_axes,
    results=_results,
    reduction=Reduction(_partial, _merge, deferred=("divisor",), merged_with={"out": "lse"}),
    positions=shared.POSITIONS,
    mesh=shared.MESH,
    cuts=shared.CUTS,
    longest=shared.LONGEST,
    work=lambda call: Work(2 * math.prod(call.sizes.values()), call.x.dtype.name),
    simplified=shared.simplified,
    plans=plan,
    launch=_launch,
    schema=(
        "(Tensor x, Tensor weight, Tensor labels, Tensor? bias=None, Tensor? divisor=None, "
        "int ignore_index=-100, float? softcap=None, float label_smoothing=0., int first_class=0, "
        "int? classes=None, bool terms=False) -> (Tensor, Tensor)"
    ),
    autocast=True,
    backward=LINEAR_CROSS_ENTROPY_BACKWARD,
    in_float32=_RESULTS,
    weights=("weight",),
    cases=cases.FORWARD,
)
