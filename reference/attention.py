"""Attention as its formula in float64, and how far from it each element of a kernel's may be."""

from typing import Any

import numpy as np

from .attention_errors import StripErrors
from .attention_scores import ALL, Block, Scores, grouped_matmul, rounded, visible
from .rope import in_layout
from .rounding import Bounds

__all__ = [
    "attention",
    "attention_tolerance",
    "per_query_head",
    "rounded",
    "scores",
    "visible",
    "weights",
]


def attention(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    *,
    sinks: Any = None,
    transpose_v: bool = False,
    out_layout: str = "HND",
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
                p = rounded(block.dropped(strip.weights(block.logits)), precision)
                total += grouped_matmul(p, strip.scores.widened(v[:, :, block.columns]))
            out[:, :, strip.rows] = rounded(total, precision)
            lse[:, :, strip.rows] = strip.lse[..., 0]
    out = in_layout(out, out_layout)
    return (out, lse) if return_lse else out


def attention_tolerance(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    *,
    return_lse: bool = False,
    transpose_v: bool = False,
    out_layout: str = "HND",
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
            errors = StripErrors(strip, v, chip_errors)
            out[:, :, strip.rows], lse[:, :, strip.rows] = errors.of_out(out_dtype), errors.of_lse()
    out = in_layout(out, out_layout)
    return (out.view(Bounds), lse[..., 0]) if return_lse else out.view(Bounds)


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
