"""A checked decode call, and its way to launches of the kernel."""

from dataclasses import dataclass, replace

import numpy as np

from nki_kernels.arrays import Array
from nki_kernels.chips import PARTITIONS
from nki_kernels.ops.slices import in_equal_slices
from nki_kernels.plan.arithmetic import ceil_div
from nki_kernels.plan.decode import DecodePlan, DecodeProblem, bucket, priced_plans
from nki_kernels.plan.launch_limit import Tally
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.merge import merge_attention
from nki_kernels.tuning.lookup import tuned


@dataclass(frozen=True, eq=False)
class DecodeCall:
    """The arguments of `decode_attention`, or a slice of them.

    `left` counts the keys before its own that a token sees. Slot 0 holds key `first_key` of each
    sequence, while `lengths` always count from key 0.
    """

    q: Array
    k_cache: Array
    v_cache: Array
    lengths: Array
    block_table: Array | None
    scale: float
    left: int | None
    softcap: float
    sinks: Array | None
    splits: int | None
    first_key: int = 0

    @property
    def page_size(self) -> int:
        return 0 if self.block_table is None else self.k_cache.shape[2]

    @property
    def capacity(self) -> int:
        pages = 1 if self.block_table is None else self.block_table.shape[1]
        return pages * self.k_cache.shape[2]

    @property
    def filled(self) -> int:
        """The slots that the lengths' bucket covers: all, if the host can't read the lengths."""
        if not isinstance(self.lengths, np.ndarray):
            return self.capacity
        return min(self.capacity, bucket(int(self.lengths.max()) - self.first_key))

    def problem(self, out_dtype: str, return_lse: bool) -> DecodeProblem:
        batch, heads, tokens, dim = self.q.shape
        reach = self.filled
        if self.left is not None:
            reach = min(reach, ceil_div(self.left + tokens, PARTITIONS) * PARTITIONS)
        return DecodeProblem(
            batch=batch,
            heads=heads,
            kv_heads=self.k_cache.shape[1],
            tokens=tokens,
            dim=dim,
            v_dim=self.v_cache.shape[3],
            dtype=self.q.dtype.name,
            capacity=self.capacity,
            reach=reach,
            scale=self.scale,
            out_dtype=out_dtype,
            sliding=reach < self.filled,
            left=-1 if self.left is None else self.left,
            pages=self.k_cache.shape[0] if self.page_size else 0,
            page_size=self.page_size,
            softcap=self.softcap,
            return_lse=return_lse,
        )

    def sequences(self, part: slice) -> "DecodeCall":
        call = replace(self, q=self.q[part], lengths=self.lengths[part])
        if self.block_table is not None:
            return replace(call, block_table=self.block_table[part])
        return replace(call, k_cache=self.k_cache[part], v_cache=self.v_cache[part])

    def slots(self, start: int, stop: int) -> "DecodeCall":
        """The call on these slots, which are whole pages. The sinks stay with the first."""
        call = replace(self, first_key=self.first_key + start, sinks=None if start else self.sinks)
        if self.block_table is not None:
            pages = slice(start // self.page_size, stop // self.page_size)
            return replace(call, block_table=self.block_table[:, pages])
        part = (slice(None), slice(None), slice(start, stop))
        return replace(call, k_cache=self.k_cache[part], v_cache=self.v_cache[part])


def run_decode(
    call: DecodeCall, out_dtype: str, statistics: str | None, tally: Tally | None = None
) -> tuple[Array, Array | None]:
    """The output, and `lse` if it is asked for, in as many launches as it takes."""
    if call.q.size == 0:
        shape = call.q.shape[:3]
        out = np.zeros_like(call.q, dtype=out_dtype, shape=(*shape, call.v_cache.shape[3]))
        return out, np.zeros_like(call.q, dtype=np.float32, shape=shape)
    if call.capacity == 0 or call.k_cache.size == 0:
        call = _on_one_unused_slot(call)
    tally = tally or Tally(f"decoding q of shape {call.q.shape} over {call.filled:,} slots")
    problem, settings = call.problem(out_dtype, bool(statistics)), current()
    priced = priced_plans(problem, settings.chip, settings.lnc, call.splits)
    if not priced:
        return _in_halves(call, out_dtype, statistics or "lse", tally.times(2))
    plan = tuned(
        "decode_attention", (problem, call.splits), priced[0][1], lambda: [p for _, p in priced]
    )
    tally.times(ceil_div(problem.batch, plan.sequences))
    out, lse = in_equal_slices(
        problem.batch, plan.sequences, lambda part: _launch(call.sequences(part), plan, statistics)
    )
    return out, lse


def _on_one_unused_slot(call: DecodeCall) -> DecodeCall:
    """A kernel takes no empty tensor, yet the sinks still decide `lse`."""
    slots = (call.q.shape[0], call.k_cache.shape[1], 1)
    return replace(
        call,
        k_cache=np.zeros_like(call.q, shape=(*slots, call.k_cache.shape[3])),
        v_cache=np.zeros_like(call.q, shape=(*slots, call.v_cache.shape[3])),
        lengths=np.zeros_like(call.lengths),
        block_table=None,
    )


def _in_halves(
    call: DecodeCall, out_dtype: str, statistics: str, tally: Tally
) -> tuple[Array, Array]:
    """For sequences too long for one launch: each half of the keys alone, and then a merge."""
    grain = call.page_size or 1
    grains = ceil_div(call.filled, grain)
    if grains == 1:
        raise ValueError(
            f"k_cache has shape {call.k_cache.shape}, and a launch can't take even one page of "
            "all its heads: use a page size that is a power of two from 16 to 4096"
        )
    middle = ceil_div(grains, 2) * grain
    halves = call.slots(0, middle), call.slots(middle, grains * grain)
    outs, lses = zip(
        *(run_decode(half, "float32", "row_stats", tally) for half in halves), strict=True
    )
    return merge_attention(outs, lses, out_dtype=out_dtype, statistics=statistics)


def _launch(
    call: DecodeCall, plan: DecodePlan, statistics: str | None
) -> tuple[Array, Array | None]:
    batch, heads, tokens, dim = call.q.shape
    slots_a_row = plan.run if plan.page_size else 1
    lengths = call.lengths.reshape(1, batch)
    sinks = call.sinks
    if sinks is not None:
        sinks = np.broadcast_to(sinks.reshape(heads, 1), (batch, heads, tokens)).reshape(-1, 1)
    results = load("nki_kernels.kernels.attention.decode:decode_kernel")(
        call.q.reshape(-1, dim),
        call.k_cache.reshape(-1, slots_a_row * dim),
        call.v_cache.reshape(-1, slots_a_row * plan.v_dim),
        lengths,
        np.full_like(lengths, call.first_key) if call.first_key else None,
        None if call.block_table is None else call.block_table.reshape(-1, 1),
        sinks,
        vars(plan) | {"statistics": statistics},
    )
    out, lse = results if plan.return_lse else (results, None)
    shape = (batch, heads, tokens)
    lse_shape = shape if statistics == "lse" else (*shape, 2)
    return out.reshape(*shape, plan.v_dim), None if lse is None else lse.reshape(lse_shape)
