"""The ragged kernel's plan: its buckets, and the shape of each one's turns.

A turn is a dense problem, which the dense planner blocks. The rest are rules of thumb. Finer
buckets pad less and longer turns stall less, and both take instructions.
"""

import contextlib
import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nki_kernels import checks
from nki_kernels.chips import LOOP_ITERATION_NS, MAX_INSTRUCTIONS, Chip
from nki_kernels.core import costs
from nki_kernels.core.op import Priced
from nki_kernels.kernels.attention.records import ForwardBlocking
from nki_kernels.kernels.attention.varlen_entries import BLOCK
from nki_kernels.kernels.attention.varlen_records import Batch, Bucket, Turns
from nki_kernels.kernels.spans import TILE, ceil_div, round_up
from nki_kernels.ops.attention import exact_cost, forward_cost, forward_plan
from nki_kernels.ops.attention.forward_plan import AttentionPlan
from nki_kernels.ops.attention.problem import AttentionProblem, Band
from nki_kernels.runtime.settings import current

TURN_TILES = 1200
"""A core's tiles of scores in a turn of blocks."""
ROW_TILES = 4 * TURN_TILES
"""The same in a turn of tall entries."""
QUERY_TILES = 3
"""Finishing a tile of queries takes about as long as this many of scores."""
MOST_ENTRIES = 16
MOST_BUCKETS = 8
"""In a doubling of the keys. A plan with room for so many has room for longer turns too."""
MAX_KEY_BLOCK = 2048
LONGEST_ROW = 4096
"""Up to here a kernel has room for tall entries."""
TRIANGLES = (2048, 3072)
INDEX_NS = 5_000
"""From the start of a turn to its first gather."""


@dataclass(frozen=True)
class VarlenPlan:
    """How the ragged kernel groups its work. Pin any fields, and the planner chooses the rest."""

    query_block: int | None = None
    """The most queries of a sequence that share a load of their keys: 128, 256 or 512."""
    buckets: int | None = None
    """How many there are for each doubling of the keys: 1, 2, 4 or 8."""
    exact: bool | None = None
    """True always finds the row maxima, and takes fewer instructions."""

    def __post_init__(self) -> None:
        if self.exact is not None:
            object.__setattr__(self, "exact", checks.flag("plan's exact", self.exact))
        for name, allowed in (("query_block", (128, 256, 512)), ("buckets", (1, 2, 4, 8))):
            value = getattr(self, name)
            if value is not None and checks.integer(f"plan's {name}", value) not in allowed:
                choices = checks.one_of([str(each) for each in allowed])
                raise ValueError(f"plan has {name}={value}: pass {choices}")


@dataclass(frozen=True)
class VarlenProblem:
    batch: Batch
    longest: AttentionProblem
    """One sequence of the most queries and keys, with no band."""
    is_staged: bool
    """Whether keys are converted on their way from the cache."""
    has_whole_rows: bool = False
    """Whether a padded row that hides little should be one entry."""

    @property
    def tokens(self) -> int:
        return self.batch.rows * self.batch.queries


class _Turns(NamedTuple):
    """The dense problem of a turn, and its plan."""

    problem: AttentionProblem
    plan: AttentionPlan
    ns: float
    instructions: int


class Buckets(NamedTuple):
    """(queries, keys) of each, with its turns: the usual ones, the rest and those again."""

    turns: dict[tuple[int, int], tuple[_Turns, _Turns | None, _Turns | None]]
    row: tuple[int, int] | None
    """Which of them takes whole rows."""

    @property
    def instructions(self) -> int:
        return sum(each.instructions for some in self.turns.values() for each in some if each)

    def records(self, out_dtype: str, statistics: str | None) -> tuple[Bucket, ...]:
        def record(turns: _Turns) -> Turns:
            launch = forward_plan.record(turns.problem, turns.plan, out_dtype, statistics)
            return Turns(turns.problem.batch, turns.problem.heads, launch)

        return tuple(
            Bucket(
                *shape,
                record(usual),
                rest and record(rest),
                again and record(again),
                shape == self.row,
            )
            for shape, (usual, rest, again) in self.turns.items()
        )

    def ns(self, counts: np.ndarray, heads: int) -> float:
        """The time of the turns that so many entries in each bucket take."""
        total = 0.0
        for (usual, rest, _), count in zip(
            self.turns.values(), counts.ravel().tolist(), strict=True
        ):
            odd = count % usual.problem.batch if rest else 0
            for turns, entries in ((usual, count - odd), (rest or usual, odd)):
                total += (
                    turns.ns * ceil_div(entries, turns.problem.batch) * heads / turns.problem.heads
                )
        return total


def plans(problem: VarlenProblem, chip: Chip, lnc: int, pins: VarlenPlan) -> Iterator[Priced]:
    """Those that fit a launch, the best first. Their times are for sequences of the most keys."""
    limit, least = current().max_instructions, None
    blocks = (BLOCK, TILE) if problem.longest.queries > BLOCK - TILE else (TILE,)
    paths = [pins.exact] if pins.exact is not None else [False, True]
    for block, exact, count in itertools.product(
        [pins.query_block] if pins.query_block else blocks,
        paths if forward_cost.can_guard(problem.longest, chip) else [True],
        [pins.buckets] if pins.buckets else (8, 4, 2, 1),
    ):
        plan = VarlenPlan(block, count, exact)
        buckets = buckets_of(problem, chip, lnc, plan)
        size = buckets.instructions + _table_instructions(problem)
        least = min(size, least or size)
        if size <= limit:
            counts = np.zeros(len(buckets.turns), int)
            counts[-1] = ceil_div(problem.tokens, max(buckets.turns)[0])
            ns = costs.launch_ns(lnc) + buckets.ns(counts, problem.longest.heads)
            yield Priced(plan, ns, size)
    if least and least > limit:
        raise ValueError(
            f"sequences of up to {problem.longest.keys:,} keys take {least:,} instructions, and "
            f"can't be cut into launches within max_instructions={limit}: raise that, pass a "
            "smaller max_seqlen_k, or give long sequences to nk.attention"
        )


@functools.lru_cache(maxsize=256)
def buckets_of(problem: VarlenProblem, chip: Chip, lnc: int, plan: VarlenPlan) -> Buckets:
    """Lone tiles are the smaller part of the work, so they get fewer buckets and shorter turns."""
    block, count = plan.query_block or TILE, plan.buckets or 1
    turns: dict = {(block, 0): (*(_empty_turns(problem, block, n) for n in (4, 1)), None)}
    for queries in sorted({TILE, block}):
        for keys in _key_counts(problem, queries, count if queries == block else 1):
            turns[queries, keys] = _bucket(problem, chip, lnc, plan, _entry(problem, queries, keys))
    if block < BLOCK or count == 1 or plan.exact:
        return Buckets(turns, None)
    row, room = _whole_row(problem), MAX_INSTRUCTIONS - _table_instructions(problem)
    tall: dict = {}
    for shape in filter(None, [row, *(_triangles(problem, row) if count == MOST_BUCKETS else ())]):
        with contextlib.suppress(ValueError):  # A head's keys have to stay on chip.
            more = {shape: _bucket(problem, chip, lnc, plan, _entry(problem, *shape))}
            if shape == row or Buckets(turns | tall | more, row).instructions <= room:
                tall |= more
    return Buckets(turns | {x: tall[x] for x in sorted(tall, key=lambda x: x == row)}, row)


def _is_causal(problem: VarlenProblem) -> bool:
    """With neither a window nor segments."""
    sides = problem.batch.left, problem.batch.right
    return sides == (None, 0) and not problem.longest.has_segments


def _triangles(problem: VarlenProblem, row: tuple[int, int] | None) -> list[tuple[int, int]]:
    """The shapes of those that a causal sequence can nearly fill."""
    longest = problem.longest
    if not _is_causal(problem) or longest.keys > LONGEST_ROW:
        return []
    most = round_up(min(longest.queries, longest.keys), TILE)
    return [(side, side) for side in TRIANGLES if side <= most and (side, side) != row]


def _whole_row(problem: VarlenProblem) -> tuple[int, int] | None:
    """Its shape, if it saves turns."""
    batch = problem.batch
    queries = round_up(batch.queries, TILE)
    keys = round_up(batch.keys if batch.right is None else batch.queries + batch.right, TILE)
    if batch.left is not None or queries <= 2 * BLOCK or max(queries, keys) > LONGEST_ROW:
        return None
    return (queries, keys) if problem.has_whole_rows else None


def _bucket(
    problem: VarlenProblem, chip: Chip, lnc: int, plan: VarlenPlan, entry: AttentionProblem
) -> tuple[_Turns, _Turns | None, _Turns | None]:
    planned = functools.partial(_planned, problem, chip, lnc)
    tiles = TURN_TILES if entry.queries == plan.query_block else TURN_TILES // 4
    turn, exact, rest = _shaped(problem, lnc, entry, tiles), bool(plan.exact), None
    # Short sequences and segments are many, and longer turns for them take few instructions.
    most_keys = entry.keys * 2 if problem.longest.has_segments else problem.longest.keys
    are_many = entry.queries == BLOCK and most_keys <= 2 * BLOCK
    if (entry.queries, entry.keys) == _whole_row(problem):
        turn = _shaped(problem, lnc, entry, ROW_TILES)
    elif entry.queries > BLOCK:
        turn = replace(_shaped(problem, lnc, entry, ROW_TILES), batch=1)
    elif plan.buckets == MOST_BUCKETS and (turn.heads < entry.heads or are_many):
        turn = _shaped(problem, lnc, entry, 2 * tiles)
    if entry.queries > TILE and turn.batch > 1:
        rest = planned(replace(turn, batch=ceil_div(turn.batch, 4)), exact)
    usual, short = planned(turn, exact), _shaped(problem, lnc, entry, TURN_TILES // 6)
    return usual, rest, None if usual.plan.exact else planned(short, True)


def _key_counts(problem: VarlenProblem, queries: int, in_a_doubling: int) -> Iterator[int]:
    left, right, most = problem.batch.left, problem.batch.right, problem.longest.keys
    if right is not None and left is None:
        most += min(right, queries - 1)
    elif right is not None and left is not None:
        most = min(most + right, left + right + queries)
    most, keys = round_up(max(most, 1 if right is None else queries), TILE), queries
    while keys < most:
        yield keys
        keys += max(queries, 2 ** (keys.bit_length() - 1) // in_a_doubling)
    yield most


def _entry(problem: VarlenProblem, queries: int, keys: int) -> AttentionProblem:
    """One of a bucket, with all heads."""
    left, right, own = problem.batch.left, problem.batch.right, keys - queries
    band = Band() if right is None else Band(None if left is None else own - left - right, own)
    low, high = band.bounds(queries, keys)
    has_segments = problem.longest.has_segments and queries == TILE
    sizes: dict = {"queries": queries, "keys": keys, "low": low, "high": high}
    return replace(problem.longest, **sizes, mask_shape=(1, 1, 1, keys), has_segments=has_segments)


def _shaped(
    problem: VarlenProblem, lnc: int, entry: AttentionProblem, tiles: int
) -> AttentionProblem:
    """The turn whose size is nearest to so many tiles a core."""
    queries = entry.queries
    each = entry.visible_pairs / TILE**2 + QUERY_TILES * queries // TILE
    most = min(problem.tokens // (queries if queries > TILE else TILE // 2), MOST_ENTRIES)
    if queries == BLOCK and problem.has_whole_rows and _is_causal(problem):
        most = min(most, problem.batch.rows)  # Each block of a row sees more keys than the last.
    shapes = [(1, heads) for heads in _head_counts(entry)]
    shapes += [(2**power, entry.heads) for power in range(1, most.bit_length())]

    def misfit(shape: tuple[int, int]) -> float:
        heads = shape[0] * shape[1]
        idles = lnc * ceil_div(heads, lnc) / heads
        return idles**4 * max(ratio := each * heads / lnc / tiles, 1 / ratio)

    return _with_shape(entry, *min(shapes, key=misfit))


@functools.lru_cache(maxsize=4096)
def _planned(
    problem: VarlenProblem, chip: Chip, lnc: int, turn: AttentionProblem, exact: bool
) -> _Turns:
    """The dense planner's cheapest blocks that leave room for the gathers."""
    queries, keys, most = turn.queries, turn.keys, MAX_KEY_BLOCK
    # A block of keys hides the gathers of the next, so none should be short.
    level = round_up(ceil_div(keys, ceil_div(keys, most)), TILE)
    pins = [
        AttentionPlan(None, min(queries, BLOCK), level, exact=exact),
        AttentionPlan(None, TILE, exact=exact),
    ]
    if queries > BLOCK and not exact:
        pins, most = [AttentionPlan(key_block=keys, exact=False)], keys
    for priced in (each for pin in pins for each in _dense_plans(turn, chip, lnc, pin)):
        blocks = ForwardBlocking(**vars(priced.plan))
        room = chip.sbuf_bytes - forward_cost.sbuf_bytes(turn, chip, blocks)
        if blocks.key_block <= most and _staging_bytes(turn, blocks) <= room:
            count = priced.instructions + _gather_instructions(problem, turn, chip, lnc, blocks)
            count -= 0 if blocks.exact else exact_cost.instructions(turn, chip, lnc, blocks)
            ns = priced.ns - costs.launch_ns(lnc) + LOOP_ITERATION_NS + INDEX_NS
            return _Turns(turn, priced.plan, ns, count)
    raise ValueError(
        f"a turn of {queries} queries and {keys:,} keys doesn't fit {chip.name}'s SBUF"
    )


def _dense_plans(turn: AttentionProblem, chip: Chip, lnc: int, pins: AttentionPlan) -> list[Priced]:
    try:
        return list(forward_plan.plans(turn, chip, lnc, pins))
    except ValueError:  # The pinned block is too large for these heads.
        return []


def _empty_turns(problem: VarlenProblem, queries: int, entries: int) -> _Turns:
    entry = _entry(problem, queries, queries)
    turn = _with_shape(entry, entries, entry.heads)
    heads = max(count for count in _head_counts(entry) if count <= 16)
    plan = AttentionPlan(heads, queries, queries, queries, BLOCK, exact=True)
    stores = entries * entry.heads // heads * (2 * queries // TILE)
    return _Turns(turn, plan, LOOP_ITERATION_NS + INDEX_NS + 400 * stores, 12 * stores)


def _head_counts(entry: AttentionProblem) -> list[int]:
    """Those that a turn can take: whole groups or a part of one, and as many in every turn."""
    counts = (count for count in range(1, entry.heads + 1) if entry.heads % count == 0)
    return [count for count in counts if count % entry.group == 0 or entry.group % count == 0]


def _with_shape(entry: AttentionProblem, entries: int, heads: int) -> AttentionProblem:
    return replace(entry, batch=entries, heads=heads, kv_heads=ceil_div(heads, entry.group))


def _staging_bytes(turn: AttentionProblem, blocks: ForwardBlocking) -> int:
    """Beside the dense kernel's: gathered rows, the mask of keys across a tile, and indices."""
    tiles = max(blocks.key_block, blocks.query_block) // TILE
    rows = 2 * tiles * max(turn.dim, turn.v_dim) * turn.itemsize
    across = blocks.key_block * (10 + 8 * turn.has_segments) * blocks.exact
    shared = min(turn.keys, TURN_TILES * TILE // 2)  # Longer turns have no heads to keep them for.
    return rows + across + 40 * shared // TILE + 4096


def _gather_instructions(
    problem: VarlenProblem, turn: AttentionProblem, chip: Chip, lnc: int, blocks: ForwardBlocking
) -> int:
    work = exact_cost.work_of(turn, lnc, blocks)
    entries, key_blocks = ceil_div(turn.batch, lnc), ceil_div(turn.keys, blocks.key_block)
    queries = blocks.query_block if turn.queries > BLOCK else turn.queries
    total = work.q_blocks * 2 * queries / TILE
    total += entries * (40 + 45 * (key_blocks + turn.queries // queries))
    total += blocks.exact * work.kv_blocks * (3 + blocks.key_block / TILE * (chip.generation < 3))
    if problem.is_staged or turn.dim > TILE or turn.itemsize > 2:
        total += (work.loaded_keys / TILE + work.query_tiles) * ceil_div(turn.dim, TILE) / 2
    if chip.generation < 3:  # A gather for each tile: of q, k and v, and of their pages or masks.
        total += work.query_tiles + 2 * work.loaded_keys / TILE + 4 * entries * turn.keys / TILE
    return int(total + problem.is_staged * (work.strips + work.pieces))


def _table_instructions(problem: VarlenProblem) -> int:
    """Of building it on the chip, for some hundreds of sequences."""
    searches = 8 * ceil_div(problem.batch.keys, 2048) * problem.longest.has_segments
    return (problem.tokens // TILE**2 + 4) * (110 + searches)
