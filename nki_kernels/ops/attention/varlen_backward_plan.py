"""The plan of the ragged backward pass, by rules of thumb: its buckets, and their turns.

Finer buckets pad less and longer turns stall less, and both take instructions.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from nki_kernels.chips import Chip
from nki_kernels.core import costs
from nki_kernels.core.op import Priced
from nki_kernels.core.split import MAX_BYTES
from nki_kernels.kernels.attention.backward_records import BackwardBlocking, BiasSharing
from nki_kernels.kernels.attention.varlen_backward_entries import find_chunks
from nki_kernels.kernels.attention.varlen_backward_records import (
    BackwardBucket,
    VarlenBackwardLaunch,
)
from nki_kernels.kernels.attention.varlen_entries import Lengths
from nki_kernels.kernels.attention.varlen_records import Batch
from nki_kernels.kernels.spans import TILE, ceil_div, round_up
from nki_kernels.ops.attention import backward_cost, backward_launch, backward_plan
from nki_kernels.ops.attention.backward_plan import AttentionBackwardPlan
from nki_kernels.ops.attention.backward_time import Timing
from nki_kernels.ops.attention.cache import MAX_INDEX
from nki_kernels.ops.attention.problem import AttentionProblem, Band
from nki_kernels.ops.attention.varlen_plan import VarlenProblem
from nki_kernels.ops.attention.varlen_table import ArrayReader
from nki_kernels.runtime.settings import current

PINS = ("block", "stack", "transposed_sums", "max_instructions")
"""The fields of an `AttentionBackwardPlan` that mean something here."""
WIDEST = 4
"""The blocks of keys in an entry."""
STALL_NS = 40_000
"""What a turn loses to its loop, to its first loads and to its last stores."""
TURN_NS, WIDE_TURN_NS = 350_000, 150_000
"""A bucket's last turn is half empty. Few entries share a wide bucket, so its turns are short."""
STACK_TOKENS = 4096
"""Queries that are gathered together, over all heads, for which GpSimd issues transfers in time."""


class Shape(NamedTuple):
    """A bucket: one entry as a dense problem, its plan, and the entries of a turn."""

    problem: AttentionProblem
    plan: BackwardBlocking
    entries: int
    masks_band: bool
    ns: float
    instructions: int

    @property
    def sizes(self) -> tuple[int, int]:
        return self.problem.queries, self.problem.keys


@dataclass(frozen=True)
class RaggedPlan:
    batch: Batch
    buckets: tuple[Shape, ...]
    far: Shape | None
    follows_band: bool

    def record(self, dtypes: dict[str, str], tokens_first: Collection[str]) -> VarlenBackwardLaunch:
        def bucket(shape: Shape) -> BackwardBucket:
            dense = backward_launch.record_of(shape.problem, shape.plan, dtypes, BiasSharing())
            return BackwardBucket(*shape.sizes, shape.entries, dense, shape.masks_band)

        buckets, far = tuple(map(bucket, self.buckets)), bucket(self.far) if self.far else None
        return VarlenBackwardLaunch(self.batch, buckets, far, self.follows_band, (*tokens_first,))

    def ns(self, lengths: Lengths, chip: Chip, lnc: int) -> float:
        """The time of a batch whose lengths the host can read."""
        launch, p = self.record({}, ()), self.buckets[0].problem
        number = np.arange(lengths.candidates(self.batch, launch.chunk))
        entry, waiting, height, width, _ = find_chunks(ArrayReader(), number, lengths, launch)
        total = (self.far.ns + STALL_NS) * entry.far[waiting].sum() if self.far else 0
        for shape in self.buckets:
            fits = waiting & (height <= shape.sizes[0]) & (width <= shape.sizes[1])
            total += ceil_div(fits.sum(), shape.entries) * (shape.entries * shape.ns + STALL_NS)
            waiting = waiting & ~fits
        sums = 10 * self.batch.rows * self.batch.keys * p.kv_heads * (p.dim + p.v_dim)
        return costs.launch_ns(lnc) + STALL_NS + total + costs.dma_ns(chip, lnc, sums / lnc)


def foreign_pins(pins: AttentionBackwardPlan) -> list[str]:
    return [name for name, value in vars(pins).items() if value is not None and name not in PINS]


def priced(problem: VarlenProblem, chip: Chip, lnc: int, pins: AttentionBackwardPlan) -> Priced:
    """The time is that of sequences of the most keys."""
    batch, longest = problem.batch, problem.longest
    fitting = (n for n in (512, 256) if _most_heads(longest, chip, n, n) >= 1)
    block = pins.block or next(fitting, TILE)
    if _most_heads(longest, chip, block, block) < 1 and block > TILE:
        raise ValueError(
            f"plan has block={block}, which doesn't fit SBUF at this head dim: lower it"
        )
    pins, chunk = replace(pins, block=block), min(block, round_up(longest.queries, TILE))
    follows_band = batch.right is not None and batch.right <= block
    reach = longest.keys + (max(batch.right or 0, 0) if follows_band else 0)
    if batch.left is not None and batch.right is not None:
        reach = min(reach, max(chunk + batch.left + batch.right, 1))

    def shape(queries: int, keys: int, is_far: bool = False) -> Shape:
        return _shape(problem, chip, lnc, pins, (queries, keys), follows_band, is_far)

    widest = min(round_up(reach, TILE), WIDEST * block)
    buckets = tuple(shape(*sizes) for sizes in _sizes(chunk, block, widest, follows_band))
    far = shape(chunk, widest, is_far=True) if reach > widest else None
    entries = ceil_div(problem.tokens, chunk) * max(reach / widest / (1 + follows_band), 1)
    instructions = sum(each.instructions for each in (*buckets, far) if each)
    instructions += _other_instructions(problem, lnc)
    rows = batch.rows * max(batch.queries * longest.heads, batch.keys * longest.kv_heads)
    if (excess := rows / most_rows(max(longest.dim, longest.v_dim))) > 1:
        # It counts as so many launches' instructions, which has the call cut that small.
        instructions = max(instructions, math.ceil(excess * current().max_instructions))
    ns = costs.launch_ns(lnc) + entries * (buckets[-1].ns + STALL_NS)
    return Priced(RaggedPlan(batch, buckets, far, follows_band), ns, instructions)


def most_rows(dim: int) -> int:
    """The most rows of a float32 tensor, a token of a head each, that a gather can number."""
    return min(MAX_INDEX - 1, MAX_BYTES // (4 * dim))


def _sizes(chunk: int, block: int, widest: int, follows_band: bool) -> list[tuple[int, int]]:
    """(queries, keys), smallest first. Under a causal mask a short chunk is a sequence's first."""
    grain = round_up(block // 2, TILE)
    sizes = {(side, side) for side in range(TILE, chunk, TILE)}
    sizes |= {(chunk, keys) for keys in (chunk, *range(block, widest, grain), widest)}
    if not follows_band:
        sizes |= {(chunk, TILE), (TILE, 2 * block), (min(grain, chunk), widest)}
    return sorted({(q, min(k, widest)) for q, k in sizes}, key=lambda x: (x[0] * x[1], x))


def _shape(
    whole: VarlenProblem,
    chip: Chip,
    lnc: int,
    pins: AttentionBackwardPlan,
    sizes: tuple[int, int],
    follows_band: bool,
    is_far: bool,
) -> Shape:
    assert pins.block
    (queries, keys), left, right = sizes, whole.batch.left, whole.batch.right
    band, masks_band = Band(), left is not None or (right is not None and not follows_band)
    if follows_band and right is not None and not is_far:
        own = keys - queries - right
        band, masks_band = Band(None if left is None else own - left, own + right), False
    low, high = band.bounds(queries, keys)
    problem = replace(whole.longest, queries=queries, keys=keys, low=low, high=high)

    is_wide = keys > pins.block
    transposed = is_wide and backward_plan.layouts(problem)[0]
    transposed = transposed if pins.transposed_sums is None else pins.transposed_sums
    wanted = pins.stack or max(STACK_TOKENS // queries // (1 + is_wide), problem.group)
    stack = max(min(wanted, _most_heads(problem, chip, queries, min(keys, pins.block))), 1)
    plan = BackwardBlocking(pins.block, stack, False, 0, stack, transposed, queries, 1)

    groups = ceil_div(problem.kv_heads, lnc)
    walk = backward_cost.walk(problem, plan)
    ns = Timing(problem, chip, lnc, plan, walk).launch_ns(groups) - costs.launch_ns(lnc)
    entries = round((WIDE_TURN_NS if is_wide else TURN_NS) / ns)
    entries = min(entries, 8 if queries == TILE else 4, ceil_div(whole.tokens, 2 * queries))
    entries = 1 if is_far else max(entries, 1)
    size = entries * _entry_instructions(problem, chip, lnc, plan)
    return Shape(problem, plan, entries, masks_band, ns, size)


def _entry_instructions(p: AttentionProblem, chip: Chip, lnc: int, plan: BackwardBlocking) -> int:
    """An upper bound, from what each head, each key head and each stack of them takes."""
    rows, columns, q, v = (
        ceil_div(x, TILE) for x in (*backward_cost.step_shape(p, plan), p.dim, p.v_dim)
    )
    blocks, groups = ceil_div(p.keys, plan.block), ceil_div(p.kv_heads, lnc)
    heads = groups * p.group if p.kv_heads > 1 else ceil_div(p.heads, lnc)
    stacks = ceil_div(groups, max(plan.stack // p.group, 1)) * ceil_div(p.group, plan.stack)

    def transposes(tokens: int) -> int:
        """Of a head's two operands, and of its gradients if their sums are transposed."""
        each = (
            backward_cost.transposing(chip, tokens, n, 1 if n == 1 else n * tokens) for n in (q, v)
        )
        return sum(each) + plan.transposed_sums * (q + v) * 2 * tokens

    step = backward_cost.step_instructions(p, chip, plan) + rows * (2 + plan.transposed_sums)
    of_keys = max(groups, stacks) * (transposes(columns) + 2 * (q + v)) + stacks * (
        20 + 8 * columns + 8 * rows
    )
    of_queries = heads * (transposes(rows) + 2 * rows + 1) + stacks * (40 + 8 * rows)
    if chip.generation < 3:  # A gather for each tile of a stack's operands.
        of_keys, of_queries = of_keys + stacks * 4 * columns, of_queries + stacks * 8 * rows
    return blocks * (heads * step + of_keys + 50) + of_queries + 50


def _most_heads(problem: AttentionProblem, chip: Chip, queries: int, keys: int) -> int:
    """The query heads of a stack that fit SBUF, beside the next stack and their keys."""
    size, (q, v) = problem.itemsize, (ceil_div(dim, TILE) for dim in (problem.dim, problem.v_dim))
    head = queries * (size * (4 * q + 4 * v) + 4 * q + 4 * problem.drops)
    kv_head = keys * (size * (6 * q + 4 * v) + 8 * (q + v))
    room = chip.sbuf_bytes - keys * (queries // TILE * (7 * size + 4) + 40)
    if room < problem.group * head + kv_head:
        return (room - kv_head) // head
    return room // (problem.group * head + kv_head) * problem.group


def _other_instructions(problem: VarlenProblem, lnc: int) -> int:
    """For the table, and to zero and round whole tensors."""
    batch, p = problem.batch, problem.longest
    elements = batch.queries * p.heads * p.dim + 5 * batch.keys * p.kv_heads * (p.dim + p.v_dim)
    chunks = ceil_div(problem.tokens // TILE + batch.rows + 2048, TILE)
    return batch.rows * elements // (lnc * TILE * 4096) + 150 * chunks
