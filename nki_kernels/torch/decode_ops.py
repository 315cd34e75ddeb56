"""The decode custom op. Its backward is the attention backward over the cache's valid slots."""

from typing import Any

import torch
from torch import Tensor

from nki_kernels.ops import decode_attention as decode_op
from nki_kernels.torch.attention_ops import attention_backward, fake_attention
from nki_kernels.torch.launch import run
from nki_kernels.torch.library import define
from nki_kernels.torch.tensors import check_floats


@define(fake_attention, autocast=("q", "k_cache", "v_cache"))
def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    block_table: Tensor | None = None,
    sinks: Tensor | None = None,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
) -> tuple[Tensor, Tensor]:
    """The output and log-sum-exp of `nki_kernels.decode_attention`."""
    check_floats(q=q, k_cache=k_cache, v_cache=v_cache, sinks=sinks)
    return run(
        decode_op.decode_attention,
        *(q, k_cache, v_cache, lengths),
        block_table=block_table,
        sinks=sinks,
        window=None if window is None else int(window),
        scale=scale,
        softcap=softcap,
        return_lse=True,
    )


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.numbers = inputs[6:]
    ctx.set_materialize_grads(False)


def _backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    q, k_cache, v_cache, lengths, block_table, sinks, out, lse = ctx.saved_tensors
    window, scale, softcap = ctx.numbers
    # Entries of the table past a sequence's end may be anything; their gradients are zero.
    pages = None if block_table is None else block_table.clamp(0, k_cache.shape[0] - 1).long()
    k, v = _gather(k_cache, pages), _gather(v_cache, pages)
    mask = _visible(lengths, q.shape[2], k.shape[2], window)
    used = mask.any(dim=2).unsqueeze(-1)
    k, v = k.where(used, 0), v.where(used, 0)  # unused slots may hold NaN
    d_out = torch.zeros_like(out) if d_out is None else d_out
    d_q, d_k, d_v, _, d_sinks = attention_backward(
        q, k, v, out, lse, d_out, d_lse, None, mask, None, sinks, None, None, scale, softcap
    )
    d_k, d_v = _scatter(d_k, pages, k_cache), _scatter(d_v, pages, v_cache)
    return (d_q, d_k, d_v, None, None, None if sinks is None else d_sinks, None, None, None)


def _visible(lengths: Tensor, queries: int, slots: int, window: int | None) -> Tensor:
    """(batch, 1, queries, slots): the slots that each new token attends to."""
    # Counting with cumsum, not arange, keeps these DTensors if the lengths are one.
    new, slot = (lengths.new_ones(count).cumsum(0) for count in (queries, slots))
    age = lengths.reshape(-1, 1, 1, 1) - queries + new[:, None] - slot
    return age >= 0 if window is None else (age >= 0) & (age < window)


def _gather(cache: Tensor, pages: Tensor | None) -> Tensor:
    """A paged cache as (batch, heads, slots, dim)."""
    return cache if pages is None else cache[pages].transpose(1, 2).flatten(2, 3)


def _scatter(gradient: Tensor, pages: Tensor | None, cache: Tensor) -> Tensor:
    """The gradient of `_gather`."""
    if pages is None:
        return gradient
    by_page = gradient.unflatten(2, (pages.shape[1], cache.shape[2])).transpose(1, 2)
    return torch.zeros_like(cache).index_add(0, pages.flatten(), by_page.flatten(0, 1))


decode_attention.register_autograd(_backward, setup_context=_save)
