"""What the host tells the backward kernels. This module imports no NKI, so both use it."""

from dataclasses import dataclass

from .records import Diagonals, Scoring


@dataclass(frozen=True)
class BackwardBlocking:
    """An `AttentionBackwardPlan` with every field chosen."""

    block: int
    resident: int
    split_queries: bool
    max_instructions: int
    stack: int
    transposed_sums: bool
    query_block: int
    together: int

    @property
    def cores(self) -> int:
        """The cores that share a key head."""
        return 2 if self.split_queries else 1


@dataclass(frozen=True)
class BiasSharing:
    """How the work is ordered and shared, so that the terms of a block of dbias come in a row."""

    batch_innermost: bool = False
    """Whether a key head is walked in every batch entry before the next head is."""
    splits_positions: bool = False
    """Whether cores that split the queries each take all heads at a position."""
    copies: int = 1
    """Two if both cores have terms of one block. Each then has its own dbias, to be added."""


@dataclass(frozen=True)
class BackwardLaunch(BackwardBlocking):
    scoring: Scoring
    band: Diagonals
    transpose_v: bool
    dq_dtype: str
    dk_dtype: str
    dv_dtype: str
    dbias_dtype: str | None
    """None asks for no dbias."""
    sharing: BiasSharing
    out_by_token: bool = False
    """Whether `out` and `d_out` are (batch, queries, heads, v_dim)."""
