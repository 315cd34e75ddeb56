"""Several samples packed into one row, in the ways that transformers describes them."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from nki_kernels.torch.shadows import values_of


def has_values(tensor: Tensor) -> bool:
    """Whether Python may branch on the tensor's values."""
    if torch.compiler.is_compiling():
        return False
    return not tensor.is_meta or values_of(tensor) is not None


def declared_samples(options: Mapping[str, Any], batch: int, length: int) -> Tensor | None:
    """Each token's sample, (batch, length), if `cu_seq_lens_q` or `seq_idx` tells it."""
    bounds, key_bounds, ids = map(options.get, ("cu_seq_lens_q", "cu_seq_lens_k", "seq_idx"))
    if bounds is None:
        if ids is not None:
            _require(ids.shape == (batch, length), "seq_idx", batch, length)
        return ids if ids is None else nn.functional.pad(ids.diff() != 0, (1, 0)).cumsum(-1)
    # As in flash-attn, the bounds count through the rows of the batch, laid end to end.
    tokens = torch.arange(batch * length, device=bounds.device).view(batch, length, 1)
    key_bounds = bounds if key_bounds is None else key_bounds
    _require(bounds.ndim == 1 and bounds.shape == key_bounds.shape, "cu_seq_lens", batch, length)
    ordered = (bounds == key_bounds).all() & (bounds[1:] >= bounds[:-1]).all()
    whole_rows = (tokens[:, 0] == bounds).any(-1).all() & (bounds[-1] == batch * length)
    _require(ordered & whole_rows, "cu_seq_lens", batch, length)
    return (tokens >= bounds).sum(-1)


def restarting_samples(positions: Tensor, batch: int) -> Tensor | None:
    """Each token's sample, if the positions count up by one but for restarts from the first."""
    if positions.shape[:-1] not in ((1,), (batch,)) or positions.shape[-1] < 2:
        return None
    restarts = positions == positions[:, :1]
    is_packed = ((positions.diff() == 1) | restarts[:, 1:]).all() & restarts[:, 1:].any()
    if torch.compiler.is_compiling():  # A graph can't ask, so an unpacked row is one sample.
        return (restarts.cumsum(-1) * is_packed).expand(batch, -1)
    return restarts.cumsum(-1).expand(batch, -1) if has_values(positions) and is_packed else None


def _require(holds: bool | Tensor, name: str, batch: int, length: int) -> None:
    if isinstance(holds, Tensor) and not has_values(holds):
        torch._assert_async(holds, f"{name} must divide every row of tokens into whole samples")
    elif not holds:
        raise ValueError(
            f"{name} must divide this layer's {batch} x {length} keys into whole samples, the same "
            "for queries and keys: packing works with neither padding, cross-attention nor a "
            "cache of earlier tokens, so give those a batch with an attention_mask"
        )
