"""The exact path's buffers in SBUF, and the transfers to and from them."""

from __future__ import annotations

import itertools
from dataclasses import replace

import nki.isa as nisa
import nki.language as nl

from ..spans import TILE, ceil_div, span
from ..tiles import new_stack, new_tile, slot
from ..tiles.softmax import HIDDEN, LOWEST, row_statistics
from .exact_schedule import Step, even_spans
from .forward_options import Options
from .forward_tensors import Block, Tensors
from .scores import keep_triangle

# Finding lse takes six instructions, whatever their width, so it waits for many tiles.
LSE_TILES = 256
LSE_BLOCKS = 8


class Memory:
    def __init__(self, hbm: Tensors, steps: list[Step]) -> None:
        """Allocate rings in SBUF, none of whose sizes grows with a length, and start to load."""
        self.hbm, self.launch, self.group, launch = hbm, hbm.launch, hbm.group, hbm.launch
        self.q_blocks = [step.queries for step in steps if step.opens_queries]
        self.kv_blocks = [step.keys for step in steps if step.opens_keys]
        self.options, self.pieces = Options(hbm), itertools.count()
        self.has_data_options = hbm.key_masks > 0 or any(
            option is not None for option in (hbm.bias, hbm.mask, hbm.q_ids)
        )
        dtype, dim, v_dim = hbm.dtype, hbm.dim, hbm.v_dim
        heads, kv_heads = launch.head_block, ceil_div(launch.head_block, self.group)
        queries, keys, width, two = launch.query_block, launch.key_block, launch.step, range(2)
        # By block of queries. The states are (partitions, blocks, tiles), in alternating halves.
        self.q_t = [new_stack(heads, dim, queries, dtype) for _ in two]
        self.outputs = [new_stack(heads, queries, v_dim, launch.out_dtype) for _ in two]
        self.unfinished = new_stack(heads, queries, v_dim, nl.float32)
        tiles = heads * queries // TILE
        states = (TILE, 2 * max(min(LSE_TILES // tiles, LSE_BLOCKS), launch.lag + 1), tiles)
        self.neg_max, self.row_sum = new_tile(states), new_tile(states)
        # By block of keys.
        self.k_t = [new_stack(kv_heads, dim, keys, dtype) for _ in two]
        self.v = [new_stack(kv_heads, keys, v_dim, dtype) for _ in two]
        # By step.
        self.scores = [new_tile((TILE, width)) for _ in range(max(launch.lag - 1, 2))]
        self.p = [new_tile((TILE, width), dtype) for _ in range(launch.lag - 1)]
        self.p_t = [new_tile((TILE, width // TILE, TILE), dtype) for _ in range(launch.lag)]
        # 0 in the band and infinite off it, at its left and right edges.
        self.edges = [new_tile((TILE, 2 * TILE)), new_tile((TILE, TILE))]
        for edge, side, offset in zip(self.edges, (1, -1), (-TILE, 0), strict=True):
            nisa.memset(dst=edge, value=0.0, engine=nisa.engine.gpsimd)
            keep_triangle(edge, side, offset, HIDDEN if launch.scoring.scale > 0 else -HIDDEN)
        self._load_queries(self.q_blocks[0])
        self._load_keys(self.kv_blocks[0])

    def state(self, states: nl.NkiTensor, step: Step) -> nl.NkiTensor:
        """A step's (rows, strips) part of `neg_max` or `row_sum`."""
        tiles = slice(step.first, step.first + len(step.strips))
        return states[0 : step.rows, step.queries.index % states.shape[1], tiles]

    def prefetch(self, qk: Step | None, pv: Step | None) -> None:
        """A stage that starts on a block has freed a buffer, so the next block is loaded."""
        if qk and qk.opens_queries:
            self._start_softmax(qk.queries)
            if qk.queries is not self.q_blocks[-1]:
                self._load_queries(self.q_blocks[qk.queries.index + 1])
        if qk and qk.opens_keys and qk.keys is not self.kv_blocks[-1]:
            self._load_keys(self.kv_blocks[qk.keys.index + 1])
        if qk and qk.index == 0:
            self._load_values(qk.keys)
        if pv and pv.opens_keys and pv.keys is not self.kv_blocks[-1]:
            self._load_values(self.kv_blocks[pv.keys.index + 1])

    def store_results(self, block: Block) -> None:
        """Store a block's output, and the lse of a half of the states once its last has ended."""
        self.hbm.store_out(block, slot(self.outputs, block.index))
        half, form = self.neg_max.shape[1] // 2, self.launch.statistics
        done = span(block.index - block.index % half, block.index + 1)
        if form and (done.size == half or block is self.q_blocks[-1]):
            held = span(0, done.size).shifted(done.start % (2 * half)).slice
            lse = row_statistics(self.neg_max[:, held], self.row_sum[:, held], form)
            for index, each in enumerate(self.q_blocks[done.slice]):
                self.hbm.store_statistics(each, _by_head(lse[:, index], each).permute((0, 2, 1, 3)))

    def _load_queries(self, block: Block) -> None:
        self.hbm.load_queries(slot(self.q_t, block.index), block)

    def _load_keys(self, block: Block) -> None:
        # Nothing hides the first load, so it comes in parts, and work starts on the first.
        widest = self.launch.key_block if block.index else self.launch.piece
        for part in even_spans(span(0, block.tokens.size), widest):
            k_t = slot(self.k_t, block.index)[:, :, :, part.slice]
            self.hbm.load_keys(k_t, replace(block, tokens=part.shifted(block.tokens.start)))

    def _load_values(self, block: Block) -> None:
        self.hbm.load_values(slot(self.v, block.index), block)

    def _start_softmax(self, block: Block) -> None:
        """Give each row the state of one that has seen only its sink, or nothing."""
        place = block.index % self.neg_max.shape[1]
        neg_max, row_sum = self.neg_max[:, place], self.row_sum[:, place]
        nisa.memset(dst=neg_max, value=-LOWEST, engine=nisa.engine.gpsimd)
        nisa.memset(dst=row_sum, value=0.0, engine=nisa.engine.gpsimd)
        if self.hbm.sinks is not None:
            neg_max, row_sum = _by_head(neg_max, block), _by_head(row_sum, block)
            sinks = self.hbm.load_sinks(block).expand_dim(1).broadcast(1, neg_max.shape[1])
            nisa.tensor_scalar(neg_max, sinks, nl.maximum, LOWEST, op1=nl.multiply, operand1=-1.0)
            nisa.tensor_scalar(dst=row_sum, data=sinks, op0=nl.greater_equal, operand0=LOWEST)


def _by_head(state: nl.NkiTensor, block: Block) -> nl.NkiTensor:
    """A column for each of a block's tiles, as (partitions, positions, heads)."""
    tiles = ceil_div(block.tokens.size, TILE)
    return state[:, 0 : tiles * block.heads.size].reshape_dim(1, (tiles, block.heads.size))
