"""Attention of a few new tokens over a KV cache whose lengths are known only at run time.

    out = softmax(mask(scores of q @ k.T)) @ v

    for each block of queries:                    # the few that share some key heads
        for each piece of those heads' keys:      # a step of the online softmax
            scores, their maxima, p = exp(scores - row_max)
            (out, row_sum) = alpha * (out, row_sum) + (p @ v, sum of p)
        merge with the other core, if the two split the keys; divide by row_sum; store

Sequences of like lengths all take the same steps. In a ragged batch each takes as many as its keys
need, and a step learns at run time whose they are: see `decode_walk.py`.

A few queries would leave most partitions idle, so the keys lie there, each partition holding a
run of them, and scores are (partitions, run, queries). Only each query's maximum and its output
are transposed, to meet the online softmax, whose state has a query a partition.

The time goes into reading the cache, so the kernel's table of stages keeps the DMA busy two steps
ahead, and puts a step's work between most results and the engine that waits for them. A stage's
number there is its lag in steps, negative for ahead.
"""

from __future__ import annotations

import nki
import nki.isa as nisa
import nki.language as nl

from ..pipeline import run_pipeline
from ..spans import BANK, TILE, spans
from ..tiles import copy_tile, load_tile, new_accumulator, new_tile, softmax, transpose_to_psum
from .decode_cache import Cache
from .decode_products import load_queries, products, transposed_keys, transposed_queries
from .decode_results import Results
from .decode_steps import Lengths, Step, even_steps
from .decode_walk import Walk
from .indices import load_numbers
from .records import DecodeLaunch
from .scores import fill_where_zero, make_scores

# A swap between the cores queues behind the loads, which run several steps ahead.
SWAP_LAG = 13


@nki.jit
def decode_kernel(
    q: nl.NkiTensor,
    k_cache: nl.NkiTensor,
    v_cache: nl.NkiTensor,
    table: nl.NkiTensor | None,
    scales: nl.NkiTensor | None,
    lengths: nl.NkiTensor,
    starts: nl.NkiTensor | None,
    extent: nl.NkiTensor | None,
    mask: nl.NkiTensor | None,
    sinks: nl.NkiTensor | None,
    launch: DecodeLaunch,
) -> nl.NkiTensor | tuple[nl.NkiTensor, nl.NkiTensor]:
    """`q` and the results are (batch, rows, dim), with a row for each token of each head.

    `scales` is (2, kv_heads), for an fp8 cache. `Cache` and `Lengths` describe the others.
    """
    cache, results = Cache(k_cache, v_cache, table, mask, q.dtype, launch), Results(q, launch)
    stages = DecodeStages(q, scales, sinks, cache, launch)

    def run(steps: list[Step]) -> None:
        run_pipeline(
            steps,
            (-5, cache.look_up_pages),
            (-2, stages.load_keys),
            (1, cache.load_values),
            (-3, cache.locate),
            (-1, cache.find_seen),
            (3, stages.update_max),
            (0, stages.transpose),
            (2, stages.mask_and_find_maxima),
            (3, stages.subtract_max),
            (-1, cache.clear_unseen_keys),
            (5, stages.accumulate),
            (1, stages.find_scores),
            (4, stages.multiply_values),
            (3, stages.exp),
            (3, cache.clear_unseen_values),
            (SWAP_LAG if any(step.swaps for step in steps) else 6, results.finish),
        )

    batch = Lengths(lengths, starts, extent)
    if launch.turns is None:
        run(even_steps(batch, q.shape[1], launch))
    else:
        Walk(batch, q.shape[1], launch, has_sinks=sinks is not None).run(run, results)
    return (results.out, results.statistics) if launch.statistics else results.out


class DecodeStages:
    def __init__(
        self,
        q: nl.NkiTensor,
        scales: nl.NkiTensor | None,
        sinks: nl.NkiTensor | None,
        cache: Cache,
        launch: DecodeLaunch,
    ) -> None:
        self.q, self.sinks, self.cache, self.launch = q, sinks, cache, launch
        self.k_scales: nl.NkiTensor = None
        self.v_scales: nl.NkiTensor = None
        if scales is not None:
            both = load_numbers(scales.reshape((1, scales.size)))
            self.k_scales, self.v_scales = both[:, : launch.kv_heads], both[:, launch.kv_heads :]
        self.ones = new_tile((TILE, 1), q.dtype if launch.sums_by_matmul else nl.float32)
        nisa.memset(dst=self.ones, value=1.0)

    def load_keys(self, step: Step) -> None:
        self.cache.load_keys(step)
        load_queries(step, self.q, self.launch)
        if step.stores and self.sinks is not None:
            step.sinks = load_tile(self.sinks[step.queries.rows.slice, :], nl.float32)

    def transpose(self, step: Step) -> None:
        step.k_t, step.q_t = (
            transposed_keys(step, self.cache),
            transposed_queries(step, self.launch),
        )

    def find_scores(self, step: Step) -> None:
        """A head dim over 128, or of fp8, takes several rounds of matmuls, added up in SBUF."""
        k_t, q_t = step.k_t, step.q_t
        step.scores = new_tile((step.keys.partitions, step.keys.run, step.queries.rows.size))
        keys_a_bank = BANK // step.queries.rows.size // step.pack * step.pack
        for bank in spans(0, step.keys.run, keys_a_bank):
            scores = step.scores[:, bank.slice]
            total = products(q_t[0], k_t[0], bank)
            for queries, keys in zip(q_t[1:], k_t[1:], strict=True):
                if total is not scores:
                    copy_tile(scores, total, "scalar")
                more, total = products(queries, keys, bank), scores
                nisa.tensor_tensor(dst=scores, data1=scores, data2=more, op=nl.add)
            if self.k_scales is not None:
                total = self._times_k_scales(step, scores, total)
            make_scores(scores, total, self.launch.scoring)

    def mask_and_find_maxima(self, step: Step) -> None:
        if step.seen is not None:
            partitions, run, sequences, tokens = step.seen.shape
            heads = step.queries.rows.size // (sequences * tokens)
            keep = step.seen.flatten_dims(1, 2).expand_dim(2).broadcast(2, heads)
            scores = step.scores.reshape((partitions, run * sequences, heads, tokens))
            fill_where_zero(scores, keep, softmax.HIDDEN)
        maxima = step.maxima = new_tile((step.keys.partitions, step.queries.rows.size))
        nisa.tensor_reduce(dst=maxima, op=nl.maximum, data=step.scores.permute((0, 2, 1)), axis=2)
        nisa.tensor_scalar(dst=maxima, data=maxima, op0=nl.maximum, operand0=softmax.LOWEST)

    def update_max(self, step: Step) -> None:
        if step.previous:
            step.old_neg_max = step.inherited(step.previous.neg_max, -softmax.LOWEST)
        step.neg_max = softmax.update_max(transpose_to_psum(step.maxima), step.old_neg_max)

    def subtract_max(self, step: Step) -> None:
        """With many queries the vector engine is the busiest, and GpSimd subtracts the maximum."""
        neg_max = transpose_to_psum(step.neg_max.broadcast(1, step.keys.partitions))
        engine = nisa.engine.vector
        if self.launch.gpsimd_subtracts:
            neg_max, in_psum, engine = new_tile(neg_max.shape), neg_max, nisa.engine.gpsimd
            copy_tile(neg_max, in_psum, "scalar")
        spread = neg_max.expand_dim(1).broadcast(1, step.keys.run)
        nisa.tensor_tensor(step.scores, step.scores, spread, nl.add, engine=engine)

    def exp(self, step: Step) -> None:
        step.p = new_tile(step.scores.shape, self.q.dtype)
        nisa.activation(dst=step.p, op=nl.exp, data=step.scores)

    def multiply_values(self, step: Step) -> None:
        """(p @ v).T. With v stationary, the tensor engine takes half as long as with p."""
        rows, kv_heads, step.pv_t = step.queries.rows.size, step.queries.kv_heads, []
        if not self.launch.sums_by_matmul:
            step.p_sums = softmax.sum_rows(step.p.permute((0, 2, 1))).expand_dim(1)
        for dims in spans(0, step.v.shape[3], TILE):
            step.pv_t.append(new_tile((dims.size, rows)))
            for head, queries in enumerate(spans(0, rows, rows // kv_heads.size)):
                pv_psum, scale = new_accumulator(dims.size, queries.size), 1.0
                for key in range(step.keys.run):
                    v, p = step.v[:, head, key, dims.slice], step.p[:, key, queries.slice]
                    nisa.nc_matmul(dst=pv_psum, stationary=v, moving=p)
                if self.v_scales is not None:
                    own = (kv_heads.start + head) % self.launch.kv_heads
                    scale = self.v_scales[0 : dims.size, own : own + 1]
                nisa.activation(step.pv_t[-1][:, queries.slice], nl.copy, pv_psum, scale=scale)

    def accumulate(self, step: Step) -> None:
        """sums = alpha * sums + (p @ v, sum of p). After the last step the cores swap theirs."""
        previous, rows, v_dim = step.previous, step.queries.rows.size, step.v.shape[3]
        alpha = softmax.find_alpha(step.old_neg_max, step.neg_max) if previous else None
        step.sums = step.inherited(previous.sums, 0.0) if previous else new_tile((rows, v_dim + 1))

        def add(place: slice, term_psum: nl.NkiTensor) -> None:
            if previous:
                softmax.accumulate(step.sums[:, place], alpha, term_psum)
            else:
                copy_tile(step.sums[:, place], term_psum)

        for dims, pv_t in zip(spans(0, v_dim, TILE), step.pv_t, strict=True):
            add(dims.slice, transpose_to_psum(pv_t))
        terms = step.p if self.launch.sums_by_matmul else step.p_sums
        row_sum_psum, ones = new_accumulator(rows, 1), self.ones[0 : step.keys.partitions, :]
        for key in range(terms.shape[1]):
            nisa.nc_matmul(dst=row_sum_psum, stationary=terms[:, key], moving=ones)
        add(slice(v_dim, v_dim + 1), row_sum_psum)
        step.hand_over()

    def _times_k_scales(self, step: Step, dst: nl.NkiTensor, src: nl.NkiTensor) -> nl.NkiTensor:
        (partitions, keys, _), heads = dst.shape, step.heads
        shape = (partitions, keys * step.columns.size, heads.size, -1)
        by_head, scales = dst.reshape(shape), self.k_scales[0:partitions, heads.slice]
        spread = scales.expand_dim(1).broadcast(1, shape[1]).expand_dim(3)
        nisa.tensor_tensor(
            by_head, src.reshape(shape), spread.broadcast(3, by_head.shape[3]), nl.multiply
        )
        return dst
