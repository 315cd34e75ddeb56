"""The three matmuls that turn a step's p and ds into gradients, in either of two layouts.

    dv += kept_gain * kept.T @ d_out      dk += scale * ds.T @ q      dq += scale * ds @ k

A matmul takes as long as its moving operand is wide. At head dims near 128 the scores move, and the
sums come out transposed. A narrow head would leave half of the array idle that way, and a wide
one's dk and dv would not fit PSUM, so there the scores stay and the head dim moves.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import groupby

import nki.isa as nisa
import nki.language as nl

from ..pipeline import Stage
from ..spans import BANK, TILE, Span, ceil_div, spans
from ..tiles import alternating, new_accumulator, transpose
from ..tiles.transposes import transpose_runs
from .backward_schedule import BackwardStep, Strip


@dataclass
class TransposedProducts:
    """Sums are (dim, tokens). dk and dv stay in PSUM while a block of keys meets its queries."""

    scale: float
    kept_gain: float

    def stages(self, find_p_and_ds: Callable) -> list[Stage | list[Stage]]:
        """The middle of the pipeline. dk and dv are found in turns with the next step's p."""
        return [
            [(0, find_p_and_ds), (1, self.multiply_dkv)],
            (0, self.transpose_ds),
            (1, self.add_dkv),
            (2, self.multiply_dq),
        ]

    def multiply_dkv(self, step: BackwardStep) -> Iterator[None]:
        queries, keys = step.queries, step.keys
        if step.starts_dkv:
            keys.dv_psum, keys.dk_psum = (
                [new_accumulator(dims.size, keys.tokens.size) for dims in _dims(stack, TILE)]
                for stack in (queries.d_out, queries.q)
            )
        products = (keys.dv_psum, queries.d_out, step.kept), (keys.dk_psum, queries.q, step.ds)
        for strip in step.strips:
            for sums_psum, stationary, moving in products:
                for sum_psum, dims in zip(sums_psum, _dims(stationary, TILE), strict=True):
                    nisa.nc_matmul(
                        dst=sum_psum[:, 0 : strip.keys.size],
                        stationary=strip.rows_of(stationary)[:, dims.slice],
                        moving=strip.of(moving),
                    )
            yield

    def add_dkv(self, step: BackwardStep) -> None:
        """After a block of keys has met its last queries, add what PSUM holds to its sums."""
        keys = step.keys
        terms = (keys.dv, keys.dv_psum, self.kept_gain), (keys.dk, keys.dk_psum, self.scale)
        for sums, sums_psum, factor in terms if step.ends_dkv else ():
            for tile, sum_psum in enumerate(sums_psum):
                target = sums[0 : sum_psum.shape[0], step.kv_head, tile]
                _add_scaled(target, sum_psum, factor, keys.is_first)

    def transpose_ds(self, step: BackwardStep) -> None:
        """dq sums over keys, so they must come to the partitions: by DMA, in one instruction.

        Where the band cuts a step, each strip's own instruction spares the hidden squares.
        """
        height, width = step.ds.shape[0], step.ds_t.shape[0]
        for _, alike in groupby(step.strips, lambda strip: ceil_div(strip.keys.size, TILE)):
            strips = list(alike)
            first, count, key_tiles = strips[-1].tile, len(strips), len(_key_tiles(strips[0]))
            source = step.ds[:, first : first + count, 0 : key_tiles * width]
            target = step.ds_t[:, 0:key_tiles, first * TILE : first * TILE + count * height]
            target = target.reshape_dim(2, (count, height)).permute((0, 2, 1, 3))
            source = source.reshape_dim(2, (key_tiles, width))
            transpose(target, source, "dma", alternating, finite=True)

    def multiply_dq(self, step: BackwardStep) -> None:
        """Each tile of keys meets the queries whose strips reach it."""
        k, dq = step.keys.k[:, step.kv_head], step.queries.dq[:, step.q_head]
        start, stop = step.strips[-1].rows.start, step.strips[0].rows.stop
        for dim_tile, dims in enumerate(_dims(k, TILE)):
            dq_psum = new_accumulator(dims.size, stop - start)
            for tile, keys in enumerate(_key_tiles(step.strips[0])):
                first = _reaching(step, keys)[-1].rows.start
                nisa.nc_matmul(
                    dst=dq_psum[:, first - start : stop - start],
                    stationary=k[0 : keys.size, tile, dims.slice],
                    moving=step.ds_t[0 : keys.size, tile, first:stop],
                )
            sums = dq[0 : dims.size, dim_tile, start:stop]
            _add_scaled(sums, dq_psum, self.scale, step.starts_dq)


@dataclass
class PlainProducts:
    """Sums are (tokens, dim), as the results are. Each tile of them leaves PSUM within its step."""

    scale: float
    kept_gain: float

    def stages(self, find_p_and_ds: Callable) -> list[Stage | list[Stage]]:
        """All take turns, a tile at a time, so that every engine has an even load."""
        return [
            [
                (0, find_p_and_ds),
                (1, self.multiply_dkv),
                (1, self.transpose_ds),
                (2, self.multiply_dq),
            ]
        ]

    def multiply_dkv(self, step: BackwardStep) -> Iterator[None]:
        queries, keys, is_first = step.queries, step.keys, step.keys.is_first and step.starts_dkv
        for tile, tokens in enumerate(_key_tiles(step.strips[0])):
            for sums, scores, rows, factor in (
                (keys.dv, step.kept, queries.d_out, self.kept_gain),
                (keys.dk, step.ds, queries.q, self.scale),
            ):
                pairs = [
                    (strip.of(scores)[:, tokens.slice], strip.rows_of(rows))
                    for strip in _reaching(step, tokens)
                ]
                _add_products(sums[0 : tokens.size, step.kv_head, tile], pairs, factor, is_first)
                yield

    def transpose_ds(self, step: BackwardStep) -> Iterator[None]:
        """dq sums over keys, so they must come to the partitions.

        The DMA does the wide strips. A narrow one costs the tensor engine less than its issue, and
        a step of one strip is over before a transfer is. A bias and its gradient leave neither the
        DMA nor the vector engine any time.
        """
        for strip in step.strips:
            is_wide = strip.keys.size > 3 * TILE and step.queries.tokens.size > TILE
            engine = "dma" if is_wide and step.dbias is None else "tensor"
            blocks = step.ds_t[:, :, strip.rows.slice], step.ds[:, strip.tile :]
            for index, run in enumerate(transpose_runs(*blocks, strip.rows.size, strip.keys.size)):
                copier = alternating(index) if step.dbias is None else "scalar"
                transpose(*run, engine, copier, finite=True)
            yield

    def multiply_dq(self, step: BackwardStep) -> Iterator[None]:
        k, dq = step.keys.k[:, step.kv_head], step.queries.dq
        for strip in step.strips:
            pairs = [
                (step.ds_t[0 : keys.size, tile, strip.rows.slice], k[0 : keys.size, tile])
                for tile, keys in enumerate(_key_tiles(strip))
            ]
            _add_products(strip.rows_of(dq), pairs, self.scale, step.starts_dq)
            yield


def _dims(tiles: nl.NkiTensor, most: int) -> list[Span]:
    """The head dim of a tile, block or stack, in parts."""
    return spans(0, tiles.shape[-1], most)


def _key_tiles(strip: Strip) -> list[Span]:
    return spans(0, strip.keys.size, TILE)


def _reaching(step: BackwardStep, keys: Span) -> list[Strip]:
    return [strip for strip in step.strips if strip.keys.size > keys.start]


def _add_products(sums: nl.NkiTensor, pairs: list, factor: float, is_first: bool) -> None:
    """sums += factor * the sum of stationary.T @ moving over `pairs`, a bank at a time."""
    for dims in _dims(sums, BANK):
        sum_psum = new_accumulator(sums.shape[0], dims.size)
        for stationary, moving in pairs:
            nisa.nc_matmul(dst=sum_psum, stationary=stationary, moving=moving[:, dims.slice])
        _add_scaled(sums[:, dims.slice], sum_psum, factor, is_first)


def _add_scaled(sums: nl.NkiTensor, term_psum: nl.NkiTensor, factor: float, is_first: bool) -> None:
    if is_first:
        nisa.activation(dst=sums, op=nl.copy, data=term_psum, scale=factor)
    else:
        nisa.scalar_tensor_tensor(
            dst=sums, data=term_psum, op0=nl.multiply, operand0=factor, op1=nl.add, operand1=sums
        )
