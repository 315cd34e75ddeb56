"""The planner of the backward pass: list the legal plans, price each, and take the cheapest."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from nki_kernels.chips import MAX_INSTRUCTIONS, Chip
from nki_kernels.core import costs
from nki_kernels.core.op import Priced
from nki_kernels.kernels.attention.records import BackwardBlocking
from nki_kernels.kernels.spans import ceil_div
from nki_kernels.ops.attention import backward_cost
from nki_kernels.ops.attention.problem import AttentionProblem

BLOCKS = (512, 384, 256, 128)
RESIDENT = (4, 2, 1)
"""No more than four: on-chip memory then stops growing at 2,048 queries."""
SWEEP = 128
"""`resident` for a single block of keys: no query block is used twice, so none has to stay."""
STACKS = (1, 2, 4)
"""The transfers of larger stacks hold up the transposes that each step waits for."""


@dataclass(frozen=True)
class AttentionBackwardPlan:
    """How the backward pass is run. Set the fields to pin; the planner fills in the others.

    No field changes more than the order of float32 sums.
    """

    block: int | None = None
    """The queries, and the keys, of one step: 128, 256, 384 or 512."""
    resident: int | None = None
    """The query blocks that stay on chip while the keys stream past."""
    split_queries: bool | None = None
    """Whether two cores share each key head's queries, rather than take whole key heads."""
    max_instructions: int | None = None
    """What a launch may unroll to, per core. Less makes more launches that compile sooner."""
    stack: int | None = None
    """The heads that one DMA instruction moves, if a block holds all queries and all keys."""

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            kind = bool if name == "split_queries" else int
            if value is not None and type(value) is not kind:
                raise TypeError(f"plan has {name}={value!r}: pass a Python {kind.__name__} or None")
        if self.block not in (None, *BLOCKS):
            raise ValueError(f"plan has block={self.block}: pass 128, 256, 384 or 512")
        for name, count in (("resident", self.resident), ("stack", self.stack)):
            if count is not None and count < 1:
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
    candidates = list(_candidates(problem, lnc, pins))
    if not candidates:
        raise ValueError(
            f"plan has stack={pins.stack}, which takes a block that holds all queries and all "
            "keys, a resident that holds a group, and split_queries=False: leave it unpinned"
        )
    needs = {plan: backward_cost.sbuf_bytes(problem, plan) for plan in candidates}
    fitting = [plan for plan in candidates if needs[plan] <= chip.sbuf_bytes]
    if not fitting:
        raise ValueError(
            f"plan={pins} needs {min(needs.values()):,} bytes of SBUF a partition, and "
            f"{chip.name} has {chip.sbuf_bytes:,}: lower block, resident or stack"
        )
    return sorted((_priced(problem, plan, chip, lnc) for plan in fitting), key=lambda p: p.ns)


def _priced(problem: AttentionProblem, plan: BackwardBlocking, chip: Chip, lnc: int) -> Priced:
    counts = backward_cost.walk(problem, plan)
    walk_ns = backward_cost.walk_ns(problem, chip, lnc, plan, counts)
    walks = ceil_div(problem.batch * problem.kv_heads * plan.cores, lnc)
    fill_ns = (1 + plan.stack) * walk_ns / max(counts.steps, 1)
    dkv_floats = problem.batch * problem.kv_heads * problem.keys * (problem.dim + problem.v_dim)
    exchange_ns = costs.dma_ns(chip, lnc, 4 * dkv_floats * (plan.cores - 1))
    instructions = walks * backward_cost.instructions(problem, chip, plan.block, counts)
    return Priced(
        plan, costs.launch_ns(lnc) + fill_ns + walks * walk_ns + exchange_ns, instructions
    )


def _candidates(
    problem: AttentionProblem, lnc: int, pins: AttentionBackwardPlan
) -> Iterator[BackwardBlocking]:
    splits = (False, True)[:lnc] if pins.split_queries is None else (pins.split_queries,)
    heads = problem.batch * problem.heads
    stacks = [pins.stack] if pins.stack else [stack for stack in STACKS if stack < 2 * heads]
    for block, split in itertools.product((pins.block,) if pins.block else BLOCKS, splits):
        residents = (SWEEP,) if problem.keys <= block else RESIDENT
        for resident in (pins.resident,) if pins.resident else residents:
            # A stack holds consecutive heads, each of them one step.
            is_short = max(problem.queries, problem.keys) <= block and problem.group <= resident
            for stack in stacks:
                if stack == 1 or (is_short and not split):
                    cap = pins.max_instructions or MAX_INSTRUCTIONS
                    yield BackwardBlocking(block, resident, split, cap, stack)
