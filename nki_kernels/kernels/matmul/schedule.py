"""What the host decided for one launch of the matmul kernel."""

from __future__ import annotations

from dataclasses import dataclass

import nki.language as nl


@dataclass
class Schedule(nl.NKIObject):
    """The kernel's copy of `nki_kernels.plan.matmul_schedule.Schedule`, which explains it."""

    # What is computed.
    transpose_a: bool
    transpose_b: bool
    a_dtype: str
    b_dtype: str
    sum_dtype: str
    out_dtype: str
    scale: float
    activation: str
    # Which blocks a core takes, and in what order.
    block_items: int
    block_m: int
    block_n: int
    block_k: int
    split_k: int
    divide: str
    core_cut: int
    outer: str
    # How they move and are multiplied.
    prefetch: int
    a_buffers: int
    b_buffers: int
    out_buffers: int
    store_rows: int
    double_row: bool
    paired: bool
    transpose_engine: str
