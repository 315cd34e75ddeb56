"""Launching the ragged kernel, for packed sequences and for padded rows."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from nki_kernels.arrays import Array, Spec
from nki_kernels.core.op import Arrays, Call
from nki_kernels.kernels.attention.cache_records import PoolLayout
from nki_kernels.kernels.attention.varlen_entries import Lengths
from nki_kernels.kernels.attention.varlen_records import Batch, VarlenLaunch
from nki_kernels.kernels.spans import TILE, round_up
from nki_kernels.ops.attention import cache
from nki_kernels.ops.attention.problem import AttentionProblem, Band, mask_bytes
from nki_kernels.ops.attention.varlen_plan import VarlenPlan, VarlenProblem, buckets_of
from nki_kernels.ops.attention.varlen_table import build_table
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current


class Rows(NamedTuple):
    """An array of four axes, and their order: "HND" or "NHD"."""

    array: Array
    order: str

    def stored(self) -> tuple[Array, PoolLayout]:
        """Where it lies in memory. A gather's index covers the heads too, so slabs are smaller."""
        rows, layout = cache.as_rows(self.array, self.order)
        heads = cache.by_head(self.array.shape, self.order)[1]
        last = (heads - 1) * layout.head_step + (layout.page_size - 1) * layout.slot_step
        if last >= cache.MAX_INDEX - 1:
            raise ValueError(
                f"an array of shape {self.array.shape} has over {cache.MAX_INDEX:,} rows in a "
                "sequence or page: pass fewer tokens in a call, or use a mesh over heads"
            )
        most = (cache.MAX_INDEX - 2 - last) // max(layout.page_step, 1) + 1
        return rows, replace(layout, slab=min(layout.slab, most))


def problem_of(
    call: Call, sizes: tuple[int, int, int], longest: tuple[int, int], sides: tuple
) -> VarlenProblem:
    """`sizes` are a `Batch`'s, and `longest` bounds a sequence's queries and keys."""
    (queries, keys), (left, right), heads = longest, sides, call.sizes["heads"]
    reach = max(queries, keys)
    left = None if left is None or left >= keys else left
    right = None if right is None or right >= reach else right
    batch = Batch(*sizes, left, reach if right is None and left is not None else right)
    dims = call.sizes["dim"], call.sizes["v_dim"]
    dense = AttentionProblem(
        *(1, heads, call.sizes["kv_heads"], queries, keys, *dims, call.q.dtype.name, call.scale),
        *Band().bounds(queries, keys),
        softcap=call.softcap,
        has_segments=call.arguments.get("q_ids") is not None,
        has_sinks=call.sinks is not None,
        dropout=call.dropout,
    )
    return VarlenProblem(batch, dense, call.k.dtype != call.q.dtype)


def can_read(*arrays: Array | None) -> bool:
    """Whether the host builds the table from these, and not the kernel."""
    return all(x is None or isinstance(x, np.ndarray) for x in arrays)


def capacity_for(lengths: Lengths, batch: Batch) -> int:
    """Ids get room for the host to start a tile with each segment."""
    return round_up(lengths.candidates(batch) * (1 if lengths.q_ids is None else 2), TILE)


def launch(
    call: Call, plan: VarlenPlan, q: Rows, k: Rows, v: Rows, lengths: Lengths, on_host: bool
) -> Arrays:
    """The results, as rows. The output has the call's `out_layout`, or else the order of q."""
    problem, given, settings = call.problem, call.arguments.get, current()
    batch, longest = problem.batch, problem.longest
    staged = "float32" if given("v_scale") is not None else call.dtypes["out"]
    statistics = "lse" if "lse" in call.dtypes else None
    buckets = buckets_of(problem, settings.chip, settings.lnc, plan).records(staged, statistics)
    capacity = capacity_for(lengths, batch)

    order, rows = given("out_layout", q.order), cache.by_head(q.array.shape, q.order)[:3]
    out = Rows(Spec(cache.by_head((*rows, longest.v_dim), order), call.dtypes["out"]), order)
    lse = Rows(Spec((batch.rows, longest.heads, batch.queries, 1), "float32"), "HND")
    codes = [
        Rows(codes_by_position(given(name)), "HND").stored() for name in _CODES if longest.drops
    ]
    arrays, (q_layout, k_layout, v_layout) = zip(*(x.stored() for x in (q, k, v)), strict=True)
    record = VarlenLaunch(
        batch, buckets, capacity, longest.heads, longest.group, longest.dtype, call.dtypes["out"],
        q_layout, k_layout, v_layout, out.stored()[1], lse.stored()[1] if statistics else None,
        tuple(layout for _, layout in codes),
    )  # fmt: skip
    work: tuple = (None, None, *lengths[:4])
    if on_host:
        work = (*build_table(lengths, batch, buckets, capacity), None, None, None, None)
    results = load("nki_kernels.kernels.attention.varlen:varlen_kernel")(
        *arrays,
        *work,
        given("block_table"),
        mask_rows(call),
        lengths.q_ids,
        lengths.k_ids,
        *map(given, ("sinks", "k_scale", "v_scale")),
        np.arange(longest.heads, dtype=np.int32),
        given("seed"),
        *([rows for rows, _ in codes] or [None, None]),
        record,
    )
    return {"out": results[0], "lse": results[1]} if statistics else {"out": results}


_CODES = ("q_codes", "k_codes")


def codes_by_position(codes: Array) -> Array:
    """Dropout's table, with a row for each position."""
    turned = codes.transpose()[None, None]
    return np.ascontiguousarray(turned) if isinstance(turned, np.ndarray) else turned


def mask_rows(call: Call) -> Array | None:
    """A mask of keys as (batch or 1, keys) bytes."""
    mask = mask_bytes(call.arguments.get("mask"))
    return None if mask is None else mask.reshape(mask.shape[0], -1)
