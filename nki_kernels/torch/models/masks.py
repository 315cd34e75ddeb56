"""transformers' masks, with a description that lets the kernels skip what they hide."""

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel, masking_utils

from nki_kernels.torch.models.deferred import Deferred
from nki_kernels.torch.models.families import FAMILIES
from nki_kernels.torch.packing import has_values

LARGE_MASK = 2**24
"""From so many elements on, a mask that has a description is not built unless it is read."""
WORTH_SKIPPING = 1024, 0.85
"""Following the data has a price. It pays past so many keys, if at most this share is real."""


@dataclass(frozen=True)
class Visibility:
    """Which keys each query sees."""

    left: int | None
    right: int | None
    """How many keys before and after its own. None is no limit."""
    offset: int | Tensor
    """Query i's own key is key i + offset."""
    samples: Tensor | None = None
    """(batch, keys), the sample of each packed token. It never decreases along a row."""
    real: Tensor | None = None
    """(batch, keys), False for padding."""
    spans: Tensor | None = None
    """(batch, 2), each row's first real key and the end of its last, if that is worth knowing."""
    gapless: bool = False
    """Whether the spans are known to hold no padding."""
    starts: Tensor | None = None
    """Each row's first real key, if all padding is known to be on the left. It is on the CPU."""


def own_attention(model: str) -> ValueError:
    return ValueError(
        f"{model} computes attention in code of its own, which can't be switched: load it with "
        'attn_implementation="eager", and use replace_linears for its linear layers'
    )


def make_mask(*, config: Any = None, **options: Any) -> Tensor | None:
    """The boolean mask that "sdpa" would get, with `nki_visibility` if that can describe it.

    Models may slice or combine their mask, so it has to stay a tensor. What they derive from it has
    no description, and is applied element by element.
    """
    if _is_eager_only(type(config)):
        return masking_utils.eager_mask(**options)
    seen = _described(config, options)
    if seen is not None and _needs_no_mask(seen, config, options):
        return None
    never_skipped: Any = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    make: Any = functools.partial(masking_utils.sdpa_mask, **options | never_skipped)
    if seen is None:
        return make()
    shape = options["batch_size"], 1, options["q_length"], options["kv_length"]
    # The masks for a static cache are made ahead of a forward pass that may be compiled.
    may_wait = not torch.compiler.is_compiling() and isinstance(seen.offset, int)
    if may_wait and shape[0] * shape[2] * shape[3] >= LARGE_MASK:
        built = functools.partial(_built, make, seen)
        return _tagged(Deferred(built, shape, torch.bool, options.get("device", "cpu")), seen)
    return _built(make, seen)


def _built(make: Callable[[], Tensor], seen: Visibility) -> Tensor:
    if torch.compiler.is_compiling():
        return _tagged(make().contiguous(), seen)
    with torch.inference_mode(False):  # where a view knows its base, as `unsliced` needs
        return _tagged(make().clone(memory_format=torch.contiguous_format), seen)


def _tagged(mask: Tensor, seen: Visibility) -> Tensor:
    mask.nki_visibility = seen  # type: ignore[attr-defined]
    return mask


def visibility_of(mask: Any) -> Visibility | None:
    """A mask's description, unless it was written to since. A traced graph can't tell that."""
    seen = getattr(mask, "nki_visibility", None)
    if seen is None or torch.compiler.is_compiling():
        return seen
    values = mask._value if isinstance(mask, Deferred) else mask
    return None if values is not None and values._version else seen


def unsliced(mask: Tensor | None) -> Tensor | None:
    """Our own mask, if this is a slice that leaves nothing out. Gemma 4 passes those."""
    if mask is None or hasattr(mask, "nki_visibility") or torch.compiler.is_compiling():
        return mask
    whole: Any = mask._base
    is_ours = hasattr(whole, "nki_visibility")
    return whole if is_ours and whole.shape == mask.shape and mask.is_contiguous() else mask


@torch.compiler.assume_constant_result
def _is_eager_only(config: type) -> bool:
    """Whether the models of this config are written for additive masks alone.

    transformers gives our name and masks even to models that never call us. Those are refused.
    """
    family = next((x for x in _families(PreTrainedModel) if x.config_class is config), None)
    if family is None:
        return False
    if not family._can_set_attn_implementation():
        raise own_attention(config.__name__.removesuffix("Config"))
    return not (family._supports_sdpa or family._supports_flash_attn or family._supports_flex_attn)


def _families(base: Any) -> Iterator[Any]:
    """transformers' own subclasses, at any depth: a tower of a larger model has its own config."""
    for kind in base.__subclasses__():
        if kind.__module__.startswith("transformers."):
            yield kind
            yield from _families(kind)


def _may_skip(options: Mapping[str, Any]) -> bool:
    causal = options.get("allow_is_causal_skip", True)
    return causal or options.get("allow_is_bidirectional_skip", False)


def _needs_no_mask(seen: Visibility, config: Any, options: Mapping[str, Any]) -> bool:
    """Without a mask, a layer is causal as its module says, and its last query has the last key."""
    queries, keys = options["q_length"], options["kv_length"]
    if not _may_skip(options) or seen.real is not None or seen.samples is not None:
        return False
    if seen.left is not None and seen.left < keys:
        return False
    if seen.right != 0:
        return True
    is_last = isinstance(seen.offset, int) and seen.offset == keys - queries
    sees_later = getattr(config, "use_bidirectional_attention", False)
    return is_last and _has_causal_layers(type(config)) and not sees_later


@torch.compiler.assume_constant_result
def _has_causal_layers(config: type) -> bool:
    """Whether its layers are known to say that they are. In some models only the mask does."""
    path = config.__module__.split(".")
    return path[:2] != ["transformers", "models"] or path[2] in FAMILIES


def _described(config: Any, options: Mapping[str, Any]) -> Visibility | None:
    """None for a mask that is more than a band, padding and packing."""
    function = options.get("mask_function", masking_utils.causal_mask_function)
    first_query, first_key = options.get("q_offset", 0), options.get("kv_offset", 0)
    size, causal = options.get("local_size"), "allow_is_bidirectional_skip" not in options
    if function in (masking_utils.causal_mask_function, masking_utils.bidirectional_mask_function):
        right = 0 if function is masking_utils.causal_mask_function else None
        return _padded(Visibility(None, right, first_query - first_key), options)

    # torch.compile can't look into a closure, so what was joined is told by who may have joined it.
    joined = getattr(function, "__name__", "") == "and_mask"
    chunked = size is not None and size == getattr(config, "attention_chunk_size", None)
    if not joined or chunked or options.get("use_vmap"):
        return None
    left = None if size is None else size - causal
    seen = Visibility(left, 0 if causal else left, first_query - first_key)
    alone = options["q_length"] == options["kv_length"] and isinstance(first_query, int)
    if alone and not _may_skip(options) and options.get("attention_mask") is None:
        return _packed(seen, function, options) if first_query == 0 else None
    return None if size is None else _padded(seen, options)


def _packed(seen: Visibility, function: Callable, options: Mapping[str, Any]) -> Visibility | None:
    """A sample starts at each token that doesn't see the one before it."""
    rows = torch.arange(options["batch_size"], device=options.get("device"))[:, None]
    later = torch.arange(1, options["kv_length"], device=rows.device)[None]
    if seen.right == 0:
        causal = ~function(rows, rows[:1], later - 1, later).any()
        if not has_values(causal):
            torch._assert_async(causal, "tokens that see later ones need an attention_mask here")
        elif not causal:
            return None
    starts = ~function(rows, rows[:1], later, later - 1).expand(len(rows), -1)
    if has_values(starts) and not starts.any():
        return seen
    return dataclasses.replace(seen, samples=torch.nn.functional.pad(starts, (1, 0)).cumsum(-1))


def _padded(seen: Visibility, options: Mapping[str, Any]) -> Visibility:
    keys, first = options["kv_length"], options.get("kv_offset", 0)
    given = masking_utils.prepare_padding_mask(options.get("attention_mask"), keys, first)
    if given is None:
        return seen
    real = given[:, first : first + keys].bool().expand(options["batch_size"], -1)
    return with_padding(seen, real, options["q_length"])


def with_padding(seen: Visibility, real: Tensor, queries: int) -> Visibility:
    """The same with a row of padding. Where the host can read it, that is put to use."""
    keys = real.shape[1]
    slots = torch.arange(keys, device=real.device)
    firsts, ends = slots.where(real, keys).amin(1), (slots + 1).where(real, 0).amax(1)
    spans = torch.stack([firsts.minimum(ends), ends], dim=1).int()
    long = keys > WORTH_SKIPPING[0]
    if not has_values(real):
        return dataclasses.replace(seen, real=real, spans=spans if long else None)

    reach = min(int(seen.offset) + queries, keys) if seen.right == 0 else keys
    counts, bounds = real[:, :reach].sum(1).tolist(), spans.clamp(max=reach).tolist()
    if min(counts, default=reach) == reach:
        return seen
    gapless = counts == [end - first for first, end in bounds]
    on_the_left = gapless and all(end == reach for _, end in bounds)
    worth = long and sum(counts) <= WORTH_SKIPPING[1] * len(counts) * reach
    return dataclasses.replace(
        seen,
        real=real,
        spans=spans if worth else None,
        gapless=gapless,
        starts=torch.tensor([first for first, _ in bounds], device="cpu") if on_the_left else None,
    )
