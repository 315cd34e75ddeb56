"""Cutting a forward pass that is too large for one launch into several."""

import math
from dataclasses import dataclass

from nki_kernels.chips import MAX_INSTRUCTIONS, PARTITIONS
from nki_kernels.plan.arithmetic import ceil_div
from nki_kernels.plan.attention_problem import AttentionProblem
from nki_kernels.plan.launch_limit import MAX_ELEMENTS

AXES = ("batch", "heads", "queries", "keys")
MAX_QUERIES = 2**21
"""More than a launch can unroll. Pricing a plan takes time with the queries, so they go first."""
MAX_KEYS = 2**22
"""In one launch. With more, 128 rows of a float32 bias could span the 4 GiB at which DMA wraps."""


@dataclass(frozen=True)
class Cut:
    """Slices of `size` that cover the `length` of one of the scores' `AXES`."""

    axis: int
    length: int
    size: int

    @property
    def parts(self) -> int:
        return ceil_div(self.length, self.size)


def cut_for_size(problem: AttentionProblem) -> Cut | None:
    """A cut that the tensors' sizes call for under any plan. Its parts may need more cuts."""
    if problem.queries > MAX_QUERIES:
        return _cut(problem, 2, MAX_QUERIES / problem.queries)
    if problem.keys > MAX_KEYS:
        return _cut(problem, 3, MAX_KEYS / problem.keys)
    kv_shape = (problem.batch, problem.kv_heads, problem.keys, max(problem.dim, problem.v_dim))
    for shape in (kv_shape, problem.bias_shape, problem.mask_shape):
        if shape and math.prod(shape) > MAX_ELEMENTS:
            axis = next(axis for axis, size in enumerate(shape) if size > 1)
            return _cut(problem, axis, MAX_ELEMENTS / math.prod(shape))
    return None


def cut_for_instructions(problem: AttentionProblem, instructions: int) -> Cut | None:
    """A cut if one launch would unroll too far. Its parts may need more cuts."""
    share = MAX_INSTRUCTIONS / instructions
    if share >= 1:
        return None
    if problem.batch > 1:
        return _cut(problem, 0, share)
    if problem.heads > 1:
        return _cut(problem, 1, share)
    if problem.queries > PARTITIONS:
        # The slice with the longest rows has to fit, not the average one.
        longest = min(problem.keys, problem.high - problem.low + 1) * problem.queries
        evenness = max(problem.visible_pairs / longest, 0.5) if longest > 0 else 1
        return _cut(problem, 2, share * evenness)
    return _cut(problem, 3, share)


def _cut(problem: AttentionProblem, axis: int, share: float) -> Cut:
    """Even slices of whole groups or tiles, each at most `share` of the axis or else just one."""
    length = getattr(problem, AXES[axis])
    unit = (1, problem.group if problem.kv_heads > 1 else 1, PARTITIONS, PARTITIONS)[axis]
    units = ceil_div(length, unit)
    most = min(max(int(length * share) // unit, 1), units - 1)
    return Cut(axis, length, ceil_div(units, ceil_div(units, most)) * unit)
