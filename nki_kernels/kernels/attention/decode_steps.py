"""A step of decode, the keys that its tokens see, and the steps of a batch of like lengths."""

from __future__ import annotations

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..pieces import Piece
from ..spans import TILE, Span, span
from ..tiles import copy_tile, core_share, load_tile, new_tile
from .cache import Places, Rows
from .decode_schedule import QueryBlock, key_pieces, query_blocks
from .indices import clamp, combined, floor_divide, load_numbers, mapped
from .records import DecodeLaunch
from .scores import fill_where_zero


class Lengths:
    """From rows of int32 in HBM. Each sequence has the keys from its start up to its length.

    `extent` has two numbers: the key that slot 0 holds, and how many sequences are not padding.
    """

    def __init__(
        self, lengths: nl.NkiTensor, starts: nl.NkiTensor | None, extent: nl.NkiTensor | None
    ) -> None:
        self.lengths, self.starts = lengths, starts
        self.extent: nl.NkiTensor = None if extent is None else load_numbers(extent)

    def in_slots(self, as_columns: bool) -> tuple[nl.NkiTensor, nl.NkiTensor | None]:
        """Lengths and starts as tiles of (batch, 1), or else of (128, batch)."""

        def load(row: nl.NkiTensor) -> nl.NkiTensor:
            column = row.reshape((row.size, 1))
            keys = load_tile(column, nl.float32) if as_columns else load_numbers(row)
            if self.extent is None:
                return keys
            return mapped(keys, nl.subtract, self.extent[0 : keys.shape[0], 0:1])

        return load(self.lengths), None if self.starts is None else load(self.starts)


def first_read(
    stop: nl.NkiTensor, start: nl.NkiTensor | None, most: int, launch: DecodeLaunch
) -> nl.NkiTensor:
    """The first slot that some token sees, up to `most`. In pages, that of its run."""
    first = mapped(stop, nl.subtract, launch.tokens + launch.left) if launch.left >= 0 else None
    if start is not None:
        first = start if first is None else combined(first, nl.maximum, start)
    if first is None:
        return mapped(stop, nl.multiply, 0)
    grain = launch.plan.run if launch.cache.entries else 1
    first = floor_divide(clamp(first, most), grain)
    return mapped(first, nl.multiply, grain) if grain > 1 else first


class KeyRanges:
    """For each of some sequences, or of some pieces of them: the keys that each token sees.

    Those are from `first` to `last`, tiles of (128, columns, tokens) that count from the column's
    `origin`. An absent origin is slot 0, and an absent `first` hides nothing.
    """

    def __init__(
        self,
        stop: nl.NkiTensor,
        start: nl.NkiTensor | None,
        origin: nl.NkiTensor | None,
        launch: DecodeLaunch,
    ) -> None:
        self.origin, tokens = origin, launch.tokens
        self.first: nl.NkiTensor = None

        def by_token(slots: nl.NkiTensor) -> nl.NkiTensor:
            slots = slots if origin is None else combined(slots, nl.subtract, origin)
            return slots.expand_dim(2).broadcast(2, tokens)

        behind = new_tile((TILE, stop.shape[1], tokens))
        nisa.iota(dst=behind, pattern=[[0, stop.shape[1]], [-1, tokens]], offset=tokens)
        self.last = combined(by_token(stop), nl.subtract, behind)
        if launch.left >= 0:
            self.first = mapped(self.last, nl.subtract, launch.left)
        if start is not None:
            starts = by_token(start)
            self.first = starts if self.first is None else combined(self.first, nl.maximum, starts)


@dataclass(eq=False)
class State:
    """Of the online softmax of a block of queries."""

    neg_max: nl.NkiTensor = None  # (queries, 1)
    sums: nl.NkiTensor = None  # (queries, v_dim + 1): out, and then row_sum


@dataclass(eq=False, kw_only=True)
class Step(State):
    """A block of queries against a piece of its keys, and what its stages leave for each other."""

    queries: QueryBlock
    keys: Piece
    ranges: KeyRanges
    columns: Span  # its own of `ranges`
    previous: State | None = None
    swaps: bool = False  # Whether the cores swap their states after it.
    stores: bool = False  # Whether this core stores the queries' result after it.

    # Only on a walk, where `queries` counts from the start of a sequence that is data:
    sequence: nl.NkiTensor = None  # (128, 1)
    source: nl.NkiTensor = None  # (1, 1) int32: the same
    target: nl.NkiTensor = None  # the same if the step ends that sequence, and else negative
    continues: nl.NkiTensor = None  # (128, 1) uint8: 0 if the step begins it
    carried: State | None = None  # where its state waits for the next turn

    first_keys: nl.NkiTensor = None  # (partitions, 1): where each one's run begins, from the origin
    places: Places = None  # type: ignore[assignment]
    rows: tuple[Rows, Rows] = None  # type: ignore[assignment]
    mask_rows: Rows | None = None
    k: nl.NkiTensor = None  # (partitions, key heads, run, dim), unless the DMA has transposed it
    v: nl.NkiTensor = None
    kept: nl.NkiTensor = None  # uint8 (partitions, sequences, run, 1): the caller's mask
    seen: nl.NkiTensor = None  # uint8 (partitions, run, sequences, tokens): 1 if a token sees a key
    seen_by_any: nl.NkiTensor = None
    pack: int = 1  # keys of a partition that one matmul takes
    q: nl.NkiTensor = None
    q_t: list[nl.NkiTensor] = None  # type: ignore[assignment]
    k_t: list[nl.NkiTensor] = None  # type: ignore[assignment]
    sinks: nl.NkiTensor = None
    scores: nl.NkiTensor = None
    maxima: nl.NkiTensor = None  # (partitions, queries)
    old_neg_max: nl.NkiTensor = None
    p: nl.NkiTensor = None
    p_sums: nl.NkiTensor = None
    pv_t: nl.NkiTensor = None  # a (dims, queries) tile for each 128 of V's dim
    theirs: nl.NkiTensor = None  # the other core's sums, and then its neg_max

    @property
    def heads(self) -> Span:
        """The key heads of each of its sequences."""
        kv_heads, sequences = self.queries.kv_heads, self.queries.sequences
        start = kv_heads.start - sequences.start * self.queries.heads_a_sequence
        return span(start, start + kv_heads.size // sequences.size)

    def rows_of(self, hbm: nl.NkiTensor, sequence: nl.NkiTensor | None) -> nl.NkiTensor:
        """Its queries' part of a tensor of (batch, rows, columns)."""
        rows, columns = self.queries.rows, hbm.shape[2]
        pattern = [[columns, rows.size], [1, columns]]
        return hbm.ap(pattern, offset=rows.start * columns, scalar_offset=sequence)

    def inherited(self, state: nl.NkiTensor, blank: float) -> nl.NkiTensor:
        """A part of the previous step's state, or `blank` if that was another sequence's."""
        if self.continues is None:
            return state
        (rows, columns), own = state.shape, new_tile(state.shape)
        copy_tile(own, state)
        fill_where_zero(own, self.continues[0:rows].broadcast(1, columns), blank)
        return own

    def hand_over(self) -> None:
        """Give its state to the next turn, or to the other core, if either waits for it."""
        if self.carried:
            copy_tile(self.carried.neg_max, self.neg_max)
            copy_tile(self.carried.sums, self.sums)
        if self.swaps:
            (rows, columns), other = self.sums.shape, 1 - nl.program_id(0)
            ours, self.theirs = new_tile((rows, columns + 1)), new_tile((rows, columns + 1))
            copy_tile(ours[:, 0:columns], self.sums)
            copy_tile(ours[:, columns:], self.neg_max)
            nisa.sendrecv(ours, self.theirs, send_to_rank=other, recv_from_rank=other, pipe_id=0)


def even_steps(lengths: Lengths, rows: int, launch: DecodeLaunch) -> list[Step]:
    """Steps over `plan.keys` slots of every sequence, from slot 0 or from its first visible key.

    The cores divide the blocks of queries, or else the keys, and then store in turns.
    """
    (stop, start), plan, origin = lengths.in_slots(as_columns=False), launch.plan, None
    if launch.sliding:
        origin = first_read(stop, start, launch.cache.capacity - plan.keys, launch)
    ranges = KeyRanges(stop, start, origin, launch)
    blocks = list(query_blocks(stop.shape[1], rows, launch))
    cores, core = (nl.num_programs(0), nl.program_id(0)) if plan.splits > 1 else (1, 0)
    pieces = list(key_pieces(plan, launch.cache.entries > 0, cores, core))
    steps: list[Step] = []
    for index, block in enumerate(blocks if cores > 1 else blocks[core_share(len(blocks)).slice]):
        for piece in pieces:
            step = Step(queries=block, keys=piece, ranges=ranges, columns=block.sequences)
            step.previous = None if piece is pieces[0] else steps[-1]
            steps.append(step)
        steps[-1].swaps, steps[-1].stores = cores > 1, index % cores == core
    return steps
