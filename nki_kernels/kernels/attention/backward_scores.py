"""The stages that recompute a step's scores, for the backward kernel and the renormalizing pass.

Scores have queries on the partitions, so that lse and delta are per-partition operands.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki.language as nl

from ..spans import TILE
from ..tiles import broadcast_row, new_block, new_tile
from .backward_blocks import Operands, loaded
from .backward_schedule import Step, Strip
from .records import BackwardLaunch
from .scores import Mask, cap, make_scores, part_of


@dataclass
class ScoreStages:
    hbm: Operands
    launch: BackwardLaunch
    is_plain: bool = False
    """Whether scores are left without their factor, for exp to apply."""

    def load_blocks(self, step: Step) -> None:
        if step.starts_dkv and step.kv_head == 0:
            step.keys.load(self.hbm, self.launch.transpose_v)
        if step.opens_queries:
            step.queries.load(self.hbm)

    def prepare_blocks(self, step: Step) -> None:
        if step.starts_dkv and step.kv_head == 0:
            step.keys.prepare(self.hbm.mask is not None)
        if step.opens_queries:
            step.queries.prepare(self.launch.scoring.factor if self.is_plain else 1.0)

    def load_bias_and_mask(self, step: Step) -> None:
        tiles = self._load_strips(self.hbm.bias, step), self._load_strips(self.hbm.mask, step)
        for strip, bias, keep in zip(step.strips, *tiles, strict=True):
            strip.bias, strip.keep = bias, keep

    def scores(self, step: Step, strip: Strip, mask: Mask | None = None) -> nl.NkiTensor:
        scoring = self.launch.scoring
        products = strip.product(step.queries.q_t, step.keys.k_t, self.hbm.q.shape[3])
        strip.tanh = new_tile(products.shape) if scoring.is_capped else None
        if self.is_plain:
            return cap(strip.tanh, products, scoring) if scoring.is_capped else products
        scores = new_tile(products.shape)
        make_scores(scores, products, scoring, strip.bias, mask, tanh=strip.tanh)
        return scores

    def mask(self, step: Step, strip: Strip) -> Mask:
        queries = strip.rows.shifted(step.queries.tokens.start)
        mask = Mask(self.launch.band, queries, strip.keys, strip.keep)
        if self.hbm.q_ids is not None:
            query_ids = step.queries.ids[step.q_head][0 : queries.size, 0, strip.tile]
            key_ids = step.keys.ids[step.kv_head][0 : queries.size, 0 : strip.keys.size]
            mask.segment_ids = query_ids, key_ids
        return mask

    def _load_strips(self, source: nl.NkiTensor | None, step: Step) -> list[nl.NkiTensor]:
        """A step's part of a bias or mask, loaded at once, as a tile for each strip."""
        if source is None:
            return [None] * len(step.strips)
        queries, has_rows, has_keys = step.queries, source.shape[2] > 1, source.shape[3] > 1
        batch, head = divmod(queries.heads.start + step.q_head, self.hbm.q.shape[1])
        part = part_of(source, batch, head, queries.tokens, step.strips[0].keys)
        if has_rows:
            block = loaded(part.expand_dim(0))[:, 0]
        else:
            block = new_block(min(TILE, queries.tokens.size), part.shape[1], part.dtype)
            broadcast_row(block[:, 0], part)
        tiles = []
        for strip in step.strips:
            tile, width = block[0 : strip.rows.size, strip.tile if has_rows else 0], strip.keys.size
            tiles.append(tile[:, 0:width] if has_keys else tile.broadcast(1, width))
        return tiles
