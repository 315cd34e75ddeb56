"""From a finished sum to the result: `activation(scale * sum + bias) + residual`.

It stands apart from the main loop, so that any kernel can end with it: describe it with an
`Epilogue` of HBM views, `load_epilogue` for a block of the result, and `apply_epilogue` to each
tile of that block. The arithmetic is float32 and is rounded once, or exact for an int32 result.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..tiles import TILE, Span, broadcast_row, copy_tile, load_block, new_block


@dataclass
class Epilogue(nl.NKIObject):
    """The terms of an epilogue: 2-D views of HBM, or SBUF blocks once loaded, or None.

    Each is (rows, columns), or has size 1 along an axis that it broadcasts over. `factor` is the
    scale when there is no `scale` tensor. `activation` is a name, or "" for none.
    """

    factor: float
    scale: nl.NkiTensor | None
    bias: nl.NkiTensor | None
    activation: str
    residual: nl.NkiTensor | None


def is_plain(epilogue: Epilogue) -> bool:
    """Whether the result is the sum itself."""
    no_tensors = epilogue.scale == None and epilogue.bias == None and epilogue.residual == None
    return no_tensors and epilogue.factor == 1.0 and epilogue.activation == ""


def load_epilogue(epilogue: Epilogue, rows: Span, columns: Span) -> Epilogue:
    """The terms for one block of the result, in SBUF."""
    scale = _load_term(epilogue.scale, rows, columns)
    bias = _load_term(epilogue.bias, rows, columns)
    residual = _load_term(epilogue.residual, rows, columns)
    return Epilogue(epilogue.factor, scale, bias, epilogue.activation, residual)


def apply_epilogue(
    dst_sbuf: nl.NkiTensor, total: nl.NkiTensor, loaded: Epilogue, rows: Span, columns: Span
) -> None:
    """Write the result for the 2-D tile `total`, a float32 or int32 sum in SBUF or PSUM.

    `rows` and `columns` place the tile within the block that `loaded` was loaded for.
    """
    scale = _tile_of_term(loaded.scale, rows, columns)
    bias = _tile_of_term(loaded.bias, rows, columns)
    residual = _tile_of_term(loaded.residual, rows, columns)
    if dst_sbuf.dtype == nl.int32:
        _apply_exactly(dst_sbuf, total, bias, loaded.activation, residual)
    elif residual == None:
        _scale_shift_activate(dst_sbuf, total, loaded, scale, bias)
    else:
        if scale != None or bias != None or loaded.factor != 1.0 or loaded.activation != "":
            activated = _scratch(total)
            _scale_shift_activate(activated, total, loaded, scale, bias)
            total = activated
        if residual.shape[1] < columns.size:
            residual = residual.broadcast(1, columns.size)
        nisa.tensor_tensor(dst=dst_sbuf, data1=total, data2=residual, op=nl.add)


def activate(
    dst: nl.NkiTensor,
    src: nl.NkiTensor,
    activation: str,
    scale: nl.NkiTensor | float = 1.0,
    bias: nl.NkiTensor | None = None,
) -> None:
    """`dst = activation(scale * src + bias)` on the scalar engine; the terms are one a row."""
    nisa.activation(dst=dst, op=_function(activation), data=src, bias=bias, scale=scale)


def _scale_shift_activate(
    dst: nl.NkiTensor,
    value: nl.NkiTensor,
    loaded: Epilogue,
    scale: nl.NkiTensor | None,
    bias: nl.NkiTensor | None,
) -> None:
    """A term that varies along the row takes a vector pass. The others ride along for free."""
    wide_scale = scale != None and not _is_per_row(scale)
    wide_bias = bias != None and not _is_per_row(bias)
    factor = loaded.factor if scale == None or wide_scale else scale
    activates = loaded.activation != ""
    if wide_scale:
        scaled = _scratch(value) if bias != None or activates else dst
        nisa.tensor_tensor(dst=scaled, data1=value, data2=scale, op=nl.multiply)
        value = scaled
    if wide_bias:
        shifted = _scratch(value) if activates else dst
        nisa.scalar_tensor_tensor(
            dst=shifted, data=value, op0=nl.multiply, operand0=factor, op1=nl.add, operand1=bias
        )
        if activates:
            activate(dst, shifted, loaded.activation)
    elif activates:
        activate(dst, value, loaded.activation, factor, bias)
    elif bias != None:
        nisa.tensor_scalar(
            dst=dst, data=value, op0=nl.multiply, operand0=factor, op1=nl.add, operand1=bias
        )
    elif not wide_scale:
        nisa.tensor_scalar(dst=dst, data=value, op0=nl.multiply, operand0=factor)


def _is_per_row(term: nl.NkiTensor) -> bool:
    """Whether the engines take the term as one number a row, which they do only for float32."""
    return term.shape[1] == 1 and term.dtype == nl.float32


def _apply_exactly(
    dst: nl.NkiTensor,
    total: nl.NkiTensor,
    bias: nl.NkiTensor | None,
    activation: str,
    residual: nl.NkiTensor | None,
) -> None:
    """The int32 epilogue, on GpSimd: the one engine that does not round integers to float32."""
    copy_tile(dst, total)
    if bias != None:
        _combine_exactly(dst, bias, nl.add)
    if activation == "relu":
        # GpSimd has no maximum. The vector engine rounds, but that keeps the sign.
        negative = nl.ndarray(dst.shape, dtype=nl.uint8, buffer=nl.sbuf)
        nisa.tensor_scalar(dst=negative, data=dst, op0=nl.less, operand0=0.0)
        nisa.tensor_copy_predicated(dst=dst, src=0, predicate=negative)
    if residual != None:
        _combine_exactly(dst, residual, nl.add)


def _combine_exactly(dst: nl.NkiTensor, term: nl.NkiTensor, op: object) -> None:
    nisa.tensor_tensor(dst=dst, data1=dst, data2=term, op=op, engine=nisa.engine.gpsimd)


def _load_term(term_hbm: nl.NkiTensor | None, rows: Span, columns: Span) -> nl.NkiTensor | None:
    """A term as a block. One with a single row is a single tile, that row in every partition."""
    if term_hbm == None:
        return None
    dtype = nl.float32 if term_hbm.shape[1] == 1 else term_hbm.dtype
    if term_hbm.dtype not in (nl.bfloat16, nl.float16, nl.float32):
        dtype = nl.int32
    if term_hbm.shape[1] > 1:
        term_hbm = term_hbm[:, columns.start : columns.stop]
    if term_hbm.shape[0] > 1:
        block = new_block(rows.size, term_hbm.shape[1], dtype)
        load_block(block, term_hbm[rows.start : rows.stop, :])
    else:
        block = new_block(min(rows.size, TILE), term_hbm.shape[1], dtype)
        broadcast_row(block[:, 0, :], term_hbm)
    return block


def _tile_of_term(block: nl.NkiTensor | None, rows: Span, columns: Span) -> nl.NkiTensor | None:
    if block == None:
        return None
    tile = block[0 : rows.size, rows.start // TILE if block.shape[1] > 1 else 0, :]
    if block.shape[2] > 1:
        return tile[:, columns.start : columns.stop]
    return tile if _is_per_row(tile) else tile.broadcast(1, columns.size)


def _scratch(like: nl.NkiTensor) -> nl.NkiTensor:
    return nl.ndarray(like.shape, dtype=nl.float32, buffer=nl.sbuf)


def _function(activation: str) -> object:
    if activation == "relu":
        return nl.relu
    if activation == "gelu":
        return nl.gelu
    if activation == "gelu_tanh":
        return nl.gelu_apprx_tanh
    if activation == "silu":
        return nl.silu
    if activation == "sigmoid":
        return nl.sigmoid
    if activation == "tanh":
        return nl.tanh
    assert activation == "", "unknown activation"
    return nl.copy
