"""One layer's attention, on the kernel that skips the most of what its mask hides."""

import dataclasses
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from nki_kernels.torch import attention_ops
from nki_kernels.torch.functional import decode_attention
from nki_kernels.torch.models import paged
from nki_kernels.torch.models.buckets import MOST_DRAFT_TOKENS, SMALLEST_BUCKET, bucket
from nki_kernels.torch.models.caches import Place
from nki_kernels.torch.models.masks import Visibility, unsliced, visibility_of, with_padding
from nki_kernels.torch.models.packing import samples_of
from nki_kernels.torch.packing import has_values
from nki_kernels.torch.sums import broadcast, broadcast_add

try:
    from transformers.utils.output_capturing import _active_collector as _COLLECTOR
except ImportError:  # a private name, which not every release has
    _COLLECTOR = ContextVar("collector", default=None)  # type: ignore[assignment]

NAME = "nki"
FIXED_CHUNKS = 16


def attention_forward(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """One layer's attention, as (batch, length, heads, dim), by transformers' convention."""
    _refuse_unsupported(others, position_bias)
    scoring: dict[str, Any] = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    if paged.is_batched(others):
        window = sliding_window or paged.window_of(module)
        return paged.attend(query, key, value, others, window=window, **scoring), None

    causal = _says_causal(module) if is_causal is None else is_causal
    queries, keys = query.shape[2], key.shape[2]
    query = broadcast(query, (key.shape[0], *query.shape[1:]))  # learned queries have no batch
    given = unsliced(attention_mask)
    seen, bias, mask = _sorted_out(given, position_bias, causal, sliding_window, query, key)
    seen, mask = _with_samples(module, seen, mask, given, others, causal, query, key)
    is_full = isinstance(seen.offset, int) and 0 < seen.offset == keys - queries
    grows = causal and is_full and not torch.compiler.is_compiling()
    k, v = _places(key, value, grows)
    if k.turn and seen.real is not None:  # A ring's one query sees all its slots, but for padding.
        seen = Visibility(seen.left, seen.right, seen.offset, real=seen.real.roll(k.turn, 1))

    plain = bias is None and mask is None and not dropout and seen.samples is None
    few = queries == 1 or (queries <= MOST_DRAFT_TOKENS and queries < keys and seen.right == 0)
    if plain and few and (seen.right == 0 or seen.left is None):
        out = _decode(query, k, v, keys, seen, scoring)
    else:
        scoring |= {
            "seed": attention_ops.seed_tensor(query, dropout, "dropout"),
            "dropout": dropout,
        }
        out = _prefill(query, k, v, keys, seen, {"bias": bias, "mask": mask}, scoring)
    return out, None


def _refuse_unsupported(options: dict[str, Any], position_bias: Tensor | None) -> None:
    # GPT-2 keeps the option from its layers, and only collects what they return.
    traced = torch.compiler.is_compiling()  # A graph can't read a ContextVar.
    collected = getattr(_COLLECTOR, "global_var", None) if traced else _COLLECTOR.get()
    if options.get("output_attentions") or "attentions" in (collected or ()):
        raise ValueError(
            "output_attentions=True needs the attention weights, which the kernels never store: "
            'use attn_implementation="eager" to see them'
        )
    for name in ("head_mask", "block_indices", "block_table", "sinks"):  # each changes the result
        if options.get(name) is not None:
            raise ValueError(
                f"this model passes {name} to its attention, which the kernels don't take: "
                'use attn_implementation="eager"'
            )
    if position_bias is not None and paged.is_batched(options):
        raise ValueError("continuous batching on the kernels takes no position bias: use generate")


def _says_causal(module: nn.Module) -> bool:
    """Those of transformers that don't say are encoders. Any other is causal, as for "sdpa"."""
    return getattr(module, "is_causal", not type(module).__module__.startswith("transformers."))


def _sorted_out(
    mask: Tensor | None, bias: Tensor | None, causal: bool, window: int | None, q: Tensor, k: Tensor
) -> tuple[Visibility, Tensor | None, Tensor | None]:
    """A model's mask and position bias as what can be skipped, what is added, and the rest."""
    (batch, _, keys, _), queries = k.shape, q.shape[2]
    last = max(keys - queries, 0)  # A model that drops queries keeps the last.
    if mask is None:
        left = window - 1 if causal and window else None
        return Visibility(left, 0 if causal else None, last), bias, None
    seen = visibility_of(mask)
    if seen is not None and mask.shape[2:] == (queries, keys):
        return seen, bias, None
    mask, everything = mask[..., :keys], Visibility(None, None, last)
    if mask.dtype != torch.bool:
        return everything, mask if bias is None else broadcast_add(bias, mask, torch.float32), None
    if mask.shape[1:] == (1, 1, keys):
        return with_padding(everything, mask[:, 0, 0].expand(batch, -1), queries), bias, None
    return everything, bias, mask


def _with_samples(
    module: nn.Module,
    seen: Visibility,
    mask: Tensor | None,
    given: Tensor | None,
    options: dict[str, Any],
    causal: bool,
    q: Tensor,
    k: Tensor,
) -> tuple[Visibility, Tensor | None]:
    """Add the packing that a collator declares, or that positions show. A mask may not know it."""
    queries, keys = q.shape[2], k.shape[2]
    samples = samples_of(module, given, options, causal, (len(k), queries, keys))
    if samples is None:
        return dataclasses.replace(seen, samples=None) if "nki_unpacked" in options else seen, mask
    if seen.samples is not None and "nki_unpacked" not in options:
        samples = samples + seen.samples  # Both only rise, so their sum changes where either does.
    if queries == keys:
        return dataclasses.replace(seen, samples=samples), mask
    same = (samples[:, -queries:, None] == samples[:, None, :]).unsqueeze(1)
    return seen, same if mask is None else mask & same


def _places(k: Tensor, v: Tensor, grows: bool) -> list[Place]:
    """Our caches say where their keys lie. Any other that grows is copied, to share its kernels.

    So is one of ours whose keys or values the model has worked on since.
    """
    if hasattr(k, "nki_place") and hasattr(v, "nki_place"):
        return [k.nki_place, v.nki_place]
    return [Place(_padded(x, 2, 0, bucket(x.shape[2])) if grows else x) for x in (k, v)]


def _padded(x: Tensor, axis: int, before: int, size: int) -> Tensor:
    after = size - before - x.shape[axis]
    if before == after == 0:
        return x
    return nn.functional.pad(x, (0, 0) * (x.ndim - 1 - axis) + (before, after))


def _reaches_before(k: Place, seen: Visibility) -> bool:
    """Whether the band takes in keys that a cache has dropped, but that still lie in its store."""
    return bool(k.start and (seen.left is None or seen.left > seen.offset))


def _decode(
    q: Tensor, k: Place, v: Place, keys: int, seen: Visibility, scoring: dict[str, Any]
) -> Tensor:
    batch, queries = len(q), q.shape[2]
    end = k.start + (seen.offset + queries if seen.right == 0 else keys)
    if isinstance(end, Tensor):
        lengths: Any = end.expand(batch)
    else:
        lengths, scoring["max_length"] = [end] * batch, end
    if seen.starts is not None:
        scoring["starts"] = seen.starts + k.start
    elif seen.real is not None:
        scoring["mask"] = _padded(seen.real, 1, k.start, k.store.shape[2])
    elif _reaches_before(k, seen):
        scoring["starts"] = [k.start] * batch
    window = None if seen.left is None else seen.left + 1
    out: Any = decode_attention(q, k.store, v.store, lengths, window=window, **scoring)
    return out.transpose(1, 2).contiguous()


def _prefill(
    q: Tensor,
    k: Place,
    v: Place,
    keys: int,
    seen: Visibility,
    terms: dict[str, Tensor | None],
    scoring: dict[str, Any],
) -> Tensor:
    """`terms` are the bias and the mask that no `Visibility` describes."""
    slots, real = k.store.shape[2], seen.real
    if slots != keys:
        if real is None and (seen.right != 0 or _reaches_before(k, seen)):
            real = q.new_ones((1, keys), dtype=torch.bool)
        real = None if real is None else _padded(real, 1, k.start, slots)
        terms = {n: x if x is None else _padded(x, 3, k.start, slots) for n, x in terms.items()}
    if seen.spans is not None:
        scoring["key_spans"] = seen.spans + k.start
    if real is not None and not (seen.spans is not None and seen.gapless):
        row = real[:, None, None]
        terms["mask"] = row if terms["mask"] is None else terms["mask"] & row
    if seen.samples is not None:
        scoring |= {"segment_ids": seen.samples, "sorted_segments": True}

    own = k.start + seen.offset
    if isinstance(own, Tensor) and has_values(own):
        own = int(own)
    banded = seen.left is not None or seen.right is not None
    # Each place of the queries among the keys would be a kernel, unless it is passed as data.
    if banded and (isinstance(own, Tensor) or not _is_fixed(own, q.shape[2])):
        places = own + torch.zeros(len(q), dtype=torch.int32, device=q.device)
        scoring["query_offset"], own = places, slots - q.shape[2]
    scoring["low"] = None if seen.left is None else own - seen.left
    scoring["high"] = None if seen.right is None else own + seen.right
    return attention_ops.attention(q, k.store, v.store, **terms, **scoring, out_layout="NHD")[0]


def _is_fixed(place: int, queries: int) -> bool:
    """Whether a kernel for this place will serve again, as for the first chunks of every prompt."""
    if torch.compiler.is_compiling() or not place:
        return True
    return queries >= SMALLEST_BUCKET and place % queries == 0 and place < FIXED_CHUNKS * queries
