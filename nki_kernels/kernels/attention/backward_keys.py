"""A stack of key blocks on chip in the backward pass, from its loading to its dk and dv's store."""

from __future__ import annotations

from dataclasses import dataclass

import nki.isa as nisa
import nki.language as nl

from ..tiles import TILE, ceil_div, core_share, span
from .backward_records import BackwardPlan, Operands, Results
from .backward_schedule import Visit, batches_to_load, new_visit, stack_of
from .backward_stacks import (
    add_scaled,
    add_stack,
    loaded,
    loaded_turned,
    new_stack,
    pieces,
    rounded,
    store_turned,
    turned,
    zeroed,
)
from .scores import hide_masked, load_column_ids
from .stacks import store_stack


@dataclass
class Keys(nl.NKIObject):
    """Stacks in SBUF, or None. Those named `_t` have the dim on partitions."""

    k: nl.NkiTensor
    k_t: nl.NkiTensor
    v: nl.NkiTensor
    v_t: nl.NkiTensor
    ids: list[nl.NkiTensor]  # a tile for each lane


@dataclass
class KeyTotals(nl.NKIObject):
    """The gradients of a stack of keys over all its visits so far: float32, if there are more."""

    dk_t: nl.NkiTensor
    dv_t: nl.NkiTensor


def load_keys(operands: Operands, visit: Visit, plan: BackwardPlan) -> Keys:
    """Load the stack that begins with `visit`."""
    k_hbm = stack_of(operands.k, visit)
    keys = Keys(None, None if operands.mask != None else loaded_turned(k_hbm), None, None, [])
    if operands.v != None:
        v_hbm = _values(operands.v, visit, plan)
        keys.v_t = loaded(v_hbm) if plan.transpose_v else loaded_turned(v_hbm)
        keys.v = loaded(v_hbm) if keys.v_t == None else None
    keys.k = loaded(k_hbm)
    if operands.k_ids != None:
        height = min(TILE, operands.q.shape[2])
        for batch in batches_to_load(operands.k_ids, visit, operands.k.shape[1]):
            if batch < 0:
                keys.ids.append(keys.ids[-1])
            else:
                ids = load_column_ids(operands.k_ids, batch, height, visit.start, visit.size)
                keys.ids.append(ids)
    return keys


def prepare_keys(keys: Keys, size: int, is_masked: bool) -> None:
    """Make the transposes that weren't loaded. Under a mask, first zero what isn't finite in K.

    A hidden key's weight of 0 would still carry its NaN into dq. A NaN in a key that is seen
    has reached `out` and `lse`, and comes back from there.
    """
    for piece in pieces(keys.k, size if is_masked else 0):
        finite = nl.ndarray(piece.shape, dtype=nl.uint8, buffer=nl.sbuf)
        nisa.tensor_scalar(
            dst=finite, data=piece, op0=nl.multiply, operand0=0.0, op1=nl.equal, operand1=0.0
        )
        hide_masked(piece, finite, 0.0)
    if keys.k_t == None:
        keys.k_t = turned(keys.k, size)
    if keys.v != None:
        keys.v_t = turned(keys.v, size)


def load_totals(results: Results, visit: Visit, core: int, plan: BackwardPlan) -> KeyTotals:
    """What `core` has summed for these keys before this visit. For the first, it is unwritten."""
    if not visit.is_first:
        dk_t = loaded(_carry(results.dk_carry, visit, core))
        return KeyTotals(dk_t, loaded(_carry(results.dv_carry, visit, core)))
    dim, v_dim = _dims(results, plan)
    return KeyTotals(
        new_stack(visit.lanes, dim, visit.size, plan.dk_dtype if visit.is_last else nl.float32),
        new_stack(visit.lanes, v_dim, visit.size, plan.dv_dtype if visit.is_last else nl.float32),
    )


def add_visit(total: nl.NkiTensor, sums_psum: list[nl.NkiTensor], visit: Visit, by: float) -> None:
    """Add a visit's sums, a tile for each 128 of the dim, times `by` to its lane of `total`."""
    for index in range(len(sums_psum)):
        tile = total[0 : sums_psum[index].shape[0], visit.lane, index, :]
        add_scaled(tile, sums_psum[index], by, visit.is_first)


def store_totals(results: Results, visit: Visit, totals: KeyTotals, plan: BackwardPlan) -> None:
    """Store the finished gradients after the last visit, and the float32 sums after any other."""
    if not visit.is_last:
        store_stack(_carry(results.dk_carry, visit, nl.program_id(0)), totals.dk_t)
        store_stack(_carry(results.dv_carry, visit, nl.program_id(0)), totals.dv_t)
        return
    store_turned(stack_of(results.dk, visit), totals.dk_t)
    dv_hbm = _values(results.dv, visit, plan)
    if plan.transpose_v:
        store_stack(dv_hbm, rounded(totals.dv_t, dv_hbm.shape[1], dv_hbm.dtype))
    else:
        store_turned(dv_hbm, totals.dv_t)


def store_unseen(results: Results, visit: Visit, plan: BackwardPlan) -> None:
    """Store the sums of keys that none of this core's queries sees."""
    totals = load_totals(results, visit, 0, plan)
    store_totals(results, visit, KeyTotals(zeroed(totals.dk_t), zeroed(totals.dv_t)), plan)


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
        add_stack(totals.dk_t, others.dk_t, dim)
        add_stack(totals.dv_t, others.dv_t, v_dim)
        store_totals(results, visit, totals, plan)


def _dims(results: Results, plan: BackwardPlan) -> tuple[int, int]:
    return results.dk.shape[3], results.dv.shape[2 if plan.transpose_v else 3]


def _values(tensor_hbm: nl.NkiTensor, visit: Visit, plan: BackwardPlan) -> nl.NkiTensor:
    """The part of v, or of its gradient, that belongs to these keys, as it is stored."""
    return stack_of(tensor_hbm, visit, 2 if plan.transpose_v else 1)


def _carry(carry_hbm: nl.NkiTensor, visit: Visit, core: int) -> nl.NkiTensor:
    return stack_of(carry_hbm[core % carry_hbm.shape[0]], visit, 2)
