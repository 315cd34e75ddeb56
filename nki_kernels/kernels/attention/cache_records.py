"""What the host tells a kernel of a KV cache. This module imports no NKI, so both use it."""

from dataclasses import dataclass
from enum import IntEnum


@dataclass(frozen=True)
class PoolLayout:
    """Where the keys, or the values, lie in a tensor that is seen as rows of `row` elements.

    A contiguous cache is a pool with one page for each sequence. The steps count rows.
    """

    pages: int
    page_size: int
    dim: int
    row: int
    page_step: int
    head_step: int
    slot_step: int
    slab: int
    """The most pages that one gather reaches."""

    @property
    def numbering(self) -> tuple[int, ...]:
        """Pools that agree in this have a key in the same row."""
        return self.page_step, self.slot_step, self.slab


@dataclass(frozen=True)
class CacheLayout:
    k: PoolLayout
    v: PoolLayout
    entries: int
    """Of a sequence in the block table, or 0 if there is none."""

    @property
    def capacity(self) -> int:
        return max(self.entries, 1) * self.k.page_size


class Extent(IntEnum):
    """The columns of a writer's `extent`: what differs between calls that share a kernel."""

    TOKENS = 0
    """Those of each sequence that are written. Any later ones are padding."""
    SHIFT = 1
    """What takes a position to its slot."""
    STOP = 2
    """The first slot that may not be written."""
