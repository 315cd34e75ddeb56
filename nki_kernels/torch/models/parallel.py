"""Fused kernels under transformers' tensor parallelism: each rank runs them on its own shards."""

from typing import Any

import torch
from torch import Tensor, nn

from nki_kernels.torch.sums import broadcast
from nki_kernels.torch.wrappers import captured

_STYLES = {"ColwiseParallel": "columns", "RowwiseParallel": "rows"}


def note_split(linear: Any) -> None:
    """Recognise the wrapper that transformers puts on a linear layer, if it is the usual one."""
    forward = vars(linear).get("forward")
    for style in captured(forward):
        kind = type(style)
        is_usual = kind.__module__.startswith("transformers.") and kind.__name__ in _STYLES
        if is_usual and vars(style) == vars(kind()):
            linear.nki_split, linear.nki_split_forward = _STYLES[kind.__name__], forward


def split_of(linear: nn.Module) -> str | None:
    """Whether the ranks share its "columns" or its "rows"."""
    return getattr(linear, "nki_split", None)


def sums_gradient(hook: Any, module: nn.Module) -> bool:
    """Whether it is transformers' hook on a norm whose weight every rank has whole."""
    is_norm = getattr(type(module), "nki_role", None) == "norm"
    return is_norm and getattr(hook, "__name__", "") == "tp_forward_pre_hook"


def weight_of(norm: Any) -> Tensor:
    """For a kernel that stands in for the norm. That hook has the ranks sum its gradient."""
    for hook in norm._forward_pre_hooks.values():
        if sums_gradient(hook, norm):
            hook(norm, ())
    return norm.weight


def local(parameter: Tensor | None) -> Any:
    return parameter.to_local() if hasattr(parameter, "to_local") else parameter  # type: ignore[union-attr]


def _has_ranks(linear: Any) -> bool:
    """An estimate builds one rank's shards, and no others."""
    return split_of(linear) is not None and hasattr(linear.weight, "device_mesh")


def shared(x: Tensor, linear: Any) -> Tensor:
    """An input of column shards. Its gradient is summed over the ranks."""
    if not _has_ranks(linear) or not (torch.is_grad_enabled() and x.requires_grad):
        return x
    from torch.distributed.tensor import DTensor, Partial

    whole = DTensor.from_local(x, linear.weight.device_mesh, run_check=False)
    return whole.to_local(grad_placements=[Partial()])


def summed(x: Tensor, linear: Any) -> Tensor:
    """The sum of the ranks' results of a layer whose rows they share."""
    if not _has_ranks(linear):
        return x
    from torch.distributed.tensor import DTensor, Partial, Replicate

    terms = DTensor.from_local(x, linear.weight.device_mesh, [Partial()], run_check=False)
    return terms.redistribute(placements=[Replicate()]).to_local()


def broadcast_bias(linear: Any, out: Tensor) -> Tensor:
    return broadcast(local(linear.bias), out.shape)
