"""A block of queries on chip in the backward pass, from its loading to the store of its dq."""

from __future__ import annotations

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..tiles import (
    TILE,
    can_dma_transpose,
    load_block,
    load_block_transposed,
    new_block,
    spans,
    transpose_block,
)
from ..tiles.softmax import LOWEST
from .backward_records import Operands
from .backward_schedule import Rows
from .backward_sums import pieces, zeros
from .scores import load_row_ids


@dataclass
class RowTerms(nl.NKIObject):
    """What softmax's gradient needs of each query, as blocks. `find_row_terms` fills the last two.

    `shift` is -lse, kept finite, and `delta` is sum(d_out * out) - d_lse: the mean of the
    weights' gradients, taken under the weights.
    """

    out: nl.NkiTensor
    d_out: nl.NkiTensor
    lse: nl.NkiTensor
    d_lse: nl.NkiTensor
    shift: nl.NkiTensor
    delta: nl.NkiTensor


@dataclass
class Queries(nl.NKIObject):
    """Blocks in SBUF. Those named `_t` have the dim on partitions. `ids` has a tile a strip."""

    q: nl.NkiTensor
    q_t: nl.NkiTensor
    d_out: nl.NkiTensor
    d_out_t: nl.NkiTensor
    shift: nl.NkiTensor
    delta: nl.NkiTensor
    dq_t: nl.NkiTensor
    ids: list[nl.NkiTensor]


def loaded(matrix_hbm: nl.NkiTensor) -> nl.NkiTensor:
    """A fresh block that holds a 2-D view of HBM."""
    block = new_block(matrix_hbm.shape[0], matrix_hbm.shape[1], matrix_hbm.dtype)
    load_block(block, matrix_hbm)
    return block


def loaded_turned(matrix_hbm: nl.NkiTensor, stored: nl.NkiTensor | None = None) -> nl.NkiTensor:
    """A fresh block that holds its transpose. Pass the matrix as `stored` if it is on chip."""
    rows, columns = matrix_hbm.shape
    block = new_block(columns, rows, matrix_hbm.dtype)
    if stored == None or can_dma_transpose(matrix_hbm.dtype):
        load_block_transposed(block, matrix_hbm)
    else:
        transpose_block(block, stored, rows, columns)
    return block


def load_row_terms(
    out: nl.NkiTensor, lse: nl.NkiTensor, d_out: nl.NkiTensor, d_lse: nl.NkiTensor, rows: Rows
) -> RowTerms:
    return RowTerms(
        out=loaded(_part(out, rows)),
        d_out=loaded(_part(d_out, rows)),
        lse=loaded(_part(lse.expand_dim(3), rows)),
        d_lse=None if d_lse == None else loaded(_part(d_lse.expand_dim(3), rows)),
        shift=new_block(rows.size, 1, nl.float32),
        delta=new_block(rows.size, 1, nl.float32),
    )


def find_row_terms(terms: RowTerms, size: int) -> None:
    shifts, deltas = pieces(terms.shift, size), pieces(terms.delta, size)
    for index in range(len(shifts)):
        # A row with no key has an lse of -inf, which would make NaN of a score of -inf.
        nisa.tensor_scalar(
            dst=shifts[index],
            data=pieces(terms.lse, size)[index],
            op0=nl.maximum,
            operand0=LOWEST,
            op1=nl.multiply,
            operand1=-1.0,
        )
        out, d_out = pieces(terms.out, size)[index], pieces(terms.d_out, size)[index]
        products = nl.ndarray(out.shape, dtype=nl.float32, buffer=nl.sbuf)
        nisa.tensor_tensor(dst=products, data1=out, data2=d_out, op=nl.multiply)
        nisa.tensor_reduce(dst=deltas[index], op=nl.add, data=products, axis=2, keepdims=True)
        if terms.d_lse != None:
            d_lse = pieces(terms.d_lse, size)[index]
            nisa.tensor_tensor(dst=deltas[index], data1=deltas[index], data2=d_lse, op=nl.subtract)


def load_queries(operands: Operands, rows: Rows, terms: RowTerms) -> Queries:
    q_hbm = _part(operands.q, rows)
    q = loaded(q_hbm)
    ids = []
    if operands.q_ids != None:
        for tile in spans(rows.start, rows.stop, TILE):
            ids.append(load_row_ids(operands.q_ids, rows.batch, tile.start, tile.size))
    return Queries(
        q=q,
        q_t=loaded_turned(q_hbm, q),
        d_out=terms.d_out,
        d_out_t=loaded_turned(_part(operands.d_out, rows), terms.d_out),
        shift=terms.shift,
        delta=terms.delta,
        dq_t=zeros(q_hbm.shape[1], rows.size, nl.float32),
        ids=ids,
    )


def _part(tensor_hbm: nl.NkiTensor, rows: Rows) -> nl.NkiTensor:
    return tensor_hbm[rows.batch, rows.head, rows.start : rows.stop, :]
