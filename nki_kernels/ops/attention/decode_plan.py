"""Planning decode attention: even steps or a walk, the size of a step, and the splits."""

import functools
import itertools
from collections import Counter
from collections.abc import Iterator

from nki_kernels.chips import LOOP_ITERATION_NS, MAX_INSTRUCTIONS, PARTITIONS, Chip
from nki_kernels.core import costs
from nki_kernels.core.op import Call, Priced
from nki_kernels.kernels.attention.decode_schedule import MOST_ZEROS, key_pieces, keys_a_pack
from nki_kernels.kernels.attention.records import DecodePlan
from nki_kernels.kernels.spans import ceil_div, round_up
from nki_kernels.ops.attention import decode_walk
from nki_kernels.ops.attention.decode_cost import StepShape
from nki_kernels.ops.attention.decode_problem import (
    MAX_SEQUENCES,
    DecodePins,
    DecodeProblem,
    may_be_padded,
    slots_in_use,
)
from nki_kernels.runtime.settings import current

MAX_PIECE_BYTES = {2: 12 * 1024, 3: 16 * 1024, 4: 16 * 1024}
"""Of a partition, by generation. Up to nine are alive at once: keys, values and transposed keys."""
MAX_SCORES = 2048
USUAL_KEYS = 4096
"""Of a sequence, over all its heads: what a walk's pieces are sized for, whatever the lengths."""
WORTH_A_KERNEL = 1.5
"""A server's batches and lengths share a few walks, and would each need their own even steps."""
WALK_NS = 14_000.0
"""Fitted: listing the pieces before a walk, and merging the sequence where its cores meet."""


def problem_of(call: Call) -> DecodeProblem:
    """Even steps or a walk, whichever suits this call's lengths."""
    settings, even = current(), DecodeProblem.of(call)
    if call.pins.splits or even.batch > MAX_SEQUENCES:
        return even
    walk = even.as_walk(call)
    best = next(iter(plans(walk, settings.chip, settings.lnc, call.pins)), None)
    fits = best is not None and best.instructions <= settings.max_instructions
    return walk if best and fits and _walk_is_better(call, even, walk, best.plan) else even


def _walk_is_better(call: Call, even: DecodeProblem, walk: DecodeProblem, plan: DecodePlan) -> bool:
    chip, lnc, used = current().chip, current().lnc, slots_in_use(call)
    if used and even.batch == 1:
        return False
    pieces = decode_walk.pieces_of(call, walk, plan)
    turns = decode_walk.turns_for(walk, plan, lnc, pieces if used else None)
    walk_ns = _walk_ns(walk, plan, decode_walk.taken(turns, ceil_div(pieces, lnc)), chip, lnc)
    is_full = used and len(used[1]) == even.batch and used[1].min() > even.reach - PARTITIONS
    margin = WORTH_A_KERNEL if may_be_padded(call) and not is_full else 1
    return all(walk_ns < margin * each.ns for each in plans(even, chip, lnc, call.pins)[:1])


@functools.lru_cache(maxsize=1024)
def plans(problem: DecodeProblem, chip: Chip, lnc: int, pins: DecodePins) -> tuple[Priced, ...]:
    """The legal plans, cheapest first. There are none if one sequence is too much for a launch."""
    if problem.walks:
        priced = [_priced_walk(problem, plan, chip, lnc) for plan in _walks(problem, chip)]
    else:
        priced = [
            _priced(problem, plan, chip, lnc)
            for plan in _candidates(problem, chip, lnc, pins.splits)
        ]
    return tuple(sorted(priced, key=lambda each: each.ns))


def _priced(problem: DecodeProblem, plan: DecodePlan, chip: Chip, lnc: int) -> Priced:
    steps = _group_steps(problem, plan, chip, lnc)
    each = sum(shape.instructions * count for shape, count in steps.items())
    groups = ceil_div(problem.batch, _group(problem, plan))
    on_a_core = groups if plan.splits > 1 else ceil_div(groups, lnc)
    return Priced(plan, _launch_ns(plan, groups, steps, chip, lnc), 100 + int(on_a_core * each))


def _priced_walk(problem: DecodeProblem, plan: DecodePlan, chip: Chip, lnc: int) -> Priced:
    """On average half of a sequence's last piece is empty."""
    steps = _group_steps(problem, plan, chip, lnc)
    usual = min(problem.reach, max(USUAL_KEYS // problem.kv_heads, 512))
    pieces = (max(problem.batch * usual, problem.reach) / plan.keys + problem.batch / 2) / lnc
    unrolled = 3 * decode_walk.longest_turn(problem, plan) + 1
    each = sum(shape.instructions * count for shape, count in steps.items())
    others = 400 + problem.heads * problem.tokens * problem.v_dim // MOST_ZEROS
    return Priced(plan, _walk_ns(problem, plan, [pieces], chip, lnc), others + int(unrolled * each))


def _walk_ns(problem: DecodeProblem, plan: DecodePlan, turns: list, chip: Chip, lnc: int) -> float:
    """For turns of so many pieces."""
    steps = _group_steps(problem, plan, chip, lnc)
    piece_ns = sum(shape.busy_ns(chip, lnc) * count for shape, count in steps.items())
    turn_ns = LOOP_ITERATION_NS + max(shape.latency_ns(chip, lnc) for shape in steps)
    return (
        costs.launch_ns(lnc)
        + WALK_NS
        - LOOP_ITERATION_NS
        + len(turns) * turn_ns
        + sum(turns) * piece_ns
    )


def _walks(problem: DecodeProblem, chip: Chip) -> Iterator[DecodePlan]:
    for run, heads in _step_sizes(problem, chip):
        keys = min(PARTITIONS, problem.capacity // run, ceil_div(problem.reach, run) + 1) * run
        if keys and decode_walk.is_possible(
            problem, plan := DecodePlan(keys, 1, run, heads, False)
        ):
            yield plan


def _step_sizes(problem: DecodeProblem, chip: Chip) -> Iterator[tuple[int, int]]:
    """The runs and the counts of key heads that fit on chip together."""
    widest = max(round_up(problem.dim, PARTITIONS), problem.v_dim)
    most_tiles = MAX_PIECE_BYTES[chip.generation] // (widest * problem.itemsize(chip))
    for run, heads in itertools.product(_runs(problem, most_tiles), _head_counts(problem, chip)):
        rows = min(PARTITIONS, heads * problem.head_rows)
        if heads * run <= most_tiles and run * rows <= MAX_SCORES:
            yield run, heads


def _candidates(
    problem: DecodeProblem, chip: Chip, lnc: int, splits: int | None
) -> Iterator[DecodePlan]:
    # A split of less than a tile of keys would only repeat work.
    most_splits = ceil_div(problem.reach, PARTITIONS)
    counts = sorted({min(count, most_splits) for count in ([splits] if splits else [1, lnc])})
    # The DMA transposes from trn2, and is sure to only from an address known at compile time.
    is_plain = not (problem.gathers or problem.is_fp8) and problem.dim <= PARTITIONS
    by_dma = sorted({False, is_plain and chip.generation >= 3})
    for run, heads in _step_sizes(problem, chip):
        keys = _keys_read(problem, run)
        # Each tile of keys takes two matmuls at least.
        if 2 * problem.kv_heads * (keys // PARTITIONS) > lnc * MAX_INSTRUCTIONS:
            continue
        for count, dma_transposes in itertools.product(counts, by_dma):
            yield DecodePlan(keys, count, run, heads, dma_transposes)


def _head_counts(problem: DecodeProblem, chip: Chip) -> list[int]:
    """Even parts of a sequence's key heads, and those of several, if their rows fit a tile."""
    counts = {ceil_div(problem.kv_heads, parts) for parts in range(1, problem.kv_heads + 1)}
    # Sequences share a load only if they start at one slot. On trn1 they would also share a NaN.
    if not (problem.sliding or problem.walks) and chip.generation >= 3:
        counts |= {problem.kv_heads * min(problem.batch, 2**power) for power in range(6)}
    return sorted(
        count for count in counts if count == 1 or count * problem.head_rows <= PARTITIONS
    )


def _runs(problem: DecodeProblem, longest: int) -> list[int]:
    """A run lies within one page. In a contiguous cache it may have any length."""
    if problem.page_size:
        return [run for run in range(1, longest + 1) if problem.page_size % run == 0]
    tiles = max(1, problem.reach // PARTITIONS)
    even = {ceil_div(tiles, 2**halvings) for halvings in range(tiles.bit_length() + 1)}
    powers = {2**power for power in range(tiles.bit_length())}
    return sorted(run for run in (powers if problem.walks else even | powers) if run <= longest)


def _keys_read(problem: DecodeProblem, run: int) -> int:
    if not problem.page_size:
        return problem.reach
    # A window may begin anywhere in its first run.
    slots = problem.reach + (run - 1 if problem.sliding else 0)
    return min(ceil_div(slots, run) * run, problem.capacity)


def _group(problem: DecodeProblem, plan: DecodePlan) -> int:
    """The sequences that share their steps."""
    return ceil_div(plan.step_heads, problem.kv_heads)


def _group_steps(
    problem: DecodeProblem, plan: DecodePlan, chip: Chip, lnc: int
) -> Counter[StepShape]:
    """How many steps of each shape a group takes, on the busier core if the two share it."""
    cores = lnc if plan.splits > 1 else 1
    parts = list(key_pieces(plan, problem.page_size > 0 or problem.walks, cores, cores - 1))
    pieces = Counter((*part[1:], part.slice.stop > problem.all_seen) for part in parts)
    most_rows = PARTITIONS // problem.tokens * problem.tokens
    steps: Counter[StepShape] = Counter()
    for heads, head_blocks in _cut(_group(problem, plan) * problem.kv_heads, plan.step_heads):
        for rows, row_blocks in _cut(heads * problem.head_rows, most_rows):
            for (partitions, run, is_masked), count in pieces.items():
                shape = StepShape(
                    partitions=partitions,
                    run=run,
                    heads=heads,
                    sequences=_group(problem, plan),
                    rows=rows,
                    dma_transposes=plan.dma_turns,
                    pack=keys_a_pack(run, problem.dim) if problem.packs(chip) else 0,
                    is_masked=is_masked,
                    problem=problem,
                    steps=len(parts),
                    splits_keys=cores > 1,
                )
                steps[shape] += head_blocks * row_blocks * count
    return steps


def _cut(count: int, size: int) -> list[tuple[int, int]]:
    """(size, how many) of the pieces of `count`."""
    return [pair for pair in ((size, count // size), (count % size, 1)) if all(pair)]


def _launch_ns(
    plan: DecodePlan, groups: float, steps: Counter[StepShape], chip: Chip, lnc: int
) -> float:
    """A step takes as long as its busiest engine, and the last one's latency comes on top."""
    group_ns = sum(shape.busy_ns(chip, lnc) * count for shape, count in steps.items())
    if plan.splits == 1:
        blocks = round(sum(count / shape.steps for shape, count in steps.items()))
        groups = ceil_div(int(groups) * blocks, lnc) / blocks
    return (
        costs.launch_ns(lnc)
        + groups * group_ns
        + max(shape.latency_ns(chip, lnc) for shape in steps)
    )
