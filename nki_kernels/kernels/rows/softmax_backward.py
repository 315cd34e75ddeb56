"""The gradient through a softmax: d_x = out * (d_out - delta), with delta = sum(out * d_out).

    for each tile of this core's rows:
        for each block of columns:  add to delta
        for each block of columns:  store d_x

A row of one block stays on chip between the two passes. A longer one is read twice.
"""

from __future__ import annotations

import nki
import nki.isa as nisa
import nki.language as nl

from ..tiles import TILE, core_share, load_tile, new_tile, spans


@nki.jit
def softmax_backward_kernel(out: nl.NkiTensor, d_out: nl.NkiTensor, width: int) -> nl.NkiTensor:
    """`out` and `d_out` are (rows, columns), and a block has `width` columns."""
    d_x = nl.ndarray(out.shape, dtype=out.dtype, buffer=nl.shared_hbm)
    own, blocks = core_share(out.shape[0]), spans(0, out.shape[1], width)
    for rows in spans(own.start, own.stop, TILE):
        sums, delta = new_tile((rows.size, len(blocks))), new_tile((rows.size, 1))
        for index, columns in enumerate(blocks):
            p, d_p = (load_tile(x[rows.slice, columns.slice]) for x in (out, d_out))
            terms = new_tile(p.shape)
            nisa.tensor_tensor(dst=terms, data1=p, data2=d_p, op=nl.multiply)
            nisa.tensor_reduce(dst=sums[:, index : index + 1], op=nl.add, data=terms, axis=1)
        nisa.tensor_reduce(dst=delta, op=nl.add, data=sums, axis=1)
        for columns in blocks:
            if len(blocks) > 1:
                p, d_p = (load_tile(x[rows.slice, columns.slice]) for x in (out, d_out))
            result = new_tile(p.shape, out.dtype)
            nisa.scalar_tensor_tensor(
                dst=result, data=d_p, op0=nl.subtract, operand0=delta, op1=nl.multiply, operand1=p
            )
            nisa.dma_copy(dst=d_x[rows.slice, columns.slice], src=result)
    return d_x
