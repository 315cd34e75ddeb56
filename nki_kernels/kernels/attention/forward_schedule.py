"""How a core's share of the forward pass is cut into blocks, and those into steps."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import nki.language as nl

from ..spans import TILE, Span, ceil_div, share, span, spans
from .forward_tensors import Block, Tensors
from .records import DIVIDED_HEADS, STEP_ROWS, Diagonals


@dataclass(eq=False)
class Step:
    """The scores of some `rows` of one head, for some of the keys that they see."""

    queries: Block
    keys: Block
    head: int  # within the block of queries
    rows: Span
    seen: Span
    sums: dict[Span, list[tuple[Span, nl.NkiTensor]]]  # in PSUM, for each tile of the rows
    closes_keys: bool  # Whether it is these rows' last in this block of keys.
    finished_heads: Span | None = None  # Those whose rows are to be divided after it.
    closes_queries: bool = False
    products: nl.NkiTensor = None  # From here on, what the stages leave for each other.
    p: nl.NkiTensor = None
    kept: nl.NkiTensor = None

    def squares(self, band: Diagonals) -> Iterator[tuple[Span, Span]]:
        """The (keys, queries) of its tiles, but for those that lie off the band."""
        rows = [
            (r, band.visible(r, self.seen)) for r in spans(self.rows.start, self.rows.stop, TILE)
        ]
        for keys in spans(self.seen.start, self.seen.stop, TILE):
            for some, visible in rows:
                if max(keys.start, visible.start) < min(keys.stop, visible.stop):
                    yield keys, some

    def square(self, p: nl.NkiTensor, keys: Span, rows: Span) -> nl.NkiTensor:
        tile, first = (keys.start - self.seen.start) // TILE, rows.start - self.rows.start
        return p[0 : keys.size, tile, first : first + rows.size]


def schedule(hbm: Tensors, blocks: list[Block]) -> list[Step]:
    """The steps of these blocks. Heads take turns on the same rows, so they can share a mask."""
    band, steps = hbm.launch.band, list[Step]()
    for queries, keys in visits(hbm, blocks):
        for rows in spans(queries.tokens.start, queries.tokens.stop, STEP_ROWS):
            whole = band.to_visit(rows, hbm.keys)
            seen = span(max(whole.start, keys.tokens.start), min(whole.stop, keys.tokens.stop))
            widest = hbm.launch.squares // ceil_div(rows.size, TILE) * TILE
            together = DIVIDED_HEADS if rows.size <= TILE else 1
            for heads in spans(0, queries.heads.size if seen.size > 0 else 0, together):
                for head in range(heads.start, heads.stop):
                    sums: dict = {}
                    steps += (
                        Step(queries, keys, head, rows, part, sums, part.stop == seen.stop)
                        for part in _level_spans(seen, widest)
                    )
                steps[-1].finished_heads = heads if seen.stop == whole.stop else None
    for step in {step.queries: step for step in steps}.values():
        step.closes_queries = True
    return steps


def visits(hbm: Tensors, blocks: list[Block]) -> Iterator[tuple[Block, Block]]:
    """Each block of queries with each block of keys that it sees. Neighbours may share one."""
    launch, length, last = hbm.launch, hbm.keys, None
    for queries in blocks:
        first = queries.heads.start // hbm.group
        heads = span(first, first + ceil_div(queries.heads.size, hbm.group))
        is_short = length <= launch.key_block
        seen = span(0, length) if is_short else launch.band.to_visit(queries.tokens, length)
        for tokens in spans(seen.start, seen.stop, launch.key_block):
            keys = Block(queries.batch, heads, tokens, last.index + 1 if last else 0)
            last = last if last and keys == last else keys
            yield queries, last


def _level_spans(whole: Span, widest: int) -> list[Span]:
    """The fewest spans of whole tiles, alike to within one: engines idle in a short step."""
    count, tiles = ceil_div(whole.size, widest), ceil_div(whole.size, TILE)
    cuts = [whole.start + share(tiles, count, index).start * TILE for index in range(count)]
    return [span(*ends) for ends in zip(cuts, [*cuts[1:], whole.stop], strict=True)]


def query_blocks(hbm: Tensors) -> list[Block]:
    """This core's. Late queries go first, so that causal work ends on its shortest steps."""
    launch, blocks = hbm.launch, list[Block]()
    for batch, heads, tokens in _core_shares(hbm):
        # A block's heads are whole groups, or lie within one.
        for groups in spans(heads.start, heads.stop, max(hbm.group, launch.head_block)):
            for some in spans(groups.start, groups.stop, launch.head_block):
                for part in reversed(spans(tokens.start, tokens.stop, launch.query_block)):
                    blocks.append(Block(batch, some, part, len(blocks)))
    return blocks


def _core_shares(hbm: Tensors) -> Iterator[tuple[int, Span, Span]]:
    """Each core takes half of the key heads. An odd one is cut where its work is halved."""
    batch, heads, group, queries = hbm.batch, hbm.heads, hbm.group, hbm.queries
    core = nl.program_id(0)
    kv_heads, odd = divmod(batch * heads // group, nl.num_programs(0))
    for entry in range(batch):
        start = core * kv_heads * group - entry * heads
        yield entry, span(max(start, 0), min(start + kv_heads * group, heads)), span(0, queries)
    if odd and group % 2 == 0:
        yield batch - 1, spans(heads - group, heads, group // 2)[core], span(0, queries)
    elif odd:
        cuts = (0, _middle_query(queries, hbm.keys, hbm.launch.band), queries)
        yield batch - 1, span(heads - group, heads), span(cuts[core], cuts[core + 1])


def _middle_query(queries: int, keys: int, band: Diagonals) -> int:
    """The first query of the tile that parts a head's scores most evenly."""
    tiles = spans(0, queries, TILE)
    works = [ceil_div(band.to_visit(tile, keys).size, TILE) for tile in tiles]
    lead = -sum(works)
    for tile, work in zip(tiles, works, strict=True):
        if lead + work > 0:
            return tile.start
        lead += 2 * work
    return queries
