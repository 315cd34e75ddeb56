"""Drop-ins for `matmul` and `linear`, and our own attention functions on tensors."""

import math
from typing import Any

import torch
from torch import Tensor

from nki_kernels import checks
from nki_kernels.torch import attention_ops, decode_ops, matmul_ops, ops  # noqa: F401 (registers)
from nki_kernels.torch.arguments import (
    check_broadcasts,
    check_numbers,
    check_optional,
    check_rank,
    check_tables,
    common_batch,
)
from nki_kernels.torch.cache import Indices, Scale, as_indices, cache_options, replicated_like
from nki_kernels.torch.library import autocast_input
from nki_kernels.torch.matmul_ops import dtype_with, product
from nki_kernels.torch.sums import add, broadcast
from nki_kernels.torch.tensors import check_floats, common_device


def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.matmul`: vectors, matrices, and batches of matrices that broadcast."""
    check_rank(1, input=input, other=other)
    check_floats(input=input, other=other)
    if out is not None:
        return _matmul_into(out, input, other)
    common_batch(input.shape[:-2], other.shape[:-2], input=input, other=other)
    depth = other.shape[-min(other.ndim, 2)]
    if input.shape[-1] != depth:
        raise ValueError(
            f"input has shape {tuple(input.shape)} and other {tuple(other.shape)}: "
            f"input's last dimension must be {depth}"
        )
    a = input.unsqueeze(0) if input.ndim == 1 else input
    b = other.unsqueeze(0) if other.ndim == 1 else other
    result = product(a, b, transpose_b=other.ndim == 1)
    if input.ndim == 1:
        result = result.squeeze(-2)
    return result.squeeze(-1) if other.ndim == 1 else result


def _matmul_into(out: Tensor, input: Tensor, other: Tensor) -> Tensor:
    """As in PyTorch, a call with `out=` has no gradient, and autocast leaves it alone."""
    check_rank(0, out=out)
    device = common_device(input=input, other=other, out=out)
    if torch.is_grad_enabled() and any(x.requires_grad for x in (input, other, out)):
        raise ValueError("out= has no gradient, but an argument requires one: leave out= away")
    if out.dtype != input.dtype:
        raise TypeError(f"out has dtype {out.dtype}: it must be the product's, {input.dtype}")
    with torch.autocast("cpu" if out.is_meta else device.type, enabled=False):
        result = matmul(input, other)
    return (out if out.shape == result.shape else out.resize_(result.shape)).copy_(result)


def linear(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`torch.nn.functional.linear`, and in the same kernel an activation and a residual.

    `activation` is "relu", "gelu", "gelu_tanh", "silu", "sigmoid" or "tanh". The `residual` is
    added last, before the one rounding, and promotes the result's dtype as `+` would.
    """
    check_rank(1, input=input, weight=weight)
    check_optional(bias=bias, residual=residual)
    check_floats(input=input, weight=weight, bias=bias, residual=residual)
    if weight.ndim > 2 or weight.shape[-1] != input.shape[-1]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}: for input of shape {tuple(input.shape)} "
            f"it must be (out_features, {input.shape[-1]})"
        )
    x = input.unsqueeze(0) if input.ndim == 1 else input
    w = weight.unsqueeze(0) if weight.ndim == 1 else weight
    if residual is not None:
        shape = (*input.shape[:-1], *weight.shape[:-1])
        check_broadcasts("residual", residual, "the result's", shape)
        residual = broadcast(residual, shape)
        if input.ndim == 1 or weight.ndim == 1:
            residual = residual.reshape(*x.shape[:-1], w.shape[0])
    result = _linear(x, w, bias, activation, residual)
    if input.ndim == 1:
        result = result.squeeze(-2)
    return result.squeeze(-1) if weight.ndim == 1 else result


def _linear(
    x: Tensor, w: Tensor, bias: Tensor | None, activation: str | None, residual: Tensor | None
) -> Tensor:
    """The kernel adds a bias of one row. Any other is added to its unrounded sums."""
    x, shape = autocast_input(x), (*x.shape[:-1], w.shape[0])
    dtype = dtype_with(x.dtype, residual)
    if bias is not None:
        check_broadcasts("bias", bias, "the result's", shape)
    if bias is None or math.prod(bias.shape[:-1]) == 1:
        row = None if bias is None else broadcast(bias.flatten(), shape[-1:])
        out_dtype = None if dtype == x.dtype else dtype
        return product(x, w, row, out_dtype, False, True, activation, residual)
    if activation is not None:
        raise ValueError(
            f"bias has shape {tuple(bias.shape)}: with an activation it must be ({shape[-1]},)"
        )
    sums = product(x, w, None, torch.float32, transpose_b=True, residual=residual)
    return add(sums, broadcast(bias, shape), dtype)


def matmul_chain(a: Tensor, b0: Tensor, b1: Tensor, *, activation: str | None = None) -> Tensor:
    """`nki_kernels.matmul_chain` on tensors. Its backward computes the middle again."""
    check_rank(1, a=a)
    check_rank(2, b0=b0, b1=b1)
    return matmul_ops.matmul_chain(a, b0, b1, activation=activation)


def softmax(x: Tensor) -> Tensor:
    """`nki_kernels.softmax` on a tensor: over its last axis, with a gradient."""
    check_rank(1, x=x)
    return torch.ops.nki_kernels.softmax(x)


def rms_norm(
    x: Tensor,
    weight: Tensor,
    *,
    eps: float = 1e-6,
    offset: float = 0.0,
    residual: Tensor | None = None,
) -> Tensor:
    """`nki_kernels.rms_norm` on tensors, with gradients for x, the weight and the residual."""
    check_rank(1, x=x, weight=weight)
    check_optional(residual=residual)
    check_numbers(eps=eps, offset=offset)
    return torch.ops.nki_kernels.rms_norm(x, weight, eps, offset, residual)


def rope(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    *,
    interleaved: bool = False,
    layout: str = "HND",
    out_layout: str | None = None,
) -> Tensor:
    """`nki_kernels.rope` on tensors, with a gradient for x."""
    check_rank(4, x=x)
    check_rank(2, cos=cos, sin=sin)
    check_tables(cos, sin)
    interleaved = checks.flag("interleaved", interleaved)
    return torch.ops.nki_kernels.rope(x, cos, sin, interleaved, layout, out_layout)


def rate_and_seed(
    q: Tensor, dropout_p: float, dropout: float, seed: int | None
) -> tuple[float, Tensor | None]:
    if dropout_p and dropout:
        raise ValueError("dropout_p and dropout are one option: pass only one of them")
    rate, name = (dropout, "dropout") if dropout else (dropout_p, "dropout_p")
    return rate, attention_ops.seed_tensor(q, rate, name, seed)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    causal: bool = False,
    window: int | tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    segment_ids: Tensor | None = None,
    sorted_segments: bool = False,
    key_spans: Indices | None = None,
    query_offset: int | Indices | None = None,
    sinks: Tensor | None = None,
    out_layout: str = "HND",
    return_lse: bool = False,
    dropout_p: float = 0.0,
    dropout: float = 0.0,
    seed: int | None = None,
) -> Tensor | tuple[Tensor, Tensor]:
    """`nki_kernels.attention` on tensors, with gradients for q, k, v, bias and sinks.

    Here `causal` aligns the last query with the last key. `dropout_p` is PyTorch's name for
    `dropout`. Without a `seed`, its mask follows `torch.manual_seed`.
    """
    check_rank(4, q=q, k=k, v=v)
    check_optional(bias=bias, mask=mask, segment_ids=segment_ids, sinks=sinks)
    check_numbers(scale=scale, softcap=softcap)
    left, right = attention_ops.window_sides(window)
    own: Any = k.shape[2] - q.shape[2]  # query i's own key is key i + own
    if isinstance(query_offset, (int, torch.SymInt)):
        own, query_offset = query_offset, None
    low = None if left is None else own - left
    high = own if checks.flag("causal", causal) else None if right is None else own + right
    places: dict[str, Any] = {"key_spans": key_spans, "query_offset": query_offset}
    rate, signs = rate_and_seed(q, dropout_p, dropout, seed)
    out, lse = attention_ops.attention(
        q, k, v, bias=bias, mask=mask, segment_ids=segment_ids, sinks=sinks, low=low, high=high,
        scale=scale, softcap=softcap, seed=signs, dropout=rate,
        **replicated_like(q, {name: as_indices(name, x) for name, x in places.items()}),
        sorted_segments=checks.flag("sorted_segments", sorted_segments),
        out_layout=checks.choice("out_layout", out_layout, checks.LAYOUTS),
    )  # fmt: skip
    return (out, lse) if return_lse else out


def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Indices,
    *,
    starts: Indices | None = None,
    mask: Tensor | None = None,
    max_length: int | None = None,
    block_table: Indices | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    cache_layout: str = "HND",
    scale: float | None = None,
    window: int | tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`nki_kernels.decode_attention` on tensors, with gradients unless the cache is fp8."""
    check_rank(4, q=q, k_cache=k_cache, v_cache=v_cache)
    check_optional(mask=mask, sinks=sinks)
    check_numbers(scale=scale, softcap=softcap)
    left, _ = attention_ops.window_sides(window)  # New tokens are causal: no right side counts.
    keys = {"lengths": as_indices("lengths", lengths), "starts": as_indices("starts", starts)}
    check_rank(1, lengths=keys["lengths"])  # type: ignore[arg-type]
    keys |= cache_options(block_table, k_scale, v_scale, cache_layout) | {"mask": mask}
    out, lse = decode_ops.decode_attention(
        q, k_cache, v_cache, **replicated_like(q, keys), sinks=sinks, scale=scale, softcap=softcap,
        window=None if left is None else left + 1, max_length=max_length,
    )  # fmt: skip
    return (out, lse) if return_lse else out
