"""The gradient of grouped weights: `out[group] = left[rows].T @ right[rows]`.

    for each iteration's blocks of rows:                        table.py
        for block, for panel of the group's result:             the matmul's main loop
            gather the rows of both, with zeros past the group's end
            multiply over all of the block's rows in PSUM, and store

Most groups are one block, and an idle group is a block of zeros. PSUM can't be carried between
iterations, so a longer group carries its sums in float32 through HBM: its last block starts them,
each full block adds to them, and the one at its first row stores the result.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import nki
import nki.isa as nisa
import nki.language as nl

from ..matmul.epilogue import Epilogue
from ..matmul.main_loop import Product, main_loop
from ..matmul.partition import Block, Tile
from ..matmul.results import Sink, finish_tile
from ..matmul.schedule import Strips
from ..tiles import TILE, Span, ceil_div, core_share, new_ring, new_tile, span, spans, store_block
from .groups import Groups, combined, computed, integers, quotients
from .rows import OWN_IDS, GatheredRows, RowIds
from .schedule import OuterSchedule, Part, ProductPass
from .table import FIRST, GROUP, START, BlockTable, GroupBlock, field_of


@nki.jit
def grouped_outer_kernel(
    left: nl.NkiTensor,
    right: nl.NkiTensor,
    sizes: nl.NkiTensor,
    part: Part,
    schedule: OuterSchedule,
) -> nl.NkiTensor:
    """(rows, M), (rows, N) and (1, groups) give (groups, M, N)."""
    groups = Groups(sizes, left.shape[0], part)
    shape = (groups.count, left.shape[1], right.shape[1])
    out = nl.ndarray(shape, dtype=schedule.short[0].out.dtype, buffer=nl.shared_hbm)
    grouped_outer(out, left, right, groups, schedule)
    return out


def grouped_outer(
    out: nl.NkiTensor,
    left: nl.NkiTensor,
    right: nl.NkiTensor,
    groups: Groups,
    schedule: OuterSchedule,
    ids: tuple[RowIds, RowIds] = (OWN_IDS, OWN_IDS),
) -> None:
    """Fill `out`. With other `ids` for an operand, its rows need not be sorted by group."""

    def multiply(
        sink: Callable[[Strips], Sink],
        plan: ProductPass,
        blocks: list[GroupBlock],
        in_turns: bool = False,
    ) -> None:
        rows, columns = _core_part(*out.shape[1:])
        if in_turns:
            rows, columns = (span(0, size) for size in out.shape[1:])
            blocks = blocks[nl.program_id(0) :: nl.num_programs(0)]
        downs = spans(rows.start, rows.stop, plan.a.width)
        acrosses = spans(columns.start, columns.stop, plan.b.width)
        places = itertools.product(blocks, downs, acrosses)
        panels = [replace(block, rows=down, columns=across) for block, down, across in places]
        sources = GatheredRows(left, plan.a, ids[0]), GatheredRows(right, plan.b, ids[1])
        steps = Product(*sources, sink(plan.out)).steps(panels, [span(0, plan.height)])
        main_loop(list(steps), plan.a.prefetch)

    tallest = schedule.short[0].height
    short = BlockTable(groups, schedule.short, (nl.less_equal, tallest))
    if schedule.long:
        long = BlockTable(groups, schedule.long, (nl.greater, tallest))
    short.for_each(partial(multiply, partial(GroupWriter, out), in_turns=schedule.in_turns))
    if schedule.long:
        shape = (min(groups.count, groups.rows // tallest), *out.shape[1:])
        carried = nl.ndarray(shape, dtype=nl.float32, buffer=nl.shared_hbm)
        long.for_each_last(partial(multiply, partial(Carrier, out, carried, tallest, False)))
        long.for_each_full(partial(multiply, partial(Carrier, out, carried, tallest, True)))


def _core_part(m: int, n: int) -> tuple[Span, Span]:
    """The cores divide the longer side of the result, so both read only the narrower operand."""
    if n >= m or m <= TILE:
        return span(0, m), core_share(n)
    tiles = core_share(ceil_div(m, TILE))
    return span(tiles.start * TILE, min(m, tiles.stop * TILE)), span(0, n)


class GroupWriter:
    """Finishes tiles into a strip, and stores that in the matrix of the block's group."""

    def __init__(self, out: nl.NkiTensor, strips: Strips) -> None:
        self.out, self.strip_rows = out, strips.rows
        ring = new_ring(strips.buffers, strips.rows, strips.columns, strips.dtype)
        self.strips = itertools.cycle(ring)
        self.strip = next(self.strips)
        self.item: int | None = None

    def open(self, block: Block) -> None:
        assert isinstance(block, GroupBlock)
        self.block = block
        if block.item != self.item:
            self.item, self.targets = block.item, self._targets(block.entry[0:1])

    def write(self, tile: Tile, partial: nl.NkiTensor, earlier: nl.NkiTensor | None) -> None:
        top = tile.rows.start - tile.rows.start % self.strip_rows
        dst = tile._replace(rows=tile.rows.shifted(-top)).of(self.strip)
        finish_tile(dst, tile, partial, earlier, Epilogue())
        rows = span(top, min(top + self.strip_rows, self.block.rows.size))
        if (tile.rows.stop, tile.columns.stop) == (rows.stop, self.block.columns.size):
            for target in self.targets:
                store_block(self._rows_of(target, rows), self.strip, skips=True)
            self.strip = next(self.strips)

    def close(self) -> None:
        pass

    def _targets(self, entry: nl.NkiTensor) -> list[nl.NkiTensor]:
        """The matrices to store to. An empty block's is out of bounds."""
        return [_matrix(self.out, field_of(entry, GROUP))]

    def _rows_of(self, matrix: nl.NkiTensor, rows: Span) -> nl.NkiTensor:
        return matrix[rows.shifted(self.block.rows.start).slice, self.block.columns.slice]


class Carrier(GroupWriter):
    """Stores a long group's sums so far to `carried`, after adding those there if it `adds`."""

    def __init__(
        self, out: nl.NkiTensor, carried: nl.NkiTensor, height: int, adds: bool, strips: Strips
    ) -> None:
        super().__init__(out, strips)
        self.carried, self.height, self.adds = carried, height, adds

    def write(self, tile: Tile, partial: nl.NkiTensor, earlier: nl.NkiTensor | None) -> None:
        if self.adds and tile.columns.start == 0:
            self.earlier = new_tile((tile.rows.size, self.block.columns.size))
            nisa.dma_copy(dst=self.earlier, src=self._rows_of(self.source, tile.rows))
        super().write(tile, partial, self.earlier[:, tile.columns.slice] if self.adds else None)

    def _targets(self, entry: nl.NkiTensor) -> list[nl.NkiTensor]:
        group, start, first = (field_of(entry, field) for field in (GROUP, START, FIRST))
        # Both grow from one long group to the next, so the lesser is a place of the group's own.
        place = combined(group, nl.minimum, quotients(start, self.height))
        self.source = _matrix(self.carried, place)
        if not self.adds:
            return [self.source]
        goes_on, ends = combined(first, nl.greater, start), combined(first, nl.equal, start)
        return [_matrix(self.carried, _only(place, goes_on)), _matrix(self.out, _only(group, ends))]


def _matrix(matrices: nl.NkiTensor, index: nl.NkiTensor) -> nl.NkiTensor:
    return matrices[nisa.scalar_load(integers(index))]


def _only(index: nl.NkiTensor, flag: nl.NkiTensor) -> nl.NkiTensor:
    """`index` if the flag is 1, and else -1, which is out of bounds."""
    return computed(computed(index, nl.add, 1, nl.multiply, flag), nl.subtract, 1)
