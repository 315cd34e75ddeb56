"""What the host tells the kernels here. This module imports no NKI, so both use it."""

from dataclasses import dataclass

WIDE_ROW = 64
"""From this width softmax gives each row of a stack instructions of its own."""


@dataclass(frozen=True)
class SoftmaxPlan:
    folded: bool
    """Whether a row is spread over all the partitions."""
    stack: int
    """Rows that a partition holds, or has a part of, in a step."""
    chunk: int
    """The most columns that are on chip at once. A longer row is read twice."""
    scalar_thirds: int = 0
    """How many rows in three the scalar engine divides by their sum, for the vector engine."""


@dataclass(frozen=True)
class MergePlan:
    run: int
    """The rows that a partition takes at a time."""
    out_dtype: str
    statistics: str


@dataclass(frozen=True)
class NormPlan:
    eps: float
    offset: float
    chunk: int
    """This and the next two are as in `SoftmaxPlan`."""
    folded: bool = False
    stack: int = 1
    parts: int = 1
    """The neighbouring partitions that share a flat row. With several, the stack is 1."""


@dataclass(frozen=True)
class NormBackwardPlan:
    eps: float
    offset: float
    d_weight_dtype: str
    width: int
    """The columns of a block. A stack of several rows has at most 128."""
    stack: int
    resident: bool
    """Whether rows stay on chip between the two passes."""


@dataclass(frozen=True)
class RopePlan:
    interleaved: bool
    backward: bool
    from_tokens_first: bool
    """Whether what is rotated has its tokens before its heads. The next is for the result."""
    to_tokens_first: bool
    across_batch: bool
    """Whether the partitions hold different sequences, and not different tokens of one."""
    run: int
    """The most tokens of a head that a partition holds."""
    step: int
    """The elements of a partition in a step, which takes as many heads as fit in that."""
