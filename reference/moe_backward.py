"""The gradients of a mixture of experts in float64, for the given gate and up, and their errors."""

from typing import Any

import numpy as np

from .moe import Estimate, Layer, Sums
from .quantized import is_quantized

_SOURCES = ("x", "w_gate_up", "w_down", "expert_weights", "gate_up_bias", "down_bias")


def moe_backward(*operands: Any, **options: Any) -> tuple[np.ndarray | None, ...]:
    """It takes the arguments of `nk.moe_backward`, and rounds nothing."""
    return tuple(each and each[0].value for each in _estimates(*operands, **options))


def moe_backward_tolerance(
    *operands: Any, chip_errors: bool = True, **options: Any
) -> tuple[np.ndarray | None, ...]:
    """What a product reads is rounded to x's dtype, and so is each expert's term of dx."""
    found = _estimates(*operands, chip_errors=chip_errors, **options)
    return tuple(each and each[0].bound(each[1]) for each in found)


@np.errstate(all="ignore")
def _estimates(
    x: Any,
    w_gate_up: Any,
    w_down: Any,
    expert_ids: Any,
    expert_weights: Any,
    gate: Any,
    up: Any,
    d_out: Any,
    *,
    mesh: Any = None,
    chip_errors: bool = False,
    **options: Any,
) -> list[tuple[Estimate, Any] | None]:
    """Each gradient that is wanted, with its dtype."""
    is_wanted = {name: options.pop(f"{name}_grad", True) for name in _SOURCES}
    layer = Layer(w_gate_up, w_down, **options)
    given = vars(layer) | {"x": x, "expert_weights": expert_weights}
    sources = {name: given[name] for name in _SOURCES if is_wanted[name]}
    sources = {name: x for name, x in sources.items() if x is not None and not is_quantized(x)}
    found = {name: Estimate.exactly(np.zeros(source.shape)) for name, source in sources.items()}
    dx = Sums(np.zeros(x.shape), np.shape(expert_ids)[1] + 2)
    for expert, pairs in layer.choosers(expert_ids):
        by_token = (Estimate.exactly(each[pairs[0]]) for each in (x, d_out))
        by_pair = (Estimate.exactly(each[pairs]) for each in (expert_weights, gate, up))
        own = _of_expert(layer, expert, x.dtype, chip_errors, *by_token, *by_pair)
        dx.add(pairs[0], own.pop("x"))
        for name in own.keys() & found.keys():
            at = pairs if name == "expert_weights" else expert
            shape = found[name].value[at].shape
            found[name].value[at] = own[name].value.reshape(shape)
            found[name].error[at] = own[name].error.reshape(shape)
    found["x"] = dx.total
    return [(found[name], sources[name].dtype) if name in sources else None for name in _SOURCES]


def _of_expert(
    layer: Layer,
    expert: int,
    dtype: Any,
    chip_errors: bool,
    x: Estimate,
    d_out: Estimate,
    weights: Estimate,
    gate: Estimate,
    up: Estimate,
) -> dict[str, Estimate]:
    """From the rows of its pairs."""
    (gate_up, down), down_bias = layer.matrices(expert, backward=True), layer.biases(expert)[1]
    middle, d_unweighted = layer.gated(gate, up, chip_errors), d_out.times(down.transposed)
    d_middle = d_unweighted * weights[:, None]
    operands = gate.value, up.value, d_middle.value
    values = layer.gating.gradients(*operands)
    errors = layer.gating.gradient_errors(*operands, d_middle.error, chip_errors)
    d_both = Estimate.exactly(np.zeros((len(x.value), 2 * layer.sizes[1])))
    for half, value, error in zip(layer.halves, values, errors, strict=True):
        d_both.value[:, half], d_both.error[:, half] = value, error
    d_both, weighted = d_both.rounded(dtype), (middle * weights[:, None]).rounded(dtype)
    parts = (d_unweighted * middle, d_out * Estimate.exactly(down_bias))
    terms = Estimate(np.hstack([p.value for p in parts]), np.hstack([p.error for p in parts]))
    matrices = {"w_gate_up": x.transposed.times(d_both), "w_down": weighted.transposed.times(d_out)}
    return {
        name: each if layer.transposed else each.transposed for name, each in matrices.items()
    } | {
        "x": d_both.times(gate_up.transposed).as_term(dtype),
        "expert_weights": terms.times(Estimate.exactly(np.ones(terms.value.shape[1]))),
        "gate_up_bias": Estimate.exactly(np.ones(len(x.value))).times(d_both),
        "down_bias": weights.rounded(dtype).times(d_out),
    }
