"""Flash attention on a ragged batch: packed sequences, a paged cache, or padded rows.

The lengths are data, so one compiled kernel serves any batch of the same tensors' shapes:

    table = the batch, cut into entries and sorted into buckets    # by the host, or here
    for each bucket:
        for each turn that its entries need:                       # at run time
            dense attention on some entries and heads              # see forward.py
    for each bucket in which a row left the range:                 # usually none
        the same on the exact path

varlen_records.py says what these are. Iterations of a run-time loop don't overlap, so a turn is
long, and is pipelined within.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import nki
import nki.isa as nisa
import nki.language as nl

from ..spans import TILE, ceil_div
from ..tiles import copy_tile, load_tile, new_tile
from ..tiles.softmax import HIDDEN
from .cache_records import PoolLayout
from .exact import attend_exactly
from .forward import attend
from .forward_guard import Guard
from .forward_schedule import query_blocks
from .varlen_entries import Lengths
from .varlen_records import Turns, VarlenLaunch
from .varlen_rows import Rows, meet
from .varlen_table import build_table
from .varlen_tensors import Operands, Turn

Work: TypeAlias = Callable[[Turn], None]


@nki.jit
def varlen_kernel(
    q: nl.NkiTensor,
    k: nl.NkiTensor,
    v: nl.NkiTensor,
    table: nl.NkiTensor | None,
    counts: nl.NkiTensor | None,
    cu_seqlens_q: nl.NkiTensor | None,
    cu_seqlens_k: nl.NkiTensor | None,
    key_spans: nl.NkiTensor | None,
    query_offset: nl.NkiTensor | None,
    block_table: nl.NkiTensor | None,
    mask: nl.NkiTensor | None,
    q_ids: nl.NkiTensor | None,
    k_ids: nl.NkiTensor | None,
    sinks: nl.NkiTensor | None,
    k_scale: nl.NkiTensor | None,
    v_scale: nl.NkiTensor | None,
    head_numbers: nl.NkiTensor,
    signs: nl.NkiTensor | None,
    q_codes: nl.NkiTensor | None,
    k_codes: nl.NkiTensor | None,
    launch: VarlenLaunch,
) -> nl.NkiTensor | tuple[nl.NkiTensor, nl.NkiTensor]:
    """The output, and any lse, as rows. It takes a table and its counts, or else the lengths."""
    out = _new_result(launch, launch.out, launch.out_dtype)
    lse = _new_result(launch, launch.lse, nl.float32) if launch.lse else None
    codes = [Rows(*pair) for pair in zip((q_codes, k_codes), launch.codes, strict=False)]
    hbm = Operands(
        launch, Rows(q, launch.q), Rows(k, launch.k), Rows(v, launch.v), out, lse, block_table,
        mask, q_ids, k_ids, sinks, k_scale, v_scale, head_numbers, signs, codes,
    )  # fmt: skip
    if table is None:
        lengths = cu_seqlens_q, cu_seqlens_k, key_spans, query_offset, q_ids, k_ids
        table, counts = build_table(launch, Lengths(*lengths, block_table is not None))
    else:
        counts = load_tile(counts)
    _attend_buckets(hbm, table, counts)
    return out.hbm if lse is None else (out.hbm, lse.hbm)


def _attend_buckets(hbm: Operands, table: nl.NkiTensor, counts: nl.NkiTensor) -> None:
    buckets = hbm.launch.buckets

    def loop(index: int, turns: Turns, work: Work, first: int, count: int) -> None:
        """Over so many entries from the `first`. Both may be scalars."""
        parts = hbm.launch.heads // turns.heads

        def turn(number: int) -> None:
            entries = table[index][nl.ds(number // parts * turns.entries + first, turns.entries)]
            work(Turn(hbm, buckets[index], turns, entries, number % parts * turns.heads))

        nl.fori_loop(0, (count + (turns.entries - 1)) // turns.entries * parts, turn)

    def each_turn(index: int, turns: Turns, work: Work, rest: Turns | None = None) -> None:
        count = nisa.scalar_load(counts[:, nl.ds(index, 1)])
        whole = count // turns.entries * turns.entries if rest else count
        loop(index, turns, work, 0, whole)
        if rest:
            loop(index, rest, work, whole, count - whole)

    def once_more(index: int, turns: Turns) -> None:
        """These turns are shorter, so a core overwrites rows that the other stored."""
        meet([rows for rows in (hbm.out, hbm.lse) if rows])
        each_turn(index, turns, _attend_exactly)

    again = {index: bucket.again for index, bucket in enumerate(buckets) if bucket.again}
    for index, bucket in enumerate(buckets):
        if index not in again:
            work = _attend_exactly if bucket.keys else _store_empty_rows
            each_turn(index, bucket.usual, work, bucket.rest)
    if again:
        guard = Guard(len(again), max(bucket.keys for bucket in buckets))
        for part, index in enumerate(again):
            each_turn(
                index, buckets[index].usual, partial(_attend, guard, part), buckets[index].rest
            )
        guard.recompute([partial(once_more, index, turns) for index, turns in again.items()])


def _attend(guard: Guard, part: int, turn: Turn) -> None:
    blocks = query_blocks(turn)
    attend(turn, blocks, guard, dict.fromkeys(blocks, part))


def _attend_exactly(turn: Turn) -> None:
    attend_exactly(turn, query_blocks(turn))


def _store_empty_rows(turn: Turn) -> None:
    """Zeros, and an lse of -inf or of the sink."""
    for block in query_blocks(turn):
        heads, tiles = block.heads.size, ceil_div(block.tokens.size, TILE)
        zeros = new_tile((TILE, heads, 1, turn.v_dim), turn.hbm.launch.out_dtype)
        nisa.memset(dst=zeros, value=0.0, engine=nisa.engine.vector)
        turn.store(turn.hbm.out, block, zeros.broadcast(2, tiles))
        if turn.launch.statistics:
            lse = new_tile((TILE, heads, 1, 1))
            if turn.sinks is None:
                nisa.memset(dst=lse, value=HIDDEN, engine=nisa.engine.vector)
            else:
                copy_tile(lse[:, :, 0, 0], turn.load_sinks(block))
            turn.store_statistics(block, lse.broadcast(2, tiles))


def _new_result(launch: VarlenLaunch, layout: PoolLayout, dtype: str) -> Rows:
    shape = (layout.pages * layout.page_size * launch.heads, layout.dim)
    return Rows(nl.ndarray(shape, dtype=dtype, buffer=nl.shared_hbm), layout)
