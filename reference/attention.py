"""Attention as its formula in float64, and how far from it each element of a kernel's may be."""

import math
from typing import Any

import numpy as np

from .attention_scores import ALL, Block, Scores, Strip, grouped_matmul, rounded, row_sums, visible
from .rounding import (
    LARGEST_EXPONENT,
    ROUNDOFF,
    Bounds,
    finite,
    function_error,
    online_exp_error,
    roundoff,
    sum_error,
    underflow,
    with_rounding,
)

__all__ = [
    "attention",
    "attention_tolerance",
    "per_query_head",
    "rounded",
    "scores",
    "visible",
    "weights",
]

_NEGLIGIBLE_WEIGHT = 2.0**-32
"""Of a row's largest weight: what a kernel that subtracts no maximum may lose of each."""
_COARSEST_MERGE = 2.0**-10
"""Parts may be merged by their float32 lse only while its rounding is less than this."""


def attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    *,
    sinks: Any = None,
    transpose_v: bool = False,
    return_lse: bool = False,
    precision: Any = None,
    out_dtype: Any = None,
    **options: Any,
) -> Any:
    """softmax(scores) @ v in float64, before any rounding, with the options of `nk.attention`.

    With a dtype as `precision` it is instead a baseline to compare kernels' errors with: unfused
    attention that sums in float32 and stores scores, weights and output in that dtype.
    """
    v = v.swapaxes(2, 3) if transpose_v else v
    out, lse = np.empty((*q.shape[:3], v.shape[3])), np.empty(q.shape[:3])
    with np.errstate(all="ignore"):
        for strip in Scores.of(q, k, sinks=sinks, precision=precision, **options).strips():
            total = strip.zeros(v.shape[3])
            for block in strip:
                p = rounded(strip.weights(block.logits), precision)
                total += grouped_matmul(p, strip.scores.widened(v[:, :, block.columns]))
            out[:, :, strip.rows] = rounded(total, precision)
            lse[:, :, strip.rows] = strip.lse[..., 0]
    return (out, lse) if return_lse else out


def attention_tolerance(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    *,
    return_lse: bool = False,
    transpose_v: bool = False,
    out_dtype: Any = None,
    chip_errors: bool = True,
    **options: Any,
) -> Any:
    """The absolute error allowed in each element of `nk.attention`'s output, and of its lse.

    It is mostly one rounding of each term of the element's own sum, the weights times |v|.
    """
    v = v.swapaxes(2, 3) if transpose_v else v
    out_dtype = q.dtype if out_dtype is None else out_dtype
    out, lse = np.empty((*q.shape[:3], v.shape[3])), np.empty((*q.shape[:3], 1))
    with np.errstate(all="ignore"):
        for strip in Scores.of(q, k, **options).strips():
            errors = _strip_errors(strip, v, out_dtype, chip_errors)
            out[:, :, strip.rows], lse[:, :, strip.rows] = errors
    return (out.view(Bounds), lse[..., 0]) if return_lse else out.view(Bounds)


def _strip_errors(
    strip: Strip, v: np.ndarray, out_dtype: Any, chip_errors: bool
) -> tuple[np.ndarray, np.ndarray]:
    """If each weight p is off by d, out is off by sum(d * (v - out)) / (1 + sum(d))."""
    keys, row_max = v.shape[2], strip.max_and_sum[0]
    out, magnitudes, moved = (strip.zeros(v.shape[3]) for _ in range(3))
    sink = strip.scores.sink
    p, (least, most) = strip.weights(sink), _weight_range(strip, sink, sink, chip_errors)
    slack, largest_v, largest_shift = most - p, 0.0, 0.0
    for block in strip:
        values = v[:, :, block.columns].astype(np.float64)
        low, high = block.logit_range(chip_errors)
        p, (p_low, p_high) = (
            strip.weights(block.logits),
            _weight_range(strip, low, high, chip_errors),
        )
        off = np.maximum(p_high - p, p - p_low)
        out += grouped_matmul(p, values)
        magnitudes += grouped_matmul(p_high, np.abs(values))
        moved += grouped_matmul(off, np.abs(values))
        least, most, slack = least + row_sums(p_low), most + row_sums(p_high), slack + row_sums(off)
        largest_v = np.maximum(largest_v, np.abs(values).max(axis=2, keepdims=True))
        largest_shift = np.maximum(largest_shift, _largest_shift(block, low, high))

    denominator = sum_error(keys + 4, 1, 1)
    error = (moved + slack * np.abs(out) + sum_error(keys + 1, magnitudes, out)) / least
    error += denominator * np.abs(out)
    # Where the scores are too large to tell the weights, out is still a mean of the values.
    any_mean = grouped_matmul(
        strip.zeros() + 1, largest_v + np.zeros((*v.shape[:2], 1, v.shape[3]))
    )
    error = np.where(most == 0, 0, np.fmin(error, np.abs(out) + 1.01 * any_mean))

    lse = strip.lse
    logarithm = np.maximum(math.log(keys + 1), np.minimum(np.abs(lse), LARGEST_EXPONENT))
    shifted = largest_shift + 2 * _weight_error(strip, row_max, chip_errors)
    lse_error = np.fmin(np.maximum(np.log(most), -np.log(least)), shifted) + denominator
    lse_error += function_error(chip_errors) * logarithm + 2 * ROUNDOFF * np.abs(lse)
    return with_rounding(error, out, out_dtype), with_rounding(lse_error, lse, np.float32)


def _weight_range(
    strip: Strip, low: np.ndarray, high: np.ndarray, chip_errors: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The least and the most that a kernel's weights can be, as shares of the exact row sum."""
    row_max = strip.max_and_sum[0]
    error = _weight_error(strip, high, chip_errors)
    p_low, p_high = strip.weights(low - error), strip.weights(high + error)
    lost = max(underflow(strip.scores.q.dtype), _NEGLIGIBLE_WEIGHT) * strip.weights(row_max)
    return np.maximum(p_low - lost, 0), p_high + np.minimum(p_high, lost)


def _weight_error(strip: Strip, logits: np.ndarray, chip_errors: bool) -> np.ndarray:
    """The error in the log of a weight: from its rounding, exp, rescaling and merges."""
    row_max, scores, keys = strip.max_and_sum[0], strip.scores, strip.scores.k.shape[2]
    functions = online_exp_error(keys, chip_errors)
    merge = np.minimum(2 * ROUNDOFF * np.abs(row_max), _COARSEST_MERGE)
    merge += math.log1p(keys) * function_error(chip_errors)
    subtraction = 2 * ROUNDOFF * finite(np.abs(logits - row_max))
    return subtraction + (merge + functions - math.log1p(-roundoff(scores.q.dtype)))


def _largest_shift(block: Block, low: np.ndarray, high: np.ndarray) -> np.ndarray:
    """How far any logit of a row can move, which lse can't exceed."""
    return finite(np.maximum(high - block.logits, block.logits - low)).max(-1, keepdims=True)


def scores(
    q: np.ndarray,
    k: np.ndarray,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    bias: Any = None,
    rows: slice = ALL,
    precision: Any = None,
    **masks: Any,
) -> np.ndarray:
    """What softmax is given: scaled, capped, biased, and -inf where `visible(**masks)` is False.

    It is float64, or with a `precision` float32 with the products rounded to that dtype.
    """
    whole = Scores.of(q, k, scale=scale, softcap=softcap, bias=bias, precision=precision, **masks)
    with np.errstate(invalid="ignore", over="ignore"):
        return Block(whole, rows, ALL).logits


def weights(logits: np.ndarray, sinks: Any = None) -> tuple[np.ndarray, np.ndarray]:
    """The softmax of each row, and its log-sum-exp. A row with no key has zeros and -inf."""
    sink = np.asarray(-np.inf if sinks is None else sinks).astype(logits.dtype).reshape(-1, 1, 1)
    peak = np.maximum(logits.max(axis=-1, keepdims=True, initial=-np.inf), sink)
    peak = np.where(np.isneginf(peak), 0, peak)
    with np.errstate(divide="ignore", over="ignore"):
        powers = np.exp(logits - peak)
        total = powers.sum(axis=-1, keepdims=True) + np.exp(sink - peak)
        return powers / np.where(total == 0, 1, total), (peak + np.log(total))[..., 0]


def per_query_head(x: Any, heads: int, dtype: Any = np.float64) -> np.ndarray:
    """Keys or values with each head repeated for the query heads of its group."""
    return np.repeat(np.asarray(x).astype(dtype), heads // max(x.shape[1], 1), axis=1)
