"""What the forward pass holds in SBUF. Each block is loaded while the one before it is at work."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import nki.isa as nisa
import nki.language as nl

from ..spans import TILE, ceil_div, round_up, spans
from ..tiles import new_stack, new_tile, occupied
from .forward_guard import HEADROOM_BITS, filled
from .forward_options import Options
from .forward_schedule import Step
from .forward_tensors import Block, Tensors
from .records import FIRST_LOAD, WATCHED_KEYS


class Queries(NamedTuple):
    """From `totals` on, they have a row on each partition, by head and then by tile."""

    q_t: nl.NkiTensor
    sinks: nl.NkiTensor | None
    totals: nl.NkiTensor
    """The weighted values, and then the row sum."""
    least: nl.NkiTensor
    """The least magnitude among those, for the guard."""
    out: nl.NkiTensor


class Memory:
    def __init__(self, hbm: Tensors, steps: list[Step]) -> None:
        self.hbm, self.launch = hbm, hbm.launch
        self.options = Options(hbm)
        self.headroom = filled((TILE, 1), HEADROOM_BITS * math.log(2))
        self._q_blocks = {step.queries.index: step.queries for step in steps}
        self._kv_blocks = {step.keys.index: step.keys for step in steps}
        self._brought_up: set[Block] = set()
        self._queries: list[Queries] = []
        self._keys: list[tuple[nl.NkiTensor, nl.NkiTensor]] = []

    def load_ahead(self, step: Step) -> None:
        """What a step that comes soon needs. Only the first finds its blocks missing."""
        if not self._queries:
            self._load_blocks(0, 0)
        self.options.prefetch(step)

    def load_next_blocks(self, step: Step) -> None:
        self._load_blocks(step.queries.index + 1, step.keys.index + 1)
        self.options.empty(step.queries)

    def _load_blocks(self, q_index: int, kv_index: int) -> None:
        if len(self._queries) == q_index < len(self._q_blocks):
            self._queries.append(self._load_queries(self._q_blocks[q_index]))
        if len(self._keys) == kv_index < len(self._kv_blocks):
            self._keys.append(self._load_keys(self._kv_blocks[kv_index]))

    def queries(self, block: Block) -> Queries:
        return self._queries[block.index]

    def q_t(self, step: Step) -> nl.NkiTensor:
        rows = step.rows.shifted(-step.queries.tokens.start)
        return self.queries(step.queries).q_t[:, step.head, 0, rows.slice]

    def k_t(self, step: Step) -> nl.NkiTensor:
        """From the step's first key on."""
        k_t, first = self._keys[step.keys.index][0], step.seen.start - step.keys.tokens.start
        return k_t[:, step.head // self.hbm.group, 0, first:]

    def v(self, step: Step) -> nl.NkiTensor:
        """The whole block, with its column of ones."""
        return self._keys[step.keys.index][1][:, step.head // self.hbm.group]

    def new_values(self, step: Step) -> Iterator[nl.NkiTensor]:
        """Those in and around a step that no earlier step has brought up, in short runs."""
        block, values = step.keys, self._keys[step.keys.index][1][:, :, :, 0 : self.hbm.v_dim]
        together = max(WATCHED_KEYS // round_up(block.tokens.size, TILE), 1)
        heads = spans(0, block.heads.size, together)[step.head // self.hbm.group // together]
        for keys in spans(block.tokens.start, block.tokens.stop, WATCHED_KEYS):
            run = Block(block.batch, heads.shifted(block.heads.start), keys, block.index)
            is_seen = keys.start < step.seen.stop and step.seen.start < keys.stop
            if is_seen and run not in self._brought_up:
                self._brought_up.add(run)
                yield from occupied(values[:, heads.slice, block.tiles_of(keys).slice], keys.size)

    def _load_queries(self, block: Block) -> Queries:
        hbm, heads, v_dim = self.hbm, block.heads.size, self.hbm.v_dim
        q_t, sinks = new_stack(heads, hbm.dim, block.tokens.size, hbm.dtype), None
        hbm.load_queries(q_t, block)
        if hbm.sinks is not None:
            sinks = hbm.load_sinks(block)
            nisa.activation(dst=sinks, op=nl.exp, data=sinks, bias=self.headroom)
        rows = (heads, ceil_div(block.tokens.size, TILE))
        totals, out = (
            new_tile((TILE, *rows, v_dim + 1)),
            new_tile((TILE, *rows, v_dim), self.launch.out_dtype),
        )
        if block.tokens.size % TILE:  # The rows that are missing must pass the guard.
            nisa.memset(dst=totals[:, :, rows[1] - 1], value=1.0, engine=nisa.engine.gpsimd)
        return Queries(q_t, sinks, totals, new_tile((TILE, *rows)), out)

    def _load_keys(self, block: Block) -> tuple[nl.NkiTensor, nl.NkiTensor]:
        hbm, heads, v_dim = self.hbm, block.heads.size, self.hbm.v_dim
        size, padded = block.tokens.size, round_up(block.tokens.size, TILE)
        k_t = new_stack(heads, hbm.dim, padded, hbm.dtype)
        v = new_stack(heads, padded, v_dim + 1, hbm.dtype)
        if size < padded:
            nisa.memset(dst=k_t[:, :, 0, size:padded], value=0.0, engine=nisa.engine.gpsimd)
        # Nothing hides the first load, so it comes in parts, and work starts on the first.
        for part in spans(0, size, size if block.index else FIRST_LOAD):
            keys = Block(block.batch, block.heads, part.shifted(block.tokens.start), block.index)
            values = v[:, :, block.tiles_of(keys.tokens).slice]
            hbm.load_masked(k_t[:, :, :, part.slice], values, keys)
        return k_t, v
