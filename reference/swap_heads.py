"""The change between heads before tokens and tokens before heads, which is exact."""

from typing import Any

import numpy as np


def swap_heads(x: np.ndarray, *, mesh: Any = None) -> np.ndarray:
    return x.swapaxes(1, 2).astype(np.float64)


def swap_heads_tolerance(
    x: np.ndarray, *, mesh: Any = None, chip_errors: bool = True
) -> np.ndarray:
    return np.zeros(x.swapaxes(1, 2).shape)
