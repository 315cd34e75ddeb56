"""transformers' continuous batching, which lays the tokens of all requests end to end."""

import functools
from typing import Any

import torch
from torch import Tensor

from nki_kernels.torch.varlen import varlen_attention


def allow_continuous_batching(name: str) -> None:
    """Its manager refuses every attention but three, or replaces it, and has no way to add one."""
    from transformers.generation import continuous_batching

    manager = continuous_batching.ContinuousBatchingManager
    stock = getattr(manager, "switch_to_cb_friendly_attn", None)

    def switch(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config._attn_implementation != name:
            stock(self, model, *args, **kwargs)  # type: ignore[misc]

    if stock is not None:
        manager.switch_to_cb_friendly_attn = functools.wraps(stock)(switch)  # type: ignore[method-assign]


def is_batched(options: dict[str, Any]) -> bool:
    return options.get("write_index") is not None


def window_of(module: Any) -> int | None:
    """As the paged cache reads it from the config. Not every model passes it to its attention."""
    kinds = getattr(module.config, "layer_types", None)
    slides = kinds is None or kinds[module.layer_idx] == "sliding_attention"
    return getattr(module.config, "sliding_window", None) if slides else None


def write_in_place(cache: Any, index: int, k: Tensor, v: Tensor, options: dict[str, Any]) -> bool:
    """As `cache.update`, but note the pages in `options` and gather nothing. False if it can't.

    Layers with a window keep their keys in a ring, which a block table doesn't describe.
    """
    allocator = getattr(cache, "layer_to_allocator", {}).get(index)
    if getattr(allocator, "layer_type", None) != "full_attention":
        return False
    assert allocator is not None
    read, written = (options[name][allocator.index] for name in ("read_index", "write_index"))
    if not read.numel():
        return False
    pools = allocator.get_cache_for_block_table(index)
    for pool, new in zip(pools, (k, v), strict=True):
        pool.flatten(0, 1).index_copy_(0, written, new[0].transpose(0, 1))
    for name in ("cu_seq_lens_k", "max_length_k"):
        options[name] = options[name]["full_attention"]
    size = allocator.tokens_per_page
    pages = 1 << (-(-options["max_length_k"] // size) - 1).bit_length()
    firsts = options["cu_seq_lens_k"][:-1, None] + size * torch.arange(pages, device=read.device)
    options["nki_pages"] = (*pools, read[firsts.clamp(max=len(read) - 1)] // size)
    return True


def attend(q: Tensor, k: Tensor, v: Tensor, options: dict[str, Any], **scoring: Any) -> Tensor:
    """On the pages that `write_in_place` has noted, or else on the keys that the cache gathered."""
    q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
    if "nki_pages" in options:
        k, v, scoring["block_table"] = options["nki_pages"]
        scoring["cache_layout"] = "NHD"
    bounds = options["cu_seq_lens_q"], options["cu_seq_lens_k"]
    out: Any = varlen_attention(q, k, v, *bounds, causal=True, **scoring)
    return out[None]
