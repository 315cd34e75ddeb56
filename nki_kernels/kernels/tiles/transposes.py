"""Transposes that work on every generation and for every dtype.

The tensor engine contracts over partitions, so an operand stored with the contracted axis last
has to be turned. From trn2 the DMA engines do that while loading, at no cost to other engines.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from .blocks import copy_block, copy_tile, itemsize, load_block, new_block
from .spans import TILE, ceil_div, spans

# The vector engine transposes squares of this size.
VECTOR_SQUARE = 32


def can_dma_transpose(dtype: str) -> bool:
    """Whether this chip's DMA engines transpose elements of `dtype`."""
    return nisa.get_nc_version() >= nisa.nc_version.gen3 and itemsize(dtype) > 1


def load_block_transposed(
    block: nl.NkiTensor, matrix_hbm: nl.NkiTensor, engine: str = "tensor"
) -> None:
    """Load the transpose of a 2-D view of HBM: its columns become the block's rows.

    `block` comes from `new_block`, or is a slice of one that starts on 32 bytes. Where the DMA
    can't transpose, the matrix is loaded as stored, and `transpose_tile` turns it on `engine`.
    """
    columns, rows = matrix_hbm.shape
    if not can_dma_transpose(matrix_hbm.dtype):
        dtype = block.dtype if itemsize(block.dtype) > 1 else nl.bfloat16  # exact for 8 bits
        stored = new_block(columns, rows, dtype)
        load_block(stored, matrix_hbm)
        transpose_block(block, stored, columns, rows, engine)
    elif block.dtype != matrix_hbm.dtype:
        unconverted = new_block(rows, columns, matrix_hbm.dtype)
        _dma_transpose(unconverted, matrix_hbm)
        copy_block(block, unconverted, rows, columns)
    else:
        _dma_transpose(block, matrix_hbm)


def transpose_block(
    dst: nl.NkiTensor, src: nl.NkiTensor, rows: int, columns: int, engine: str = "tensor"
) -> None:
    """Write to block `dst` the transpose of the `rows` x `columns` matrix in block `src`."""
    for index in range(ceil_div(rows, TILE) * ceil_div(columns, TILE)):
        transpose_block_tile(dst, src, rows, columns, index, engine)


def transpose_block_tile(
    dst: nl.NkiTensor, src: nl.NkiTensor, rows: int, columns: int, index: int, engine: str
) -> None:
    """The share of `transpose_block` that is its square of 128 number `index`, row by row."""
    down, across = index // ceil_div(columns, TILE), index % ceil_div(columns, TILE)
    top, left = down * TILE, across * TILE
    height, width = min(TILE, rows - top), min(TILE, columns - left)
    # Copying out of PSUM takes longer than transposing, so two engines take turns at it.
    copier = "scalar" if index % 2 == 1 else "vector"
    square = src[0:height, down, left : left + width]
    transpose_tile(dst[0:width, across, top : top + height], square, engine, copier)


def transpose_tile(
    dst: nl.NkiTensor, src: nl.NkiTensor, engine: str = "tensor", copier: str = "vector"
) -> None:
    """Transpose a 2-D tile of up to 128 x 128, of 2- or 4-byte floats, from SBUF to SBUF.

    The "tensor" engine is fast, and writes a PSUM bank, which `copier` converts to `dst`'s dtype.
    On trn1 it multiplies by the identity, so a NaN or infinity spreads along its row of `dst`.
    The "vector" engine keeps every bit on every chip, at an instruction for each square of 32.
    """
    rows, columns = src.shape
    if engine == "tensor":
        dtype = src.dtype if nisa.get_nc_version() >= nisa.nc_version.gen3 else nl.float32
        turned_psum = nl.ndarray((columns, rows), dtype=dtype, buffer=nl.psum)
        nisa.nc_transpose(dst=turned_psum, data=src, engine=nisa.engine.tensor)
        copy_tile(dst, turned_psum, copier)
    elif dst.dtype != src.dtype:
        turned_sbuf = nl.ndarray((columns, rows), dtype=src.dtype, buffer=nl.sbuf)
        _vector_transpose(turned_sbuf, src)
        copy_tile(dst, turned_sbuf, copier)
    else:
        _vector_transpose(dst, src)


def _vector_transpose(dst: nl.NkiTensor, src: nl.NkiTensor) -> None:
    for down in spans(0, src.shape[0], VECTOR_SQUARE):
        for across in spans(0, src.shape[1], VECTOR_SQUARE):
            nisa.nc_transpose(
                dst=dst[across.start : across.stop, down.start : down.stop],
                data=src[down.start : down.stop, across.start : across.stop],
                engine=nisa.engine.vector,
            )


def _dma_transpose(block: nl.NkiTensor, matrix_hbm: nl.NkiTensor) -> None:
    columns, rows = matrix_hbm.shape
    whole, rest = rows // TILE, rows % TILE
    if whole > 0:
        tiles_hbm = matrix_hbm[:, 0 : whole * TILE].reshape_dim(1, (whole, TILE))
        nisa.dma_transpose(dst=block[:, 0:whole, 0:columns], src=tiles_hbm, axes=(2, 1, 0))
    if rest > 0:
        rest_hbm = matrix_hbm[:, rows - rest : rows]
        nisa.dma_transpose(dst=block[0:rest, whole, 0:columns], src=rest_hbm, axes=(1, 0))
