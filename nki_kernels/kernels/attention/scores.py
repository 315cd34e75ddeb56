"""From a tile of q . k products to scores: scale, softcap, bias, then the masks.

A tile's corner is given as (row_start, column_start) in the whole score matrix. The `hide`
functions select and never multiply or add, so whatever a hidden place held, NaN included, is gone.
Each takes the value to put there: `HIDDEN` for scores, 0 for weights or their gradients.
"""

from __future__ import annotations

import math

import nki.isa as nisa
import nki.language as nl

from ..tiles import TILE
from ..tiles.softmax import float_tile
from .geometry import cut_on_left, cut_on_right

# float32 keeps fewer bits of a smaller number, and a chip may flush it to 0.
SMALLEST_NORMAL = 2.0**-126


def load_broadcast(
    source: nl.NkiTensor,
    batch: int,
    head: int,
    row_start: int,
    rows: int,
    column_start: int,
    columns: int,
) -> nl.NkiTensor:
    """A (rows, columns) tile of a bias or mask in HBM, any of whose four axes may have size 1."""
    plane = source[batch if source.shape[0] > 1 else 0, head if source.shape[1] > 1 else 0]
    if plane.shape[1] > 1:
        plane = plane[:, column_start : column_start + columns]
    if plane.shape[0] > 1:
        plane = plane[row_start : row_start + rows, :]
    elif rows > 1:
        plane = plane.broadcast(0, rows)
    tile = nl.ndarray(plane.shape, dtype=source.dtype, buffer=nl.sbuf)
    nisa.dma_copy(dst=tile, src=plane)
    return tile if tile.shape[1] == columns else tile.broadcast(1, columns)


def load_column_ids(
    ids: nl.NkiTensor,
    batch: int,
    rows: int,
    start: int,
    columns: int,
    tile: nl.NkiTensor | None = None,
) -> nl.NkiTensor:
    """Segment ids (batch or 1, length) in each row of a (rows, columns) float32 tile."""
    if tile == None:
        tile = float_tile((rows, columns))
    line = ids[batch if ids.shape[0] > 1 else 0, start : start + columns]
    nisa.dma_copy(dst=tile, src=line.expand_dim(0).broadcast(0, rows))
    return tile


def squash(dst: nl.NkiTensor, products: nl.NkiTensor, scale: float, softcap: float) -> None:
    """dst = tanh(scale * products / softcap): the capped scores, to be multiplied by softcap."""
    factor = scale / softcap
    if 0 < abs(factor) < SMALLEST_NORMAL:
        root = math.sqrt(abs(factor))
        nisa.activation(dst=dst, op=nl.copy, data=products, scale=factor / root)
        products, factor = dst, root
    nisa.activation(dst=dst, op=nl.tanh, data=products, scale=factor)


def add_bias(dst: nl.NkiTensor, src: nl.NkiTensor, scale: float, bias: nl.NkiTensor) -> None:
    """dst = scale * src + bias. `src` may be in PSUM."""
    nisa.scalar_tensor_tensor(
        dst=dst, data=src, op0=nl.multiply, operand0=scale, op1=nl.add, operand1=bias
    )


def hide_outside_band(
    tile: nl.NkiTensor, low: int, high: int, row_start: int, column_start: int, fill: float
) -> None:
    """Fill the places of an SBUF tile that are off the band. Touches only the columns it cuts."""
    row_stop, column_stop = row_start + tile.shape[0], column_start + tile.shape[1]
    start, stop = cut_on_left(low, row_stop, column_start, column_stop)
    if start < stop:
        _keep_triangle(tile[:, : stop - column_start], 1, start - row_start - low, fill)
    start, stop = cut_on_right(high, row_start, column_start, column_stop)
    if start < stop:
        _keep_triangle(tile[:, start - column_start :], -1, row_start + high - start, fill)


def band_edges() -> list[nl.NkiTensor]:
    """The constants of `hide_edges`: 1 in the band and 0 off it, at its left and right edges."""
    edges = []
    for columns, step, offset in ((2 * TILE, 1, -TILE), (TILE, -1, 0)):
        edges.append(nl.ndarray((TILE, columns), dtype=nl.uint8, buffer=nl.sbuf))
        nisa.memset(dst=edges[-1], value=1, engine=nisa.engine.gpsimd)
        _keep_triangle(edges[-1], step, offset, 0.0)
    return edges


def hide_edges(
    tile_psum: nl.NkiTensor,
    edges: list[nl.NkiTensor],
    low: int,
    high: int,
    row_start: int,
    column_start: int,
    fill: float,
) -> None:
    """`hide_outside_band` for a tile in PSUM, which must lie within `columns_to_visit`."""
    rows, column_stop = tile_psum.shape[0], column_start + tile_psum.shape[1]
    left = cut_on_left(low, row_start + rows, column_start, column_stop)
    right = cut_on_right(high, row_start, column_start, column_stop)
    for cut in ((left, edges[0], row_start + low - TILE), (right, edges[1], row_start + high)):
        start, stop = cut[0]
        if start < stop:
            keep = cut[1][0:rows, start - cut[2] : stop - cut[2]]
            hide_masked(tile_psum[:, start - column_start : stop - column_start], keep, fill)


def hide_masked(tile: nl.NkiTensor, keep: nl.NkiTensor, fill: float) -> None:
    """Fill the places where the uint8 tile `keep` is 0."""
    nisa.tensor_copy_predicated(dst=tile, src=fill, predicate=keep, reverse_pred=True)


def same_segment(row_ids: nl.NkiTensor, column_ids: nl.NkiTensor) -> nl.NkiTensor:
    """A uint8 tile for `hide_masked`: 1 where a row and a column have the same id."""
    keep = nl.ndarray(column_ids.shape, dtype=nl.uint8, buffer=nl.sbuf)
    nisa.tensor_scalar(dst=keep, data=column_ids, op0=nl.equal, operand0=row_ids)
    return keep


def _keep_triangle(tile: nl.NkiTensor, step: int, offset: int, fill: float) -> None:
    """Keep the places where step * (column - row) + offset >= 0."""
    nisa.affine_select(
        dst=tile,
        pattern=[[step, tile.shape[1]]],
        channel_multiplier=-step,
        offset=offset,
        cmp_op=nl.greater_equal,
        on_true_tile=tile,
        on_false_value=fill,
    )
