"""What a plan for decode depends on, and the buckets that keep the compiled kernels few."""

from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from nki_kernels.arrays import as_dtype
from nki_kernels.chips import PARTITIONS, Chip
from nki_kernels.core.op import Call
from nki_kernels.kernels.spans import round_up
from nki_kernels.ops.attention.cache import MAX_PADDED_BYTES, bucketed_entries, slabs_of

MAX_SEQUENCES = PARTITIONS
"""Of a launch: a walk gives each a partition."""
WALKED_BATCH = 64
"""Padding costs a walk no steps, so all batches up to this one share their kernels."""
MANY_ROWS = 32
"""Queries from which a pass over the scores costs about as much as loading their keys."""


def bucket(length: int) -> int:
    """The number of keys that the kernel for this length reads: one compilation serves them all.

    Buckets are 128, 256, 512, 1024, and then two to each doubling: 1536, 2048, 3072 and so on.
    """
    power = max(PARTITIONS, 1 << (max(length, 1) - 1).bit_length())
    return power * 3 // 4 if 1024 < length <= power * 3 // 4 else power


def slots_a_key(call: Call) -> int:
    """The slots in one step along the axis "keys": a page, or a single one."""
    return call.sizes.get("page_size", 1)


def slots_of(call: Call) -> int:
    return call.sizes["keys"] * slots_a_key(call)


def longest(call: Call) -> int:
    """The slot at which the longest sequence ends, or may end if the host can't read lengths."""
    is_known = isinstance(call.lengths, np.ndarray)
    return (int(call.lengths.max()) if is_known else call.limit) - call.first_key


def slots_in_use(call: Call) -> tuple[np.ndarray, np.ndarray] | None:
    """For each sequence, the first slot that a token sees and the end, if the host knows both."""
    if not all(isinstance(x, np.ndarray | None) for x in (call.lengths, call.starts)):
        return None
    stop = call.lengths.astype(np.int64)
    first = np.zeros_like(stop) if call.starts is None else call.starts
    if call.left is not None:
        first = np.maximum(first, stop - call.sizes["tokens"] - call.left)
    first, stop = (np.clip(x - call.first_key, 0, slots_of(call)) for x in (first, stop))
    return first, np.maximum(first, stop)


def may_be_padded(call: Call) -> bool:
    """With pages the batch varies from step to step. The host pads it, if it reads the lengths."""
    is_free = call.block_table is not None and call.mask is None and bool(slots_in_use(call))
    return is_free and _is_small(call, _power_of_two(call.sizes["batch"]))


def padded_batch(call: Call, least: int = 1) -> int:
    """The sequences of the launch. Padded, they are a power of two, from `least` if that fits."""
    if not may_be_padded(call):
        return call.sizes["batch"]
    while least > 1 and not _is_small(call, least):
        least //= 2
    return max(least, _power_of_two(call.sizes["batch"]))


def _power_of_two(count: int) -> int:
    return 1 << (count - 1).bit_length()


def _is_small(call: Call, batch: int) -> bool:
    _, heads, tokens, dim = call.q.shape
    out_bytes = call.sizes["v_dim"] * as_dtype(call.dtypes["out"]).itemsize
    return batch * heads * tokens * max(dim * call.q.dtype.itemsize, out_bytes) < MAX_PADDED_BYTES


@dataclass(frozen=True)
class DecodePins:
    splits: int | None = None


@dataclass(frozen=True)
class DecodeProblem:
    """One decode call. All the lengths of a bucket make the same problem."""

    batch: int
    heads: int
    kv_heads: int
    tokens: int
    dim: int
    v_dim: int
    dtype: str
    capacity: int
    """Slots of a sequence: of its cache, or of all the pages that its table can list."""
    reach: int
    """Slots of a sequence that the kernel has to read, or on a walk may have to."""
    scale: float
    out_dtype: str
    sliding: bool = False
    """Whether those start at the sequence's first visible key, rather than at slot 0."""
    left: int = -1
    """How many keys before its own a token sees, or -1 for all."""
    pages: int = 0
    page_size: int = 0
    """0 for a contiguous cache."""
    softcap: float = 0.0
    return_lse: bool = False
    walks: bool = False
    """Whether each sequence takes only the steps that its keys need."""
    is_fp8: bool = False
    cache_layout: str = "HND"
    has_mask: bool = False
    slabs: int = 1
    all_seen: int = 0
    """Half the reach, if every token sees that much and masks would hold the kernel up."""

    @classmethod
    def of(cls, call: Call) -> Self:
        """The problem in which all sequences take the same steps."""
        capacity, used = slots_of(call), slots_in_use(call)
        is_elastic = _has_elastic_table(call)
        reach = slots = bucket(min(capacity, longest(call)))
        if not is_elastic:
            reach = slots = min(capacity, slots)
        if call.left is not None:
            reach = min(reach, round_up(call.left + call.sizes["tokens"], PARTITIONS))
        if call.starts is not None and used:
            reach = min(reach, bucket(int((used[1] - used[0]).max())))
        if is_elastic:
            capacity = _widest(call) if reach < slots else round_up(slots, slots_a_key(call))
        names = ("heads", "kv_heads", "tokens", "dim", "v_dim", "pages", "page_size")
        sizes: dict[str, Any] = {name: call.sizes.get(name, 0) for name in names}
        problem = cls(
            **sizes,
            batch=padded_batch(call),
            dtype=call.q.dtype.name,
            capacity=capacity,
            reach=min(reach, capacity),
            scale=call.scale,
            out_dtype=call.dtypes["out"],
            sliding=reach < slots,
            left=-1 if call.left is None else call.left,
            softcap=call.softcap,
            return_lse="lse" in call.dtypes,
            is_fp8=call.k_scale is not None,
            cache_layout=call.cache_layout,
            has_mask=call.mask is not None,
            slabs=slabs_of(call),
        )
        is_busy, half = problem.is_fp8 or problem.head_rows >= MANY_ROWS, problem.reach // 2
        return (
            replace(problem, all_seen=half) if is_busy and _seen_by_all(call) >= half else problem
        )

    def as_walk(self, call: Call) -> Self:
        """The same as a walk, where lengths that the host reads choose no more than the turns."""
        capacity, reach = _widest(call) if _has_elastic_table(call) else self.capacity, self.reach
        if slots_in_use(call):
            reach = capacity if self.left < 0 else min(capacity, self.left + self.tokens)
        batch = padded_batch(call, WALKED_BATCH)
        sizes: dict[str, Any] = {
            "batch": batch,
            "capacity": capacity,
            "reach": reach,
            "all_seen": 0,
        }
        return replace(self, walks=True, sliding=False, **sizes)

    @property
    def head_rows(self) -> int:
        """The queries that share a key head."""
        return self.heads // self.kv_heads * self.tokens

    @property
    def gathers(self) -> bool:
        """Whether the keys' addresses are data."""
        return bool(self.page_size or self.sliding or self.walks)

    def packs(self, chip: Chip) -> bool:
        """Whether the matmuls take fp8 as it is, with the keys transposed as 16-bit words."""
        has_words = self.dim % 2 == 0 and self.dim <= 2 * PARTITIONS
        return self.is_fp8 and has_words and self.dtype != "float32" and chip.generation >= 3

    def itemsize(self, chip: Chip) -> int:
        """Of the keys and values on chip."""
        return 1 if self.packs(chip) else as_dtype(self.dtype).itemsize

    def gpsimd_subtracts(self, chip: Chip) -> bool:
        return self.head_rows >= MANY_ROWS and chip.generation >= 3

    def sums_by_matmul(self, step_heads: int) -> bool:
        return step_heads * self.head_rows > MANY_ROWS and self.dtype != "float32"


def _seen_by_all(call: Call) -> int:
    """The slots from 0 that the host knows every token to see. The batch's padding sees none."""
    used = slots_in_use(call)
    if not used or used[0].any() or call.mask is not None or padded_batch(call) > len(used[0]):
        return 0
    is_in_window = call.left is None or longest(call) <= call.left + 1
    return is_in_window * (int(used[1].min()) - call.sizes["tokens"] + 1)


def _has_elastic_table(call: Call) -> bool:
    """The host cuts or pads its own table to a bucket, unless a mask has the table's width.

    Nor does it pad a part of the keys that a sequence goes beyond: its tokens would see that.
    """
    is_own = isinstance(call.block_table, np.ndarray) and call.mask is None
    return is_own and longest(call) <= slots_of(call)


def _widest(call: Call) -> int:
    return bucketed_entries(call, MAX_SEQUENCES) * slots_a_key(call)
