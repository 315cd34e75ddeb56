"""Tiles of whole numbers with numpy's operators, each of which is an instruction or a few."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..tiles import new_tile
from .indices import floor_divide, mapped


def _operator(op: object) -> Callable[[Numbers, Numbers | int], Numbers]:
    return lambda self, other: self.combined(op, other)


@dataclass(eq=False)
class Numbers:
    """A float32 tile of two axes. Its operand is a number, a column, or a tile of its shape."""

    tile: nl.NkiTensor

    __add__ = __radd__ = _operator(nl.add)
    __mul__ = __rmul__ = _operator(nl.multiply)
    __sub__ = _operator(nl.subtract)
    __lt__, __le__ = _operator(nl.less), _operator(nl.less_equal)
    __gt__, __ge__ = _operator(nl.greater), _operator(nl.greater_equal)
    equals = _operator(nl.equal)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tile.shape)

    def __rsub__(self, other: int) -> Numbers:
        return Numbers(mapped(self.tile, nl.multiply, -1, nl.add, other))

    def __floordiv__(self, divisor: int) -> Numbers:
        return Numbers(floor_divide(self.tile, divisor))

    def clip(self, min: Numbers | int | None = None, max: Numbers | int | None = None) -> Numbers:
        if min is None or max is None:
            return self.combined(*((nl.minimum, max) if min is None else (nl.maximum, min)))
        return Numbers(mapped(self.tile, nl.maximum, _operand(min), nl.minimum, _operand(max)))

    def columns(self) -> list[Numbers]:
        return [Numbers(self.tile[:, nl.ds(column, 1)]) for column in range(self.shape[1])]

    def sum(self) -> Numbers:
        """Of each partition's."""
        return self.reduced(nl.add)

    def count(self, op: object, column: Numbers) -> Numbers:
        """How many of each partition's compare so with its number, in one pass."""
        flags, result = new_tile(self.shape), new_tile((self.shape[0], 1))
        nisa.tensor_scalar_reduce(flags, self.tile, op, column.tile, nl.add, result)
        return Numbers(result)

    def reduced(self, op: object) -> Numbers:
        result = new_tile((self.shape[0], 1))
        nisa.tensor_reduce(dst=result, op=op, data=self.tile, axis=1)
        return Numbers(result)

    def combined(self, op: object, other: Numbers | int | None) -> Numbers:
        if isinstance(other, int) and (op, other) in ((nl.add, 0), (nl.multiply, 1)):
            return self
        if not isinstance(other, Numbers) or other.shape[1] == 1:
            return Numbers(mapped(self.tile, op, _operand(other)))
        result = new_tile(other.shape)
        nisa.tensor_tensor(dst=result, data1=self.tile, data2=other.tile, op=op)
        return Numbers(result)


def counted(shape: tuple[int, int], across: int, down: int, start: int = 0) -> Numbers:
    """start + across * column + down * partition."""
    tile = new_tile(shape)
    nisa.iota(dst=tile, pattern=[[across, shape[1]]], offset=start, channel_multiplier=down)
    return Numbers(tile)


def _operand(value: Numbers | int | None) -> nl.NkiTensor | int:
    return value.tile if isinstance(value, Numbers) else value
