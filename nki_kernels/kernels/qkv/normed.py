"""RMSNorm as a prologue that holds no matmul up:

    rms_norm(x, weight) @ w.T = inverse_rms(x) * ((x * weight) @ w.T)

So a chunk of x is ready once it has been multiplied by the weight, and a token's factor is needed
only for its finished sums. `x * weight` is rounded to x's dtype, which must have float32's range.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache, partial

import nki.isa as nisa
import nki.language as nl

from ..matmul.operands import Chunk, Operand
from ..matmul.partition import Block
from ..matmul.schedule import Stream
from ..matmul.tokens import Norm, load_column
from ..tiles import BANK, TILE, Span, ceil_div, new_accumulator, new_tile, span, spans
from ..tiles.norm import inverse_rms, offset_weight, scale_and_add


class WeightedTokens(Operand):
    """The chunks of `x * weight`, where x is (1, tokens, K). Blocks of tokens come one by one."""

    def __init__(self, x: nl.NkiTensor, stream: Stream, norm: Norm) -> None:
        super().__init__(x, stream)
        self.norm = norm
        self.squares: dict[Span, SquareSums] = {}
        # The weight's load may follow the first step's, but must not wait behind several steps'.
        self.weight = cache(partial(load_column, norm.weight))
        if stream.prefetch > 1:
            self.weight()

    def chunk(self, block: Block, depth: Span, across: Span) -> Chunk:
        is_held = any(key[1:] == (depth, across) for key in self.held)
        chunk = super().chunk(block, depth, across)
        if is_held:
            return chunk
        squares = self.squares.setdefault(across, SquareSums(self.hbm.shape[2], self.norm.eps))
        whole, work = depth.size // TILE * TILE, list(chunk.finishing)
        run = max(1, BANK // across.size) * TILE
        for rows in (*spans(0, whole, run), *spans(whole, depth.size, TILE)):
            x = _run_of(chunk.buffer, rows)[:, :, 0 : across.size]
            work.append(partial(self._finish, x, rows.shifted(depth.start), squares))
        return replace(chunk, finishing=tuple(work))

    def factors(self, tokens: Span) -> list[nl.NkiTensor]:
        """For each tile of a block whose last chunk has come, each token's `inverse_rms`."""
        return self.squares[tokens].factors()

    def _finish(self, x: nl.NkiTensor, depth: Span, squares: SquareSums) -> None:
        squares.add(x, depth)
        weight = offset_weight(_run_of(self.weight(), depth)[:, :, 0], self.norm.offset)
        scale_and_add(x, x, weight)


class SquareSums:
    """Of a block of tokens. They lie along K's partitions until a product with ones adds those."""

    def __init__(self, depth: int, eps: float) -> None:
        self.depth, self.eps, self.counted = depth, eps, 0
        self.inverses: list[nl.NkiTensor] = []

    def add(self, x: nl.NkiTensor, depth: Span) -> None:
        """The first run is the longest. One that is loaded again is not counted again."""
        if depth.start < self.counted:
            return
        squares, self.counted = new_tile(x.shape), depth.stop
        nisa.activation(dst=squares, op=nl.square, data=x)
        if depth.start == 0:
            self.sums = squares
        else:
            sums = _run_of(self.sums, span(0, depth.size))
            nisa.tensor_tensor(dst=sums, data1=sums, data2=squares, op=nl.add)

    def factors(self) -> list[nl.NkiTensor]:
        if self.inverses:
            return self.inverses
        sums, ones = self.sums[:, 0], new_tile((self.sums.shape[0], 1))
        nisa.memset(dst=ones, value=1.0, engine=nisa.engine.gpsimd)
        if self.sums.shape[1] > 1:
            sums = new_tile(sums.shape)
            nisa.tensor_reduce(dst=sums, op=nl.add, data=self.sums.permute((0, 2, 1)), axis=2)
        for tokens in spans(0, sums.shape[1], TILE):
            total_psum = new_accumulator(tokens.size, 1)
            nisa.nc_matmul(dst=total_psum, stationary=sums[:, tokens.slice], moving=ones)
            self.inverses.append(inverse_rms(total_psum, self.depth, self.eps))
        return self.inverses


def _run_of(block: nl.NkiTensor, depth: Span) -> nl.NkiTensor:
    """Some whole tiles of a block, or its short last one."""
    return block[0 : min(depth.size, TILE), depth.start // TILE : ceil_div(depth.stop, TILE)]
