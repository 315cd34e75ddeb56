"""Adding up partial sums, and writing finished tiles to HBM through the epilogue."""

from __future__ import annotations

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..tiles import BANK, TILE, Span, copy_tile, slot, store_block
from .epilogue import Epilogue, apply_epilogue, is_plain


@dataclass
class Writer(nl.NKIObject):
    """Gathers finished tiles into strips of `strip_rows` rows, and stores a strip at a time."""

    ring: list[nl.NkiTensor]
    strip_rows: int
    stored: list[int]  # the first row of every strip stored so far


def add_tiles(dst_sbuf: nl.NkiTensor, partial: nl.NkiTensor, sum_sbuf: nl.NkiTensor) -> None:
    """`dst = partial + sum`. An int32 sum is exact: `partial` holds integers, and GpSimd adds."""
    if sum_sbuf.dtype != nl.int32:
        nisa.tensor_tensor(dst=dst_sbuf, data1=partial, data2=sum_sbuf, op=nl.add)
        return
    if partial.dtype != nl.int32:
        integers = nl.ndarray(partial.shape, dtype=nl.int32, buffer=nl.sbuf)
        copy_tile(integers, partial)
        partial = integers
    nisa.tensor_tensor(
        dst=dst_sbuf, data1=partial, data2=sum_sbuf, op=nl.add, engine=nisa.engine.gpsimd
    )


def write_tile(
    writer: Writer,
    block_hbm: nl.NkiTensor,
    loaded: Epilogue,
    rows: Span,
    columns: Span,
    partial: nl.NkiTensor,
    sum_sbuf: nl.NkiTensor | None,
) -> None:
    """Finish a tile of a block whose total is `partial`, plus `sum_sbuf` unless that is None.

    Tiles must come row by row. The one that completes a strip sends it to `block_hbm`.
    """
    strip = slot(writer.ring, len(writer.stored))
    top = rows.start - rows.start % writer.strip_rows
    dst = strip[0 : rows.size, (rows.start - top) // TILE, columns.start : columns.stop]
    finish_tile(dst, partial, sum_sbuf, loaded, rows, columns, 0)
    height, width = block_hbm.shape
    if columns.stop == width and rows.stop == min(top + writer.strip_rows, height):
        store_block(block_hbm[top : rows.stop, :], strip)
        writer.stored.append(top)


def finish_tile(
    dst: nl.NkiTensor,
    partial: nl.NkiTensor,
    sum_sbuf: nl.NkiTensor | None,
    loaded: Epilogue,
    rows: Span,
    columns: Span,
    turn: int,
) -> None:
    """Write to `dst` the result for the total of `partial`, and `sum_sbuf` unless that is None."""
    if sum_sbuf == None and is_plain(loaded):
        # With a short K one engine can't empty PSUM as fast as it fills, so two take turns.
        odd = (turn + rows.start // TILE + columns.start // BANK) % 2 == 1
        copy_tile(dst, partial, "scalar" if odd else "vector")
    elif sum_sbuf == None:
        apply_epilogue(dst, partial, loaded, rows, columns)
    elif is_plain(loaded) and (sum_sbuf.dtype != nl.int32 or dst.dtype == nl.int32):
        add_tiles(dst, partial, sum_sbuf)
    else:
        add_tiles(sum_sbuf, partial, sum_sbuf)
        apply_epilogue(dst, sum_sbuf, loaded, rows, columns)
