"""The planner of the backward pass: list the legal plans, price each, and take the cheapest."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from nki_kernels.chips import MAX_INSTRUCTIONS, Chip
from nki_kernels.core.op import Priced
from nki_kernels.kernels.attention.backward_records import BackwardBlocking
from nki_kernels.kernels.spans import ceil_div
from nki_kernels.ops.attention import backward_cost
from nki_kernels.ops.attention.backward_bias import shared_axes, sharers
from nki_kernels.ops.attention.backward_time import Timing
from nki_kernels.ops.attention.problem import AttentionProblem

BLOCKS = (512, 384, 256, 128)
RESIDENT = (4, 2, 1)
"""No more than four: on-chip memory then stops growing at 4,096 queries."""
SWEEP = 128
"""`resident` for a single block of keys: no query block is used twice, so none has to stay."""
STACKS = (1, 2, 4, 8)
TEAMS = (2, 4, 8, 16)
WIDEST_TRANSPOSED = 256
"""Transposed, dk and dv take a bank of PSUM for each 128 of their dims."""


@dataclass(frozen=True)
class AttentionBackwardPlan:
    """How the backward pass is run. Set the fields to pin; the planner fills in the others.

    No field changes more than the order of float32 sums.
    """

    block: int | None = None
    """The keys of one step, and usually its queries: 128, 256, 384 or 512."""
    resident: int | None = None
    """The query blocks that stay on chip while the keys stream past."""
    split_queries: bool | None = None
    """Whether two cores share each key head's queries, rather than take whole key heads."""
    max_instructions: int | None = None
    """What a launch may unroll to, per core. Less makes more launches that compile sooner."""
    stack: int | None = None
    """The heads that one DMA instruction moves, if a block holds all queries and all keys."""
    transposed_sums: bool | None = None
    """Whether gradients are summed with the head dim, of up to 256, on the partitions."""
    query_block: int | None = None
    """The queries of one step: `block`, or 1024 with a block of 512 and no transposed sums."""
    together: int | None = None
    """The key heads that take turns at each block, so that a bias they share is loaded once."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            kind = bool if name in ("split_queries", "transposed_sums") else int
            if value is not None and type(value) is not kind:
                raise TypeError(f"plan has {name}={value!r}: pass a Python {kind.__name__} or None")
        if self.block not in (None, *BLOCKS):
            raise ValueError(f"plan has block={self.block}: pass 128, 256, 384 or 512")
        for name in ("resident", "stack", "together"):
            if (count := getattr(self, name)) is not None and count < 1:
                raise ValueError(f"plan has {name}={count}: pass 1 or more")
        if self.max_instructions is not None and not 0 < self.max_instructions <= MAX_INSTRUCTIONS:
            raise ValueError(
                f"plan has max_instructions={self.max_instructions}: pass 1 to {MAX_INSTRUCTIONS}"
            )


def plans(
    problem: AttentionProblem, chip: Chip, lnc: int, pins: AttentionBackwardPlan
) -> list[Priced]:
    """The plans that have the pinned fields and fit the chip, cheapest first. Never empty."""
    if pins.split_queries and lnc == 1:
        raise ValueError("plan has split_queries=True, which takes LNC 2: leave it unpinned")
    if pins.transposed_sums and max(problem.dim, problem.v_dim) > WIDEST_TRANSPOSED:
        raise ValueError(
            f"plan has transposed_sums=True, which takes head dims up to {WIDEST_TRANSPOSED}: "
            "leave it unpinned"
        )
    candidates = list(_candidates(problem, lnc, pins))
    if not candidates and pins.query_block and (pins.stack or 1) == 1:
        raise ValueError(
            f"plan has query_block={pins.query_block}: pass the block, or 1024 with a block of 512 "
            "and transposed_sums=False"
        )
    if not candidates:
        raise ValueError(
            f"plan has stack={pins.stack}, which takes a block that holds all queries and all "
            "keys, a resident that holds a group, together=1 and split_queries=False: "
            "leave it unpinned"
        )
    needs = {plan: backward_cost.sbuf_bytes(problem, plan) for plan in candidates}
    fitting = [plan for plan in candidates if needs[plan] <= chip.sbuf_bytes]
    if not fitting:
        raise ValueError(
            f"plan={pins} needs {min(needs.values()):,} bytes of SBUF a partition, and "
            f"{chip.name} has {chip.sbuf_bytes:,}: lower block, resident, stack or together"
        )
    return sorted((_priced(problem, plan, chip, lnc) for plan in fitting), key=lambda p: p.ns)


def _priced(problem: AttentionProblem, plan: BackwardBlocking, chip: Chip, lnc: int) -> Priced:
    counts = backward_cost.walk(problem, plan)
    walks = ceil_div(problem.batch * problem.kv_heads * plan.cores, lnc)
    instructions = backward_cost.SKIP_CHECK * bool(problem.bias_shape)
    instructions += walks * backward_cost.instructions(problem, chip, plan, counts)
    return Priced(plan, Timing(problem, chip, lnc, plan, counts).launch_ns(walks), instructions)


def _candidates(
    problem: AttentionProblem, lnc: int, pins: AttentionBackwardPlan
) -> Iterator[BackwardBlocking]:
    splits = (False, True)[:lnc] if pins.split_queries is None else (pins.split_queries,)
    heads = problem.batch * problem.heads
    # A pinned stack is cut down to the heads, so that a plan which fits a call fits its parts.
    stacks = [min(pins.stack, heads)] if pins.stack else [n for n in STACKS if n < 2 * heads]
    sums = layouts(problem) if pins.transposed_sums is None else (pins.transposed_sums,)
    blocks = (pins.block,) if pins.block else BLOCKS
    teams = (pins.together,) if pins.together else _teams(problem)
    cap = pins.max_instructions or MAX_INSTRUCTIONS
    for block, split, transposed in itertools.product(blocks, splits, sums):
        # A taller step loads less often and empties PSUM less often, but only plain sums allow it.
        may_be_tall = block == BLOCKS[0] < (pins.query_block or problem.queries) and not transposed
        heights = [
            h for h in (block, 2 * block)[: 1 + may_be_tall] if pins.query_block in (None, h)
        ]
        residents = (SWEEP,) if problem.keys <= block else RESIDENT
        for rows, resident, stack, together in itertools.product(
            heights, (pins.resident,) if pins.resident else residents, stacks, teams
        ):
            # A stack holds consecutive heads, each of them one step.
            is_short = max(problem.queries, problem.keys) <= block and problem.group <= resident
            if stack == 1 or (is_short and not split and together == 1):
                yield BackwardBlocking(
                    block, resident, split, cap, stack, transposed, rows, together
                )


def _teams(problem: AttentionProblem) -> list[int]:
    """Key heads are worth walking together only if they share a bias with a row for each query."""
    count = 1 if any(shared_axes(problem)[2:]) else sharers(problem)
    return sorted({1, *(ceil_div(count, ceil_div(count, most)) for most in TEAMS)})


def layouts(problem: AttentionProblem) -> tuple[bool, ...]:
    """Up to a dim of 64, transposed sums would leave half of the tensor engine idle."""
    return (True, False) if 64 < max(problem.dim, problem.v_dim) <= WIDEST_TRANSPOSED else (False,)
