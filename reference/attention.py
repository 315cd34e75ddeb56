"""Attention as its formula, in float64, and as a plain program in the inputs' own precision."""

from typing import Any

import ml_dtypes
import numpy as np

_SCORES_AT_ONCE = 2**22


def visible(
    queries: int,
    keys: int,
    *,
    causal: bool = False,
    window: Any = None,
    mask: Any = None,
    segment_ids: Any = None,
    rows: slice = slice(None),
) -> np.ndarray:
    """Which keys the queries in `rows` see. It broadcasts to (batch, heads, rows, keys)."""
    ahead = np.arange(keys) - (np.arange(queries)[rows, None] + keys - queries)
    keep = ahead <= 0 if causal else np.ones(ahead.shape, bool)
    if window is not None:
        left, right = window if isinstance(window, tuple | list) else (window - 1, 0)
        if left is not None:
            keep = keep & (ahead >= -left)
        if right is not None:
            keep = keep & (ahead <= right)
    if mask is not None:
        keep = keep & _query_rows(mask, rows)
    if segment_ids is not None:
        pair = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
        q_ids, k_ids = np.atleast_2d(*pair)
        keep = keep & (q_ids[:, None, rows, None] == k_ids[:, None, None, :])
    return keep


def per_query_head(x: Any, heads: int, dtype: Any = np.float64) -> np.ndarray:
    """Keys or values with each head repeated for the query heads of its group."""
    return np.repeat(np.asarray(x).astype(dtype), heads // max(x.shape[1], 1), axis=1)


def rounded(x: np.ndarray, precision: Any) -> np.ndarray:
    """`x` with the values that it would have if it were stored as `precision`."""
    return x if precision is None else x.astype(precision).astype(x.dtype)


def scores(
    q: np.ndarray,
    k: np.ndarray,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Any = None,
    rows: slice = slice(None),
    precision: Any = None,
    **masks: Any,
) -> np.ndarray:
    """What softmax is given: scaled, capped, biased, and -inf where `visible(**masks)` is False.

    It is float64, or with a `precision` float32 with the products rounded to that dtype.
    """
    work = np.float64 if precision is None else np.float32
    scale = q.shape[-1] ** -0.5 if scale is None else scale
    with np.errstate(invalid="ignore", over="ignore"):
        products = q[:, :, rows].astype(work) @ per_query_head(k, q.shape[1], work).swapaxes(2, 3)
        result = rounded(products * work(scale), precision)
        if softcap is not None:
            result = work(softcap) * np.tanh(result / work(softcap))
        if bias is not None:
            result = result + _query_rows(bias, rows).astype(work)
    return np.where(visible(q.shape[2], k.shape[2], rows=rows, **masks), result, work(-np.inf))


def weights(logits: np.ndarray, sinks: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """The softmax of each row, and its log-sum-exp. A row with no key has zeros and -inf."""
    sink = np.asarray(-np.inf if sinks is None else sinks).astype(logits.dtype).reshape(-1, 1, 1)
    peak = np.maximum(logits.max(axis=-1, keepdims=True, initial=-np.inf), sink)
    peak = np.where(np.isneginf(peak), 0, peak)
    with np.errstate(divide="ignore", over="ignore"):
        powers = np.exp(logits - peak)
        total = powers.sum(axis=-1, keepdims=True) + np.exp(sink - peak)
        return powers / np.where(total == 0, 1, total), (peak + np.log(total))[..., 0]


def attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    *,
    sinks: Any = None,
    transpose_v: bool = False,
    return_lse: bool = False,
    precision: Any = None,
    **options: Any,
) -> Any:
    """softmax(scores) @ v in float64. `options` are those of `scores` and `visible`.

    With a dtype as `precision` it is instead the baseline that kernels' errors are compared with:
    unfused attention that sums in float32 and stores scores, weights and output in that dtype.
    """
    batch, heads, queries, _ = q.shape
    work = np.float64 if precision is None else np.float32
    values = per_query_head(v.swapaxes(2, 3) if transpose_v else v, heads, work)
    out = np.empty((batch, heads, queries, values.shape[3]))
    lse = np.empty((batch, heads, queries))
    step = max(1, _SCORES_AT_ONCE // max(1, batch * heads * k.shape[2]))
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        logits = scores(q, k, rows=rows, precision=precision, **options)
        probabilities, lse[:, :, rows] = weights(logits, sinks)
        out[:, :, rows] = rounded(rounded(probabilities, precision) @ values, precision)
    return (out, lse) if return_lse else out


def attention_tolerance(
    q: np.ndarray, k: np.ndarray, v: np.ndarray, *, return_lse: bool = False, **options: Any
) -> Any:
    """The absolute error that a kernel may have: twice the same-precision baseline's largest.

    On a few elements the baseline can be exact by luck, so one rounding of the largest result is
    allowed on top, and for float32 sums a few. The baseline for lse is all float32.
    """
    out, lse = attention(q, k, v, return_lse=True, **options)
    plain = attention(q, k, v, precision=q.dtype, **options)
    float32_ulp = float(np.finfo(np.float32).eps)
    rounding = float(ml_dtypes.finfo(q.dtype).eps) / 2 * _largest(out)
    allowed = 2 * _largest(plain - out) + rounding + 4 * float32_ulp * _largest(v)
    if not return_lse:
        return allowed
    _, plain_lse = attention(q, k, v, precision=np.float32, return_lse=True, **options)
    with np.errstate(invalid="ignore"):
        ulps = 8 * float32_ulp * np.maximum(np.abs(np.nan_to_num(lse, neginf=0)), 1)
        # A row of huge scores has a huge error, which must not excuse the other rows.
        return allowed, ulps * (1 + 2 * _largest((plain_lse - lse) / ulps))


def _largest(x: np.ndarray) -> float:
    """The largest finite magnitude."""
    x = np.abs(x.astype(np.float64))
    return float(x.max(initial=0, where=np.isfinite(x)))


def _query_rows(array: Any, rows: slice) -> np.ndarray:
    """A bias or mask for these queries only, unless it is the same for all."""
    array = np.atleast_2d(array)
    return array if array.shape[-2] == 1 else array[..., rows, :]
