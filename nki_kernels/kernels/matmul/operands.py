"""Bringing the chunks of an operand into SBUF, with K along the partitions.

Chunks go to rotating buffers, and one that a buffer still holds is not loaded again. So an
operand with a buffer for each chunk of K keeps its panel resident, with no further mechanism.

Most chunks arrive ready to multiply. The rest are transposed in a way that the DMA can't manage
alone: they land in buffers of their own, and an engine finishes them when their step comes.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki.language as nl

from ..tiles import (
    Span,
    can_dma_transpose,
    copy_block,
    itemsize,
    load_block,
    load_block_transposed,
    new_ring,
    transpose_block,
)

# For `Operand.landed`: a step whose chunk needs no finishing.
READY = -1


@dataclass
class Operand(nl.NKIObject):
    """The buffers of one operand, and a compile-time record of what is in them."""

    k_last: bool
    ring: list[nl.NkiTensor]
    landings: list[nl.NkiTensor]
    turned_by: str  # "dma", or the engine that transposes a landed chunk
    keys: list[int]  # for each buffer, the chunk in it
    last_steps: list[int]  # for each buffer, the last step that reads it
    slots: list[int]  # for each step, the buffer that it reads
    landed: list[int]  # for each step, the landing that its chunk is in


def new_operand(
    hbm: nl.NkiTensor,
    k_last: bool,
    dtype: str,
    chunk_shape: tuple[int, int],
    buffers: int,
    landings: int,
    transpose_engine: str,
) -> Operand:
    """Buffers for chunks of `hbm`, each (depth, width) of `dtype` once it is ready."""
    depth, width = chunk_shape
    by_dma = can_dma_transpose(hbm.dtype)
    landing_ring = []
    if k_last and not by_dma:
        # 8-bit elements are transposed as bfloat16, which holds them exactly.
        landing_dtype = dtype if itemsize(dtype) > 1 else nl.bfloat16
        landing_ring = new_ring(landings, width, depth, landing_dtype)
    elif k_last and dtype != hbm.dtype:
        landing_ring = new_ring(landings, depth, width, hbm.dtype)
    keys, last_steps = [], []
    for _ in range(buffers):
        keys.append(-1)
        last_steps.append(-1)
    ring = new_ring(buffers, depth, width, dtype)
    turned_by = "dma" if by_dma else transpose_engine
    return Operand(k_last, ring, landing_ring, turned_by, keys, last_steps, [], [])


def reserve(operand: Operand, key: int) -> bool:
    """Give the next step a buffer for chunk `key`, and say whether the chunk must be loaded.

    A new chunk takes the buffer that has been idle longest. No step that is still to come reads
    that one, as there are more buffers than steps of prefetch, or one for every chunk.
    """
    step = len(operand.slots)
    chosen = 0
    for index in range(len(operand.ring)):
        if operand.keys[index] == key:
            chosen = index
            break
        if operand.last_steps[index] < operand.last_steps[chosen]:
            chosen = index
    missing = operand.keys[chosen] != key
    operand.keys[chosen] = key
    operand.last_steps[chosen] = step
    operand.slots.append(chosen)
    lands = missing and len(operand.landings) > 0
    operand.landed.append(step % len(operand.landings) if lands else READY)
    return missing


def chunk_of(operand: Operand, matrix_hbm: nl.NkiTensor, depth: Span, across: Span) -> nl.NkiTensor:
    """A chunk of one of the operand's matrices, as it is stored."""
    if operand.k_last:
        return matrix_hbm[across.start : across.stop, depth.start : depth.stop]
    return matrix_hbm[depth.start : depth.stop, across.start : across.stop]


def load(operand: Operand, chunk_hbm: nl.NkiTensor, first_column: int) -> None:
    """Load the chunk that was reserved last, or its piece from `first_column`, a whole tile on."""
    landing = operand.landed[-1]
    target = operand.ring[operand.slots[-1]] if landing == READY else operand.landings[landing]
    if not operand.k_last:
        load_block(target[:, :, first_column:], chunk_hbm)
    elif operand.turned_by == "dma":
        load_block_transposed(target[:, :, first_column:], chunk_hbm)
    else:
        load_block(target[:, first_column // target.shape[0] :, :], chunk_hbm)


def ready(operand: Operand, step: int, depth: int, width: int) -> nl.NkiTensor:
    """The block that holds the chunk of `step`, finished if it had only landed."""
    block = operand.ring[operand.slots[step]]
    if operand.landed[step] != READY:
        landing = operand.landings[operand.landed[step]]
        if operand.turned_by == "dma":
            copy_block(block, landing, depth, width, "scalar")
        else:
            transpose_block(block, landing, width, depth, operand.turned_by)
    return block
