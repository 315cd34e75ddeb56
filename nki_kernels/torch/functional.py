"""Drop-ins for PyTorch's functions, with its signatures and meanings."""

import math

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from nki_kernels.ops import checks
from nki_kernels.ops.attention_options import check_window
from nki_kernels.torch import attention_ops, decode_ops
from nki_kernels.torch.arguments import (
    check_broadcasts,
    check_numbers,
    check_optional,
    check_rank,
    common_batch,
    refuse_dropout,
    shapes_of,
)
from nki_kernels.torch.library import autocast_input
from nki_kernels.torch.matmul_ops import product
from nki_kernels.torch.sums import add, broadcast
from nki_kernels.torch.tensors import FLOATS, check_floats, common_device, with_rank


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
    input: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> Tensor:
    """`torch.nn.functional.linear`, and in the same kernel an optional activation.

    `activation` is "relu", "gelu", "gelu_tanh", "silu", "sigmoid" or "tanh".
    """
    check_rank(1, input=input, weight=weight)
    check_optional(bias=bias)
    check_floats(input=input, weight=weight, bias=bias)
    if weight.ndim > 2 or weight.shape[-1] != input.shape[-1]:
        raise ValueError(
            f"weight has shape {tuple(weight.shape)}: for input of shape {tuple(input.shape)} "
            f"it must be (out_features, {input.shape[-1]})"
        )
    x = input.unsqueeze(0) if input.ndim == 1 else input
    w = weight.unsqueeze(0) if weight.ndim == 1 else weight
    shape = (*x.shape[:-1], w.shape[0])
    if bias is not None:
        check_broadcasts("bias", bias, "the result's", shape)
    if bias is None or math.prod(bias.shape[:-1]) == 1:
        row = bias if bias is None or bias.ndim == 1 else bias.reshape(bias.numel())
        row = None if row is None else broadcast(row, shape[-1:])
        result = product(x, w, row, transpose_b=True, activation=activation)
    elif activation is None:
        sums = product(x, w, None, torch.float32, transpose_b=True)
        result = add(sums, broadcast(bias, shape), autocast_input(x).dtype)
    else:
        raise ValueError(
            f"bias has shape {tuple(bias.shape)}: with an activation it must be ({shape[-1]},)"
        )
    if input.ndim == 1:
        result = result.squeeze(-2)
    return result.squeeze(-1) if weight.ndim == 1 else result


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
    boolean (True keeps), is added to the scores, or is a `CausalBias`. Given both, both apply.
    """
    refuse_dropout(dropout_p)
    _check_attention_operands(query, key, value)
    check_numbers(scale=scale)
    rank = max(query.ndim, key.ndim, value.ndim)
    q, k, v = (with_rank(x, max(rank, 4)) for x in (query, key, value))
    enable_gqa = checks.flag("enable_gqa", enable_gqa)
    heads, key_heads = _head_counts(q.shape[-3], k.shape[-3], v.shape[-3], enable_gqa)
    batch = common_batch(*(x.shape[:-3] for x in (q, k, v)), query=query, key=key, value=value)
    scores = (*batch, heads, q.shape[-2], k.shape[-2])

    bias = mask = None
    high = 0 if checks.flag("is_causal", is_causal) else None
    if isinstance(attn_mask, CausalBias):
        diagonal = _diagonal(attn_mask, *scores[-2:])
        high = diagonal if high is None else min(high, diagonal)
    elif attn_mask is not None:
        attn_mask = _four_axis_mask(attn_mask, scores)
        bias, mask = (None, attn_mask) if attn_mask.dtype == torch.bool else (attn_mask, None)
    q = _four_axes(q, batch, heads)
    k, v = _four_axes(k, batch, key_heads), _four_axes(v, batch, key_heads)
    out, _ = attention_ops.attention(q, k, v, bias, mask, high=high, scale=scale)
    return out if rank == 4 else out.reshape((*batch, *out.shape[1:])[-rank:])


def _check_attention_operands(query: Tensor, key: Tensor, value: Tensor) -> None:
    check_rank(2, query=query, key=key, value=value)
    check_floats(query=query, key=key, value=value)
    if query.shape[-1] != key.shape[-1] or key.shape[-2] != value.shape[-2]:
        raise ValueError(
            f"{shapes_of(query=query, key=key, value=value)}: "
            "give query and key one head dim, and key and value one length"
        )


def _diagonal(mask: CausalBias, queries: int, keys: int) -> int:
    """The last key that the first query sees. Such a mask's own elements mean nothing."""
    if mask.variant == CausalVariant.UPPER_LEFT:
        return 0
    if (mask.seq_len_q, mask.seq_len_kv) != (queries, keys):
        raise ValueError(
            f"attn_mask is for {mask.seq_len_q} queries and {mask.seq_len_kv} keys: "
            f"pass causal_lower_right({queries}, {keys})"
        )
    return keys - queries


def _head_counts(query: int, key: int, value: int, enable_gqa: bool) -> tuple[int, int]:
    """The kernel's heads and key heads, given those of the three tensors."""
    if query == key == value:
        return query, key
    heads = query if enable_gqa or query != 1 else key if key != 1 else value
    if enable_gqa and key and value and heads % key == 0 and heads % value == 0:
        return heads, key if key == value else heads
    if all(count == 1 or count == heads for count in (query, key, value)):
        return heads, key if key == value else heads
    remedy = "key's and value's must divide query's" if enable_gqa else "pass enable_gqa=True"
    raise ValueError(f"query, key and value have {query}, {key} and {value} heads: {remedy}")


def _four_axes(x: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """(..., some heads, rows, columns) as (batch, heads, rows, columns)."""
    *_, own, rows, columns = x.shape
    if own != heads:
        x = broadcast(x.unsqueeze(-3), (*batch, own, heads // own, rows, columns)).flatten(-4, -3)
    x = broadcast(x, (*batch, heads, rows, columns))
    return x if x.ndim == 4 else x.reshape(math.prod(batch), heads, rows, columns)


def _four_axis_mask(mask: Tensor, scores: tuple[int, ...]) -> Tensor:
    """A mask with four axes, each of the scores' size or of size 1."""
    check_rank(0, attn_mask=mask)
    if mask.dtype != torch.bool and mask.dtype not in FLOATS:
        raise TypeError(
            f"attn_mask has dtype {mask.dtype}: "
            "convert it to torch.bool, or to float32, bfloat16 or float16 to have it added"
        )
    check_broadcasts("attn_mask", mask, "the scores'", scores)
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
    check_rank(4, q=q, k=k, v=v)
    check_optional(bias=bias, mask=mask, segment_ids=segment_ids, sinks=sinks)
    check_numbers(scale=scale, softcap=softcap)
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
    check_rank(4, q=q, k_cache=k_cache, v_cache=v_cache)
    check_rank(1, lengths=lengths)
    check_optional(block_table=block_table, sinks=sinks)
    check_numbers(scale=scale, softcap=softcap)
    left, _ = check_window(window)  # new tokens are causal, so the right side hides nothing more
    window = None if left is None else left + 1
    tensors = (q, k_cache, v_cache, lengths, block_table, sinks)
    out, lse = decode_ops.decode_attention(*tensors, window, scale, softcap)
    return (out, lse) if return_lse else out
