"""A user's kernel, and an input for it."""

from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

import nki_kernels as nk

KERNELS = Path(__file__).with_name("kernels.py")
X = np.arange(24).reshape(4, 6).astype(ml_dtypes.bfloat16)


@dataclass(frozen=True)
class Step:
    size: float


@dataclass(frozen=True)
class Plan:
    steps: tuple[Step, ...]

    def factor(self):
        return sum(step.size for step in self.steps)


def scaled(x=X, factor=2.0):
    return nk.load(f"{KERNELS}:scaled")(x, factor)


def assert_doubled(result):
    assert result.dtype == X.dtype
    np.testing.assert_array_equal(result.astype(np.float32), np.arange(0, 48, 2).reshape(4, 6))
