"""Flash attention, backward. With p = exp(scores - lse) and delta = sum(d_out * out):

    dv = p.T @ d_out          ds = p * (d_out @ v.T - delta)
    dk = scale * ds.T @ q     dq = scale * ds @ k

    for each few blocks of a key head's queries:    # they stay on chip, with dq in float32
        for each block of keys that they see:       # its dk and dv gather in PSUM
            for each of those blocks that sees it:  # a step
                p, ds, and their three products
            add dk and dv to their float32 sums, which wait in HBM for the next few blocks

The nest is flattened into one list of steps, and the kernel's table staggers their stages: while
one step's p and ds are found, the step before makes dk and dv, and the one before that dq.

Gradients gather with the head dim on the partitions, as `_t` in a name says. Every sum has one
owner and one order, so the results repeat bit for bit.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import nki
import nki.isa as nisa
import nki.language as nl

from ..pipeline import run_pipeline
from ..spans import TILE, Span, ceil_div, round_up, spans
from ..tiles import (
    alternating,
    copy_tile,
    new_accumulator,
    new_block,
    new_stack,
    new_tile,
    transpose,
)
from .backward_blocks import Operands, zeroed
from .backward_results import Gradients
from .backward_schedule import Schedule, Step, Strip
from .backward_scores import ScoreStages
from .records import BackwardLaunch
from .scores import cap_backward


@nki.jit
def attention_backward_kernel(
    q: nl.NkiTensor,
    k: nl.NkiTensor,
    v: nl.NkiTensor,
    out: nl.NkiTensor,
    lse: nl.NkiTensor,
    d_out: nl.NkiTensor,
    d_lse: nl.NkiTensor | None,
    row_sums: nl.NkiTensor | None,
    bias: nl.NkiTensor | None,
    mask: nl.NkiTensor | None,
    q_ids: nl.NkiTensor | None,
    k_ids: nl.NkiTensor | None,
    launch: BackwardLaunch,
) -> tuple[nl.NkiTensor, ...]:
    """dq, dk and dv, and the parts of dbias if the launch gives it a dtype."""
    hbm = Operands(lse, q, k, v, out, d_out, d_lse, row_sums, bias, mask, q_ids, k_ids)
    schedule, gradients = Schedule(q.shape, k.shape, launch), Gradients(hbm, launch)
    gradients.clear_dbias(schedule.queries)
    # exp scales a plain score itself. Any other is made first, and rounded as the forward did.
    is_plain = bias is None and row_sums is None and lse.shape[3] == 1
    stages = Stages(hbm, launch, is_plain)
    run_pipeline(
        schedule.steps,
        (3, gradients.store_dq),
        (2, gradients.store_dkv),
        (1, gradients.fetch_dkv),  # after the store, which may be of the very same keys
        (-1, stages.load_bias_and_mask),
        (-1 - launch.stack, stages.load_blocks),
        (-1, stages.allocate_ds),
        (0, stages.allocate_dq),
        [(0, stages.find_p_and_ds), (1, stages.multiply_dkv)],
        (0, stages.transpose_ds),
        (1, stages.add_dkv),
        (2, stages.multiply_dq),
        (0, gradients.add_dbias),
        (-1, stages.prepare_blocks),
    )
    return gradients.finish(schedule.queries, schedule.unseen)


@dataclass
class Stages(ScoreStages):
    """Without options, the scalar and vector engines each pass once over a score, from PSUM."""

    def find_p_and_ds(self, step: Step) -> Iterator[None]:
        """p of each strip, and a strip behind it ds, so that neither engine waits for the other."""
        for strip, before in zip([*step.strips, None], [None, *step.strips], strict=True):
            if strip:
                scores, rows = self.scores(step, strip), step.queries.rows
                gain, offset = strip.rows_of(rows.gain), strip.rows_of(rows.offset)
                nisa.activation(strip.of(step.p), op=nl.exp, data=scores, scale=gain, bias=offset)
            if before:
                # Hidden scores aren't bounded by lse, so their p may have overflowed.
                self.mask(step, before).apply(before.of(step.p), 0.0)
                self.find_ds(step, before)
            yield

    def find_ds(self, step: Step, strip: Strip) -> None:
        """The scores' gradient is p * (d_out @ v.T - delta). ds is that, taken through any cap."""
        rows, p, ds = step.queries.rows, strip.of(step.p), strip.of(step.ds)
        if rows.inverse is not None:
            inverse = strip.rows_of(rows.inverse)
            nisa.tensor_scalar(
                dst=p, data=p, op0=nl.multiply, operand0=inverse, op1=nl.minimum, operand1=1.0
            )
        dp_psum = strip.product(step.queries.d_out_t, step.keys.v_t, self.hbm.d_out.shape[3])
        if step.dbias is not None:
            d_scores = strip.of(step.dbias)
        else:
            d_scores = ds if strip.tanh is None else new_tile(ds.shape)
        delta = strip.rows_of(rows.delta)
        nisa.scalar_tensor_tensor(
            dst=d_scores, data=dp_psum, op0=nl.subtract, operand0=delta, op1=nl.multiply, operand1=p
        )
        if strip.tanh is not None:
            cap_backward(ds, d_scores, strip.tanh)
        elif step.dbias is not None and step.dbias is not step.ds:
            copy_tile(ds, d_scores, "scalar")

    def multiply_dkv(self, step: Step) -> Iterator[None]:
        """dv.T += d_out.T @ p and dk.T += q.T @ ds in PSUM, a strip at a time."""
        queries, keys = step.queries, step.keys
        if step.starts_dkv:
            keys.dv_psum = _new_accumulators(queries.d_out.shape[3], keys.tokens.size)
            keys.dk_psum = _new_accumulators(queries.q.shape[3], keys.tokens.size)
        products = (keys.dv_psum, queries.d_out, step.p), (keys.dk_psum, queries.q, step.ds)
        for strip in step.strips:
            for sums_psum, stationary, moving in products:
                for sum_psum, dims in zip(sums_psum, _dims(stationary), strict=True):
                    nisa.nc_matmul(
                        dst=sum_psum[:, 0 : strip.keys.size],
                        stationary=strip.rows_of(stationary)[:, dims.slice],
                        moving=strip.of(moving),
                    )
            yield

    def add_dkv(self, step: Step) -> None:
        """After a block of keys has met its last queries, add what PSUM holds to its sums."""
        keys, scale = step.keys, self.launch.scoring.scale
        if step.ends_dkv:
            for sums, sums_psum, by in (
                (keys.dv_t, keys.dv_psum, 1.0),
                (keys.dk_t, keys.dk_psum, scale),
            ):
                for tile, sum_psum in enumerate(sums_psum):
                    _add_scaled(
                        sums[0 : sum_psum.shape[0], step.kv_head, tile], sum_psum, by, keys.is_first
                    )

    def transpose_ds(self, step: Step) -> None:
        """dq sums over keys, so they must come to the partitions: by DMA, in one instruction."""
        first, count = step.strips[-1].tile, len(step.strips)
        key_tiles = ceil_div(step.strips[0].keys.size, TILE)
        height, width = step.ds.shape[0], step.ds_t.shape[0]
        source = step.ds[:, first : first + count, 0 : key_tiles * width]
        target = step.ds_t[:, 0:key_tiles, first * TILE : first * TILE + count * height]
        target = target.reshape_dim(2, (count, height)).permute((0, 2, 1, 3))
        source = source.reshape_dim(2, (key_tiles, width))
        transpose(target, source, "dma", alternating, finite=True)

    def multiply_dq(self, step: Step) -> None:
        """dq.T += scale * k.T @ ds.T, each tile of keys with the queries whose strips reach it."""
        k, dq_t = step.keys.k[:, step.kv_head], step.queries.dq_t[:, step.q_head]
        start, stop = step.strips[-1].rows.start, step.strips[0].rows.stop
        for dim_tile, dims in enumerate(_dims(k)):
            dq_psum = new_accumulator(dims.size, stop - start)
            for tile, keys in enumerate(spans(0, step.strips[0].keys.size, TILE)):
                first = min(s.rows.start for s in step.strips if s.keys.size > keys.start)
                nisa.nc_matmul(
                    dst=dq_psum[:, first - start : stop - start],
                    stationary=k[0 : keys.size, tile, dims.slice],
                    moving=step.ds_t[0 : keys.size, tile, first:stop],
                )
            sums = dq_t[0 : dims.size, dim_tile, start:stop]
            _add_scaled(sums, dq_psum, self.launch.scoring.scale, step.starts_dq)

    def allocate_ds(self, step: Step) -> None:
        """ds is transposed in whole tiles. It serves as dbias too, if the two are the same."""
        dtype, dbias_dtype = self.hbm.q.dtype, self.launch.dbias_dtype
        sizes = step.queries.tokens.size, step.keys.tokens.size
        height, width = (size if size < TILE else round_up(size, TILE) for size in sizes)
        step.p, step.ds_t = new_block(*sizes, dtype), new_block(width, height, dtype)
        step.ds = _zero_outside(step.strips, new_block(height, width, dtype))
        if dbias_dtype == dtype and not self.launch.scoring.is_capped:
            step.dbias = step.ds
        elif dbias_dtype:
            step.dbias = _zero_outside(step.strips, new_block(height, width, nl.float32))

    def allocate_dq(self, step: Step) -> None:
        if step.opens_queries:
            queries, dtype = step.queries, self.launch.dq_dtype if step.ends_dq else nl.float32
            dq_t = new_stack(queries.heads.size, self.hbm.q.shape[3], queries.tokens.size, dtype)
            is_covered = len(step.strips) * TILE >= queries.tokens.size
            queries.dq_t = dq_t if is_covered else zeroed(dq_t)


def _dims(tiles: nl.NkiTensor) -> list[Span]:
    """The head dim of a block or stack, 128 at a time."""
    return spans(0, tiles.shape[-1], TILE)


def _new_accumulators(dim: int, keys: int) -> list[nl.NkiTensor]:
    return [new_accumulator(dims.size, keys) for dims in spans(0, dim, TILE)]


def _add_scaled(sums: nl.NkiTensor, term_psum: nl.NkiTensor, scale: float, is_first: bool) -> None:
    if is_first:
        nisa.activation(dst=sums, op=nl.copy, data=term_psum, scale=scale)
    else:
        nisa.scalar_tensor_tensor(
            dst=sums, data=term_psum, op0=nl.multiply, operand0=scale, op1=nl.add, operand1=sums
        )


def _zero_outside(strips: list[Strip], block: nl.NkiTensor) -> nl.NkiTensor:
    partitions, tiles, width = block.shape
    if len(strips) * strips[0].rows.size < partitions * tiles:
        return zeroed(block)
    for strip in strips:
        if strip.keys.size < width:
            zeroed(block[:, strip.tile, strip.keys.size : width])
    return block
