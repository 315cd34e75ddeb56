"""Which blocks of the result are this core's, and which chunks of K it sums them over."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import nki.language as nl

from ..spans import BANK, TILE, Span, share, span, spans, whole_tiles
from .schedule import Schedule


class Tile(NamedTuple):
    """At most a PSUM bank of a block, counted from the block's first matrix, row and column."""

    matrix: int
    rows: Span
    columns: Span

    def of(self, block_sbuf: nl.NkiTensor) -> nl.NkiTensor:
        return block_sbuf[0 : self.rows.size, self.rows.start // TILE, self.columns.slice]


@dataclass(frozen=True)
class Block:
    """Some rows and columns of matrix `item` of a result whose leading dimensions are `batch`.

    Making the descriptors of a transfer takes longer than multiplying two small matrices. So a
    block may be a *stack* of several whole `matrices`, which are loaded and stored together.
    """

    batch: tuple[int, ...]
    item: int
    rows: Span
    columns: Span
    matrices: int = 1

    def tiles(self, width: int = BANK) -> list[Tile]:
        """Matrix by matrix, and row by row."""
        downs, acrosses = spans(0, self.rows.size, TILE), spans(0, self.columns.size, width)
        return [Tile(*each) for each in itertools.product(range(self.matrices), downs, acrosses)]

    def items_of(self, tensor: nl.NkiTensor) -> Span:
        """The matrices of a tensor, which has the result's rank, that broadcast to this block's."""
        first = _broadcast_index(self.item, self.batch, tensor.shape[:-2])
        return span(first, first + min(self.matrices, math.prod(tensor.shape[:-2])))

    def matrices_of(self, tensor: nl.NkiTensor) -> nl.NkiTensor:
        """Those matrices, as a 3-D view. A subclass may choose them at run time."""
        return as_batch(tensor)[self.items_of(tensor).slice]

    def of(self, tensor: nl.NkiTensor) -> nl.NkiTensor:
        """This block of the result, or of a tensor that broadcasts to it, for one matrix."""
        matrix = self.matrices_of(tensor)[0]
        matrix = matrix[self.rows.slice, :] if matrix.shape[0] > 1 else matrix
        return matrix[:, self.columns.slice] if matrix.shape[1] > 1 else matrix


class LastBlock(Block):
    """No matmul hides the finishing of a product's last tile, so that comes in two halves."""

    def tiles(self, width: int = BANK) -> list[Tile]:
        *others, last = super().tiles(width)
        halves = spans(last.columns.start, last.columns.stop, BANK // 2)
        return [*others, *(last._replace(columns=half) for half in halves)]


def as_batch(tensor: nl.NkiTensor) -> nl.NkiTensor:
    """A view with one leading dimension."""
    return tensor.reshape((math.prod(tensor.shape[:-2]), *tensor.shape[-2:]))


def broadcast_batch(*tensors: nl.NkiTensor) -> tuple[int, ...]:
    return tuple(map(max, *(tensor.shape[:-2] for tensor in tensors)))


def core_blocks(shape: tuple[int, ...], outer: nl.NkiTensor, schedule: Schedule) -> Iterator[Block]:
    """This core's blocks. Those that need the same panel of the `outer` operand are neighbours."""
    batch, (m, n) = shape[:-2], shape[-2:]
    downs = _core_spans(m, "m", schedule.block_m, schedule)
    acrosses = _core_spans(n, "n", schedule.block_n, schedule)
    sharing = defaultdict(list)
    for items in _core_spans(math.prod(batch), "batch", schedule.block_items, schedule):
        sharing[_broadcast_index(items.start, batch, outer.shape[:-2])].append(items)
    for _, sharers in sorted(sharing.items()):
        if schedule.resident == "b":
            for columns, items, rows in itertools.product(acrosses, sharers, downs):
                yield Block(batch, items.start, rows, columns, items.size)
        else:
            for rows, items, columns in itertools.product(downs, sharers, acrosses):
                yield Block(batch, items.start, rows, columns, items.size)


def core_chunks(depth: int, schedule: Schedule) -> list[Span]:
    """This core's parts of K, each cut into chunks. Parts are whole tiles, but for K's last."""
    (mine,) = _core_spans(depth, "k", depth, schedule)
    parts = schedule.split_k
    if schedule.divide == "k":
        parts = share(parts, 2, nl.program_id(0)).size
    own = (whole_tiles(mine.size, parts, index).shifted(mine.start) for index in range(parts))
    return [chunk for part in own for chunk in spans(part.start, part.stop, schedule.a.depth)]


def _core_spans(size: int, axis: str, step: int, schedule: Schedule) -> list[Span]:
    if schedule.divide != axis:
        return spans(0, size, step)
    ends = (0, schedule.core_cut) if nl.program_id(0) == 0 else (schedule.core_cut, size)
    return spans(*ends, step)


def _broadcast_index(item: int, batch: tuple[int, ...], own: tuple[int, ...]) -> int:
    """Which matrix of a batch of shape `own` broadcasts to matrix `item` of one of `batch`."""
    index, stride = 0, 1
    for size, own_size in zip(reversed(batch), reversed(own), strict=True):
        item, position = divmod(item, size)
        index += position % own_size * stride
        stride *= own_size
    return index
