"""The gradients of attention in float64, and how far from them each element of a kernel's may be.

With p = exp(logits - lse), d_p = d_out @ v.T and delta = d_out . out - d_lse:

    d_scores = p * (d_p - delta)                 dv = p.T @ d_out
    d_products = scale * slope * d_scores        dq = d_products @ k, dk = d_products.T @ q

where slope is the softcap's. The tolerance carries a bound on each factor through the same sums.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from .attention import attention, attention_tolerance
from .attention_scores import (
    Block,
    Scores,
    Strip,
    by_group,
    grouped_matmul,
    part_of,
    rounded,
    row_sums,
)
from .rounding import (
    LARGEST_EXPONENT,
    NOISE_ROUNDINGS,
    ROUNDOFF,
    Bounds,
    finite,
    function_error,
    roundoff,
    sum_error,
    underflow,
    with_rounding,
)

_NEARLY_WHOLE = 2.0**-7
"""A kernel may renormalize a row whose weights sum to within this of 1."""
_NOISE = (NOISE_ROUNDINGS + 4) * ROUNDOFF
"""Of each term's magnitude: a float32 sum's noise, and the few operations that make the term."""


class Gradients(NamedTuple):
    """`dbias` and `dsinks` are None where there is no such input."""

    dq: Any
    dk: Any
    dv: Any
    dbias: Any
    dsinks: Any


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
    d_lse: Any = None,
    bias_grad: bool = True,
    grad_dtype: Any = None,
    renormalize: bool | None = None,
    **options: Any,
) -> Gradients:
    """The gradients of sum(out * d_out) + sum(lse * d_lse), with the options of the op.

    With `out` and `lse` it is the formula that the kernels evaluate, in which renormalizing only
    undoes the rounding of lse. With None for both it gives the true gradients. With None and a
    dtype as `precision` it is a baseline: unfused autograd that stores its tensors in that dtype.
    """
    scores = Scores.of(q, k, precision=precision, **options)
    v = v.swapaxes(2, 3) if transpose_v else v
    call = _Call(scores, v, out, lse, d_out, d_lse, renormalize)
    sums = _Sums(call, bias_grad)
    with np.errstate(all="ignore"):
        for strip in scores.strips():
            rows = _Rows(call, strip)
            sums.add_sinks(-rows.weights(scores.sink) * rows.delta)
            for block in strip:
                sums.add(block, rows.d_out, *rows.terms(block))
    gradients = sums.gradients(transpose_v)
    if precision is None:
        return gradients
    dtypes = (precision,) * 3 + _dtypes(scores, None)[3:]
    pairs = zip(gradients, dtypes, strict=True)
    return Gradients(*(None if x is None else rounded(x, dtype) for x, dtype in pairs))


def attention_backward_tolerance(
    q: np.ndarray,
    k: np.ndarray,
    v: np.ndarray,
    out: np.ndarray | None,
    lse: np.ndarray | None,
    d_out: np.ndarray,
    *,
    transpose_v: bool = False,
    d_lse: Any = None,
    bias_grad: bool = True,
    grad_dtype: Any = None,
    renormalize: bool | None = None,
    chip_errors: bool = True,
    **options: Any,
) -> Gradients:
    """The absolute error allowed in each element of each gradient.

    With None for `out` and `lse` it also allows for any that are within `attention_tolerance`.
    """
    scores, v = Scores.of(q, k, **options), v.swapaxes(2, 3) if transpose_v else v
    forward_errors = None
    if out is None or lse is None:
        options |= {"return_lse": True}
        out, lse = attention(q, k, v, **options)
        forward_errors = attention_tolerance(q, k, v, chip_errors=chip_errors, **options)
    call = _Call(scores, v, out, lse, d_out, d_lse, renormalize)
    exact, errors = _Sums(call, bias_grad), _Sums(call, bias_grad, of_magnitudes=True)
    with np.errstate(all="ignore"):
        for strip in scores.strips():
            rows = _RowErrors(call, strip, chip_errors, forward_errors)
            exact.add_sinks(-rows.weights(scores.sink) * rows.delta)
            errors.add_sinks(rows.sink_error())
            for block in strip:
                exact.add(block, rows.d_out, *rows.terms(block))
                errors.add(block, rows.d_out, *rows.term_errors(block))
        results = exact.gradients(transpose_v), errors.gradients(transpose_v)
        each = zip(*results, _term_counts(scores), _dtypes(scores, grad_dtype), strict=True)
        return Gradients(*(None if x is None else _bounds(x, *rest) for x, *rest in each))


@dataclass
class _Call:
    scores: Scores
    v: np.ndarray
    out: np.ndarray | None
    lse: np.ndarray | None
    d_out: np.ndarray
    d_lse: Any
    renormalize: bool | None

    @property
    def finds_delta(self) -> bool:
        """Whether the op's first pass sums the weights' mean gradient, and doesn't trust `out`."""
        is_float32 = self.scores.q.dtype == np.float32
        return is_float32 if self.renormalize is None else bool(self.renormalize)

    @property
    def finds_row_sums(self) -> bool:
        return self.finds_delta or (self.renormalize is None and self.scores.bias is not None)


@dataclass
class _Rows:
    """The terms of the gradients for a strip of queries."""

    call: _Call
    strip: Strip

    def own(self, array: Any) -> np.ndarray:
        """These rows of an array that has a vector or a number for each query."""
        part = self.call.scores.widened(np.asarray(array)[:, :, self.strip.rows])
        return part if part.ndim == 4 else part[..., None]

    @cached_property
    def d_out(self) -> np.ndarray:
        return self.own(self.call.d_out)

    @cached_property
    def lse(self) -> np.ndarray:
        return finite(self.own(self.call.lse))

    @cached_property
    def miss(self) -> np.ndarray:
        """How far the given lse is from that of these keys."""
        return np.abs(self.strip.lse - self.lse)

    @cached_property
    def is_renormalized(self) -> np.ndarray:
        """The rows that are whole but for the rounding of lse, which a huge bias makes large."""
        return self.call.finds_row_sums & (self.miss <= 4 * ROUNDOFF * np.abs(self.lse))

    def weights(self, logits: np.ndarray) -> np.ndarray:
        if self.call.out is None or self.call.lse is None:
            return self.strip.weights(logits)
        given = np.exp(logits - self.lse)
        if not self.call.finds_row_sums:
            return given
        return np.where(self.is_renormalized, self.strip.weights(logits), given)

    def d_weights(self, block: Block) -> np.ndarray:
        values = self.call.scores.widened(self.call.v[:, :, block.columns])
        return rounded(
            grouped_matmul(self.d_out, values.swapaxes(2, 3)), self.call.scores.precision
        )

    @cached_property
    def mean_gradient(self) -> np.ndarray:
        """Of the weights, under the weights: what d_out . out is for an exact `out`."""
        mean, precision = self.strip.zeros(), self.call.scores.precision
        for block in self.strip:
            p = rounded(self.strip.weights(block.logits), precision)
            mean += row_sums(p * self.d_weights(block))
        return mean

    @cached_property
    def delta(self) -> np.ndarray:
        if self.call.out is None or self.call.lse is None:
            delta = self.mean_gradient
        else:
            delta = row_sums(self.d_out * self.own(self.call.out))
        return delta if self.call.d_lse is None else delta - self.own(self.call.d_lse)

    def terms(self, block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The weights, and the gradients of the scores and of the products."""
        scores = self.call.scores
        p = rounded(self.weights(block.logits), scores.precision)
        d_scores = rounded(p * (self.d_weights(block) - self.delta), scores.precision)
        d_products = d_scores * float(scores.scale)
        if scores.softcap is not None:
            d_products = rounded(d_products * _softcap_slope(block), scores.precision)
        return p, d_scores, d_products


@dataclass
class _RowErrors(_Rows):
    """Bounds on the errors of those terms."""

    chip_errors: bool
    forward_errors: tuple[np.ndarray, np.ndarray] | None

    @cached_property
    def is_nearly_whole(self) -> np.ndarray:
        """The rows that a kernel may renormalize or leave."""
        slack = _NEARLY_WHOLE + 16 * ROUNDOFF * np.abs(self.lse)
        return self.call.finds_row_sums & (self.miss <= slack)

    @cached_property
    def lse_error(self) -> Any:
        if self.forward_errors is None:
            return 0.0
        error = self.own(self.forward_errors[1])
        return np.minimum(error, _NEARLY_WHOLE) if self.call.finds_row_sums else error

    def power_range(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least and the most that exp(logit - lse) can be, for logits in this range."""
        low, high = low - self.lse, high - self.lse
        if (np.abs(self.lse) >= 2**24).any():
            # There a difference from lse may count in units of its last place.
            per_unit = 1 / np.maximum(np.ldexp(ROUNDOFF, np.frexp(self.lse)[1]), 1)
            low, high = np.minimum(low, low * per_unit), np.maximum(high, high * per_unit)
        error = function_error(self.chip_errors) + self.lse_error
        error = error + 2 * ROUNDOFF * finite(np.abs(high))
        return np.exp(low - error), np.exp(np.minimum(high + error, LARGEST_EXPONENT))

    @cached_property
    def row_sum_range(self) -> tuple[np.ndarray, np.ndarray]:
        sink = self.call.scores.sink
        least, most = self.power_range(sink, sink)
        for block in self.strip:
            low, high = self.power_range(*block.logit_range(self.chip_errors))
            least, most = least + row_sums(low), most + row_sums(high)
        error = sum_error(self.call.v.shape[2] + 4, 1, 1)
        return least * (1 - error), most * (1 + error)

    def weight_error(self, logits: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Of the weights in float32, whether a kernel renormalizes them or not."""
        low, high = self.power_range(low, high)
        if self.call.finds_row_sums:
            least, most = self.row_sum_range
            below, above = finite(low / most), np.where(high > 0, np.fmin(high / least, 1), 0)
            rows = [self.is_renormalized, self.is_nearly_whole]
            low = np.select(rows, [below, np.minimum(low, below)], low)
            high = np.select(rows, [above, np.maximum(high, above)], high)
        p = self.weights(logits)
        return np.maximum(high - p, p - low)

    def d_weights_error(self, block: Block, d_weights: np.ndarray) -> np.ndarray:
        values = np.abs(self.call.v[:, :, block.columns].astype(np.float64))
        magnitudes = grouped_matmul(np.abs(self.d_out), values.swapaxes(2, 3))
        return sum_error(values.shape[3] + 1, magnitudes, d_weights)

    @cached_property
    def delta_error(self) -> np.ndarray:
        products = self.d_out * self.own(self.call.out)
        given = row_sums(products)
        error = sum_error(products.shape[3] + 1, row_sums(np.abs(products)), given)
        if self.forward_errors is not None:
            error += row_sums(np.abs(self.d_out) * self.own(self.forward_errors[0]))
        if self.call.finds_delta:
            found = np.abs(self.mean_gradient - given) + self.mean_gradient_error()
            error = np.where(self.is_nearly_whole, np.maximum(error, found), error)
        return error + ROUNDOFF * np.abs(self.delta)

    def mean_gradient_error(self) -> np.ndarray:
        error, magnitudes = self.strip.zeros(), self.strip.zeros()
        for block in self.strip:
            p, d_weights = self.weights(block.logits), self.d_weights(block)
            off = self.weight_error(block.logits, *block.logit_range(self.chip_errors))
            error += row_sums(off * np.abs(d_weights))
            error += row_sums((p + off) * self.d_weights_error(block, d_weights))
            magnitudes += row_sums((p + off) * np.abs(d_weights))
        return error + sum_error(self.call.v.shape[2] + 2, magnitudes, self.mean_gradient)

    def sink_error(self) -> np.ndarray:
        sink = self.call.scores.sink
        p, off = self.weights(sink), self.weight_error(sink, sink, sink)
        return (off + _NOISE * p) * np.abs(self.delta) + (p + off) * self.delta_error

    def term_errors(self, block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of each of `terms` as a matmul takes it, with its share of the noise of that sum."""
        scores = self.call.scores
        p, d_weights = self.weights(block.logits), self.d_weights(block)
        off = self.weight_error(block.logits, *block.logit_range(self.chip_errors))
        for _ in range(1 + self.call.finds_row_sums):
            off = self.stored(p, off)
        gap = np.abs(d_weights - self.delta)
        gap_error = self.d_weights_error(block, d_weights) + self.delta_error
        d_scores, d_scores_error = p * gap, off * gap + (p + off) * gap_error
        d_scores_error = d_products_error = (
            self.stored(d_scores, d_scores_error) + _NOISE * d_scores
        )
        if scores.softcap is not None:
            slope = _softcap_slope(block)
            tanh_error = block.capped_error(self.chip_errors) / scores.softcap
            slope_error = np.minimum(2 * tanh_error + 4 * ROUNDOFF, 1)
            d_products_error = d_scores_error * (slope + slope_error) + d_scores * slope_error
            d_products_error += np.minimum(d_scores, underflow(scores.q.dtype))
        return off + _NOISE * p, d_scores_error, abs(scores.scale) * d_products_error

    def stored(self, magnitude: np.ndarray, error: np.ndarray) -> np.ndarray:
        """The error after one more rounding to the inputs' dtype."""
        dtype, most = self.call.scores.q.dtype, magnitude + error
        return error + np.maximum(roundoff(dtype) * most, np.minimum(most, underflow(dtype)))


class _Sums:
    """Adds terms up into the gradients, or their errors into the gradients' errors."""

    def __init__(self, call: _Call, bias_grad: bool, of_magnitudes: bool = False) -> None:
        scores = self.scores = call.scores
        self.of_each = np.abs if of_magnitudes else np.asarray
        dtype = scores.sink.dtype
        self.dq, self.dk, self.dv = (np.zeros(x.shape, dtype) for x in (scores.q, scores.k, call.v))
        self.dsinks = np.zeros(scores.q.shape[1], dtype)
        self.dbias = None
        if bias_grad and scores.bias is not None:
            self.dbias = np.zeros(((1,) * 4 + np.shape(scores.bias))[-4:], dtype)

    def add(
        self,
        block: Block,
        d_out: np.ndarray,
        p: np.ndarray,
        d_scores: np.ndarray,
        d_products: np.ndarray,
    ) -> None:
        def over_queries(terms: np.ndarray, x: np.ndarray) -> np.ndarray:
            kv_heads = self.dk.shape[1]
            return by_group(terms, kv_heads).swapaxes(2, 3) @ by_group(self.of_each(x), kv_heads)

        self.dq[:, :, block.rows] += grouped_matmul(d_products, self.of_each(finite(block.k)))
        self.dk[:, :, block.columns] += over_queries(d_products, block.q)
        self.dv[:, :, block.columns] += over_queries(p, d_out)
        if self.dbias is not None:
            axes = tuple(axis for axis, size in enumerate(self.dbias.shape) if size == 1)
            part_of(self.dbias, block.rows, block.columns)[...] += d_scores.sum(axes, keepdims=True)

    def add_sinks(self, terms: np.ndarray) -> None:
        self.dsinks += terms.sum(axis=(0, 2, 3))

    def gradients(self, transpose_v: bool) -> Gradients:
        return Gradients(
            self.dq,
            self.dk,
            self.dv.swapaxes(2, 3) if transpose_v else self.dv,
            None if self.dbias is None else self.dbias.reshape(np.shape(self.scores.bias)),
            None if self.scores.sinks is None else self.dsinks,
        )


def _softcap_slope(block: Block) -> np.ndarray:
    return 1 - (finite(block.capped) / block.scores.softcap) ** 2


def _dtypes(scores: Scores, grad_dtype: Any) -> tuple[Any, ...]:
    sources = (scores.q, scores.k, scores.q, scores.bias, scores.sinks)
    return tuple(
        getattr(x, "dtype", np.float32) if grad_dtype is None else grad_dtype for x in sources
    )


def _term_counts(scores: Scores) -> tuple[int, ...]:
    """How many terms an element of each gradient is the sum of."""
    (batch, heads, queries, _), (_, kv_heads, keys, _) = scores.q.shape, scores.k.shape
    per_key = heads // max(kv_heads, 1) * queries
    per_bias = batch * heads * queries * keys // max(np.size(scores.bias), 1)
    return keys, per_key, per_key, per_bias, batch * queries


def _bounds(exact: np.ndarray, error: np.ndarray, terms: int, dtype: Any) -> np.ndarray:
    """The errors of a gradient's terms, the drift of their sum, and its rounding."""
    return with_rounding(error + sum_error(terms, 0, exact), exact, dtype).view(Bounds)
