"""Spelling a plan for decode out for its kernel."""

import numpy as np

from nki_kernels.core.op import Arrays, Call
from nki_kernels.kernels.attention.records import DecodeLaunch, DecodePlan, Scoring, Turns
from nki_kernels.ops.attention import cache, decode_walk
from nki_kernels.ops.attention.decode_problem import DecodeProblem, slots_in_use
from nki_kernels.ops.attention.problem import mask_bytes, statistics
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current


def launch(call: Call, plan: DecodePlan) -> Arrays:
    (sequences, heads, tokens, dim), problem = call.q.shape, call.problem
    batch = problem.batch
    if (table := call.block_table) is not None:
        entries = problem.capacity // problem.page_size
        table = cache.padded(table[:, :entries], (batch, entries), -1)
    at, mask, mask_layout = cache.stored(call.given(block_table=table)), None, None
    if (flags := mask_bytes(call.mask)) is not None:
        mask, mask_layout = cache.as_rows(flags.reshape(batch, 1, -1, 1), "HND")
    record = DecodeLaunch(
        plan,
        _turns(call, problem, plan) if problem.walks else None,
        Scoring(problem.scale, problem.softcap),
        statistics(call),
        out_dtype=problem.out_dtype,
        kv_heads=problem.kv_heads,
        tokens=tokens,
        cache=at.layout,
        mask=mask_layout,
        sliding=problem.sliding,
        left=problem.left,
        all_seen=problem.all_seen,
        packs=problem.packs(current().chip),
        sums_by_matmul=problem.sums_by_matmul(plan.step_heads),
        gpsimd_subtracts=problem.gpsimd_subtracts(current().chip),
    )
    lengths, starts = (
        x if x is None else cache.padded(x, (batch,)).reshape(1, batch)
        for x in (call.lengths, call.starts)
    )
    extent = np.array([[call.first_key, sequences]], np.int32)
    if (sinks := call.sinks) is not None:
        rows = (1 if problem.walks else batch, heads, tokens)
        sinks = np.broadcast_to(sinks.reshape(heads, 1), rows).reshape(-1, 1)
    made = load("nki_kernels.kernels.attention.decode:decode_kernel")(
        cache.padded(call.q, (batch,)).reshape(batch, heads * tokens, dim),
        *(at.k, at.v, at.table, at.scales),
        *(lengths, starts, extent if problem.walks or call.first_key else None),
        *(mask, sinks, record),
    )
    results = {"out": made[0], "lse": made[1]} if record.statistics else {"out": made}
    return {name: result[:sequences] for name, result in results.items()}


def _turns(call: Call, problem: DecodeProblem, plan: DecodePlan) -> Turns:
    pieces = decode_walk.pieces_of(call, problem, plan) if slots_in_use(call) else None
    return decode_walk.turns_for(problem, plan, current().lnc, pieces)
