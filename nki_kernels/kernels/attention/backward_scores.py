"""The stages that recompute a step's scores, for the backward kernel and the renormalizing pass.

Scores have queries on the partitions, so that lse and delta are per-partition operands.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import nki.isa as nisa
import nki.language as nl

from ..spans import TILE
from ..tiles import broadcast_row, load_block, new_block, new_tile
from .backward_blocks import BackwardInputs, loaded
from .backward_records import BackwardLaunch
from .backward_schedule import BackwardStep, Strip
from .dropout import Dropout
from .scores import Mask, cap, in_own_segment, make_scores, part_of


@dataclass
class ScoreStages:
    hbm: BackwardInputs
    launch: BackwardLaunch
    is_plain: bool = False
    """Whether scores are left without their factor, for exp to apply."""
    latest: dict[str, tuple[tuple, nl.NkiTensor]] = field(default_factory=dict)
    """The block of the bias, and of the mask, that was loaded last, and where it lies."""

    def __post_init__(self) -> None:
        self.drops = bool(self.hbm.code_tables)
        if self.drops:
            self.dropout = Dropout(self.launch.scoring.dropout, *self.hbm.code_tables)
        self.kept_gain = self.dropout.gain if self.drops else 1.0
        """What a weight that is not dropped counts for."""

    def load_blocks(self, step: BackwardStep) -> None:
        if step.starts_dkv and step.kv_head == 0:
            step.keys.load(self.hbm, self.launch.transpose_v)
            if self.drops:
                step.keys.codes = self.key_codes(step)
        if step.opens_queries:
            step.queries.load(self.hbm)
            if self.drops:
                step.queries.codes = self.query_codes(step)

    def key_codes(self, step: BackwardStep) -> nl.NkiTensor:
        return self.dropout.key_codes(step.keys.tokens)

    def query_codes(self, step: BackwardStep) -> list[nl.NkiTensor]:
        return self.dropout.query_codes(step.queries.heads, step.queries.tokens)

    def prepare_blocks(self, step: BackwardStep) -> None:
        if step.starts_dkv and step.kv_head == 0:
            step.keys.prepare(self.hbm.mask is not None)
        if step.opens_queries:
            step.queries.prepare(self.launch.scoring.factor if self.is_plain else 1.0)

    def load_bias_and_mask(self, step: BackwardStep) -> None:
        tiles = self._load_strips("bias", step), self._load_strips("mask", step)
        for strip, bias, keep in zip(step.strips, *tiles, strict=True):
            strip.bias, strip.keep = bias, keep

    def scores(self, step: BackwardStep, strip: Strip, mask: Mask | None = None) -> nl.NkiTensor:
        scoring = self.launch.scoring
        products = strip.product(step.queries.q_t, step.keys.k_t, step.queries.q.shape[3])
        strip.tanh = new_tile(products.shape) if scoring.is_capped else None
        if self.is_plain:
            return cap(strip.tanh, products, scoring) if scoring.is_capped else products
        scores = new_tile(products.shape)
        make_scores(scores, products, scoring, strip.bias, mask, tanh=strip.tanh)
        return scores

    def mask(self, step: BackwardStep, strip: Strip) -> Mask:
        queries = strip.rows.shifted(step.queries.tokens.start)
        keep = strip.keep
        if self.hbm.q_ids is not None:
            query_ids = step.queries.ids[step.q_head][0 : queries.size, 0, strip.tile]
            key_ids = step.keys.ids[step.kv_head][0 : queries.size, 0 : strip.keys.size]
            keep = in_own_segment(query_ids, key_ids, keep)
        return Mask(self.launch.band, queries, strip.keys, keep)

    def drop(self, step: BackwardStep, strip: Strip, p: nl.NkiTensor, dst: nl.NkiTensor) -> None:
        """dst = p, with zeros for the weights that the forward pass dropped."""
        rows = step.queries.codes[step.q_head][:, strip.rows.slice]
        self.dropout.drop(dst, p, rows, step.keys.codes[:, 0 : strip.keys.size])

    def _load_strips(self, name: str, step: BackwardStep) -> list[nl.NkiTensor]:
        """A step's part of the bias or mask, as a tile for each strip. Heads may share a load."""
        if (source := getattr(self.hbm, name)) is None:
            return [None] * len(step.strips)
        queries, has_rows, has_keys = step.queries, source.shape[2] > 1, source.shape[3] > 1
        batch, head = divmod(queries.heads.start + step.q_head, self.hbm.q.shape[1])
        place = batch % source.shape[0], head % source.shape[1], queries.tokens, step.strips[0].keys
        latest_place, block = self.latest.get(name, ((), None))
        if place != latest_place:
            part = part_of(source, *place)
            if has_rows and has_keys and part.dtype == nl.float32:
                block = _loaded_by_strip(part, step.strips)
            elif has_rows:
                block = loaded(part.expand_dim(0))[:, 0]
            else:
                block = new_block(min(TILE, queries.tokens.size), part.shape[1], part.dtype)
                broadcast_row(block[:, 0], part)
            self.latest[name] = place, block
        tiles = []
        for strip in step.strips:
            tile, width = block[0 : strip.rows.size, strip.tile if has_rows else 0], strip.keys.size
            tiles.append(tile[:, 0:width] if has_keys else tile.broadcast(1, width))
        return tiles


def _loaded_by_strip(part_hbm: nl.NkiTensor, strips: list[Strip]) -> nl.NkiTensor:
    """Where the band cuts a step, the bytes that this spares are worth more instructions."""
    block = new_block(part_hbm.shape[0], part_hbm.shape[1], part_hbm.dtype)
    if strips[-1].keys == strips[0].keys:
        load_block(block, part_hbm)
    else:
        for strip in strips:
            nisa.dma_copy(dst=strip.of(block), src=part_hbm[strip.rows.slice, 0 : strip.keys.size])
    return block
