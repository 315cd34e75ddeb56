"""Planning decode attention: the bucket of lengths, the size of a step, and the splits."""

import functools
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace

from nki_kernels.arrays import as_dtype
from nki_kernels.chips import LAUNCH_NS, MAX_INSTRUCTIONS, PARTITIONS, Chip
from nki_kernels.kernels.attention.decode_geometry import core_pieces
from nki_kernels.plan.arithmetic import ceil_div
from nki_kernels.plan.decode_cost import StepShape

MAX_TOKENS = 16
MAX_HEADS = 1024
MAX_CAPACITY = 2**22
"""The kernel counts slots in float32, and divides them exactly up to here."""
MAX_POOL_RUNS = 2**24
"""It numbers the runs of a pool of pages in float32 too."""
MAX_SPAN_BYTES = 2**32
"""A tile whose rows span this much of HBM is reported to wrap around."""
MAX_PIECE_BYTES = 16 * 1024
"""Of a partition. Up to eight pieces are alive at once: keys, values and turned keys."""
MAX_SCORES = 2048
MAX_SEQUENCES = 512


def bucket(length: int) -> int:
    """The number of keys that the kernel for this length reads: one compilation serves them all.

    Buckets are 128, 256, 512, 1024, and then two to each doubling: 1536, 2048, 3072 and so on.
    """
    power = max(PARTITIONS, 1 << (max(length, 1) - 1).bit_length())
    return power * 3 // 4 if 1024 < length <= power * 3 // 4 else power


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

    @property
    def itemsize(self) -> int:
        return as_dtype(self.dtype).itemsize

    @property
    def head_rows(self) -> int:
        """The queries that share a key head."""
        return self.heads // self.kv_heads * self.tokens

    @property
    def slot_bytes(self) -> int:
        """One slot of all the heads of the larger of the two caches."""
        return self.kv_heads * max(self.dim, self.v_dim) * self.itemsize


@dataclass(frozen=True)
class DecodePlan:
    """What the kernel is told: the problem's fields that its tensors don't show, then choices."""

    kv_heads: int
    tokens: int
    v_dim: int
    capacity: int
    page_size: int
    sliding: bool
    left: int
    scale: float
    softcap: float
    out_dtype: str
    return_lse: bool
    keys: int
    """The problem's reach, in whole runs if the cache is paged."""
    splits: int
    """Parts of those keys. With more than one, the cores of a pair share every sequence."""
    run: int
    """Consecutive keys that a partition takes in a step."""
    step_heads: int
    """Key heads in a step."""
    sequences: int
    """Sequences in a launch."""


@functools.lru_cache(maxsize=1024)
def priced_plans(
    problem: DecodeProblem, chip: Chip, lnc: int, splits: int | None = None
) -> tuple[tuple[float, DecodePlan], ...]:
    """The legal plans with their nanoseconds, cheapest first.

    There are none if a single sequence is too much for a launch.
    """
    priced = []
    for plan in _candidates(problem, lnc, splits):
        steps = _sequence_steps(problem, plan, lnc)
        if most := _most_sequences(problem, steps):
            launches = ceil_div(problem.batch, most)
            fitted = replace(plan, sequences=ceil_div(problem.batch, launches))
            priced.append((launches * _launch_ns(problem, fitted, steps, chip, lnc), fitted))
    return tuple(sorted(priced, key=lambda pair: pair[0]))


def _candidates(problem: DecodeProblem, lnc: int, splits: int | None) -> Iterator[DecodePlan]:
    # A split of less than a tile of keys would only repeat work.
    most_splits = ceil_div(problem.reach, PARTITIONS)
    counts = sorted({min(count, most_splits) for count in ([splits] if splits else [1, lnc])})
    widest = max(ceil_div(problem.dim, PARTITIONS) * PARTITIONS, problem.v_dim)
    most_tiles = MAX_PIECE_BYTES // (widest * problem.itemsize)
    most_heads = min(problem.kv_heads, max(1, PARTITIONS // problem.head_rows))
    head_counts = {ceil_div(problem.kv_heads, units) for units in range(1, problem.kv_heads + 1)}
    for run in _runs(problem, most_tiles):
        keys = _keys_read(problem, run)
        # Each tile of keys takes three matmuls at least.
        if 3 * problem.kv_heads * (keys // PARTITIONS) > lnc * MAX_INSTRUCTIONS:
            continue
        for heads in sorted(head_counts):
            rows = min(PARTITIONS, heads * problem.head_rows)
            if heads > most_heads or heads * run > most_tiles or run * rows > MAX_SCORES:
                break
            for count in counts:
                yield DecodePlan(
                    kv_heads=problem.kv_heads,
                    tokens=problem.tokens,
                    v_dim=problem.v_dim,
                    capacity=problem.capacity,
                    page_size=problem.page_size,
                    sliding=problem.sliding,
                    left=problem.left,
                    scale=problem.scale,
                    softcap=problem.softcap,
                    out_dtype=problem.out_dtype,
                    return_lse=problem.return_lse,
                    keys=keys,
                    splits=count,
                    run=run,
                    step_heads=heads,
                    sequences=problem.batch,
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


def _sequence_steps(problem: DecodeProblem, plan: DecodePlan, lnc: int) -> Counter[StepShape]:
    """How many steps of each shape a sequence takes, on the busier core if the two share it."""
    cores = lnc if plan.splits > 1 else 1
    parts = core_pieces(plan.keys, plan.splits, plan.run, plan.page_size > 0, cores, cores - 1)
    pieces = Counter((lanes, run) for _, lanes, run in parts)
    most_rows = PARTITIONS // problem.tokens * problem.tokens
    steps: Counter[StepShape] = Counter()
    for heads, head_units in _cut(problem.kv_heads, plan.step_heads):
        for rows, row_units in _cut(heads * problem.head_rows, most_rows):
            for (lanes, run), count in pieces.items():
                shape = StepShape(
                    lanes=lanes,
                    run=run,
                    heads=heads,
                    rows=rows,
                    dim=problem.dim,
                    v_dim=problem.v_dim,
                    itemsize=problem.itemsize,
                    paged=plan.page_size > 0,
                    unit_steps=len(parts),
                    shared=cores > 1,
                )
                steps[shape] += head_units * row_units * count
    return steps


def _cut(count: int, size: int) -> list[tuple[int, int]]:
    """(size, how many) of the pieces of `count`."""
    return [pair for pair in ((size, count // size), (count % size, 1)) if all(pair)]


def _most_sequences(problem: DecodeProblem, steps: Counter[StepShape]) -> int:
    instructions = sum(shape.instructions * count for shape, count in steps.items())
    most = min(MAX_SEQUENCES, int((MAX_INSTRUCTIONS - 100) / instructions))
    if problem.page_size:
        return most
    # Offsets into the cache are signed 32-bit counts of elements.
    return min(most, (MAX_SPAN_BYTES - 1) // (problem.capacity * problem.slot_bytes))


def _launch_ns(
    problem: DecodeProblem, plan: DecodePlan, steps: Counter[StepShape], chip: Chip, lnc: int
) -> float:
    """Steps overlap their loads with their arithmetic, but for the first load and the last sums."""
    sequence_ns = sum(
        max(shape.load_ns(chip, lnc), shape.compute_ns(chip)) * count
        for shape, count in steps.items()
    )
    exposed_ns = max(min(shape.load_ns(chip, lnc), shape.compute_ns(chip)) for shape in steps)
    sequences: float = plan.sequences
    if plan.splits == 1:
        units = round(sum(count / shape.unit_steps for shape, count in steps.items()))
        sequences = ceil_div(plan.sequences * units, lnc) / units
    return LAUNCH_NS + sequences * sequence_ns + exposed_ns
