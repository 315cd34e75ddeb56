"""Partial sums to a result: `activation(scale * (parts[0] + parts[1] + ...) + bias) + residual`.

    for block in this core's blocks of the result:
        for part in parts, in order:
            load its block, and add it to the total in float32 (or exactly, in int32)
        apply the epilogue, round once, and store

The DMA is the limit. Loads land in rotating buffers, so they run ahead of the additions.
"""

from __future__ import annotations

import math
from itertools import cycle, product

import nki
import nki.language as nl

from ..matmul.epilogue import Epilogue
from ..matmul.partition import Block
from ..matmul.results import add_tiles
from ..matmul.schedule import SumSchedule
from ..tiles import core_share, load_block, new_ring, spans, store_block


@nki.jit
def sum_kernel(
    parts: nl.NkiTensor,
    scale: nl.NkiTensor | None,
    bias: nl.NkiTensor | None,
    residual: nl.NkiTensor | None,
    schedule: SumSchedule,
) -> nl.NkiTensor:
    """Sum `parts`, (count, ..., M, N), over its first axis. The terms have the result's rank."""
    out = nl.ndarray(parts.shape[1:], dtype=schedule.out_dtype, buffer=nl.shared_hbm)
    batch, (m, n) = out.shape[:-2], out.shape[-2:]
    size = schedule.block_rows, schedule.block_columns
    places = product(range(math.prod(batch)), spans(0, m, size[0]), spans(0, n, size[1]))
    blocks = [Block(batch, *place) for place in places]
    matrices = parts.reshape((parts.shape[0], math.prod(batch), m, n))

    epilogue = Epilogue(schedule.factor, scale, bias, schedule.activation, residual)
    totals = cycle(new_ring(2, *size, nl.int32 if parts.dtype == nl.int32 else nl.float32))
    landings = cycle(new_ring(3, *size, parts.dtype))
    results = cycle(new_ring(2, *size, schedule.out_dtype))
    for block in blocks[core_share(len(blocks)).slice]:
        total, result, tiles = next(totals), next(results), block.tiles(block.columns.size)
        parts_hbm = matrices[:, block.item, block.rows.slice, block.columns.slice]
        load_block(total, parts_hbm[0])
        for part in range(1, parts.shape[0]):
            landing = next(landings)
            load_block(landing, parts_hbm[part])
            for tile in tiles:
                add_tiles(tile.of(total), tile.of(landing), tile.of(total))
        terms = epilogue.load(block)
        for tile in tiles:
            terms.apply(tile.of(result), tile.of(total), tile)
        store_block(block.of(out), result)
    return out
