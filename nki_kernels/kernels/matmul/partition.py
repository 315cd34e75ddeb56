"""Which blocks of the result are this core's, and which chunks of K it sums them over."""

from __future__ import annotations

from dataclasses import dataclass

import nki.language as nl

from ..tiles import TILE, Span, ceil_div, share, span, spans
from .schedule import Schedule


@dataclass
class Block(nl.NKIObject):
    """`height` x `width` elements from (`top`, `left`) of matrix `item` of the batch."""

    item: int
    top: int
    left: int
    height: int
    width: int


def core_blocks(
    a: nl.NkiTensor, b: nl.NkiTensor, out: nl.NkiTensor, schedule: Schedule
) -> list[Block]:
    """This core's blocks. Those that need the same panel of the outer operand are neighbours."""
    items = _core_span(item_count(out), "batch", schedule)
    rows = _core_span(out.shape[-2], "m", schedule)
    columns = _core_span(out.shape[-1], "n", schedule)
    downs = spans(rows.start, rows.stop, schedule.block_m)
    acrosses = spans(columns.start, columns.stop, schedule.block_n)
    rows_outer = schedule.outer == "m"
    blocks = []
    for sharers in _items_by_matrix(a if rows_outer else b, out, items):
        for panel in downs if rows_outer else acrosses:
            for item in sharers:
                for inner in acrosses if rows_outer else downs:
                    down, across = (panel, inner) if rows_outer else (inner, panel)
                    blocks.append(Block(item, down.start, across.start, down.size, across.size))
    return blocks


def core_stacks(out: nl.NkiTensor, schedule: Schedule) -> list[Span]:
    """This core's matrices of the batch, `block_items` at a time."""
    items = _core_span(item_count(out), "batch", schedule)
    return spans(items.start, items.stop, schedule.block_items)


def core_chunks(depth: int, schedule: Schedule) -> list[Span]:
    """This core's parts of K, each cut into chunks. Parts are whole tiles, but for K's last."""
    mine = _core_span(depth, "k", schedule)
    parts = schedule.split_k
    if schedule.divide == "k":
        parts = share(parts, 2, nl.program_id(0)).size
    chunks = []
    for index in range(parts):
        tiles = share(ceil_div(mine.size, TILE), parts, index)
        start, stop = mine.start + tiles.start * TILE, mine.start + tiles.stop * TILE
        chunks.extend(spans(start, min(stop, mine.stop), schedule.block_k))
    return chunks


def item_count(tensor: nl.NkiTensor) -> int:
    """The matrices in a batch of them."""
    count = 1
    for size in tensor.shape[:-2]:
        count *= size
    return count


def matrix_index(tensor: nl.NkiTensor, out: nl.NkiTensor, item: int) -> int:
    """Which of `tensor`'s matrices broadcasts to matrix `item` of `out`. Their ranks are equal."""
    index, stride = 0, 1
    for axis in range(len(out.shape) - 3, -1, -1):
        index += item % out.shape[axis] % tensor.shape[axis] * stride
        item = item // out.shape[axis]
        stride *= tensor.shape[axis]
    return index


def matrix_for(tensor: nl.NkiTensor, out: nl.NkiTensor, item: int) -> nl.NkiTensor:
    """That matrix, as a 2-D view."""
    matrices = tensor.reshape((item_count(tensor), tensor.shape[-2], tensor.shape[-1]))
    return matrices[matrix_index(tensor, out, item)]


def _core_span(size: int, axis: str, schedule: Schedule) -> Span:
    if schedule.divide != axis:
        return span(0, size)
    return span(0, schedule.core_cut) if nl.program_id(0) == 0 else span(schedule.core_cut, size)


def _items_by_matrix(operand: nl.NkiTensor, out: nl.NkiTensor, items: Span) -> list[list[int]]:
    """For each matrix of `operand`, those of `items` that share it."""
    groups: list[list[int]] = []
    for _ in range(item_count(operand)):
        groups.append([])
    for item in range(items.start, items.stop):
        groups[matrix_index(operand, out, item)].append(item)
    return groups
