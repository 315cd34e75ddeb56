"""Partial sums to a result: `activation(scale * (parts[0] + parts[1] + ...) + bias) + residual`.

    for block in this core's blocks of the result:
        for part in parts, in order:
            load its block, and add it to the total in float32 (or exactly, in int32)
        apply the epilogue, round once, and store

The DMA is the limit. Loads land in rotating buffers, so they run ahead of the additions.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki
import nki.language as nl

from .matmul.epilogue import Epilogue, apply_epilogue, load_epilogue
from .matmul.partition import item_count, matrix_for
from .matmul.results import add_tiles
from .matmul.tensors import epilogue_for
from .tiles import (
    TILE,
    Span,
    ceil_div,
    core_share,
    load_block,
    new_ring,
    slot,
    span,
    spans,
    store_block,
    tile_of,
)


@dataclass
class SumPlan(nl.NKIObject):
    """The size of a block, and those terms of the epilogue that are not tensors."""

    block_rows: int
    block_columns: int
    factor: float
    activation: str
    out_dtype: str


@nki.jit
def sum_kernel(
    parts: nl.NkiTensor,
    scale: nl.NkiTensor | None,
    bias: nl.NkiTensor | None,
    residual: nl.NkiTensor | None,
    plan: SumPlan,
) -> nl.NkiTensor:
    """Sum `parts`, (count, ..., M, N), over its first axis. The terms have the result's rank."""
    count, height, width = parts.shape[0], parts.shape[-2], parts.shape[-1]
    out = nl.ndarray(parts.shape[1:], dtype=plan.out_dtype, buffer=nl.shared_hbm)
    items = item_count(out)
    matrices = parts.reshape((count * items, height, width))
    downs, acrosses = spans(0, height, plan.block_rows), spans(0, width, plan.block_columns)
    mine = core_share(items * len(downs) * len(acrosses))
    if mine.size == 0:
        return out

    epilogue = Epilogue(plan.factor, scale, bias, plan.activation, residual)
    sum_dtype = nl.int32 if parts.dtype == nl.int32 else nl.float32
    totals = new_ring(2, plan.block_rows, plan.block_columns, sum_dtype)
    landings = new_ring(3, plan.block_rows, plan.block_columns, parts.dtype)
    results = new_ring(2, plan.block_rows, plan.block_columns, plan.out_dtype)
    for block in range(mine.start, mine.stop):
        item, place = block // (len(downs) * len(acrosses)), block % (len(downs) * len(acrosses))
        rows, columns = downs[place // len(acrosses)], acrosses[place % len(acrosses)]
        total, result = slot(totals, block), slot(results, block)
        load_block(total, _block_of(matrices[item], rows, columns))
        for part in range(1, count):
            landing = slot(landings, block * (count - 1) + part)
            load_block(landing, _block_of(matrices[part * items + item], rows, columns))
            _add_block(total, landing, rows.size, columns.size)
        loaded = load_epilogue(epilogue_for(epilogue, out, item), rows, columns)
        _finish_block(result, total, loaded, rows.size, columns.size)
        store_block(_block_of(matrix_for(out, out, item), rows, columns), result)
    return out


def _block_of(matrix_hbm: nl.NkiTensor, rows: Span, columns: Span) -> nl.NkiTensor:
    return matrix_hbm[rows.start : rows.stop, columns.start : columns.stop]


def _add_block(total: nl.NkiTensor, part: nl.NkiTensor, rows: int, columns: int) -> None:
    for tile in range(ceil_div(rows, TILE)):
        total_sbuf = tile_of(total, tile, rows)[:, 0:columns]
        add_tiles(total_sbuf, tile_of(part, tile, rows)[:, 0:columns], total_sbuf)


def _finish_block(
    result: nl.NkiTensor, total: nl.NkiTensor, loaded: Epilogue, rows: int, columns: int
) -> None:
    for tile in spans(0, rows, TILE):
        result_sbuf = tile_of(result, tile.start // TILE, rows)[:, 0:columns]
        total_sbuf = tile_of(total, tile.start // TILE, rows)[:, 0:columns]
        apply_epilogue(result_sbuf, total_sbuf, loaded, tile, span(0, columns))
