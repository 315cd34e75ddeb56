"""Planning decode attention: the bucket of lengths, the size of a step, and the splits."""

import itertools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np

from nki_kernels.arrays import as_dtype
from nki_kernels.chips import MAX_INSTRUCTIONS, PARTITIONS, Chip
from nki_kernels.core import costs
from nki_kernels.core.op import Arrays, Call, Priced
from nki_kernels.kernels.attention.decode_schedule import key_pieces
from nki_kernels.kernels.attention.records import DecodeLaunch, DecodePlan, Scoring
from nki_kernels.kernels.spans import ceil_div, round_up
from nki_kernels.ops.attention.decode_cost import StepShape
from nki_kernels.ops.attention.problem import statistics
from nki_kernels.runtime.kernel import load

MAX_TOKENS = 16
MAX_HEADS = 1024
MAX_CAPACITY = 2**22
"""The kernel counts slots in float32, and divides them exactly up to here."""
MAX_POOL_RUNS = 2**24
"""It numbers the runs of a pool of pages in float32 too."""
MAX_PIECE_BYTES = 16 * 1024
"""Of a partition. Up to eight pieces are alive at once: keys, values and transposed keys."""
MAX_SCORES = 2048
MAX_SEQUENCES = 512


def bucket(length: int) -> int:
    """The number of keys that the kernel for this length reads: one compilation serves them all.

    Buckets are 128, 256, 512, 1024, and then two to each doubling: 1536, 2048, 3072 and so on.
    """
    power = max(PARTITIONS, 1 << (max(length, 1) - 1).bit_length())
    return power * 3 // 4 if 1024 < length <= power * 3 // 4 else power


def slots_a_key(call: Call) -> int:
    """The slots in one step along the axis "keys": a page, or a single one."""
    return call.sizes.get("page_size", 1)


def filled(call: Call) -> int:
    """The slots that the lengths' bucket covers: all, if the host can't read the lengths."""
    capacity = call.sizes["keys"] * slots_a_key(call)
    if not isinstance(call.lengths, np.ndarray):
        return capacity
    return min(capacity, bucket(int(call.lengths.max()) - call.first_key))


@dataclass(frozen=True)
class DecodePins:
    splits: int | None = None


@dataclass(frozen=True)
class DecodeProblem:
    """One decode call. All the lengths of a bucket make the same problem."""

    batch: int
    heads: int
    kv_heads: int
    tokens: int
    dim: int
    v_dim: int
    dtype: str
    capacity: int
    """Slots of a sequence: of its cache, or of all the pages that its table can list."""
    reach: int
    """Slots of a sequence that the kernel has to read."""
    scale: float
    out_dtype: str
    sliding: bool = False
    """Whether those start where the sequence's window does, rather than at slot 0."""
    left: int = -1
    """How many keys before its own a token sees, or -1 for all."""
    pages: int = 0
    page_size: int = 0
    """0 for a contiguous cache."""
    softcap: float = 0.0
    return_lse: bool = False

    @classmethod
    def of(cls, call: Call) -> Self:
        reach = slots = filled(call)
        if call.left is not None:
            reach = min(slots, round_up(call.left + call.sizes["tokens"], PARTITIONS))
        return cls(
            **{axis: size for axis, size in call.sizes.items() if axis != "keys"},
            dtype=call.q.dtype.name,
            capacity=call.sizes["keys"] * slots_a_key(call),
            reach=reach,
            scale=call.scale,
            out_dtype=call.dtypes["out"],
            sliding=reach < slots,
            left=-1 if call.left is None else call.left,
            softcap=call.softcap,
            return_lse="lse" in call.dtypes,
        )

    @property
    def itemsize(self) -> int:
        return as_dtype(self.dtype).itemsize

    @property
    def head_rows(self) -> int:
        """The queries that share a key head."""
        return self.heads // self.kv_heads * self.tokens


def plans(problem: DecodeProblem, chip: Chip, lnc: int, pins: DecodePins) -> list[Priced]:
    """The legal plans, cheapest first. There are none if one sequence is too much for a launch."""
    if not _runs(problem, problem.page_size or 1):
        raise ValueError(
            f"the cache has {problem.pages:,} pages of {problem.page_size} slots, which a launch "
            "can't number: use a page size that is a power of two from 16 to 4096"
        )
    priced = []
    for plan in _candidates(problem, chip, lnc, pins.splits):
        steps = _group_steps(problem, plan, lnc)
        each = sum(shape.instructions * count for shape, count in steps.items())
        groups = ceil_div(problem.batch, _group(problem, plan))
        on_a_core = groups if plan.splits > 1 else ceil_div(groups, lnc)
        ns = _launch_ns(plan, groups, steps, chip, lnc)
        priced.append(Priced(plan, ns, 100 + int(on_a_core * each)))
    return sorted(priced, key=lambda each: each.ns)


def launch(call: Call, plan: DecodePlan) -> Arrays:
    batch, heads, tokens, dim = call.q.shape
    problem = call.problem
    record = DecodeLaunch(
        plan,
        Scoring(problem.scale, problem.softcap),
        statistics(call),
        out_dtype=problem.out_dtype,
        kv_heads=problem.kv_heads,
        tokens=problem.tokens,
        v_dim=problem.v_dim,
        capacity=problem.capacity,
        page_size=problem.page_size,
        sliding=problem.sliding,
        left=problem.left,
    )
    slots_a_row = plan.run if problem.page_size else 1
    lengths, sinks = call.lengths.reshape(1, batch), call.sinks
    if sinks is not None:
        sinks = np.broadcast_to(sinks.reshape(heads, 1), (batch, heads, tokens)).reshape(-1, 1)
    results = load("nki_kernels.kernels.attention.decode:decode_kernel")(
        call.q.reshape(-1, dim),
        call.k_cache.reshape(-1, slots_a_row * dim),
        call.v_cache.reshape(-1, slots_a_row * problem.v_dim),
        lengths,
        np.full_like(lengths, call.first_key) if call.first_key else None,
        None if call.block_table is None else call.block_table.reshape(-1, 1),
        sinks,
        record,
    )
    return {"out": results[0], "lse": results[1]} if record.statistics else {"out": results}


def _candidates(
    problem: DecodeProblem, chip: Chip, lnc: int, splits: int | None
) -> Iterator[DecodePlan]:
    # A split of less than a tile of keys would only repeat work.
    most_splits = ceil_div(problem.reach, PARTITIONS)
    counts = sorted({min(count, most_splits) for count in ([splits] if splits else [1, lnc])})
    # The DMA transposes from trn2, and is sure to only from an address known at compile time.
    is_static = not (problem.page_size or problem.sliding)
    by_dma = sorted({False, is_static and chip.generation >= 3 and problem.dim <= PARTITIONS})
    widest = max(round_up(problem.dim, PARTITIONS), problem.v_dim)
    most_tiles = MAX_PIECE_BYTES // (widest * problem.itemsize)
    for run, heads in itertools.product(_runs(problem, most_tiles), _head_counts(problem, chip)):
        keys = _keys_read(problem, run)
        if (
            heads * run > most_tiles
            or run * min(PARTITIONS, heads * problem.head_rows) > MAX_SCORES
        ):
            continue
        # Each tile of keys takes two matmuls at least.
        if 2 * problem.kv_heads * (keys // PARTITIONS) > lnc * MAX_INSTRUCTIONS:
            continue
        for count, dma_transposes in itertools.product(counts, by_dma):
            yield DecodePlan(keys, count, run, heads, dma_transposes)


def _head_counts(problem: DecodeProblem, chip: Chip) -> list[int]:
    """Even parts of a sequence's key heads, and those of several, if their rows fit a tile."""
    counts = {ceil_div(problem.kv_heads, parts) for parts in range(1, problem.kv_heads + 1)}
    # Sequences share a load only if they start at one slot. On trn1 they would also share a NaN.
    if not problem.sliding and chip.generation >= 3:
        counts |= {problem.kv_heads * min(problem.batch, 2**power) for power in range(6)}
    return sorted(
        count for count in counts if count == 1 or count * problem.head_rows <= PARTITIONS
    )


def _runs(problem: DecodeProblem, longest: int) -> list[int]:
    """A run lies within one page. In a contiguous cache it may have any length."""
    if problem.page_size:
        slots = problem.pages * problem.kv_heads * problem.page_size
        return [
            run
            for run in range(1, longest + 1)
            if problem.page_size % run == 0 and slots // run <= MAX_POOL_RUNS
        ]
    tiles = max(1, problem.reach // PARTITIONS)
    even = {ceil_div(tiles, 2**halvings) for halvings in range(tiles.bit_length() + 1)}
    powers = {2**power for power in range(tiles.bit_length())}
    return sorted(run for run in even | powers if run <= longest)


def _keys_read(problem: DecodeProblem, run: int) -> int:
    if not problem.page_size:
        return problem.reach
    # A window may begin anywhere in its first run.
    slots = problem.reach + (run - 1 if problem.sliding else 0)
    return min(ceil_div(slots, run) * run, problem.capacity)


def _group(problem: DecodeProblem, plan: DecodePlan) -> int:
    """The sequences that share their steps."""
    return ceil_div(plan.step_heads, problem.kv_heads)


def _group_steps(problem: DecodeProblem, plan: DecodePlan, lnc: int) -> Counter[StepShape]:
    """How many steps of each shape a group takes, on the busier core if the two share it."""
    cores = lnc if plan.splits > 1 else 1
    parts = list(key_pieces(plan, problem.page_size > 0, cores, cores - 1))
    pieces = Counter((partitions, run) for _, partitions, run in parts)
    most_rows = PARTITIONS // problem.tokens * problem.tokens
    steps: Counter[StepShape] = Counter()
    for heads, head_blocks in _cut(_group(problem, plan) * problem.kv_heads, plan.step_heads):
        for rows, row_blocks in _cut(heads * problem.head_rows, most_rows):
            for (partitions, run), count in pieces.items():
                shape = StepShape(
                    partitions=partitions,
                    run=run,
                    heads=heads,
                    sequences=_group(problem, plan),
                    rows=rows,
                    dma_transposes=plan.dma_turns,
                    dim=problem.dim,
                    v_dim=problem.v_dim,
                    dtype=problem.dtype,
                    paged=problem.page_size > 0,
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
