"""The decode custom op. Its backward is the attention backward on the slots that it read."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from nki_kernels.core.axes import Axes
from nki_kernels.ops.attention.backward import attention_backward
from nki_kernels.ops.attention.decode import BACKWARD_SCHEMA, DECODE_ATTENTION
from nki_kernels.ops.rows.sums import SUM, sum_partials
from nki_kernels.torch.autograd import differentiate_by
from nki_kernels.torch.launch import run
from nki_kernels.torch.library import Arguments, custom_op
from nki_kernels.torch.sums import rounded


def _forward(arguments: Arguments) -> tuple[Tensor, Tensor]:
    sizes = {n: int(x) for n in ("window", "max_length") if (x := arguments[n]) is not None}
    return run(DECODE_ATTENTION.function, return_lse=True, **arguments | sizes)


def decode_attention_backward(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    lengths: Tensor,
    block_table: Tensor | None,
    sinks: Tensor | None,
    window: int | None,
    starts: Tensor | None,
    mask: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    cache_layout: str,
    **others: Any,
) -> tuple[Tensor | None, ...]:
    """The gradients of q, the caches and sinks. `attention_backward` takes `others` as they are."""
    if k_cache.itemsize == 1:
        raise NotImplementedError("decoding from an fp8 cache has no gradient: use torch.no_grad()")
    if cache_layout == "NHD":
        k_cache, v_cache = k_cache.transpose(1, 2), v_cache.transpose(1, 2)
    window = None if window is None else int(window)
    reach = math.inf if window is None else window + q.shape[2] - 1
    rows, used = _last_rows(k_cache, lengths, starts, mask, block_table, reach)
    k, v = (_with_spare_row(_rows_of(x))[rows].transpose(1, 2) for x in (k_cache, v_cache))
    shared = block_table is not None and block_table.numel() > 1
    d_q, d_k, d_v, _, d_sinks = run(
        attention_backward,
        *(q, k, v),
        causal=True,
        window=window,
        mask=used[:, None, None],
        sinks=sinks,
        grad_dtype="float32" if shared else None,
        **others,
    )
    rows, d_k, d_v = rows.flatten(), _rows_of(d_k), _rows_of(d_v)
    if block_table is not None and shared:
        spare = k_cache.shape[0] * k_cache.shape[2]
        rows, (d_k, d_v) = _sum_repeats(rows, [d_k, d_v], block_table.numel(), spare)
    d_sinks = None if sinks is None else rounded(d_sinks, sinks)
    d_k, d_v = (_as_cache(d, rows, x, cache_layout) for d, x in ((d_k, k_cache), (d_v, v_cache)))
    return rounded(d_q, q), d_k, d_v, d_sinks


def _rows_of(cache: Tensor) -> Tensor:
    """A cache as a row for each slot: (pages * slots, heads, dim)."""
    return cache.transpose(1, 2).flatten(0, 1)


def _with_spare_row(rows: Tensor) -> Tensor:
    return torch.cat([rows, rows.new_zeros((1, *rows.shape[1:]))])


def _last_rows(
    cache: Tensor,
    lengths: Tensor,
    starts: Tensor | None,
    mask: Tensor | None,
    block_table: Tensor | None,
    reach: float,
) -> tuple[Tensor, Tensor]:
    """The rows of each sequence's last `reach` keys, and which exist. The rest name a spare row.

    Every sequence then ends in the last column, so that one causal band serves them all.
    """
    pages, _, page_size, _ = cache.shape
    own_page = torch.arange(pages, device=cache.device)[:, None]
    table = own_page if block_table is None else block_table.to(cache.device)
    count = int(min(table.shape[1] * page_size, reach))
    behind = torch.arange(-count, 0, device=cache.device)
    positions = lengths.to(cache.device).long()[:, None] + behind
    used = positions >= (0 if starts is None else starts.to(cache.device)[:, None])
    positions = positions.clamp(min=0)
    if mask is not None:
        used = used & mask.expand(len(table), -1).gather(1, positions)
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


def _as_cache(gradient: Tensor, rows: Tensor, cache: Tensor, layout: str) -> Tensor:
    """The gradients of some rows in the cache's layout, with zeros for all others."""
    pages, heads, page_size, dim = cache.shape
    whole = cache.new_zeros((pages * page_size + 1, heads, dim))
    whole = whole.index_put((rows,), rounded(gradient, cache))
    by_page = whole[:-1].unflatten(0, (pages, page_size))
    by_page = by_page if layout == "NHD" else by_page.transpose(1, 2)
    return by_page.clone(memory_format=torch.contiguous_format)


def _operands(arguments: Mapping[str, Any]) -> Axes:
    rows = DECODE_ATTENTION.results({})
    return {**DECODE_ATTENTION.operands(arguments), **rows, **{f"d_{n}": rows[n] for n in rows}}


_BACKWARD = dataclasses.replace(
    DECODE_ATTENTION,
    function=decode_attention_backward,
    operands=_operands,
    results=lambda arguments: {
        f"d{name}": _operands(arguments)[name] for name in ("q", "k_cache", "v_cache", "sinks")
    },
    reduction=SUM,
    schema=BACKWARD_SCHEMA,
    autocast=False,
)

decode_attention = custom_op(DECODE_ATTENTION, _forward)
custom_op(_BACKWARD, lambda arguments: decode_attention_backward(**arguments))
differentiate_by(DECODE_ATTENTION, _BACKWARD)
