"""A KV cache on the host: its axes, its checks, and the form in which a kernel takes it.

An op that has a cache names its arguments "k_cache", "v_cache", "block_table", "k_scale",
"v_scale" and "cache_layout". It puts `check_cache`'s result into its call, and `cache_axes` among
its operands. Its launch gives the kernel the members of `stored(call)`.
"""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.core.axes import Axes
from nki_kernels.core.op import Call
from nki_kernels.core.split import MAX_BYTES
from nki_kernels.core.views import View, dense_strides, may_overlap_itself, view_of
from nki_kernels.kernels.attention.cache_records import CacheLayout, PoolLayout
from nki_kernels.kernels.spans import ceil_div
from nki_kernels.ops.attention import options
from nki_kernels.runtime.settings import current

CACHES = ("k_cache", "v_cache")
FP8 = ("float8_e4m3", "float8_e4m3fn", "float8_e5m2")
MAX_CAPACITY = 2**22
"""Kernels count a sequence's slots in float32, and divide them exactly up to here."""
MAX_INDEX = 2**24
"""They number pages, a table's entries and a slab's rows in float32 too."""
MAX_PADDED_BYTES = 2**20
"""Empty rows are joined to an operand, to reach a bucket, only if it grows no larger."""
FEWEST_LISTED_SLOTS = 8192
"""A table's narrowest bucket. Each next one is four times as wide."""


def cache_axes(arguments: Mapping[str, Any], dims: tuple[str, str] = ("dim", "v_dim")) -> Axes:
    """With a block table, "keys" counts its entries. A pool is cut by heads alone."""
    is_paged = arguments.get("block_table") is not None
    outer, slots = ("pages", "page_size") if is_paged else ("batch", "keys")
    inner = (slots, "kv_heads") if arguments.get("cache_layout") == "NHD" else ("kv_heads", slots)
    return {
        "k_cache": (outer, *inner, dims[0]),
        "v_cache": (outer, *inner, dims[1]),
        "block_table": ("batch", "keys"),
        "k_scale": ("kv_heads",),
        "v_scale": ("kv_heads",),
    }


def by_head(sizes: tuple[int, ...], layout: str) -> tuple[int, ...]:
    """A cache's shape or strides in the order of "HND", and back."""
    return (sizes[0], sizes[2], sizes[1], sizes[3]) if layout == "NHD" else tuple(sizes)


def check_cache(
    given: Mapping[str, Any], batch: int, dtype: np.dtype, names: tuple[str, str] = CACHES
) -> dict[str, Any]:
    """The arguments of the cache of `batch` sequences, whose keys are in `dtype` or in fp8.

    `names` are the caller's for the two arrays. Two arguments are added. A sequence has `capacity`
    slots, which begin `lead` slots into the arrays: a slice is widened to what it was cut from,
    so that one kernel serves all such slices. `check_pages` is still to be called.
    """
    layout = checks.choice("cache_layout", given.get("cache_layout", "HND"), ("HND", "NHD"))
    table = given.get("block_table")
    k, v = _check_arrays({name: given[name] for name in names}, dtype, layout, table is not None)
    pages, kv_heads, capacity, _ = by_head(k.shape, layout)
    lead = 0
    if table is not None:
        table = _check_table(table, batch, pages)
        capacity *= table.shape[1]
    elif pages != batch:
        raise ValueError(
            f"{names[0]} has shape {k.shape}, for {batch} sequences: give it the same batch, "
            "or pass a block_table if the cache is paged"
        )
    elif given.get("mask") is None:  # A mask has the slice's length.
        k, v, lead = _widened(k, v, 1 if layout == "NHD" else 2)
    if capacity > MAX_CAPACITY:
        raise ValueError(f"a sequence has {capacity} slots: slice it to at most {MAX_CAPACITY}")
    scales = {n: _check_scale(n, given.get(n), kv_heads, k.dtype) for n in ("k_scale", "v_scale")}
    arrays = {"k_cache": k, "v_cache": v, "block_table": table}
    return arrays | scales | {"cache_layout": layout, "capacity": capacity, "lead": lead}


def _check_arrays(
    given: dict[str, Any], dtype: np.dtype, layout: str, is_paged: bool
) -> tuple[Array, Array]:
    arrays = {name: checks.array(name, x, checks.FLOATS + FP8) for name, x in given.items()}
    (k_name, k), (v_name, v) = arrays.items()
    checks.same_dtype(**arrays)
    if k.dtype != dtype and k.dtype.name not in FP8:
        raise TypeError(
            f"{k_name} has dtype {k.dtype.name} but the new tokens have {dtype.name}: "
            "convert them to one dtype with .astype(), or keep the cache in fp8"
        )
    if k.dtype.name == "float8_e4m3fn" and current().chip.generation < 4:
        raise TypeError(
            f"{k_name} is float8_e4m3fn, which {current().chip.name} lacks: "
            "use float8_e4m3 or float8_e5m2"
        )
    axes = _axis_names(layout, is_paged)
    for name, array in arrays.items():
        checks.rank(name, array, *axes, "dim")
        options.check_dim(name, array.shape[3])
    if k.shape[:3] != v.shape[:3]:
        raise ValueError(
            f"{v_name} has shape {v.shape} and {k_name} {k.shape}: "
            f"give them the same {', '.join(axes)}"
        )
    return k, v


def _axis_names(layout: str, is_paged: bool) -> tuple[str, str, str]:
    outer, slots = ("pages", "page_size") if is_paged else ("batch", "capacity")
    return (outer, slots, "kv_heads") if layout == "NHD" else (outer, "kv_heads", slots)


def axes_of(given: Mapping[str, Any]) -> str:
    """How a cache's shape is read, for errors."""
    layout = given.get("cache_layout", "HND")
    names = ", ".join(_axis_names(layout, given.get("block_table") is not None))
    return f'and for a cache with cache_layout="{layout}", ({names}, dim)'


def _check_table(value: Any, batch: int, pages: int) -> Array:
    table = integers("block_table", value)
    if table.ndim != 2 or table.shape[0] != batch:
        raise ValueError(
            f"block_table has shape {table.shape}: pass a row of pages for each sequence, "
            f"({batch}, pages a sequence)"
        )
    if pages > MAX_INDEX:
        raise ValueError(f"the pool has {pages:,} pages: use larger ones, at most {MAX_INDEX:,}")
    return table


def _check_scale(name: str, value: Any, kv_heads: int, dtype: np.dtype) -> Array | None:
    """One for each head, as data: layers with other scales then share a kernel."""
    if dtype.name not in FP8:
        if value is not None:
            raise ValueError(f"{name} is for an fp8 cache, and this is {dtype.name}: leave it out")
        return None
    if not hasattr(value, "shape"):
        several = value if isinstance(value, list | tuple) else [1.0 if value is None else value]
        value = np.array([checks.number(name, each) for each in several])
    scale = checks.array(name, value, (*checks.FLOATS, "float64"))
    if scale.shape not in ((), (1,), (kv_heads,)):
        raise ValueError(
            f"{name} has shape {scale.shape}: pass a number, or one a key head, ({kv_heads},)"
        )
    if isinstance(scale, np.ndarray):
        if not all(2.0**-126 <= each <= 2.0**126 for each in scale.astype(float).flat):
            raise ValueError(f"{name} is {scale}: pass positive numbers, from 2**-126 to 2**126")
        scale = scale.astype(np.float32)
    return np.broadcast_to(checks.array(name, scale, ["float32"]).reshape(-1), (kv_heads,))


def _widened(k: Array, v: Array, axis: int) -> tuple[Array, Array, int]:
    """Both caches with the slots that slicing took from `axis`, and how many come before."""
    (k_view, *k_room), (v_view, *v_room) = _room(k, axis), _room(v, axis)
    if k_view is None or v_view is None or k_room != v_room:
        return k, v, 0
    lead, slots = k_room
    shapes = [(*x.shape[:axis], slots, *x.shape[axis + 1 :]) for x in (k, v)]
    return k_view.array(shapes[0]), v_view.array(shapes[1]), lead


def _room(cache: Array, axis: int) -> tuple[View | None, int, int]:
    """The view that has all slots up to the next head or sequence, its lead, and their count."""
    view, used = view_of(cache), cache.shape[axis]
    if view is None or not (step := view.strides[axis]):
        return None, 0, 0
    slots = min((each for each in view.strides[:axis] if each >= used * step), default=0) // step
    if not used < slots <= MAX_CAPACITY:
        return None, 0, 0
    lead = view.offset // step % slots
    view = view._replace(offset=view.offset - lead * step)
    end = view.offset + view.span((*cache.shape[:axis], slots, *cache.shape[axis + 1 :]))
    return (view, lead, slots) if lead + used <= slots and end <= view.memory.size else (None, 0, 0)


def integers(name: str, value: Any) -> Array:
    """An array of any integers. One whose values the host can't read has to be int32 already."""
    if isinstance(value, list | tuple) and not value:
        return np.zeros(0, np.int32)
    value = checks.array(name, value, checks.INTEGERS)
    return value if isinstance(value, np.ndarray) else checks.array(name, value, ["int32"])


def check_slots(name: str, value: Any, batch: int, most: int, why: str) -> Array:
    """An int32 for each sequence. Where the host can read them, they are from 0 to `most`."""
    slots = integers(name, value)
    if slots.shape != (batch,):
        raise ValueError(f"{name} has shape {slots.shape}: pass one for each sequence, ({batch},)")
    if not isinstance(slots, np.ndarray):
        return slots
    for sequence, slot in enumerate(slots.tolist()):
        if not 0 <= slot <= most:
            raise ValueError(f"{name}[{sequence}] is {slot}, outside the cache: {why}")
    return slots.astype(np.int32)


def room_of(cache: Mapping[str, Any]) -> str:
    """Where a sequence's capacity comes from, for errors."""
    if (table := cache["block_table"]) is None:
        return "the cache's capacity"
    page_size = by_head(cache["k_cache"].shape, cache["cache_layout"])[2]
    return f"block_table's {table.shape[1]} pages of {page_size} slots"


def check_pages(cache: Mapping[str, Any], first: Array | None, stop: Array | None) -> Array | None:
    """The table as int32. Only the entries of each sequence's keys in this range must be pages."""
    if not isinstance(table := cache["block_table"], np.ndarray):
        return table
    if isinstance(first, np.ndarray) and isinstance(stop, np.ndarray):
        pages, _, page_size, _ = by_head(cache["k_cache"].shape, cache["cache_layout"])
        starts = np.arange(table.shape[1]) * page_size
        used = np.maximum(starts, first[:, None]) < np.minimum(starts + page_size, stop[:, None])
        for sequence, entry in np.argwhere(used & ((table < 0) | (table >= pages)))[:1]:
            raise ValueError(
                f"block_table[{sequence}, {entry}] is {table[sequence, entry]}, outside the "
                f"cache's {pages} pages, yet keys {first[sequence]} to {stop[sequence] - 1} are in "
                f"use: list a page from 0 to {pages - 1}"
            )
    return table.astype(np.int32)


def check_positions(
    given: Mapping[str, Any], cache: Mapping[str, Any], batch: int, tokens: int
) -> dict[str, Any]:
    """What an op that writes so many tokens adds to `check_cache`'s arguments."""
    capacity = cache["capacity"]
    for name in CACHES:
        _check_writable(name, given[name])
    if _shift(*map(given.get, CACHES)) not in (None, _shift(*map(given.get, "kv"))):
        raise ValueError(
            "k_cache and v_cache share memory, so values would overwrite keys: give each its own"
        )
    why = (
        f"a sequence is full at {capacity} slots ({room_of(cache)}), and {tokens} new tokens "
        "have to fit, from slot 0 on. Give it more room"
    )
    positions = check_slots("positions", given["positions"], batch, capacity - tokens, why)
    is_known = isinstance(positions, np.ndarray)
    table = check_pages(cache, positions, positions + tokens if is_known else None)
    if is_known and isinstance(table, np.ndarray) and tokens:
        _check_apart(
            table, positions[:, None] + np.arange(tokens), capacity // max(1, table.shape[1])
        )
    return {"positions": positions, "block_table": table}


def _check_writable(name: str, cache: Any) -> None:
    if not hasattr(cache, "__array_function__") or not cache.dtype.isnative:
        raise TypeError(f"{name} is written in place: pass a numpy array, in native byte order")
    if isinstance(cache, np.ndarray) and not cache.flags.writeable:
        raise ValueError(f"{name} is read-only, and is written in place: copy it")
    if may_overlap_itself(cache):
        raise ValueError(
            f"{name} is broadcast or its strides overlap, and it is written in place: copy it"
        )


def _shift(first: Any, second: Any) -> int | None:
    """By how many elements the second starts after the first, if they overlap."""
    if not _overlap(first, second):
        return None
    return (second.ctypes.data - first.ctypes.data) // first.itemsize


def _overlap(first: Any, second: Any) -> bool:
    """As far as the host can tell, and soon."""
    if not (isinstance(first, np.ndarray) and isinstance(second, np.ndarray)):
        return False
    try:
        return np.shares_memory(first, second, max_work=10_000)  # type: ignore[arg-type]
    except np.exceptions.TooHardError:
        return False


def _check_apart(table: np.ndarray, keys: np.ndarray, page_size: int) -> None:
    pages = np.take_along_axis(table, keys // page_size, axis=1).astype(np.int64)
    slots, counts = np.unique(pages * page_size + keys % page_size, return_counts=True)
    for slot in slots[counts > 1][:1]:
        raise ValueError(
            f"two new tokens go to slot {slot % page_size} of page {slot // page_size}: "
            "give each sequence its own copy of a page that it writes"
        )


class Stored(NamedTuple):
    """A cache as `kernels/attention/cache.py` takes it."""

    k: Array
    v: Array
    table: Array | None
    """A column."""
    scales: Array | None
    """(2, kv_heads): those of K and of V."""
    layout: CacheLayout


def stored(call: Call) -> Stored:
    """The call's cache, where it lies in memory. Only a view that no gather can read is copied."""
    (k, k_layout), (v, v_layout) = (as_rows(call.arguments[n], call.cache_layout) for n in CACHES)
    table, scales = call.block_table, None
    if table is not None and table.size > MAX_INDEX:
        raise ValueError(f"block_table has shape {table.shape}: pass at most {MAX_INDEX:,} entries")
    if call.k_scale is not None:
        scales = np.stack(together(call.k_scale, call.v_scale))
    layout = CacheLayout(k_layout, v_layout, 0 if table is None else table.shape[1])
    return Stored(k, v, None if table is None else table.reshape(-1, 1), scales, layout)


def together(*arrays: Array) -> list[Array]:
    """Small arrays, all on the device if one is, so that they can be joined."""
    away = next((x for x in arrays if not isinstance(x, np.ndarray)), None)
    if away is None or not hasattr(away, "placed"):
        return list(arrays)
    return [away.placed(x) if isinstance(x, np.ndarray) else x for x in arrays]


def as_rows(cache: Array, order: str) -> tuple[Array, PoolLayout]:
    """An array of four axes as a gather reads it: in place, if its strides allow."""
    shape, size, view = tuple(cache.shape), cache.dtype.itemsize, view_of(cache)
    if view and (layout := _layout(shape, view.strides, order, size)):
        rows = view.memory[view.offset : view.offset + view.span(shape)]
        return rows.reshape(-1, layout.row), layout
    if layout := _layout(shape, dense_strides(shape), order, size):
        return cache, layout
    raise ValueError(
        f"a cache of shape {shape} has over {MAX_INDEX:,} slots of all heads in one sequence or "
        'page: use smaller pages, or cache_layout="HND"'
    )


def _layout(
    shape: tuple[int, ...], strides: tuple[int, ...], order: str, itemsize: int
) -> PoolLayout | None:
    """None if a gather can't read these strides."""
    *sizes, dim = by_head(shape, order)
    *steps, last = by_head(strides, order)
    steps = [step if size > 1 else 0 for size, step in zip(sizes, steps, strict=True)]
    row = math.gcd(dim, *steps)
    pages, _, page_size = sizes
    page, head, slot = (step // row for step in steps)
    # An axis of one element has any stride, so it takes that of "HND".
    slot = slot if page_size > 1 else dim // row
    head = head if sizes[1] > 1 else page_size * slot
    last_slot, last_head = (page_size - 1) * slot, (sizes[1] - 1) * head + dim // row
    spare = min(MAX_INDEX - 1, MAX_BYTES // (row * itemsize) - last_head) - last_slot
    if spare < 0 or (last != 1 and dim > 1) or not slot:
        return None
    slab = min(pages, spare // page + 1) if page else pages
    return PoolLayout(pages, page_size, dim, row, page, head, slot, slab)


def extent(call: Call, tokens: int, skipped: int = 0) -> np.ndarray:
    """A writer's, for so many tokens of each sequence, after `skipped` that it doesn't write."""
    return np.array([[tokens, call.lead + skipped, call.lead + call.capacity]], np.int32)


def padded(array: Array, shape: tuple[int, ...], fill: int = 0) -> Array:
    """A small array with `fill` after its end, along every axis that is shorter than `shape`."""
    for axis, size in enumerate(shape):
        if more := size - array.shape[axis]:
            rest = np.full_like(
                array, fill, shape=(*array.shape[:axis], more, *array.shape[axis + 1 :])
            )
            array = np.concatenate([array, rest], axis=axis)
    return array


def bucketed_entries(call: Call, batch: int) -> int:
    """The width of the launch's table of `batch` rows: one of a few, if the host holds it."""
    entries, page_size = call.block_table.shape[1], call.sizes["page_size"]
    slots = FEWEST_LISTED_SLOTS
    while slots < entries * page_size:
        slots *= 4
    is_small = slots <= MAX_CAPACITY and 4 * batch * (slots // page_size) < MAX_PADDED_BYTES
    return slots // page_size if is_small and isinstance(call.block_table, np.ndarray) else entries


def bucketed_table(call: Call, batch: int) -> Array | None:
    if call.block_table is None:
        return None
    return padded(call.block_table, (batch, bucketed_entries(call, batch)), -1)


def slabs_of(call: Call) -> int:
    """At most, the transfers that a gather takes, unless the cache is a sparse view."""
    pages = call.k_cache.shape[0]
    rows = math.prod(call.k_cache.shape[:3])
    nbytes = max(call.k_cache.nbytes, call.v_cache.nbytes)
    pages_a_slab = int(pages / max(rows / MAX_INDEX, nbytes / MAX_BYTES, 1))
    return ceil_div(pages, max(1, pages_a_slab))
