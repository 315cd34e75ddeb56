"""A mixture of experts: out[token] = the sum over its choices of weight * mlp[expert](x[token]).

    sort the pairs of a token and an expert by expert                   pairs.py
    for each iteration's blocks of one expert's pairs, the cores in turn:   grouped/table.py
        gather their tokens, run the expert, and scatter a row for each     mlp.py
    sum each token's rows, with their weights                           combine.py

The blocks follow the counts, so no expert has a capacity, and one without a token is not read.
"""

from __future__ import annotations

from functools import partial

import nki
import nki.language as nl

from ..grouped.biased import RowsWithOnes
from ..grouped.product import zero_spare_rows
from ..grouped.rows import GatheredRows, ScatteredRows
from ..grouped.schedule import Pass
from ..grouped.table import BlockTable, GroupBlock
from ..grouped.tracks import TrackTable
from ..matmul.epilogue import Epilogue
from ..tiles import core_share
from .combine import Choices, combine
from .mlp import Weight, run_experts
from .pairs import PAIR, HeldExperts, SortedPairs
from .records import MoeSchedule, RowsPass


@nki.jit
def moe_kernel(
    x: nl.NkiTensor,
    w_gate_up: nl.NkiTensor,
    w_gate_up_scales: nl.NkiTensor | None,
    w_down: nl.NkiTensor,
    w_down_scales: nl.NkiTensor | None,
    ids: nl.NkiTensor,
    weights: nl.NkiTensor,
    held_ids: nl.NkiTensor | None,
    gate_up_bias: nl.NkiTensor | None,
    down_bias: nl.NkiTensor | None,
    residual: nl.NkiTensor | None,
    schedule: MoeSchedule,
) -> nl.NkiTensor | tuple[nl.NkiTensor, ...]:
    """Biases are (experts, 1, columns). If asked, it also gives each pair's gate and up."""
    held, pairs = HeldExperts(w_down.shape[0], held_ids), ids.shape[0] * ids.shape[1]
    out = nl.ndarray(x.shape, dtype=schedule.out_dtype, buffer=nl.shared_hbm)
    terms = nl.ndarray((pairs, x.shape[1]), dtype=schedule.out.dtype, buffer=nl.shared_hbm)
    shape, saved = (pairs, schedule.mlp.experts.inner), []
    if strips := schedule.saved:
        saved = [nl.ndarray(shape, strips.dtype, buffer=nl.shared_hbm) for _ in range(2)]
    order, mlp = SortedPairs(ids, held), schedule.mlp
    biases, neither = (gate_up_bias, down_bias), (None, None)
    as_rows, as_terms = (biases, neither) if mlp.tracks else (neither, biases)
    gathered = GatheredRows if as_rows[0] is None else RowsWithOnes

    def run(each: Pass, blocks: list[GroupBlock]) -> None:
        assert isinstance(each, RowsPass)
        run_experts(
            blocks[nl.program_id(0) :: nl.num_programs(0)],
            gathered(x, each.rows, order.tokens),
            Weight(w_gate_up, w_gate_up_scales, as_rows[0]),
            Weight(w_down, w_down_scales, as_rows[1]),
            Epilogue(bias=as_terms[0]),
            ScatteredRows(terms, schedule.out, Epilogue(bias=as_terms[1]), order.pairs),
            mlp,
            [partial(ScatteredRows, half, strips, ids=order.pairs) for half in saved if strips],
        )

    table = partial(TrackTable, tracks=mlp.tracks) if mlp.tracks else BlockTable
    blocks, choices = table(order.groups, schedule.passes), Choices(ids, held, weights)
    blocks.for_each(run)
    combine(out, terms, choices, residual)
    for half in saved:
        zero_skipped(half, order)
    return (out, *saved) if saved else out


def zero_skipped(by_pair: nl.NkiTensor, order: SortedPairs) -> None:
    """Write zeros to the rows of the pairs that no expert here took."""
    columns = core_share(by_pair.shape[1])
    zero_spare_rows(by_pair, order.groups, columns, lambda rows: order.look_up(rows)[:, :, PAIR])
