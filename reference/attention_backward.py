"""The gradients of attention in float64, and how far from them a kernel may be."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from .attention import per_query_head, rounded, scores, weights

_SCORES_AT_ONCE = 2**21
_FLOAT32_EPS = float(np.finfo(np.float32).eps)


class Gradients(NamedTuple):
    """`dbias` and `dsinks` are None where there is no such input."""

    dq: Any
    dk: Any
    dv: Any
    dbias: Any
    dsinks: Any


@dataclass
class _Terms:
    """What the gradients are sums of, for some queries against every key."""

    rows: slice
    weights: np.ndarray
    d_scores: np.ndarray
    d_products: np.ndarray
    d_sinks: np.ndarray


def attention_backward(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    out: np.ndarray | None,
    lse: np.ndarray | None,
    d_out: np.ndarray,
    *,
    transpose_v: bool = False,
    precision: Any = None,
    **options: Any,
) -> Gradients:
    """The gradients of sum(out * d_out) + sum(lse * d_lse), with the options of `attention`.

    With `out` and `lse` it is the formula that the kernels evaluate before they renormalize.
    With None for both it works them out, and gives the true gradients. With None and a dtype as
    `precision` it is the baseline: unfused autograd that stores its tensors in that dtype.
    """
    values = v.swapaxes(2, 3) if transpose_v else v
    terms = _terms(q, k, values, out, lse, d_out, precision, **options)
    work = np.float64 if precision is None else np.float32
    q, k, d_out = (np.asarray(x).astype(work) for x in (q, k, d_out))
    dq, dk, dv, dbias, dsinks = _sums(terms, q, _finite(k), d_out, transpose_v, options)
    if precision is not None:
        dq, dk, dv = (rounded(x, precision) for x in (dq, dk, dv))
        dbias = None if dbias is None else rounded(dbias, options["bias"].dtype)
        dsinks = None if dsinks is None else rounded(dsinks, options["sinks"].dtype)
    return Gradients(dq, dk, dv, dbias, dsinks)


def attention_backward_tolerance(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    out: np.ndarray | None,
    lse: np.ndarray | None,
    d_out: np.ndarray,
    **options: Any,
) -> Gradients:
    """For each gradient, the largest absolute error allowed: twice the baseline's.

    A baseline of a few numbers can be right by luck, so it is never taken to be better than one
    rounding of each term of a sum, added as independent errors, and one of the sum itself.
    """
    exact = attention_backward(q, k, v, None, None, d_out, **options)
    plain = attention_backward(q, k, v, None, None, d_out, precision=q.dtype, **options)
    noise = _rounding_noise(q, k, v, d_out, **options)
    inputs = (q, k, v, options.get("bias"), options.get("sinks"))
    allowed: list[float | None] = []
    for right, baseline, spread, source in zip(exact, plain, noise, inputs, strict=True):
        if right is None or source is None:
            allowed.append(None)
            continue
        limits = ml_dtypes.finfo(source.dtype)
        floor = np.sqrt(spread) + float(limits.eps) / 4 * np.abs(right)
        worst = np.maximum(np.abs(baseline - right), floor)
        allowed.append(2 * float(worst.max(initial=float(limits.smallest_subnormal))))
    return Gradients(*allowed)


def _terms(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    out: np.ndarray | None,
    lse: np.ndarray | None,
    d_out: np.ndarray,
    precision: Any,
    *,
    d_lse: Any = None,
    sinks: Any = None,
    **options: Any,
) -> Iterator[_Terms]:
    batch, heads, queries, dim = q.shape
    work = np.float64 if precision is None else np.float32
    scale, softcap = options.get("scale"), options.get("softcap")
    values = per_query_head(v, heads, work)
    sink = np.asarray(-np.inf if sinks is None else sinks).astype(work).reshape(-1, 1)
    step = max(1, _SCORES_AT_ONCE // max(1, batch * heads * k.shape[2]))
    for start in range(0, queries, step):
        rows = slice(start, start + step)
        logits = scores(q, k, rows=rows, precision=precision, **options)
        upstream = d_out[:, :, rows].astype(work)
        d_weights = rounded(upstream @ values.swapaxes(2, 3), precision)
        if out is None or lse is None:
            p, row_lse = weights(logits, sinks)
            p = rounded(p, precision)
            delta = (p * d_weights).sum(axis=-1)
        else:
            row_lse = lse[:, :, rows].astype(work)
            p = np.exp(logits - _finite(row_lse)[..., None])
            delta = (upstream * out[:, :, rows].astype(work)).sum(axis=-1)
        if d_lse is not None:
            delta = delta - d_lse[:, :, rows].astype(work)
        d_scores = rounded(p * (d_weights - delta[..., None]), precision)
        d_products = d_scores * work(dim**-0.5 if scale is None else scale)
        if softcap is not None:
            capped = scores(q, _finite(k), rows=rows, scale=scale, softcap=softcap)
            d_products = rounded(d_products * (1 - (capped / softcap) ** 2).astype(work), precision)
        yield _Terms(rows, p, d_scores, d_products, -np.exp(sink - _finite(row_lse)) * delta)


def _sums(
    terms: Iterator[_Terms],
    q: np.ndarray,
    k: np.ndarray,
    d_out: np.ndarray,
    transpose_v: bool,
    options: dict[str, Any],
) -> Gradients:
    """The gradients from their terms, summed in the dtype of q."""
    batch, heads, _, dim = q.shape
    _, kv_heads, keys, _ = k.shape
    bias, sinks = options.get("bias"), options.get("sinks")
    keys_by_head = per_query_head(k, heads, q.dtype)
    dq, dsinks = np.zeros_like(q), np.zeros(heads, q.dtype)
    dk, dv = (np.zeros((batch, heads, keys, size), q.dtype) for size in (dim, d_out.shape[3]))
    dbias = np.zeros(((1,) * 4 + getattr(bias, "shape", ()))[-4:], q.dtype)
    summed_axes = tuple(axis for axis, size in enumerate(dbias.shape) if size == 1)
    for part in terms:
        dq[:, :, part.rows] = part.d_products @ keys_by_head
        dk += part.d_products.swapaxes(2, 3) @ q[:, :, part.rows]
        dv += part.weights.swapaxes(2, 3) @ d_out[:, :, part.rows]
        bias_rows = slice(None) if dbias.shape[2] == 1 else part.rows
        dbias[:, :, bias_rows] += part.d_scores.sum(axis=summed_axes, keepdims=True)
        dsinks += part.d_sinks.sum(axis=(0, 2))
    grouped = (batch, kv_heads, heads // max(kv_heads, 1), keys)
    dk, dv = (x.reshape(*grouped, x.shape[3]).sum(axis=2) for x in (dk, dv))
    return Gradients(
        dq,
        dk,
        dv.swapaxes(2, 3) if transpose_v else dv,
        None if bias is None else dbias.reshape(bias.shape),
        None if sinks is None else dsinks,
    )


def _rounding_noise(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    d_out: np.ndarray,
    *,
    transpose_v: bool = False,
    **options: Any,
) -> Gradients:
    """The variance of each gradient if every term were off by one unit in the last place."""
    values = v.swapaxes(2, 3) if transpose_v else v
    # Scores and lse are float32 numbers of several units, and exp turns their error relative.
    relative = float(ml_dtypes.finfo(q.dtype).eps) + 4 * _FLOAT32_EPS
    squares = [_finite(np.asarray(x).astype(np.float64)) ** 2 for x in (q, k, d_out)]
    # d_out . v and delta are float32 sums, and where one key has all the weight they cancel.
    largest_v = float(np.abs(values.astype(np.float64)).max(initial=0))
    cancelled = 2 * _FLOAT32_EPS * largest_v * np.sqrt(squares[2].sum(axis=-1, keepdims=True))
    scale = q.shape[3] ** -0.5 if options.get("scale") is None else options["scale"]

    def variances() -> Iterator[_Terms]:
        for part in _terms(q, k, values, None, None, d_out, None, **options):
            left_over = (part.weights * cancelled[:, :, part.rows]) ** 2
            d_scores = (relative * part.d_scores) ** 2 + left_over
            p, d_sinks = (relative * part.weights) ** 2, (relative * part.d_sinks) ** 2
            yield _Terms(part.rows, p, d_scores, scale**2 * d_scores, d_sinks)

    return _sums(variances(), squares[0], squares[1], squares[2], transpose_v, options)


def _finite(x: np.ndarray) -> np.ndarray:
    """`x` with zeros for NaN and infinities: a hidden key's K, or the lse of a row with no key."""
    return np.where(np.isfinite(x), x, np.zeros((), x.dtype))
