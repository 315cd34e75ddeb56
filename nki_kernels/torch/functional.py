"""Drop-ins for PyTorch's functions, with its signatures and meanings."""

import math

import torch
from torch import Tensor

from nki_kernels.ops import checks
from nki_kernels.ops.attention_options import check_window
from nki_kernels.torch import attention_ops, decode_ops
from nki_kernels.torch.matmul_ops import product
from nki_kernels.torch.tensors import with_rank


def matmul(input: Tensor, other: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`torch.matmul`: vectors, matrices, and batches of matrices that broadcast."""
    _check_rank(1, input=input, other=other)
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
    if other.ndim == 1:
        result = result.squeeze(-1)
    if out is None:
        return result
    if result.requires_grad:
        raise ValueError("out= has no gradient, but an operand requires one: leave out= away")
    if out.dtype != result.dtype:
        raise TypeError(f"out has dtype {out.dtype}: it must be the product's, {result.dtype}")
    return out.resize_(result.shape).copy_(result)


def linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    """`torch.nn.functional.linear`, and in the same kernel an optional activation.

    `activation` is "relu", "gelu", "gelu_tanh", "silu", "sigmoid" or "tanh".
    """
    _check_rank(1, input=input, weight=weight)
    _check_optional(bias=bias)
    if weight.ndim > 2 or weight.shape[-1] != input.shape[-1]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}: for input of shape {tuple(input.shape)} "
            f"it must be (out_features, {input.shape[-1]})"
        )
    x = input.unsqueeze(0) if input.ndim == 1 else input
    w = weight.unsqueeze(0) if weight.ndim == 1 else weight
    if bias is not None and bias.shape != w.shape[:1]:
        bias = _bias_row(bias, w.shape[0])
    result = product(x, w, bias, transpose_b=True, activation=activation)
    if input.ndim == 1:
        result = result.squeeze(-2)
    return result.squeeze(-1) if weight.ndim == 1 else result


def _bias_row(bias: Tensor, features: int) -> Tensor:
    """A single number, or a row with leading axes of size 1, as (features,)."""
    if bias.numel() != 1 and not bias.numel() == bias.shape[-1] == features:
        raise ValueError(f"bias has shape {tuple(bias.shape)}: it must be ({features},)")
    return bias.reshape(-1).expand(features)


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`torch.nn.functional.scaled_dot_product_attention`, without dropout.

    As in PyTorch, `is_causal` aligns the first query with the first key, and `attn_mask` is
    boolean (True keeps) or is added to the scores. Given both, both apply.
    """
    refuse_dropout(dropout_p)
    _check_rank(2, query=query, key=key, value=value)
    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v = (with_rank(x, max(rank, 4)) for x in (query, key, value))
    heads, key_heads = _head_counts(q.shape[-3], k.shape[-3], v.shape[-3], enable_gqa)
    try:
        batch = torch.broadcast_shapes(q.shape[:-3], k.shape[:-3], v.shape[:-3])
    except RuntimeError:
        shapes = ", ".join(str(tuple(x.shape)) for x in (query, key, value))
        raise ValueError(
            f"query, key and value have shapes {shapes}: give them one batch"
        ) from None
    queries, keys = q.shape[-2], k.shape[-2]

    bias = mask = None
    if attn_mask is not None:
        attn_mask = _four_axis_mask(attn_mask, (*batch, heads, queries, keys))
        bias, mask = (None, attn_mask) if attn_mask.dtype == torch.bool else (attn_mask, None)
    q = _four_axes(q, batch, heads)
    k, v = _four_axes(k, batch, key_heads), _four_axes(v, batch, key_heads)
    out, _ = attention_ops.attention(
        q, k, v, bias, mask, high=0 if is_causal else None, scale=scale
    )
    return out if rank == 4 else out.reshape((*batch, *out.shape[1:])[-rank:])


def refuse_dropout(probability: float) -> None:
    if probability != 0:
        raise ValueError(
            f"attention dropout is {probability}, but the kernels have no dropout: "
            "set it to 0, or put the model in eval mode"
        )


def _check_rank(least: int, **tensors: Tensor) -> None:
    for name, tensor in tensors.items():
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}: pass a torch.Tensor")
        if tensor.is_nested or tensor.layout != torch.strided:
            raise TypeError(f"{name} is a nested or sparse tensor: pass a dense one")
        if tensor.ndim < least:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}: it needs {least} or more dimensions"
            )


def _check_optional(**tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            _check_rank(0, **{name: tensor})


def _head_counts(query: int, key: int, value: int, enable_gqa: bool) -> tuple[int, int]:
    """The kernel's heads and key heads, given those of the three tensors."""
    if query == key == value:
        return query, key
    heads = query if enable_gqa else max(query, key, value)
    if enable_gqa and key and value and heads % key == 0 and heads % value == 0:
        return heads, key if key == value else heads
    if all(count == 1 or count == heads for count in (query, key, value)):
        return heads, max(key, value)
    remedy = "key's and value's must divide query's" if enable_gqa else "pass enable_gqa=True"
    raise ValueError(f"query, key and value have {query}, {key} and {value} heads: {remedy}")


def _four_axes(x: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """(..., some heads, rows, columns) as (batch, heads, rows, columns)."""
    if x.shape[-3] != heads:
        x = x.repeat_interleave(heads // x.shape[-3], dim=-3)
    if x.shape[:-3] != batch:
        x = x.expand(*batch, *x.shape[-3:])
    return x if x.ndim == 4 else x.reshape(math.prod(batch), *x.shape[-3:])


def _four_axis_mask(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    """A mask with four axes, each of the scores' size or of size 1."""
    _check_rank(0, attn_mask=mask)
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"attn_mask has dtype {mask.dtype}: it must be boolean or floating-point")
    sizes = zip(reversed(mask.shape), reversed(scores), strict=False)
    if mask.ndim > len(scores) or any(own != 1 and own != full for own, full in sizes):
        raise ValueError(
            f"attn_mask has shape {tuple(mask.shape)}: it must broadcast to the scores' {scores}"
        )
    mask = with_rank(mask, len(scores))
    shared = all(size == 1 for size in mask.shape[:-3])
    return _four_axes(mask, mask.shape[:-3] if shared else scores[:-3], mask.shape[-3])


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
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`nki_kernels.attention` on tensors, with gradients for q, k, v, bias and sinks.

    Here `causal` aligns the last query with the last key.
    """
    _check_rank(4, q=q, k=k, v=v)
    _check_optional(bias=bias, mask=mask, segment_ids=segment_ids, sinks=sinks)
    left, right = check_window(window)
    own = k.shape[2] - q.shape[2]  # query i's own key is key i + own
    low = None if left is None else own - left
    high = own if checks.flag("causal", causal) else None if right is None else own + right
    tensors = (q, k, v, bias, mask, segment_ids, sinks)
    out, lse = attention_ops.attention(*tensors, low, high, scale, softcap)
    return (out, lse) if return_lse else out


def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    *,
    block_table: Tensor | None = None,
    scale: float | None = None,
    window: int | tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`nki_kernels.decode_attention` on tensors, with gradients for q, the caches and sinks."""
    _check_rank(4, q=q, k_cache=k_cache, v_cache=v_cache)
    _check_rank(1, lengths=lengths)
    _check_optional(block_table=block_table, sinks=sinks)
    left, _ = check_window(window)  # new tokens are causal, so the right side hides nothing more
    window = None if left is None else left + 1
    tensors = (q, k_cache, v_cache, lengths, block_table, sinks)
    out, lse = decode_ops.decode_attention(*tensors, window, scale, softcap)
    return (out, lse) if return_lse else out
