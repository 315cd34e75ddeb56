"""The run-time side of decode: where a step's keys lie in the cache, and which of them count.

A launch reads `plan.keys` slots of each sequence, starting at the sequence's *origin*: slot 0,
or where its window begins. Positions are float32, which is exact as far as the planner allows.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..tiles import TILE, broadcast_row, itemsize
from ..tiles.softmax import float_tile
from .decode_steps import DecodePlan, Step


@dataclass
class Positions(nl.NKIObject):
    """Tiles of (128, batch), the same in every partition.

    The first new token sees the keys from `oldest` to `own`, counted from the origin. The origin
    itself is in slots, or in runs if the cache is paged.
    """

    origin: nl.NkiTensor
    oldest: nl.NkiTensor
    own: nl.NkiTensor


def load_positions(lengths: nl.NkiTensor, first_keys: nl.NkiTensor, plan: DecodePlan) -> Positions:
    """From `lengths` and from the key that slot 0 holds, or None for key 0. Both are (1, batch)."""
    own = _load_numbers(lengths)
    nisa.tensor_scalar(dst=own, data=own, op0=nl.subtract, operand0=float(plan.tokens))
    if first_keys != None:
        nisa.tensor_tensor(dst=own, data1=own, data2=_load_numbers(first_keys), op=nl.subtract)
    origin, oldest = float_tile(own.shape), float_tile(own.shape)
    if plan.sliding:
        grain = plan.run if plan.page_size > 0 else 1
        nisa.tensor_scalar(dst=origin, data=own, op0=nl.subtract, operand0=float(plan.left))
        _clamp(origin, origin, plan.capacity - plan.keys)
        origin = _floor_divide(origin, grain)
        _add_multiple(own, origin, -grain, own)
    else:
        nisa.memset(dst=origin, value=0.0)
    nisa.tensor_scalar(dst=oldest, data=own, op0=nl.subtract, operand0=float(plan.left))
    return Positions(origin=origin, oldest=oldest, own=own)


def look_up(
    step: Step, positions: Positions, table: nl.NkiTensor, plan: DecodePlan
) -> list[nl.NkiTensor]:
    """Each lane's page, and its run within that page. `table` is one long column, or None."""
    if table == None:
        return []
    runs_a_page = plan.page_size // plan.run
    run = float_tile((step.lanes, 1))
    nisa.iota(dst=run, pattern=[[0, 1]], offset=step.key // plan.run, channel_multiplier=1)
    if plan.sliding:
        origin = _of_sequence(positions.origin, step)
        nisa.tensor_tensor(dst=run, data1=run, data2=origin, op=nl.add)
    entry = _floor_divide(run, runs_a_page)
    entries = table.ap(
        [[1, step.lanes], [1, 1]],
        offset=step.sequence * (plan.capacity // plan.page_size),
        vector_offset=_as_integers(entry, nl.uint32),
        indirect_dim=0,
    )
    page = nl.ndarray((step.lanes, 1), dtype=nl.int32, buffer=nl.sbuf)
    nisa.dma_copy(dst=page, src=entries)
    _add_multiple(run, entry, -runs_a_page, run)
    return [page, run]


def locate(
    step: Step, listed: list[nl.NkiTensor], positions: Positions, pool_runs: int, plan: DecodePlan
) -> nl.NkiTensor | None:
    """The (lanes, key heads) rows of a pool that hold a step's runs, or a cache's origin.

    An unused entry of the table may hold anything. It is clamped to some page of the pool, whose
    keys no token then sees.
    """
    if plan.page_size == 0:
        origin = _of_sequence(positions.origin, step)[0:1, :]
        return _as_integers(origin, nl.int32) if plan.sliding else None
    runs_a_page = plan.page_size // plan.run
    start = float_tile((step.lanes, 1))
    _clamp(start, listed[0], pool_runs // (plan.kv_heads * runs_a_page) - 1)
    _add_multiple(start, start, plan.kv_heads * runs_a_page, listed[1])
    heads = float_tile((step.lanes, step.kv_heads))
    nisa.iota(dst=heads, pattern=[[runs_a_page, step.kv_heads]], offset=step.kv_head * runs_a_page)
    rows = nl.ndarray(heads.shape, dtype=nl.uint32, buffer=nl.sbuf)
    nisa.tensor_scalar(dst=rows, data=heads, op0=nl.add, operand0=start)
    return rows


def load_piece(
    cache: nl.NkiTensor, step: Step, place: nl.NkiTensor, plan: DecodePlan
) -> nl.NkiTensor:
    """A step's keys or values, as (lanes, key heads, run, dim).

    A contiguous cache has a row for each slot, and a pool of pages a row for each run.
    """
    dim = cache.shape[1] // plan.run if plan.page_size > 0 else cache.shape[1]
    width = step.run * dim
    piece = nl.ndarray((step.lanes, step.kv_heads, width), dtype=cache.dtype, buffer=nl.sbuf)
    if plan.page_size > 0:
        for head in range(step.kv_heads):
            rows = place[:, head : head + 1]
            runs = cache.ap([[width, step.lanes], [1, width]], vector_offset=rows, indirect_dim=0)
            nisa.dma_copy(dst=piece[:, head, :], src=runs)
    else:
        slot = (step.sequence * plan.kv_heads + step.kv_head) * plan.capacity + step.key
        pattern = [[width, step.lanes], [plan.capacity * dim, step.kv_heads], [1, width]]
        nisa.dma_copy(dst=piece, src=cache.ap(pattern, offset=slot * dim, scalar_offset=place))
    return piece.reshape_dim(2, (step.run, dim))


def visibility(step: Step, positions: Positions, plan: DecodePlan) -> nl.NkiTensor:
    """A uint8 tile of (lanes, run, tokens): 1 where a new token sees a key."""
    shape = (step.lanes, step.run, plan.tokens)
    # Token t sees key j just where the first token sees key j - t.
    diagonal = float_tile(shape)
    pattern = [[1, step.run], [-1, plan.tokens]]
    nisa.iota(dst=diagonal, pattern=pattern, offset=step.key, channel_multiplier=step.run)
    seen = nl.ndarray(shape, dtype=nl.uint8, buffer=nl.sbuf)
    own = _of_sequence(positions.own, step)
    nisa.tensor_scalar(dst=seen, data=diagonal, op0=nl.less_equal, operand0=own)
    if plan.left >= 0:
        nisa.scalar_tensor_tensor(
            dst=seen,
            data=diagonal,
            op0=nl.greater_equal,
            operand0=_of_sequence(positions.oldest, step),
            op1=nl.multiply,
            operand1=seen,
        )
    return seen


def clear_unused(piece: nl.NkiTensor, seen: nl.NkiTensor) -> None:
    """Zero the slots of a piece that no token sees: they may hold NaN, and 0 * NaN is NaN."""
    lanes, heads, run, dim = piece.shape
    used = seen
    if seen.shape[2] > 1:
        used = nl.ndarray((lanes, run, 1), dtype=nl.uint8, buffer=nl.sbuf)
        nisa.tensor_reduce(dst=used, op=nl.maximum, data=seen, axis=2, keepdims=True)
    words = piece.view(nl.float32) if itemsize(piece.dtype) == 2 and dim % 2 == 0 else piece
    predicate = used.expand_dim(1).broadcast(1, heads).broadcast(3, words.shape[3])
    nisa.tensor_copy_predicated(dst=words, src=0.0, predicate=predicate, reverse_pred=True)


def _of_sequence(tile: nl.NkiTensor, step: Step) -> nl.NkiTensor:
    return tile[0 : step.lanes, step.sequence : step.sequence + 1]


def _load_numbers(row: nl.NkiTensor) -> nl.NkiTensor:
    tile = float_tile((TILE, row.shape[1]))
    broadcast_row(tile, row)
    return tile


def _as_integers(tile: nl.NkiTensor, dtype: str) -> nl.NkiTensor:
    integers = nl.ndarray(tile.shape, dtype=dtype, buffer=nl.sbuf)
    nisa.tensor_copy(dst=integers, src=tile, engine=nisa.engine.vector)
    return integers


def _clamp(dst: nl.NkiTensor, src: nl.NkiTensor, most: int) -> None:
    nisa.tensor_scalar(
        dst=dst, data=src, op0=nl.maximum, operand0=0.0, op1=nl.minimum, operand1=float(most)
    )


def _add_multiple(dst: nl.NkiTensor, src: nl.NkiTensor, times: int, base: nl.NkiTensor) -> None:
    """dst = times * src + base."""
    nisa.scalar_tensor_tensor(
        dst=dst, data=src, op0=nl.multiply, operand0=float(times), op1=nl.add, operand1=base
    )


def _floor_divide(tile: nl.NkiTensor, divisor: int) -> nl.NkiTensor:
    """tile // divisor, for whole numbers from 0 to 2**22, whichever way a cast rounds.

    No engine divides. The estimate is the quotient or one more, and multiplying back tells which.
    """
    if divisor == 1:
        return tile
    estimate = nl.ndarray(tile.shape, dtype=nl.int32, buffer=nl.sbuf)
    nisa.tensor_scalar(
        dst=estimate, data=tile, op0=nl.add, operand0=0.5, op1=nl.multiply, operand1=1.0 / divisor
    )
    quotient = float_tile(tile.shape)
    nisa.scalar_tensor_tensor(
        dst=quotient,
        data=estimate,
        op0=nl.multiply,
        operand0=float(divisor),
        op1=nl.greater,
        operand1=tile,
    )
    _add_multiple(quotient, quotient, -1, estimate)
    return quotient
