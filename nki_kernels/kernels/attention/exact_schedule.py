"""What one core does in the forward pass, and in what order."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise

import nki.language as nl

from ..spans import TILE, Span, ceil_div, round_up, span, spans
from .records import ForwardLaunch


@dataclass(frozen=True)
class Block:
    """Some queries, or some keys, of some heads of one batch entry."""

    batch: int
    heads: Span
    tokens: Span
    index: int = field(compare=False)  # in the order of loading

    def of(self, hbm: nl.NkiTensor) -> nl.NkiTensor:
        return hbm[self.batch, self.heads.slice, self.tokens.slice, :]


@dataclass(frozen=True)
class Strip:
    """The scores of one tile of one head's queries, for the keys of one block that it sees."""

    index: int  # within its step
    column: int  # where it lies in its step, a multiple of 128
    tile: int  # within the block of queries
    head: int  # likewise
    queries: Span
    keys: Span


@dataclass(eq=False)
class Step:
    """As many strips of consecutive tiles of queries, side by side, as fit the plan's width."""

    queries: Block
    keys: Block
    first: int  # of the block's tiles, which count by position and then by head
    rows: int  # of each strip
    is_first: bool  # of its queries' strips
    is_last: bool
    resumes: bool  # Whether its queries have seen scores before. A sink counts as one.
    strips: list[Strip] = field(default_factory=list)
    width: int = 0
    index: int = 0
    opens_queries: bool = True
    closes_queries: bool = True
    opens_keys: bool = True
    maxima: nl.NkiTensor = None  # From here on, what the stages leave for each other.
    alpha: nl.NkiTensor = None
    p_sums: nl.NkiTensor = None
    transposed: int = 0
    inverses: nl.NkiTensor = None
    pv_psum: nl.NkiTensor = None

    def pieces(self, widest: int) -> list[tuple[Strip, int, Span]]:
        """(strip, index within it, keys) of each part that is computed in PSUM at once."""
        parts = ((strip, even_spans(strip.keys, widest)) for strip in self.strips)
        return [(strip, index, keys) for strip, some in parts for index, keys in enumerate(some)]


def schedule(
    q_shape: tuple[int, ...], k_shape: tuple[int, ...], has_sinks: bool, launch: ForwardLaunch
) -> tuple[list[Block], list[Block], list[Step]]:
    """This core's blocks of queries and of keys, and its steps. Queries in a row may share keys."""
    group, length = q_shape[1] // k_shape[1], k_shape[2]
    q_blocks = [Block(*part, i) for i, part in enumerate(_query_blocks(q_shape, k_shape, launch))]
    kv_blocks: list[Block] = []
    steps: list[Step] = []
    for queries in q_blocks:
        kv_heads = span(0, ceil_div(queries.heads.size, group)).shifted(
            queries.heads.start // group
        )
        is_short = length <= launch.key_block
        seen = span(0, length) if is_short else launch.band.to_visit(queries.tokens, length)
        for tokens in spans(seen.start, seen.stop, launch.key_block):
            keys = Block(queries.batch, kv_heads, tokens, len(kv_blocks))
            if keys not in kv_blocks[-1:]:
                kv_blocks.append(keys)
            steps += reversed(_pack_strips(queries, kv_blocks[-1], length, has_sinks, launch))
    for before, step in pairwise(steps):
        step.index, step.opens_keys = before.index + 1, step.keys is not before.keys
        before.closes_queries = step.opens_queries = step.queries is not before.queries
    return q_blocks, kv_blocks, steps


def even_spans(whole: Span, widest: int) -> list[Span]:
    """The fewest spans of whole tiles, and of about one width: a short one lets engines idle."""
    tiles = ceil_div(ceil_div(whole.size, TILE), ceil_div(whole.size, widest))
    return spans(whole.start, whole.stop, tiles * TILE)


def _pack_strips(
    queries: Block, keys: Block, length: int, has_sinks: bool, launch: ForwardLaunch
) -> list[Step]:
    steps: list[Step] = []
    for tile, rows in enumerate(spans(queries.tokens.start, queries.tokens.stop, TILE)):
        seen = launch.band.to_visit(rows, length)
        part = span(max(seen.start, keys.tokens.start), min(seen.stop, keys.tokens.stop))
        kind = (rows.size, part.start == seen.start, part.stop == seen.stop)
        for head in range(queries.heads.size if part.size > 0 else 0):
            number, width = tile * queries.heads.size + head, round_up(part.size, TILE)
            if not (steps and _can_join(steps[-1], number, kind, launch.step - width)):
                steps.append(Step(queries, keys, number, *kind, has_sinks or not kind[1]))
            step = steps[-1]
            step.strips.append(Strip(len(step.strips), step.width, tile, head, rows, part))
            step.width += width
    return steps


def _can_join(step: Step, number: int, kind: tuple[int, bool, bool], widest: int) -> bool:
    is_next = step.first + len(step.strips) == number
    return is_next and step.width <= widest and kind == (step.rows, step.is_first, step.is_last)


def _query_blocks(
    q_shape: tuple[int, ...], k_shape: tuple[int, ...], launch: ForwardLaunch
) -> Iterator[tuple[int, Span, Span]]:
    """Late queries go first, so that causal work ends on its shortest steps."""
    group = q_shape[1] // k_shape[1]
    for batch, heads, tokens in _core_shares(q_shape, group, k_shape[2], launch):
        # A block's heads are whole groups, or lie within one.
        for groups in spans(heads.start, heads.stop, max(group, launch.head_block)):
            for some in spans(groups.start, groups.stop, launch.head_block):
                for part in reversed(spans(tokens.start, tokens.stop, launch.query_block)):
                    yield batch, some, part


def _core_shares(
    q_shape: tuple[int, ...], group: int, keys: int, launch: ForwardLaunch
) -> Iterator[tuple[int, Span, Span]]:
    """Each core takes half of the key heads. An odd one is cut where its work is halved."""
    (batch, heads, queries, _), core = q_shape, nl.program_id(0)
    kv_heads, odd = divmod(batch * heads // group, nl.num_programs(0))
    for entry in range(batch):
        start = core * kv_heads * group - entry * heads
        yield entry, span(max(start, 0), min(start + kv_heads * group, heads)), span(0, queries)
    if odd and group % 2 == 0:
        yield batch - 1, spans(heads - group, heads, group // 2)[core], span(0, queries)
    elif odd:
        cuts = (0, _middle_query(queries, keys, launch), queries)
        yield batch - 1, span(heads - group, heads), span(cuts[core], cuts[core + 1])


def _middle_query(queries: int, keys: int, launch: ForwardLaunch) -> int:
    """The first query of the tile that parts a head's scores most evenly."""
    tiles = spans(0, queries, TILE)
    works = [ceil_div(launch.band.to_visit(tile, keys).size, TILE) for tile in tiles]
    lead = -sum(works)
    for tile, work in zip(tiles, works, strict=True):
        if lead + work > 0:
            return tile.start
        lead += 2 * work
    return queries
