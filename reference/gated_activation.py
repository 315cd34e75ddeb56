"""`activation(gate) * up` in float64, and the error allowed around it."""

from typing import Any

import numpy as np

from .elementwise import elementwise
from .gating import Gating
from .rounding import with_rounding


def gated_activation(gate: np.ndarray, up: np.ndarray, **options: Any) -> np.ndarray:
    """The options are `Gating`'s."""
    return elementwise(Gating(**options), gate, up)


def gated_activation_tolerance(
    gate: np.ndarray, up: np.ndarray, *, chip_errors: bool = True, **options: Any
) -> np.ndarray:
    """The activation's error, times the other factor, and one rounding."""
    gating = Gating(**options)

    def bound(wide_gate: np.ndarray, wide_up: np.ndarray) -> np.ndarray:
        error = gating.error(wide_gate, 0, wide_up, 0, chip_errors)
        return with_rounding(error, gating(wide_gate, wide_up), gate.dtype)

    return elementwise(bound, gate, up)
