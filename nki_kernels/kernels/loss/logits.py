"""What the forward and the backward pass share: the logits of a tile, and where its labels are.

A number for each token is kept as (partitions, tiles): token t is at `[t % 128, t // 128]`.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from .. import tiles
from ..matmul.epilogue import Epilogue
from ..matmul.partition import Block, Tile
from ..matmul.results import total_of
from ..tiles import BANK, TILE, ceil_div, new_tile
from .chunks import Classes
from .schedule import Loss


class Logits:
    """The start of a sink for `x @ weight.T`, whose blocks begin at whole tiles of tokens."""

    def __init__(
        self,
        labels: nl.NkiTensor,
        bias: nl.NkiTensor | None,
        first_class: nl.NkiTensor | None,
        loss: Loss,
    ) -> None:
        self.tokens, self.bias, self.loss = labels.shape[0], bias, loss
        self.factor = loss.softcap or 1.0
        self.labels = load_tokens(labels, self.tokens)
        self.places = new_tile(self.labels.shape)
        """The labels, counted from the chunk's first class."""
        height = self.labels.shape[0]
        first = 0.0 if first_class is None else load_number(first_class, height)
        nisa.tensor_scalar(self.places, self.labels, nl.subtract, first)
        self.numbers = new_tile((height, BANK))
        nisa.iota(dst=self.numbers, pattern=[[1, BANK]], offset=0, channel_multiplier=0)

    def begin(self, chunk: Classes) -> None:
        self.epilogue = Epilogue(bias=None if self.bias is None else chunk.columns(self.bias))

    def end(self, chunk: Classes) -> None:
        nisa.tensor_scalar(self.places, self.places, nl.subtract, chunk.step)

    def open(self, block: Block) -> None:
        self.block, self.terms = block, self.epilogue.load(block)

    def unscaled(
        self, tile: Tile, partial: nl.NkiTensor, earlier: nl.NkiTensor | None
    ) -> nl.NkiTensor:
        """The tile's logits over `factor`: under a softcap, the tanh. They may be in PSUM."""
        sums = total_of(tile, partial, earlier, self.terms)
        if not self.loss.softcap:
            return sums
        tanh = new_tile(sums.shape)
        nisa.activation(dst=tanh, op=nl.tanh, data=sums, scale=1 / self.loss.softcap)
        return tanh

    def is_label(self, tile: Tile, dtype: str) -> nl.NkiTensor:
        """A tile of zeros, with a 1 at each token's label."""
        numbers = self.numbers[0 : tile.rows.size, 0 : tile.columns.size]
        first, place = self.block.columns.start + tile.columns.start, self.of(self.places, tile)
        flags = new_tile(numbers.shape, dtype)
        nisa.tensor_scalar(flags, numbers, nl.add, first, op1=nl.equal, operand1=place)
        return flags

    def of(self, by_token: nl.NkiTensor, tile: Tile) -> nl.NkiTensor:
        """The (rows, 1) numbers of a tile's tokens."""
        index = (self.block.rows.start + tile.rows.start) // TILE
        return by_token[0 : tile.rows.size, index : index + 1]


def load_tokens(column_hbm: nl.NkiTensor, tokens: int) -> nl.NkiTensor:
    """From (tokens, 1), or from one number for all, in float32."""
    shape = (min(tokens, TILE), ceil_div(tokens, TILE))
    if column_hbm.shape[0] == 1:
        return as_floats(load_number(column_hbm, shape[0]).broadcast(1, shape[1]))
    loaded = new_tile((*shape, 1), column_hbm.dtype)
    nisa.memset(dst=loaded, value=0)  # The last tile may be short.
    tiles.load_block(loaded, column_hbm)
    return as_floats(loaded[:, :, 0])


def load_number(number_hbm: nl.NkiTensor, rows: int) -> nl.NkiTensor:
    """From (1, 1) to (rows, 1), in float32."""
    return as_floats(tiles.load_tile(number_hbm.broadcast(0, rows)))


def as_floats(tile: nl.NkiTensor) -> nl.NkiTensor:
    floats = new_tile(tile.shape)
    tiles.copy_tile(floats, tile)
    return floats


def divide(values: nl.NkiTensor, divisor_hbm: nl.NkiTensor | None) -> None:
    if divisor_hbm is not None:
        inverse = new_tile((values.shape[0], 1))
        nisa.reciprocal(dst=inverse, data=load_number(divisor_hbm, values.shape[0]))
        nisa.tensor_scalar(values, values, nl.multiply, inverse)


def zero_ignored(values: nl.NkiTensor, labels: nl.NkiTensor, loss: Loss) -> None:
    """Whatever they were: a product with 0 would keep a NaN."""
    ignored = new_tile(labels.shape, nl.uint8)
    nisa.tensor_scalar(ignored, labels, nl.equal, float(loss.ignore_index))
    nisa.tensor_copy_predicated(dst=values, src=0.0, predicate=ignored)
