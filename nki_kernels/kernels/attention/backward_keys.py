"""A block of keys on chip in the backward pass, from its loading to the store of its dk and dv."""

from __future__ import annotations

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..tiles import TILE, ceil_div, core_share, new_block, span, store_block, transpose_block
from .backward_queries import loaded, loaded_turned
from .backward_records import BackwardPlan, Operands, Results
from .backward_schedule import Visit, new_visit
from .backward_sums import (
    add_block,
    add_scaled,
    new_accumulators,
    pieces,
    rounded,
    store_turned,
    zeros,
)
from .scores import hide_masked, load_column_ids


@dataclass
class Keys(nl.NKIObject):
    """Blocks in SBUF, and this visit's sums. All but `k` and `ids` have the dim on partitions."""

    k: nl.NkiTensor
    k_t: nl.NkiTensor
    v_t: nl.NkiTensor
    ids: nl.NkiTensor
    dk_psum: list[nl.NkiTensor]
    dv_psum: list[nl.NkiTensor]


@dataclass
class KeyTotals(nl.NKIObject):
    """The float32 gradients of a block of keys, over all its visits so far."""

    dk_t: nl.NkiTensor
    dv_t: nl.NkiTensor


def load_keys(operands: Operands, visit: Visit, plan: BackwardPlan) -> Keys:
    k_hbm = operands.k[visit.batch, visit.kv_head, visit.start : visit.stop, :]
    v_hbm = _values(operands.v, visit, plan)
    dim, v_dim = k_hbm.shape[1], operands.out.shape[3]
    k = loaded(k_hbm)
    k_t = new_block(dim, visit.size, k.dtype) if operands.mask != None else loaded_turned(k_hbm, k)
    ids = None
    if operands.k_ids != None:
        height = min(TILE, operands.q.shape[2])
        ids = load_column_ids(operands.k_ids, visit.batch, height, visit.start, visit.size)
    return Keys(
        k=k,
        k_t=k_t,
        v_t=loaded(v_hbm) if plan.transpose_v else loaded_turned(v_hbm),
        ids=ids,
        dk_psum=new_accumulators(dim, visit.size),
        dv_psum=new_accumulators(v_dim, visit.size),
    )


def clean_keys(keys: Keys, size: int) -> None:
    """Under a mask, zero what is not finite in K, and only then make its transpose.

    A hidden key's weight of 0 would still carry its NaN into dq. A NaN in a key that is seen
    has reached `out` and `lse`, and comes back from there.
    """
    for piece in pieces(keys.k, size):
        finite = nl.ndarray(piece.shape, dtype=nl.uint8, buffer=nl.sbuf)
        nisa.tensor_scalar(
            dst=finite, data=piece, op0=nl.multiply, operand0=0.0, op1=nl.equal, operand1=0.0
        )
        hide_masked(piece, finite, 0.0)
    transpose_block(keys.k_t, keys.k, size, keys.k.shape[2])


def load_totals(results: Results, visit: Visit, core: int, plan: BackwardPlan) -> KeyTotals:
    """What `core` has summed for these keys before this visit."""
    if visit.is_first:
        dim, v_dim = _dims(results, plan)
        return KeyTotals(zeros(dim, visit.size, nl.float32), zeros(v_dim, visit.size, nl.float32))
    return KeyTotals(
        loaded(_carry(results.dk_carry, visit, core)), loaded(_carry(results.dv_carry, visit, core))
    )


def add_visit(totals: KeyTotals, keys: Keys, visit: Visit, scale: float) -> None:
    for index in range(len(keys.dv_psum)):
        add_scaled(totals.dv_t, index, keys.dv_psum[index], 1.0, visit.is_first)
    for index in range(len(keys.dk_psum)):
        add_scaled(totals.dk_t, index, keys.dk_psum[index], scale, visit.is_first)


def store_totals(results: Results, visit: Visit, totals: KeyTotals, plan: BackwardPlan) -> None:
    """Store the finished gradients after the last visit, and the float32 sums after any other."""
    if not visit.is_last:
        store_block(_carry(results.dk_carry, visit, nl.program_id(0)), totals.dk_t)
        store_block(_carry(results.dv_carry, visit, nl.program_id(0)), totals.dv_t)
        return
    store_turned(results.dk[visit.batch, visit.kv_head, visit.start : visit.stop, :], totals.dk_t)
    dv_hbm = _values(results.dv, visit, plan)
    if plan.transpose_v:
        store_block(dv_hbm, rounded(totals.dv_t, dv_hbm.shape[0], visit.size, dv_hbm.dtype))
    else:
        store_turned(dv_hbm, totals.dv_t)


def join_cores(results: Results, plan: BackwardPlan) -> None:
    """Add up the sums of two cores that split the queries. Each finishes half of the keys."""
    nisa.core_barrier(data=results.dk_carry, cores=(0, 1))
    nisa.core_barrier(data=results.dv_carry, cores=(0, 1))
    batches, kv_heads, keys, _ = results.dk.shape
    dim, v_dim = _dims(results, plan)
    blocks = ceil_div(keys, plan.block)
    mine = core_share(batches * kv_heads * blocks)
    for index in range(mine.start, mine.stop):
        pair, start = index // blocks, index % blocks * plan.block
        part = span(start, min(start + plan.block, keys))
        visit = new_visit(pair // kv_heads, pair % kv_heads, part, False, True)
        totals, others = load_totals(results, visit, 0, plan), load_totals(results, visit, 1, plan)
        add_block(totals.dk_t, others.dk_t, dim)
        add_block(totals.dv_t, others.dv_t, v_dim)
        store_totals(results, visit, totals, plan)


def _dims(results: Results, plan: BackwardPlan) -> tuple[int, int]:
    return results.dk.shape[3], results.dv.shape[2 if plan.transpose_v else 3]


def _values(tensor_hbm: nl.NkiTensor, visit: Visit, plan: BackwardPlan) -> nl.NkiTensor:
    """The part of v, or of its gradient, that belongs to these keys, as it is stored."""
    plane = tensor_hbm[visit.batch, visit.kv_head]
    return plane.slice(1 if plan.transpose_v else 0, visit.start, visit.stop)


def _carry(carry_hbm: nl.NkiTensor, visit: Visit, core: int) -> nl.NkiTensor:
    mine = core if carry_hbm.shape[2] > 1 else 0
    return carry_hbm[visit.batch, visit.kv_head, mine, :, visit.start : visit.stop]
