"""What `torch.utils.flop_counter.FlopCounterMode` counts for our ops.

As for PyTorch's own, those are the matrix products, and attention counts every score, whatever its
mask hides.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only
from torch.utils.flop_counter import register_flop_formula

from nki_kernels.core.op import Op
from nki_kernels.sharding.run import call_of


def _dense(arguments: dict[str, Any], keys: int, v: Tensor) -> int:
    q = arguments["q"]
    return 2 * q.shape[:-1].numel() * keys * (q.shape[-1] + v.shape[-1])


def _attention(arguments: dict[str, Any]) -> int:
    return _dense(arguments, arguments["k"].shape[2], arguments["v"])


def _decode(arguments: dict[str, Any]) -> int:
    """The longest sequence's keys, or all slots if the host can't read the lengths."""
    cache, lengths, table = (arguments[name] for name in ("v_cache", "lengths", "block_table"))
    slots = _page_size(arguments, cache) * (1 if table is None else table.shape[1])
    return _dense(arguments, int(lengths.max()) if _is_known(lengths) else slots, cache)


def _varlen(arguments: dict[str, Any]) -> int:
    """Each sequence's own scores, or the most there can be if the host can't read the lengths."""
    q, v, table = arguments["q"], arguments["v"], arguments.get("block_table")
    bounds = arguments["cu_seqlens_q"], arguments["cu_seqlens_k"]
    if all(map(_is_known, bounds)):
        scores = int((bounds[0].diff().long() * bounds[1].diff()).sum())
        return 2 * scores * q.shape[1] * (q.shape[-1] + v.shape[-1])
    slots = len(v) if table is None else _page_size(arguments, v) * table.shape[1]
    return _dense(arguments, min(arguments["max_seqlen_k"] or slots, slots), v)


def _page_size(arguments: dict[str, Any], cache: Tensor) -> int:
    return cache.shape[1 if arguments.get("cache_layout") == "NHD" else 2]


def _is_known(lengths: Tensor) -> bool:
    return type(lengths) is Tensor and lengths.is_cpu and lengths.numel() > 0


_FORMULAS: dict[str, Callable[[dict[str, Any]], int]] = {
    "attention": _attention,
    "attention_backward": lambda arguments: 2 * _attention(arguments),
    "decode_attention": _decode,
    "decode_attention_backward": lambda arguments: 2 * _decode(arguments),
    "varlen_attention": _varlen,
    "varlen_attention_backward": lambda arguments: 2 * _varlen(arguments),
}


def count_flops(op: Op, body: Callable, by_name: Callable[[tuple], dict[str, Any]]) -> None:
    """By default they are the useful work in the op's description."""
    formula = _FORMULAS.get(op.name) or functools.partial(_described, body)

    def count(*args: Any, out_val: Any = None) -> int:
        with _disable_current_modes():
            return formula(by_name(args))

    register_flop_formula(getattr(torch.ops.nki_kernels, op.name), get_raw=True)(count)


def _described(body: Callable, arguments: dict[str, Any]) -> int:
    call = call_of(body, tree_map_only(Tensor, _shape_of, arguments))
    work = call and call.op.work(call)
    return round(work.flops) if work else 0


def _shape_of(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")
