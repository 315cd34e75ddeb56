"""From a tile of q . k products to scores: scale, softcap, bias, then the masks.

Masks select and never multiply or add, so whatever a hidden place held, NaN included, is gone.
Each takes the value to put there: `HIDDEN` for scores, 0 for probabilities.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..tiles import Span, new_tile
from ..tiles.softmax import HIDDEN, scale_with_max
from .records import Diagonals, Scoring

# float32 keeps fewer bits of a smaller number, and a chip may flush it to 0.
SMALLEST_NORMAL = 2.0**-126


def make_scores(
    dst: nl.NkiTensor,
    products: nl.NkiTensor,
    scoring: Scoring,
    bias: nl.NkiTensor | None = None,
    mask: Mask | None = None,
    row_max: nl.NkiTensor | None = None,
    tanh: nl.NkiTensor | None = None,
    on_vector: bool = False,
) -> None:
    """dst = mask(softcap(scale * products) + bias). `products` may be in PSUM.

    It also fills `row_max` with each row's maximum, and `tanh` as `cap` does, if they are given.
    """
    source, factor = products, scoring.factor
    if scoring.is_capped:
        source = cap(dst if tanh is None else tanh, products, scoring)
    # The pass that finds the maximum can also multiply by a softcap, or else apply a data mask.
    scales_last = row_max is not None and scoring.is_capped and bias is None
    if bias is not None:
        nisa.scalar_tensor_tensor(
            dst=dst, data=source, op0=nl.multiply, operand0=factor, op1=nl.add, operand1=bias
        )
    elif on_vector and not scales_last:
        nisa.tensor_scalar(dst, source, nl.multiply, factor, engine=nisa.engine.vector)
    elif not scales_last:
        nisa.activation(dst=dst, op=nl.copy, data=source, scale=factor)
    mask_finds_max = mask is not None and mask.keep is not None and not scales_last
    if mask:
        mask.apply(dst, HIDDEN, row_max if mask_finds_max else None)
    if row_max is not None and not mask_finds_max:
        scale_with_max(dst, dst, factor if scales_last else 1.0, row_max)


def cap(dst: nl.NkiTensor, products: nl.NkiTensor, scoring: Scoring) -> nl.NkiTensor:
    """dst = tanh(scale * products / softcap), which is still to be multiplied by the softcap."""
    factor = scoring.scale / scoring.softcap
    if 0 < abs(factor) < SMALLEST_NORMAL:
        root = math.sqrt(abs(factor))
        nisa.activation(dst=dst, op=nl.copy, data=products, scale=factor / root)
        products, factor = dst, root
    nisa.activation(dst=dst, op=nl.tanh, data=products, scale=factor)
    return dst


@dataclass
class Mask:
    """What hides scores in the tile of these `queries` by these `keys`."""

    band: Diagonals
    queries: Span
    keys: Span
    keep: nl.NkiTensor | None = None
    """uint8, and 0 where a key is hidden."""

    def apply(self, tile: nl.NkiTensor, fill: float, row_max: nl.NkiTensor | None = None) -> None:
        """Fill the hidden places of a tile in SBUF. A `keep` can also find `row_max`."""
        left, right = self.band.edges(self.queries, self.keys)
        for edge, side, bound in ((left, 1, self.band.low), (right, -1, self.band.high)):
            if edge.size:
                offset = side * (edge.start - self.queries.start - bound)
                keep_triangle(tile[:, edge.shifted(-self.keys.start).slice], side, offset, fill)
        if row_max is not None:
            command = nisa.reduce_cmd.reset_reduce
            nisa.select_reduce(tile, self.keep, tile, fill, reduce_res=row_max, reduce_cmd=command)
        elif self.keep is not None:
            fill_where_zero(tile, self.keep, fill)


def in_own_segment(
    query_ids: nl.NkiTensor, key_ids: nl.NkiTensor, keep: nl.NkiTensor | None
) -> nl.NkiTensor:
    """`keep`, less other segments. The ids are a column, and the keys' in every row."""
    own = new_tile(key_ids.shape, nl.uint8)
    if keep is None:
        nisa.tensor_scalar(dst=own, data=key_ids, op0=nl.equal, operand0=query_ids)
    else:
        nisa.scalar_tensor_tensor(own, key_ids, nl.equal, query_ids, nl.multiply, keep)
    return own


def fill_where_zero(tile: nl.NkiTensor, keep: nl.NkiTensor, fill: float) -> None:
    nisa.tensor_copy_predicated(dst=tile, src=fill, predicate=keep, reverse_pred=True)


def keep_triangle(tile: nl.NkiTensor, side: int, offset: int, fill: float) -> None:
    """Keep the places where side * (column - row) + offset >= 0."""
    nisa.affine_select(
        dst=tile,
        pattern=[[side, tile.shape[1]]],
        channel_multiplier=-side,
        offset=offset,
        cmp_op=nl.greater_equal,
        on_true_tile=tile,
        on_false_value=fill,
    )


def part_of(hbm: nl.NkiTensor, batch: int, head: int, queries: Span, keys: Span) -> nl.NkiTensor:
    """A 2-D view of a bias or mask, any of whose four axes may have size 1, and then keeps it."""
    plane = hbm[batch % hbm.shape[0], head % hbm.shape[1]]
    plane = plane[queries.slice, :] if plane.shape[0] > 1 else plane
    return plane[:, keys.slice] if plane.shape[1] > 1 else plane
