"""A checkpoint's entries for each expert, as the two weights that transformers' layer has."""

import torch
from torch import Tensor

from nki_kernels.torch.quantized import Quantized

EXPERT_WEIGHTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""With the linear layers whose rows they hold."""


def stack_experts(
    state: dict[str, Tensor], prefix: str, name: str, weight: Quantized, suffix: str
) -> None:
    """Replace any such entries of a weight by one. `suffix` names their scales."""
    parts = EXPERT_WEIGHTS.get(name, ())
    if not parts or f"{prefix}0.{parts[0]}.weight" not in state:
        return
    layers = [f"{prefix}{expert}.{part}.weight" for expert in range(len(weight)) for part in parts]
    has_scales = layers[0] + suffix in state
    if (
        has_scales
        and (rows := weight.shape[1] // len(parts)) % weight.format.block[0]
        and parts[1:]
    ):
        raise ValueError(
            f"{layers[0]} has {rows} rows, which is no whole number of blocks, so its scales "
            "can't be joined with those of up_proj: load floats"
        )
    for end in ("", suffix)[: 1 + has_scales]:
        if missing := [key + end for key in layers if key + end not in state]:
            raise ValueError(f"the checkpoint lacks {missing[0]}: load all of a layer's experts")
        joined = torch.cat([state.pop(key + end) for key in layers])
        state[prefix + name + end] = joined.unflatten(0, (len(weight), -1))
