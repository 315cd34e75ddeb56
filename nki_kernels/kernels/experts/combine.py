"""out[token] = the sum over its slots of weight * terms[pair], plus its residual.

for each tile of this core's tokens, for each panel of columns, for each slot:
    gather the pairs' rows onto zeros, a few steps ahead, leaving out those that were skipped
    add them to the sum in float32; after the last slot, round it and store it
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import nki.isa as nisa
import nki.language as nl

from ..grouped.groups import computed
from ..grouped.rows import clear, gather
from ..pipeline import run_pipeline
from ..tiles import TILE, Span, ceil_div, core_share, load_tile, new_tile, spans
from .choices import selected
from .pairs import HeldExperts, barrier, pair_numbers
from .records import COMBINED_COLUMNS

AHEAD = 6


class _Step(NamedTuple):
    rows: Span
    columns: Span
    slot: int
    landing: nl.NkiTensor
    total: nl.NkiTensor


def combine(
    out: nl.NkiTensor,
    terms: nl.NkiTensor,
    ids: nl.NkiTensor,
    held: HeldExperts,
    weights: nl.NkiTensor | None = None,
    residual: nl.NkiTensor | None = None,
) -> None:
    """All are in HBM. Both cores have written `terms`, which has a row for each pair."""
    top_k, choices = ids.shape[1], {}

    def load(step: _Step) -> None:
        if step.slot == step.columns.start == 0:
            choices[step.rows] = _load_choices(step.rows, ids, weights, held)
        pairs = choices[step.rows][0][:, step.slot : step.slot + 1]
        clear(step.landing, "gpsimd")
        gather(step.landing, terms[:, step.columns.slice], pairs)

    def add(step: _Step) -> None:
        rows, columns, slot, landing, total = step
        term, factors = landing[:, 0], choices[rows][1]
        factor = 1.0 if factors is None else factors[:, slot : slot + 1]
        result = new_tile(total.shape, out.dtype) if slot == top_k - 1 else total
        if slot == 0 and residual is None:
            nisa.activation(dst=result, op=nl.copy, data=term, scale=factor)
        else:
            earlier = (
                load_tile(residual[rows.slice, columns.slice])
                if residual is not None and slot == 0
                else total
            )
            nisa.scalar_tensor_tensor(result, term, nl.multiply, factor, nl.add, earlier)
        if slot == top_k - 1:
            nisa.dma_copy(dst=out[rows.slice, columns.slice], src=result)

    barrier(terms)
    run_pipeline(list(_steps(out.shape, top_k, terms.dtype)), (-AHEAD, load), (0, add))


def _steps(shape: tuple[int, int], top_k: int, dtype: str) -> Iterator[_Step]:
    own, width = core_share(shape[0]), ceil_div(shape[1], ceil_div(shape[1], COMBINED_COLUMNS))
    for rows in spans(own.start, own.stop, TILE):
        for columns in spans(0, shape[1], width):
            total = new_tile((rows.size, columns.size))
            for slot in range(top_k):
                landing = new_tile((rows.size, 1, columns.size), dtype)
                yield _Step(rows, columns, slot, landing, total)


def _load_choices(
    rows: Span, ids: nl.NkiTensor, weights: nl.NkiTensor | None, held: HeldExperts
) -> tuple[nl.NkiTensor, nl.NkiTensor | None]:
    """These tokens' pairs and weights. A skipped pair is out of bounds, and has a weight of 0."""
    tokens, top_k = ids.shape
    is_held = computed(held.places(load_tile(ids[rows.slice])), nl.less, held.count)
    numbers = pair_numbers(rows.start * top_k, rows.size, top_k)
    pairs = new_tile(numbers.shape, nl.uint32)
    nisa.tensor_copy(dst=pairs, src=selected(numbers, is_held, tokens * top_k))
    if weights is None:
        return pairs, None
    return pairs, selected(load_tile(weights[rows.slice], nl.float32), is_held, 0.0)
