"""The launches of the backward pass, as boxes in (batch, heads, queries, keys)."""

import itertools
from dataclasses import dataclass

from nki_kernels.chips import MAX_INSTRUCTIONS, PARTITIONS
from nki_kernels.plan.arithmetic import ceil_div
from nki_kernels.plan.attention_problem import AttentionProblem
from nki_kernels.plan.launch_limit import check_launches


@dataclass(frozen=True)
class Box:
    """The most that one launch takes of each axis. `heads` counts query heads."""

    batch: int
    heads: int
    queries: int
    keys: int

    def slices(self, problem: AttentionProblem, pinned: bool = False) -> list[tuple[slice, ...]]:
        """The boxes, in the order that they run. Too many are refused."""
        # A box that holds a part of a group must not reach into the next group.
        span = max(self.heads, problem.group)
        planes = (
            ceil_div(problem.batch, self.batch)
            * ceil_div(problem.heads, span)
            * ceil_div(span, self.heads)
        )
        longest = max(problem.queries / self.queries, problem.keys / self.keys)
        check_launches(planes * longest, _work(problem), pinned)
        squares, crossed = self._squares(problem)
        check_launches(planes * crossed, _work(problem), pinned)
        heads = [
            part
            for start in range(0, problem.heads, span)
            for part in _cut(start, min(start + span, problem.heads), self.heads)
        ]
        boxes = itertools.product(_cut(0, problem.batch, self.batch), heads, squares)
        return [(batch, part, *square) for batch, part, square in boxes]

    def _squares(self, problem: AttentionProblem) -> tuple[list[tuple[slice, slice]], int]:
        """The (queries, keys) of one head's boxes, and how many of them the band crosses.

        The others launch nothing, and are listed only so that every part of a gradient gets its
        zeros: the first row and column, or all under a bias that has both lengths.
        """
        columns = _cut(0, problem.keys, self.keys)
        lists_all = problem.bias_shape is not None and min(problem.bias_shape[2:]) > 1
        squares, crossed = [], 0
        for rows in _cut(0, problem.queries, self.queries):
            start, stop = max(rows.start + problem.low, 0), max(rows.stop + problem.high, 0)
            first, last = start // self.keys, min(ceil_div(stop, self.keys), len(columns))
            crossed += max(last - first, 0)
            check_launches(crossed, _work(problem))
            listed = [columns[0], *columns[max(first, 1) : last]]
            squares += [(rows, k) for k in (columns if lists_all or rows.start == 0 else listed)]
        return squares, crossed


def check_size(problem: AttentionProblem, lnc: int) -> None:
    """Refuse what no plan can run: each tile of queries and of scores takes an instruction."""
    tiles = max(problem.visible_pairs / PARTITIONS**2, ceil_div(problem.queries, PARTITIONS))
    check_launches(problem.batch * problem.heads * tiles / (lnc * MAX_INSTRUCTIONS), _work(problem))


def _work(problem: AttentionProblem) -> str:
    sizes = (problem.batch, problem.heads, problem.queries, problem.keys)
    return f"attention_backward of {' x '.join(f'{size:,}' for size in sizes)} scores"


def _cut(start: int, stop: int, step: int) -> list[slice]:
    return [slice(first, min(first + step, stop)) for first in range(start, stop, step)]
