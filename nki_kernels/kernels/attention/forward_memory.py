"""The forward pass's tensors in HBM, its buffers in SBUF, and the transfers between them."""

from __future__ import annotations

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..tiles import TILE, broadcast_row, ceil_div, slot
from ..tiles.softmax import LOWEST, float_tile, row_statistics
from .forward_schedule import Box, ForwardPlan, Step, even_spans
from .scores import band_edges, load_column_ids
from .stacks import load_stack, load_stack_transposed, new_stacks, store_stack

# A log costs two switches of the scalar engine's table, so lse waits for this many lanes or jobs.
LSE_LANES = 256
LSE_JOBS = 8


@dataclass
class Tensors(nl.NKIObject):
    """The operands and results, in HBM. Options that are off are None."""

    q: nl.NkiTensor
    k: nl.NkiTensor
    v: nl.NkiTensor
    bias: nl.NkiTensor | None
    mask: nl.NkiTensor | None
    q_ids: nl.NkiTensor | None
    k_ids: nl.NkiTensor | None
    sinks: nl.NkiTensor | None
    out: nl.NkiTensor
    lse: nl.NkiTensor | None
    group: int


@dataclass
class Buffers(nl.NKIObject):
    """Rings in SBUF, none of whose sizes grows with a length."""

    queries: list[nl.NkiTensor]  # by job: stacks of (dim, queries)
    query_ids: list[nl.NkiTensor]
    sinks: list[nl.NkiTensor]
    shifts: nl.NkiTensor  # (partitions, jobs, lanes), in two halves that take turns
    totals: nl.NkiTensor
    outputs: list[nl.NkiTensor]  # by job: stacks of (queries, v_dim)
    sums: list[nl.NkiTensor]  # the unfinished outputs in float32, if a lane has several strips
    keys: list[nl.NkiTensor]  # by chunk: stacks of (dim, keys)
    values: list[nl.NkiTensor]  # by chunk: stacks of (keys, v_dim)
    key_ids: list[nl.NkiTensor]
    scores: list[nl.NkiTensor]  # by step: (queries, keys) in float32
    weights: list[nl.NkiTensor]  # by step: exp(scores + shift)
    turned: list[nl.NkiTensor]  # by step: the weights as a block of (keys, queries)
    edges: list[nl.NkiTensor]  # constants for `hide_edges`


def new_buffers(hbm: Tensors, plan: ForwardPlan) -> Buffers:
    dtype, dim, v_dim = hbm.q.dtype, hbm.q.shape[3], hbm.out.shape[3]
    heads, kv_heads = plan.head_block, ceil_div(plan.head_block, hbm.group)
    lanes = heads * plan.query_block // TILE
    states = (TILE, 2 * max(min(LSE_LANES // lanes, LSE_JOBS), plan.lag + 1), lanes)
    streams = hbm.k.shape[2] > plan.key_block
    id_rings = 0 if hbm.k_ids == None else 2
    return Buffers(
        queries=new_stacks(2, heads, dim, plan.query_block, dtype),
        query_ids=new_stacks(id_rings, 1, plan.query_block, 1, nl.float32),
        sinks=_new_tiles(0 if hbm.sinks == None else 2, (TILE, heads), nl.float32),
        shifts=float_tile(states),
        totals=float_tile(states),
        outputs=new_stacks(2, heads, plan.query_block, v_dim, plan.out_dtype),
        sums=new_stacks(1 if streams else 0, heads, plan.query_block, v_dim, nl.float32),
        keys=new_stacks(2, kv_heads, dim, plan.key_block, dtype),
        values=new_stacks(2, kv_heads, plan.key_block, v_dim, dtype),
        key_ids=_new_tiles(id_rings, (TILE, plan.key_block), nl.float32),
        scores=_new_tiles(2, (TILE, plan.step), nl.float32),
        weights=_new_tiles(plan.lag - 1, (TILE, plan.step), dtype),
        turned=_new_tiles(plan.lag, (TILE, plan.step // TILE, TILE), dtype),
        edges=band_edges(),
    )


def lane_columns(states: nl.NkiTensor, step: Step) -> nl.NkiTensor:
    """The (rows, strips) shifts or totals of a step's lanes."""
    return _of_job(states, step.job)[0 : step.rows, step.lane : step.lane + len(step.starts)]


def load_queries(hbm: Tensors, sbuf: Buffers, job: Box, turn: int) -> None:
    load_stack_transposed(slot(sbuf.queries, turn), _tokens(hbm.q, job), "tensor")
    if hbm.q_ids != None:
        ids = hbm.q_ids[job.batch % hbm.q_ids.shape[0], job.start : job.start + job.size]
        load_stack(slot(sbuf.query_ids, turn), ids.expand_dim(0).expand_dim(2))
    if hbm.sinks != None:
        broadcast_row(
            slot(sbuf.sinks, turn), hbm.sinks[job.head : job.head + job.heads].expand_dim(0)
        )


def load_keys(hbm: Tensors, sbuf: Buffers, chunk: Box, turn: int, plan: ForwardPlan) -> None:
    keys = _tokens(hbm.k, chunk)
    # Nothing hides the first load, so it comes in parts, and work starts on the first.
    for part in even_spans(0, chunk.size, plan.piece if turn == 0 else plan.key_block):
        stack = slot(sbuf.keys, turn)[:, :, :, part.start : part.stop]
        load_stack_transposed(stack, keys[:, part.start : part.stop, :], "tensor")
    if hbm.k_ids != None:
        ids = slot(sbuf.key_ids, turn)[:, 0 : chunk.size]
        load_column_ids(hbm.k_ids, chunk.batch, TILE, chunk.start, chunk.size, ids)


def load_values(hbm: Tensors, sbuf: Buffers, chunk: Box, turn: int, plan: ForwardPlan) -> None:
    if plan.transpose_v:
        heads = hbm.v[chunk.batch, chunk.head : chunk.head + chunk.heads]
        keys = heads[:, :, chunk.start : chunk.start + chunk.size]
        load_stack_transposed(slot(sbuf.values, turn), keys, "tensor")
    else:
        load_stack(slot(sbuf.values, turn), _tokens(hbm.v, chunk))


def start_softmax(hbm: Tensors, sbuf: Buffers, job: Box, turn: int) -> None:
    """Give each lane the state of a row that has seen only its sink, or nothing."""
    shift, total = _of_job(sbuf.shifts, turn), _of_job(sbuf.totals, turn)
    nisa.memset(dst=shift, value=-LOWEST, engine=nisa.engine.gpsimd)
    nisa.memset(dst=total, value=0.0, engine=nisa.engine.gpsimd)
    if hbm.sinks != None:
        shift, total = _by_head(shift, job), _by_head(total, job)
        sinks = slot(sbuf.sinks, turn)[:, 0 : job.heads].expand_dim(1).broadcast(1, shift.shape[1])
        nisa.tensor_scalar(
            dst=shift, data=sinks, op0=nl.maximum, operand0=LOWEST, op1=nl.multiply, operand1=-1.0
        )
        nisa.tensor_scalar(dst=total, data=sinks, op0=nl.greater_equal, operand0=LOWEST)


def store_results(
    hbm: Tensors, sbuf: Buffers, jobs: list[Box], turn: int, plan: ForwardPlan
) -> None:
    """Store a job's output, and the lse of a half of the states once its last job has ended."""
    store_stack(_tokens(hbm.out, jobs[turn]), slot(sbuf.outputs, turn))
    half = sbuf.shifts.shape[1] // 2
    if plan.statistics and (turn % half == half - 1 or turn == len(jobs) - 1):
        first, count = turn - turn % half, turn % half + 1
        place = first % (2 * half)
        held = slice(place, place + count)
        lse = row_statistics(sbuf.shifts[:, held, :], sbuf.totals[:, held, :], plan.statistics)
        for index in range(count):
            job = jobs[first + index]
            store_stack(_tokens(hbm.lse, job), _by_head(lse[:, index], job).permute((0, 2, 1, 3)))


def _of_job(states: nl.NkiTensor, turn: int) -> nl.NkiTensor:
    return states[:, turn % states.shape[1], :]


def _new_tiles(count: int, shape: tuple[int, ...], dtype: str) -> list[nl.NkiTensor]:
    ring = []
    for _ in range(count):
        ring.append(nl.ndarray(shape, dtype=dtype, buffer=nl.sbuf))
    return ring


def _tokens(tensor: nl.NkiTensor, box: Box) -> nl.NkiTensor:
    return tensor[box.batch, box.head : box.head + box.heads, box.start : box.start + box.size, :]


def _by_head(state: nl.NkiTensor, job: Box) -> nl.NkiTensor:
    """A column for each lane, as (partitions, tiles, heads)."""
    tiles = ceil_div(job.size, TILE)
    return state[:, 0 : tiles * job.heads].reshape_dim(1, (tiles, job.heads))
