"""What the host tells the ragged kernel. This module imports no NKI, so both use it.

Each *entry* of the table of work is a small dense attention: some consecutive queries of one
sequence, against all the keys that they see. Entries are padded to the shape of a *bucket*. The
kernel has a run-time loop for each bucket, and a *turn* of that loop takes a batch of entries.

Padding goes before the queries, and the *frame* of keys ends where the last query's band does. So
`causal` and `window` are the same band in every entry of a bucket, and padding is a mask of keys.
"""

from dataclasses import dataclass
from enum import IntEnum

from .cache_records import PoolLayout
from .records import ForwardLaunch


class Field(IntEnum):
    """The columns of the table. A row of zeros only fills up a turn, and stores nothing."""

    BATCH = 0
    """The row of a padded batch, or of the block table."""
    FIRST_QUERY = 1
    QUERY_END = 2
    FIRST_KEY = 3
    LAST_KEY = 4
    FRAME_END = 5


@dataclass(frozen=True)
class Turns:
    """How a bucket's entries go through the dense kernel's loops."""

    entries: int
    heads: int
    """Whole groups, or a part of one. They divide the problem's."""
    launch: ForwardLaunch


@dataclass(frozen=True)
class Bucket:
    """A shape of entries. The one with no `keys` takes the queries that see none."""

    queries: int
    keys: int
    usual: Turns
    rest: Turns | None = None
    """Shorter ones, for the entries that don't fill a usual turn. Without, it is filled up."""
    again: Turns | None = None
    """On the exact path, if the usual turns have a guard."""
    is_row: bool = False
    """Whether an entry is a whole padded row. Only the last bucket's may be."""


@dataclass(frozen=True)
class Batch:
    """The sizes of a ragged batch. Packed tokens are one row, and pages have no rows of keys."""

    rows: int
    queries: int
    keys: int
    left: int | None
    right: int | None
    """The keys that a query sees before and after its own. If `left` is a limit, so is this."""


@dataclass(frozen=True)
class VarlenLaunch:
    batch: Batch
    buckets: tuple[Bucket, ...]
    """By queries and then by keys, after the one with no keys."""
    capacity: int
    """The entries that the table has room for in each."""
    heads: int
    group: int
    dtype: str
    out_dtype: str
    q: PoolLayout
    k: PoolLayout
    v: PoolLayout
    out: PoolLayout
    lse: PoolLayout | None
    codes: tuple[PoolLayout, ...]
    """Dropout's, for the queries and for the keys, or none."""
