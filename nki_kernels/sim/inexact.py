"""The errors that users report of a chip's arithmetic, which the simulator makes on request."""

import contextlib
import os
from collections.abc import Iterator
from contextvars import ContextVar

import numpy as np

from .numerics import F32, rounded

VARIABLE = "NKI_KERNELS_CHIP_ERRORS"
ACTIVATION_ERROR = 1e-5
"""Relative to the function's value."""
EXACT_FUNCTIONS = frozenset(("copy", "relu", "abs", "square", "sign"))
_RIPPLE = 25.0
"""In radians for each unit of input: like a table's error, it keeps its sign over a stretch."""

_CHOSEN: ContextVar[bool] = ContextVar("chip_errors")


@contextlib.contextmanager
def chip_errors(enabled: bool = True) -> Iterator[None]:
    """Within the block, the simulator's activations and fp8 sums err as a chip's reportedly do."""
    token = _CHOSEN.set(bool(enabled))
    try:
        yield
    finally:
        _CHOSEN.reset(token)


def chip_errors_chosen() -> bool:
    """What `chip_errors` has chosen; then the environment."""
    text = os.environ.get(VARIABLE, "").strip()
    if text not in ("", "0", "1"):
        raise ValueError(f"{VARIABLE} must be 0 or 1, not {text!r}")
    return _CHOSEN.get(text == "1")


def from_table(x: np.ndarray, exact: np.ndarray) -> np.ndarray:
    """A function's values at `x` with an error that depends on `x` alone, and is none at 0."""
    return exact * (1 + F32(ACTIVATION_ERROR) * np.nan_to_num(np.sin(F32(_RIPPLE) * x)))


def double_row_product(stationary: np.ndarray, moving: np.ndarray) -> np.ndarray:
    """stationary.T @ moving, with the sum of each pair of rows rounded to 11 significant bits."""
    total = np.zeros((stationary.shape[1], moving.shape[1]), F32)
    for row in range(0, len(moving), 2):
        total += rounded(stationary[row : row + 2].T @ moving[row : row + 2], "tfloat32")
    return total
