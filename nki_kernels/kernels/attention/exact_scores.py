"""The exact path's first stage: a step's scores, in SBUF, and their row maxima.

The vector engine sets the pace, so a plain score passes through it once: one instruction takes a
piece of several banks out of PSUM, scales it and finds its maximum. Each option adds a pass.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..spans import BANK, TILE, Span, ceil_div, spans
from ..tiles import block_matmul, new_accumulator, new_tile, slot
from ..tiles.softmax import LOWEST, exp_of_many_rows, scale_with_max
from .exact_memory import Memory
from .exact_schedule import Step, Strip
from .scores import SMALLEST_NORMAL, Mask, in_own_segment, make_scores, part_of


def start_scores(memory: Memory, step: Step) -> None:
    """Give each strip a place for each piece's maximum, and a last one for its rows' so far."""
    last = ceil_div(memory.launch.key_block, memory.launch.piece)
    step.maxima = new_tile((step.rows, len(step.strips), last + 1))
    nisa.memset(dst=step.maxima, value=LOWEST, engine=nisa.engine.gpsimd)
    if step.resumes:
        neg_max = memory.state(memory.neg_max, step)
        nisa.activation(dst=step.maxima[:, :, last], op=nl.copy, data=neg_max, scale=-1.0)


def score_piece(memory: Memory, step: Step, strip: Strip, piece: int, keys: Span) -> None:
    hbm, scoring = memory.hbm, memory.launch.scoring
    rows = strip.queries.shifted(-step.queries.tokens.start)
    held = keys.shifted(-step.keys.tokens.start)
    q_t = slot(memory.q_t, step.queries.index)[:, strip.head, :, rows.slice]
    k_t = slot(memory.k_t, step.keys.index)[:, strip.head // memory.group, :, held.slice]
    columns = keys.shifted(strip.column - strip.keys.start)
    scores = slot(memory.scores, step.index)[0 : rows.size, columns.slice]
    row_max = step.maxima[:, strip.index, piece : piece + 1]

    products_psum = _products(q_t, k_t, hbm.dim)
    if (scale := hbm.key_scale(step.queries, strip.head)) is not None:
        nisa.tensor_scalar(products_psum, products_psum, nl.multiply, scale[0 : rows.size])
    if _is_plain(memory, strip.queries, keys):
        _mask_edges(memory, products_psum, strip.queries, keys)
        scale_with_max(scores, products_psum, scoring.scale, row_max)
        return
    bias = _load_piece(hbm.bias, step, strip, keys)
    place = step.queries, strip.head * memory.options.differs_by_head, rows, keys
    keep = memory.options.once(place, _keep, memory, step, strip, keys)
    mask = Mask(memory.launch.band, strip.queries, keys, keep)
    # Beside exp, the scalar engine has time to scale two thirds of the scores.
    is_spared = next(memory.pieces) % 3 == 0 and (hbm.q_ids is None or strip.head > 0)
    make_scores(scores, products_psum, scoring, bias, mask, row_max, on_vector=is_spared)


def finish_scores(memory: Memory, step: Step) -> None:
    """Update the rows' maxima, and find alpha."""
    neg_max = memory.state(memory.neg_max, step)
    nisa.tensor_reduce(dst=neg_max, op=nl.maximum, data=step.maxima, axis=2, negate=True)
    if step.resumes:
        old_max, step.alpha = step.maxima[:, :, step.maxima.shape[2] - 1], new_tile(neg_max.shape)
        if len(step.strips) == 1:
            nisa.activation(dst=step.alpha, op=nl.exp, data=old_max, bias=neg_max)
        else:
            exp_of_many_rows(step.alpha, old_max, neg_max)


def _products(q_t: nl.NkiTensor, k_t: nl.NkiTensor, dim: int) -> nl.NkiTensor:
    """q @ k.T in PSUM. A tile takes one sum, or one-shot matmuls into a bank each."""
    products_psum = new_accumulator(q_t.shape[2], k_t.shape[2])
    if dim > TILE:
        block_matmul(products_psum, q_t, k_t, dim, accumulate=None)
    else:
        for bank in spans(0, k_t.shape[2], BANK):
            nisa.nc_matmul(products_psum[:, bank.slice], q_t[:, 0], k_t[:, 0, bank.slice])
    return products_psum


def _is_plain(memory: Memory, queries: Span, keys: Span) -> bool:
    """Whether scaling is all that a piece needs, once the edges of the band are masked."""
    band, scoring = memory.launch.band, memory.launch.scoring
    if scoring.is_capped or memory.has_data_options:
        return False
    is_cut = band.cuts(queries, keys)
    is_sparse = band.has_empty_rows(queries, memory.hbm.keys)
    return not is_cut or (not is_sparse and abs(scoring.scale) >= SMALLEST_NORMAL)  # 0 * inf is NaN


def _mask_edges(memory: Memory, products_psum: nl.NkiTensor, queries: Span, keys: Span) -> None:
    """Add to the products off the band what scaling turns into -inf. This mask keeps a NaN."""
    band = memory.launch.band
    corners = (queries.start + band.low - TILE, queries.start + band.high)
    for edge, triangle, corner in zip(
        band.edges(queries, keys), memory.edges, corners, strict=True
    ):
        if edge.size:
            part = products_psum[:, edge.shifted(-keys.start).slice]
            term = triangle[0 : queries.size, edge.shifted(-corner).slice]
            nisa.tensor_tensor(dst=part, data1=part, data2=term, op=nl.add)


def _keep(memory: Memory, step: Step, strip: Strip, keys: Span) -> nl.NkiTensor | None:
    """0 where the mask or the segment ids hide a key."""
    rows, held = slice(0, step.rows), keys.shifted(-step.keys.tokens.start).slice
    keep = _load_piece(memory.hbm.mask, step, strip, keys)
    if memory.hbm.key_masks:
        keep = memory.options.kept_keys(step.keys, strip.head)[rows, held]
    if memory.hbm.q_ids is None:
        return keep
    q_ids, k_ids = memory.options.ids(step.queries, step.keys, keys_down=False)
    return in_own_segment(q_ids[rows, strip.tile], k_ids[rows, held], keep)


def _load_piece(source: nl.NkiTensor, step: Step, strip: Strip, keys: Span) -> nl.NkiTensor | None:
    if source is None:
        return None
    head = step.queries.heads.start + strip.head
    part = part_of(source, step.queries.batch, head, strip.queries, keys)
    tile = new_tile((step.rows, part.shape[1]), source.dtype)
    nisa.dma_copy(dst=tile, src=part if source.shape[2] > 1 else part.broadcast(0, step.rows))
    return tile if source.shape[3] > 1 else tile.broadcast(1, keys.size)
