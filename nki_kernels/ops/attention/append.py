"""`nk.append_kv`, its description, and the rule of thumb that plans it."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array, Spec
from nki_kernels.core import costs
from nki_kernels.core.axes import Axes
from nki_kernels.core.op import Arrays, Call, Case, Op, Priced, Work
from nki_kernels.kernels.spans import TILE, ceil_div
from nki_kernels.ops.attention import cache
from nki_kernels.runtime.kernel import load
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.run import run_on

STEP_ELEMENTS = 4096
"""Of a token in one transfer."""
MAX_SEQUENCES = 4096


def append_kv(
    k_cache: Array,
    v_cache: Array,
    k: Array,
    v: Array,
    positions: Array,
    *,
    block_table: Array | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    cache_layout: str = "HND",
    mesh: Any = None,
) -> tuple[Array, Array]:
    """Write new keys and values into a KV cache, in place, and return the two caches.

    Args:
        k_cache: (batch, kv_heads, capacity, dim), or with a `block_table`
            (pages, kv_heads, page_size, dim). It has k's dtype, or is fp8. It may be a view.
        v_cache: like `k_cache`, with any head dim.
        k: (batch, kv_heads, new tokens, dim), in bfloat16, float16 or float32.
        v: like `k`, with `v_cache`'s head dim.
        positions: (batch,) integers: each sequence's first new slot.
        block_table: (batch, pages a sequence) integers: each sequence's pages, in order.
        k_scale: a number, or one for each key head. An fp8 cache gets `k / k_scale`, and its
            largest number in place of what is larger.
        v_scale: the same for `v`.
        cache_layout: "HND" as above, or "NHD" if the caches have slots before heads.
        mesh: devices to shard the batch or the heads over.
    """
    call = _call(locals())
    run_on(mesh, call if call.k.size else call.given(k_cache=None, v_cache=None))
    return k_cache, v_cache


def _call(given: Mapping[str, Any]) -> Call:
    k, v = checks.array("k", given["k"]), checks.array("v", given["v"])
    checks.same_dtype(k=k, v=v)
    checks.rank("k", k, "batch", "kv_heads", "new tokens", "dim")
    batch, _, tokens, _ = k.shape
    arguments = cache.check_cache(given, batch, k.dtype)
    for name, new in (("k", k), ("v", v)):
        shape = arguments[f"{name}_cache"].shape
        _, kv_heads, _, dim = cache.by_head(shape, arguments["cache_layout"])
        if new.shape != (batch, kv_heads, tokens, dim):
            raise ValueError(
                f"{name} has shape {new.shape}: for this {arguments['cache_layout']} cache it must "
                f"be (batch, kv_heads, new tokens, dim) = {(batch, kv_heads, tokens, dim)}"
            )
    arguments |= cache.check_positions(given, arguments, batch, tokens)
    return Call(APPEND_KV, {"k": k, "v": v} | arguments, {})


def _operands(arguments: Mapping[str, Any]) -> Axes:
    new = ("batch", "kv_heads", "tokens")
    axes = {"k": (*new, "dim"), "v": (*new, "v_dim"), "positions": ("batch",)}
    # It has no query heads, so what a mesh calls "heads" are the key heads.
    return {
        name: tuple("heads" if axis == "kv_heads" else axis for axis in names)
        for name, names in (axes | dict(cache.cache_axes(arguments))).items()
    }


def _bucket(call: Call) -> tuple[int, int]:
    """The sequences and tokens of the launch. Where the host knows the positions, these vary."""
    batch, _, tokens, _ = call.k.shape
    if not isinstance(call.positions, np.ndarray):
        return batch, tokens
    token_bytes = max(call.k.nbytes, call.v.nbytes) // (batch * tokens)
    for bits in (6, 2, 1):  # The coarsest of the powers of 64, 4 and 2 that stays small.
        more, longer = (1 << ceil_div((n - 1).bit_length(), bits) * bits for n in (batch, tokens))
        more = batch if call.block_table is None else more
        if more * longer * token_bytes <= cache.MAX_PADDED_BYTES:
            return more, longer
    return batch, tokens


def _plan(call: Call) -> Priced:
    """The plan is the number of heads in a transfer."""
    chip, lnc, (batch, tokens) = current().chip, current().lnc, _bucket(call)
    step_heads = min(call.k.shape[1], STEP_ELEMENTS // max(call.k.shape[3], call.v.shape[3]))
    tiles = ceil_div(batch, max(1, TILE // tokens)) * ceil_div(tokens, TILE)
    steps, slabs = 2 * ceil_div(call.k.shape[1], step_heads) // lnc, cache.slabs_of(call)
    ns = costs.launch_ns(lnc) + costs.dma_ns(chip, lnc, 2 * (call.k.nbytes + call.v.nbytes) / lnc)
    return Priced(step_heads, ns, 4 + tiles * (24 + 12 * slabs + steps * (3 + slabs)))


def _launch(call: Call, step_heads: int) -> Arrays:
    if not call.capacity:
        return {}
    (batch, tokens), extent = _bucket(call), cache.extent(call, call.k.shape[2])
    k, v = (cache.padded(x, (batch, x.shape[1], tokens)) for x in (call.k, call.v))
    positions = cache.padded(call.positions, (batch,), -1).reshape(batch, 1)
    at = cache.stored(call.given(block_table=cache.bucketed_table(call, batch)))
    kernel = load("nki_kernels.kernels.attention.append:append_kernel").updating(*cache.CACHES)
    kernel(k, v, at.k, at.v, at.table, positions, extent, at.scales, at.layout, step_heads)
    return {}


def _work(call: Call) -> Work:
    each_way = call.k.dtype.itemsize + (1 if call.k_scale is not None else call.k.dtype.itemsize)
    return Work(0, call.k.dtype.name, (call.k.size + call.v.size) * each_way)


def _case(pool: tuple, new: tuple, positions: list[int], dtype: str, **options: Any) -> Case:
    caches, tokens = Spec(pool, dtype), Spec(new, "bfloat16")
    arrays = {"k_cache": caches, "v_cache": caches, "k": tokens, "v": tokens}
    quick = options.pop("quick", False)
    return Case(arrays | {"positions": np.array(positions, np.int32)} | options, quick)


_TABLE = np.array([[5, 0, 3], [1, 4, 2]], np.int32)
APPEND_KV = Op(
    function=append_kv,
    operands=_operands,
    results=lambda arguments: {},
    updates=cache.CACHES,
    on_host=("positions", "block_table", "k_scale", "v_scale"),
    gathered=("pages",),
    mesh=("batch", "heads"),
    cuts=[{"batch": 1}, {"heads": 1}],
    longest={"batch": MAX_SEQUENCES},
    work=_work,
    plans=_plan,
    launch=_launch,
    schema=(
        "(Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor k, Tensor v, Tensor positions, "
        "Tensor? block_table=None, Tensor? k_scale=None, Tensor? v_scale=None, "
        'str cache_layout="HND") -> ()'
    ),
    cases={
        "paged": _case(
            (6, 2, 16, 64), (2, 2, 5, 64), [14, 0], "bfloat16", block_table=_TABLE, quick=True
        ),
        "one-token": _case((3, 2, 40, 64), (3, 2, 1, 64), [39, 0, 7], "bfloat16"),
        "fp8-nhd": _case(
            (1, 300, 2, 128),
            (1, 2, 200, 128),
            [90],
            "float8_e4m3",
            cache_layout="NHD",
            k_scale=0.25,
        ),
    },
)
