"""`attn_implementation="nki"` for Hugging Face transformers. Importing this registers it."""

import warnings
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel, pytorch_utils
from transformers.masking_utils import eager_mask, sdpa_mask

from nki_kernels.torch.attention_ops import attention, seed_tensor
from nki_kernels.torch.decode_ops import decode_attention
from nki_kernels.torch.matmul_ops import product
from nki_kernels.torch.packing import declared_samples, has_values, restarting_samples
from nki_kernels.torch.sums import broadcast, broadcast_add

try:
    from transformers.utils.output_capturing import _active_collector as _COLLECTOR
except ImportError:  # a private name, which not every release has
    _COLLECTOR = ContextVar("collector", default=None)  # type: ignore[assignment]

NAME = "nki"
SMALLEST_BUCKET = 128


class Conv1D(pytorch_utils.Conv1D):
    """GPT-2's linear layer, whose weight is stored (in, out)."""

    def forward(self, x: Tensor) -> Tensor:
        return product(x, self.weight, self.bias)


LAYERS: dict[type, type[nn.Module]] = {pytorch_utils.Conv1D: Conv1D}


def switch_attention(module: nn.Module) -> None:
    """Switch the outermost transformers models under `module`, which switch their own parts."""
    if not isinstance(module, PreTrainedModel):
        for child in module.children():
            switch_attention(child)
        return
    module.set_attn_implementation(NAME)
    if module.config._attn_implementation != NAME:
        raise _own_attention(type(module).__name__)
    # Unpickling a function imports its module, so the name is known in a new process too.
    module.nki_attention = attention_forward  # type: ignore[assignment]
    for name, part in module.named_modules():
        if isinstance(part, PreTrainedModel) and part.config._attn_implementation != NAME:
            warnings.warn(f"the attention of {name} still runs on PyTorch", stacklevel=3)


def _own_attention(model: str) -> ValueError:
    return ValueError(
        f"{model} computes attention in code of its own, which can't be switched: load it with "
        'attn_implementation="eager", and use replace_linears for its linear layers'
    )


@torch.compiler.assume_constant_result
def _is_eager_only(config: type) -> bool:
    """Whether the models of this config are written for additive masks alone.

    transformers gives our name and masks even to models that never call us. Those are refused.
    """
    for family in PreTrainedModel.__subclasses__():
        if family.config_class is config and family.__module__.startswith("transformers."):
            if not family._can_set_attn_implementation():
                raise _own_attention(config.__name__.removesuffix("Config"))
            others = (
                family._supports_sdpa,
                family._supports_flash_attn,
                family._supports_flex_attn,
            )
            return not any(others)
    return False


@dataclass(frozen=True)
class _CausalBand:
    """A mask in the form that lets the kernel skip blocks."""

    low: int | None
    """Query i sees the keys from i + low to i. None is no limit."""
    padding: Tensor | None
    """(batch, 1, 1, keys), False for keys that no query sees."""


def make_mask(
    *, config: Any = None, local_size: int | None = None, **options: Any
) -> Tensor | None:
    """The boolean mask that "sdpa" would get, tagged if it is just causal, window and padding.

    Models may slice or combine their mask, so it has to stay a whole tensor. What they derive from
    it has no tag, and is applied element by element.
    """
    if _is_eager_only(type(config)):
        return eager_mask(local_size=local_size, **options)
    mask = sdpa_mask(local_size=local_size, **options)
    if mask is None and options.get("allow_is_causal_skip", True):
        return _mask_for_blank_slots(**options)
    if mask is None or not has_values(mask) or not 1 < mask.shape[-2] == mask.shape[-1]:
        return mask
    low = None if local_size is None else 1 - local_size
    band = mask.new_ones(mask.shape[-2:]).tril()
    seen = mask.any(dim=-2, keepdim=True)
    if torch.equal(mask, seen & (band if low is None else band.triu(low))):
        mask.nki_band = _CausalBand(low, None if seen.all() else seen)  # type: ignore[attr-defined]
    return mask


def _mask_for_blank_slots(**options: Any) -> Tensor | None:
    """Without a mask the last query meets the last key, which is wrong for a half-empty cache."""
    if options.get("allow_is_bidirectional_skip") or options["q_length"] == options["kv_length"]:
        return None
    if options["q_length"] == 1 and options.get("q_offset", 0) != 0:
        return None
    options["allow_is_causal_skip"] = False
    mask = sdpa_mask(**options)
    if not torch.compiler.is_compiling():
        mask.nki_band = _CausalBand(None, None)  # type: ignore[union-attr]
    return mask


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
    _refuse_unsupported(others)
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    queries, keys = query.shape[2], key.shape[2]
    query = broadcast(query, (key.shape[0], *query.shape[1:]))  # learned queries have no batch
    bias, mask = _bias_and_mask(position_bias, attention_mask, keys)
    low = high = None
    samples = _samples(others, attention_mask, causal, key.shape[0], queries, keys)
    if samples is not None:
        _refuse_chunks_across_samples(module, attention_mask, samples)
    if samples is not None and queries < keys:
        same = (samples[:, -queries:, None] == samples[:, None, :]).unsqueeze(1)
        mask, samples = same if mask is None else mask & same, None

    if band := getattr(attention_mask, "nki_band", None):
        low, high, mask = band.low, 0, band.padding
    elif causal and attention_mask is None and queries > 1:
        high = max(keys - queries, 0)  # a model that drops queries keeps the last
        low = None if sliding_window is None else high + 1 - sliding_window
    elif queries == 1 and not dropout and bias is None and (mask is None or mask.shape[1] == 1):
        cache = _packed_cache(key, value, mask)
        window = sliding_window if causal and attention_mask is None else None
        out, _ = decode_attention(query, *cache, None, s_aux, window, scaling, softcap)
        return out.transpose(1, 2).contiguous(), None
    elif causal and keys > queries:
        key, value, bias, mask = _padded_cache(key, value, bias, mask)

    scoring = scaling, softcap, seed_tensor(query, dropout, "dropout"), dropout
    out, _ = attention(query, key, value, bias, mask, samples, s_aux, low, high, *scoring)
    return out.transpose(1, 2).contiguous(), None


def _samples(
    options: dict[str, Any], mask: Tensor | None, causal: bool, batch: int, queries: int, keys: int
) -> Tensor | None:
    """Each key's sample, if several are packed into a row. The mask tells only without a cache."""
    samples = declared_samples(options, batch, keys)
    band = getattr(mask, "nki_band", None)
    if samples is not None and queries != keys and (queries > keys or band or not causal):
        raise ValueError(
            f"packed samples with {queries} queries for {keys} keys: packing works only in "
            "self-attention, so give this model a batch with an attention_mask"
        )
    positions = options.get("position_ids")
    if samples is not None or not causal or positions is None or positions.shape[-1] != keys:
        return samples
    # Positions also restart on padding, and under a mask of the caller's own, which decides alone.
    if mask is None or band:
        plain = band is None or band.padding is None
    else:
        sliced = queries < keys and mask.dtype == torch.bool and has_values(mask)
        plain = sliced and bool(mask[..., -1, -1].all())
    return restarting_samples(positions, batch) if plain else None


def _refuse_chunks_across_samples(module: nn.Module, mask: Tensor | None, samples: Tensor) -> None:
    """Llama 4 counts its chunks from each sample's start only if its mask knows the samples."""
    chunk = getattr(getattr(module, "config", None), "attention_chunk_size", None)
    if chunk is None or samples.shape[1] <= chunk or not has_values(samples):
        return
    others = (samples[:, :, None] > samples[:, None, :]).unsqueeze(1)
    if (others if mask is None else others[:, :, -mask.shape[-2] :] & (mask == 1)).any():
        raise ValueError(
            f"packed samples with attention in chunks of {chunk}: "
            "pass position_ids and use_cache=False, so that the chunks start with each sample"
        )


def _refuse_unsupported(options: dict[str, Any]) -> None:
    # GPT-2 keeps the option from its layers, and only collects what they return.
    collected = _COLLECTOR.get() or ()
    if options.get("output_attentions") or "attentions" in collected:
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


def _bias_and_mask(
    bias: Tensor | None, mask: Tensor | None, keys: int
) -> tuple[Tensor | None, Tensor | None]:
    """Sort a model's position bias and mask into what is added and what is boolean."""
    if mask is None:
        return bias, None
    mask = mask[..., :keys]
    if mask.dtype == torch.bool:
        return bias, mask
    return mask if bias is None else broadcast_add(bias, mask, torch.float32), None


def _bucket(keys: int) -> int:
    """The cache length to compile for: it doubles, so a growing cache needs few kernels."""
    size = SMALLEST_BUCKET
    while size < keys:
        size *= 2
    return size


def _packed_cache(key: Tensor, value: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """Caches of a bucket's length that start with the keys one query sees, and their counts."""
    batch, _, keys, _ = key.shape
    size = _bucket(keys)
    if mask is None:
        lengths = torch.full((batch,), keys, dtype=torch.int32, device=key.device)
        return _pad(key, -2, size), _pad(value, -2, size), lengths
    seen = mask.expand(batch, 1, 1, keys).mT
    counts = seen.cumsum(dim=2)
    slots = torch.where(seen, counts - 1, size - 1)  # a row that hides a key can't fill the last
    key, value = (
        x.new_zeros((*x.shape[:2], size, x.shape[3])).scatter(2, slots.expand(x.shape), x)
        for x in (key, value)
    )
    return key, value, counts[:, 0, -1, 0].to(torch.int32)


def _padded_cache(
    key: Tensor, value: Tensor, bias: Tensor | None, mask: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor]:
    """Keys, values, bias and mask of a bucket's length, with the added keys masked."""
    keys = key.shape[2]
    size = _bucket(keys)
    mask = key.new_ones((1, 1, 1, keys), dtype=torch.bool) if mask is None else mask
    bias = None if bias is None else _pad(bias, -1, size)
    return _pad(key, -2, size), _pad(value, -2, size), bias, _pad(mask, -1, size)


def _pad(x: Tensor, axis: int, size: int) -> Tensor:
    if x.shape[axis] == size:
        return x
    return nn.functional.pad(x, (0, 0) * (-1 - axis) + (0, size - x.shape[axis]))


AttentionInterface.register(NAME, attention_forward)
AttentionMaskInterface.register(NAME, make_mask)
