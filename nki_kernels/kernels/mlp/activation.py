"""`activation(gate) * up` alone, and its gradients, in float32 and rounded once.

    for each tile of this core's share of the elements:
        load the operands; gate, or go back through the gating; store

The operands have one axis, so that every shape fills the 128 partitions.
"""

from __future__ import annotations

import nki
import nki.isa as nisa
import nki.language as nl

from ..matmul.gated import activate_gate, gating_gradients, multiply_up
from ..matmul.gating import Gating
from ..pieces import pieces
from ..tiles import core_share, load_tile, new_tile


@nki.jit
def gated_activation_kernel(
    gate_hbm: nl.NkiTensor, up_hbm: nl.NkiTensor, gating: Gating, columns: int
) -> nl.NkiTensor:
    out_hbm, mine = _new_like(gate_hbm), core_share(gate_hbm.shape[0])
    for piece in pieces(mine.start, mine.stop, columns):
        gate, up = load_tile(piece.of(gate_hbm)), load_tile(piece.of(up_hbm))
        activated, out = new_tile(gate.shape), new_tile(gate.shape, gate.dtype)
        activate_gate(activated, gate, gating)
        multiply_up(out, activated, up, gating)
        nisa.dma_copy(dst=piece.of(out_hbm), src=out)
    return out_hbm


@nki.jit
def gated_activation_backward_kernel(
    gate_hbm: nl.NkiTensor,
    up_hbm: nl.NkiTensor,
    d_out_hbm: nl.NkiTensor,
    gating: Gating,
    columns: int,
) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    d_gate_hbm, d_up_hbm = _new_like(gate_hbm), _new_like(up_hbm)
    mine = core_share(gate_hbm.shape[0])
    for piece in pieces(mine.start, mine.stop, columns):
        gate, up, d_out = (load_tile(piece.of(hbm)) for hbm in (gate_hbm, up_hbm, d_out_hbm))
        d_gate, d_up = new_tile(gate.shape, gate.dtype), new_tile(up.shape, up.dtype)
        gating_gradients(d_gate, d_up, None, d_out, gate, up, gating)
        nisa.dma_copy(dst=piece.of(d_gate_hbm), src=d_gate)
        nisa.dma_copy(dst=piece.of(d_up_hbm), src=d_up)
    return d_gate_hbm, d_up_hbm


def _new_like(hbm: nl.NkiTensor) -> nl.NkiTensor:
    return nl.ndarray(hbm.shape, dtype=hbm.dtype, buffer=nl.shared_hbm)
