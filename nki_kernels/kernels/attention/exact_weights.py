"""The exact path's later stages: from a step's scores to p, and from that to outputs."""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..spans import BANK, TILE, Span, ceil_div, round_up, span, spans
from ..tiles import (
    block_matmul,
    can_dma_transpose,
    copy_tile,
    new_accumulator,
    new_tile,
    slot,
    transpose,
)
from ..tiles.softmax import accumulate, exp_with_sum, inverse_sum
from .exact_memory import Memory
from .exact_schedule import Step, Strip, even_spans
from .records import EXP_COLUMNS

# Columns in one transpose: enough to outlast its issue, few enough to follow exp closely.
TRANSPOSE_LEAST = 1024
TRANSPOSE_MOST = 1536
# Below this width, and with no edge to mask, the vector engine has time for half of the outputs.
NARROW_STRIP = 768


def exp_strip(memory: Memory, step: Step, strip: Strip) -> None:
    """p = exp(scores - row_max), transposed for the tensor engine, and its row sums."""
    scores, p = (slot(ring, step.index)[0 : step.rows] for ring in (memory.scores, memory.p))
    neg_max = memory.state(memory.neg_max, step)[:, strip.index : strip.index + 1]
    if strip.index == 0:
        step.p_sums = _new_p_sums(memory, step)
    columns = span(strip.column, strip.column + strip.keys.size)
    padded = round_up(columns.stop, TILE)
    if columns.stop < padded:
        nisa.memset(dst=p[:, columns.stop : padded], value=0.0, engine=nisa.engine.gpsimd)
    for index, part in enumerate(even_spans(columns, EXP_COLUMNS)):
        p_sum = step.p_sums[:, strip.index, index : index + 1]
        exp_with_sum(p[:, part.slice], scores[:, part.slice], neg_max, p_sum)
        blocks, keys = (step.queries, step.keys), part.shifted(strip.keys.start - strip.column)
        memory.options.drop_from_rows(p[:, part.slice], blocks, strip.head, strip.queries, keys)
        ready = round_up(part.stop, TILE)
        is_due = ready == step.width or ready - step.transposed >= TRANSPOSE_LEAST
        if is_due and can_dma_transpose(p.dtype):
            for some in even_spans(span(step.transposed, ready), TRANSPOSE_MOST):
                transpose_p(memory, step, span(some.start // TILE, some.stop // TILE))
            step.transposed = ready


def transpose_p(memory: Memory, step: Step, tiles: Span) -> None:
    if tiles.size:
        p = slot(memory.p, step.index)[0 : step.rows, tiles.start * TILE : tiles.stop * TILE]
        p_t = slot(memory.p_t, step.index)[:, tiles.slice, 0 : step.rows]
        transpose(p_t, p.reshape_dim(1, (tiles.size, TILE)), "dma", "scalar", finite=True)


def update_row_sums(memory: Memory, step: Step) -> None:
    """row_sum = alpha * row_sum + the sums of p."""
    row_sum, places = memory.state(memory.row_sum, step), step.p_sums.shape[2]
    if step.resumes and len(step.strips) == 1:  # a wide strip leaves the vector engine no time
        nisa.activation(step.p_sums[:, :, places - 1], op=nl.copy, data=row_sum, scale=step.alpha)
    elif step.resumes:
        nisa.tensor_tensor(step.p_sums[:, :, places - 1], row_sum, step.alpha, op=nl.multiply)
    if places > 1:
        nisa.tensor_reduce(dst=row_sum, op=nl.add, data=step.p_sums, axis=2)


def multiply_values(memory: Memory, step: Step, tiles: Span) -> None:
    """Multiply some tiles of a step's p by their values, and finish the strips that end."""
    if step.is_last and tiles.start == 0:
        queries, keys = span(0, memory.hbm.queries), memory.hbm.keys
        is_sparse = memory.has_data_options or memory.launch.band.has_empty_rows(queries, keys)
        step.inverses = inverse_sum(memory.state(memory.row_sum, step), is_sparse)
        if memory.options.gain != 1:
            nisa.tensor_scalar(step.inverses, step.inverses, nl.multiply, memory.options.gain)
    for strip in step.strips:
        start, stop = strip.column, strip.column + strip.keys.size
        part = span(max(tiles.start * TILE, start), min(tiles.stop * TILE, stop))
        if part.size > 0:
            key = strip.keys.start - step.keys.tokens.start + part.start - start
            p_t = slot(memory.p_t, step.index)[:, part.start // TILE :, 0 : step.rows]
            v = slot(memory.v, step.keys.index)[:, strip.head // memory.group, key // TILE :, :]
            for index, columns in enumerate(spans(0, v.shape[2], BANK)):
                if part.start == start:
                    step.pv_psums[index] = new_accumulator(step.rows, columns.size)
                block_matmul(step.pv_psums[index], p_t, v[:, :, columns.slice], part.size, None)
                if part.stop == stop:
                    _finish_strip(memory, step, strip, columns, step.pv_psums[index])


def _new_p_sums(memory: Memory, step: Step) -> nl.NkiTensor:
    """Give each strip a place for each part's row sums, and a last one for its rows' so far."""
    places = ceil_div(max(strip.keys.size for strip in step.strips), EXP_COLUMNS) + step.resumes
    if places == 1:
        return memory.state(memory.row_sum, step).expand_dim(2)
    p_sums = new_tile((step.rows, len(step.strips), places))
    nisa.memset(dst=p_sums, value=0.0, engine=nisa.engine.gpsimd)
    return p_sums


def _finish_strip(
    memory: Memory, step: Step, strip: Strip, columns: Span, pv_psum: nl.NkiTensor
) -> None:
    """Add a strip's p @ v to its rows' output. After their last strip, divide by the row sum."""
    place = (slice(0, step.rows), strip.head, strip.tile, columns.slice)
    column = slice(strip.index, strip.index + 1)
    result = pv_psum if step.is_first else memory.unfinished[place]
    if not step.is_first:
        accumulate(result, step.alpha[:, column], pv_psum)
    if step.is_last:
        out, inverse = slot(memory.outputs, step.queries.index)[place], step.inverses[:, column]
        is_cut = memory.launch.band.cuts(strip.queries, strip.keys)
        if strip.index % 2 and strip.keys.size < NARROW_STRIP and not is_cut:
            nisa.tensor_scalar(out, result, nl.multiply, inverse, engine=nisa.engine.vector)
        else:
            nisa.activation(dst=out, op=nl.copy, data=result, scale=inverse)
    elif step.is_first:
        copy_tile(memory.unfinished[place], result, "scalar")
