"""The blocks of several heads side by side, so that one DMA instruction moves them all.

A stack is shaped (partitions, heads, tiles, columns), and `stack[:, h]` is head h's block. Short
sequences need it: a DMA instruction takes longer to issue than such a head takes to compute.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..tiles import TILE, can_dma_transpose, ceil_div, itemsize, load_block_transposed, spans
from ..tiles.blocks import ROW_ALIGNMENT_BYTES


def new_stacks(count: int, heads: int, rows: int, columns: int, dtype: str) -> list[nl.NkiTensor]:
    """A ring of `count` stacks, each for `heads` matrices of up to `rows` x `columns`."""
    step = ROW_ALIGNMENT_BYTES // itemsize(dtype)
    shape = (min(rows, TILE), heads, ceil_div(rows, TILE), ceil_div(columns, step) * step)
    ring = []
    for _ in range(count):
        ring.append(nl.ndarray(shape, dtype=dtype, buffer=nl.sbuf)[:, :, :, 0:columns])
    return ring


def load_stack(stack: nl.NkiTensor, matrices_hbm: nl.NkiTensor) -> None:
    """Copy a (heads, rows, columns) view of HBM into a stack."""
    for pair in _matching_views(stack, matrices_hbm):
        nisa.dma_copy(dst=pair[0], src=pair[1])


def store_stack(matrices_hbm: nl.NkiTensor, stack: nl.NkiTensor) -> None:
    """Fill a (heads, rows, columns) view of HBM from a stack."""
    for pair in _matching_views(stack, matrices_hbm):
        nisa.dma_copy(dst=pair[1], src=pair[0])


def load_stack_transposed(stack: nl.NkiTensor, matrices_hbm: nl.NkiTensor, engine: str) -> None:
    """`load_block_transposed` for each head of a view of HBM, in the fewest instructions."""
    heads, columns, rows = matrices_hbm.shape
    if can_dma_transpose(stack.dtype) and heads > ceil_div(rows, TILE):
        for part in spans(0, rows, TILE):
            nisa.dma_transpose(
                dst=stack[0 : part.size, 0:heads, part.start // TILE, 0:columns],
                src=matrices_hbm[:, :, part.start : part.stop].permute((1, 0, 2)),
            )
    else:
        for head in range(heads):
            load_block_transposed(stack[:, head], matrices_hbm[head], engine)


def _matching_views(
    stack: nl.NkiTensor, matrices_hbm: nl.NkiTensor
) -> list[tuple[nl.NkiTensor, nl.NkiTensor]]:
    """(SBUF, HBM) views of one shape: a pair for the whole tiles, and one for a short last tile."""
    heads, rows, columns = matrices_hbm.shape
    whole, rest = rows // TILE, rows % TILE
    pairs = []
    if whole > 0:
        tiles_hbm = matrices_hbm[:, 0 : whole * TILE, :].reshape_dim(1, (whole, TILE))
        pairs.append((stack[:, 0:heads, 0:whole, 0:columns], tiles_hbm.permute((2, 0, 1, 3))))
    if rest > 0:
        rest_hbm = matrices_hbm[:, rows - rest : rows, :]
        pairs.append((stack[0:rest, 0:heads, whole, 0:columns], rest_hbm.permute((1, 0, 2))))
    return pairs
