"""Each token's top k experts with their weights, and the gradient of those weights.

    for each tile of this core's tokens:
        keys = the logits, or sigmoid(logits) + bias within the best groups
        ids = the places of the k largest keys, found eight at a time
        weights = the scores of those logits, normalized if asked

A score is exp or sigmoid, so a logit of -inf has none. The gradient uses that to leave out the
experts that were not chosen, and then treats whole rows as the forward pass treats the chosen.
"""

from __future__ import annotations

import math

import nki
import nki.isa as nisa
import nki.language as nl

from ..spans import round_up
from ..tiles import TILE, broadcast_row, copy_tile, core_share, load_tile, new_tile, spans
from .choices import filled, gathered, numbered, reduced, selected, spread
from .records import Choice, Weighting

EIGHT = 8
"""How many of the largest elements the vector engine finds at once."""
LOWEST = -3.4028234663852886e38
TINY_SUM = 1e-20
"""Added to a sum of sigmoids, which may all be 0."""


@nki.jit
def route_kernel(
    logits: nl.NkiTensor, bias: nl.NkiTensor | None, choice: Choice, weighting: Weighting
) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """`logits` is (tokens, experts), and `bias` (1, experts)."""
    tokens, experts = logits.shape
    weights = nl.ndarray((tokens, choice.top_k), dtype=nl.float32, buffer=nl.shared_hbm)
    ids = nl.ndarray((tokens, choice.top_k), dtype=nl.int32, buffer=nl.shared_hbm)
    bias_sbuf = None
    if bias is not None:
        bias_sbuf = new_tile((min(tokens, TILE), experts))
        broadcast_row(bias_sbuf, bias)
    own = core_share(tokens)
    for rows in spans(own.start, own.stop, TILE):
        x = load_tile(logits[rows.slice], nl.float32)
        chosen = _largest(_keys(x, bias_sbuf, choice), choice.top_k)
        if weighting.normalize:
            shares = _shares(gathered(x, chosen), weighting)
        else:
            shares = gathered(_shares(x, weighting), chosen)
        nisa.tensor_scalar(dst=shares, data=shares, op0=nl.multiply, operand0=weighting.scale)
        nisa.dma_copy(dst=weights[rows.slice], src=shares)
        nisa.dma_copy(dst=ids[rows.slice], src=chosen.view(nl.int32))
    return weights, ids


@nki.jit
def route_backward_kernel(
    logits: nl.NkiTensor, ids: nl.NkiTensor, d_weights: nl.NkiTensor, weighting: Weighting
) -> nl.NkiTensor:
    """d_logits = scale * shares * (d_shares - delta) * the slope of a score's logarithm."""
    tokens, experts = logits.shape
    d_logits = nl.ndarray(logits.shape, dtype=logits.dtype, buffer=nl.shared_hbm)
    own, numbers = core_share(tokens), numbered(min(tokens, TILE), experts)
    for rows in spans(own.start, own.stop, TILE):
        x, chosen, d_chosen = (
            load_tile(hbm[rows.slice], nl.float32) for hbm in (logits, ids, d_weights)
        )
        d_shares = spread(numbers[0 : rows.size], chosen, d_chosen)
        if weighting.normalize:
            x = selected(x, spread(numbers[0 : rows.size], chosen), -math.inf)
        shares, d_x = _shares(x, weighting), new_tile(x.shape)
        nisa.tensor_tensor(dst=d_x, data1=shares, data2=d_shares, op=nl.multiply)
        if weighting.normalize or weighting.scoring == "softmax":
            delta = reduced(d_x, nl.add)
            nisa.scalar_tensor_tensor(d_x, d_shares, nl.subtract, delta, nl.multiply, shares)
        if weighting.scoring == "sigmoid":
            nisa.activation(dst=x, op=nl.sigmoid, data=x, scale=-1.0)
            nisa.tensor_tensor(dst=d_x, data1=d_x, data2=x, op=nl.multiply)
        result = new_tile(x.shape, logits.dtype)
        nisa.tensor_scalar(dst=result, data=d_x, op0=nl.multiply, operand0=weighting.scale)
        nisa.dma_copy(dst=d_logits[rows.slice], src=result)
    return d_logits


def _shares(x: nl.NkiTensor, weighting: Weighting) -> nl.NkiTensor:
    """The softmax of each row; or its sigmoids, divided by their sum if they are normalized."""
    scores = new_tile(x.shape)
    if weighting.scoring == "softmax":
        nisa.tensor_scalar(dst=scores, data=x, op0=nl.subtract, operand0=reduced(x, nl.maximum))
        nisa.activation(dst=scores, op=nl.exp, data=scores)
    else:
        nisa.activation(dst=scores, op=nl.sigmoid, data=x)
    if weighting.normalize or weighting.scoring == "softmax":
        total = reduced(scores, nl.add)
        nisa.tensor_scalar(dst=total, data=total, op0=nl.add, operand0=TINY_SUM)
        nisa.reciprocal(dst=total, data=total)
        nisa.tensor_scalar(dst=scores, data=scores, op0=nl.multiply, operand0=total)
    return scores


def _keys(x: nl.NkiTensor, bias: nl.NkiTensor | None, choice: Choice) -> nl.NkiTensor:
    """What the experts are ranked by. Only those outside the best groups have -inf."""
    (rows, experts), keys = x.shape, x
    if bias is not None or choice.groups > 1:
        keys = new_tile(x.shape)
        nisa.activation(dst=keys, op=nl.sigmoid, data=x)
    if bias is not None:
        nisa.tensor_tensor(dst=keys, data1=keys, data2=bias[0:rows], op=nl.add)
    keys = _ordered(keys)
    if choice.groups == 1:
        return keys
    by_group = keys.reshape_dim(1, (choice.groups, experts // choice.groups))
    best = new_tile((rows, choice.groups, EIGHT))
    for group in range(choice.groups):
        nisa.max8(dst=best[:, group], src=_searchable(by_group[:, group]))
    totals = new_tile((rows, choice.groups))
    nisa.tensor_reduce(totals, nl.add, best[:, :, 0 : min(2, by_group.shape[2])], axis=2)
    top_groups = new_tile((rows, choice.top_groups))
    copy_tile(top_groups, _largest(_ordered(totals), choice.top_groups))
    kept = spread(numbered(rows, choice.groups), top_groups)
    return selected(keys, kept.expand_dim(2).broadcast(2, by_group.shape[2]), -math.inf)


def _ordered(keys: nl.NkiTensor) -> nl.NkiTensor:
    """With NaN as the largest, so that it reaches the weights, and with nothing as low as -inf."""
    is_number = new_tile(keys.shape)
    nisa.tensor_tensor(dst=is_number, data1=keys, data2=keys, op=nl.equal)
    keys = selected(keys, is_number, math.inf)
    nisa.tensor_scalar(dst=keys, data=keys, op0=nl.maximum, operand0=LOWEST)
    return keys


def _largest(keys: nl.NkiTensor, count: int) -> nl.NkiTensor:
    """The uint32 places of the largest keys of each row, in order. It overwrites `keys`."""
    keys, rows = _searchable(keys), keys.shape[0]
    places = new_tile((rows, round_up(count, EIGHT)), nl.uint32)
    for found in spans(0, places.shape[1], EIGHT):
        best = new_tile((rows, EIGHT))
        nisa.max8(dst=best, src=keys)
        nisa.nc_find_index8(dst=places[:, found.slice], data=keys, vals=best)
        if found.stop < count:
            nisa.nc_match_replace8(dst=keys, data=keys, vals=best, imm=-math.inf)
    return places[:, 0:count]


def _searchable(keys: nl.NkiTensor) -> nl.NkiTensor:
    """A search takes at least eight elements."""
    if keys.shape[1] >= EIGHT:
        return keys
    padded = filled((keys.shape[0], EIGHT), -math.inf)
    copy_tile(padded[:, 0 : keys.shape[1]], keys)
    return padded
