"""The forward pass's later stages: from a step's scores to weights, and from those to outputs."""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..tiles import (
    TILE,
    Span,
    block_matmul,
    can_dma_transpose,
    ceil_div,
    copy_tile,
    new_accumulator,
    slot,
    span,
    transpose,
)
from ..tiles.softmax import accumulate, exponentiate, float_tile, inverse_total
from .forward_memory import Buffers, Tensors, lane_columns
from .forward_schedule import Box, ForwardPlan, Step, even_spans, lane_head
from .geometry import has_empty_rows

# Columns in one transpose: enough to outlast its issue, few enough to follow exp closely.
TRANSPOSE_LEAST = 1024
TRANSPOSE_MOST = 1536
# Below this width the scalar engine is the busier, and the vector engine takes half the outputs.
NARROW_STRIP = 448


def weigh_strip(sbuf: Buffers, step: Step, strip: int) -> None:
    """weights = exp(scores + shift), transposed for the tensor engine, and their row sums."""
    scores = slot(sbuf.scores, step.turn)[0 : step.rows, :]
    weights = slot(sbuf.weights, step.turn)[0 : step.rows, :]
    shift = lane_columns(sbuf.shifts, step)[:, strip : strip + 1]
    if strip == 0:
        step.added = _new_row_sums(sbuf, step)
    start = step.offsets[strip]
    stop = start + step.stops[strip] - step.starts[strip]
    padded = ceil_div(stop, TILE) * TILE
    if stop < padded:
        nisa.memset(dst=weights[:, stop:padded], value=0.0, engine=nisa.engine.gpsimd)
    for index, part in enumerate(even_spans(start, stop, TRANSPOSE_MOST)):
        dst, src = weights[:, part.start : part.stop], scores[:, part.start : part.stop]
        exponentiate(dst, src, shift, step.added[:, strip, index : index + 1])
        ready = padded if part.stop == stop else part.stop
        is_due = ready == step.width or ready - step.transposed >= TRANSPOSE_LEAST
        if is_due and can_dma_transpose(weights.dtype):
            transpose_tiles(sbuf, step, span(step.transposed // TILE, ready // TILE))
            step.transposed = ready


def transpose_tiles(sbuf: Buffers, step: Step, tiles: Span) -> None:
    """Transpose some tiles of a step's weights: by DMA, or on trn1 by the tensor engine."""
    if tiles.size == 0:
        return
    weights = slot(sbuf.weights, step.turn)[0 : step.rows, tiles.start * TILE : tiles.stop * TILE]
    weights = weights.reshape_dim(1, (tiles.size, TILE))
    turned = slot(sbuf.turned, step.turn)[:, tiles.start : tiles.stop, 0 : step.rows]
    transpose(turned, weights, "dma", "scalar", finite=True)


def update_totals(sbuf: Buffers, step: Step) -> None:
    """totals = decays * totals + a weighed step's row sums."""
    totals, added = lane_columns(sbuf.totals, step), step.added
    if step.resumes:
        past = added[:, :, added.shape[2] - 1]
        if totals.shape[1] == 1:  # a wide strip, which leaves the vector engine no time
            nisa.activation(dst=past, op=nl.copy, data=totals, scale=step.decays)
        else:
            nisa.tensor_tensor(dst=past, data1=totals, data2=step.decays, op=nl.multiply)
    if added.shape[2] > 1:
        nisa.tensor_reduce(dst=totals, op=nl.add, data=added, axis=2)


def _new_row_sums(sbuf: Buffers, step: Step) -> nl.NkiTensor:
    """Give each strip a place for each part's row sums, and a last one for its lane's so far."""
    widest = max(stop - start for start, stop in zip(step.starts, step.stops, strict=True))
    places = ceil_div(widest, TRANSPOSE_MOST) + step.resumes
    if places == 1:
        return lane_columns(sbuf.totals, step).expand_dim(2)
    added = float_tile((step.rows, len(step.starts), places))
    nisa.memset(dst=added, value=0.0, engine=nisa.engine.gpsimd)
    return added


def gather_tiles(
    hbm: Tensors, sbuf: Buffers, job: Box, chunk: Box, step: Step, tiles: Span, plan: ForwardPlan
) -> None:
    """Multiply some tiles of a step's weights by their values, and finish the strips that end."""
    if step.closes and tiles.start == 0:
        step.inverses = inverse_total(lane_columns(sbuf.totals, step), _may_be_empty(hbm, plan))
    for strip in range(len(step.starts)):
        first, size = step.offsets[strip], step.stops[strip] - step.starts[strip]
        part = span(max(tiles.start * TILE, first), min(tiles.stop * TILE, first + size))
        if part.size > 0:
            kv_head = lane_head(job, step.lane + strip) // hbm.group
            key = step.starts[strip] - chunk.start + part.start - first
            weights = slot(sbuf.turned, step.turn)[:, part.start // TILE :, 0 : step.rows]
            values = slot(sbuf.values, step.chunk)[:, kv_head, key // TILE :, :]
            if part.start == first:
                step.sum_psum = new_accumulator(step.rows, values.shape[2])
            block_matmul(step.sum_psum, weights, values, part.size, part.start > first)
            if part.stop == first + size:
                _finish_strip(sbuf, job, step, strip)


def _finish_strip(sbuf: Buffers, job: Box, step: Step, strip: int) -> None:
    """Add a strip's sum to its lane's. After the lane's last strip, divide by the total."""
    head, tile = lane_head(job, step.lane + strip), (step.lane + strip) // job.heads
    result = step.sum_psum
    if not step.opens:
        result = sbuf.sums[0][0 : step.rows, head, tile, :]
        accumulate(result, step.decays[:, strip : strip + 1], step.sum_psum)
    if step.closes:
        output = slot(sbuf.outputs, step.job)[0 : step.rows, head, tile, :]
        inverse = step.inverses[:, strip : strip + 1]
        if strip % 2 == 1 and step.width < NARROW_STRIP * len(step.starts):
            nisa.tensor_scalar(
                dst=output,
                data=result,
                op0=nl.multiply,
                operand0=inverse,
                engine=nisa.engine.vector,
            )
        else:
            nisa.activation(dst=output, op=nl.copy, data=result, scale=inverse)
    elif step.opens:
        copy_tile(sbuf.sums[0][0 : step.rows, head, tile, :], result, "scalar")


def _may_be_empty(hbm: Tensors, plan: ForwardPlan) -> bool:
    is_masked = hbm.bias != None or hbm.mask != None or hbm.q_ids != None
    return is_masked or has_empty_rows(plan.low, plan.high, hbm.q.shape[2], hbm.k.shape[2])
