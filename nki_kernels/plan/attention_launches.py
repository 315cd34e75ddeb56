"""Cutting a forward pass that would unroll too far into launches."""

from dataclasses import dataclass

from nki_kernels.chips import MAX_INSTRUCTIONS, PARTITIONS
from nki_kernels.plan.attention_problem import AttentionProblem

MAX_KEYS = 2**22
"""In one launch. With more, 128 rows of a float32 bias could span the 4 GiB at which DMA wraps."""


@dataclass(frozen=True)
class Cut:
    """Slices of one axis of the scores, all of one size so that they share a compiled kernel.

    If the size doesn't divide the axis, the last slice starts early and repeats some work. Only
    the keys' last slice is shorter instead, since their parts are summed.
    """

    axis: int
    name: str
    slices: tuple[slice, ...]


def next_cut(problem: AttentionProblem, instructions: int) -> Cut | None:
    """None if one launch will do, or else a cut, whose parts may need to be cut further."""
    if problem.keys > MAX_KEYS:
        return _cut_keys(problem.keys, MAX_KEYS / problem.keys)
    share = MAX_INSTRUCTIONS / instructions
    if share >= 1:
        return None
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
    return _cut_keys(problem.keys, share)


def _cut_keys(keys: int, share: float) -> Cut:
    size = _slices(keys, share, PARTITIONS)[0].stop
    return Cut(3, "keys", tuple(slice(start, start + size) for start in range(0, keys, size)))


def _slices(count: int, share: float, unit: int) -> tuple[slice, ...]:
    """Equal slices of whole units, each at most `share` of `count` unless it is a single unit."""
    units = -(-count // unit)
    most = min(max(int(count * share) // unit, 1), units - 1)
    parts = -(-units // most)
    size = -(-units // parts) * unit
    starts = [*range(0, count - size, size), count - size]
    return tuple(slice(start, start + size) for start in starts)
