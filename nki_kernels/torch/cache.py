"""Writing a KV cache of tensors, and the arguments that every op on one shares."""

from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

from nki_kernels import checks
from nki_kernels.core.op import Op
from nki_kernels.ops.attention.append import APPEND_KV
from nki_kernels.torch.arguments import check_rank

Indices: TypeAlias = Tensor | Sequence[Any]
"""A list, or a tensor. The host reads and checks it, unless it is on a chip or being compiled."""
Scale: TypeAlias = Tensor | Sequence[float] | float | None


def append_kv(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Indices,
    *,
    block_table: Indices | None = None,
    k_scale: Scale = None,
    v_scale: Scale = None,
    cache_layout: str = "HND",
) -> tuple[Tensor, Tensor]:
    """`nki_kernels.append_kv` on tensors. It has no gradient. Under autocast, k and v are cast."""
    check_rank(4, k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    if torch.is_grad_enabled() and any(x.requires_grad for x in (k_cache, v_cache, k, v)):
        raise ValueError(
            "append_kv has no gradient, but an argument requires one: call it under torch.no_grad()"
        )
    if k_cache.itemsize > 1 and not k.is_meta and torch.is_autocast_enabled(k.device.type):
        k, v = k.to(k_cache.dtype), v.to(v_cache.dtype)
    options = cache_options(block_table, k_scale, v_scale, cache_layout)
    arguments = {"k": k, "v": v, "positions": as_indices("positions", positions)} | options
    if hasattr(k_cache, "to_local"):
        arguments = local_shares(APPEND_KV, k_cache, v_cache, arguments)
    torch.ops.nki_kernels.append_kv(**{"k_cache": k_cache, "v_cache": v_cache} | arguments)
    return k_cache, v_cache


def cache_options(
    block_table: Indices | None, k_scale: Scale, v_scale: Scale, cache_layout: str
) -> dict[str, Any]:
    """These as a custom op takes them."""
    return {
        "block_table": as_indices("block_table", block_table),
        "k_scale": _as_scale("k_scale", k_scale),
        "v_scale": _as_scale("v_scale", v_scale),
        "cache_layout": checks.choice("cache_layout", cache_layout, ("HND", "NHD")),
    }


def as_indices(name: str, value: Indices | None) -> Tensor | None:
    if isinstance(value, list | tuple):
        return torch.tensor(value, dtype=None if value else torch.int32, device="cpu")
    if value is not None and not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}: pass a torch.Tensor, or a list")
    return value


def _as_scale(name: str, value: Scale) -> Tensor | None:
    if isinstance(value, Tensor) and value.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{name} requires a gradient, and has none: detach it")
    if value is None or isinstance(value, Tensor):
        return value if value is None else value.float()
    return torch.tensor(value, dtype=torch.float32, device="cpu")


def replicated_like(like: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """Beside a DTensor, plain tensors count as the same on every device."""
    if not hasattr(like, "to_local"):
        return arguments
    from torch.distributed.tensor import DTensor

    return {
        name: DTensor.from_local(x, like.device_mesh)
        if isinstance(x, Tensor) and not isinstance(x, DTensor)
        else x
        for name, x in arguments.items()
    }


def local_shares(op: Op, k_cache: Any, v_cache: Any, arguments: dict[str, Any]) -> dict[str, Any]:
    """A cache of DTensors can't move, so every other argument is sharded to suit it."""
    from torch.distributed.tensor import DTensor, Replicate, Shard

    given = replicated_like(k_cache, arguments) | {"k_cache": k_cache, "v_cache": v_cache}
    axes, mesh = op.axes_of(given), k_cache.device_mesh
    along = [axes["k_cache"][p.dim] if p.is_shard() else p for p in k_cache.placements]
    if getattr(v_cache, "placements", None) != k_cache.placements or any(
        each not in (*op.mesh, Replicate()) for each in along
    ):
        raise ValueError(
            f"k_cache is placed as {k_cache.placements}: shard both caches alike, by heads or, "
            "if they are not paged, by batch"
        )
    for name, names in axes.items():
        places = [Shard(names.index(each)) if each in names else Replicate() for each in along]
        given[name] = given[name].redistribute(mesh, places).to_local()
    return {name: x.to_local() if isinstance(x, DTensor) else x for name, x in given.items()}
