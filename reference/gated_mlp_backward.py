"""The gradients of a gated MLP in float64, and the errors allowed around them."""

import math
from typing import Any, NamedTuple

import numpy as np

from .gated_activation import gated_activation, gated_activation_tolerance
from .gated_activation_backward import (
    gated_activation_backward,
    gated_activation_backward_tolerance,
)
from .gating import Gating
from .quantized import is_quantized, product_errors, values
from .rounding import ROUNDOFF, overflowed, sum_error, with_rounding

_OPERANDS = ("x", "w_gate", "w_up", "w_down", "gate", "up", "d_out")


class _Inexact(NamedTuple):
    value: np.ndarray
    error: np.ndarray

    def times(self, other: Any) -> "_Inexact":
        """A matmul with an exact array or a weight, summed in float32."""
        exact, terms = values(other).astype(np.float64), other.shape[0] + 1
        value, spread = self.value @ exact, product_errors(*self, terms, other, over_rows=True)
        error = spread @ np.abs(exact) + sum_error(terms, 0, value) + 2 * ROUNDOFF * np.abs(value)
        return _Inexact(value, error)

    def plus(self, other: "_Inexact") -> "_Inexact":
        value = self.value + other.value
        return _Inexact(value, self.error + other.error + ROUNDOFF * np.abs(value))

    def transposed(self) -> "_Inexact":
        return _Inexact(self.value.T, self.error.T)


def gated_mlp_backward(*arrays: np.ndarray, **named: Any) -> tuple[np.ndarray | None, ...]:
    """It takes the arguments of `nk.gated_mlp_backward`, gives its results, and rounds nothing."""
    found = _gradients(dict(zip(_OPERANDS, arrays, strict=False)) | named, chip_errors=False)
    return tuple(each and each.value for each in found)


def gated_mlp_backward_tolerance(
    *arrays: np.ndarray, chip_errors: bool = True, **named: Any
) -> tuple[np.ndarray | None, ...]:
    """The middle and the gradients of gate and up are rounded once, and each goes into a sum."""
    found = _gradients(dict(zip(_OPERANDS, arrays, strict=False)) | named, chip_errors)
    return tuple(each and each.error for each in found)


def _gradients(given: dict[str, Any], chip_errors: bool) -> list[_Inexact | None]:
    x, tokens = given["x"], math.prod(given["x"].shape[:-1])
    x, d_out = (each.reshape(tokens, each.shape[-1]) for each in (x, given["d_out"]))
    with np.errstate(all="ignore"):
        d_gate, d_up, middle = _through_the_gating(given, d_out, chip_errors)
        by_gate = d_gate.transposed().times(given["w_gate"])
        found = {
            "x": by_gate.plus(d_up.transposed().times(given["w_up"])),
            "w_gate": d_gate.times(x),
            "w_up": d_up.times(x),
            "w_down": middle.times(d_out).transposed(),
            "gate_bias": d_gate.times(np.ones(tokens)),
            "up_bias": d_up.times(np.ones(tokens)),
        }
        return [
            _like(given[name], gradient)
            if _is_wanted(given.get(name), given.get(f"{name}_grad", True))
            else None
            for name, gradient in found.items()
        ]


def _through_the_gating(
    given: dict[str, Any], d_out: np.ndarray, chip_errors: bool
) -> list[_Inexact]:
    """d_gate, d_up and the middle, as (inner, tokens)."""
    gating = {name: given[name] for name in Gating.__annotations__ if name in given}
    upstream = _Inexact(d_out.astype(np.float64), np.zeros(()))
    d_middle, off = upstream.times(given["w_down"]).transposed()
    gate, up = (given[name].reshape(d_middle.shape) for name in ("gate", "up"))
    inexact: dict[str, Any] = gating | {"chip_errors": chip_errors}
    gradients = gated_activation_backward(gate, up, d_middle, **gating)
    exact = (*gradients, gated_activation(gate, up, **gating))
    errors = gated_activation_backward_tolerance(gate, up, d_middle, d_out_error=off, **inexact)
    errors += (gated_activation_tolerance(gate, up, **inexact),)
    return [
        _Inexact(overflowed(value, gate.dtype), error)
        for value, error in zip(exact, errors, strict=True)
    ]


def _is_wanted(source: Any, flag: bool) -> bool:
    return flag and source is not None and not is_quantized(source)


def _like(source: np.ndarray, gradient: _Inexact) -> _Inexact:
    value, error = (each.reshape(source.shape) for each in gradient)
    return _Inexact(value, with_rounding(error, value, source.dtype))
