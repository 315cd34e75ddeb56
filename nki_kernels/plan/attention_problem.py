"""What the attention planners need to know of a call: sizes and options, but no values."""

from dataclasses import dataclass

from nki_kernels.arrays import as_dtype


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

    @property
    def group(self) -> int:
        """Query heads to a key head."""
        return self.heads // self.kv_heads

    @property
    def itemsize(self) -> int:
        return as_dtype(self.dtype).itemsize

    @property
    def is_banded(self) -> bool:
        """Whether the band hides any score."""
        return (self.low, self.high) != Band().bounds(self.queries, self.keys)

    @property
    def visible_pairs(self) -> int:
        """The (query, key) pairs of one head that lie in the band."""
        return max(self._pairs_up_to(self.high) - self._pairs_up_to(self.low - 1), 0)

    @property
    def flops(self) -> int:
        """The useful work of the forward pass: both matmuls, within the band."""
        return 2 * self.batch * self.heads * self.visible_pairs * (self.dim + self.v_dim)

    def _pairs_up_to(self, diagonal: int) -> int:
        """The pairs with j - i <= diagonal: a triangle, less its corners outside the matrix."""
        side = self.queries + diagonal
        sides = (side, side - self.queries, side - self.keys, side - self.queries - self.keys)
        whole, above, beside, both = (max(n, 0) * (n + 1) // 2 for n in sides)
        return whole - above - beside + both
