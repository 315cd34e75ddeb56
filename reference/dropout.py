"""Which of attention's weights dropout keeps, in whole numbers."""

from dataclasses import dataclass
from typing import Any

import numpy as np

TERMS, DRAWS = 64, 2**16
_QUERIES, _KEYS, _SIGNS = range(3)


@dataclass
class Dropout:
    """Each head has 64 signs, and each position a code of 64 numbers. For query i and key j:

    draw = |sum(signs * code(i) * code(j))| mod 65536, and it is kept if draw >= rate * 65536
    """

    rate: float
    signs: np.ndarray
    origin: tuple[int, int] = (0, 0)
    """The positions of query 0 and key 0: for a packed sequence, where it starts."""

    @classmethod
    def of(cls, rate: float, seed: Any, batch: int, heads: int) -> "Dropout":
        """`seed` is an integer, or the (batch, heads, 64) signs themselves."""
        if seed is None:
            raise ValueError("seed is None: pass the one that the op was given")
        if np.ndim(seed):
            return cls(float(rate), np.asarray(seed, np.float64))
        bits = np.random.PCG64([_SIGNS, int(seed)]).random_raw((batch, heads, TERMS)) >> 63
        return cls(float(rate), 1 - 2.0 * bits)

    @property
    def gain(self) -> float:
        return 1 / (1 - self.rate) if self.rate < 1 else 0.0

    def keep(self, queries: range, keys: range) -> np.ndarray:
        """Boolean (batch, heads, queries, keys). float64 holds these sums exactly."""
        rows, columns = map(_codes, (_QUERIES, _KEYS), (queries, keys), self.origin)
        sums = (self.signs[:, :, None] * rows) @ columns.T
        return np.abs(sums).astype(np.int64) % DRAWS >= round(self.rate * DRAWS)


def dropout_mask(shape: tuple[int, int, int, int], dropout: float, seed: Any) -> np.ndarray:
    """True where `nk.attention` keeps a weight, for scores of (batch, heads, queries, keys)."""
    return Dropout.of(dropout, seed, *shape[:2]).keep(range(shape[2]), range(shape[3]))


def _codes(axis: int, positions: range, origin: int) -> np.ndarray:
    stream = np.random.PCG64([axis]).advance((origin + positions.start) * TERMS)
    codes = (stream.random_raw((len(positions), TERMS)) >> 55) - 256.0
    codes[:, 0] = 3 * 2**10 if axis == _QUERIES else 2**12
    return codes
