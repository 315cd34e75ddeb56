"""The run-time side of decode: where a step's keys lie in the cache, and which of them count.

A launch reads `plan.keys` slots of each sequence, starting at the sequence's origin: slot 0, or
where its window begins, and then a step has one sequence. Positions are float32, which is exact
as far as the planner allows.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..pieces import Piece
from ..spans import TILE, spans
from ..tiles import broadcast_row, copy_tile, itemsize, new_block, new_tile, transpose
from .decode_schedule import QueryBlock
from .records import DecodeLaunch
from .scores import fill_where_zero


@dataclass(eq=False)
class CacheRead:
    """A piece of the keys of a few key heads, on its way from the cache."""

    queries: QueryBlock
    keys: Piece
    pages: nl.NkiTensor = None  # (partitions, sequences): the page that holds a partition's run
    run_in_page: nl.NkiTensor = None
    place: nl.NkiTensor = None  # (partitions, key heads) rows of a pool, or a window's origin
    k: nl.NkiTensor = None  # (partitions, key heads, run, dim), unless the DMA has transposed it
    v: nl.NkiTensor = None
    seen: nl.NkiTensor = None  # uint8 (partitions, run, sequences, tokens): 1 if a token sees a key

    def of(self, by_sequence: nl.NkiTensor) -> nl.NkiTensor:
        return by_sequence[0 : self.keys.partitions, self.queries.sequences.slice]


class Cache:
    """A contiguous cache has a row for each slot. A pool of pages has a row for each run.

    `lengths` and `first_keys`, the key that slot 0 holds, are (1, batch). `table` is a column.
    """

    def __init__(
        self,
        k: nl.NkiTensor,
        v: nl.NkiTensor,
        lengths: nl.NkiTensor,
        first_keys: nl.NkiTensor | None,
        table: nl.NkiTensor,
        launch: DecodeLaunch,
    ) -> None:
        self.k, self.v, self.table, self.launch = k, v, table, launch
        self.is_paged, self.runs_a_page = table is not None, launch.page_size // launch.plan.run
        # Tiles of (128, batch). The first new token sees the keys from `oldest` to `own`, counted
        # from the origin, which is itself in slots, or in runs if the cache is paged.
        own = _load_numbers(lengths)
        nisa.tensor_scalar(dst=own, data=own, op0=nl.subtract, operand0=float(launch.tokens))
        if first_keys is not None:
            nisa.tensor_tensor(dst=own, data1=own, data2=_load_numbers(first_keys), op=nl.subtract)
        origin, oldest = new_tile(own.shape), new_tile(own.shape)
        if launch.sliding:
            grain = launch.plan.run if self.is_paged else 1
            nisa.tensor_scalar(dst=origin, data=own, op0=nl.subtract, operand0=float(launch.left))
            _clamp(origin, origin, launch.capacity - launch.plan.keys)
            origin = _floor_divide(origin, grain)
            _add_multiple(own, origin, -grain, own)
        else:
            nisa.memset(dst=origin, value=0.0)
        nisa.tensor_scalar(dst=oldest, data=own, op0=nl.subtract, operand0=float(launch.left))
        self.origin, self.oldest, self.own = origin, oldest, own

    def look_up_pages(self, read: CacheRead) -> None:
        if not self.is_paged:
            return
        keys, sequences = read.keys, read.queries.sequences
        run = read.run_in_page = new_tile((keys.partitions, 1))
        nisa.iota(dst=run, pattern=[[0, 1]], offset=keys.start // keys.run, channel_multiplier=1)
        if self.launch.sliding:
            nisa.tensor_tensor(dst=run, data1=run, data2=read.of(self.origin), op=nl.add)
        entry = _floor_divide(run, self.runs_a_page)
        pages = self.launch.capacity // self.launch.page_size
        entries = self.table.ap(
            [[1, keys.partitions], [pages, sequences.size]],
            offset=sequences.start * pages,
            vector_offset=_as_integers(entry, nl.uint32),
            indirect_dim=0,
        )
        read.pages = new_tile((keys.partitions, sequences.size), nl.int32)
        nisa.dma_copy(dst=read.pages, src=entries)
        _add_multiple(run, entry, -self.runs_a_page, run)

    def locate(self, read: CacheRead) -> None:
        """An unused entry of the table may hold anything, so it is clamped to some unseen page."""
        if not self.is_paged:
            if self.launch.sliding:
                read.place = _as_integers(read.of(self.origin)[0:1, :], nl.int32)
            return
        kv_heads, sequences = read.queries.kv_heads, read.queries.sequences.size
        page_rows, heads = self.launch.kv_heads * self.runs_a_page, kv_heads.size // sequences
        start, by_head = new_tile(read.pages.shape), new_tile((*read.pages.shape, heads))
        _clamp(start, read.pages, self.k.shape[0] // page_rows - 1)
        nisa.tensor_scalar(
            start, start, nl.multiply, float(page_rows), op1=nl.add, operand1=read.run_in_page
        )
        first = kv_heads.start % self.launch.kv_heads * self.runs_a_page
        nisa.iota(dst=by_head, pattern=[[0, sequences], [self.runs_a_page, heads]], offset=first)
        rows, starts = new_tile(by_head.shape, nl.uint32), start.expand_dim(2).broadcast(2, heads)
        nisa.tensor_tensor(dst=rows, data1=by_head, data2=starts, op=nl.add)
        read.place = rows.flatten_dims(1, 2)

    def load_keys(self, read: CacheRead) -> None:
        """The planner has the DMA transpose them only if every origin is 0."""
        if not self.launch.plan.dma_turns:
            read.k = self._load(self.k, read)
            return
        keys, kv_heads, dim = read.keys, read.queries.kv_heads, self.k.shape[1]
        k_t = new_block(TILE * kv_heads.size, keys.partitions * keys.run, self.k.dtype)[0:dim]
        for head in range(kv_heads.size):
            first_slot = (kv_heads.start + head) * self.launch.capacity
            transpose(k_t[:, head], self.k[first_slot:][keys.slice], "dma")
        read.k = k_t.reshape_dim(2, (keys.partitions, keys.run)).permute((0, 1, 3, 2))

    def load_values(self, read: CacheRead) -> None:
        read.v = self._load(self.v, read)

    def find_seen(self, read: CacheRead) -> None:
        """Token t sees key j just where the first token sees key j - t."""
        keys, sequences, tokens = read.keys, read.queries.sequences.size, self.launch.tokens
        diagonals = new_tile((keys.partitions, keys.run, sequences, tokens))
        pattern = [[1, keys.run], [0, sequences], [-1, tokens]]
        nisa.iota(dst=diagonals, pattern=pattern, offset=keys.start, channel_multiplier=keys.run)
        read.seen = _compare(diagonals, nl.less_equal, read.of(self.own))
        if self.launch.left >= 0:
            is_recent = _compare(diagonals, nl.greater_equal, read.of(self.oldest))
            nisa.tensor_tensor(dst=read.seen, data1=read.seen, data2=is_recent, op=nl.multiply)

    def transposed_keys(self, read: CacheRead) -> list[nl.NkiTensor]:
        """A tile of (dims, key heads, run, partitions) for each 128 of the head dim."""
        if self.launch.plan.dma_turns:
            return [read.k]
        if nisa.get_nc_version() < nisa.nc_version.gen3:
            _clear_unseen(read.k, read.seen)  # trn1's transposes spread NaN
        (partitions, heads, run, dim), k_t = read.k.shape, []
        for dims in spans(0, dim, TILE):
            tile = new_tile((dims.size, heads * run, partitions), read.k.dtype)
            transpose(
                tile, read.k.flatten_dims(1, 2)[:, :, dims.slice], copier=_copier, finite=True
            )
            k_t.append(tile.reshape_dim(1, (heads, run)))
        return k_t

    def clear_unseen_values(self, read: CacheRead) -> None:
        _clear_unseen(read.v, read.seen)

    def _load(self, cache: nl.NkiTensor, read: CacheRead) -> nl.NkiTensor:
        (start, partitions, run), kv_heads = read.keys, read.queries.kv_heads
        dim = cache.shape[1] // run if self.is_paged else cache.shape[1]
        width, capacity = run * dim, self.launch.capacity
        tile = new_tile((partitions, kv_heads.size, width), cache.dtype)
        if self.is_paged:
            for head in range(kv_heads.size):
                rows = read.place[:, head : head + 1]
                runs = cache.ap(
                    [[width, partitions], [1, width]], vector_offset=rows, indirect_dim=0
                )
                nisa.dma_copy(dst=tile[:, head, :], src=runs)
        else:
            offset = (kv_heads.start * capacity + start) * dim
            pattern = [[width, partitions], [capacity * dim, kv_heads.size], [1, width]]
            nisa.dma_copy(dst=tile, src=cache.ap(pattern, offset=offset, scalar_offset=read.place))
        return tile.reshape_dim(2, (run, dim))


def _copier(bank: int) -> str:
    """The vector engine also clears the values, so it takes only a third of the keys' copies."""
    return "vector" if bank % 3 == 1 else "scalar"


def _clear_unseen(tile: nl.NkiTensor, seen: nl.NkiTensor) -> None:
    """Zero the slots that no token sees: they may hold NaN, and 0 * NaN is NaN."""
    partitions, run, sequences, tokens = seen.shape
    by_any = seen
    if tokens > 1:
        by_any = new_tile((partitions, run, sequences, 1), nl.uint8)
        nisa.tensor_reduce(dst=by_any, op=nl.maximum, data=seen, axis=3, keepdims=True)
    in_pairs = itemsize(tile.dtype) == 2 and tile.shape[3] % 2 == 0
    words = tile.view(nl.float32) if in_pairs else tile  # half as many to pass over
    for sequence, heads in enumerate(spans(0, tile.shape[1], tile.shape[1] // sequences)):
        keep = by_any[:, :, sequence, :].expand_dim(1).broadcast(1, heads.size)
        fill_where_zero(words[:, heads.slice], keep.broadcast(3, words.shape[3]), 0.0)


def _compare(diagonals: nl.NkiTensor, op: object, bounds: nl.NkiTensor) -> nl.NkiTensor:
    _, run, _, tokens = diagonals.shape
    spread = bounds.expand_dim(1).broadcast(1, run).expand_dim(3).broadcast(3, tokens)
    result = new_tile(diagonals.shape, nl.uint8)
    nisa.tensor_tensor(dst=result, data1=diagonals, data2=spread, op=op)
    return result


def _load_numbers(row: nl.NkiTensor) -> nl.NkiTensor:
    tile = new_tile((TILE, row.shape[1]))
    broadcast_row(tile, row)
    return tile


def _as_integers(tile: nl.NkiTensor, dtype: str) -> nl.NkiTensor:
    integers = new_tile(tile.shape, dtype)
    copy_tile(integers, tile)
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
    estimate = new_tile(tile.shape, nl.int32)
    nisa.tensor_scalar(
        dst=estimate, data=tile, op0=nl.add, operand0=0.5, op1=nl.multiply, operand1=1.0 / divisor
    )
    quotient = new_tile(tile.shape)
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
