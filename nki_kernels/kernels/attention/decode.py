"""Attention of a few new tokens over a KV cache whose lengths are known only at run time.

    out = softmax(mask(scores of q @ k.T)) @ v

    for each block of queries:                    # the few that share some key heads
        for each piece of those heads' keys:      # a step of the online softmax
            scores, their maxima, p = exp(scores - row_max)
            (out, row_sum) = alpha * (out, row_sum) + (p @ v, sum of p)
        merge with the other core, if the two split the keys; divide by row_sum; store

A few queries would leave most partitions idle, so the keys lie there, each partition holding a
run of them, and scores are (partitions, run, queries). Only each query's maximum and its output
are transposed, to meet the online softmax, whose state has a query a partition.

The time goes into reading the cache, so the kernel's table of stages keeps the DMA busy a step
ahead, and puts other work between each result and the engine that waits for it. A stage's number
there is its lag in steps, negative for ahead.
"""

from __future__ import annotations

from dataclasses import dataclass

import nki
import nki.isa as nisa
import nki.language as nl

from ..pipeline import run_pipeline
from ..spans import BANK, TILE, spans
from ..tiles import (
    copy_tile,
    core_share,
    load_block_transposed,
    new_accumulator,
    new_block,
    new_tile,
    softmax,
    transpose_to_psum,
)
from .decode_cache import Cache, CacheRead
from .decode_schedule import key_pieces, query_blocks
from .records import DecodeLaunch
from .scores import fill_where_zero, make_scores

# A swap between the cores queues behind the loads, which run several steps ahead.
SWAP_LAG = 10


@nki.jit
def decode_kernel(
    q: nl.NkiTensor,
    k_cache: nl.NkiTensor,
    v_cache: nl.NkiTensor,
    lengths: nl.NkiTensor,
    first_keys: nl.NkiTensor | None,
    table: nl.NkiTensor | None,
    sinks: nl.NkiTensor | None,
    launch: DecodeLaunch,
) -> nl.NkiTensor | tuple[nl.NkiTensor, nl.NkiTensor]:
    """`q`, `sinks` and the results have a row for each token of each head of each sequence.

    `Cache` describes the other tensors.
    """
    cache = Cache(k_cache, v_cache, lengths, first_keys, table, launch)
    stages = DecodeStages(q, sinks, cache, launch)
    run_pipeline(
        stages.list_steps(batch=lengths.shape[1]),
        (-4, cache.look_up_pages),
        (-1, stages.load),
        (-2, cache.locate),
        (1, stages.update_max),
        (0, stages.find_scores),
        (1, stages.exp),
        (0, stages.mask_and_find_maxima),
        (2, stages.accumulate),
        (1, stages.multiply_values),
        (0, cache.clear_unseen_values),
        (SWAP_LAG if stages.splits_keys else 3, stages.finish),
    )
    return (stages.out, stages.statistics) if launch.statistics else stages.out


@dataclass(eq=False)
class DecodeStep(CacheRead):
    """A block of queries against a piece of its keys, and what its stages leave for each other."""

    previous: DecodeStep | None = None  # of the same queries
    is_last: bool = False
    stores: bool = False  # Whether this core stores the queries' result after it.
    q_t: nl.NkiTensor = None  # a block of (dim, queries)
    sinks: nl.NkiTensor = None
    scores: nl.NkiTensor = None
    maxima: nl.NkiTensor = None  # (partitions, queries), as are the sums of p
    p_sums: nl.NkiTensor = None
    neg_max: nl.NkiTensor = None  # (queries, 1), of all steps so far
    p: nl.NkiTensor = None
    pv_t: nl.NkiTensor = None  # a (dims, queries) tile for each 128 of V's dim
    sums: nl.NkiTensor = None  # (queries, v_dim + 2): out, row_sum, and neg_max for the swap
    theirs: nl.NkiTensor = None  # the other core's sums


class DecodeStages:
    def __init__(
        self, q: nl.NkiTensor, sinks: nl.NkiTensor, cache: Cache, launch: DecodeLaunch
    ) -> None:
        self.q, self.sinks, self.cache, self.launch = q, sinks, cache, launch
        self.splits_keys = launch.plan.splits > 1 and nl.num_programs(0) > 1
        self.out = nl.ndarray((q.shape[0], launch.v_dim), launch.out_dtype, buffer=nl.shared_hbm)
        if launch.statistics:
            self.statistics = softmax.new_statistics((q.shape[0],), launch.statistics)
        self.ones = new_tile((TILE, 1))
        nisa.memset(dst=self.ones, value=1.0)

    def list_steps(self, batch: int) -> list[DecodeStep]:
        """The cores divide the blocks of queries, or else the keys, and then store in turns."""
        blocks = list(query_blocks(batch, self.q.shape[0], self.launch))
        cores, core = (nl.num_programs(0), nl.program_id(0)) if self.splits_keys else (1, 0)
        pieces = list(key_pieces(self.launch.plan, self.launch.page_size > 0, cores, core))
        steps: list[DecodeStep] = []
        for index, block in enumerate(
            blocks if cores > 1 else blocks[core_share(len(blocks)).slice]
        ):
            for piece in pieces:
                steps.append(
                    DecodeStep(block, piece, previous=None if piece is pieces[0] else steps[-1])
                )
            steps[-1].is_last, steps[-1].stores = True, index % cores == core
        return steps

    def load(self, step: DecodeStep) -> None:
        rows = step.queries.rows
        self.cache.load_keys(step)
        if step.previous:
            step.q_t = step.previous.q_t
        else:
            step.q_t = new_block(self.q.shape[1], rows.size, self.q.dtype)
            load_block_transposed(step.q_t, self.q[rows.slice, :])
        self.cache.load_values(step)
        if step.is_last and self.sinks is not None:
            step.sinks = new_tile((rows.size, 1))
            nisa.dma_copy(dst=step.sinks, src=self.sinks[rows.slice, :])

    def find_scores(self, step: DecodeStep) -> None:
        """A head dim over 128 takes several rounds of matmuls, whose products are added in SBUF."""
        self.cache.find_seen(step)
        k_t, rows = self.cache.transposed_keys(step), step.queries.rows.size
        step.scores = new_tile((step.keys.partitions, step.keys.run, rows))
        for tile, keys in enumerate(k_t):
            for bank in spans(0, step.keys.run, BANK // rows):
                scores = step.scores[:, bank.slice]
                products = _products(step.q_t[:, tile], keys[:, :, bank.slice])
                if tile > 0:
                    nisa.tensor_tensor(dst=scores, data1=scores, data2=products, op=nl.add)
                if keys is k_t[-1]:
                    make_scores(scores, scores if tile else products, self.launch.scoring)
                elif tile == 0:
                    copy_tile(scores, products, "scalar")

    def mask_and_find_maxima(self, step: DecodeStep) -> None:
        partitions, run, sequences, tokens = step.seen.shape
        heads = step.queries.rows.size // (sequences * tokens)
        keep = step.seen.flatten_dims(1, 2).expand_dim(2).broadcast(2, heads)
        scores = step.scores.reshape((partitions, run * sequences, heads, tokens))
        fill_where_zero(scores, keep, softmax.HIDDEN)
        maxima = step.maxima = new_tile((partitions, step.queries.rows.size))
        nisa.tensor_reduce(dst=maxima, op=nl.maximum, data=step.scores.permute((0, 2, 1)), axis=2)
        nisa.tensor_scalar(dst=maxima, data=maxima, op0=nl.maximum, operand0=softmax.LOWEST)

    def update_max(self, step: DecodeStep) -> None:
        old_neg_max = step.previous.neg_max if step.previous else None
        step.neg_max = softmax.update_max(transpose_to_psum(step.maxima), old_neg_max)

    def exp(self, step: DecodeStep) -> None:
        """The scores become p in float32, whose sums keep lse exact. The matmul takes a copy."""
        neg_max_psum = transpose_to_psum(step.neg_max.broadcast(1, step.keys.partitions))
        neg_max = neg_max_psum.expand_dim(1).broadcast(1, step.keys.run)
        softmax.exp_of_many_rows(step.scores, step.scores, neg_max)
        step.p = step.scores
        if step.v.dtype != nl.float32:
            step.p = new_tile(step.scores.shape, step.v.dtype)
            copy_tile(step.p, step.scores, "scalar")

    def multiply_values(self, step: DecodeStep) -> None:
        """(p @ v).T. With v stationary, the tensor engine takes half as long as with p."""
        step.p_sums = softmax.sum_rows(step.scores.permute((0, 2, 1)))
        rows, step.pv_t = step.queries.rows.size, []
        for dims in spans(0, self.launch.v_dim, TILE):
            step.pv_t.append(new_tile((dims.size, rows)))
            for head, queries in enumerate(spans(0, rows, rows // step.queries.kv_heads.size)):
                pv_psum = new_accumulator(dims.size, queries.size)
                for key in range(step.keys.run):
                    v, p = step.v[:, head, key, dims.slice], step.p[:, key, queries.slice]
                    nisa.nc_matmul(dst=pv_psum, stationary=v, moving=p)
                copy_tile(step.pv_t[-1][:, queries.slice], pv_psum, "scalar")

    def accumulate(self, step: DecodeStep) -> None:
        """sums = alpha * sums + (p @ v, sum of p). After the last step the cores swap theirs."""
        previous, rows, v_dim = step.previous, step.queries.rows.size, self.launch.v_dim
        alpha = softmax.find_alpha(previous.neg_max, step.neg_max) if previous else None
        step.sums = previous.sums if previous else new_tile((rows, v_dim + 2))

        def add(place: slice, term_psum: nl.NkiTensor) -> None:
            if previous:
                softmax.accumulate(step.sums[:, place], alpha, term_psum)
            else:
                copy_tile(step.sums[:, place], term_psum)

        for dims, pv_t in zip(spans(0, v_dim, TILE), step.pv_t, strict=True):
            add(dims.slice, transpose_to_psum(pv_t))
        row_sum_psum, ones = new_accumulator(rows, 1), self.ones[0 : step.keys.partitions, :]
        nisa.nc_matmul(dst=row_sum_psum, stationary=step.p_sums, moving=ones)
        add(slice(v_dim, v_dim + 1), row_sum_psum)
        if step.is_last and self.splits_keys:
            copy_tile(step.sums[:, v_dim + 1 :], step.neg_max)
            step.theirs, other = new_tile(step.sums.shape), 1 - nl.program_id(0)
            nisa.sendrecv(
                step.sums, step.theirs, send_to_rank=other, recv_from_rank=other, pipe_id=0
            )

    def finish(self, step: DecodeStep) -> None:
        if not step.stores:
            return
        rows, v_dim = step.queries.rows, self.launch.v_dim
        neg_max = _merge_cores(step) if self.splits_keys else step.neg_max
        out, row_sum = step.sums[:, 0:v_dim], step.sums[:, v_dim : v_dim + 1]
        if step.sinks is not None:
            alpha = softmax.add_sink(neg_max, row_sum, step.sinks)
            nisa.tensor_scalar(dst=out, data=out, op0=nl.multiply, operand0=alpha)
        result, inverse = new_tile(out.shape, self.out.dtype), softmax.inverse_sum(row_sum)
        nisa.tensor_scalar(dst=result, data=out, op0=nl.multiply, operand0=inverse)
        nisa.dma_copy(dst=self.out[rows.slice, :], src=result)
        if self.launch.statistics:
            statistics = softmax.row_statistics(neg_max, row_sum, self.launch.statistics)
            nisa.dma_copy(dst=self.statistics[rows.slice, :], src=statistics[:, 0])


def _products(q_t: nl.NkiTensor, k_t: nl.NkiTensor) -> nl.NkiTensor:
    """k . q in a bank of PSUM. Each matmul is alone in writing its columns, and adds to nothing."""
    (dims, heads, run, partitions), rows = k_t.shape, q_t.shape[1]
    products_psum = nl.ndarray((partitions, run, rows), dtype=nl.float32, buffer=nl.psum)
    for head, queries in enumerate(spans(0, rows, rows // heads)):
        for key in range(run):
            dst, q = products_psum[:, key, queries.slice], q_t[0:dims, queries.slice]
            nisa.nc_matmul(dst=dst, stationary=k_t[:, head, key, :], moving=q)
    return products_psum


def _merge_cores(step: DecodeStep) -> nl.NkiTensor:
    """Add the other core's sums to ours, and return the `neg_max` of both."""
    spare, neg_max = step.sums.shape[1] - 1, new_tile(step.neg_max.shape)
    their_sums, their_neg_max = step.theirs[:, 0:spare], step.theirs[:, spare:]
    nisa.tensor_tensor(dst=neg_max, data1=step.neg_max, data2=their_neg_max, op=nl.minimum)
    their_alpha = softmax.find_alpha(their_neg_max, neg_max)
    nisa.tensor_scalar(dst=their_sums, data=their_sums, op0=nl.multiply, operand0=their_alpha)
    softmax.accumulate(step.sums[:, 0:spare], softmax.find_alpha(step.neg_max, neg_max), their_sums)
    return neg_max
