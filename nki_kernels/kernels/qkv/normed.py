"""RMSNorm as a prologue that holds no matmul up:

    rms_norm(x, weight) @ w.T = inverse_rms(x) * ((x * weight) @ w.T)

So a chunk of x is ready once it has been multiplied by the weight, and a token's factor is needed
only for its finished sums. `x * weight` is rounded to x's dtype, which must have float32's range.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import nki.isa as nisa
import nki.language as nl

from ..matmul.norm import Norm, SquareSums, norm_runs
from ..matmul.operands import Chunk, Operand
from ..matmul.partition import Block
from ..matmul.schedule import Stream
from ..tiles import TILE, Span, new_accumulator, new_tile, run_of, spans
from ..tiles.norm import inverse_rms, scale_and_add


class WeightedTokens(Operand):
    """The chunks of `x * weight`, where x is (1, tokens, K). Blocks of tokens come one by one."""

    def __init__(self, x: nl.NkiTensor, stream: Stream, norm: Norm) -> None:
        super().__init__(x, stream)
        self.norm = norm
        self.squares: dict[Span, SquareSums] = {}
        self.inverses: dict[Span, list[nl.NkiTensor]] = {}
        # The weight's load may follow the first step's, but must not wait behind several steps'.
        if stream.prefetch > 1:
            norm.load()

    def chunk(self, block: Block, depth: Span, across: Span) -> Chunk:
        is_held = any(key[1:] == (depth, across) for key in self.held)
        chunk = super().chunk(block, depth, across)
        if is_held:
            return chunk
        squares, work = self.squares.setdefault(across, SquareSums()), list(chunk.finishing)
        for rows in norm_runs(depth.size, across.size):
            x = run_of(chunk.buffer, rows)[:, :, 0 : across.size]
            work.append(partial(self._finish, x, rows.shifted(depth.start), squares))
        return replace(chunk, finishing=tuple(work))

    def factors(self, tokens: Span) -> list[nl.NkiTensor]:
        """For each tile of a block whose last chunk has come, each token's `inverse_rms`."""
        if tokens not in self.inverses:
            ones = new_tile((min(self.hbm.shape[2], TILE), 1))
            nisa.memset(dst=ones, value=1.0, engine=nisa.engine.gpsimd)
            sums, parts = self.squares[tokens].by_partition(), spans(0, tokens.size, TILE)
            self.inverses[tokens] = [self._inverse(sums[:, part.slice], ones) for part in parts]
        return self.inverses[tokens]

    def _inverse(self, sums: nl.NkiTensor, ones: nl.NkiTensor) -> nl.NkiTensor:
        total_psum = new_accumulator(sums.shape[1], 1)
        nisa.nc_matmul(dst=total_psum, stationary=sums, moving=ones)
        return inverse_rms(total_psum, self.hbm.shape[2], self.norm.eps)

    def _finish(self, x: nl.NkiTensor, depth: Span, squares: SquareSums) -> None:
        squares.add(x, depth)
        scale_and_add(x, x, self.norm.gains(depth))
