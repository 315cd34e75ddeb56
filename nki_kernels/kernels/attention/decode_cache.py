"""Reading a step's keys and values from the cache, and finding which of them count."""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..spans import TILE, Span, span, spans
from ..tiles import itemsize, new_block, new_tile, transpose
from .cache import BlockTable, Pool, Rows, locate
from .decode_steps import Step
from .indices import combined, count_from, mapped
from .records import DecodeLaunch
from .scores import fill_where_zero


class Cache:
    """`mask` has a byte for each slot of each sequence, and is read as a cache of one head."""

    def __init__(
        self,
        k: nl.NkiTensor,
        v: nl.NkiTensor,
        table: nl.NkiTensor | None,
        mask: nl.NkiTensor | None,
        dtype: str,
        launch: DecodeLaunch,
    ) -> None:
        self.k, self.v, self.launch = Pool(k, launch.cache.k), Pool(v, launch.cache.v), launch
        self.table, self.dtype = BlockTable(table, launch.cache), None if launch.packs else dtype
        self.gathers = table is not None or launch.sliding or launch.turns is not None
        if mask is not None:
            assert launch.mask is not None
            self.mask, self.no_table = Pool(mask, launch.mask), BlockTable(None, launch.cache)

    def look_up_pages(self, step: Step) -> None:
        if not self.gathers:
            return
        (start, partitions, run), origin = step.keys, step.ranges.origin
        step.first_keys = keys = count_from(start, partitions, run)
        if origin is not None:
            keys = mapped(keys, nl.add, origin[0:partitions, step.columns.slice])
        sequences = step.queries.sequences if step.sequence is None else step.sequence[0:partitions]
        step.places = self.table.look_up(sequences, keys)
        if self.launch.mask:
            step.mask_rows = self.mask.locate(self.no_table.look_up(sequences, keys))

    def locate(self, step: Step) -> None:
        """An unused entry of the table may hold anything. A walk leaves out the unseen runs."""
        if not self.gathers:
            return
        if step.sequence is not None:
            _, partitions, run = step.keys
            first, last = (
                x[0:partitions, step.columns.start] for x in (step.ranges.first, step.ranges.last)
            )
            is_late = mapped(step.first_keys, nl.add, run, nl.greater, first[:, 0:1])
            newest = last[:, self.launch.tokens - 1 :]
            step.places.keep(
                mapped(step.first_keys, nl.less_equal, newest, nl.multiply, is_late, nl.uint8)
            )
        step.rows = locate(self.k, self.v, step.places, skips=step.sequence is not None)

    def load_keys(self, step: Step) -> None:
        """The planner has the DMA transpose them only from addresses that the compiler knows."""
        if self.launch.mask:
            step.kept = self._load(self.mask, step, step.mask_rows, span(0, 1), nl.uint8)
        if not self.launch.plan.dma_turns:
            step.k = self._load(self.k, step, step.rows and step.rows[0], step.heads, self.dtype)
            return
        (start, partitions, run), kv_heads = step.keys, step.queries.kv_heads
        k_t = new_block(TILE * kv_heads.size, partitions * run, self.k.hbm.dtype)[
            0 : self.k.layout.dim
        ]
        for index in range(kv_heads.size):
            sequence, head = divmod(kv_heads.start + index, self.launch.kv_heads)
            keys = self.k.view(sequence, span(head, head + 1), start, partitions * run, 1)
            transpose(k_t[:, index], keys[:, 0, 0], "dma")
        step.k = k_t.reshape_dim(2, (partitions, run)).permute((0, 1, 3, 2))

    def load_values(self, step: Step) -> None:
        step.v = self._load(self.v, step, step.rows and step.rows[1], step.heads, self.dtype)

    def find_seen(self, step: Step) -> None:
        if step.keys.slice.stop <= self.launch.all_seen:
            return
        (start, partitions, run), sequences = step.keys, step.columns.size
        keys = new_tile((partitions, run, sequences, self.launch.tokens))
        pattern = [[1, run], [0, sequences], [0, self.launch.tokens]]
        nisa.iota(dst=keys, pattern=pattern, offset=start, channel_multiplier=run)

        def compared(op: object, bounds: nl.NkiTensor) -> nl.NkiTensor:
            own = bounds[0:partitions, step.columns.slice].expand_dim(1).broadcast(1, run)
            return combined(keys, op, own, nl.uint8)

        step.seen = compared(nl.less_equal, step.ranges.last)
        others = (
            [] if step.ranges.first is None else [compared(nl.greater_equal, step.ranges.first)]
        )
        if step.kept is not None:
            others.append(step.kept.permute((0, 2, 1, 3)).broadcast(3, self.launch.tokens))
        for other in others:
            nisa.tensor_tensor(dst=step.seen, data1=step.seen, data2=other, op=nl.multiply)
        step.seen_by_any = step.seen
        if self.launch.tokens > 1:
            by_any = step.seen_by_any = new_tile((partitions, run, sequences, 1), nl.uint8)
            nisa.tensor_reduce(dst=by_any, op=nl.maximum, data=step.seen, axis=3, keepdims=True)

    def clear_unseen_keys(self, step: Step) -> None:
        """The zeros beside a pack's queries would spread their NaN, as would trn1's transposes."""
        if self.launch.packs or nisa.get_nc_version() < nisa.nc_version.gen3:
            _clear_unseen(step.k, step)

    def clear_unseen_values(self, step: Step) -> None:
        _clear_unseen(step.v, step)

    def _load(
        self, pool: Pool, step: Step, rows: Rows | None, heads: Span, dtype: str | None
    ) -> nl.NkiTensor:
        """(partitions, heads of all its sequences, run, dim)."""
        (start, partitions, run), sequences = step.keys, step.queries.sequences
        tile = pool.new_tile(partitions, sequences.size * heads.size, run, dtype)
        if not self.gathers and pool.layout.page_step == heads.size * pool.layout.head_step:
            pool.load_into(
                tile, sequences.start, span(heads.start, heads.start + tile.shape[1]), start
            )
            return tile
        for index, own in enumerate(spans(0, tile.shape[1], heads.size)):
            if rows:
                pool.gather_into(tile[:, own.slice], rows.column(index), heads)
            else:
                pool.load_into(tile[:, own.slice], sequences.start + index, heads, start)
        return tile


def _clear_unseen(tile: nl.NkiTensor, step: Step) -> None:
    """Zero the slots that no token sees: they may hold NaN, and 0 * NaN is NaN."""
    if step.seen is None:
        return
    in_words = tile.shape[3] * itemsize(tile.dtype) % 4 == 0
    words = tile.view(nl.float32) if in_words else tile  # fewer to pass over
    for sequence, heads in enumerate(spans(0, tile.shape[1], step.heads.size)):
        keep = step.seen_by_any[:, :, sequence, :].expand_dim(1).broadcast(1, heads.size)
        fill_where_zero(words[:, heads.slice], keep.broadcast(3, words.shape[3]), 0.0)
