"""The values of integer tensors on the meta device, which a profile keeps on the side.

A model's lengths, positions and masks decide what it launches, and transformers branches on them.
So each small one that is made, or moved to "meta", within a profile has a twin on the CPU.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from nki_kernels.runtime.call import MAX_FOLLOWED

_SHADOWS = WeakIdKeyDictionary()


def values_of(tensor: Tensor) -> Tensor | None:
    """The tensor's values on the CPU, if they are known without asking a chip."""
    return tensor if tensor.device.type == "cpu" else _SHADOWS.get(tensor)


def remember(tensor: Tensor, values: Tensor) -> None:
    _SHADOWS[tensor] = values


def call(op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    """Run one of PyTorch's ops, and again on the twins of its meta tensors."""
    known = all(values_of(x) is not None for x in tensors_in((args, kwargs)))
    if known and op is torch.ops.aten._local_scalar_dense.default:
        return _on_twins(op, args, kwargs)
    if known and op is torch.ops.aten._to_copy.default and str(kwargs.get("device")) == "cpu":
        return _on_twins(op, args, kwargs)
    made = op(*args, **kwargs)
    results = tensors_in(made)
    if results and known and all(map(_is_followed, results)) and "empty" not in op.__name__:
        for result, twin in zip(results, tree_leaves(_on_twins(op, args, kwargs)), strict=True):
            remember(result, twin)
    elif op._schema.is_mutable:
        _forget(changed_by(op, args, kwargs))
    return made


def changed_by(op: Any, args: tuple, kwargs: dict[str, Any]) -> list[Tensor]:
    """The arguments that it writes to. An optimizer's fused ops return nothing."""
    parameters = op._schema.arguments
    given = dict(zip((each.name for each in parameters), args, strict=False)) | kwargs
    names = (each.name for each in parameters if each.alias_info and each.alias_info.is_write)
    return tensors_in([given.get(name) for name in names])


def tensors_in(values: Any) -> list[Tensor]:
    return [x for x in tree_leaves(values) if isinstance(x, Tensor)]


def _forget(written: list[Tensor]) -> None:
    """The values of all views of their memory."""
    for tensor in list(_SHADOWS):
        if any(torch._C._is_alias_of(tensor, each) for each in written):  # type: ignore[attr-defined]
            del _SHADOWS[tensor]


def _is_followed(x: Tensor) -> bool:
    return x.is_meta and not x.is_floating_point() and x.numel() <= MAX_FOLLOWED


def _on_twins(op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(Tensor, values_of, (args, kwargs))
    return op(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))
