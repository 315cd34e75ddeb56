"""What the pieces of the backward kernel are told: the plan, and where things are in HBM."""

from __future__ import annotations

from dataclasses import dataclass

import nki.language as nl


@dataclass
class BackwardPlan(nl.NKIObject):
    """One launch. The fields are those of `plan.attention_backward.BackwardLaunch`."""

    block: int
    resident: int
    split_queries: bool
    stack: int
    scale: float
    softcap: float
    low: int
    high: int
    transpose_v: bool
    dq_dtype: str
    dk_dtype: str
    dv_dtype: str
    dbias_dtype: str


@dataclass
class Operands(nl.NKIObject):
    """The inputs. Those after `d_out` are options. Any that a kernel doesn't need is None."""

    q: nl.NkiTensor
    k: nl.NkiTensor
    v: nl.NkiTensor
    out: nl.NkiTensor
    lse: nl.NkiTensor
    d_out: nl.NkiTensor
    d_lse: nl.NkiTensor
    row_sums: nl.NkiTensor
    bias: nl.NkiTensor
    mask: nl.NkiTensor
    q_ids: nl.NkiTensor
    k_ids: nl.NkiTensor


@dataclass
class Results(nl.NKIObject):
    """The outputs, and the unfinished sums that wait in HBM. Those after `dv` may be None.

    A carry is float32 (cores that share a head, batch, key heads, dim, keys).
    """

    dq: nl.NkiTensor
    dk: nl.NkiTensor
    dv: nl.NkiTensor
    dbias: nl.NkiTensor
    dk_carry: nl.NkiTensor
    dv_carry: nl.NkiTensor
