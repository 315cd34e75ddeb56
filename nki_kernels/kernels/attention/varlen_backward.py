"""Flash attention, backward, on a ragged batch. `backward.py` has the formula and the stages.

    table = the batch, cut into entries and sorted into buckets     # varlen_backward_entries.py
    for each chunk of queries that sees more keys than a bucket has:     # at run time
        for each of its far entries:                                     # at run time
            a turn, which leaves the chunk's dq in HBM as float32
    for each bucket:
        for each turn that its entries need:                             # at run time
            for each of its entries, and each few of this core's heads:  # gather their queries
                for each block of the entry's keys:                      # gather, later scatter
                    for each of those heads:                             # a step
    if keys had terms from several entries, round the float32 sums of dk and dv

The cores of a pair run the same entries for other heads, so their loops are always alike.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce
from operator import mul

import nki
import nki.language as nl

from ..spans import TILE, Span, ceil_div, span, spans
from ..tiles import copy_tile, core_share, new_block
from .backward import BackwardStages, run_steps
from .backward_blocks import BackwardInputs
from .backward_schedule import visit
from .numbers import Numbers, counted
from .varlen_backward_blocks import (
    Gathered,
    GatheredKeys,
    GatheredQueries,
    RaggedStep,
    rows_of,
)
from .varlen_backward_records import BackwardBucket, VarlenBackwardLaunch
from .varlen_backward_results import RaggedGradients, RaggedStores
from .varlen_backward_table import TurnPlaces, WorkTable
from .varlen_entries import Lengths
from .varlen_places import Tokens
from .varlen_rows import turned


@nki.jit
def varlen_backward_kernel(
    q: nl.NkiTensor,
    k: nl.NkiTensor,
    v: nl.NkiTensor,
    out: nl.NkiTensor,
    lse: nl.NkiTensor,
    d_out: nl.NkiTensor,
    d_lse: nl.NkiTensor | None,
    row_sums: nl.NkiTensor | None,
    cu_seqlens_q: nl.NkiTensor | None,
    cu_seqlens_k: nl.NkiTensor | None,
    key_spans: nl.NkiTensor | None,
    query_offset: nl.NkiTensor | None,
    mask: nl.NkiTensor | None,
    q_ids: nl.NkiTensor | None,
    k_ids: nl.NkiTensor | None,
    signs: nl.NkiTensor | None,
    q_codes: nl.NkiTensor | None,
    k_codes: nl.NkiTensor | None,
    launch: VarlenBackwardLaunch,
) -> tuple[nl.NkiTensor, ...]:
    """dq, dk and dv, as rows. The tensors up to `row_sums` have four axes."""
    named = {"q": q, "k": k, "v": v, "out": out, "d_out": d_out}
    named |= {"lse": lse, "d_lse": d_lse, "row_sums": row_sums}
    rows = {n: rows_of(x, n in launch.tokens_first) for n, x in named.items() if x is not None}
    hbm = BackwardInputs(
        **rows, mask=mask, code_tables=() if signs is None else (signs, None, None)
    )
    lengths = Lengths(cu_seqlens_q, cu_seqlens_k, key_spans, query_offset, q_ids, k_ids, False)
    heads = Heads(lse.shape[1], k.shape[2 if "k" in launch.tokens_first else 1])
    table = WorkTable(lengths, launch)
    gradients = RaggedGradients(hbm, table, launch, heads.group, heads.cores)
    is_plain = row_sums is None and lse.shape[3] == 1

    def turn(bucket: BackwardBucket, places: TurnPlaces) -> None:
        stages = RaggedStages(hbm, bucket.launch, is_plain)
        stages.ids, stages.codes = (q_ids, k_ids), (q_codes, k_codes)
        stages.window = (launch.batch.left, launch.batch.right) if bucket.masks_band else ()
        stores = RaggedStores(gradients, bucket, bucket is launch.far)
        run_steps(list(_steps(bucket, places, heads)), stages, stores)

    table.for_each_far(turn)
    table.for_each_near(turn)
    return gradients.finish()


class Heads:
    """This core's query heads: whole groups, unless there is only one, which `cores` then share."""

    def __init__(self, heads: int, kv_heads: int) -> None:
        self.group, self.cores = heads // kv_heads, nl.num_programs(0) if kv_heads == 1 else 1
        groups = core_share(kv_heads)
        whole = span(groups.start * self.group, groups.stop * self.group)
        self.mine = core_share(heads) if kv_heads == 1 else whole

    def stacks(self, most: int) -> list[Span]:
        """Each is some whole groups, or lies within one."""
        groups = spans(self.mine.start, self.mine.stop, max(most // self.group, 1) * self.group)
        return [stack for some in groups for stack in spans(some.start, some.stop, most)]


def _steps(bucket: BackwardBucket, places: TurnPlaces, heads: Heads) -> Iterator[RaggedStep]:
    """Blocks are cut from the frame's end, where the band's edge is."""
    launch, group, rows = bucket.launch, heads.group, span(0, bucket.queries)
    stops = reversed(range(bucket.keys, 0, -launch.block))
    blocks = [span(max(stop - launch.block, 0), stop) for stop in stops]
    for entry in range(bucket.entries):
        for stack in heads.stacks(launch.stack):
            own = Tokens(entry, rows, are_keys=False)
            queries = GatheredQueries(stack, rows, span(0, bucket.keys), places=places, own=own)
            kv_heads = span(stack.start // group, ceil_div(stack.stop, group))
            for block in blocks:
                own = Tokens(entry, block, are_keys=True)
                keys = GatheredKeys(kv_heads, block, True, False, places=places, own=own)
                for kv_head, some in enumerate(spans(0, stack.size, group), kv_heads.start):
                    seeing = [(queries, head) for head in range(some.start, some.stop)]
                    yield from visit(seeing, keys, kv_head, launch.band)


@dataclass
class RaggedStages(BackwardStages):
    """The masks that are data make one block for a block of keys, which all its heads use."""

    ids: tuple = ()
    codes: tuple = ()  # Each pair is the queries' and the keys'.
    window: tuple = ()
    """(left, right), if the bucket's own band doesn't stand for them."""

    @property
    def lead(self) -> int:
        """A whole stack is transposed on chip, which takes several steps."""
        return 1 + self.launch.stack // 4

    def query_codes(self, step: RaggedStep) -> list[nl.NkiTensor]:
        return self.dropout.signed(_codes(step.queries, self.codes[0]), step.queries.heads)

    def key_codes(self, step: RaggedStep) -> nl.NkiTensor:
        return _codes(step.keys, self.codes[1])

    def load_bias_and_mask(self, step: RaggedStep) -> None:
        queries, keys = step.queries, step.keys
        if step.starts_dkv and step.kv_head == 0 and (masks := self._masks(queries, keys)):
            keys.keep = new_block(queries.tokens.size, keys.tokens.size, nl.uint8)
            for tile, of_tile in enumerate(zip(*masks, strict=True)):
                copy_tile(keys.keep[:, tile], reduce(mul, of_tile).tile)
        for strip in step.strips if keys.keep is not None else ():
            strip.keep = strip.of(keys.keep)

    def _masks(self, queries: GatheredQueries, keys: GatheredKeys) -> list[Iterator[Numbers]]:
        """Each mask, as 1 or 0 for a tile of queries at a time."""
        masks: list[Iterator[Numbers]] = []
        if self.window:
            (left, right), entry = self.window, keys.entry
            first = keys.tokens.start - keys.places.bucket.keys
            places = counted((TILE, keys.tokens.size), 1, 0, first) + entry.frame_end
            own = (queries.places.unclamped(queries.own) + entry.shift).columns()
            if left is not None:
                masks.append(places >= key - left for key in own)
            if right is not None:
                masks.append(places <= key + right for key in own)
        if self.hbm.mask is not None:
            is_kept = Numbers(turned(keys.places.read(self.hbm.mask, keys.own)))
            masks.append(is_kept for _ in range(queries.tokens.size // TILE))
        if self.ids[0] is not None:
            key_ids = Numbers(turned(keys.places.read(self.ids[1], keys.own)))
            query_ids = Numbers(queries.places.read(self.ids[0], queries.own))
            masks.append(map(key_ids.equals, query_ids.columns()))
        return masks


def _codes(block: Gathered, table: nl.NkiTensor) -> nl.NkiTensor:
    """(terms, its tokens), from a table of (1, 1, tokens, terms)."""
    return block.transposed(block.gathered(rows_of(table), span(0, 1)))[:, 0, 0]
