"""The gradients of `activation(gate) * up` in float64, and the errors allowed around them."""

from collections.abc import Callable
from typing import Any

import numpy as np

from .elementwise import elementwise
from .gating import Gating
from .rounding import with_rounding


def gated_activation_backward(
    gate: np.ndarray, up: np.ndarray, d_out: np.ndarray, **options: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Those of `gate` and `up`. The options are `Gating`'s."""
    return _both(Gating(**options).gradients, gate, up, d_out)


def gated_activation_backward_tolerance(
    gate: np.ndarray,
    up: np.ndarray,
    d_out: np.ndarray,
    *,
    d_out_error: np.ndarray | float = 0.0,
    chip_errors: bool = True,
    **options: Any,
) -> tuple[np.ndarray, ...]:
    """The errors of the activation or its slope, and of `d_out`, and one rounding."""
    gating, dtype = Gating(**options), gate.dtype

    def bounds(gate: np.ndarray, up: np.ndarray, d_out: np.ndarray, off: np.ndarray) -> list:
        errors = gating.gradient_errors(gate, up, d_out, off, chip_errors)
        exact = gating.gradients(gate, up, d_out)
        return [with_rounding(*each, dtype) for each in zip(errors, exact, strict=True)]

    return _both(bounds, gate, up, d_out, d_out_error)


def _both(formula: Callable[..., Any], *arrays: Any) -> tuple[np.ndarray, np.ndarray]:
    """`elementwise`, for a formula with two results."""
    first = elementwise(lambda *runs: formula(*runs)[0], *arrays)
    return first, elementwise(lambda *runs: formula(*runs)[1], *arrays)
