"""Bringing the chunks of an operand into SBUF, with K along the partitions, and multiplying them.

Chunks go to rotating buffers, and one that a buffer still holds is not loaded again. So an
operand with a buffer for each chunk of K keeps its panel resident, with no further mechanism.

Most chunks arrive ready to multiply. The rest are transposed in a way that the DMA can't manage
alone: they land in buffers of their own, and engines finish them during the step before theirs.

The DMA transposes nothing narrower than two bytes, but it can take 8-bit elements in *pairs*. That
leaves the even values of K in one tile and the odd ones in the next. The order of K is free if both
operands share it, so then the other operand is loaded in pairs too.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki.language as nl

from ..tiles import (
    TILE,
    Span,
    block_matmul,
    can_dma_transpose,
    ceil_div,
    copy_block,
    itemsize,
    load_block,
    load_block_transposed,
    load_stack,
    new_accumulator,
    new_ring,
    share,
    transpose_block_tile,
)
from .schedule import Schedule

# For `Operand.landed`: a step whose chunk needs no finishing.
READY = -1


@dataclass
class Operand(nl.NKIObject):
    """The buffers of one operand, and a compile-time record of what is in them."""

    k_last: bool
    paired: bool
    prefetch: int
    stored_dtype: str
    turned_by: str  # "dma", or the engine that transposes a landed chunk
    ring: list[nl.NkiTensor]
    landings: list[nl.NkiTensor]
    # For each buffer of the ring: the chunk in it, and the last step that reads it.
    keys: list[int]
    last_steps: list[int]
    # For each step so far: its buffer, its landing, and the shape of its chunk.
    slots: list[int]
    landed: list[int]
    depths: list[int]
    widths: list[int]


def new_operand(hbm: nl.NkiTensor, name: str, width: int, schedule: Schedule) -> Operand:
    """Buffers for chunks of operand "a" or "b", of `block_k` x `width` once they are ready."""
    if name == "a":
        k_last, dtype, buffers = not schedule.transpose_a, schedule.a_dtype, schedule.a_buffers
    else:
        k_last, dtype, buffers = schedule.transpose_b, schedule.b_dtype, schedule.b_buffers
    by_dma = schedule.paired or can_dma_transpose(hbm.dtype)
    turned_by = "dma" if by_dma else schedule.transpose_engine
    landings = []
    if k_last and schedule.paired:
        pair_dtype = nl.uint16 if itemsize(hbm.dtype) == 1 else nl.uint32
        landings = new_ring(schedule.prefetch + 1, schedule.block_k // 2, width, pair_dtype)
    elif k_last and not by_dma:
        # 8-bit elements are transposed as bfloat16, which holds them exactly.
        landing_dtype = dtype if itemsize(dtype) > 1 else nl.bfloat16
        landings = new_ring(schedule.prefetch + 1, width, schedule.block_k, landing_dtype)
    elif k_last and dtype != hbm.dtype:
        landings = new_ring(schedule.prefetch + 1, schedule.block_k, width, hbm.dtype)
    keys, last_steps = [], []
    for _ in range(buffers):
        keys.append(-1)
        last_steps.append(-1)
    ring = new_ring(buffers, schedule.block_k, width, dtype)
    return Operand(
        k_last=k_last, paired=schedule.paired, prefetch=schedule.prefetch, stored_dtype=hbm.dtype,
        turned_by=turned_by, ring=ring, landings=landings, keys=keys, last_steps=last_steps,
        slots=[], landed=[], depths=[], widths=[],
    )  # fmt: skip


def reserve(operand: Operand, key: int, depth: int, width: int) -> bool:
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
    idle = operand.last_steps[chosen] < max(step - operand.prefetch, 0)
    assert idle or not missing, "too few buffers for the prefetch"
    lands = missing and len(operand.landings) > 0
    operand.keys[chosen] = key
    operand.last_steps[chosen] = step
    operand.slots.append(chosen)
    operand.landed.append(step % len(operand.landings) if lands else READY)
    operand.depths.append(depth)
    operand.widths.append(width)
    return missing


def chunk_of(operand: Operand, matrix_hbm: nl.NkiTensor, depth: Span, across: Span) -> nl.NkiTensor:
    """A chunk of one of the operand's matrices, as it is stored."""
    if operand.k_last:
        return matrix_hbm[across.start : across.stop, depth.start : depth.stop]
    return matrix_hbm[depth.start : depth.stop, across.start : across.stop]


def load(operand: Operand, chunk_hbm: nl.NkiTensor, first_column: int) -> None:
    """Load the chunk that was reserved last, or its piece from `first_column`, a tile's first."""
    landing = operand.landed[-1]
    target = operand.ring[operand.slots[-1]] if landing == READY else operand.landings[landing]
    if len(chunk_hbm.shape) == 3:
        load_stack(target, chunk_hbm)
    elif operand.paired and operand.k_last:
        load_block_transposed(target[:, :, first_column:], chunk_hbm.view(target.dtype))
    elif operand.paired:
        for odd in range(2):
            load_block(target[:, odd::2, first_column:], chunk_hbm[odd::2, :])
    elif not operand.k_last:
        load_block(target[:, :, first_column:], chunk_hbm)
    elif operand.turned_by == "dma":
        load_block_transposed(target[:, :, first_column:], chunk_hbm)
    else:
        load_block(target[:, first_column // TILE :, :], chunk_hbm)


def prepare(a: Operand, b: Operand, step: int, part: int, parts: int) -> None:
    """Do one of `parts` shares of finishing the chunks of `step`, if any of them has only landed.

    Spread between the matmuls of the step before, this work keeps no engine waiting for another.
    """
    for operand in (b, a):
        if step < len(operand.slots) and operand.landed[step] != READY:
            block = operand.ring[operand.slots[step]]
            landing = operand.landings[operand.landed[step]]
            depth, width = operand.depths[step], operand.widths[step]
            if operand.turned_by != "dma":
                tiles = share(ceil_div(depth, TILE) * ceil_div(width, TILE), parts, part)
                for tile in range(tiles.start, tiles.stop):
                    transpose_block_tile(block, landing, width, depth, tile, operand.turned_by)
            elif part == 0 and operand.paired:
                pairs = landing.view(operand.stored_dtype)
                copy_block(block[:, 0::2, :], pairs[:, :, 0::2], depth // 2, width, "scalar")
                copy_block(block[:, 1::2, :], pairs[:, :, 1::2], depth // 2, width, "vector")
            elif part == 0:
                copy_block(block, landing, depth, width, "scalar")


def multiply(
    a: Operand, b: Operand, step: int, rows: Span, columns: Span, double_row: bool
) -> nl.NkiTensor:
    """One tile of the product of the chunks of `step`, in PSUM."""
    product_psum = new_accumulator(rows.size, columns.size)
    stationary = a.ring[a.slots[step]][:, :, rows.start : rows.stop]
    moving = b.ring[b.slots[step]][:, :, columns.start : columns.stop]
    block_matmul(product_psum, stationary, moving, a.depths[step], double_row=double_row)
    return product_psum
