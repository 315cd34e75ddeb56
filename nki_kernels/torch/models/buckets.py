"""Padding prompts to a few lengths, since each length needs kernels of its own."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import cache_utils

from nki_kernels.torch.models.deferred import Deferred, deferred
from nki_kernels.torch.models.masks import visibility_of
from nki_kernels.torch.wrappers import home_of

SMALLEST_BUCKET = 128
MOST_DRAFT_TOKENS = 16
"""Steps of up to so many tokens are no prompts. They are what `decode_attention` takes."""
CACHE_NAMES = ("cache", "past_key_values")
_HOOKS = ("_forward_hooks", "_forward_pre_hooks")
_LIBRARIES = ("torch", "transformers", "accelerate", "peft", "nki_kernels")


def bucket(length: int) -> int:
    """The next of 128, 256, 384, 512, 768, 1024, 1536 and so on."""
    size = SMALLEST_BUCKET
    while size < length:
        size *= 2
    between = size // 4 * 3
    return between if length <= between and size > 2 * SMALLEST_BUCKET else size


def cache_among(arguments: dict[str, Any]) -> Any:
    """transformers has two names for it."""
    return next((arguments[name] for name in CACHE_NAMES if arguments.get(name) is not None), None)


def cache_argument(model: Any, cache: Any) -> dict[str, Any]:
    """Under the name that this model prefers."""
    known = inspect.signature(model.forward).parameters
    return {next((name for name in CACHE_NAMES if name in known), CACHE_NAMES[-1]): cache}


def check_padding(model: Any) -> None:
    """Refuse a model whose real tokens would notice tokens after them."""
    config = model.config
    ropes = str(getattr(config, "rope_parameters", ""))
    kinds = set(getattr(config, "layer_types", None) or ()) - {
        "full_attention",
        "sliding_attention",
    }
    bidirectional = getattr(config, "use_bidirectional_attention", False)
    if config.is_encoder_decoder or config.sub_configs:
        reason = "it has an encoder"
    elif bidirectional or not getattr(config, "is_causal", getattr(config, "is_decoder", True)):
        reason = "its tokens see later ones"
    elif "'dynamic'" in ropes or "'longrope'" in ropes:
        reason = "its rotary frequencies depend on the length"
    elif kinds or getattr(model, "_is_stateful", False):
        reason = "it has layers that can't forget a token"
    else:
        return
    raise ValueError(f"pad_prompts=True would change what {type(model).__name__} gives: {reason}")


def on_padded(model: Any, forward: Callable[..., Any], arguments: dict[str, Any]) -> Any:
    """Call `forward` with tokens added on the right, and take them out of its results and cache."""
    name = "input_ids" if arguments.get("input_ids") is not None else "inputs_embeds"
    if arguments.get(name) is None:
        return forward(**arguments)
    batch, length = arguments[name].shape[:2]
    added = _added(model, arguments, batch, length)
    if not added:
        return forward(**arguments)

    padded = _padded(model, arguments, length, added)
    cache = cache_among(padded)
    windows = [x for x in getattr(cache, "layers", ()) if not getattr(x, "record_past", True)]
    for layer in windows:
        layer.record_past = True
    try:
        out = forward(**padded)
        if cache is not None:
            cache.crop(-added)
    finally:
        for layer in windows:
            layer.record_past = False

    if not isinstance(padded.get("logits_to_keep"), Tensor) and out.get("logits") is not None:
        out["logits"] = _first(out["logits"], length)
    if out.get("hidden_states"):
        out["hidden_states"] = tuple(_first(x, length) for x in out["hidden_states"])
    if out.get("router_logits"):
        by_row = (x.unflatten(0, (batch, -1)) for x in out["router_logits"])
        out["router_logits"] = tuple(_first(x, length).flatten(0, 1) for x in by_row)
    return out


def _added(model: Any, arguments: dict[str, Any], batch: int, length: int) -> int:
    """As many tokens as reach a bucket, or none if they couldn't be taken out again."""
    cache, mask = cache_among(arguments), arguments.get("attention_mask")
    size, kept = bucket(length), arguments.get("logits_to_keep")
    is_static = type(cache) is cache_utils.StaticCache and not any(cache.is_sliding)
    if not (cache is None or is_static or type(cache) is cache_utils.DynamicCache):
        return 0
    if torch.compiler.is_compiling():  # A graph is traced for the length that it is given.
        return 0
    past = 0 if cache is None else int(cache.get_seq_length())
    if (past and length <= MOST_DRAFT_TOKENS) or _would_show(model, arguments):
        return 0
    if past and _option(model, arguments, "output_router_logits"):
        return 0  # The routers' loss needs a mask of the padding, and attention one of all keys.
    size = min(size, cache.get_max_length() - past) if is_static else size
    own_mask = mask is not None and getattr(mask, "ndim", 0) != 2 and _visibility(mask) is None
    own_logits = isinstance(kept, Tensor) and (kept.dtype == torch.bool or bool((kept < 0).any()))
    if own_mask or own_logits or (batch > 1 and arguments.get("cu_seq_lens_q") is not None):
        return 0
    if not hasattr(model.config, "rope_parameters"):  # Learned positions come to an end.
        size = min(size, getattr(model.config, "max_position_embeddings", size + past) - past)
    return max(size - length, 0) if length else 0


def _would_show(model: Any, arguments: dict[str, Any]) -> bool:
    """Whether padding would reach real tokens, the attention weights or a user's hook."""
    if _option(model, arguments, "is_causal") is False:
        return True
    owners = (vars(part) for child in model.children() for part in child.modules())
    hooks = [x for own in owners for kind in _HOOKS for x in own[kind].values()]
    hooks += [x for kind in _HOOKS for x in getattr(nn.modules.module, f"_global{kind}").values()]
    is_watched = any(home_of(hook)[0] not in _LIBRARIES for hook in hooks)
    return is_watched or bool(_option(model, arguments, "output_attentions"))


def _option(model: Any, arguments: dict[str, Any], name: str) -> Any:
    """The call's, or else the config's."""
    given = arguments.get(name)
    return getattr(model.config, name, None) if given is None else given


def _visibility(mask: Any) -> Any:
    """For a static cache, `generate` makes the masks ahead."""
    mask = mask.get("full_attention") if isinstance(mask, dict) else mask
    seen = visibility_of(mask)
    return seen if seen and seen.left is None and seen.samples is None else None


def _padded(model: Any, arguments: dict[str, Any], length: int, added: int) -> dict[str, Any]:
    padded, pad = dict(arguments), nn.functional.pad
    routers = _option(model, arguments, "output_router_logits")
    like = next(x for x in map(arguments.get, ("input_ids", "inputs_embeds")) if x is not None)
    ignored = arguments.get("ignore_index", -100)
    fills = {"input_ids": 0, "token_type_ids": 0, "labels": ignored, "shift_labels": ignored}
    # Causal layers hide the new tokens, so only the routers' loss needs them marked as padding.
    fills["attention_mask"] = 0 if routers else 1
    if seen := _visibility(arguments.get("attention_mask")):
        known = int(seen.offset) + length
        padded["attention_mask"] = None if seen.real is None else seen.real[:, :known]
    if routers and padded.get("attention_mask") is None:
        padded["attention_mask"] = torch.ones(like.shape[:2], dtype=torch.bool, device=like.device)
    for name, fill in fills.items():
        if padded.get(name) is not None:
            padded[name] = pad(padded[name], (0, added), value=fill)
    if (embeds := arguments.get("inputs_embeds")) is not None:
        padded["inputs_embeds"] = pad(embeds, (0, 0, 0, added))
    for name, step in (("position_ids", 1), ("seq_idx", 0)):
        if (x := arguments.get(name)) is not None:
            later = x[..., -1:] + step * torch.arange(1, added + 1, device=x.device)
            padded[name] = torch.cat([x, later.to(x.dtype)], dim=-1)
    for side in "qk":  # The last sample takes them.
        if (x := arguments.get(f"cu_seq_lens_{side}")) is not None:
            padded[f"cu_seq_lens_{side}"] = x.where(x != length, length + added)
        if arguments.get(f"max_length_{side}") is not None:
            padded[f"max_length_{side}"] += added
    kept = arguments.get("logits_to_keep")
    if isinstance(kept, int) and kept:
        padded["logits_to_keep"] = torch.arange(max(length - kept, 0), length, device=like.device)
    recomputes = model.training and model.is_gradient_checkpointing
    if _option(model, arguments, "use_cache") and not recomputes and cache_among(padded) is None:
        padded = {name: x for name, x in padded.items() if name not in CACHE_NAMES}
        padded |= cache_argument(model, cache_utils.DynamicCache(config=model.config))
    return padded


def _first(x: Tensor, length: int) -> Tensor:
    if isinstance(x, Deferred):
        return deferred(_first, (x, length), (len(x), length, x.shape[2]), x.dtype)
    return x if x is None else x[:, :length].contiguous()
