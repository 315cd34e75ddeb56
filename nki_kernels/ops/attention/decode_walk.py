"""Planning decode's walk over a ragged batch: how many pieces a core has, and in which turns."""

import numpy as np

from nki_kernels.core.op import Call
from nki_kernels.kernels.attention.records import DecodePlan, Turns
from nki_kernels.kernels.spans import TILE, ceil_div
from nki_kernels.ops.attention.decode_problem import DecodeProblem, slots_in_use

LONGEST_TURN = 64
"""In steps. An iteration of a run-time loop, with its pipeline's filling, costs about three."""
FIRST_TURNS = (2, 4, 6, 8, 12, 16, 20, 24, 32, 40, 48, LONGEST_TURN)
"""The buckets, where the host can count the pieces. A core with more than the last also loops."""
LOOPS = 4
MAX_BLOCKS = 16
"""Of a sequence's queries. Each keeps a state on chip, and takes a step for each piece."""
MAX_TURNS = 2048


def blocks_of(problem: DecodeProblem, plan: DecodePlan) -> int:
    rows = TILE // problem.tokens * problem.tokens
    return ceil_div(problem.kv_heads, plan.step_heads) * ceil_div(problem.head_rows, rows)


def most_pieces(problem: DecodeProblem, plan: DecodePlan) -> int:
    """Of one sequence. In pages its first visible key may lie anywhere in a run."""
    slots = problem.reach + (plan.run - 1 if problem.page_size else 0)
    return ceil_div(min(slots, problem.capacity), plan.keys)


def longest_turn(problem: DecodeProblem, plan: DecodePlan) -> int:
    """In pieces."""
    return LONGEST_TURN >> (blocks_of(problem, plan) - 1).bit_length()


def is_possible(problem: DecodeProblem, plan: DecodePlan) -> bool:
    pieces = problem.batch * most_pieces(problem, plan)
    return blocks_of(problem, plan) <= MAX_BLOCKS and pieces <= MAX_TURNS * longest_turn(
        problem, plan
    )


def pieces_of(call: Call, problem: DecodeProblem, plan: DecodePlan) -> int:
    """Of the batch, as the kernel counts them. Where the host can't, a guess that prices plans."""
    if (used := slots_in_use(call)) is None:
        is_full = call.limit < call.capacity or isinstance(call.lengths, np.ndarray)
        share = (0.5, 0.75, 1)[is_full + (is_full and call.starts is None)]
        return problem.batch * ceil_div(int(share * problem.reach) + 1, plan.keys + 1)
    first, stop = used
    first = first - first % plan.run if problem.page_size else first
    return int(np.maximum(call.sinks is not None, -((first - stop) // plan.keys)).sum())


def turns_for(problem: DecodeProblem, plan: DecodePlan, lnc: int, pieces: int | None) -> Turns:
    """For so many pieces, or for any number."""
    longest, most = longest_turn(problem, plan), most_pieces(problem, plan)
    if pieces is None:
        share = ceil_div(problem.batch * most, lnc)
        first = min(share, longest, max(ceil_div(problem.batch, lnc), longest // 16))
        longest = min(longest, 1 << (share - first - 1).bit_length())
    else:
        share = ceil_div(pieces, lnc)
        first = min(longest, next((each for each in FIRST_TURNS if each >= share), longest))
    later = tuple(filter(None, (longest >> loop for loop in range(LOOPS)))) if share > first else ()
    return Turns(first, later, most)


def taken(turns: Turns, share: int) -> list[int]:
    """The size of each turn that a core with so many pieces takes."""
    sizes, waiting = [turns.first], max(0, share - turns.first)
    for size in turns.later:
        count = (waiting + turns.later[-1] - 1) // size
        sizes, waiting = sizes + [size] * count, max(0, waiting - size * count)
    return sizes
