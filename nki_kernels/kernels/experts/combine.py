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

from ..grouped.groups import computed, integers
from ..grouped.rows import clear, gather
from ..pipeline import run_pipeline
from ..tiles import (
    TILE,
    Span,
    ceil_div,
    core_share,
    itemsize,
    load_block,
    load_tile,
    new_tile,
    spans,
)
from .choices import filled, selected
from .pairs import HeldExperts, barrier
from .records import COMBINED_BYTES

AHEAD = 6


class _Step(NamedTuple):
    rows: Span
    columns: Span
    slot: int
    landing: nl.NkiTensor
    total: nl.NkiTensor


class Choices:
    """The `pairs` and any `weights` of this core's tokens, as blocks. Load them early.

    A skipped pair is out of bounds, and has a weight of 0.
    """

    def __init__(
        self, ids: nl.NkiTensor, held: HeldExperts, weights: nl.NkiTensor | None = None
    ) -> None:
        (tokens, top_k), self.own = ids.shape, core_share(ids.shape[0])
        self.shape = (TILE, max(1, ceil_div(self.own.size, TILE)), top_k)
        is_held = computed(held.places(self._loaded(ids, nl.int32)), nl.less, held.count)
        numbers, pattern = new_tile(self.shape), [[TILE * top_k, self.shape[1]], [1, top_k]]
        nisa.iota(numbers, pattern, offset=self.own.start * top_k, channel_multiplier=top_k)
        self.pairs = integers(selected(numbers, is_held, tokens * top_k), nl.uint32)
        self.weights = None
        if weights is not None:
            self.weights = selected(self._loaded(weights, nl.float32), is_held, 0.0)

    def of(self, block: nl.NkiTensor, step: _Step) -> nl.NkiTensor:
        tile = (step.rows.start - self.own.start) // TILE
        return block[0 : step.rows.size, tile, step.slot : step.slot + 1]

    def _loaded(self, by_token: nl.NkiTensor, dtype: str) -> nl.NkiTensor:
        block = filled(self.shape, 0, dtype)
        if self.own.size:
            load_block(block, by_token[self.own.slice])
        return block


def combine(
    out: nl.NkiTensor, terms: nl.NkiTensor, choices: Choices, residual: nl.NkiTensor | None = None
) -> None:
    """The arrays are in HBM. Both cores have written `terms`, which has a row for each pair."""
    top_k = choices.shape[2]

    def load(step: _Step) -> None:
        clear(step.landing, "gpsimd")
        gather(step.landing, terms[:, step.columns.slice], choices.of(choices.pairs, step))

    def add(step: _Step) -> None:
        rows, columns, slot, landing, total = step
        term = landing[:, 0]
        factor = 1.0 if choices.weights is None else choices.of(choices.weights, step)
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
    own, panels = core_share(shape[0]), ceil_div(shape[1] * itemsize(dtype), COMBINED_BYTES)
    for rows in spans(own.start, own.stop, TILE):
        for columns in spans(0, shape[1], ceil_div(shape[1], panels)):
            total = new_tile((rows.size, columns.size))
            for slot in range(top_k):
                landing = new_tile((rows.size, 1, columns.size), dtype)
                yield _Step(rows, columns, slot, landing, total)
