"""A gated MLP: `gating(h @ w_gate.T, h @ w_up.T) @ w_down.T + residual`, with h = rms_norm(x).

    for block in this core's blocks of tokens:      load and norm the next one meanwhile
        for panel in this core's inner dimension:
            middle[panel] = gating(w_gate[panel] @ h.T, w_up[panel] @ h.T)
        for panel in the result's columns:
            out[block, panel] = middle.T @ w_down[panel].T + residual

All three products are steps of one main loop, and their sums stay in PSUM. The middle is computed
transposed, which is how the last product needs it. The cores divide the tokens, or else the inner
dimension and so the weights: see down.py.
"""

from __future__ import annotations

import nki
import nki.language as nl

from ..matmul.epilogue import Epilogue
from ..matmul.gated import gated_sinks
from ..matmul.main_loop import Product, ProductStep
from ..matmul.norm import Norm
from ..matmul.operands import Operand
from ..matmul.results import Sink, Tee, Writer
from ..matmul.schedule import Strips
from ..matmul.tokens import TokenBlock
from ..tiles import TILE, ceil_div, spans
from .blocks import BlockSteps, for_each_block, own_inner, panels
from .down import Down
from .schedule import MlpSchedule


@nki.jit
def gated_mlp_kernel(
    x: nl.NkiTensor,
    norm_weight: nl.NkiTensor | None,
    w_gate: nl.NkiTensor,
    gate_scales: nl.NkiTensor | None,
    w_up: nl.NkiTensor,
    up_scales: nl.NkiTensor | None,
    w_down: nl.NkiTensor | None,
    down_scales: nl.NkiTensor | None,
    gate_bias: nl.NkiTensor | None,
    up_bias: nl.NkiTensor | None,
    down_bias: nl.NkiTensor | None,
    residual: nl.NkiTensor | None,
    schedule: MlpSchedule,
) -> nl.NkiTensor | tuple[nl.NkiTensor, ...]:
    """The result, or with no `w_down` the middle. Gate and up follow, if they are saved.

    All are matrices. Gate, up and the middle are (inner, tokens), and so their biases are columns.
    A weight in 8 bits has scales.
    """
    gate, up = Operand(w_gate, schedule.gate, gate_scales), Operand(w_up, schedule.up, up_scales)
    tokens, inner = x.shape[0], schedule.gate.sizes(w_gate.shape)[1]
    saved = [_new_result(inner, tokens, x.dtype) for _ in range(2 * schedule.save)]
    down = None
    if schedule.down and w_down is not None:
        out = _new_result(tokens, schedule.down.sizes(w_down.shape)[1], schedule.out_dtype)
        weight = Operand(w_down, schedule.down, down_scales)
        terms = Epilogue(bias=down_bias, residual=residual)
        down = Down(weight, inner, out, terms, x.dtype, schedule)
        middle: Sink = down.middle
    else:
        out = _new_result(inner, tokens, x.dtype)
        middle = _panel_writer(out, Epilogue(), schedule)
    biases = [Epilogue(bias=gate_bias), Epilogue(bias=up_bias)]
    sinks = _gate_and_up_sinks(middle, biases, saved, schedule)

    def steps_of(block: TokenBlock) -> BlockSteps:
        chunks = spans(0, x.shape[1], schedule.gate.depth)
        steps: list[ProductStep] = []
        for panel in panels(own_inner(inner, schedule.blocking), schedule.gate.width, block):
            for weight, sink in zip((gate, up), sinks, strict=True):
                steps += Product(weight, block, sink).steps([panel], chunks)
        return BlockSteps(steps, down.steps(block) if down else [])

    norm = None if norm_weight is None else Norm(norm_weight, schedule.eps, schedule.norm_offset)
    for_each_block(x, norm, schedule.blocking, steps_of, schedule.gate.prefetch)
    return (out, *saved) if saved else out


def _gate_and_up_sinks(
    middle: Sink, biases: list[Epilogue], saved: list[nl.NkiTensor], schedule: MlpSchedule
) -> list[Sink]:
    panel = schedule.gate.width, schedule.blocking.block_m
    sinks = list(gated_sinks(middle, schedule.gating, *panel, *biases))
    for index, copy in enumerate(saved):
        sinks[index] = Tee(sinks[index], _panel_writer(copy, biases[index], schedule))
    return sinks


def _panel_writer(out: nl.NkiTensor, terms: Epilogue, schedule: MlpSchedule) -> Writer:
    rows = ceil_div(schedule.gate.width, TILE) * TILE
    return Writer(out, Strips(2, rows, schedule.blocking.block_m, out.dtype), terms)


def _new_result(rows: int, columns: int, dtype: str) -> nl.NkiTensor:
    return nl.ndarray((rows, columns), dtype=dtype, buffer=nl.shared_hbm)
