"""What the attention planners need to know of a call: sizes and options, but no values."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from nki_kernels.arrays import Array, Spec, as_dtype
from nki_kernels.core.op import Call
from nki_kernels.kernels.attention.records import Diagonals, Scoring


@dataclass(frozen=True)
class Band:
    """Query i sees key j if low <= j - i <= high. None leaves that side open.

    `causal` and `window` both come down to a band, and so does any slice of their score matrix.
    The ops take one as `window`: `Band(None, 0)` is causal with the first query on the first key.
    """

    low: int | None = None
    high: int | None = None

    def __and__(self, other: "Band") -> "Band":
        lows = [low for low in (self.low, other.low) if low is not None]
        highs = [high for high in (self.high, other.high) if high is not None]
        return Band(max(lows, default=None), min(highs, default=None))

    def shifted(self, query_start: int, key_start: int) -> "Band":
        """The same band, for the slices of queries and keys that start at these places."""
        by = query_start - key_start
        return Band(*(None if side is None else side + by for side in (self.low, self.high)))

    def bounds(self, queries: int, keys: int) -> tuple[int, int]:
        """(low, high) as small integers, equal for all bands that mean the same at this size."""
        low = 1 - queries if self.low is None else max(self.low, 1 - queries)
        high = keys - 1 if self.high is None else min(self.high, keys - 1)
        return (low, high) if low <= high else (keys, -queries)


@dataclass(frozen=True)
class AttentionProblem:
    """One attention call. `low` and `high` are the bounds of its `Band`; a softcap of 0 is none."""

    batch: int
    heads: int
    kv_heads: int
    queries: int
    keys: int
    dim: int
    v_dim: int
    dtype: str
    scale: float
    low: int
    high: int
    softcap: float = 0.0
    transpose_v: bool = False
    bias_shape: tuple[int, ...] | None = None
    bias_dtype: str | None = None
    mask_shape: tuple[int, ...] | None = None
    has_segments: bool = False
    has_sinks: bool = False
    bias_grad: bool = False
    """Whether a backward pass makes the gradient of the bias."""
    dropout: float = 0.0

    @classmethod
    def of(cls, call: Call) -> Self:
        low, high = call.window.bounds(call.sizes["queries"], call.sizes["keys"])
        return cls(
            **call.sizes,
            dtype=call.q.dtype.name,
            scale=call.scale,
            low=low,
            high=high,
            softcap=call.softcap,
            transpose_v=call.transpose_v,
            bias_shape=None if call.bias is None else tuple(call.bias.shape),
            bias_dtype=None if call.bias is None else call.bias.dtype.name,
            mask_shape=None if call.mask is None else tuple(call.mask.shape),
            has_segments=call.q_ids is not None,
            has_sinks=call.sinks is not None,
            bias_grad=call.arguments.get("bias_grad", False),
            dropout=call.dropout,
        )

    @property
    def scoring(self) -> Scoring:
        return Scoring(self.scale, self.softcap, self.dropout)

    @property
    def band(self) -> Diagonals:
        return Diagonals(self.low, self.high)

    @property
    def drops(self) -> bool:
        return self.dropout > 0

    @property
    def group(self) -> int:
        """Query heads to a key head."""
        return self.heads // self.kv_heads

    @property
    def itemsize(self) -> int:
        return as_dtype(self.dtype).itemsize

    @property
    def option_loads(self) -> int:
        """How many of bias and mask there are."""
        return (self.bias_shape is not None) + (self.mask_shape is not None)

    @property
    def option_bytes(self) -> int:
        """Their bytes for each score."""
        bias = as_dtype(self.bias_dtype).itemsize if self.bias_dtype else 0
        return bias + (self.mask_shape is not None)

    @property
    def is_banded(self) -> bool:
        """Whether the band hides any score."""
        return (self.low, self.high) != Band().bounds(self.queries, self.keys)

    @property
    def visible_pairs(self) -> int:
        """The (query, key) pairs of one head that lie in the band."""
        return self.pairs_before(self.keys)

    def pairs_before(self, key: int) -> int:
        """The same for the keys before this one."""
        return max(self._pairs_up_to(self.high, key) - self._pairs_up_to(self.low - 1, key), 0)

    @property
    def flops(self) -> int:
        """The useful work of the forward pass: both matmuls, within the band."""
        return 2 * self.batch * self.heads * self.visible_pairs * (self.dim + self.v_dim)

    def _pairs_up_to(self, diagonal: int, keys: int) -> int:
        """The pairs with j - i <= diagonal: a triangle, less its corners outside the matrix."""
        side = self.queries + diagonal
        sides = (side, side - self.queries, side - keys, side - self.queries - keys)
        whole, above, beside, both = (max(n, 0) * (n + 1) // 2 for n in sides)
        return whole - above - beside + both


def mask_bytes(mask: Array | None) -> Array | None:
    """A mask as kernels take it: the same bytes, called uint8."""
    if isinstance(mask, Spec):
        return Spec(mask.shape, "uint8")
    return None if mask is None else mask.view(np.uint8)


def statistics(call: Call) -> str | None:
    """What a kernel gives beside its output: nothing, "lse", or each row's maximum and sum."""
    return None if "lse" not in call.dtypes else "row_stats" if call.row_stats else "lse"
