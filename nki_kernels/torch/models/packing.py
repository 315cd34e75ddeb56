"""Which sample each token belongs to, in a layer that is given several in a row."""

from typing import Any

import torch
from torch import Tensor, nn

from nki_kernels.torch.models.masks import visibility_of
from nki_kernels.torch.packing import declared_samples, has_values, restarting_samples


def samples_of(
    module: nn.Module,
    mask: Tensor | None,
    options: dict[str, Any],
    causal: bool,
    sizes: tuple[int, int, int],
) -> Tensor | None:
    """Each key's sample, counting up along a row. `sizes` are batch, queries and keys."""
    samples = _declared_or_restarting(mask, options, causal, *sizes)
    if samples is not None:
        _refuse_chunks_across_samples(module, mask, samples)
    return samples


def _declared_or_restarting(
    mask: Tensor | None, options: dict[str, Any], causal: bool, batch: int, queries: int, keys: int
) -> Tensor | None:
    samples = declared_samples(options, batch, keys)
    seen = visibility_of(mask)
    if samples is not None and queries != keys and (queries > keys or seen or not causal):
        raise ValueError(
            f"packed samples with {queries} queries for {keys} keys: packing works only in "
            "self-attention, so give this model a batch with an attention_mask"
        )
    positions = options.get("position_ids")
    if samples is not None or not causal or positions is None or positions.shape[-1] != keys:
        return samples
    if "nki_unpacked" in options or (seen and seen.samples is not None):
        return None
    # Positions also restart on padding, and under a mask of the caller's own, which decides alone.
    if mask is None or seen:
        plain = seen is None or seen.real is None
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
