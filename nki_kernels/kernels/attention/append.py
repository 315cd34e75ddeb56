"""Writing new keys and values into a KV cache, in place.

    cache[page of (sequence, position + token), :, slot] = new[sequence, :, token] / scale

    for each tile of tokens:              # whole sequences, or a part of one
        find each token's page and slot
        for some heads of k, and of v:
            load, round to fp8 if the cache is that, scatter

A partition holds a token, so one scatter writes 128 of them, wherever they go.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki
import nki.isa as nisa
import nki.language as nl

from ..pipeline import run_pipeline
from ..spans import TILE, Span, span, spans
from ..tiles import core_share, new_tile
from .cache import CacheWriter, Rows
from .cache_records import CacheLayout


@dataclass
class TokenTile:
    sequences: Span
    tokens: Span
    rows: tuple[Rows, Rows] = None  # type: ignore[assignment]


@nki.jit
def append_kernel(
    k: nl.NkiTensor,
    v: nl.NkiTensor,
    k_cache: nl.NkiTensor,
    v_cache: nl.NkiTensor,
    table: nl.NkiTensor | None,
    positions: nl.NkiTensor,
    extent: nl.NkiTensor,
    scales: nl.NkiTensor | None,
    layout: CacheLayout,
    step_heads: int,
) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """`k` and `v` are (batch, kv_heads, tokens, dim). `CacheWriter` describes the others."""
    batch, kv_heads, tokens, _ = k.shape
    writer = CacheWriter(k_cache, v_cache, table, positions, extent, scales, layout, tokens)
    tiles = [
        TokenTile(sequences, part)
        for sequences in spans(0, batch, max(1, TILE // tokens))
        for part in spans(0, tokens, TILE)
    ]

    def locate(tile: TokenTile) -> None:
        first = tile.sequences.start * tokens + tile.tokens.start
        tile.rows = writer.locate(span(first, first + tile.sequences.size * tile.tokens.size))

    def write(tile: TokenTile) -> None:
        for which in range(2)[core_share(2).slice]:  # Of a pair, a core takes k and the other v.
            for heads in spans(0, kv_heads, step_heads):
                new = (k, v)[which][tile.sequences.slice, heads.slice, tile.tokens.slice]
                writer.write(which, _by_token(new), tile.rows, heads)

    run_pipeline(tiles, (-2, locate), (0, write))
    return k_cache, v_cache


def _by_token(new_hbm: nl.NkiTensor) -> nl.NkiTensor:
    """A tile of (sequences * tokens, heads, dim)."""
    sequences, heads, tokens, dim = new_hbm.shape
    tile, source = (
        new_tile((sequences * tokens, heads, dim), new_hbm.dtype),
        new_hbm.permute((0, 2, 1, 3)),
    )
    if sequences == 1:
        source = source[0]
    elif tokens == 1:
        source = source[:, 0]
    nisa.dma_copy(dst=tile, src=source)
    return tile
