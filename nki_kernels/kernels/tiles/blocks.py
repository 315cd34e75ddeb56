"""Blocks and stacks in SBUF: allocating them, and moving matrices in and out."""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..spans import TILE, Span, ceil_div, round_up

# A transposing DMA needs the address and the row step of its target to be multiples of this.
ROW_ALIGNMENT_BYTES = 32


def itemsize(dtype: str) -> int:
    """Bytes in one element."""
    if dtype == nl.int64:
        return 8
    if dtype in (nl.float32, nl.tfloat32, nl.int32, nl.uint32):
        return 4
    if dtype in (nl.bfloat16, nl.float16, nl.int16, nl.uint16):
        return 2
    return 1


def new_tile(shape: tuple[int, ...], dtype: str = nl.float32) -> nl.NkiTensor:
    """A fresh tile in SBUF."""
    return nl.ndarray(shape, dtype=dtype, buffer=nl.sbuf)


def new_stack(matrices: int, rows: int, columns: int, dtype: str) -> nl.NkiTensor:
    """A stack for `matrices` of up to `rows` x `columns`. Each of its rows starts on 32 bytes."""
    padded = round_up(columns, ROW_ALIGNMENT_BYTES // itemsize(dtype))
    stack = new_tile((min(rows, TILE), matrices, ceil_div(rows, TILE), padded), dtype)
    return stack[:, :, :, 0:columns]


def new_block(rows: int, columns: int, dtype: str) -> nl.NkiTensor:
    """A block for a matrix of up to `rows` x `columns`."""
    return new_stack(1, rows, columns, dtype)[:, 0]


def new_ring(count: int, rows: int, columns: int, dtype: str) -> list[nl.NkiTensor]:
    """Rotating buffers: `count` blocks, so that some can be filled while one is read."""
    return [new_block(rows, columns, dtype) for _ in range(count)]


def slot(ring: list[nl.NkiTensor], turn: int) -> nl.NkiTensor:
    """The buffer of a ring for its use number `turn`."""
    return ring[turn % len(ring)]


def tile_of(block: nl.NkiTensor, index: int, rows: int) -> nl.NkiTensor:
    """Tile `index`, as (rows, columns), of a block that holds a matrix of `rows` rows."""
    return block[0 : min(TILE, rows - index * TILE), index, :]


def run_of(block: nl.NkiTensor, rows: Span) -> nl.NkiTensor:
    """Some whole tiles of a block, or its short last one."""
    return block[0 : min(rows.size, TILE), rows.start // TILE : ceil_div(rows.stop, TILE)]


def occupied(tiles: nl.NkiTensor, rows: int) -> list[nl.NkiTensor]:
    """The views of a block or stack that hold `rows` rows: whole tiles, then a short last one."""
    axis = len(tiles.shape) - 2
    whole, rest = divmod(rows, TILE)
    views = [tiles.slice(axis, 0, whole)] if whole else []
    return [*views, tiles[0:rest].slice(axis, whole, whole + 1)] if rest else views


def load_tile(tile_hbm: nl.NkiTensor, dtype: str | None = None) -> nl.NkiTensor:
    """A fresh tile that holds a view of HBM with at most 128 rows, converted to any `dtype`."""
    tile = new_tile(tile_hbm.shape, dtype or tile_hbm.dtype)
    nisa.dma_copy(dst=tile, src=tile_hbm)
    return tile


def load_block(block: nl.NkiTensor, matrix_hbm: nl.NkiTensor, skips: bool = False) -> None:
    """Copy a 2-D view of HBM into a block. If the dtypes differ, the DMA converts.

    It takes one instruction for all the whole tiles, and one for a short last tile. If it
    `skips`, a view whose run-time index is out of bounds leaves the block as it is.
    """
    for tiles, rows_hbm in _matching_views(block, matrix_hbm):
        nisa.dma_copy(dst=tiles, src=rows_hbm, oob_mode=oob_mode(skips))


def store_block(matrix_hbm: nl.NkiTensor, block: nl.NkiTensor, skips: bool = False) -> None:
    """Fill a 2-D view of HBM from a block: the reverse of `load_block`."""
    for tiles, rows_hbm in _matching_views(block, matrix_hbm):
        nisa.dma_copy(dst=rows_hbm, src=tiles, oob_mode=oob_mode(skips))


def load_stack(block: nl.NkiTensor, stack_hbm: nl.NkiTensor, skips: bool = False) -> None:
    """`load_block` for a 3-D view of HBM: into a stack, or side by side into a wide block."""
    load_block(_as_stack(block, stack_hbm), stack_hbm, skips)


def store_stack(stack_hbm: nl.NkiTensor, block: nl.NkiTensor) -> None:
    """Fill a 3-D view of HBM: the reverse of `load_stack`."""
    store_block(stack_hbm, _as_stack(block, stack_hbm))


def broadcast_row(tile_sbuf: nl.NkiTensor, row_hbm: nl.NkiTensor) -> None:
    """Load a (1, columns) view of HBM into every row of a 2-D tile, as no engine broadcasts."""
    rows, columns = tile_sbuf.shape[0], row_hbm.shape[1]
    nisa.dma_copy(dst=tile_sbuf[:, 0:columns], src=row_hbm.broadcast(0, rows))


def copy_tile(dst: nl.NkiTensor, src: nl.NkiTensor, engine: str = "vector") -> None:
    """Copy on chip, converting to `dst`'s dtype, on the "vector" or "scalar" engine."""
    if engine == "scalar":
        nisa.activation(dst=dst, op=nl.copy, data=src)  # trn1 has no scalar tensor_copy
    else:
        nisa.tensor_copy(dst=dst, src=src, engine=nisa.engine.vector)


def copy_block(
    dst: nl.NkiTensor, src: nl.NkiTensor, rows: int, columns: int, engine: str = "vector"
) -> None:
    """Copy `rows` x `columns` between two blocks or two stacks, converting as `copy_tile`."""
    targets, sources = (occupied(first_columns(tiles, columns), rows) for tiles in (dst, src))
    for target, source in zip(targets, sources, strict=True):
        copy_tile(target, source, engine)


def swap_tiles(theirs: nl.NkiTensor, ours: nl.NkiTensor) -> None:
    """Send a tile to the other core of a pair, and receive that core's. They have one layout."""
    other = 1 - nl.program_id(0)
    nisa.sendrecv(src=ours, dst=theirs, send_to_rank=other, recv_from_rank=other, pipe_id=0)


def oob_mode(skips: bool) -> nisa.oob_mode:
    return nisa.oob_mode.skip if skips else nisa.oob_mode.error


def first_columns(tiles: nl.NkiTensor, columns: int) -> nl.NkiTensor:
    return tiles.slice(len(tiles.shape) - 1, 0, columns)


def _as_stack(tiles: nl.NkiTensor, stack_hbm: nl.NkiTensor) -> nl.NkiTensor:
    matrices, _, columns = stack_hbm.shape
    if len(tiles.shape) == 4:
        return tiles[:, 0:matrices]
    side_by_side = first_columns(tiles, matrices * columns).reshape_dim(2, (matrices, columns))
    return side_by_side.permute((0, 2, 1, 3))


def _matching_views(
    tiles: nl.NkiTensor, hbm: nl.NkiTensor
) -> list[tuple[nl.NkiTensor, nl.NkiTensor]]:
    """Each occupied view of a block or stack, with the rows of HBM that it holds, in its shape."""
    axis = len(hbm.shape) - 2
    order = (axis + 1, *range(axis + 1), axis + 2)
    pairs, start = [], 0
    for view in occupied(first_columns(tiles, hbm.shape[-1]), hbm.shape[axis]):
        height, count = view.shape[0], view.shape[-2]
        rows_hbm = hbm.slice(axis, start, start + count * height)
        pairs.append((view, rows_hbm.reshape_dim(axis, (count, height)).permute(order)))
        start += count * height
    return pairs
