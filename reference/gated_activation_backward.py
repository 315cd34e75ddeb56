"""The gradients of `activation(gate) * up` in float64, and the errors allowed around them."""

from typing import Any

import numpy as np

from .gating import Gating
from .rounding import with_rounding


def gated_activation_backward(
    gate: np.ndarray, up: np.ndarray, d_out: np.ndarray, **options: Any
) -> tuple[np.ndarray, np.ndarray]:
    """Those of `gate` and `up`. The options are `Gating`'s."""
    with np.errstate(all="ignore"):
        return Gating(**options).gradients(*(x.astype(np.float64) for x in (gate, up, d_out)))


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
    wide = [x.astype(np.float64) for x in (gate, up, d_out)]
    exact = gated_activation_backward(gate, up, d_out, **options)
    with np.errstate(all="ignore"):
        errors = Gating(**options).gradient_errors(
            wide[0], wide[1], wide[2], d_out_error, chip_errors
        )
        return tuple(with_rounding(*each, gate.dtype) for each in zip(errors, exact, strict=True))
