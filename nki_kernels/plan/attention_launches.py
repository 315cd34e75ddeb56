"""Cutting a forward pass that would unroll too far into launches."""

from dataclasses import dataclass

from nki_kernels.chips import MAX_INSTRUCTIONS, PARTITIONS
from nki_kernels.plan.attention_problem import AttentionProblem


@dataclass(frozen=True)
class Cut:
    """Slices of one axis of the output, all of one size so that they share a compiled kernel.

    If the size doesn't divide the axis, the last slice starts early and repeats some work.
    """

    axis: int
    name: str
    slices: tuple[slice, ...]


def next_cut(problem: AttentionProblem, instructions: int) -> Cut:
    """A cut of the outermost axis that can be cut. Its parts may need to be cut further."""
    share = MAX_INSTRUCTIONS / instructions
    if problem.batch > 1:
        return Cut(0, "batch", _slices(problem.batch, share, 1))
    if problem.kv_heads > 1:
        return Cut(1, "heads", _slices(problem.heads, share, problem.group))
    if problem.heads > 1:
        return Cut(1, "heads", _slices(problem.heads, share, 1))
    if problem.queries > PARTITIONS:
        # The slice with the longest rows has to fit, not the average one.
        longest = min(problem.keys, problem.high - problem.low + 1) * problem.queries
        evenness = max(problem.visible_pairs / longest, 0.5) if longest > 0 else 1
        return Cut(2, "queries", _slices(problem.queries, share * evenness, PARTITIONS))
    raise ValueError(
        f"k has {problem.keys:,} keys in view of one tile of queries, which takes up to "
        f"{instructions:,} instructions where a launch may have {MAX_INSTRUCTIONS:,}: "
        "split the keys with mesh=nk.Mesh(keys=...), use a window, or pin wider blocks"
    )


def _slices(count: int, share: float, unit: int) -> tuple[slice, ...]:
    """Equal slices of whole units, each at most `share` of `count` unless it is a single unit."""
    units = -(-count // unit)
    most = min(max(int(count * share) // unit, 1), units - 1)
    parts = -(-units // most)
    size = -(-units // parts) * unit
    starts = [*range(0, count - size, size), count - size]
    return tuple(slice(start, start + size) for start in starts)
