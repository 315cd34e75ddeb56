"""What a gated activation computes. This module imports no NKI, so the host builds it too."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Gating:
    """`activation(alpha * gate) / alpha * (up + up_offset)`.

    A `limit` first caps `gate` from above, and `up` on both sides. The form of gpt-oss is
    `Gating("silu", limit=7.0, alpha=1.702, up_offset=1.0)`.
    """

    activation: str = "silu"
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0
