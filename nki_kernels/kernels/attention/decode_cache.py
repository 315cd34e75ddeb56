"""The run-time side of decode: where a step's keys lie in the cache, and which of them count.

A launch reads `plan.keys` slots of each sequence, starting at the sequence's *origin*: slot 0,
or where its window begins, and then a step has one sequence.
Positions are float32, which is exact as far as the planner allows.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..tiles import TILE, broadcast_row, itemsize, new_block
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
    """Each lane's page in each sequence, and its run within it. `table` is a column, or None."""
    if table == None:
        return []
    runs_a_page = plan.page_size // plan.run
    run = float_tile((step.lanes, 1))
    nisa.iota(dst=run, pattern=[[0, 1]], offset=step.key // plan.run, channel_multiplier=1)
    if plan.sliding:
        origin = _of_sequences(positions.origin, step)
        nisa.tensor_tensor(dst=run, data1=run, data2=origin, op=nl.add)
    entry = _floor_divide(run, runs_a_page)
    pages = plan.capacity // plan.page_size
    entries = table.ap(
        [[1, step.lanes], [pages, step.sequences]],
        offset=step.sequence * pages,
        vector_offset=_as_integers(entry, nl.uint32),
        indirect_dim=0,
    )
    page = nl.ndarray((step.lanes, step.sequences), dtype=nl.int32, buffer=nl.sbuf)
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
        origin = _of_sequences(positions.origin, step)[0:1, :]
        return _as_integers(origin, nl.int32) if plan.sliding else None
    runs_a_page = plan.page_size // plan.run
    page_runs, heads = plan.kv_heads * runs_a_page, step.heads // step.sequences
    start = float_tile((step.lanes, step.sequences))
    _clamp(start, listed[0], pool_runs // page_runs - 1)
    nisa.tensor_scalar(
        dst=start,
        data=start,
        op0=nl.multiply,
        operand0=float(page_runs),
        op1=nl.add,
        operand1=listed[1],
    )
    within = float_tile((step.lanes, step.sequences, heads))
    pattern = [[0, step.sequences], [runs_a_page, heads]]
    nisa.iota(dst=within, pattern=pattern, offset=step.head % plan.kv_heads * runs_a_page)
    rows = nl.ndarray(within.shape, dtype=nl.uint32, buffer=nl.sbuf)
    nisa.tensor_tensor(
        dst=rows, data1=within, data2=start.expand_dim(2).broadcast(2, heads), op=nl.add
    )
    return rows.flatten_dims(1, 2)


def load_piece(
    cache: nl.NkiTensor, step: Step, place: nl.NkiTensor, plan: DecodePlan
) -> nl.NkiTensor:
    """A step's keys or values, as (lanes, key heads, run, dim).

    A contiguous cache has a row for each slot, and a pool of pages a row for each run.
    """
    dim = cache.shape[1] // plan.run if plan.page_size > 0 else cache.shape[1]
    width = step.run * dim
    piece = nl.ndarray((step.lanes, step.heads, width), dtype=cache.dtype, buffer=nl.sbuf)
    if plan.page_size > 0:
        for head in range(step.heads):
            rows = place[:, head : head + 1]
            runs = cache.ap([[width, step.lanes], [1, width]], vector_offset=rows, indirect_dim=0)
            nisa.dma_copy(dst=piece[:, head, :], src=runs)
    else:
        slot = step.head * plan.capacity + step.key
        pattern = [[width, step.lanes], [plan.capacity * dim, step.heads], [1, width]]
        nisa.dma_copy(dst=piece, src=cache.ap(pattern, offset=slot * dim, scalar_offset=place))
    return piece.reshape_dim(2, (step.run, dim))


def load_turned(cache: nl.NkiTensor, step: Step, plan: DecodePlan) -> nl.NkiTensor:
    """A step's keys as (dim, key heads, run, lanes), turned by the DMA. The origin must be 0."""
    dim, count = cache.shape[1], step.lanes * step.run
    turned = new_block(TILE * step.heads, count, cache.dtype)[0:dim, :, :]
    for head in range(step.heads):
        slot = (step.head + head) * plan.capacity + step.key
        nisa.dma_transpose(dst=turned[:, head, :], src=cache[slot : slot + count, :])
    return turned.reshape_dim(2, (step.lanes, step.run)).permute((0, 1, 3, 2))


def visibility(step: Step, positions: Positions, plan: DecodePlan) -> nl.NkiTensor:
    """A uint8 tile of (lanes, run, sequences, tokens): 1 where a new token sees a key."""
    # Token t sees key j just where the first token sees key j - t.
    diagonals = float_tile((step.lanes, step.run, step.sequences, plan.tokens))
    pattern = [[1, step.run], [0, step.sequences], [-1, plan.tokens]]
    nisa.iota(dst=diagonals, pattern=pattern, offset=step.key, channel_multiplier=step.run)
    seen = _compare(diagonals, nl.less_equal, _of_sequences(positions.own, step))
    if plan.left >= 0:
        recent = _compare(diagonals, nl.greater_equal, _of_sequences(positions.oldest, step))
        nisa.tensor_tensor(dst=seen, data1=seen, data2=recent, op=nl.multiply)
    return seen


def clear_unused(piece: nl.NkiTensor, seen: nl.NkiTensor) -> None:
    """Zero the slots of a piece that no token sees: they may hold NaN, and 0 * NaN is NaN."""
    lanes, run, sequences, tokens = seen.shape
    used = seen
    if tokens > 1:
        used = nl.ndarray((lanes, run, sequences, 1), dtype=nl.uint8, buffer=nl.sbuf)
        nisa.tensor_reduce(dst=used, op=nl.maximum, data=seen, axis=3, keepdims=True)
    pairs = itemsize(piece.dtype) == 2 and piece.shape[3] % 2 == 0
    words = piece.view(nl.float32) if pairs else piece  # half as many to pass over
    heads, width = piece.shape[1] // sequences, words.shape[3]
    for sequence in range(sequences):
        predicate = used[:, :, sequence, :].expand_dim(1).broadcast(1, heads).broadcast(3, width)
        part = words[:, sequence * heads : (sequence + 1) * heads, :, :]
        nisa.tensor_copy_predicated(dst=part, src=0.0, predicate=predicate, reverse_pred=True)


def _compare(diagonals: nl.NkiTensor, op: object, bounds: nl.NkiTensor) -> nl.NkiTensor:
    _, run, _, tokens = diagonals.shape
    spread = bounds.expand_dim(1).broadcast(1, run).expand_dim(3).broadcast(3, tokens)
    result = nl.ndarray(diagonals.shape, dtype=nl.uint8, buffer=nl.sbuf)
    nisa.tensor_tensor(dst=result, data1=diagonals, data2=spread, op=op)
    return result


def _of_sequences(tile: nl.NkiTensor, step: Step) -> nl.NkiTensor:
    return tile[0 : step.lanes, step.sequence : step.sequence + step.sequences]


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
