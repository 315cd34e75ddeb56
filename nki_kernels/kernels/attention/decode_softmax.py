"""Decode's arithmetic on one step, with keys on the partitions.

A few queries would leave most partitions idle, so scores are held the other way round, as
(lanes, run, rows). Only each row's maximum and its output are turned, to meet the online
softmax, whose state has a row a partition.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..tiles import BANK, TILE, copy_tile, new_accumulator, spans, transpose, transpose_to_psum
from ..tiles.softmax import HIDDEN, LOWEST, accumulate, float_tile, next_shift
from .decode_cache import clear_unused
from .decode_steps import DecodePlan
from .scores import hide_masked, squash

# The vector engine also clears the values, so it takes only one in this many copies of the keys.
VECTOR_TURN = 3


def turn_keys(keys: nl.NkiTensor, seen: nl.NkiTensor) -> list[nl.NkiTensor]:
    """From (lanes, key heads, run, dim), a (dims, key heads, run, lanes) for each 128 dims."""
    lanes, heads, run, dim = keys.shape
    tiles = keys.flatten_dims(1, 2)
    if nisa.get_nc_version() < nisa.nc_version.gen3:
        clear_unused(keys, seen)  # trn1's transposes spread NaN
    turned = []
    for dims in spans(0, dim, TILE):
        result = nl.ndarray((dims.size, tiles.shape[1], lanes), dtype=keys.dtype, buffer=nl.sbuf)
        transpose(
            result,
            tiles[:, :, dims.slice],
            "tensor",
            lambda bank: "vector" if bank % VECTOR_TURN == 1 else "scalar",
            finite=True,
        )
        turned.append(result.reshape_dim(1, (heads, run)))
    return turned


def score(queries: nl.NkiTensor, turned: list[nl.NkiTensor], plan: DecodePlan) -> nl.NkiTensor:
    """The scaled and capped scores. `queries` is a block of (dim, rows)."""
    _, _, run, lanes = turned[0].shape
    rows = queries.shape[2]
    scores = float_tile((lanes, run, rows))
    for dims in range(len(turned)):
        for bank in spans(0, run, BANK // rows):
            products_psum = _products(
                queries[:, dims, :], turned[dims][:, :, bank.start : bank.stop, :]
            )
            part = scores[:, bank.start : bank.stop, :]
            if dims > 0:
                nisa.tensor_tensor(dst=part, data1=part, data2=products_psum, op=nl.add)
                _scale(part, part, plan)
            elif len(turned) > 1:
                copy_tile(part, products_psum, "scalar")
            else:
                _scale(part, products_psum, plan)
    return scores


def masked_maxima(scores: nl.NkiTensor, seen: nl.NkiTensor) -> nl.NkiTensor:
    """Hide the scores that no token sees, and return each lane's (lanes, rows) finite maxima."""
    lanes, run, sequences, tokens = seen.shape
    rows = scores.shape[2]
    heads = rows // (sequences * tokens)
    keep = seen.flatten_dims(1, 2).expand_dim(2).broadcast(2, heads)
    hide_masked(scores.reshape((lanes, run * sequences, heads, tokens)), keep, HIDDEN)
    maxima = float_tile((lanes, rows))
    nisa.tensor_reduce(dst=maxima, op=nl.maximum, data=scores.permute((0, 2, 1)), axis=2)
    nisa.tensor_scalar(dst=maxima, data=maxima, op0=nl.maximum, operand0=LOWEST)
    return maxima


def raise_shift(maxima: nl.NkiTensor, old_shift: nl.NkiTensor | None) -> nl.NkiTensor:
    """The (rows, 1) shift that covers these maxima as well as those before."""
    return next_shift(_turn(maxima), old_shift)


def weigh(scores: nl.NkiTensor, shift: nl.NkiTensor, dtype: str) -> nl.NkiTensor:
    """Turn the scores into exp(scores + shift), and return a copy of those in `dtype`."""
    lanes, run, _ = scores.shape
    shifts_psum = _turn(shift.broadcast(1, lanes)).expand_dim(1).broadcast(1, run)
    nisa.tensor_tensor(dst=scores, data1=scores, data2=shifts_psum, op=nl.add)
    nisa.activation(dst=scores, op=nl.exp, data=scores)
    if dtype == nl.float32:
        return scores
    weights = nl.ndarray(scores.shape, dtype=dtype, buffer=nl.sbuf)
    copy_tile(weights, scores, "scalar")
    return weights


def weighted_values(weights: nl.NkiTensor, values: nl.NkiTensor) -> list[nl.NkiTensor]:
    """(weights @ values).T, as a (dims, rows) tile for each 128 dims.

    With the values stationary, the tensor engine takes half as long as the other way round.
    """
    _, heads, run, v_dim = values.shape
    rows = weights.shape[2]
    outputs = []
    for dims in spans(0, v_dim, TILE):
        output = float_tile((dims.size, rows))
        for head in spans(0, rows, rows // heads):
            head_psum = new_accumulator(dims.size, head.size)
            for key in range(run):
                nisa.nc_matmul(
                    dst=head_psum,
                    stationary=values[:, head.start // head.size, key, dims.start : dims.stop],
                    moving=weights[:, key, head.start : head.stop],
                    accumulate=key > 0,
                )
            copy_tile(output[:, head.start : head.stop], head_psum, "scalar")
        outputs.append(output)
    return outputs


def lane_totals(powers: nl.NkiTensor) -> nl.NkiTensor:
    """Each lane's (lanes, rows) sums. They are of unrounded powers, which keeps `lse` exact."""
    totals = float_tile((powers.shape[0], powers.shape[2]))
    nisa.tensor_reduce(dst=totals, op=nl.add, data=powers.permute((0, 2, 1)), axis=2)
    return totals


def add_step(
    sums: nl.NkiTensor | None,
    factor: nl.NkiTensor | None,
    outputs: list[nl.NkiTensor],
    totals: nl.NkiTensor,
    ones: nl.NkiTensor,
) -> nl.NkiTensor:
    """factor * sums + a step's. Without a factor it starts new sums.

    A row of the sums is the output, the total, and a spare place.
    """
    lanes, rows = totals.shape
    blocks_psum, v_dim = [], 0
    for output in outputs:
        blocks_psum.append(_turn(output))
        v_dim += output.shape[0]
    if sums == None or factor == None:
        sums = float_tile((rows, v_dim + 2))
    total_psum = new_accumulator(rows, 1)
    nisa.nc_matmul(dst=total_psum, stationary=totals, moving=ones[0:lanes, :], accumulate=False)
    blocks_psum.append(total_psum)
    start = 0
    for block_psum in blocks_psum:
        running = sums[:, start : start + block_psum.shape[1]]
        if factor == None:
            copy_tile(running, block_psum)
        else:
            accumulate(running, factor, block_psum)
        start += block_psum.shape[1]
    return sums


def _products(queries: nl.NkiTensor, turned: nl.NkiTensor) -> nl.NkiTensor:
    """k . q in a bank of PSUM. Each matmul is alone in writing its columns, and adds to nothing."""
    dims, heads, count, lanes = turned.shape
    rows = queries.shape[1]
    per_head = rows // heads
    products_psum = nl.ndarray((lanes, count, rows), dtype=nl.float32, buffer=nl.psum)
    for head in spans(0, rows, per_head):
        for key in range(count):
            nisa.nc_matmul(
                dst=products_psum[:, key, head.start : head.stop],
                stationary=turned[:, head.start // per_head, key, :],
                moving=queries[0:dims, head.start : head.stop],
            )
    return products_psum


def _scale(dst: nl.NkiTensor, src: nl.NkiTensor, plan: DecodePlan) -> None:
    if plan.softcap > 0:
        squash(dst, src, plan.scale, plan.softcap)
        nisa.activation(dst=dst, op=nl.copy, data=dst, scale=plan.softcap)
    else:
        nisa.activation(dst=dst, op=nl.copy, data=src, scale=plan.scale)


def _turn(tile: nl.NkiTensor) -> nl.NkiTensor:
    """The transpose of a float32 tile, in PSUM."""
    return transpose_to_psum(tile)
