"""Where each group's rows lie, and arithmetic on whole numbers that float32 holds exactly."""

from __future__ import annotations

import copy

import nki.isa as nisa
import nki.language as nl

from ..tiles import TILE, broadcast_row, copy_tile, new_tile
from .schedule import WHOLE, Part


class Groups:
    """`starts`, `stops` and `sizes`: tiles of (128, groups), the same in every partition.

    Whatever the given sizes, these keep within the `rows`: a negative size counts as 0, and the
    groups are cut off where the rows end.
    """

    def __init__(self, sizes: nl.NkiTensor, rows: int, part: Part = WHOLE) -> None:
        """`sizes` is a tile of that shape, or (1, groups) in HBM."""
        if sizes.buffer != nl.sbuf:
            sizes, sizes_hbm = new_tile((TILE, sizes.shape[1]), sizes.dtype), sizes
            broadcast_row(sizes, sizes_hbm)
        edges = new_tile((TILE, sizes.shape[1] + 1))
        nisa.memset(dst=edges[:, 0:1], value=0.0)
        sums = running_sums(computed(sizes, nl.maximum, 0))
        if part.first_row:
            sums = computed(sums, nl.subtract, part.first_row)
        nisa.tensor_scalar(edges[:, 1:], sums, nl.maximum, 0, op1=nl.minimum, operand1=rows)
        edges = edges[:, part.first_group :]
        self.rows, self.count = rows, edges.shape[1] - 1
        self.starts, self.stops = edges[:, 0 : self.count], edges[:, 1:]
        self.sizes = combined(self.stops, nl.subtract, self.starts)

    def first(self, count: int) -> Groups:
        """So many of the groups. The others' rows become spare ones."""
        some = copy.copy(self)
        some.count = count
        some.starts, some.stops, some.sizes = (
            tile[:, 0:count] for tile in (self.starts, self.stops, self.sizes)
        )
        return some


def computed(
    tile: nl.NkiTensor,
    op0: object,
    operand0: nl.NkiTensor | float,
    op1: object = None,
    operand1: nl.NkiTensor | float | None = None,
) -> nl.NkiTensor:
    """`tensor_scalar` into a fresh tile of float32."""
    result = new_tile(tile.shape)
    nisa.tensor_scalar(result, tile, op0, operand0, op1=op1, operand1=operand1)
    return result


def combined(first: nl.NkiTensor, op: object, second: nl.NkiTensor) -> nl.NkiTensor:
    """`tensor_tensor` into a fresh tile of float32."""
    result = new_tile(first.shape)
    nisa.tensor_tensor(dst=result, data1=first, data2=second, op=op)
    return result


def integers(tile: nl.NkiTensor, dtype: str = nl.int32) -> nl.NkiTensor:
    """A copy of whole numbers in that dtype."""
    result = new_tile(tile.shape, dtype)
    copy_tile(result, tile)
    return result


def running_sums(counts: nl.NkiTensor, initial: nl.NkiTensor | float = 0) -> nl.NkiTensor:
    """Along each row, `initial` plus the counts up to and including each. None is negative."""
    sums = new_tile(counts.shape)
    # The scan takes two tiles. The second changes nothing: no count exceeds the sum that has it.
    nisa.tensor_tensor_scan(sums, counts, counts, initial, nl.add, nl.maximum)
    return sums


def quotients(numbers: nl.NkiTensor, divisor: int) -> nl.NkiTensor:
    """`numbers // divisor`. No engine divides, so a rounded product is corrected."""
    if divisor == 1:
        return numbers
    near, excess = new_tile(numbers.shape, nl.int32), new_tile(numbers.shape)
    nisa.tensor_scalar(near, numbers, nl.add, 0.5, op1=nl.multiply, operand1=1 / divisor)
    nisa.scalar_tensor_tensor(excess, near, nl.multiply, divisor, nl.greater, numbers)
    return combined(near, nl.subtract, excess)
