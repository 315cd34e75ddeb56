"""The steps of the exact path."""

from __future__ import annotations

from dataclasses import dataclass, field
from itertools import pairwise

import nki.language as nl

from ..spans import TILE, Span, ceil_div, round_up, span, spans
from .forward_schedule import visits
from .forward_tensors import Block, Tensors
from .records import ForwardLaunch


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
    pv_psums: dict[int, nl.NkiTensor] = field(default_factory=dict)

    def pieces(self, widest: int) -> list[tuple[Strip, int, Span]]:
        """(strip, index within it, keys) of each part that is computed in PSUM at once."""
        parts = ((strip, even_spans(strip.keys, widest)) for strip in self.strips)
        return [(strip, index, keys) for strip, some in parts for index, keys in enumerate(some)]


def schedule(hbm: Tensors, blocks: list[Block]) -> list[Step]:
    steps: list[Step] = []
    for queries, keys in visits(hbm, blocks):
        steps += reversed(_pack_strips(queries, keys, hbm.keys, hbm.sinks is not None, hbm.launch))
    for before, step in pairwise(steps):
        step.index, step.opens_keys = before.index + 1, step.keys is not before.keys
        before.closes_queries = step.opens_queries = step.queries is not before.queries
    return steps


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
