"""Dropout's mask, which is made again wherever it is needed and never stored.

The chip's generators keep state, so their numbers would depend on the order of the tiles. Instead
each query and each key has a code of 64 small whole numbers, and each head 64 signs from its seed:

    draw[i, j] = |sum(signs * query_code[i] * key_code[j])| mod 65536

That is one matmul, with either the queries or the keys on the partitions. It is exact, since every
partial sum is a whole number below 2 ** 24. The codes' first terms multiply to 1.5 * 2 ** 23, which
leaves the draw in the low half of the float32. A draw below rate * 65536 drops its weight.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..spans import Span
from ..tiles import load_tile, new_accumulator, new_tile
from ..tiles.multiply import low_half

DRAWS = 2**16


class Dropout:
    """From the tables in HBM: (batch, heads, 64) signs, and (64, queries) and (64, keys) codes."""

    def __init__(
        self, rate: float, signs: nl.NkiTensor, q_codes: nl.NkiTensor, k_codes: nl.NkiTensor
    ) -> None:
        self.threshold = float(round(rate * DRAWS))
        self.gain = 1 / (1 - rate) if rate < 1 else 0.0
        """What the kept weights count for. It is left to the caller, to apply to their sums."""
        self._q_codes, self._k_codes = q_codes, k_codes
        self._signs = load_tile(signs.flatten_dims(0, 1).permute((1, 0)))

    def query_codes(self, heads: Span, queries: Span) -> list[nl.NkiTensor]:
        """A (64, queries) tile for each of these heads, which are counted through the batch."""
        return self.signed(load_tile(self._q_codes[:, queries.slice]), heads)

    def signed(self, codes: nl.NkiTensor, heads: Span) -> list[nl.NkiTensor]:
        """The same, from the queries' codes in SBUF."""
        signed = [new_tile(codes.shape, codes.dtype) for _ in range(heads.size)]
        for head, tile in enumerate(signed, heads.start):
            signs = self._signs[:, head : head + 1]
            nisa.tensor_scalar(dst=tile, data=codes, op0=nl.multiply, operand0=signs)
        return signed

    def key_codes(self, keys: Span) -> nl.NkiTensor:
        """A (64, keys) tile, which serves every head."""
        return load_tile(self._k_codes[:, keys.slice])

    def drop(
        self, dst: nl.NkiTensor, src: nl.NkiTensor, rows: nl.NkiTensor, columns: nl.NkiTensor
    ) -> None:
        """dst = src where it is kept, else 0, for a tile in SBUF of up to 128 x 512.

        `rows` and `columns` are the codes of its two axes. It takes a matmul, a bank of PSUM, and
        one pass of the vector engine.
        """
        sums_psum = new_accumulator(rows.shape[1], columns.shape[1])
        nisa.nc_matmul(dst=sums_psum, stationary=rows, moving=columns)
        draws = low_half(sums_psum)
        nisa.scalar_tensor_tensor(dst, draws, nl.greater_equal, self.threshold, nl.multiply, src)
