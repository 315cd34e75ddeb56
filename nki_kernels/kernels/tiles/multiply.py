"""The product of two blocks, summed in PSUM."""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from .spans import TILE


def new_accumulator(rows: int, columns: int) -> nl.NkiTensor:
    """A PSUM tile of up to 128 x 512. Take a fresh one for each sum."""
    return nl.ndarray((rows, columns), dtype=nl.float32, buffer=nl.psum)


def block_matmul(
    sum_psum: nl.NkiTensor,
    stationary: nl.NkiTensor,
    moving: nl.NkiTensor,
    depth: int,
    accumulate: bool = False,
    double_row: bool = False,
) -> None:
    """`sum_psum = stationary.T @ moving` over the first `depth` rows of two blocks.

    Slice the blocks to the columns wanted, as `block[:, :, start:stop]`: up to 128 of
    `stationary` and 512 of `moving`. With `accumulate` the product is added to a sum that an
    earlier call began. With `double_row` (fp8, from trn2) an instruction takes two whole tiles.
    """
    pairs = depth // (2 * TILE) if double_row else 0
    for pair in range(pairs):
        nisa.nc_matmul(
            dst=sum_psum,
            stationary=stationary[:, 2 * pair : 2 * pair + 2, :],
            moving=moving[:, 2 * pair : 2 * pair + 2, :],
            accumulate=accumulate or pair > 0,
            perf_mode=nisa.matmul_perf_mode.double_row,
        )
    for start in range(2 * TILE * pairs, depth, TILE):
        rows = min(TILE, depth - start)
        nisa.nc_matmul(
            dst=sum_psum,
            stationary=stationary[0:rows, start // TILE, :],
            moving=moving[0:rows, start // TILE, :],
            accumulate=accumulate or start > 0,
        )
