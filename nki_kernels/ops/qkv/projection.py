"""`nk.qkv_projection`, and its description."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nki_kernels.arrays import Array, Spec, with_rank
from nki_kernels.core.axes import Axes, Multiple, in_layout
from nki_kernels.core.op import Arrays, Call, Case, Op, Positions
from nki_kernels.core.partition import split
from nki_kernels.core.run import run
from nki_kernels.kernels.attention.cache_records import CacheLayout
from nki_kernels.kernels.qkv.records import QkvPlan
from nki_kernels.kernels.spans import TILE
from nki_kernels.ops.attention import cache
from nki_kernels.ops.matmul.quantize import quantize
from nki_kernels.ops.matmul.weights import stored
from nki_kernels.ops.qkv.arguments import BIASES, HEAD_NORMS, WEIGHTS, check_qkv
from nki_kernels.ops.qkv.plan import plan, work
from nki_kernels.ops.rows.rms_norm import RMS_NORM
from nki_kernels.runtime.kernel import load
from nki_kernels.sharding.mesh import Mesh
from nki_kernels.sharding.run import run_on


def qkv_projection(
    x: Array,
    wq: Array,
    wk: Array,
    wv: Array,
    *,
    head_dim: int,
    norm_weight: Array | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    q_bias: Array | None = None,
    k_bias: Array | None = None,
    v_bias: Array | None = None,
    q_norm_weight: Array | None = None,
    k_norm_weight: Array | None = None,
    cos: Array | None = None,
    sin: Array | None = None,
    interleaved: bool = False,
    out_layout: str = "HND",
    k_cache: Array | None = None,
    v_cache: Array | None = None,
    positions: Array | None = None,
    block_table: Array | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    cache_layout: str = "HND",
    save: bool = False,
    mesh: Mesh | int | None = None,
) -> tuple[Array, ...]:
    """Queries, keys and values from a layer's input, as `attention` takes them, in one launch.

    With `h = rms_norm(x, norm_weight)`, q is `rope(rms_norm(h @ wq.T + q_bias, q_norm_weight))`,
    where the second norm is over each head. k is alike, and v is `h @ wv.T + v_bias`. Each step
    whose array is None is left out.

    Args:
        x: (batch, tokens, hidden) in bfloat16, float16 or float32.
        wq, wk, wv: (heads * head_dim, hidden) in x's dtype, or `Quantized`. wq has a multiple of
            the others' heads.
        norm_weight: (hidden,).
        eps, norm_offset: the `eps` and `offset` of every norm. Gemma's offset is 1.
        q_bias, k_bias, v_bias: one for each row of their weight.
        q_norm_weight, k_norm_weight: (head_dim,), as in Qwen3 and Gemma 3.
        cos, sin, interleaved: as in `rope`.
        out_layout: "HND" for (batch, heads, tokens, head_dim), or "NHD" for (batch, tokens, heads,
            head_dim), whose first two axes together are the tokens of `varlen_attention`.
        k_cache, v_cache, positions: k and v are also written there, in place, as by `append_kv`.
        block_table, k_scale, v_scale, cache_layout: as in `append_kv`.
        save: also return q and k as they come to their norm, laid out as "NHD".
        mesh: devices to share the work, over "batch", "m" (the tokens) and "heads" (those of k).
    """
    arguments = check_qkv(locals())
    dtypes = dict.fromkeys(QKV_PROJECTION.wanted(arguments), arguments["x"].dtype.name)
    writes = k_cache is not None and 0 not in arguments["x"].shape[:2]
    op = QKV_PROJECTION_CACHED if writes else QKV_PROJECTION
    made = run_on(mesh, Call(op, arguments, dtypes))
    return tuple(made[name] for name in dtypes)


def head_axes(arguments: Mapping[str, Any], times: int) -> list[Multiple]:
    """Of q, k and v, with so many elements a head. "heads" counts k's, each with its queries."""
    group = arguments["wq"].shape[0] // arguments["wk"].shape[0]
    return [Multiple.of("heads", count * times) for count in (group, 1, 1)]


def _operands(arguments: Mapping[str, Any]) -> Axes:
    rows = head_axes(arguments, arguments["head_dim"])
    return {
        "x": ("batch", "m", "hidden"),
        **{name: (axis, "hidden") for name, axis in zip(WEIGHTS, rows, strict=True)},
        "norm_weight": ("hidden",),
        **{name: (axis,) for name, axis in zip(BIASES, rows, strict=True)},
        **dict.fromkeys(HEAD_NORMS, ("dim",)),
        **dict.fromkeys(("cos", "sin"), ("batch", "m", "rotary")),
    }


def _results(arguments: Mapping[str, Any]) -> Axes:
    q, k, v = (("batch", heads, "m", arguments["head_dim"]) for heads in head_axes(arguments, 1))
    layout = arguments.get("out_layout")
    results = {"q": in_layout(q, layout), "k": in_layout(k, layout), "v": in_layout(v, layout)}
    return results | {"q_unnormed": in_layout(q, "NHD"), "k_unnormed": in_layout(k, "NHD")}


def _simplified(call: Call) -> Call:
    if call.sizes["hidden"] == 0:
        # A kernel takes no empty tensor. A sum of no products is a sum of one product of zeros.
        shapes = {name: (*call.arguments[name].shape[:-1], 1) for name in ("x", *WEIGHTS)}
        zeros = {name: call.zeros(shape, call.x.dtype) for name, shape in shapes.items()}
        return call.given(norm_weight=None, **zeros)
    return call


def _launch(call: Call, plan: QkvPlan) -> Arrays:
    x, norm_weight = call.x, call.norm_weight
    if norm_weight is not None and x.dtype.name == "float16":
        # The kernel rounds x * weight before it divides, which float16 lacks the range for.
        norm = {"x": x, "weight": norm_weight, "eps": call.eps, "offset": call.norm_offset}
        x = run(Call(RMS_NORM, norm | {"residual": None}, {"out": "float16"}))["out"]
        norm_weight = None
    weights = [part for name in WEIGHTS for part in stored(with_rank(call.arguments[name], 3))]
    vectors = [_row(norm_weight, 2), *(_row(call.arguments[name], 3) for name in BIASES)]
    vectors += [_row(call.arguments[name], 2) for name in HEAD_NORMS]
    kernel = load("nki_kernels.kernels.qkv.kernel:qkv_kernel")
    written, layout = _cache(call) if "k_cache" in call.operands else ([None] * 6, None)
    tensors = x, *weights, *vectors, call.cos, call.sin, *written
    made = kernel.updating(*cache.CACHES)(*tensors, replace(plan, cache=layout))
    return dict(zip(call.dtypes, made, strict=False))


def _cache(call: Call) -> tuple[list[Array | None], CacheLayout]:
    batch, tokens, _ = call.x.shape
    at = cache.stored(call.given(block_table=cache.bucketed_table(call, batch)))
    where = call.positions.reshape(batch, 1), cache.extent(call, tokens, call.skipped)
    return [at.k, at.v, at.table, *where, at.scales], at.layout


def _row(vector: Array | None, rank: int) -> Array | None:
    return None if vector is None else vector.reshape(*[1] * (rank - 1), -1)


def _case(
    x: tuple[int, int, int], heads: int, kv_heads: int, dim: int, *vectors: str, **options: Any
) -> dict[str, Any]:
    """In bfloat16, with the named `vectors`."""
    rows = dict(zip(WEIGHTS, (heads * dim, kv_heads * dim, kv_heads * dim), strict=True))
    sizes = dict(zip(BIASES, rows.values(), strict=True)) | {"norm_weight": x[2]}
    shapes: dict[str, tuple[int, ...]] = {"x": x} | {name: (n, x[2]) for name, n in rows.items()}
    shapes |= {name: (sizes.get(name, dim),) for name in vectors}
    if rotary := options.pop("rotary", 0):
        shapes |= dict.fromkeys(("cos", "sin"), (*x[:2], rotary))
    arrays: Arrays = {name: Spec(shape, "bfloat16") for name, shape in shapes.items()}
    if codes := options.pop("codes", None):
        arrays |= {name: quantize(arrays[name], codes) for name in WEIGHTS}
    return arrays | {"head_dim": dim} | options


_PAGES = {
    **dict.fromkeys(cache.CACHES, Spec((4, 2, 16, 64), "bfloat16")),
    "block_table": np.array([[3, 0], [1, 2]], np.int32),
    "positions": np.array([14, 0], np.int32),
}
_TENSORS = (
    "Tensor x, Tensor wq, Tensor wk, Tensor wv, Tensor? norm_weight, Tensor? q_bias, "
    "Tensor? k_bias, Tensor? v_bias, Tensor? q_norm_weight, Tensor? k_norm_weight, "
    "Tensor? cos, Tensor? sin"
)
_OPTIONS = (
    "int head_dim, float eps=1e-06, float norm_offset=0.0, bool interleaved=False, "
    'str out_layout="HND", bool save=False'
)
_RESULTS = "(Tensor, Tensor, Tensor, Tensor, Tensor)"

QKV_PROJECTION = Op(
    function=qkv_projection,
    operands=_operands,
    results=_results,
    mesh=("batch", "m", "heads"),
    cuts=[{"batch": 1}, {"m": TILE}, {"heads": 1}],
    work=work,
    simplified=_simplified,
    plans=plan,
    launch=_launch,
    schema=f"({_TENSORS}, {_OPTIONS}) -> {_RESULTS}",
    autocast=True,
    weights=WEIGHTS,
    saved=("q_unnormed", "k_unnormed"),
    cases={
        "llama": Case(_case((1, 140, 300), 4, 2, 64, "norm_weight", rotary=64), quick=True),
        "norms-of-heads": Case(
            _case((3, 50, 200), 2, 1, 80, *BIASES, *HEAD_NORMS, rotary=32, interleaved=True)
        ),
        "one-token": Case(_case((5, 1, 4200), 2, 2, 128, "norm_weight", norm_offset=1.0)),
        "in-8-bits": Case(_case((1, 9, 300), 2, 2, 64, "norm_weight", save=True, codes="fp8")),
        "into-pages": Case(_case((2, 3, 200), 2, 2, 64, rotary=64) | _PAGES),
        "many-tokens": Case(_case((1, 1100, 1100), 1, 1, 32, "norm_weight", out_layout="NHD")),
    },
)


def qkv_projection_cached(**arguments: Any) -> tuple[Array, ...]:
    """`qkv_projection` with a cache, which in PyTorch is an op of its own, with no gradient."""
    return qkv_projection(**arguments)


def _cached_operands(arguments: Mapping[str, Any]) -> Axes:
    of_cache = cache.cache_axes(arguments, ("dim", "dim")).items()
    renamed = {
        name: tuple("heads" if x == "kv_heads" else x for x in axes) for name, axes in of_cache
    }
    return {**_operands(arguments), **renamed, "positions": ("batch",)}


_SLOTS = Positions(
    axes=("m",),
    shifted=lambda call, spans: {"skipped": call.skipped + spans["m"].start},
    reach=lambda call, spans: call.whole["m"],
    shares=lambda call, count: [{"m": tokens} for tokens in split(call.whole["m"], count)],
)

QKV_PROJECTION_CACHED = replace(
    QKV_PROJECTION,
    function=qkv_projection_cached,
    operands=_cached_operands,
    positions=_SLOTS,
    updates=cache.CACHES,
    on_host=("positions", "block_table", "k_scale", "v_scale"),
    gathered=("pages",),
    schema=(
        f"({_TENSORS}, Tensor(a!) k_cache, Tensor(b!) v_cache, Tensor positions, "
        f"Tensor? block_table, Tensor? k_scale, Tensor? v_scale, str cache_layout, {_OPTIONS}) "
        f"-> {_RESULTS}"
    ),
    autocast=False,
    cases={},
)
