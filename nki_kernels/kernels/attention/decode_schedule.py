"""Which queries and keys each core takes in decode. It imports no NKI: the planner counts these."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..pieces import Piece, pieces
from ..spans import TILE, Span, ceil_div, span, spans
from .records import DecodeLaunch, DecodePlan

MOST_ZEROS = 4096
"""Of an empty sequence's output, in one transfer."""


@dataclass(frozen=True)
class QueryBlock:
    """Up to 128 `rows` of q, which share a few key heads: some of a sequence's, or all of several.

    A row is one token of one query head. All three spans count through the whole batch.
    """

    sequences: Span
    kv_heads: Span
    rows: Span
    heads_a_sequence: int


def query_blocks(batch: int, rows: int, launch: DecodeLaunch) -> Iterator[QueryBlock]:
    """Each sequence has `rows`. A key head with more than a tile's makes several blocks."""
    per_sequence, step_heads = launch.kv_heads, launch.plan.step_heads
    per_head, most = rows // per_sequence, TILE // launch.tokens * launch.tokens
    for group in spans(0, batch * per_sequence, max(per_sequence, step_heads)):
        sequences = span(group.start // per_sequence, group.stop // per_sequence)
        for kv_heads in spans(group.start, group.stop, step_heads):
            for part in spans(kv_heads.start * per_head, kv_heads.stop * per_head, most):
                yield QueryBlock(sequences, kv_heads, part, per_sequence)


def key_pieces(plan: DecodePlan, is_paged: bool, cores: int, core: int) -> Iterator[Piece]:
    """The keys of the splits that fall to `core`, when `cores` share one sequence.

    Pages are gathered in runs of one size, so their splits meet between runs.
    """
    grain = plan.run if is_paged else TILE
    grains, splits = ceil_div(plan.keys, grain), plan.splits
    for split in range(splits * core // cores, splits * (core + 1) // cores):
        start, stop = grains * split // splits * grain, grains * (split + 1) // splits * grain
        yield from pieces(start, min(stop, plan.keys), plan.run, is_paged)


def keys_a_pack(run: int, dim: int) -> int:
    """How many fp8 keys of a run are transposed together, as up to 128 words of 16 bits."""
    return max(pack for pack in (1, 2, 4) if run % pack == 0 and pack * dim <= 2 * TILE)
