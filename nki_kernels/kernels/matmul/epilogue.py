"""From a finished sum to the result: `activation(scale * sum + bias) + residual`.

It stands apart from the main loop, so that any kernel can end with it: describe it with an
`Epilogue` of tensors in HBM, `load` that for a block of the result, and `apply` it to each tile of
the block. The arithmetic is float32 and is rounded once, or exact for an int32 result.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import nki.isa as nisa
import nki.language as nl

from ..tiles import TILE, broadcast_row, copy_tile, load_block, new_block, new_tile
from .partition import Block, Tile

FUNCTIONS = {
    "relu": nl.relu,
    "gelu": nl.gelu,
    "gelu_tanh": nl.gelu_apprx_tanh,
    "silu": nl.silu,
    "sigmoid": nl.sigmoid,
    "tanh": nl.tanh,
}


@dataclass(frozen=True)
class Epilogue:
    """Its tensors have the result's rank and broadcast to it. `factor` serves for no `scale`."""

    factor: float = 1.0
    scale: nl.NkiTensor | None = None
    bias: nl.NkiTensor | None = None
    activation: str | None = None
    residual: nl.NkiTensor | None = None

    @property
    def tensors(self) -> dict[str, nl.NkiTensor]:
        terms = {"scale": self.scale, "bias": self.bias, "residual": self.residual}
        return {name: term for name, term in terms.items() if term is not None}

    @property
    def is_plain(self) -> bool:
        """Whether the result is the sum itself."""
        return not self.tensors and self.factor == 1.0 and not self.activation

    def load(self, block: Block) -> Epilogue:
        """The same with blocks of SBUF for tensors."""
        return replace(self, **{name: _load(term, block) for name, term in self.tensors.items()})

    def apply(self, dst: nl.NkiTensor, total: nl.NkiTensor, tile: Tile) -> None:
        """Write the result for a tile of the loaded block, whose sums are in SBUF or PSUM."""
        terms = replace(self, **{name: _view(term, tile) for name, term in self.tensors.items()})
        if dst.dtype == nl.int32:
            terms._apply_exactly(dst, total)
        elif terms.residual is None:
            terms._scale_add_activate(dst, total)
        else:
            if not replace(terms, residual=None).is_plain:
                total, sums = new_tile(total.shape), total
                terms._scale_add_activate(total, sums)
            residual = _across(terms.residual, tile)
            nisa.tensor_tensor(dst=dst, data1=total, data2=residual, op=nl.add)

    def _scale_add_activate(self, dst: nl.NkiTensor, value: nl.NkiTensor) -> None:
        """A term that varies along the row takes a vector pass. The others ride along for free."""
        scale, bias = self.scale, self.bias
        wide_scale = scale is not None and not _is_per_row(scale)
        factor = self.factor if scale is None or wide_scale else scale
        if wide_scale:
            scaled = new_tile(value.shape) if bias is not None or self.activation else dst
            nisa.tensor_tensor(dst=scaled, data1=value, data2=scale, op=nl.multiply)
            value = scaled
        affine = {"op0": nl.multiply, "operand0": factor, "op1": nl.add, "operand1": bias}
        if bias is not None and not _is_per_row(bias):
            biased = new_tile(value.shape) if self.activation else dst
            nisa.scalar_tensor_tensor(dst=biased, data=value, **affine)
            value, factor, bias = biased, 1.0, None
        elif bias is not None and not self.activation:
            nisa.tensor_scalar(dst=dst, data=value, **affine)
        elif not self.activation and not wide_scale:
            nisa.tensor_scalar(dst=dst, data=value, op0=nl.multiply, operand0=factor)
        if self.activation:
            function = FUNCTIONS[self.activation]
            nisa.activation(dst=dst, op=function, data=value, bias=bias, scale=factor)

    def _apply_exactly(self, dst: nl.NkiTensor, total: nl.NkiTensor) -> None:
        copy_tile(dst, total)
        if self.bias is not None:
            add_exactly(dst, dst, self.bias)
        if self.activation == "relu":
            # GpSimd has no maximum. The vector engine rounds, but that keeps the sign.
            zeros, negative = new_tile(dst.shape, nl.int32), new_tile(dst.shape, nl.uint8)
            nisa.memset(dst=zeros, value=0)
            nisa.tensor_scalar(dst=negative, data=dst, op0=nl.less, operand0=0.0)
            nisa.tensor_copy_predicated(dst=dst, src=zeros, predicate=negative)
        if self.residual is not None:
            add_exactly(dst, dst, self.residual)


def add_exactly(dst: nl.NkiTensor, first: nl.NkiTensor, second: nl.NkiTensor) -> None:
    """Add int32 on GpSimd: the one engine that does not round integers to float32."""
    nisa.tensor_tensor(dst=dst, data1=first, data2=second, op=nl.add, engine=nisa.engine.gpsimd)


def _load(term: nl.NkiTensor, block: Block) -> nl.NkiTensor:
    """A term with a single row becomes a single tile, with that row in every partition."""
    term_hbm, by_row = block.of(term), term.shape[-2] > 1
    dtype = nl.float32 if term.shape[-1] == 1 else term.dtype
    if term.dtype not in (nl.bfloat16, nl.float16, nl.float32):
        dtype = nl.int32
    rows = block.rows.size if by_row else min(block.rows.size, TILE)
    term_sbuf = new_block(rows, term_hbm.shape[1], dtype)
    if by_row:
        load_block(term_sbuf, term_hbm)
    else:
        broadcast_row(term_sbuf[:, 0, :], term_hbm)
    return term_sbuf


def _view(term: nl.NkiTensor, tile: Tile) -> nl.NkiTensor:
    rows = term[0 : tile.rows.size, tile.rows.start // TILE if term.shape[1] > 1 else 0, :]
    if term.shape[2] > 1:
        return rows[:, tile.columns.slice]
    return rows if _is_per_row(rows) else _across(rows, tile)


def _across(term: nl.NkiTensor, tile: Tile) -> nl.NkiTensor:
    return term.broadcast(1, tile.columns.size) if term.shape[1] == 1 else term


def _is_per_row(term: nl.NkiTensor) -> bool:
    """Whether the engines take the term as one number a row, which they do only for float32."""
    return term.shape[1] == 1 and term.dtype == nl.float32
