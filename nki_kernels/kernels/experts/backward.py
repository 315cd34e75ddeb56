"""The gradients of a mixture of experts, from each pair's saved gate and up.

sort the pairs by expert, as the forward pass did                           pairs.py
for each block of pairs:    d_middle = d_out[token] @ w_down[expert]
                            d_gate, d_up and the middle, weighted        gradients.py
                            d_weight = d_middle . middle + d_out[token] . down_bias[expert]
for each block of pairs:    terms[pair] = (d_gate, d_up) @ w_gate_up[expert]
dx = the sum of each token's terms                                          combine.py
for each expert:            its weights' and biases' gradients              grouped/outer.py
"""

from __future__ import annotations

from itertools import pairwise

import nki
import nki.language as nl

from ..grouped.outer import grouped_outer
from ..grouped.rows import OWN_IDS, GatheredRows, ScatteredRows
from ..grouped.table import BlockTable, GroupBlock
from ..matmul.epilogue import Epilogue
from ..matmul.main_loop import main_loop
from ..matmul.operands import Operand
from ..tiles import ceil_div, new_block
from .combine import Choices, combine
from .forward import zero_skipped
from .gradients import Gradients, Kept, Rows
from .mlp import Weight, panel_steps
from .pairs import HeldExperts, SortedPairs, barrier
from .records import BackwardSchedule, RowsPass


@nki.jit
def moe_backward_kernel(
    x: nl.NkiTensor,
    w_gate_up: nl.NkiTensor,
    w_gate_up_scales: nl.NkiTensor | None,
    w_down: nl.NkiTensor,
    w_down_scales: nl.NkiTensor | None,
    ids: nl.NkiTensor,
    weights: nl.NkiTensor,
    held_ids: nl.NkiTensor | None,
    down_bias: nl.NkiTensor | None,
    gate: nl.NkiTensor,
    up: nl.NkiTensor,
    d_out: nl.NkiTensor,
    schedule: BackwardSchedule,
) -> tuple[nl.NkiTensor, ...]:
    """`weights`, `gate` and `up` have a row for each pair. It gives the `schedule.results`."""
    (pairs, inner), held = gate.shape, HeldExperts(w_down.shape[0], held_ids)
    results = {name: _shared(shape, dtype) for name, shape, dtype in schedule.results}
    made, order = _shared((pairs, 3 * inner + 2), x.dtype), SortedPairs(ids, held, weights)
    rows, choices = Rows(gate, up, results["dexpert_weights"], made), Choices(ids, held)
    _middle_gradients(rows, d_out, Weight(w_down, w_down_scales), down_bias, order, schedule)
    zero_skipped(rows.d_weights, order)
    barrier(made)
    if "dx" in results:
        terms = _shared((pairs, x.shape[1]), schedule.terms.dtype)
        gate_up = Weight(w_gate_up, w_gate_up_scales)
        _token_gradients(terms, made[:, 0 : 2 * inner], gate_up, order, schedule)
        combine(results["dx"], terms, choices)
    edges = pairwise((0, 2 * inner, 3 * inner, 3 * inner + 1, 3 * inner + 2))
    d_gate_up, middle, ones, factors = ((made[:, start:stop], OWN_IDS) for start, stop in edges)
    way = -1 if schedule.experts.transposed else 1
    products = {
        "dw_gate_up": (d_gate_up, (x, order.tokens))[::way],
        "dw_down": ((d_out, order.tokens), middle)[::way],
        "dgate_up_bias": (ones, d_gate_up),
        "ddown_bias": (factors, (d_out, order.tokens)),
    }
    for name, outer in schedule.outers:
        (left, left_ids), (right, right_ids) = products[name]
        grouped_outer(results[name], left, right, order.groups, outer, (left_ids, right_ids))
    return tuple(results.values())


def _shared(shape: tuple[int, ...], dtype: str) -> nl.NkiTensor:
    return nl.ndarray(shape, dtype=dtype, buffer=nl.shared_hbm)


def _middle_gradients(
    rows: Rows,
    d_out: nl.NkiTensor,
    w_down: Weight,
    down_bias: nl.NkiTensor | None,
    order: SortedPairs,
    schedule: BackwardSchedule,
) -> None:
    experts, stream = schedule.experts, schedule.down
    along = experts.hidden, stream.depth

    def run(each: RowsPass, blocks: list[GroupBlock]) -> None:
        tokens, down = GatheredRows(d_out, each.rows, order.tokens), w_down.operand(stream)
        bias = None if down_bias is None else Operand(down_bias, schedule.down_bias)
        steps = []
        for block in blocks[nl.program_id(0) :: nl.num_programs(0)]:
            parts = ceil_div(experts.inner, stream.width) + (bias is not None)
            dots = new_block(each.height, parts, nl.float32)
            if bias is not None:
                steps += panel_steps(
                    block, tokens, bias, Kept(dots[:, :, parts - 1 :]), *along, 1, 1
                )
            sink = Gradients(rows, dots, order, experts, stream.width)
            steps += panel_steps(block, tokens, down, sink, *along, experts.inner, stream.width)
        main_loop(steps, stream.prefetch)

    BlockTable(order.groups, schedule.middle_passes).for_each(run)


def _token_gradients(
    terms: nl.NkiTensor,
    d_gate_up: nl.NkiTensor,
    w_gate_up: Weight,
    order: SortedPairs,
    schedule: BackwardSchedule,
) -> None:
    stream = schedule.gate_up
    sizes = d_gate_up.shape[1], stream.depth, terms.shape[1], stream.width

    def run(each: RowsPass, blocks: list[GroupBlock]) -> None:
        sources = GatheredRows(d_gate_up, each.rows), w_gate_up.operand(stream)
        sink = ScatteredRows(terms, schedule.terms, Epilogue(), order.pairs)
        own = blocks[nl.program_id(0) :: nl.num_programs(0)]
        steps = [step for block in own for step in panel_steps(block, *sources, sink, *sizes)]
        main_loop(steps, stream.prefetch)

    BlockTable(order.groups, schedule.token_passes).for_each(run)
