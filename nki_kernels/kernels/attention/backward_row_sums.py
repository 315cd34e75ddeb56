"""The renormalizing pass, which recovers what the rounding of `lse` and `out` has lost of a row.

With p = exp(scores - lse), it finds each row's sum(p) and sum(p * d_out . v). The backward kernel
makes the same p and divides it by the first, and takes their ratio as delta. That matters in
float32, and at scores so large that lse has no bits left for the log of the sum.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki
import nki.isa as nisa
import nki.language as nl

from ..pipeline import run_pipeline
from ..spans import spans
from ..tiles import copy_tile, new_tile, store_stack
from ..tiles.softmax import exp_with_sum
from .backward_blocks import BackwardInputs, Queries, new_rows, repeated, zeroed
from .backward_schedule import BackwardStep, Schedule
from .backward_scores import ScoreStages
from .records import BackwardLaunch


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
    hbm = BackwardInputs(lse, q, k, v, d_out=d_out, bias=bias, mask=mask, q_ids=q_ids, k_ids=k_ids)
    hbm.code_tables = () if v is None or signs is None else (signs, q_codes, k_codes)
    sums = nl.ndarray((*q.shape[:3], 1 if v is None else 2), dtype=nl.float32, buffer=nl.shared_hbm)
    schedule = Schedule(q.shape, k.shape, launch)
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
    return sums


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
