"""The order in which a core walks the score matrix in the backward pass. All of it is compile-time.

A *step* is one block of queries against one block of keys. A few query blocks of one key head
stay on chip, and each key block that any of them sees pays them a *visit*: a run of steps.

Where a whole head is one step, consecutive heads are loaded and stored together, as the *lanes*
of a stack. Any other block is the only lane of its stack.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki.language as nl

from ..tiles import TILE, Span, ceil_div, core_share, span, spans
from .backward_records import BackwardPlan
from .geometry import visible_columns


@dataclass
class Rows(nl.NKIObject):
    """A block of one head's queries, and the keys that it sees, widened to whole blocks."""

    batch: int
    head: int
    start: int
    stop: int
    size: int
    lane: int
    lanes: int
    key_start: int
    key_stop: int


@dataclass
class Visit(nl.NKIObject):
    """A block of one key head's keys. Unless it is their first, their sums so far are in HBM."""

    batch: int
    head: int
    start: int
    stop: int
    size: int
    lane: int
    lanes: int
    is_first: bool
    is_last: bool


@dataclass
class Step(nl.NKIObject):
    """Which `Rows` meet which `Visit`, by index, and whether either comes or goes with it."""

    rows: int
    visit: int
    opens_rows: bool
    closes_rows: bool
    opens_visit: bool
    closes_visit: bool


@dataclass
class Strip(nl.NKIObject):
    """A tile of a step: `size` queries from `offset` in their block, by its first `width` keys."""

    lane: int
    key_lane: int
    index: int
    offset: int
    size: int
    width: int


def schedule(
    q_shape: tuple[int, ...], k_shape: tuple[int, ...], plan: BackwardPlan
) -> tuple[list[Rows], list[Visit], list[Step], list[Visit]]:
    """This core's query blocks, visits and steps, and the key blocks that it never visits."""
    kv_heads, keys, group = k_shape[1], k_shape[2], q_shape[1] // k_shape[1]
    pairs = q_shape[0] * kv_heads
    mine = span(0, pairs) if plan.split_queries else core_share(pairs)
    rows: list[Rows] = []
    visits: list[Visit] = []
    steps: list[Step] = []
    unseen: list[Visit] = []
    for pair in range(mine.start, mine.stop):
        batch, kv_head = pair // kv_heads, pair % kv_heads
        first_row = len(rows)
        rows.extend(_query_blocks(batch, kv_head, group, q_shape[2], keys, plan))
        chunks, columns = spans(first_row, len(rows), plan.resident), spans(0, keys, plan.block)
        first_chunk, last_chunk = _first_and_last_chunks(rows, chunks, len(columns), plan.block)
        for chunk in chunks:
            for index in _seen_blocks(rows, chunk, plan.block):
                is_first = first_chunk[index] == chunk.start
                is_last = last_chunk[index] == chunk.start and not plan.split_queries
                _add_steps(steps, rows, chunk, columns[index], len(visits))
                visits.append(new_visit(batch, kv_head, columns[index], is_first, is_last))
        for index in range(len(columns)):
            if first_chunk[index] < 0:
                is_last = not plan.split_queries
                unseen.append(new_visit(batch, kv_head, columns[index], True, is_last))
    _assign_lanes(rows, plan.stack)
    _assign_lanes(visits, ceil_div(plan.stack, group))
    return rows, visits, steps, unseen


def new_visit(batch: int, kv_head: int, keys: Span, is_first: bool, is_last: bool) -> Visit:
    return Visit(batch, kv_head, keys.start, keys.stop, keys.size, 0, 1, is_first, is_last)


def step_at(steps: list[Step], index: int) -> Step:
    """Step `index`, or one that asks for nothing while the pipeline fills and drains."""
    if index >= 0 and index < len(steps):
        return steps[index]
    return Step(-1, -1, False, False, False, False)


def ends_stack(block: Rows | Visit) -> bool:
    return block.lane == block.lanes - 1


def stack_of(tensor_hbm: nl.NkiTensor, block: Rows | Visit, axis: int = 1) -> nl.NkiTensor:
    """The 3-D part of a (batch, heads, ...) tensor for a block's stack, with tokens on `axis`."""
    first = block.batch * tensor_hbm.shape[1] + block.head - block.lane
    heads = tensor_hbm.flatten_dims(0, 1)[first : first + block.lanes]
    return heads.slice(axis, block.start, block.stop)


def batches_to_load(ids_hbm: nl.NkiTensor, block: Rows | Visit, heads: int) -> list[int]:
    """Each lane's row of the segment ids, or -1 if it is that of the lane before."""
    batches = [block.batch % ids_hbm.shape[0]]
    for head in range(block.head + 1, block.head + block.lanes):
        is_new = head % heads == 0 and ids_hbm.shape[0] > 1
        batches.append(block.batch + head // heads if is_new else -1)
    return batches


def strips_of(rows: Rows, visit: Visit, opens_visit: bool, plan: BackwardPlan) -> list[Strip]:
    """The tiles of a step that see a key, last first, each cut off where the band ends.

    No strip is wider than the one before it. The first of a visit spans every key, because the
    matmul that begins a sum in PSUM has to write all of it.
    """
    strips: list[Strip] = []
    for index in range(ceil_div(rows.size, TILE) - 1, -1, -1):
        top = rows.start + index * TILE
        bottom = min(top + TILE, rows.stop)
        start, stop = visible_columns(plan.low, plan.high, top, bottom, visit.start, visit.stop)
        if start < stop:
            width = min(ceil_div(stop - visit.start, TILE) * TILE, visit.size)
            if opens_visit and len(strips) == 0:
                width = visit.size
            strips.append(Strip(rows.lane, visit.lane, index, index * TILE, bottom - top, width))
    return strips


def _query_blocks(
    batch: int, kv_head: int, group: int, queries: int, keys: int, plan: BackwardPlan
) -> list[Rows]:
    """This core's query blocks of one key head, by position and then by head.

    Blocks at one position see the same keys, so they make full use of a visit. The latest go
    first: under a causal mask their steps hide the others' loads. Cores that share the head take
    turns as 0, 1, 1, 0, which balances a causal triangle.
    """
    blocks = []
    turn = 0
    for index in range(ceil_div(queries, plan.block) - 1, -1, -1):
        top, bottom = index * plan.block, min((index + 1) * plan.block, queries)
        start, stop = visible_columns(plan.low, plan.high, top, bottom, 0, keys)
        if start < stop:
            start = start // plan.block * plan.block
            stop = min(ceil_div(stop, plan.block) * plan.block, keys)
        for head in range(kv_head * group, (kv_head + 1) * group):
            if not plan.split_queries or (turn + 1) // 2 % 2 == nl.program_id(0):
                blocks.append(Rows(batch, head, top, bottom, bottom - top, 0, 1, start, stop))
            turn += 1
    return blocks


def _seen_blocks(rows: list[Rows], chunk: Span, block: int) -> list[int]:
    """The key blocks that some query block of the chunk sees, in order."""
    seen: list[int] = []
    for index in range(chunk.stop - 1, chunk.start - 1, -1):
        if rows[index].key_start < rows[index].key_stop:
            first = max(rows[index].key_start // block, seen[-1] + 1 if len(seen) > 0 else 0)
            for column in range(first, ceil_div(rows[index].key_stop, block)):
                seen.append(column)
    return seen


def _first_and_last_chunks(
    rows: list[Rows], chunks: list[Span], count: int, block: int
) -> tuple[list[int], list[int]]:
    """For each key block, the start of the first and of the last chunk that sees it, or -1."""
    first, last = [], []
    for _ in range(count):
        first.append(-1)
        last.append(-1)
    for chunk in chunks:
        for index in _seen_blocks(rows, chunk, block):
            last[index] = chunk.start
            if first[index] < 0:
                first[index] = chunk.start
    return first, last


def _add_steps(steps: list[Step], rows: list[Rows], chunk: Span, keys: Span, visit: int) -> None:
    """Append one visit's steps."""
    hosts = []
    for index in range(chunk.start, chunk.stop):
        if rows[index].key_start <= keys.start and keys.stop <= rows[index].key_stop:
            hosts.append(index)
    for index in hosts:
        opens, closes = keys.start == rows[index].key_start, keys.stop == rows[index].key_stop
        steps.append(Step(index, visit, opens, closes, index == hosts[0], index == hosts[-1]))


def _assign_lanes(blocks: list[Rows] | list[Visit], lanes: int) -> None:
    for stack in spans(0, len(blocks), lanes):
        for lane in range(stack.size):
            blocks[stack.start + lane].lane = lane
            blocks[stack.start + lane].lanes = stack.size
