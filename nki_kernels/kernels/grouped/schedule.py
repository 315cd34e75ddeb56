"""What the host decided for a grouped launch. It imports no NKI, so the planners share it."""

from dataclasses import dataclass, field

from ..matmul.schedule import Stream, Strips


@dataclass(frozen=True)
class Part:
    """Where a launch's operands begin, if the sizes also count earlier rows and groups."""

    first_row: int = 0
    first_group: int = 0


WHOLE = Part()


@dataclass(frozen=True)
class Pass:
    """A run-time loop, each iteration of which takes `unroll` blocks of `height` rows."""

    height: int
    unroll: int
    slack: float = field(default=0.0, kw_only=True)
    """The share of its blocks that an iteration may lack, where a next pass has the same height."""


@dataclass(frozen=True)
class ProductPass(Pass):
    """A pass of one product, with the buffers that suit its height."""

    a: Stream
    b: Stream
    out: Strips


@dataclass(frozen=True)
class GroupedSchedule:
    """`a @ b[group]` for the rows of each group."""

    passes: tuple[ProductPass, ...]
    columns: int
    divide_columns: bool
    """Whether the cores share each block by its columns, or take whole blocks in turn."""
    factor: float = 1.0
    activation: str | None = None


@dataclass(frozen=True)
class OuterSchedule:
    """`left.T @ right` over the rows of each group."""

    short: tuple[ProductPass, ...]
    """For the groups that fit one block."""
    long: tuple[ProductPass, ...]
    """For the others, if there can be any. These passes keep their strips in float32."""
    in_turns: bool = False
    """Whether the cores take whole short groups in turn. Otherwise they share each result."""
