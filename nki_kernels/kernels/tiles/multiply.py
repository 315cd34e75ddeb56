"""The product of two blocks, summed in PSUM."""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..spans import TILE, spans


def new_accumulator(rows: int, columns: int) -> nl.NkiTensor:
    """A PSUM tile of up to 128 x 512. Take a fresh one for each sum."""
    return nl.ndarray((rows, columns), dtype=nl.float32, buffer=nl.psum)


def block_matmul(
    sum_psum: nl.NkiTensor,
    stationary: nl.NkiTensor,
    moving: nl.NkiTensor,
    depth: int,
    accumulate: bool | None = False,
    double_row: bool = False,
) -> None:
    """`sum_psum = stationary.T @ moving` over the first `depth` rows of two blocks.

    Slice the blocks to the columns wanted, as `block[:, :, start:stop]`: up to 128 of
    `stationary` and 512 of `moving`. With `accumulate` the product is added to a sum that an
    earlier call began. None leaves that to the compiler, as AWS's kernels do: only a tile's first
    matmul overwrites it. With `double_row` (fp8, from trn2) an instruction takes two whole tiles.
    """
    paired = depth // (2 * TILE) * 2 * TILE if double_row else 0
    for rows in [*spans(0, paired, 2 * TILE), *spans(paired, depth, TILE)]:
        tile, is_pair = rows.start // TILE, rows.size > TILE
        part = (slice(None), slice(tile, tile + 2)) if is_pair else (slice(0, rows.size), tile)
        nisa.nc_matmul(
            dst=sum_psum,
            stationary=stationary[part],
            moving=moving[part],
            accumulate=None if accumulate is None else accumulate or tile > 0,
            perf_mode=nisa.matmul_perf_mode.double_row if is_pair else nisa.matmul_perf_mode.none,
        )


def low_half(sums_psum: nl.NkiTensor) -> nl.NkiTensor:
    """The low 16 bits of each float32 of a 2-D tile, as a whole number. From trn2 it is a view."""
    if nisa.get_nc_version() >= nisa.nc_version.gen3:
        return sums_psum.view(nl.uint16).reshape_dim(1, (sums_psum.shape[1], 2))[:, :, 0]
    halves = nl.ndarray(sums_psum.shape, nl.int32, nl.sbuf)  # trn1's PSUM has only 32-bit elements.
    nisa.tensor_scalar(halves, sums_psum.view(nl.int32), nl.bitwise_and, 0xFFFF)
    return halves
