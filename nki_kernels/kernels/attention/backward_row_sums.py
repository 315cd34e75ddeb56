"""The renormalizing pass, which recovers what the rounding of `lse` and `out` has lost of a row.

With p = exp(scores - lse), it finds each row's sum(p) and sum(p * d_out . v). The backward kernel
makes the same p and divides it by the first, and takes their ratio as delta. That matters in
float32, and at scores so large that lse has no bits left for the log of the sum.

A 16-bit call asks only for the first sum, for the sake of such scores. So unless some lse is large
the kernel skips its work and gives zeros, which the backward kernel doesn't divide by.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki
import nki.isa as nisa
import nki.language as nl

from ..branches import rarely
from ..layouts import heads_first
from ..pipeline import run_pipeline
from ..spans import TILE, spans
from ..tiles import copy_tile, load_tile, new_accumulator, new_tile, store_stack
from ..tiles.softmax import exp_with_sum
from .backward_blocks import BackwardInputs, Queries, flat_tiles, new_rows, repeated, zeroed
from .backward_records import BackwardLaunch
from .backward_schedule import BackwardStep, Schedule
from .backward_scores import ScoreStages

# Below this, the rounding of lse changes a weight by less than 2 ** -17.
LARGE_LSE = 256.0
FLOAT32_MAX = (2 - 2.0**-23) * 2.0**127


@nki.jit
def row_sums_kernel(
    q: nl.NkiTensor,
    k: nl.NkiTensor,
    v: nl.NkiTensor | None,
    lse: nl.NkiTensor,
    d_out: nl.NkiTensor | None,
    sinks: nl.NkiTensor | None,
    bias: nl.NkiTensor | None,
    mask: nl.NkiTensor | None,
    q_ids: nl.NkiTensor | None,
    k_ids: nl.NkiTensor | None,
    signs: nl.NkiTensor | None,
    q_codes: nl.NkiTensor | None,
    k_codes: nl.NkiTensor | None,
    launch: BackwardLaunch,
) -> nl.NkiTensor:
    """Float32 (batch, heads, queries, 2). Without `v` and `d_out`, only the first sum: (..., 1)."""
    d_out = heads_first(d_out, launch.out_by_token)
    hbm = BackwardInputs(lse, q, k, v, d_out=d_out, bias=bias, mask=mask, q_ids=q_ids, k_ids=k_ids)
    hbm.code_tables = () if v is None or signs is None else (signs, q_codes, k_codes)
    sums = nl.ndarray((*q.shape[:3], 1 if v is None else 2), dtype=nl.float32, buffer=nl.shared_hbm)
    if v is not None:
        _find_sums(hbm, sinks, sums, launch)
        return sums
    flag = _has_large_values(lse)
    _clear(sums)
    rarely(flag, lambda: _find_sums(hbm, sinks, sums, launch), "rows are renormalized")
    return sums


def _find_sums(
    hbm: BackwardInputs, sinks: nl.NkiTensor | None, sums: nl.NkiTensor, launch: BackwardLaunch
) -> None:
    schedule = Schedule(hbm.q.shape, hbm.k.shape, launch)
    stages = RowSumStages(hbm, launch, sinks=sinks, sums=sums)
    run_pipeline(
        schedule.steps,
        (-1, stages.load_bias_and_mask),
        (-1 - launch.stack, stages.load_blocks),
        (0, stages.add_step),
        (-1, stages.prepare_blocks),
    )
    for queries in schedule.queries:
        if not queries.sees.size:
            stages.store_sinks_alone(queries)


def _has_large_values(lse: nl.NkiTensor) -> nl.NkiTensor:
    """A flag for `rarely`. Each core reads every row, so they agree. An empty row doesn't count."""
    count_psum, ones = new_accumulator(1, 1), new_tile((TILE, 1))
    nisa.memset(dst=ones, value=1.0, engine=nisa.engine.gpsimd)
    for tile_hbm in flat_tiles(lse):
        size, is_large = load_tile(tile_hbm), new_tile(tile_hbm.shape)
        nisa.tensor_scalar(size, size, nl.abs, 0.0, engine=nisa.engine.vector)
        nisa.tensor_scalar(is_large, size, nl.greater_equal, LARGE_LSE)
        nisa.scalar_tensor_tensor(is_large, size, nl.less_equal, FLOAT32_MAX, nl.multiply, is_large)
        counts = new_tile((size.shape[0], 1))
        nisa.tensor_reduce(dst=counts, op=nl.add, data=is_large, axis=1)
        nisa.nc_matmul(dst=count_psum, stationary=ones[0 : size.shape[0], :], moving=counts)
    flag = new_tile((1, 1), nl.int32)
    nisa.tensor_scalar(dst=flag, data=count_psum, op0=nl.greater, operand0=0.0)
    return flag


def _clear(sums: nl.NkiTensor) -> None:
    for tile_hbm in flat_tiles(sums) if nl.program_id(0) == 0 else ():
        nisa.dma_copy(dst=tile_hbm, src=zeroed(new_tile(tile_hbm.shape)))
    if nl.num_programs(0) > 1:
        nisa.core_barrier(data=sums, cores=(0, 1))


@dataclass
class RowSumStages(ScoreStages):
    sinks: nl.NkiTensor = None
    sums: nl.NkiTensor = None

    def add_step(self, step: BackwardStep) -> None:
        queries, rows = step.queries, step.queries.rows
        if step.starts_dq:
            self._begin(queries, step.q_head)
        sums = queries.row_sums[:, step.q_head]
        terms = zeroed(new_tile(sums.shape))
        for strip in step.strips:
            p = self.scores(step, strip, self.mask(step, strip))
            term = terms[0 : strip.rows.size, strip.tile]
            exp_with_sum(p, p, strip.rows_of(rows.offset), term[:, 0:1], strip.rows_of(rows.gain))
            if self.hbm.v is not None:
                dp_psum = strip.product(queries.d_out_t, step.keys.v_t, self.hbm.d_out.shape[3])
                if self.drops:
                    self.drop(step, strip, p, p)
                nisa.scalar_tensor_tensor(p, dp_psum, nl.multiply, self.kept_gain, nl.multiply, p)
                nisa.tensor_reduce(dst=term[:, 1:2], op=nl.add, data=p, axis=1)
        nisa.tensor_tensor(dst=sums, data1=sums, data2=terms, op=nl.add)
        if step.closes_queries:
            store_stack(queries.of(self.sums), queries.row_sums)

    def store_sinks_alone(self, queries: Queries) -> None:
        """The sums of queries that see no key."""
        for head in spans(queries.heads.start, queries.heads.stop, 1):
            alone = Queries(head, queries.tokens, queries.sees)
            alone.load(BackwardInputs(self.hbm.lse))
            alone.prepare()
            self._begin(alone, 0)
            store_stack(alone.of(self.sums), alone.row_sums)

    def _begin(self, queries: Queries, q_head: int) -> None:
        """A head's sums begin with its sink's p, or 0."""
        if q_head == 0:
            shape = queries.heads.size, queries.tokens.size, self.sums.shape[3]
            queries.row_sums = zeroed(new_rows(*shape))
        if self.sinks is not None:
            head = (queries.heads.start + q_head) % self.sinks.shape[0]
            sink = repeated(self.sinks[head : head + 1].expand_dim(0), queries.row_sums.shape[0])
            p = queries.rows.exp_of_sink(sink)
            copy_tile(queries.row_sums[:, q_head, :, 0], p[:, q_head, :, 0])
