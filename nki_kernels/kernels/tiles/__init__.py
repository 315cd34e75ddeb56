"""The tile layer: what every kernel here is built from, and what yours can be built from too.

A *tile* has at most 128 rows, one a partition. A *block* holds a matrix of any height in SBUF,
shaped (partitions, tiles, columns): element (r, c) is at `[r % 128, r // 128, c]`. A *stack* holds
several blocks, so that one DMA instruction moves them all: `stack[:, i]` is that of matrix i.

A block may be larger than its matrix. Ragged edges are never padded: each function touches exactly
the elements of the matrix, and the rest of the block stays unwritten and unread.
"""

from . import softmax
from .blocks import (
    broadcast_row,
    copy_block,
    copy_tile,
    itemsize,
    load_block,
    load_stack,
    load_tile,
    new_block,
    new_ring,
    new_stack,
    new_tile,
    occupied,
    run_of,
    slot,
    store_block,
    store_stack,
    swap_tiles,
    tile_of,
)
from .multiply import block_matmul, new_accumulator
from .spans import BANK, TILE, Span, ceil_div, core_share, share, span, spans
from .transposes import (
    alternating,
    can_dma_transpose,
    load_block_transposed,
    load_stack_transposed,
    transpose,
    transpose_block,
    transpose_block_tile,
    transpose_runs,
    transpose_tile,
    transpose_to_psum,
)

__all__ = [
    "BANK",
    "TILE",
    "Span",
    "alternating",
    "block_matmul",
    "broadcast_row",
    "can_dma_transpose",
    "ceil_div",
    "copy_block",
    "copy_tile",
    "core_share",
    "itemsize",
    "load_block",
    "load_block_transposed",
    "load_stack",
    "load_stack_transposed",
    "load_tile",
    "new_accumulator",
    "new_block",
    "new_ring",
    "new_stack",
    "new_tile",
    "occupied",
    "run_of",
    "share",
    "slot",
    "softmax",
    "span",
    "spans",
    "store_block",
    "store_stack",
    "swap_tiles",
    "tile_of",
    "transpose",
    "transpose_block",
    "transpose_block_tile",
    "transpose_runs",
    "transpose_tile",
    "transpose_to_psum",
]
