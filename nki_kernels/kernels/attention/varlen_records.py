"""The table of work for ragged attention. This module imports no NKI, so the host uses it too.

Each *entry* of the table is a small dense attention: some consecutive queries of one sequence, for
a few key heads, against all the keys that they see. Entries are padded to the shape of a *bucket*.
A kernel has a run-time loop for each bucket, and a *turn* of that loop takes a batch of entries.

Padding goes before the queries, and the keys are placed by the last query's own key. So `causal`
and `window` are the same band in every entry of a bucket, and padding is only a mask of keys.
"""

from dataclasses import dataclass
from enum import IntEnum

from .records import Diagonals


class Field(IntEnum):
    """The columns of the table. Queries and keys are counted along their tensor's tokens."""

    FIRST_QUERY = 0
    """One past the last in an entry that only fills up a turn, and stores nothing."""
    LAST_QUERY = 1
    FIRST_KEY = 2
    LAST_KEY = 3
    OWN_KEY = 4
    """The last query's, which need not be among the keys."""
    BATCH = 5
    KV_HEAD = 6
    """The first of the bucket's `kv_heads`."""


@dataclass(frozen=True)
class Bucket:
    """A shape of entries. One with no `keys` takes the queries that see none."""

    queries: int
    keys: int
    kv_heads: int
    entries: int
    """In a turn, for all cores together."""
    before: int
    """How many of its keys come before the last query's own."""
    band: Diagonals


@dataclass(frozen=True)
class Strides:
    """Where a token of a head lies in a tensor that is seen as rows, of a head dim each."""

    batch: int
    head: int
    token: int
