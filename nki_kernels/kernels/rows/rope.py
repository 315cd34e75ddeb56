"""RoPE: `x * cos + quarter_turn(x) * sin` on the first columns of each head, or its transpose.

    for each sequence, for each piece of its tokens:      a partition holds a run of them
        load cos and sin
        for each group of heads:  load; rotate in place; store

Where sequences outnumber their tokens, as in decoding, the two change places.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache, partial

import nki
import nki.language as nl

from ..layouts import for_each_sequence, heads_first, new_heads
from ..pieces import Piece, pieces
from ..spans import TILE, span, spans
from ..tiles import core_share, load_tile
from ..tiles.rotary import rotate, rotate_back
from .records import RopePlan
from .stacks import Step, run_steps


@nki.jit
def rope_kernel(
    x: nl.NkiTensor, cos: nl.NkiTensor, sin: nl.NkiTensor, plan: RopePlan
) -> nl.NkiTensor:
    """`x` has heads in either layout, and `cos` and `sin` are (batch, tokens, rotary dim)."""
    x = heads_first(x, plan.from_tokens_first)
    out, result = new_heads(x.shape, x.dtype, plan.to_tokens_first)
    cos, sin = for_each_sequence(cos, x.shape[0]), for_each_sequence(sin, x.shape[0])
    if plan.across_batch:
        x, result = x.permute((2, 1, 0, 3)), result.permute((2, 1, 0, 3))
        cos, sin = cos.permute((1, 0, 2)), sin.permute((1, 0, 2))
    count, heads, rows, dim = x.shape
    # Dividing the rows halves what each core reads of the tables, but few would idle partitions.
    if rows >= 2 * TILE or heads == 1:
        own_rows, own_heads = core_share(rows), span(0, heads)
    else:
        own_rows, own_heads = span(0, rows), core_share(heads)
    steps = []
    for index in range(count):
        for piece in pieces(own_rows.start, own_rows.stop, plan.run):
            angles = cache(partial(_load_angles, piece.of(cos[index]), piece.of(sin[index])))
            together = max(1, plan.step // (piece.run * dim))
            for group in spans(own_heads.start, own_heads.stop, together):
                target, source = (_by_partition(t[index, group.slice], piece) for t in (result, x))
                steps.append(Heads(out=target, x=source, shared=angles, plan=plan))
    run_steps(steps, (0, Heads.rotate))
    return out


def _by_partition(heads_hbm: nl.NkiTensor, piece: Piece) -> nl.NkiTensor:
    """A piece of (heads, rows, dim), as (partitions, heads, run, dim)."""
    runs_hbm = heads_hbm[:, piece.slice].reshape_dim(1, (piece.partitions, piece.run))
    return runs_hbm.permute((1, 0, 2, 3))


def _load_angles(*tables_hbm: nl.NkiTensor) -> list[nl.NkiTensor]:
    return [load_tile(table) for table in tables_hbm]


@dataclass(kw_only=True)
class Heads(Step):
    """Its tile is (partitions, heads, run, dim), and it shares a piece of cos and sin."""

    plan: RopePlan

    def rotate(self) -> None:
        heads = self.tile.shape[1]
        cos, sin = (table.expand_dim(1).broadcast(1, heads) for table in self.shared())
        part = self.tile[:, :, :, 0 : cos.shape[3]]
        turn = rotate_back if self.plan.backward else rotate
        turn(part, part, cos, sin, self.plan.interleaved)
        self.store(self.tile)
