"""The gradients of attention in float64, and the error allowed in each element of them."""

from typing import Any, NamedTuple

import numpy as np

from .attention import attention, attention_tolerance
from .attention_scores import Block, Scores, by_group, grouped_matmul, part_of, rounded
from .gradient_errors import RowErrors
from .gradient_terms import BackwardCall, Rows
from .rope import in_layout
from .rounding import Bounds, finite, sum_error, with_rounding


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
    out_layout: str = "HND",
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
    out, d_out = _heads_first(out, out_layout), in_layout(d_out, out_layout)
    scores = Scores.of(q, k, precision=precision, **options)
    v = v.swapaxes(2, 3) if transpose_v else v
    call = BackwardCall(scores, v, out, lse, d_out, d_lse, renormalize)
    sums = _Sums(call, bias_grad)
    with np.errstate(all="ignore"):
        for strip in scores.strips():
            rows = Rows(call, strip)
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
    out_layout: str = "HND",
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
    out, d_out = _heads_first(out, out_layout), in_layout(d_out, out_layout)
    scores, v = Scores.of(q, k, **options), v.swapaxes(2, 3) if transpose_v else v
    forward_errors = None
    if out is None or lse is None:
        options |= {"return_lse": True}
        out, lse = attention(q, k, v, **options)
        forward_errors = attention_tolerance(q, k, v, chip_errors=chip_errors, **options)
    call = BackwardCall(scores, v, out, lse, d_out, d_lse, renormalize)
    exact, errors = _Sums(call, bias_grad), _Sums(call, bias_grad, of_magnitudes=True)
    with np.errstate(all="ignore"):
        for strip in scores.strips():
            rows = RowErrors(call, strip, chip_errors, forward_errors)
            exact.add_sinks(-rows.weights(scores.sink) * rows.delta)
            errors.add_sinks(rows.sink_error())
            for block in strip:
                exact.add(block, rows.d_out, *rows.terms(block))
                errors.add(block, rows.d_out, *rows.term_errors(block))
        results = exact.gradients(transpose_v), errors.gradients(transpose_v)
        return Gradients(*map(_bounds, *results, _term_counts(scores), _dtypes(scores, grad_dtype)))


def _heads_first(out: np.ndarray | None, layout: str) -> np.ndarray | None:
    return None if out is None else in_layout(out, layout)


class _Sums:
    """Adds terms up into the gradients, or their errors into the gradients' errors."""

    def __init__(self, call: BackwardCall, bias_grad: bool, of_magnitudes: bool = False) -> None:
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


def _bounds(exact: np.ndarray | None, error: np.ndarray, terms: int, dtype: Any) -> Bounds | None:
    """The errors of a gradient's terms, the drift of their sum, and its rounding."""
    if exact is None:
        return None
    return with_rounding(error + sum_error(terms, 0, exact), exact, dtype).view(Bounds)
