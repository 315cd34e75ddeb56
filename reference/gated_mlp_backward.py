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
from .rounding import ROUNDOFF, sum_error, with_rounding

_OPERANDS = ("x", "w_gate", "w_up", "w_down", "gate", "up", "d_out")


class _Inexact(NamedTuple):
    value: np.ndarray
    error: np.ndarray

    def times(self, exact: np.ndarray) -> "_Inexact":
        """A matmul, summed in float32."""
        exact, terms = exact.astype(np.float64), len(exact) + 1
        value = self.value @ exact
        spread = self.error + sum_error(terms, np.abs(self.value) + self.error, 0)
        error = spread @ np.abs(exact) + sum_error(terms, 0, value) + 2 * ROUNDOFF * np.abs(value)
        return _Inexact(value, error)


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
        both = _Inexact(*(np.concatenate(pair).T for pair in zip(d_gate, d_up, strict=True)))
        found = {
            "x": both.times(np.concatenate([given["w_gate"], given["w_up"]])),
            "w_gate": d_gate.times(x),
            "w_up": d_up.times(x),
            "w_down": _Inexact(*(each.T for each in middle.times(d_out))),
            "gate_bias": d_gate.times(np.ones(tokens)),
            "up_bias": d_up.times(np.ones(tokens)),
        }
        return [
            _like(given[name], gradient)
            if given.get(name) is not None and given.get(f"{name}_grad", True)
            else None
            for name, gradient in found.items()
        ]


def _through_the_gating(
    given: dict[str, Any], d_out: np.ndarray, chip_errors: bool
) -> list[_Inexact]:
    """d_gate, d_up and the middle, as (inner, tokens)."""
    gating = {name: given[name] for name in Gating.__annotations__ if name in given}
    down = given["w_down"].T.astype(np.float64)
    d_middle, off = _Inexact(down, np.zeros(())).times(d_out.T)
    gate, up = (given[name].reshape(d_middle.shape) for name in ("gate", "up"))
    inexact: dict[str, Any] = gating | {"chip_errors": chip_errors}
    gradients = gated_activation_backward(gate, up, d_middle, **gating)
    values = (*gradients, gated_activation(gate, up, **gating))
    errors = gated_activation_backward_tolerance(gate, up, d_middle, d_out_error=off, **inexact)
    errors += (gated_activation_tolerance(gate, up, **inexact),)
    return [_Inexact(*each) for each in zip(values, errors, strict=True)]


def _like(source: np.ndarray, gradient: _Inexact) -> _Inexact:
    value, error = (each.reshape(source.shape) for each in gradient)
    return _Inexact(value, with_rounding(error, value, source.dtype))
