"""`activation(gate) * up` in float64, and the error allowed around it."""

from typing import Any

import numpy as np

from .gating import Gating
from .rounding import with_rounding


def gated_activation(gate: np.ndarray, up: np.ndarray, **options: Any) -> np.ndarray:
    """The options are `Gating`'s."""
    with np.errstate(all="ignore"):
        return Gating(**options)(gate.astype(np.float64), up.astype(np.float64))


def gated_activation_tolerance(
    gate: np.ndarray, up: np.ndarray, *, chip_errors: bool = True, **options: Any
) -> np.ndarray:
    """The activation's error, times the other factor, and one rounding."""
    wide_gate, wide_up = gate.astype(np.float64), up.astype(np.float64)
    with np.errstate(all="ignore"):
        error = Gating(**options).error(wide_gate, 0, wide_up, 0, chip_errors)
        return with_rounding(error, gated_activation(gate, up, **options), gate.dtype)
