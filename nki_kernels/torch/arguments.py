"""Checks of the drop-ins' arguments, under the names that the caller knows them by."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from nki_kernels.core.quantized import Quantized

_NUMBERS = (int, float, np.number, torch.SymInt, torch.SymFloat, Tensor)


def check_rank(least: int, **tensors: Tensor) -> None:
    """Each must be a dense tensor of at least this many dimensions."""
    for name, tensor in tensors.items():
        if isinstance(tensor, Quantized):
            raise TypeError(f"{name} is an nk.Quantized, which holds arrays: use nkt.quantize")
        if not isinstance(tensor, Tensor):
            raise TypeError(f"{name} is a {type(tensor).__name__}: pass a torch.Tensor")
        if tensor.is_nested or tensor.layout != torch.strided:
            raise TypeError(f"{name} is a nested or sparse tensor: pass a dense one")
        if tensor.ndim < least:
            raise ValueError(
                f"{name} has shape {tuple(tensor.shape)}: it needs {least} or more dimensions"
            )


def check_optional(**tensors: Tensor | None) -> None:
    check_rank(0, **{name: tensor for name, tensor in tensors.items() if tensor is not None})


def check_tables(cos: Tensor | None, sin: Tensor | None) -> None:
    """Those of RoPE."""
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (cos, sin)):
        raise ValueError("cos or sin requires a gradient, but RoPE has none for them: detach them")


def check_numbers(**values: Any) -> None:
    for name, value in values.items():
        if value is not None and not isinstance(value, _NUMBERS):
            raise TypeError(f"{name} is a {type(value).__name__}: pass a number, or None")
        if isinstance(value, Tensor) and (value.numel() != 1 or value.requires_grad):
            raise TypeError(f"{name} is a tensor with several values or a gradient: pass a number")


def check_broadcasts(name: str, x: Tensor, whose: str, shape: Sequence[int]) -> None:
    sizes = zip(reversed(x.shape), reversed(shape), strict=False)
    if x.ndim > len(shape) or any(own != 1 and own != full for own, full in sizes):
        raise ValueError(f"{name} has shape {tuple(x.shape)}: it must broadcast to {whose} {shape}")


def common_batch(*batches: Sequence[int], **tensors: Tensor) -> tuple[int, ...]:
    """What `batches`, the leading dimensions of these tensors, broadcast to."""
    try:
        return tuple(torch.broadcast_shapes(*batches))
    except RuntimeError:
        raise ValueError(f"{shapes_of(**tensors)}: give them one batch, or sizes of 1") from None


def shapes_of(**tensors: Tensor) -> str:
    return ", ".join(f"{name} has shape {tuple(x.shape)}" for name, x in tensors.items())
