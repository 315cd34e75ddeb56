"""Transposes that keep every bit, on every generation.

The tensor engine contracts over partitions, so an operand stored with the contracted axis last
has to be transposed. From trn2 the DMA does that while loading, at no cost to other engines.

trn1's tensor engine transposes by multiplying with the identity, where one NaN or infinity would
spoil a whole row. So there the bits of each element travel as small whole numbers.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import nki.isa as nisa
import nki.language as nl

from ..spans import BANK, TILE, ceil_div, round_up, spans
from .blocks import copy_block, copy_tile, itemsize, load_block, new_block, new_tile, oob_mode

# The vector engine transposes squares of this size.
VECTOR_SQUARE = 32


def can_dma_transpose(dtype: str) -> bool:
    """Whether this chip's DMA engines transpose elements of `dtype`."""
    return not _is_trn1() and itemsize(dtype) > 1


def transpose(
    dst: nl.NkiTensor,
    src: nl.NkiTensor,
    engine: str = "tensor",
    copier: str | Callable[[int], str] = "vector",
    *,
    finite: bool = False,
    carrier: str = nl.bfloat16,
) -> None:
    """Swap the first and last axes, each of up to 128, of a view of 2- or 4-byte floats in SBUF.

    The "dma" engine gives way to "tensor" on trn1. That one gathers tiles in banks of PSUM, which
    `copier` converts to `dst`'s dtype; a function names the copier of each bank. The "vector"
    engine takes an instruction for each square of 32.

    On trn1, unless the values are known to be `finite`, they travel in a `carrier`: as bytes in
    bfloat16, which spares the tensor engine, or as 16 bits in float32, which spares the copier.
    """
    if engine == "dma" and can_dma_transpose(src.dtype):
        nisa.dma_transpose(dst=dst, src=src)
        return
    carried = _is_trn1() and engine != "vector" and not finite
    if carried and _has_gaps(src):
        src, gapped = new_tile(src.shape, src.dtype), src
        copy_tile(src, gapped)
    converts = dst.dtype != src.dtype
    if (converts and engine == "vector") or (carried and (converts or _has_gaps(dst))):
        unconverted = new_tile(dst.shape, src.dtype)
        transpose(unconverted, src, engine, copier, finite=finite, carrier=carrier)
        copy_tile(dst, unconverted)
        return
    psum_bytes = 4 if _is_trn1() else itemsize(src.dtype)
    if carried:
        psum_bytes *= itemsize(src.dtype) // itemsize(_word_in(carrier))
    per_bank = 4 * BANK // (round_up(src.shape[0], 2) * psum_bytes)
    for bank, (target, source) in enumerate(_in_runs(dst, src, per_bank)):
        bank_copier = copier if isinstance(copier, str) else copier(bank)
        if engine == "vector":
            _vector_transpose(target, source)
        elif carried:
            _transpose_bits(target, source, bank_copier, carrier)
        else:
            copy_tile(target, transpose_to_psum(source), bank_copier)


def transpose_to_psum(tiles: nl.NkiTensor) -> nl.NkiTensor:
    """The transpose of a 2- or 3-D view that fits a bank. On trn1 its values must be finite."""
    if len(tiles.shape) == 2:
        return transpose_to_psum(tiles.expand_dim(1))[:, 0]
    rows, count, columns = tiles.shape
    dtype = nl.float32 if _is_trn1() else tiles.dtype
    pitch = round_up(rows, 4 // itemsize(dtype))  # A slice of PSUM must start on 4 bytes.
    bank_psum = nl.ndarray((columns, count, pitch), dtype=dtype, buffer=nl.psum)[:, :, 0:rows]
    for tile in range(count):
        nisa.nc_transpose(dst=bank_psum[:, tile], data=tiles[:, tile], engine=nisa.engine.tensor)
    return bank_psum


def transpose_tile(
    dst: nl.NkiTensor, src: nl.NkiTensor, engine: str = "tensor", copier: str = "vector"
) -> None:
    """`transpose` for a 2-D tile."""
    transpose(dst, src, engine, copier)


def transpose_block(
    dst: nl.NkiTensor,
    src: nl.NkiTensor,
    rows: int,
    columns: int,
    engine: str = "tensor",
    *,
    finite: bool = False,
) -> None:
    """Write to block `dst` the transpose of the `rows` x `columns` matrix in block `src`."""
    for index, (target, source) in enumerate(transpose_runs(dst, src, rows, columns)):
        transpose(target, source, engine, alternating(index), finite=finite)


def transpose_block_tile(
    dst: nl.NkiTensor, src: nl.NkiTensor, rows: int, columns: int, index: int, engine: str
) -> None:
    """The share of `transpose_block` that is its square of 128 number `index`, row by row."""
    transpose(*transpose_runs(dst, src, rows, columns, 1)[index], engine, alternating(index))


def transpose_runs(
    dst: nl.NkiTensor, src: nl.NkiTensor, rows: int, columns: int, most: int = BANK // TILE
) -> list[tuple[nl.NkiTensor, nl.NkiTensor]]:
    """`transpose_block` as pairs of views for `transpose`, each of at `most` so many squares."""
    down_most, across_most = (most, 1) if columns < 2 * TILE else (1, most)
    runs = []
    for top, downs, height in _equal_tiles(rows, down_most):
        for left, acrosses, width in _equal_tiles(columns, across_most):
            source = src[0:height, top // TILE :, left : left + acrosses * width][:, 0:downs]
            target = dst[0:width, left // TILE :, top : top + downs * height][:, 0:acrosses]
            if downs > 1:
                runs.append((target[:, 0].reshape_dim(1, (downs, height)), source))
            else:
                runs.append((target, source[:, 0].reshape_dim(1, (acrosses, width))))
    return runs


def alternating(index: int) -> str:
    """The copier for transfer number `index`: one engine can't empty PSUM as fast as it fills."""
    return "scalar" if index % 2 else "vector"


def load_block_transposed(
    block: nl.NkiTensor, matrix_hbm: nl.NkiTensor, engine: str = "tensor", skips: bool = False
) -> None:
    """Load the transpose of a 2-D view of HBM: its columns become the block's rows.

    `block` comes from `new_block`, or is a slice of one that starts on 32 bytes. Where the DMA
    can't transpose, the matrix is loaded as stored, and `engine` transposes it.
    """
    columns, rows = matrix_hbm.shape
    if not can_dma_transpose(matrix_hbm.dtype):
        dtype = block.dtype if itemsize(block.dtype) > 1 else nl.bfloat16  # exact for 8 bits
        stored = new_block(columns, rows, dtype)
        load_block(stored, matrix_hbm, skips)
        transpose_block(block, stored, columns, rows, engine)
    elif block.dtype != matrix_hbm.dtype:
        unconverted = new_block(rows, columns, matrix_hbm.dtype)
        load_block_transposed(unconverted, matrix_hbm, skips=skips)
        copy_block(block, unconverted, rows, columns)
    else:
        for top, count, height in _equal_tiles(rows, ceil_div(rows, TILE)):
            tiles = block[0:height, top // TILE : top // TILE + count, 0:columns]
            tiles_hbm = matrix_hbm[:, top : top + count * height].reshape_dim(1, (count, height))
            if height < TILE:
                tiles, tiles_hbm = tiles[:, 0], tiles_hbm[:, 0]
            nisa.dma_transpose(dst=tiles, src=tiles_hbm, oob_mode=oob_mode(skips))


def load_stack_transposed(
    stack: nl.NkiTensor, stack_hbm: nl.NkiTensor, engine: str = "tensor"
) -> None:
    """`load_block_transposed` for each matrix of a 3-D view of HBM, in the fewest instructions."""
    matrices, columns, rows = stack_hbm.shape
    by_dma = can_dma_transpose(stack.dtype) and stack.dtype == stack_hbm.dtype
    if by_dma and matrices > ceil_div(rows, TILE):
        for tile, part in enumerate(spans(0, rows, TILE)):
            tiles_hbm = stack_hbm[:, :, part.slice].permute((1, 0, 2))
            transpose(stack[0 : part.size, 0:matrices, tile, 0:columns], tiles_hbm, "dma")
    else:
        for matrix in range(matrices):
            load_block_transposed(stack[:, matrix], stack_hbm[matrix], engine)


def _is_trn1() -> bool:
    return nisa.get_nc_version() < nisa.nc_version.gen3


def _has_gaps(view: nl.NkiTensor) -> bool:
    """Whether its last axis skips elements, so that it can't be viewed as their bytes."""
    step, size = view.get_pattern()[-1]
    return step != 1 and size > 1


def _equal_tiles(size: int, most: int) -> list[tuple[int, int, int]]:
    """(start, tiles, size of each) for runs of at `most` so many whole tiles, then a short one."""
    whole, rest = divmod(size, TILE)
    runs = [(run.start * TILE, run.size, TILE) for run in spans(0, whole, most)]
    return [*runs, (whole * TILE, 1, rest)] if rest else runs


def _in_runs(
    dst: nl.NkiTensor, src: nl.NkiTensor, most: int
) -> Iterator[tuple[nl.NkiTensor, nl.NkiTensor]]:
    """Both as 3-D views, with at `most` so many tiles along the middle axis."""
    if len(src.shape) == 2:
        yield dst.expand_dim(1), src.expand_dim(1)
    elif len(src.shape) == 3:
        for run in spans(0, src.shape[1], most):
            yield dst[:, run.slice], src[:, run.slice]
    else:
        for index in range(src.shape[1]):
            yield from _in_runs(dst[:, index], src[:, index], most)


def _word_in(carrier: str) -> str:
    """The widest integers that a float holds exactly."""
    return nl.uint16 if carrier == nl.float32 else nl.uint8


def _transpose_bits(dst: nl.NkiTensor, src: nl.NkiTensor, copier: str, carrier: str) -> None:
    """Each tile goes as several: one of its elements' first words, one of their second, etc."""
    rows, count, columns = src.shape
    word = _word_in(carrier)
    words = itemsize(src.dtype) // itemsize(word)

    def by_word(tiles: nl.NkiTensor) -> nl.NkiTensor:
        return tiles.view(word).reshape_dim(2, (tiles.shape[2], words)).permute((0, 1, 3, 2))

    numbers = new_tile((rows, count, words, columns), carrier)
    copy_tile(numbers, by_word(src), "vector" if copier == "scalar" else "scalar")
    numbers_psum = transpose_to_psum(numbers.flatten_dims(1, 2))
    copy_tile(by_word(dst), numbers_psum.reshape_dim(1, (count, words)), copier)


def _vector_transpose(dst: nl.NkiTensor, src: nl.NkiTensor) -> None:
    rows, count, columns = src.shape
    for tile in range(count):
        for down in spans(0, rows, VECTOR_SQUARE):
            for across in spans(0, columns, VECTOR_SQUARE):
                nisa.nc_transpose(
                    dst=dst[across.slice, tile, down.slice],
                    data=src[down.slice, tile, across.slice],
                    engine=nisa.engine.vector,
                )
