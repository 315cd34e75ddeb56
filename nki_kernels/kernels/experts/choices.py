"""Tiles with a token in each row and an expert in each column. Ids are float32, which is exact."""

from __future__ import annotations

from typing import Any

import nki.isa as nisa
import nki.language as nl

from ..tiles import copy_tile, new_tile


def filled(shape: tuple[int, ...], value: float, dtype: str = nl.float32) -> nl.NkiTensor:
    tile = new_tile(shape, dtype)
    nisa.memset(dst=tile, value=value)
    return tile


def numbered(rows: int, columns: int, first: int = 0) -> nl.NkiTensor:
    """Each row counts up from `first`."""
    numbers = new_tile((rows, columns))
    nisa.iota(dst=numbers, pattern=[[1, columns]], offset=first, channel_multiplier=0)
    return numbers


def spread(
    numbers: nl.NkiTensor, ids: nl.NkiTensor, values: nl.NkiTensor | None = None
) -> nl.NkiTensor:
    """In each column, the sum of the row's `values` whose id is its number: by default, of ones."""
    sums = filled(numbers.shape, 0.0)
    for index in range(ids.shape[1]):
        one = slice(index, index + 1)
        if values is None:
            nisa.scalar_tensor_tensor(sums, numbers, nl.equal, ids[:, one], nl.add, sums)
        else:
            terms = new_tile(numbers.shape)
            nisa.tensor_scalar(
                terms, numbers, nl.equal, ids[:, one], op1=nl.multiply, operand1=values[:, one]
            )
            nisa.tensor_tensor(dst=sums, data1=sums, data2=terms, op=nl.add)
    return sums


def selected(x: nl.NkiTensor, flags: nl.NkiTensor, otherwise: float) -> nl.NkiTensor:
    """`x` where `flags` is not 0. Unlike a product with the flags, it drops NaN."""
    result, predicate = filled(x.shape, otherwise), new_tile(flags.shape, nl.uint8)
    copy_tile(predicate, flags)
    nisa.tensor_copy_predicated(dst=result, src=x, predicate=predicate.reshape(x.shape))
    return result


def gathered(x: nl.NkiTensor, places: nl.NkiTensor) -> nl.NkiTensor:
    """Each row's elements at its own uint32 `places`."""
    found = new_tile(places.shape)
    nisa.nc_n_gather(dst=found, data=x, indices=places)
    return found


def reduced(x: nl.NkiTensor, op: Any) -> nl.NkiTensor:
    """One number for each row."""
    result = new_tile((x.shape[0], 1))
    nisa.tensor_reduce(dst=result, op=op, data=x, axis=1)
    return result
