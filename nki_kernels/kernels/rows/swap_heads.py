"""From heads before tokens to tokens before heads, or back: `out[b, j, i] = x[b, i, j]`.

for each sequence, for each tile of this core's rows of the longer axis:
    for each run of the shorter one:  load; store
"""

from __future__ import annotations

import nki
import nki.isa as nisa
import nki.language as nl

from ..layouts import new_heads
from ..tiles import TILE, core_share, load_tile, spans


@nki.jit
def swap_heads_kernel(x: nl.NkiTensor, run: int) -> nl.NkiTensor:
    out, target = new_heads(x.shape, x.dtype, tokens_first=True)
    if x.shape[1] < x.shape[2]:
        x, target = x.permute((0, 2, 1, 3)), target.permute((0, 2, 1, 3))
    mine = core_share(x.shape[1])
    for sequence in range(x.shape[0]):
        for rows in spans(mine.start, mine.stop, TILE):
            for some in spans(0, x.shape[2], run):
                part = sequence, rows.slice, some.slice
                nisa.dma_copy(dst=target[part], src=load_tile(x[part]))
    return out
