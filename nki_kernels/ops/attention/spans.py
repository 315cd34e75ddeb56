"""`key_spans`, `query_offset` and `sorted_segments`: what a caller declares of a padded batch."""

from collections.abc import Mapping
from numbers import Integral
from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array, Spec, with_rank
from nki_kernels.ops.attention import cache
from nki_kernels.ops.attention.problem import Band

UNDECLARED = {"key_spans": None, "query_offset": None, "sorted_segments": False}


def check_spans(given: Mapping[str, Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """What these add to the `arguments` of `check_attention`. A plain offset moves the band."""
    batch, _, queries, _ = arguments["q"].shape
    keys, offset = arguments["k"].shape[2], given.get("query_offset")
    is_sorted = checks.flag("sorted_segments", given.get("sorted_segments", False))
    for ids in (arguments["q_ids"], arguments["k_ids"]) if is_sorted else ():
        if isinstance(ids, np.ndarray) and not ascends(ids):
            raise ValueError("sorted_segments is True, but the ids fall along a row: leave it out")
    found = UNDECLARED | {"sorted_segments": is_sorted and arguments["q_ids"] is not None}
    if given.get("key_spans") is not None:
        found["key_spans"] = _check_key_spans(given["key_spans"], batch, keys)
    if isinstance(offset, Integral) and not isinstance(offset, bool):
        found["window"] = arguments["window"].shifted(int(offset), keys - queries)
    elif offset is not None:
        offset = _check_offset(offset, batch, keys - queries)
        found["query_offset"] = None if arguments["window"] == Band() else offset
    return found


def ascends(ids: np.ndarray) -> bool:
    return bool(np.all(ids[:, 1:] >= ids[:, :-1]))


def _check_key_spans(value: Any, batch: int, keys: int) -> Array:
    spans = cache.integers("key_spans", value)
    if spans.shape not in ((2,), (1, 2), (batch, 2)):
        raise ValueError(
            f"key_spans has shape {spans.shape}: pass a first key and an end, ({batch}, 2)"
        )
    spans = with_rank(spans, 2)
    if not isinstance(spans, np.ndarray):
        return spans
    for row, (start, end) in enumerate(spans.tolist()):
        if not 0 <= start <= end <= keys:
            raise ValueError(
                f"key_spans[{row}] is ({start}, {end}): pass a first key and an end, "
                f"in that order, from 0 to {keys}"
            )
    return spans.astype(np.int32)


def _check_offset(value: Any, batch: int, last: int) -> Array:
    offset = cache.integers("query_offset", value)
    if offset.shape not in ((), (1,), (batch,)):
        raise ValueError(
            f"query_offset has shape {offset.shape}: pass one number, or one a row, ({batch},)"
        )
    offset = offset.reshape(-1)
    if not isinstance(offset, np.ndarray):
        return offset
    for row, first in enumerate(offset.tolist()):
        if not min(0, last) <= first <= last:
            raise ValueError(
                f"query_offset[{row}] is {first}: pass from {min(0, last)} to {last}, "
                "so that the last query's own key is among the keys"
            )
    return offset.astype(np.int32)


def sides(arguments: Mapping[str, Any]) -> tuple[int | None, int | None]:
    """The keys that a query sees before and after its own."""
    band, own = arguments["window"], arguments["k"].shape[2] - arguments["q"].shape[2]
    left = None if band.low is None else own - band.low
    return left, None if band.high is None else band.high - own


def as_masks(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The same call with nothing declared: its mask hides what the declarations did."""
    spans, offset, plain = arguments["key_spans"], arguments["query_offset"], dict(arguments)
    queries, keys = arguments["q"].shape[2], arguments["k"].shape[2]
    terms = [] if arguments["mask"] is None else [arguments["mask"]]
    if spans is not None:
        spans = spans[:, None, None]
        terms.append(_between(keys, spans[..., :1], spans[..., 1:], np.zeros(1, np.int32), 0, 0))
    if offset is not None:
        (left, right), far = sides(arguments), queries + keys
        left, right = (far if side is None else max(min(side, far), -far) for side in (left, right))
        offset, rows = offset[:, None, None, None], np.arange(queries, dtype=np.int32)[:, None]
        terms.append(_between(keys, offset, offset, rows, -left, right + 1))
        plain["window"] = Band()
    return plain | UNDECLARED | {"mask": _all_of(terms) if terms else None}


def _between(keys: int, start: Array, end: Array, rows: np.ndarray, low: int, high: int) -> Array:
    """True for the keys from start + rows + low up to end + rows + high."""
    if isinstance(start, Spec):
        return Spec(np.broadcast_shapes(start.shape, rows.shape, (keys,)), "bool")
    numbers = np.arange(keys, dtype=np.int32), rows + low, rows + high
    start, end, key, lows, highs = cache.together(start, end, *numbers)
    return (key >= start + lows) & (key < end + highs)


def _all_of(masks: list[Array]) -> Array:
    if any(isinstance(mask, Spec) for mask in masks):
        return Spec(np.broadcast_shapes(*(mask.shape for mask in masks)), "bool")
    first, *others = cache.together(*masks)
    for mask in others:
        first = first & mask
    return first
