"""`nk.qkv_projection`, and its description."""

from collections.abc import Mapping
from typing import Any

from nki_kernels.arrays import Array, Spec, with_rank
from nki_kernels.core.axes import Axes, Multiple, in_layout
from nki_kernels.core.op import Arrays, Call, Case, Op, Work
from nki_kernels.core.run import run
from nki_kernels.kernels.qkv.records import QkvPlan
from nki_kernels.kernels.spans import TILE
from nki_kernels.ops.matmul.quantize import quantize
from nki_kernels.ops.matmul.weights import stored
from nki_kernels.ops.qkv.arguments import BIASES, HEAD_NORMS, WEIGHTS, check_qkv
from nki_kernels.ops.qkv.plan import plan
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
        save: also return q and k as they come to their norm, laid out as "NHD".
        mesh: devices to share the work, over "batch", "m" (the tokens) and "heads" (those of k).
    """
    arguments = check_qkv(locals())
    dtypes = dict.fromkeys(QKV_PROJECTION.wanted(arguments), arguments["x"].dtype.name)
    made = run_on(mesh, Call(QKV_PROJECTION, arguments, dtypes))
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
    made = kernel(x, *weights, *vectors, call.cos, call.sin, plan)
    return dict(zip(call.dtypes, made, strict=True))


def _row(vector: Array | None, rank: int) -> Array | None:
    return None if vector is None else vector.reshape(*[1] * (rank - 1), -1)


def _work(call: Call) -> Work:
    weights = sum(call.arguments[name].size for name in WEIGHTS)
    return Work(2 * call.sizes["batch"] * call.sizes["m"] * weights, call.x.dtype.name)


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


QKV_PROJECTION = Op(
    function=qkv_projection,
    operands=_operands,
    results=_results,
    mesh=("batch", "m", "heads"),
    cuts=[{"batch": 1}, {"m": TILE}, {"heads": 1}],
    work=_work,
    simplified=_simplified,
    plans=plan,
    launch=_launch,
    schema=(
        "(Tensor x, Tensor wq, Tensor wk, Tensor wv, Tensor? norm_weight, Tensor? q_bias, "
        "Tensor? k_bias, Tensor? v_bias, Tensor? q_norm_weight, Tensor? k_norm_weight, "
        "Tensor? cos, Tensor? sin, int head_dim, float eps=1e-06, float norm_offset=0.0, "
        'bool interleaved=False, str out_layout="HND", bool save=False) '
        "-> (Tensor, Tensor, Tensor, Tensor, Tensor)"
    ),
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
        "many-tokens": Case(_case((1, 1100, 1100), 1, 1, 32, "norm_weight", out_layout="NHD")),
    },
)
