"""What one core does in the forward pass, and in what order. It is all compile-time.

- A *job* is a block of queries of one or more heads. It stays on chip until its output is stored.
- A *lane* is a tile of 128 queries of one head of a job.
- A *chunk* is a block of keys and values. A job's chunks stream past it.
- A *strip* is the scores of one lane for the keys of one chunk that it sees.
- A *step* is as many strips of consecutive lanes, side by side, as fit the plan's width.
- A *piece* is as much of a strip as is computed in PSUM at once.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki.language as nl

from ..tiles import TILE, Span, ceil_div, span, spans
from .geometry import columns_to_visit


@dataclass
class ForwardPlan(nl.NKIObject):
    """The options of a launch, and its `AttentionPlan`. A softcap of 0 is none."""

    scale: float
    softcap: float
    low: int
    high: int
    transpose_v: bool
    out_dtype: str
    statistics: str | None
    head_block: int
    query_block: int
    key_block: int
    step: int
    piece: int
    lag: int


@dataclass
class Box(nl.NKIObject):
    """Some tokens of some heads of one batch entry: a job's queries, or a chunk's keys."""

    batch: int
    head: int
    heads: int
    start: int
    size: int


@dataclass
class Step(nl.NKIObject):
    """Strip i is lane `lane + i` against keys `starts[i]` to `stops[i]`.

    It lies at column `offsets[i]` of the step, a multiple of 128. The lanes have `rows` rows
    each. `opens` says that these are their first strips, and `closes` that they are their last.
    `resumes` says that they have seen scores before, and a sink counts as one.
    """

    job: int
    chunk: int
    lane: int
    rows: int
    opens: bool
    closes: bool
    resumes: bool
    starts: list[int]
    stops: list[int]
    offsets: list[int]
    width: int = 0
    turn: int = 0
    # What the stages leave for each other.
    maxima: nl.NkiTensor = None
    decays: nl.NkiTensor = None
    added: nl.NkiTensor = None
    transposed: int = 0
    inverses: nl.NkiTensor = None
    sum_psum: nl.NkiTensor = None


@dataclass
class Piece(nl.NKIObject):
    """Piece `index` of a strip: keys `start` to `stop`, at `column` of the step."""

    strip: int
    index: int
    start: int
    stop: int
    column: int


def lane_head(job: Box, lane: int) -> int:
    """A lane's head, counted from the job's first."""
    return lane % job.heads


def lane_queries(job: Box, lane: int) -> Span:
    start = job.start + lane // job.heads * TILE
    return span(start, min(start + TILE, job.start + job.size))


def list_jobs(q_shape: tuple[int, ...], group: int, keys: int, plan: ForwardPlan) -> list[Box]:
    """This core's jobs. Late queries go first, so that causal work ends on its shortest steps."""
    jobs = []
    for share in _core_shares(q_shape, group, keys, plan):
        # A job's heads are whole groups, or lie within one.
        stride = max(group, plan.head_block)
        for groups in spans(share.head, share.head + share.heads, stride):
            for heads in spans(groups.start, groups.stop, plan.head_block):
                blocks = spans(share.start, share.start + share.size, plan.query_block)
                while len(blocks) > 0:
                    block = blocks.pop()
                    jobs.append(Box(share.batch, heads.start, heads.size, block.start, block.size))
    return jobs


def list_steps(
    jobs: list[Box], group: int, keys: int, has_sinks: bool, plan: ForwardPlan
) -> tuple[list[Box], list[Step]]:
    """The chunks in the order of loading, and the steps. Jobs in a row may share a chunk."""
    chunks: list[Box] = []
    steps: list[Step] = []
    for index in range(len(jobs)):
        job = jobs[index]
        seen = _keys_of(span(job.start, job.start + job.size), keys, plan)
        if keys <= plan.key_block:
            seen = span(0, keys)
        for part in spans(seen.start, seen.stop, plan.key_block):
            kv_heads = ceil_div(job.heads, group)
            chunk = Box(job.batch, job.head // group, kv_heads, part.start, part.size)
            if len(chunks) == 0 or not _same_box(chunks[-1], chunk):
                chunks.append(chunk)
            packed = _pack_strips(job, index, part, len(chunks) - 1, keys, plan)
            while len(packed) > 0:
                step = packed.pop()
                step.turn = len(steps)
                step.resumes = step.resumes or has_sinks
                steps.append(step)
    return chunks, steps


def list_pieces(step: Step, plan: ForwardPlan) -> list[Piece]:
    pieces = []
    for strip in range(len(step.starts)):
        parts = even_spans(step.starts[strip], step.stops[strip], plan.piece)
        for index in range(len(parts)):
            column = step.offsets[strip] + parts[index].start - step.starts[strip]
            pieces.append(Piece(strip, index, parts[index].start, parts[index].stop, column))
    return pieces


def even_spans(start: int, stop: int, widest: int) -> list[Span]:
    """The fewest spans of whole tiles, and of about one width: a short one lets engines idle."""
    tiles = ceil_div(stop - start, TILE)
    return spans(start, stop, ceil_div(tiles, ceil_div(stop - start, widest)) * TILE)


def _pack_strips(
    job: Box, job_index: int, chunk: Span, chunk_index: int, keys: int, plan: ForwardPlan
) -> list[Step]:
    steps: list[Step] = []
    for lane in range(job.heads * ceil_div(job.size, TILE)):
        queries = lane_queries(job, lane)
        seen = _keys_of(queries, keys, plan)
        start, stop = max(seen.start, chunk.start), min(seen.stop, chunk.stop)
        if start < stop:
            width = ceil_div(stop - start, TILE) * TILE
            opens, closes = start == seen.start, stop == seen.stop
            alone = Step(
                job_index, chunk_index, lane, queries.size, opens, closes, not opens, [], [], []
            )
            if len(steps) == 0 or steps[-1].width + width > plan.step:
                steps.append(alone)
            elif not _can_join(steps[-1], alone):
                steps.append(alone)
            step = steps[-1]
            step.starts.append(start)
            step.stops.append(stop)
            step.offsets.append(step.width)
            step.width = step.width + width
    return steps


def _can_join(step: Step, other: Step) -> bool:
    is_next = step.lane + len(step.starts) == other.lane
    is_alike = step.rows == other.rows and step.opens == other.opens and step.closes == other.closes
    return is_next and is_alike


def _core_shares(q_shape: tuple[int, ...], group: int, keys: int, plan: ForwardPlan) -> list[Box]:
    """Each core takes half of the key heads. An odd one is cut where its work is halved."""
    batch, heads, queries = q_shape[0], q_shape[1], q_shape[2]
    core, cores = nl.program_id(0), nl.num_programs(0)
    units = batch * heads // group
    each = units // cores * group
    shares = []
    for entry in range(batch):
        start = max(core * each - entry * heads, 0)
        stop = min((core + 1) * each - entry * heads, heads)
        if start < stop:
            shares.append(Box(entry, start, stop - start, 0, queries))
    if units % cores > 0:
        odd = Box(batch - 1, heads - group, group, 0, queries)
        if group % 2 == 0:
            odd.heads = group // 2
            odd.head = odd.head + core * odd.heads
        else:
            middle = _middle_query(queries, keys, plan)
            odd.start = middle * core
            odd.size = middle if core == 0 else queries - middle
        shares.append(odd)
    return shares


def _middle_query(queries: int, keys: int, plan: ForwardPlan) -> int:
    """The first query of the tile that parts a head's scores most evenly."""
    tiles = spans(0, queries, TILE)
    lead = 0
    for tile in tiles:
        lead = lead - ceil_div(_keys_of(tile, keys, plan).size, TILE)
    for tile in tiles:
        work = ceil_div(_keys_of(tile, keys, plan).size, TILE)
        if lead + work > 0:
            return tile.start
        lead = lead + 2 * work
    return queries


def _keys_of(queries: Span, keys: int, plan: ForwardPlan) -> Span:
    start, stop = columns_to_visit(plan.low, plan.high, queries.start, queries.stop, keys, TILE)
    return span(start, stop)


def _same_box(one: Box, other: Box) -> bool:
    same_heads = one.batch == other.batch and one.head == other.head and one.heads == other.heads
    return same_heads and one.start == other.start and one.size == other.size
