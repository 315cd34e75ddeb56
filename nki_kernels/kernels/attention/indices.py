"""Arithmetic on tiles of indices. They are float32, which holds whole numbers up to 2**24."""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..spans import TILE
from ..tiles import broadcast_row, copy_tile, new_tile


def load_numbers(row_hbm: nl.NkiTensor) -> nl.NkiTensor:
    """A (1, columns) view of HBM in every partition."""
    tile = new_tile((TILE, row_hbm.shape[1]))
    broadcast_row(tile, row_hbm)
    return tile


def filled(shape: tuple[int, int], value: float, dtype: str = nl.float32) -> nl.NkiTensor:
    tile = new_tile(shape, dtype)
    nisa.memset(dst=tile, value=value)
    return tile


def count_from(start: int, partitions: int, step: int = 1) -> nl.NkiTensor:
    """A column of start, start + step, and so on."""
    column = new_tile((partitions, 1))
    nisa.iota(dst=column, pattern=[[0, 1]], offset=start, channel_multiplier=step)
    return column


def as_integers(tile: nl.NkiTensor, dtype: str) -> nl.NkiTensor:
    integers = new_tile(tile.shape, dtype)
    copy_tile(integers, tile)
    return integers


def mapped(
    tile: nl.NkiTensor,
    op: object,
    operand: nl.NkiTensor | float,
    then: object = None,
    second: nl.NkiTensor | float | None = None,
    dtype: str = nl.float32,
) -> nl.NkiTensor:
    """then(op(tile, operand), second). An operand is a number or a column."""
    result = new_tile(tile.shape, dtype)
    operand, second = (float(x) if isinstance(x, int) else x for x in (operand, second))
    nisa.tensor_scalar(dst=result, data=tile, op0=op, operand0=operand, op1=then, operand1=second)
    return result


def combined(
    first: nl.NkiTensor, op: object, second: nl.NkiTensor, dtype: str = nl.float32
) -> nl.NkiTensor:
    result = new_tile(first.shape, dtype)
    nisa.tensor_tensor(dst=result, data1=first, data2=second, op=op)
    return result


def clamp(tile: nl.NkiTensor, most: int) -> nl.NkiTensor:
    return mapped(tile, nl.maximum, 0, nl.minimum, most)


def add_multiple(
    tile: nl.NkiTensor, times: int, base: nl.NkiTensor, dtype: str = nl.float32
) -> nl.NkiTensor:
    """times * tile + base."""
    result = new_tile(tile.shape, dtype)
    nisa.scalar_tensor_tensor(
        dst=result, data=tile, op0=nl.multiply, operand0=float(times), op1=nl.add, operand1=base
    )
    return result


def floor_divide(tile: nl.NkiTensor, divisor: int) -> nl.NkiTensor:
    """tile // divisor, for whole numbers from 0 to 2**22, whichever way a cast rounds.

    No engine divides. The estimate is the quotient or one more, and multiplying back tells which.
    """
    if divisor == 1:
        return tile
    estimate = mapped(tile, nl.add, 0.5, nl.multiply, 1.0 / divisor, nl.int32)
    is_over = new_tile(tile.shape)
    nisa.scalar_tensor_tensor(is_over, estimate, nl.multiply, float(divisor), nl.greater, tile)
    return add_multiple(is_over, -1, estimate)
