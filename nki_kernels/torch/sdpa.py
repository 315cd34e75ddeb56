"""The drop-in for `scaled_dot_product_attention`: any rank and broadcast, as the op's four axes."""

import math

import torch
from torch import Tensor
from torch.nn.attention.bias import CausalBias, CausalVariant

from nki_kernels import checks
from nki_kernels.torch import attention_ops
from nki_kernels.torch.arguments import (
    check_broadcasts,
    check_numbers,
    check_rank,
    common_batch,
    shapes_of,
)
from nki_kernels.torch.sums import broadcast
from nki_kernels.torch.tensors import FLOATS, check_floats, with_rank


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
    """`torch.nn.functional.scaled_dot_product_attention`.

    As in PyTorch, `is_causal` aligns the first query with the first key, and `attn_mask` is
    boolean (True keeps), is added to the scores, or is a `CausalBias`. Given both, both apply.
    """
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
    seed = attention_ops.seed_tensor(q, dropout_p, "dropout_p")
    out, _ = attention_ops.attention(
        q, k, v, bias, mask, high=high, scale=scale, seed=seed, dropout=dropout_p
    )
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
    heads = query if enable_gqa or query != 1 else (key if key != 1 else value)
    key_heads = key if key == value else heads
    if enable_gqa and key and value and heads % key == 0 and heads % value == 0:
        return heads, key_heads
    if all(count == 1 or count == heads for count in (query, key, value)):
        return heads, key_heads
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
