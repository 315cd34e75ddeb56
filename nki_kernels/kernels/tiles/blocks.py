"""Blocks in SBUF: allocating them, and moving matrices in and out."""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from .spans import TILE, Span, ceil_div, spans

# A transposing DMA needs the address and the row step of its target to be multiples of this.
ROW_ALIGNMENT_BYTES = 32


def itemsize(dtype: str) -> int:
    """Bytes in one element."""
    if dtype in (nl.float32, nl.tfloat32, nl.int32, nl.uint32):
        return 4
    if dtype in (nl.bfloat16, nl.float16, nl.int16, nl.uint16):
        return 2
    return 1


def new_block(rows: int, columns: int, dtype: str) -> nl.NkiTensor:
    """A block for a matrix of up to `rows` x `columns`. Each of its rows starts on 32 bytes."""
    step = ROW_ALIGNMENT_BYTES // itemsize(dtype)
    shape = (min(rows, TILE), ceil_div(rows, TILE), ceil_div(columns, step) * step)
    return nl.ndarray(shape, dtype=dtype, buffer=nl.sbuf)[:, :, 0:columns]


def new_ring(count: int, rows: int, columns: int, dtype: str) -> list[nl.NkiTensor]:
    """Rotating buffers: `count` blocks, so that some can be filled while one is read."""
    ring = []
    for _ in range(count):
        ring.append(new_block(rows, columns, dtype))
    return ring


def slot(ring: list[nl.NkiTensor], turn: int) -> nl.NkiTensor:
    """The buffer of a ring whose turn it is."""
    return ring[turn % len(ring)]


def tile_of(block: nl.NkiTensor, index: int, rows: int) -> nl.NkiTensor:
    """Tile `index`, as (rows, columns), of a block that holds a matrix of `rows` rows."""
    return block[0 : min(TILE, rows - index * TILE), index, :]


def load_block(block: nl.NkiTensor, matrix_hbm: nl.NkiTensor) -> None:
    """Copy a 2-D view of HBM into a block. If the dtypes differ, the DMA converts.

    It takes one instruction for all the whole tiles, and one for a short last tile.
    """
    rows, columns = matrix_hbm.shape
    whole, rest = rows // TILE, rows % TILE
    if whole > 0:
        nisa.dma_copy(dst=block[:, 0:whole, 0:columns], src=_as_tiles(matrix_hbm, whole))
    if rest > 0:
        nisa.dma_copy(dst=block[0:rest, whole, 0:columns], src=matrix_hbm[rows - rest : rows, :])


def store_block(matrix_hbm: nl.NkiTensor, block: nl.NkiTensor) -> None:
    """Fill a 2-D view of HBM from a block: the reverse of `load_block`."""
    rows, columns = matrix_hbm.shape
    whole, rest = rows // TILE, rows % TILE
    if whole > 0:
        nisa.dma_copy(dst=_as_tiles(matrix_hbm, whole), src=block[:, 0:whole, 0:columns])
    if rest > 0:
        nisa.dma_copy(dst=matrix_hbm[rows - rest : rows, :], src=block[0:rest, whole, 0:columns])


def load_stack(block: nl.NkiTensor, stack_hbm: nl.NkiTensor) -> None:
    """Copy the matrices of a 3-D view of HBM side by side into a block, an instruction a tile."""
    for rows in spans(0, stack_hbm.shape[1], TILE):
        tile, rows_hbm = _stack_tile(block, stack_hbm, rows)
        nisa.dma_copy(dst=tile, src=rows_hbm)


def store_stack(stack_hbm: nl.NkiTensor, block: nl.NkiTensor) -> None:
    """Fill a 3-D view of HBM from matrices that lie side by side: the reverse of `load_stack`."""
    for rows in spans(0, stack_hbm.shape[1], TILE):
        tile, rows_hbm = _stack_tile(block, stack_hbm, rows)
        nisa.dma_copy(dst=rows_hbm, src=tile)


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
    """Copy a matrix of `rows` x `columns` from one block to another, converting as `copy_tile`."""
    whole, rest = rows // TILE, rows % TILE
    if whole > 0:
        copy_tile(dst[:, 0:whole, 0:columns], src[:, 0:whole, 0:columns], engine)
    if rest > 0:
        copy_tile(dst[0:rest, whole, 0:columns], src[0:rest, whole, 0:columns], engine)


def _stack_tile(
    block: nl.NkiTensor, stack_hbm: nl.NkiTensor, rows: Span
) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """One tile's rows of every matrix, in the block and in HBM, as (rows, matrices, columns)."""
    count, columns = stack_hbm.shape[0], stack_hbm.shape[2]
    tile = block[0 : rows.size, rows.start // TILE, 0 : count * columns]
    rows_hbm = stack_hbm[:, rows.start : rows.stop, :].permute((1, 0, 2))
    return tile.reshape_dim(1, (count, columns)), rows_hbm


def _as_tiles(matrix_hbm: nl.NkiTensor, tiles: int) -> nl.NkiTensor:
    """The first whole tiles of a matrix, with their axes in a block's order."""
    return matrix_hbm[0 : tiles * TILE, :].reshape_dim(0, (tiles, TILE)).permute((1, 0, 2))
