"""What the host tells the ragged backward kernel. This module imports no NKI, so both use it."""

from dataclasses import dataclass

from .backward_records import BackwardLaunch
from .varlen_records import Batch


@dataclass(frozen=True)
class BackwardBucket:
    """A shape that entries are padded to, and how they go through the dense kernel's stages."""

    queries: int
    keys: int
    entries: int
    """In a turn of its run-time loop."""
    launch: BackwardLaunch
    """Its `stack` is the query heads that are gathered, and stay on chip, together."""
    masks_band: bool
    """Whether the band lies differently in each entry, so that it takes a mask."""


@dataclass(frozen=True)
class VarlenBackwardLaunch:
    batch: Batch
    buckets: tuple[BackwardBucket, ...]
    """From the smallest to the one that holds any entry."""
    far: BackwardBucket | None
    """For the keys that the last of those has no room for, if a chunk can see so many."""
    follows_band: bool
    """Whether an entry's frame of keys ends where its last query's band does, or at a real key."""
    tokens_first: tuple[str, ...]
    """The operands that are (batch, tokens, heads, dim), and not (batch, heads, tokens, dim)."""

    @property
    def chunk(self) -> int:
        """The most queries of an entry."""
        return self.buckets[-1].queries

    @property
    def block(self) -> int:
        """The most keys of a step."""
        return self.buckets[-1].launch.block
