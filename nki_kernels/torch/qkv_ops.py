"""`qkv_projection` on tensors: its custom ops, gradients and DTensors."""

from collections.abc import Collection
from typing import Any

import torch
from torch import Tensor

from nki_kernels import checks
from nki_kernels.ops.qkv.arguments import VECTORS, WEIGHTS, check_shapes, has_cache
from nki_kernels.ops.qkv.input_gradient import QKV_INPUT_GRADIENT
from nki_kernels.ops.qkv.projection import QKV_PROJECTION, QKV_PROJECTION_CACHED
from nki_kernels.torch.arguments import check_numbers, check_optional, check_rank, check_tables
from nki_kernels.torch.autograd import (
    as_in_forward,
    differentiate_saving,
    input_gradients,
    learns,
    save,
)
from nki_kernels.torch.cache import Indices, Scale, as_indices, cache_options, local_shares
from nki_kernels.torch.library import Arguments, autocast_dtype, autocast_input, custom_op
from nki_kernels.torch.matmul_ops import beside, check_one_dtype, column_sums, matmul, summed
from nki_kernels.torch.normed import norm_gradients, normed_again
from nki_kernels.torch.sums import unshared

_TENSORS = ("x", *WEIGHTS, *VECTORS, "cos", "sin")
_OPS = torch.ops.nki_kernels


def qkv_projection(
    x: Tensor,
    wq: Tensor,
    wk: Tensor,
    wv: Tensor,
    *,
    head_dim: int,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    norm_offset: float = 0.0,
    q_bias: Tensor | None = None,
    k_bias: Tensor | None = None,
    v_bias: Tensor | None = None,
    q_norm_weight: Tensor | None = None,
    k_norm_weight: Tensor | None = None,
    cos: Tensor | None = None,
    sin: Tensor | None = None,
    interleaved: bool = False,
    out_layout: str = "HND",
    k_cache: Tensor | None = None,
    v_cache: Tensor | None = None,
    positions: Indices | None = None,
    block_table: Indices | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    cache_layout: str = "HND",
    return_x: bool = False,
) -> tuple[Tensor, ...]:
    """`nki_kernels.qkv_projection` on tensors, with a gradient for each but cos and sin.

    With `return_x`, x itself follows q, k and v. Take the layer's residual from that, and a kernel
    adds the two gradients of x. Writing to a cache has no gradient.
    """
    check_rank(0, x=x, wq=wq, wk=wk, wv=wv)
    terms = {"norm_weight": norm_weight, "q_bias": q_bias, "k_bias": k_bias, "v_bias": v_bias}
    terms |= {"q_norm_weight": q_norm_weight, "k_norm_weight": k_norm_weight}
    terms |= {"cos": cos, "sin": sin}
    check_optional(**terms)
    check_tables(cos, sin)
    check_numbers(eps=eps, norm_offset=norm_offset)
    options: Arguments = {"eps": eps, "norm_offset": norm_offset}
    options["head_dim"] = checks.integer("head_dim", head_dim)
    options["interleaved"] = checks.flag("interleaved", interleaved)
    options["out_layout"] = checks.choice("out_layout", out_layout, checks.LAYOUTS)
    tensors = {"x": x} | dict(zip(WEIGHTS, map(autocast_input, (wq, wk, wv)), strict=True)) | terms
    check_shapes(tensors | options)
    passes_x = checks.flag("return_x", return_x) and x.requires_grad
    cache: Arguments = {"k_cache": k_cache, "v_cache": v_cache}
    cache["positions"] = as_indices("positions", positions)
    cache |= cache_options(block_table, k_scale, v_scale, cache_layout)
    if has_cache(cache):
        made = _into_cache(tensors | options | cache | {"x": autocast_input(x)})
    elif learns(*tensors.values()):
        inputs = unshared(*tensors.values())
        made = _QkvProjection.apply(*inputs, options, autocast_dtype(x), passes_x)
    else:
        made = _forward(tensors | options | {"x": autocast_input(x)}, save=False)[:3]
    return (*made, x) if return_x and len(made) == 3 else made


def _check(arguments: Arguments) -> None:
    check_one_dtype(*(arguments[name] for name in ("x", *WEIGHTS)))
    check_shapes(arguments)


_projection = custom_op(QKV_PROJECTION, check=_check)
_cached = custom_op(QKV_PROJECTION_CACHED, check=_check)
_input_gradient = custom_op(QKV_INPUT_GRADIENT)


def _forward(arguments: Arguments, save: bool) -> tuple[Tensor, ...]:
    return _projection(**arguments | {"x": beside(arguments["wq"], 0, arguments["x"])}, save=save)


def _into_cache(arguments: Arguments) -> tuple[Tensor, ...]:
    """With a cache of DTensors, each device works on its own share, and so makes that of q."""
    k_cache, v_cache = arguments["k_cache"], arguments["v_cache"]
    check_rank(4, k_cache=k_cache, v_cache=v_cache)
    if learns(k_cache, v_cache, *(arguments[name] for name in _TENSORS)):
        raise ValueError(
            "writing to a cache has no gradient, but an argument requires one: "
            "call qkv_projection under torch.no_grad(), or without the cache"
        )
    if not hasattr(k_cache, "to_local"):
        return _cached(**arguments)[:3]
    from torch.distributed.tensor import Shard

    op = QKV_PROJECTION_CACHED
    made = _cached(**local_shares(op, k_cache, v_cache, arguments))[:3]
    own, axes = op.operands(arguments)["k_cache"], op.results(arguments)["q"]
    places = [Shard(axes.index(own[p.dim])) if p.is_shard() else p for p in k_cache.placements]
    return tuple(k_cache.from_local(each, k_cache.device_mesh, places) for each in made)


def _gradients(saved: Arguments, wanted: Collection[str]) -> dict[str, Tensor]:
    x, norm = saved["x"], (saved["eps"], saved["norm_offset"])
    found, d_sums = {}, []
    for name in "qkv":
        d_heads = _before_rope(saved, name)
        if (head_norm := saved.get(f"{name}_norm_weight")) is not None:
            both = _OPS.rms_norm_backward(saved[f"{name}_unnormed"], head_norm, d_heads, *norm)
            d_heads, found[f"{name}_norm_weight"] = both
        d_sums.append(d_heads.flatten(2))
    found |= _weight_gradients(saved, d_sums, wanted)
    if "x" in wanted or "norm_weight" in wanted:
        weights = (saved[name] for name in WEIGHTS)
        d_normed = _input_gradient(*d_sums, *weights, saved["head_dim"], x.dtype)
        around = None if saved.get("d_x") is None else summed(saved["d_x"], like=x)
        found |= norm_gradients(saved, d_normed, around)
    return found


def _before_rope(saved: Arguments, name: str) -> Tensor:
    """The gradient of q, k or v, turned back, as (batch, tokens, heads, dim)."""
    d_heads, layout = saved[f"d_{name}"], saved["out_layout"]
    if name != "v" and saved["cos"] is not None:
        tables = saved["cos"], saved["sin"], saved["interleaved"]
        return _OPS.rope_backward(d_heads, *tables, "NHD", layout)
    return d_heads if layout == "NHD" else _OPS.swap_heads(d_heads)


def _weight_gradients(
    saved: Arguments, d_sums: list[Tensor], wanted: Collection[str]
) -> dict[str, Tensor]:
    """And those of the biases."""
    normed, found = saved["x"], {}
    if any(name in wanted for name in WEIGHTS):
        normed = beside(saved["wq"], 0, normed_again(saved)).flatten(0, 1)
    for name, d_sum in zip("qkv", d_sums, strict=True):
        rows, weight, bias = d_sum.flatten(0, 1), f"w{name}", f"{name}_bias"
        if weight in wanted:
            found[weight] = matmul(rows, normed, None, rows.dtype, transpose_a=True)
        if bias in wanted:
            found[bias] = column_sums(rows, saved[bias].dtype).flatten()
    return found


differentiate_saving(QKV_PROJECTION, _gradients)


class _QkvProjection(torch.autograd.Function):
    """It keeps x, and what comes to a head's norm. The backward pass repeats only x's norm."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        *tensors, options, dtype, passes_x = inputs
        x = tensors[0]  # It is lowered here, so that its two gradients meet in its own dtype.
        arguments = dict(zip(_TENSORS, tensors, strict=True)) | options | {"x": x.to(dtype)}
        has_norms = arguments["q_norm_weight"] is not None or arguments["k_norm_weight"] is not None
        q, k, v, q_unnormed, k_unnormed = _forward(arguments, save=has_norms)
        kept = {"q_unnormed": q_unnormed, "k_unnormed": k_unnormed}
        save(ctx, (*_TENSORS, "options", "dtype", "passes_x"), arguments | kept)
        return (q, k, v, x.view_as(x)) if passes_x else (q, k, v)

    @staticmethod
    @as_in_forward
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        given = dict(zip(("d_q", "d_k", "d_v", "d_x"), (*upstream, None), strict=False))
        return input_gradients(ctx, _gradients, given)
