"""A *pair* is a token with one of its choices, numbered `token * top_k + slot`.

A counting sort lists the pairs by expert. Each partition of each core takes a run of them:

    count each run's pairs by expert
    sum the counts of the experts, cores and partitions before: where each run's pairs go
    for each place in the runs:     scatter the pair there, after the run's earlier ones

Nothing depends on timing, so the order is the same every time.
"""

from __future__ import annotations

import nki.isa as nisa
import nki.language as nl

from ..grouped.groups import Groups, combined, computed, integers, quotients
from ..grouped.rows import gather, scatter
from ..grouped.table import GroupBlock
from ..tiles import (
    BANK,
    TILE,
    Span,
    broadcast_row,
    ceil_div,
    copy_tile,
    core_share,
    new_accumulator,
    new_tile,
    spans,
    swap_tiles,
)
from .choices import filled, gathered, numbered

PAIR, TOKEN, WEIGHT = range(3)
"""The fields of an entry of the sorted list. The last is the bits of a float32."""
SCATTERED_TOGETHER = 4
"""The places whose rows are worked out at once."""


class HeldExperts:
    """The `count` experts whose weights are here. `ids` has theirs, (1, count), unless from 0."""

    def __init__(self, count: int, ids: nl.NkiTensor | None) -> None:
        self.count, self.first = count, None
        if ids is not None:
            first = new_tile((TILE, 1), nl.int32)
            broadcast_row(first, ids[:, 0:1])
            self.first = computed(first, nl.add, 0)

    def places(self, ids: nl.NkiTensor) -> nl.NkiTensor:
        """Where a tile's experts are in the weights. Those that are not held get `count`."""
        if self.first is not None:
            ids = computed(ids, nl.subtract, self.first[0 : ids.shape[0]])
        below = computed(ids, nl.less, 0, nl.multiply, self.count)
        nisa.scalar_tensor_tensor(below, ids, nl.minimum, self.count, nl.maximum, below)
        return below


class SortedPairs:
    """`groups` says which rows of the sorted list each expert has. Skipped pairs come last."""

    def __init__(
        self, ids: nl.NkiTensor, held: HeldExperts, weights: nl.NkiTensor | None = None
    ) -> None:
        """`ids` is (tokens, top_k) in HBM. Any `weights` go along with their pairs."""
        self.count = ids.shape[0] * ids.shape[1]
        self.entries = nl.ndarray((self.count, 3), dtype=nl.uint32, buffer=nl.shared_hbm)
        self._looked_up: dict[int, tuple[nl.NkiTensor, nl.NkiTensor]] = {}
        own = core_share(self.count)
        run = max(1, ceil_div(own.size, TILE))
        numbers = pair_numbers(own.start, TILE, run)
        experts = held.places(_in_runs(ids, own, run, nl.int32))
        # What fills up the runs comes after even the skipped pairs, and so out of bounds.
        filling = computed(numbers, nl.greater_equal, own.stop, nl.multiply, held.count + 1)
        experts = combined(experts, nl.maximum, filling)
        before, sizes = _sums(_counts(experts, held.count + 2))
        everyone = Groups(sizes, self.count)
        self.groups = everyone.first(held.count)
        entries = _entries(numbers, ids.shape[1])
        if weights is not None:
            copy_tile(
                entries.view(nl.float32)[:, :, WEIGHT], _in_runs(weights, own, run, nl.float32)
            )
        self._scatter(entries, experts, combined(everyone.starts, nl.add, before))
        barrier(self.entries)

    def pairs(self, block: GroupBlock) -> nl.NkiTensor:
        """The `RowIds` of a matrix with a row for each pair."""
        return self._of_block(block)[:, :, PAIR]

    def tokens(self, block: GroupBlock) -> nl.NkiTensor:
        """The same, with a row for each token."""
        return self._of_block(block)[:, :, TOKEN]

    def weights(self, block: GroupBlock) -> nl.NkiTensor:
        """(128, tiles, 1): those of the block's rows."""
        return self._of_block(block).view(nl.float32)[:, :, WEIGHT:]

    def look_up(self, rows: nl.NkiTensor) -> nl.NkiTensor:
        """The entries in (128, tiles) rows of the list. Out of bounds stays out of bounds."""
        found = new_tile((*rows.shape, 3), nl.uint32)
        nisa.memset(dst=found, value=self.count, engine=nisa.engine.gpsimd)
        gather(found, self.entries, rows)
        return found

    def _of_block(self, block: GroupBlock) -> nl.NkiTensor:
        if self._looked_up.get(block.item, (None,))[0] is not block.row_ids:
            self._looked_up[block.item] = block.row_ids, self.look_up(block.row_ids)
        return self._looked_up[block.item][1]

    def _scatter(self, entries: nl.NkiTensor, experts: nl.NkiTensor, starts: nl.NkiTensor) -> None:
        """`starts` has the row of each run's first pair for each expert."""
        firsts, ranks = gathered(starts, integers(experts, nl.uint32)), new_tile(experts.shape)
        for some in spans(0, experts.shape[1], SCATTERED_TOGETHER):
            for place in range(some.start, some.stop):
                so_far, own = experts[:, 0 : place + 1], slice(place, place + 1)
                operands = so_far, nl.equal, experts[:, own], nl.add, ranks[:, own]
                nisa.tensor_scalar_reduce(new_tile(so_far.shape), *operands)
            rows = new_tile((TILE, some.size), nl.uint32)
            operands = ranks[:, some.slice], nl.subtract, 1, nl.add, firsts[:, some.slice]
            nisa.scalar_tensor_tensor(rows, *operands)
            scatter(self.entries, entries[:, some.slice], rows)


def barrier(shared: nl.NkiTensor) -> None:
    """Before either core reads what both have written."""
    if nl.num_programs(0) > 1:
        nisa.core_barrier(shared, (0, 1))


def pair_numbers(first: int, partitions: int, run: int) -> nl.NkiTensor:
    """A tile that counts from `first`, along each row and on into the next."""
    numbers = new_tile((partitions, run))
    nisa.iota(dst=numbers, pattern=[[1, run]], offset=first, channel_multiplier=run)
    return numbers


def _in_runs(by_pair: nl.NkiTensor, own: Span, run: int, dtype: str) -> nl.NkiTensor:
    runs, (whole, rest) = filled((TILE, run), 0, dtype), divmod(own.size, run)
    flat_hbm = by_pair.reshape((by_pair.shape[0] * by_pair.shape[1],))
    if whole:
        nisa.dma_copy(runs[0:whole], flat_hbm[own.start : own.stop - rest].reshape((whole, run)))
    if rest:
        last_hbm = flat_hbm[own.stop - rest : own.stop].reshape((1, rest))
        nisa.dma_copy(runs[whole : whole + 1, 0:rest], last_hbm)
    return runs


def _entries(pairs: nl.NkiTensor, top_k: int) -> nl.NkiTensor:
    entries = filled((*pairs.shape, 3), 0, nl.uint32)
    copy_tile(entries[:, :, PAIR], pairs)
    copy_tile(entries[:, :, TOKEN], quotients(pairs, top_k))
    return entries


def _counts(experts: nl.NkiTensor, count: int) -> nl.NkiTensor:
    """How often each row has each number. The vector engine marks them, and PSUM adds the marks."""
    counts, identity = new_tile((TILE, count)), new_tile((TILE, TILE), nl.bfloat16)
    nisa.tensor_scalar(identity, numbered(TILE, TILE), nl.equal, pair_numbers(0, TILE, 1))
    for some in spans(0, count, BANK):
        numbers = numbered(TILE, some.size, some.start).expand_dim(1)
        counts_psum = new_accumulator(TILE, some.size)
        for places in spans(0, experts.shape[1], 2 * BANK // some.size):
            marks = new_tile((TILE, places.size, some.size), nl.bfloat16)
            chosen = experts[:, places.slice].expand_dim(2).broadcast(2, some.size)
            nisa.tensor_tensor(marks, chosen, numbers.broadcast(1, places.size), nl.equal)
            for place in range(places.size):
                nisa.nc_matmul(dst=counts_psum, stationary=identity, moving=marks[:, place])
        copy_tile(counts[:, some.slice], counts_psum)
    return counts


def _sums(counts: nl.NkiTensor) -> tuple[nl.NkiTensor, nl.NkiTensor]:
    """Down the partitions of both cores: the sums before each partition, and those of all."""
    is_earlier = computed(numbered(TILE, TILE), nl.greater, pair_numbers(0, TILE, 1))
    before, total = (sum_down(counts, each) for each in (is_earlier, filled((TILE, TILE), 1.0)))
    if nl.num_programs(0) == 1:
        return before, total
    theirs, is_first = new_tile(total.shape), nl.program_id(0) == 0
    swap_tiles(theirs, total)
    return before if is_first else combined(before, nl.add, theirs), combined(total, nl.add, theirs)


def sum_down(counts: nl.NkiTensor, included: nl.NkiTensor) -> nl.NkiTensor:
    """In partition p, the sum of the rows of `counts` that column p of `included` marks."""
    sums = new_tile((included.shape[1], counts.shape[1]))
    for some in spans(0, counts.shape[1], BANK):
        sums_psum = new_accumulator(sums.shape[0], some.size)
        nisa.nc_matmul(dst=sums_psum, stationary=included, moving=counts[:, some.slice])
        copy_tile(sums[:, some.slice], sums_psum)
    return sums
