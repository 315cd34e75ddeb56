"""Flash attention, backward. With p = exp(scores - lse) and delta = sum(d_out * out):

    dv = p.T @ d_out          ds = p * (d_out @ v.T - delta)
    dk = scale * ds.T @ q     dq = scale * ds @ k

    for each few blocks of a key head's queries:    # they stay on chip, with dq in float32
        for each block of keys that they see:       # its dk and dv accumulate on chip
            for each of those blocks that sees it:  # a step
                p, ds, and their three products
            add dk and dv to their float32 sums, which wait in HBM for the next few blocks

A step is cut into strips of 128 queries. The nest is flattened into one list of steps, and the
kernel's table gives each stage a lag in steps, negative for those that run ahead: while one step's
p and ds are found, the step before makes dk and dv, and the one before that dq.

`backward_products.py` has those three matmuls. Every sum has one owner and one order, so the
results repeat bit for bit.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import nki
import nki.isa as nisa
import nki.language as nl

from ..layouts import heads_first
from ..pipeline import run_pipeline
from ..spans import TILE, round_up
from ..tiles import new_block, new_tile
from .backward_bias import BiasGradient
from .backward_blocks import BackwardInputs, zeroed
from .backward_products import PlainProducts, TransposedProducts
from .backward_records import BackwardLaunch
from .backward_results import GradientStores, Stores
from .backward_schedule import BackwardStep, Schedule, Strip
from .backward_scores import ScoreStages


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
    signs: nl.NkiTensor | None,
    q_codes: nl.NkiTensor | None,
    k_codes: nl.NkiTensor | None,
    launch: BackwardLaunch,
) -> tuple[nl.NkiTensor, ...]:
    """dq, dk and dv, and the parts of dbias if the launch gives it a dtype."""
    out, d_out = heads_first(out, launch.out_by_token), heads_first(d_out, launch.out_by_token)
    hbm = BackwardInputs(lse, q, k, v, out, d_out, d_lse, row_sums, bias, mask, q_ids, k_ids)
    hbm.code_tables = () if signs is None else (signs, q_codes, k_codes)
    schedule, gradients = Schedule(q.shape, k.shape, launch), GradientStores(hbm, launch)
    dbias = [BiasGradient(hbm, launch, schedule)] if launch.dbias_dtype else []
    # exp scales a plain score itself. Any other is made first, and rounded as the forward did.
    is_plain = bias is None and row_sums is None and lse.shape[3] == 1
    stages = BackwardStages(hbm, launch, is_plain)
    run_steps(schedule.steps, stages, gradients, *[each.add for each in dbias])
    return (*gradients.finish(schedule), *[each.finish() for each in dbias])


def run_steps(
    steps: list[BackwardStep], stages: BackwardStages, gradients: Stores, *with_ds: Callable
) -> None:
    launch = stages.launch
    layout = TransposedProducts if launch.transposed_sums else PlainProducts
    products = layout(launch.scoring.scale, stages.kept_gain)
    run_pipeline(
        steps,
        (3, gradients.store_dq),
        (2, gradients.store_dkv),
        (1, gradients.fetch_dkv),  # after the store, which may be of the very same keys
        (-1, stages.load_bias_and_mask),
        (-1 - launch.stack, stages.load_blocks),
        (-1, stages.allocate_ds),
        (0, gradients.allocate_dq),
        *products.stages(stages.find_p_and_ds),
        *[(0, stage) for stage in with_ds],
        (-stages.lead, stages.prepare_blocks),
    )


@dataclass
class BackwardStages(ScoreStages):
    """Without options, the scalar and vector engines each pass once over a score, from PSUM."""

    @property
    def lead(self) -> int:
        """The steps before its first that a block is prepared."""
        return 1

    def find_p_and_ds(self, step: BackwardStep) -> Iterator[None]:
        """p of each strip, and a strip behind it ds, so that neither engine waits for the other."""
        for strip, before in zip([*step.strips, None], [None, *step.strips], strict=True):
            if strip:
                scores, rows = self.scores(step, strip), step.queries.rows
                # p = exp(scale * products - lse). RowTerms says how these two guard huge scores.
                gain, offset = strip.rows_of(rows.gain), strip.rows_of(rows.offset)
                nisa.activation(strip.of(step.p), op=nl.exp, data=scores, scale=gain, bias=offset)
            if before:
                # Hidden scores aren't bounded by lse, so their p may have overflowed.
                self.mask(step, before).apply(before.of(step.p), 0.0)
                self.find_ds(step, before)
            yield

    def find_ds(self, step: BackwardStep, strip: Strip) -> None:
        """The scores' gradient, taken through any cap."""
        rows, p, ds = step.queries.rows, strip.of(step.p), strip.of(step.ds)
        if rows.inverse is not None:  # p is still to be divided by its row's sum
            inverse = strip.rows_of(rows.inverse)
            nisa.tensor_scalar(
                dst=p, data=p, op0=nl.multiply, operand0=inverse, op1=nl.minimum, operand1=1.0
            )
        d_scores = ds
        if strip.tanh is not None:
            d_scores = new_tile(ds.shape) if step.dbias is None else strip.of(step.dbias)
        self.find_d_scores(step, strip, d_scores)
        if strip.tanh is not None:
            _through_cap(ds, d_scores, strip.tanh)

    def find_d_scores(self, step: BackwardStep, strip: Strip, dst: nl.NkiTensor) -> None:
        """p * (dp - delta). If only some of p is kept, kept_gain * kept * dp - p * delta."""
        p, delta = strip.of(step.p), strip.rows_of(step.queries.rows.delta)
        if self.drops:
            self.drop(step, strip, p, kept := strip.of(step.kept))
        dp_psum = strip.product(step.queries.d_out_t, step.keys.v_t, step.queries.d_out.shape[3])
        if self.drops:
            term = new_tile(p.shape)
            nisa.scalar_tensor_tensor(term, dp_psum, nl.multiply, self.kept_gain, nl.multiply, kept)
            nisa.scalar_tensor_tensor(dst, p, nl.multiply, delta, nl.subtract, term, reverse1=True)
        else:
            nisa.scalar_tensor_tensor(dst, dp_psum, nl.subtract, delta, nl.multiply, p)

    def allocate_ds(self, step: BackwardStep) -> None:
        """ds may be transposed or stored whole. Without a cap it serves as dbias too."""
        dtype, dbias_dtype = step.queries.q.dtype, self.launch.dbias_dtype
        sizes = step.queries.tokens.size, step.keys.tokens.size
        height, width = (size if size < TILE else round_up(size, TILE) for size in sizes)
        step.p, step.ds_t = new_block(*sizes, dtype), new_block(width, height, dtype)
        step.kept = new_block(*sizes, dtype) if self.drops else step.p
        step.ds = new_block(height, width, dtype)
        if dbias_dtype or (self.launch.transposed_sums and sizes != (height, width)):
            _zero_outside(step.strips, step.ds)
        if dbias_dtype and not self.launch.scoring.is_capped:
            step.dbias = step.ds
        elif dbias_dtype:
            step.dbias = _zero_outside(step.strips, new_block(height, width, nl.float32))


def _through_cap(d_products: nl.NkiTensor, d_scores: nl.NkiTensor, tanh: nl.NkiTensor) -> None:
    """The gradient of the scaled products: (1 - tanh ** 2) * d_scores."""
    square = new_tile(tanh.shape)
    nisa.activation(dst=square, op=nl.square, data=tanh)
    nisa.scalar_tensor_tensor(
        d_products, square, nl.subtract, 1.0, nl.multiply, d_scores, reverse0=True
    )


def _zero_outside(strips: list[Strip], block: nl.NkiTensor) -> nl.NkiTensor:
    partitions, tiles, width = block.shape
    if len(strips) * strips[0].rows.size < partitions * tiles:
        return zeroed(block)
    for strip in strips:
        if strip.keys.size < width:
            zeroed(block[:, strip.tile, strip.keys.size : width])
    return block
