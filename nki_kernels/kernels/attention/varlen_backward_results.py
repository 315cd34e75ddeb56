"""dq, dk and dv of a ragged batch in HBM, and the stages that scatter them there."""

from __future__ import annotations

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..spans import TILE
from ..tiles import copy_tile, core_share, load_tile, new_stack, new_tile, transpose
from ..tiles.transposes import transpose_runs
from .backward_blocks import BackwardInputs, flat_tiles, in_hbm, zeroed
from .backward_results import by_rows
from .numbers import Numbers
from .varlen_backward_blocks import Gathered, RaggedStep, stack_by_token
from .varlen_backward_records import BackwardBucket, VarlenBackwardLaunch
from .varlen_backward_table import WorkTable, repeat
from .varlen_rows import Rows, meet

FLAT_COLUMNS = 4096
"""Of the tiles in which a whole tensor is zeroed or rounded."""


class RaggedGradients:
    """The results, and the float32 sums that wait in HBM.

    If every sequence is one entry of one block, entries store their dk and dv. Otherwise they all
    add theirs to sums, which are rounded at the end. Cores that share a key head each have sums.
    A result is zeroed first only if the entries leave some of its tokens out.
    """

    def __init__(
        self,
        hbm: BackwardInputs,
        table: WorkTable,
        launch: VarlenBackwardLaunch,
        group: int,
        cores: int,
    ) -> None:
        batch, dense = launch.batch, launch.buckets[0].launch
        self.dq = _like(hbm.q, dense.dq_dtype)
        self.dkv = [_like(hbm.k, dense.dk_dtype), _like(hbm.v, dense.dv_dtype)]
        self.dq_sums = _like(hbm.q) if launch.far else None
        self._copies = [[_like(each) for _ in range(cores)] for each in self.dkv]
        self._all_sums = [sums for copies in self._copies for sums in copies]
        self.dkv_sums = [copies[nl.program_id(0) % cores] for copies in self._copies]
        self.may_store = cores == 1 and all(each.launch.stack >= group for each in launch.buckets)
        self.adds = table.adding >= int(self.may_store)
        self.stores = 1 - self.adds
        _zero_if(table.queries < batch.rows * batch.queries, [self.dq])
        _zero_if((table.keys < batch.rows * batch.keys) * self.stores, self.dkv)
        _zero_if(self.adds, self._all_sums)

    def finish(self) -> tuple[nl.NkiTensor, ...]:
        repeat(self.adds, self._round_sums)
        return tuple(each.hbm for each in (self.dq, *self.dkv))

    def _round_sums(self) -> None:
        meet(self._all_sums)
        for result, copies in zip(self.dkv, self._copies, strict=True):
            for target, *terms in zip(*map(_my_tiles, (result, *copies)), strict=True):
                rounded = new_tile(target.shape, target.dtype)
                if len(terms) > 1:
                    nisa.tensor_tensor(rounded, *map(load_tile, terms), nl.add)
                else:
                    copy_tile(rounded, load_tile(terms[0]))
                nisa.dma_copy(dst=target, src=rounded)


@dataclass
class RaggedStores:
    """The stages for one bucket. Sums on chip are (dim, tokens) if it has `transposed_sums`."""

    hbm: RaggedGradients
    bucket: BackwardBucket
    is_far: bool

    def __post_init__(self) -> None:
        self.is_transposed = self.bucket.launch.transposed_sums
        self.is_wide = self.bucket.keys > self.bucket.launch.block

    def allocate_dq(self, step: RaggedStep) -> None:
        """A sum of one term is rounded at once."""
        if step.opens_queries:
            dtype = nl.float32 if self.is_wide else self.hbm.dq.hbm.dtype
            dq = self._new_sums(step.queries, self.hbm.dq, dtype)
            is_covered = len(step.strips) * TILE >= step.queries.tokens.size
            step.queries.dq = dq if is_covered else zeroed(dq)

    def store_dq(self, step: RaggedStep) -> None:
        """With what the far entries before it have left, for the next of them or for good."""
        if not step.closes_queries:
            return
        queries, sums = step.queries, self.hbm.dq_sums
        dq, is_transposed = queries.dq, self.is_transposed
        if sums and self.is_wide:
            dq, is_transposed = _as_in(sums, queries, dq, is_transposed), False
            queries.add(dq, sums, queries.entry.far > 0, to_hbm=False)
        target = sums if sums and self.is_far else self.hbm.dq
        queries.scatter(_as_in(target, queries, dq, is_transposed), target)

    def fetch_dkv(self, step: RaggedStep) -> None:
        """Each entry starts from nothing, since the DMA does the adding."""
        if step.starts_dkv and step.kv_head == 0:
            step.keys.dk, step.keys.dv = (self._new_sums(step.keys, x) for x in self.hbm.dkv)

    def store_dkv(self, step: RaggedStep) -> None:
        keys, hbm = step.keys, self.hbm
        if not step.ends_dkv or step.kv_head < keys.heads.size - 1:
            return
        for terms, sums, result in zip((keys.dk, keys.dv), hbm.dkv_sums, hbm.dkv, strict=True):
            terms = _as_in(sums, keys, terms, self.is_transposed)
            keys.add(terms, sums, hbm.adds, to_hbm=True)
            if hbm.may_store and not self.is_wide:
                keys.scatter(_as_in(result, keys, terms, False), result, hbm.stores)

    def _new_sums(self, block: Gathered, result: Rows, dtype: str = nl.float32) -> nl.NkiTensor:
        heads, tokens, dim = block.heads.size, block.tokens.size, result.layout.dim
        if self.is_transposed:
            return new_stack(heads, dim, tokens, dtype)
        return stack_by_token(heads, tokens, dim, dtype)


def _as_in(rows: Rows, block: Gathered, sums: nl.NkiTensor, is_transposed: bool) -> nl.NkiTensor:
    """A block's sums in the layout and the dtype of a tensor.

    The DMA is the busiest part of a turn, so the tensor engine transposes what stays float32.
    """
    heads, tokens, dim = shape = block.heads.size, block.tokens.size, rows.layout.dim
    if not (is_transposed and rows.hbm.dtype == nl.float32):
        return by_rows(sums, shape, rows.hbm.dtype, is_transposed)
    result = stack_by_token(heads, tokens, dim, nl.float32)
    for head in range(heads):
        for run in transpose_runs(result[:, head], sums[:, head], dim, tokens):
            transpose(*run, "tensor", "scalar", finite=True)
    return result


def _like(rows: Rows, dtype: str = nl.float32) -> Rows:
    return Rows(in_hbm(rows.hbm.shape, dtype), rows.layout)


def _my_tiles(rows: Rows) -> list[nl.NkiTensor]:
    tiles = list(flat_tiles(rows.hbm, FLAT_COLUMNS))
    return tiles[core_share(len(tiles)).slice]


def _zero_if(condition: Numbers, tensors: list[Rows]) -> None:
    def zero() -> None:
        for each in tensors:
            zeros = zeroed(new_tile((TILE, min(FLAT_COLUMNS, each.hbm.size)), each.hbm.dtype))
            for tile in _my_tiles(each):
                nisa.dma_copy(dst=tile, src=zeros[0 : tile.shape[0], 0 : tile.shape[1]])
        meet(tensors)

    repeat(condition, zero)
