"""What the host tells the attention kernels. This module imports no NKI, so both use it."""

from dataclasses import dataclass

from ..spans import TILE, Span, span
from .cache_records import CacheLayout, PoolLayout

STEP_ROWS = 2 * TILE
"""Queries in a step of the forward pass. Each tile of them takes a bank of PSUM for its sums."""
DIVIDED_HEADS = 4
"""Heads whose sums are divided together, where a step has only one tile of queries."""
FIRST_LOAD = 1536
"""Keys in each part of its first load."""
WATCHED_KEYS = 1024
"""Keys whose values its guard looks at in one instruction."""
EXP_COLUMNS = 2048
"""The most in one exp of the exact path, which holds up the outputs that queue behind it."""


def key_masks(shape: tuple[int, ...] | None, group: int) -> int:
    """If a mask of this shape is one of keys: 1, or the heads if each has its own keys and mask."""
    return shape[1] if shape and shape[2] == 1 < shape[3] and 1 in (shape[1], group) else 0


@dataclass(frozen=True)
class Diagonals:
    """The band that `causal` and `window` leave: query i sees key j if low <= j - i <= high."""

    low: int
    high: int

    def visible(self, queries: Span, keys: Span) -> Span:
        """The part of `keys` that some query sees, which may be empty."""
        start = min(max(queries.start + self.low, keys.start), keys.stop)
        stop = min(queries.stop + self.high, keys.stop) if self.low <= self.high else start
        return span(start, max(stop, start))

    def to_visit(self, queries: Span, keys: int) -> Span:
        """The keys that some query sees, widened to start on a tile.

        Queries that see nothing get the one nearest key. Masking then hides it, so they come out
        as empty rows with no code of their own.
        """
        seen = self.visible(queries, span(0, keys))
        start = min(seen.start, keys - 1)
        return span(start - start % TILE, max(seen.stop, start + 1))

    def edges(self, queries: Span, keys: Span) -> tuple[Span, Span]:
        """The parts of `keys` that lie before the band, and beyond it, for some query."""
        before = min(max(queries.stop - 1 + self.low, keys.start), keys.stop)
        beyond = min(max(queries.start + self.high + 1, keys.start), keys.stop)
        return span(keys.start, before), span(beyond, keys.stop)

    def cuts(self, queries: Span, keys: Span) -> bool:
        return any(edge.size for edge in self.edges(queries, keys))

    def has_empty_rows(self, queries: Span, keys: int) -> bool:
        first_reach, last_start = queries.start + self.high, queries.stop - 1 + self.low
        return self.low > self.high or first_reach < 0 or last_start >= keys


@dataclass(frozen=True)
class Scoring:
    """The numbers that take q . k to a weight. A softcap of 0 is none."""

    scale: float
    softcap: float
    dropout: float = 0.0

    @property
    def is_capped(self) -> bool:
        return self.softcap > 0

    @property
    def factor(self) -> float:
        """What takes q . k, or under a cap its tanh, to a score without its bias."""
        return self.softcap or self.scale


@dataclass(frozen=True, order=True)
class ForwardBlocking:
    """An `AttentionPlan` with every field chosen."""

    head_block: int
    query_block: int
    key_block: int
    step: int
    piece: int
    exact: bool


@dataclass(frozen=True)
class ForwardLaunch(ForwardBlocking):
    lag: int
    """On the exact path, steps between scores and their product with the values."""
    squares: int
    """On the other, the most tiles of scores in a step."""
    copier: str
    divider: str
    """Which of "vector" and "scalar" has time to take the sums out of PSUM, and to divide them."""
    parts: int
    """What the guard divides a core's blocks into. A part is computed again as a whole."""
    scoring: Scoring
    band: Diagonals
    transpose_v: bool
    out_dtype: str
    statistics: str | None
    """What comes with the output: "lse", "row_stats" or nothing."""
    heads_by_token: tuple[Span | None, ...] = (None, None, None)
    """For each of q, k and v that comes as (batch, tokens, heads, dim), which heads are its own."""
    out_by_token: bool = False


@dataclass(frozen=True)
class DecodePlan:
    keys: int
    """The slots read of each sequence, or on a walk in each piece. In pages, whole runs."""
    splits: int
    """Parts of those keys. With more than one, the cores of a pair share every sequence."""
    run: int
    """Consecutive keys that a partition takes in a step."""
    step_heads: int
    """Key heads in a step: some of a sequence's, or a multiple of all."""
    dma_turns: bool
    """Whether the DMA transposes the keys as it loads them, rather than the tensor engine."""


@dataclass(frozen=True)
class Turns:
    """The pieces that a core takes at a time, on a walk over a ragged batch."""

    first: int
    later: tuple[int, ...]
    """In an iteration of each run-time loop. Each size is half the one before."""
    most_pieces: int
    """Of one sequence."""


@dataclass(frozen=True)
class DecodeLaunch:
    """A plan, and what the kernel's tensors don't show of its problem."""

    plan: DecodePlan
    turns: Turns | None
    scoring: Scoring
    statistics: str | None
    out_dtype: str
    kv_heads: int
    tokens: int
    cache: CacheLayout
    mask: PoolLayout | None
    sliding: bool
    left: int
    all_seen: int
    """So many slots, from 0, every token is known to see. They need no mask."""
    packs: bool
    """Whether the matmuls take an fp8 cache as it is. If not, the DMA widens it."""
    sums_by_matmul: bool
    gpsimd_subtracts: bool
    """These two take passes over the scores off the vector engine."""
