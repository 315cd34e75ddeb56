"""Checks of the arguments that forward, backward and decode attention share."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array, with_rank
from nki_kernels.ops.attention.dropout import check_dropout
from nki_kernels.ops.attention.problem import Band

MAX_DIM = 576
MAX_EXACT_ID = 2**24
"""Kernels compare segment ids as float32, which holds integers up to this one."""
_FLOAT32 = np.finfo(np.float32)


def check_attention(given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that forward and backward share, checked and in one form.

    `window` becomes a `Band` that covers `causal`. `bias` and `mask` get four axes, and ids two.
    """
    transpose_v = checks.flag("transpose_v", given.get("transpose_v", False))
    q, k, v = _check_operands(given["q"], given["k"], given["v"], transpose_v)
    batch, _, queries, keys = scores = (*q.shape[:3], k.shape[2])
    q_ids, k_ids = check_segments(given.get("segment_ids"), batch, queries, keys)
    return check_scoring(given, q) | {
        "q": q,
        "k": k,
        "v": v,
        "window": check_band(given.get("causal", False), given.get("window"), queries, keys),
        "bias": check_bias(given.get("bias"), scores),
        "mask": check_mask(given.get("mask"), scores),
        "q_ids": q_ids,
        "k_ids": k_ids,
        "transpose_v": transpose_v,
        "out_layout": checks.choice("out_layout", given.get("out_layout", "HND"), checks.LAYOUTS),
        **check_dropout(given, q, keys),
    }


def check_scoring(given: Mapping[str, Any], q: Array) -> dict[str, Any]:
    """The options that decode has too."""
    scale = check_scale(given.get("scale"), q.shape[3])
    return {
        "scale": scale,
        "softcap": check_softcap(given.get("softcap"), scale),
        "sinks": check_sinks(given.get("sinks"), q.shape[1]),
    }


def _check_operands(q: Any, k: Any, v: Any, transpose_v: bool) -> tuple[Array, Array, Array]:
    q, k, v = checks.array("q", q), checks.array("k", k), checks.array("v", v)
    checks.same_dtype(q=q, k=k, v=v)
    for name, array in (("q", q), ("k", k), ("v", v)):
        checks.rank(name, array, "batch", "heads", "length", "dim")
    if k.shape[0] != q.shape[0] or k.shape[3] != q.shape[3]:
        raise ValueError(
            f"k has shape {k.shape} and q {q.shape}: give them the same batch and head dim"
        )
    v_keys, v_dim = (v.shape[3], v.shape[2]) if transpose_v else v.shape[2:]
    if (*v.shape[:2], v_keys) != tuple(k.shape[:3]):
        layout = "dim, length" if transpose_v else "length, dim"
        raise ValueError(
            f"v has shape {v.shape} and k {k.shape}: give them the same batch, heads and length. "
            f"With transpose_v={transpose_v}, v is (batch, heads, {layout})"
        )
    check_heads(q.shape[1], k.shape[1])
    check_dim("q", q.shape[3])
    check_dim("v", v_dim)
    return q, k, v


def check_dim(name: str, dim: int) -> None:
    if not 1 <= dim <= MAX_DIM:
        raise ValueError(f"{name} has a head dim of {dim}: it must be from 1 to {MAX_DIM}")


def check_heads(heads: int, kv_heads: int, layout: str = "(batch, heads, length, dim)") -> None:
    if heads != kv_heads and (kv_heads == 0 or heads % kv_heads):
        raise ValueError(
            f"q has {heads} heads and k has {kv_heads}: q's must be a multiple of k's. "
            f"The layout is {layout}"
        )


def check_scale(scale: Any, dim: int) -> float:
    """The scale, which may be any float32 number, 0 and negative ones too."""
    return dim**-0.5 if scale is None else checks.number("scale", scale)


def check_softcap(softcap: Any, scale: float) -> float:
    """The softcap, or 0 for none."""
    if softcap is None:
        return 0.0
    cap = checks.number("softcap", softcap)
    if cap <= 0:
        raise ValueError(f"softcap is {softcap!r}: pass a positive number, or None for no cap")
    if cap < float(_FLOAT32.tiny) or abs(scale) / cap > float(_FLOAT32.max):
        raise ValueError(f"softcap is {softcap!r}: too small to divide by in float32, so raise it")
    return cap


def check_window(window: Any) -> tuple[int | None, int | None]:
    """How many keys (before, after) its own a query sees. None is no limit."""
    if window is None:
        return None, None
    if _is_integer(window):
        if window < 1:
            raise ValueError(
                f"window is {window}: it counts a query's own key, so pass 1 or more, or None"
            )
        return int(window) - 1, 0
    if not isinstance(window, tuple | list):
        raise TypeError(f"window is {window!r}: pass an integer, a pair (left, right) or None")
    if len(window) != 2:
        raise ValueError(f"window is {window!r}: pass an integer, a pair (left, right) or None")
    if not all(side is None or _is_integer(side) for side in window):
        raise TypeError(f"window is {window!r}: each side must be an integer, or None for no limit")
    if any(side is not None and side < 0 for side in window):
        raise ValueError(f"window is {window!r}: each side must be 0 or more, or None for no limit")
    left, right = (None if side is None else int(side) for side in window)
    return left, right


def check_band(causal: Any, window: Any, queries: int, keys: int) -> Band:
    """The band that `causal` and `window` leave. A query's own key is counted from the end."""
    own = keys - queries
    if not isinstance(window, Band):
        left, right = check_window(window)
        window = Band(None if left is None else own - left, None if right is None else own + right)
    return window & Band(None, own) if checks.flag("causal", causal) else window


def check_sinks(sinks: Any, heads: int) -> Array | None:
    if sinks is None:
        return None
    if isinstance(sinks, list | tuple):
        sinks = np.array([checks.number("sinks", sink) for sink in sinks], np.float32)
    sinks = checks.array("sinks", sinks)
    if sinks.shape != (heads,):
        raise ValueError(f"sinks has shape {sinks.shape}: pass one for each query head, ({heads},)")
    return sinks


def check_bias(bias: Any, scores: tuple[int, ...]) -> Array | None:
    """The bias with four axes, each of the size in `scores` or 1."""
    if bias is None:
        return None
    if getattr(bias, "dtype", None) == np.bool_:
        raise TypeError("bias has dtype bool: pass it as mask, or convert it to float32")
    return _with_four_axes("bias", checks.array("bias", bias), scores)


def check_mask(mask: Any, scores: tuple[int, ...]) -> Array | None:
    """The boolean mask with four axes, each of the size in `scores` or 1."""
    if mask is None:
        return None
    if isinstance(getattr(mask, "dtype", None), np.dtype) and mask.dtype != np.bool_:
        raise TypeError(
            f"mask has dtype {mask.dtype}: convert it to bool (True keeps a key), "
            "or pass an additive mask as bias"
        )
    return without_repeats(_with_four_axes("mask", checks.array("mask", mask, ("bool",)), scores))


def without_repeats(array: Array | None) -> Array | None:
    """An array from `numpy.broadcast_to` at its stored size, so that no launch copies it out."""
    if not isinstance(array, np.ndarray) or array.size == 0:
        return array
    return array[tuple(slice(None) if stride else slice(1) for stride in array.strides)]


def check_segments(
    segment_ids: Any, batch: int, queries: int, keys: int
) -> tuple[Array, Array] | tuple[None, None]:
    """The int32 ids of the queries and of the keys, each (batch or 1, length)."""
    if segment_ids is None:
        return None, None
    if isinstance(segment_ids, tuple) and len(segment_ids) == 2 and not _is_integer(segment_ids[0]):
        pair = segment_ids
    elif queries == keys:
        pair = (segment_ids, segment_ids)
    else:
        raise ValueError(
            f"segment_ids is one array, but there are {queries} queries and {keys} keys: "
            "pass a tuple (query_ids, key_ids)"
        )
    q_ids, k_ids = _check_ids(pair[0], batch, queries), _check_ids(pair[1], batch, keys)
    if not (isinstance(q_ids, np.ndarray) and isinstance(k_ids, np.ndarray)):
        return q_ids, k_ids
    if any(np.any((ids > MAX_EXACT_ID) | (ids < -MAX_EXACT_ID)) for ids in (q_ids, k_ids)):
        # Ids are only names, so those that a kernel could confuse are replaced by their ranks.
        ranks = np.unique(np.append(q_ids, k_ids), return_inverse=True)[1]
        q_ranks, k_ranks = np.split(ranks, [q_ids.size])
        q_ids, k_ids = q_ranks.reshape(q_ids.shape), k_ranks.reshape(k_ids.shape)
    return q_ids.astype(np.int32), k_ids.astype(np.int32)


def _check_ids(value: Any, batch: int, length: int) -> Array:
    ids = checks.array("segment_ids", value, checks.INTEGERS)
    if ids.shape not in ((length,), (1, length), (batch, length)):
        raise ValueError(
            f"segment_ids has shape {ids.shape}: pass one id for each token, "
            f"({batch}, {length}) or ({length},)"
        )
    if isinstance(ids, np.ndarray):
        ids = ids.astype(np.int64)
    return with_rank(ids, 2)


def _with_four_axes(name: str, array: Array, scores: tuple[int, ...]) -> Array:
    checks.broadcastable(name, array, scores)
    return with_rank(array, 4)


def _is_integer(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)
