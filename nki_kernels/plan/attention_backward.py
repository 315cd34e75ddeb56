"""The planner of the backward pass: list the legal plans, price each, and take the cheapest."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from nki_kernels.chips import LAUNCH_NS, MAX_INSTRUCTIONS, Chip
from nki_kernels.plan import attention_backward_costs as costs
from nki_kernels.plan.arithmetic import ceil_div
from nki_kernels.plan.attention_backward_boxes import Box, check_size
from nki_kernels.plan.attention_problem import AttentionProblem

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


UNPINNED = AttentionBackwardPlan()


@dataclass(frozen=True)
class Blocking:
    """An `AttentionBackwardPlan` with every field chosen."""

    block: int
    resident: int
    split_queries: bool
    max_instructions: int
    stack: int

    @property
    def cores(self) -> int:
        """The cores that share a key head."""
        return 2 if self.split_queries else 1


@dataclass(frozen=True)
class BackwardLaunch:
    """What the kernel is told. A `dbias_dtype` of "" asks for no dbias."""

    block: int
    resident: int
    split_queries: bool
    stack: int
    scale: float
    softcap: float
    low: int
    high: int
    transpose_v: bool
    dq_dtype: str
    dk_dtype: str
    dv_dtype: str
    dbias_dtype: str


@functools.lru_cache(maxsize=1024)
def legal_plans(
    problem: AttentionProblem,
    chip: Chip,
    lnc: int,
    bias_grad: bool = False,
    pins: AttentionBackwardPlan = UNPINNED,
) -> tuple[Blocking, ...]:
    """The plans that have the pinned fields and fit the chip, cheapest first. Never empty."""
    check_size(problem, lnc)
    if pins.split_queries and lnc == 1:
        raise ValueError("plan has split_queries=True, which takes LNC 2: leave it unpinned")
    candidates = list(_candidates(problem, lnc, pins))
    if not candidates:
        raise ValueError(
            f"plan has stack={pins.stack}, which takes a block that holds all queries and all "
            "keys, a resident that holds a group, and split_queries=False: leave it unpinned"
        )
    needs = {
        plan: costs.sbuf_bytes(problem, plan.block, plan.resident, plan.stack, bias_grad)
        for plan in candidates
    }
    plans = [plan for plan in candidates if needs[plan] <= chip.sbuf_bytes]
    if not plans:
        raise ValueError(
            f"plan={pins} needs {min(needs.values()):,} bytes of SBUF a partition, and "
            f"{chip.name} has {chip.sbuf_bytes:,}: lower block, resident or stack"
        )
    # A pinned cap may be too low for one large step, and yet leave room for a small one.
    least = {plan: _one_step(problem, plan, chip, bias_grad) for plan in plans}
    plans = [plan for plan in plans if least[plan] <= plan.max_instructions]
    if not plans:
        raise ValueError(
            f"plan has max_instructions={pins.max_instructions}, and a launch of one step may "
            f"take {min(least.values())}: raise it"
        )
    return tuple(sorted(plans, key=lambda plan: price_ns(problem, plan, chip, lnc, bias_grad)))


@functools.lru_cache(maxsize=4096)
def launch_box(
    problem: AttentionProblem, plan: Blocking, chip: Chip, lnc: int, bias_grad: bool
) -> Box:
    """The largest launch under the cap. Key heads are parted first, as that leaves nothing to sum.

    Then come the heads of a group, which keep one compiled shape, and last the longer length.
    """
    cores = plan.cores
    piece = replace(problem, batch=1, heads=problem.group, kv_heads=1)
    while True:
        shifted = (piece.queries, piece.keys) != (problem.queries, problem.keys)
        counts = costs.walk(piece, plan.block, plan.resident, cores, shifted)
        needed = costs.instructions(piece, chip, plan.block, counts, bias_grad)
        if needed <= plan.max_instructions:
            break
        piece = _smaller(piece, problem.group, plan, needed)
    pairs = plan.max_instructions // needed * (lnc // cores)
    kv_heads = _even_part(problem.kv_heads, pairs) if piece.heads == problem.group else 1
    batch = _even_part(problem.batch, pairs // kv_heads)
    return Box(batch, kv_heads * piece.heads, piece.queries, piece.keys)


def sinks_box(problem: AttentionProblem, lnc: int) -> Box:
    """The largest launch under the cap of the kernel that makes dsinks, which reads no key."""
    most_blocks = (MAX_INSTRUCTIONS - costs.SINKS_PER_HEAD) // costs.SINKS_PER_BLOCK
    blocks = _even_part(ceil_div(problem.queries, BLOCKS[0]), most_blocks)
    batch = _even_part(problem.batch, most_blocks // blocks)
    per_head = costs.SINKS_PER_HEAD + batch * blocks * costs.SINKS_PER_BLOCK
    heads = _even_part(problem.heads, MAX_INSTRUCTIONS // per_head * lnc)
    return Box(batch, heads, min(blocks * BLOCKS[0], problem.queries), problem.keys)


def price_ns(
    problem: AttentionProblem, plan: Blocking, chip: Chip, lnc: int, bias_grad: bool
) -> float:
    """The closed-form time of all the launches, and of the sums between them."""
    box = launch_box(problem, plan, chip, lnc, bias_grad)
    cores = plan.cores
    counts = costs.walk(problem, plan.block, plan.resident, cores, shifted=False)
    walk_ns = costs.walk_ns(problem, chip, lnc, plan.block, plan.stack, counts, bias_grad)
    pairs = box.batch * max(box.heads // problem.group, 1)
    walks = problem.batch * problem.kv_heads / pairs * ceil_div(pairs * cores, lnc)

    key_cuts = ceil_div(problem.keys, box.keys)
    query_cuts = ceil_div(problem.queries, box.queries) * ceil_div(problem.group, box.heads)
    launches = problem.batch * problem.kv_heads / pairs * key_cuts * query_cuts
    fill_ns = (1 + plan.stack) * walk_ns / max(counts.steps, 1)
    dq_floats = problem.heads * problem.queries * problem.dim * (key_cuts - 1)
    dkv_floats = problem.kv_heads * problem.keys * (problem.dim + problem.v_dim)
    summed_bytes = 8 * problem.batch * (dq_floats + dkv_floats * (query_cuts * cores - 1))
    return walks * walk_ns + launches * (LAUNCH_NS + fill_ns) + summed_bytes / chip.hbm_gbps(lnc)


def _candidates(
    problem: AttentionProblem, lnc: int, pins: AttentionBackwardPlan
) -> Iterator[Blocking]:
    splits = (False, True)[:lnc] if pins.split_queries is None else (pins.split_queries,)
    heads = problem.batch * problem.heads
    stacks = [pins.stack] if pins.stack else [stack for stack in STACKS if stack < 2 * heads]
    for block, split in itertools.product((pins.block,) if pins.block else BLOCKS, splits):
        residents = (SWEEP,) if problem.keys <= block else RESIDENT
        for resident in (pins.resident,) if pins.resident else residents:
            # The lanes of a stack are consecutive heads, each of them one step of one visit.
            is_short = max(problem.queries, problem.keys) <= block and problem.group <= resident
            for stack in stacks:
                if stack == 1 or (is_short and not split):
                    cap = pins.max_instructions or MAX_INSTRUCTIONS
                    yield Blocking(block, resident, split, cap, stack)


def _one_step(problem: AttentionProblem, plan: Blocking, chip: Chip, bias_grad: bool) -> int:
    """The instructions of the smallest launch that there can be."""
    piece = replace(problem, batch=1, heads=1, kv_heads=1)
    return costs.instructions(piece, chip, plan.block, costs.Walk(1, 1, 1, 1), bias_grad)


def _smaller(piece: AttentionProblem, group: int, plan: Blocking, needed: int) -> AttentionProblem:
    """The next size down of one key head's work."""
    if piece.heads > 1:
        fitting = min(piece.heads * plan.max_instructions // needed, piece.heads - 1)
        return replace(piece, heads=_even_part(group, max(fitting, 1)))
    longer = max(piece.queries, piece.keys)
    half = ceil_div(longer, 2 * plan.block) * plan.block
    return replace(piece, keys=half) if piece.keys == longer else replace(piece, queries=half)


def _even_part(count: int, most: int) -> int:
    """A part of at most `most`: one that divides `count`, unless that doubles the parts."""
    most = min(most, count)
    dividing = next((size for size in range(most, most // 2, -1) if count % size == 0), None)
    return dividing or ceil_div(count, ceil_div(count, most))
