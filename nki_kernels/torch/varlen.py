"""`varlen_attention` on tensors."""

import torch
from torch import Tensor

from nki_kernels import checks
from nki_kernels.torch import attention_ops
from nki_kernels.torch.arguments import check_numbers, check_optional, check_rank
from nki_kernels.torch.cache import Indices, Scale, as_indices, cache_options, replicated_like
from nki_kernels.torch.functional import rate_and_seed


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Indices,
    cu_seqlens_k: Indices,
    *,
    block_table: Indices | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    scale: float | None = None,
    causal: bool = False,
    window: int | tuple[int | None, int | None] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout: float = 0.0,
    seed: int | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    cache_layout: str = "HND",
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """`nki_kernels.varlen_attention` on tensors. Packed q, k and v, and sinks, have gradients."""
    check_rank(3, q=q, k=k, v=v)
    check_optional(sinks=sinks)
    check_numbers(
        scale=scale, softcap=softcap, max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k
    )
    wants = any(x is not None and x.requires_grad for x in (q, k, v, sinks))
    if block_table is not None and wants and torch.is_grad_enabled():
        raise ValueError(
            "attention over a block_table has no gradient, but an argument requires one: "
            "call it under torch.no_grad(), or pack the keys"
        )
    left, right = attention_ops.window_sides(window)
    rate, signs = rate_and_seed(q.transpose(0, 1)[None], dropout_p, dropout, seed)
    bounds = {"cu_seqlens_q": cu_seqlens_q, "cu_seqlens_k": cu_seqlens_k}
    places = {name: as_indices(name, x) for name, x in bounds.items()}
    places |= cache_options(block_table, k_scale, v_scale, cache_layout)
    out, lse = attention_ops.varlen_attention(
        q, k, v, **replicated_like(q, places), sinks=sinks, seed=signs, dropout=rate, left=left,
        right=0 if checks.flag("causal", causal) else right, scale=scale, softcap=softcap,
        max_seqlen_q=max_seqlen_q, max_seqlen_k=max_seqlen_k,
    )  # fmt: skip
    return (out, lse) if return_lse else out
