"""The decode custom op. Its backward is the attention backward on the slots that it read."""

import math
from typing import Any

import torch
from torch import Tensor

from nki_kernels.ops import attention_backward as backward_op
from nki_kernels.ops import decode_attention as decode_op
from nki_kernels.sharding.merge import sum_partials
from nki_kernels.torch.attention_ops import empty_gradients, fake_attention
from nki_kernels.torch.launch import run
from nki_kernels.torch.library import as_in_forward, define, note_settings
from nki_kernels.torch.tensors import check_floats, numpy_dtype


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


@define(lambda q, k, v, lengths, block_table, sinks, *others: empty_gradients(q, k, v, sinks))
def decode_attention_backward(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    block_table: Tensor | None,
    sinks: Tensor | None,
    out: Tensor,
    lse: Tensor,
    d_out: Tensor,
    d_lse: Tensor | None,
    window: int | None,
    scale: float | None,
    softcap: float | None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of q, the caches and sinks. Without sinks the last is an empty tensor."""
    window = None if window is None else int(window)
    reach = math.inf if window is None else window + q.shape[2] - 1
    rows, used = _last_rows(k_cache, lengths, block_table, reach)
    k, v = (_with_spare_row(_rows_of(x))[rows].transpose(1, 2) for x in (k_cache, v_cache))
    shared = block_table is not None and block_table.numel() > 1
    d_q, d_k, d_v, _, d_sinks = run(
        backward_op.attention_backward,
        *(q, k, v, out, lse, d_out),
        d_lse=d_lse,
        causal=True,
        window=window,
        mask=used[:, None, None],
        sinks=sinks,
        scale=scale,
        softcap=softcap,
        grad_dtype="float32" if shared else None,
    )
    rows, d_k, d_v = rows.flatten(), _rows_of(d_k), _rows_of(d_v)
    if block_table is not None and shared:
        spare = k_cache.shape[0] * k_cache.shape[2]
        rows, (d_k, d_v) = _sum_repeats(rows, [d_k, d_v], block_table.numel(), spare)
    d_sinks = q.new_empty(0) if sinks is None else _rounded(d_sinks, sinks)
    return _rounded(d_q, q), _as_cache(d_k, rows, k_cache), _as_cache(d_v, rows, v_cache), d_sinks


def _rows_of(cache: Tensor) -> Tensor:
    """A cache as a row for each slot: (pages * slots, heads, dim)."""
    return cache.transpose(1, 2).flatten(0, 1)


def _with_spare_row(rows: Tensor) -> Tensor:
    return torch.cat([rows, rows.new_zeros((1, *rows.shape[1:]))])


def _last_rows(
    cache: Tensor, lengths: Tensor, block_table: Tensor | None, reach: float
) -> tuple[Tensor, Tensor]:
    """The rows of each sequence's last `reach` keys, and which exist. The rest name a spare row.

    Every sequence then ends in the last column, so that one causal band serves them all.
    """
    pages, _, page_size, _ = cache.shape
    own_page = torch.arange(pages, device=cache.device)[:, None]
    table = own_page if block_table is None else block_table
    count = int(min(table.shape[1] * page_size, reach))
    positions = lengths.long()[:, None] + torch.arange(-count, 0, device=cache.device)
    used, positions = positions >= 0, positions.clamp(min=0)
    rows = table.long().gather(1, positions // page_size) * page_size + positions % page_size
    return rows.where(used, pages * page_size), used


def _sum_repeats(
    rows: Tensor, gradients: list[Tensor], most: int, spare: int
) -> tuple[Tensor, list[Tensor]]:
    """Add up the gradients of a row that is named up to `most` times, as shared pages are.

    Sorting makes a run of each row's terms. Every pass doubles how many of them the first holds.
    """
    rows, order = rows.sort(stable=True)
    gradients = [gradient[order] for gradient in gradients]
    count = len(rows)
    own = torch.arange(count, device=rows.device)
    for distance in (2**step for step in range((int(most) - 1).bit_length())):
        ahead = own + distance
        partners = ahead.where((ahead < count) & (rows.roll(-distance) == rows), count)
        gradients = [run(sum_partials, [x, _with_spare_row(x)[partners]]) for x in gradients]
    return rows.where((own == 0) | (rows.roll(1) != rows), spare), gradients


def _rounded(gradient: Tensor, like: Tensor) -> Tensor:
    if gradient.dtype == like.dtype:
        return gradient
    return run(sum_partials, [gradient], out_dtype=numpy_dtype(like.dtype))


def _as_cache(gradient: Tensor, rows: Tensor, cache: Tensor) -> Tensor:
    """The gradients of some rows in the cache's layout, with zeros for all others."""
    pages, heads, page_size, dim = cache.shape
    whole = cache.new_zeros((pages * page_size + 1, heads, dim))
    whole = whole.index_put((rows,), _rounded(gradient, cache))
    by_page = whole[:-1].unflatten(0, (pages, page_size)).transpose(1, 2)
    return by_page.clone(memory_format=torch.contiguous_format)


def _save(ctx: Any, inputs: tuple, output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*inputs[:6], *output)
    ctx.numbers = inputs[6:]
    ctx.set_materialize_grads(False)
    note_settings(ctx)


@as_in_forward
def _backward(ctx: Any, d_out: Tensor | None, d_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    *inputs, sinks, out, lse = ctx.saved_tensors
    d_out = torch.zeros_like(out) if d_out is None else d_out
    *d_qkv, d_sinks = decode_attention_backward(
        *inputs, sinks, out, lse, d_out, d_lse, *ctx.numbers
    )
    return (*d_qkv, None, None, None if sinks is None else d_sinks, None, None, None)


decode_attention.register_autograd(_backward, setup_context=_save)
