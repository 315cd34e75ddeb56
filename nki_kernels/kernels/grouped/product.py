"""The grouped matmul: `epilogue(a[rows] @ b[group])` for the rows of each group.

for each iteration's blocks of rows:                        table.py
    for block, for panel of columns, for chunk of K:        the matmul's main loop
        gather the rows of a, and load b[group]             rows.py
        multiply, and scatter the finished rows
write zeros to the rows that no group has
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import nki
import nki.isa as nisa
import nki.language as nl

from ..branches import repeat
from ..matmul.epilogue import Epilogue
from ..matmul.main_loop import Product, main_loop
from ..tiles import TILE, Span, ceil_div, core_share, new_block, new_tile, span, spans
from .groups import Groups, combined, computed, integers, quotients
from .rows import GatheredRows, GroupMatrices, ScatteredRows, gather, scatter
from .schedule import GroupedSchedule, Part, ProductPass
from .table import EVEN, BlockTable, GroupBlock, ids_below, row_offsets

ZEROED_ROWS, ZEROED_COLUMNS = 1024, 4096
"""What one iteration, and one transfer, of the zeros takes."""


@nki.jit
def grouped_matmul_kernel(
    a: nl.NkiTensor,
    b: nl.NkiTensor | None,
    b_scales: nl.NkiTensor | None,
    sizes: nl.NkiTensor,
    scale: nl.NkiTensor | None,
    bias: nl.NkiTensor | None,
    residual: nl.NkiTensor | None,
    part: Part,
    schedule: GroupedSchedule,
) -> nl.NkiTensor:
    """`a` is (rows, K), `b` has a matrix for each group, and `sizes` is (1, groups).

    Without `b`, `a` holds the sums of a product that was cut into terms, and gets the epilogue.
    """
    (rows, k), n = a.shape, schedule.columns
    out = nl.ndarray((rows, n), dtype=schedule.passes[0].out.dtype, buffer=nl.shared_hbm)
    epilogue = Epilogue(schedule.factor, scale, bias, schedule.activation, residual)
    columns = core_share(n) if schedule.divide_columns else span(0, n)

    def multiply(plan: ProductPass, blocks: list[GroupBlock]) -> None:
        if not schedule.divide_columns:
            blocks = blocks[nl.program_id(0) :: nl.num_programs(0)]
        acrosses = spans(columns.start, columns.stop, plan.b.width)
        panels = [replace(block, columns=across) for block in blocks for across in acrosses]
        sink = ScatteredRows(out, plan.out, epilogue)
        if b is None:
            _finish_sums(sink, a, panels)
            return
        chunks = spans(0, k, plan.a.depth)
        sums = new_block(plan.height, plan.b.width, nl.float32) if len(chunks) > 1 else None
        product = Product(GatheredRows(a, plan.a), GroupMatrices(b, plan.b, b_scales), sink, sums)
        main_loop(list(product.steps(panels, chunks)), plan.a.prefetch)

    groups = Groups(sizes, rows, part)
    BlockTable(groups, schedule.passes).for_each(multiply)
    if part.first_group:
        first = groups.starts[:, 0:1]
        zero_rows(out, computed(first, nl.multiply, 0), first, core_share(n))
    zero_spare_rows(out, groups, core_share(n))
    return out


def _finish_sums(sink: ScatteredRows, sums_hbm: nl.NkiTensor, panels: list[GroupBlock]) -> None:
    for panel in panels:
        sums = new_block(panel.rows.size, panel.columns.size, nl.float32)
        gather(sums, sums_hbm[:, panel.columns.slice], panel.row_ids)
        sink.open(panel)
        for tile in panel.tiles():
            sink.write(tile, tile.of(sums), None)


def zero_spare_rows(
    out: nl.NkiTensor, groups: Groups, columns: Span, look_up: Callable | None = None
) -> None:
    """Write zeros to these columns of the rows past the last group, or where `look_up` says."""
    end = groups.stops[:, groups.count - 1 :]
    zero_rows(out, end, computed(end, nl.maximum, groups.rows), columns, look_up)


def zero_rows(
    out: nl.NkiTensor,
    start: nl.NkiTensor,
    stop: nl.NkiTensor,
    columns: Span,
    look_up: Callable | None = None,
) -> None:
    """The same from `start` to `stop`, which are tiles of (128, 1)."""
    height = min(ZEROED_ROWS, ceil_div(out.shape[0], TILE) * TILE)
    rows = computed(row_offsets(height), nl.add, start)
    count = combined(stop[0:1], nl.subtract, start[0:1])
    count = quotients(computed(count, nl.add, height - 1), height)

    def zero_next(_: object) -> None:
        ids = ids_below(rows, stop.broadcast(1, rows.shape[1]), out.shape[0])
        ids = look_up(ids) if look_up else ids
        for across in spans(columns.start, columns.stop, ZEROED_COLUMNS):
            zeros = new_tile((TILE, 1, across.size), out.dtype)
            nisa.memset(dst=zeros, value=0.0)
            scatter(out[:, across.slice], zeros.broadcast(1, ids.shape[1]), ids)
        nisa.tensor_scalar(rows, rows, nl.add, height)

    repeat(nisa.scalar_load(integers(count)), zero_next, 0, EVEN)
