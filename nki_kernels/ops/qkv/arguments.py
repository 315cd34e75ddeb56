"""The arguments of `nk.qkv_projection`, checked and brought to one form."""

from collections.abc import Mapping
from typing import Any

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.ops.attention import cache
from nki_kernels.ops.matmul.weights import check_weight
from nki_kernels.ops.rows.rope import MAX_DIM, check_angles

MAX_HIDDEN = 2**17
WEIGHTS = ("wq", "wk", "wv")
BIASES = ("q_bias", "k_bias", "v_bias")
HEAD_NORMS = ("q_norm_weight", "k_norm_weight")
VECTORS = ("norm_weight", *BIASES, *HEAD_NORMS)


def check_qkv(given: Mapping[str, Any]) -> dict[str, Any]:
    x, dim = checks.array("x", given["x"]), checks.integer("head_dim", given["head_dim"])
    arguments = {"x": x, "head_dim": dim}
    arguments |= {name: check_weight(name, given[name], x) for name in WEIGHTS}
    arguments |= {n: None if given[n] is None else checks.array(n, given[n]) for n in VECTORS}
    check_shapes(arguments)
    return arguments | _angles(given, x, dim) | _options(given) | _cache(given, arguments)


def check_shapes(arguments: Mapping[str, Any]) -> None:
    """Those of x, the weights and the vectors, which may be arrays or tensors."""
    x, dim = arguments["x"], arguments["head_dim"]
    checks.rank("x", x, "batch", "tokens", "hidden")
    _check_weights(x, dim, {name: arguments[name] for name in WEIGHTS})
    sizes = (x.shape[2], *(arguments[name].shape[0] for name in WEIGHTS), dim, dim)
    for name, size in zip(VECTORS, sizes, strict=True):
        if arguments[name] is not None and tuple(arguments[name].shape) != (size,):
            raise ValueError(
                f"{name} has shape {tuple(arguments[name].shape)}: it must be ({size},)"
            )


def _check_weights(x: Array, dim: int, weights: dict[str, Array]) -> None:
    hidden = x.shape[2]
    if dim > MAX_DIM:
        raise ValueError(f"head_dim={dim} is too large: pass heads of at most {MAX_DIM}")
    if hidden > MAX_HIDDEN:
        raise ValueError(f"x has rows of {hidden} elements: pass rows of at most {MAX_HIDDEN}")
    for name, weight in weights.items():
        shape = tuple(weight.shape)
        if len(shape) != 2 or shape[1] != hidden or shape[0] % dim or not shape[0]:
            raise ValueError(
                f"{name} has shape {shape}: for x of shape {tuple(x.shape)} and head_dim={dim} "
                f"it must be (heads * {dim}, {hidden}), as nn.Linear keeps it"
            )
    heads, kv_heads, v_heads = (weight.shape[0] // dim for weight in weights.values())
    if v_heads != kv_heads or heads % kv_heads:
        raise ValueError(
            f"wq, wk and wv have {heads}, {kv_heads} and {v_heads} heads of {dim}: "
            "give wk and wv the same number, and wq a multiple of it"
        )


def _angles(given: Mapping[str, Any], x: Array, dim: int) -> dict[str, Any]:
    if given["cos"] is None and given["sin"] is None:
        return {"cos": None, "sin": None}
    if given["cos"] is None or given["sin"] is None:
        raise ValueError("only one of cos and sin is given: pass both for RoPE, or neither")
    whose = f"x of shape {tuple(x.shape)}"
    return check_angles(given["cos"], given["sin"], x.shape[0], x.shape[1], dim, whose)


def has_cache(given: Mapping[str, Any]) -> bool:
    """Whether k and v are to be written to one."""
    needed = [given[name] is not None for name in (*cache.CACHES, "positions")]
    others = [given[name] is not None for name in ("block_table", "k_scale", "v_scale")]
    if any(needed + others) and not all(needed):
        raise ValueError(
            "a cache takes k_cache, v_cache and positions: pass all three, or no cache"
        )
    return all(needed)


def _cache(given: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    if not has_cache(given):
        return {}
    (batch, tokens, _), dim = arguments["x"].shape, arguments["head_dim"]
    checked = cache.check_cache(given, batch, arguments["x"].dtype)
    kv_heads = arguments["wk"].shape[0] // dim
    for name in cache.CACHES:
        if cache.by_head(checked[name].shape, checked["cache_layout"])[1::2] != (kv_heads, dim):
            raise ValueError(
                f"{name} has shape {tuple(given[name].shape)}: as a {checked['cache_layout']} "
                f"cache for these weights it must have {kv_heads} heads of {dim}"
            )
    return checked | cache.check_positions(given, checked, batch, tokens) | {"skipped": 0}


def _options(given: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "eps": checks.eps(given["eps"]),
        "norm_offset": checks.number("norm_offset", given["norm_offset"]),
        "interleaved": checks.flag("interleaved", given["interleaved"]),
        "out_layout": checks.choice("out_layout", given["out_layout"], checks.LAYOUTS),
        "save": checks.flag("save", given["save"]),
    }
