"""The gradients of a linear layer's cross entropy in float64, and the error allowed in each."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .linear_cross_entropy import inverse, logits_of
from .quantized import is_quantized, scaling_error, values
from .rounding import (
    ROUNDOFF,
    exp_error,
    finite,
    function_error,
    rounding_error,
    sum_error,
    underflow,
    wide,
    with_rounding,
)

Gradients = tuple[np.ndarray | None, ...]


def linear_cross_entropy_backward(
    x: np.ndarray, weight: Any, labels: Any, lse: Any, d_out: Any, **options: Any
) -> Gradients:
    """What `nk.linear_cross_entropy_backward` computes from the `lse` that it is given."""
    with np.errstate(all="ignore"):
        blocks = _sum_gradients(x, weight, labels, lse, d_out, None, **options)
        exact = _products(x, wide(values(weight)), ((rows, d) for rows, d, _ in blocks))
    return _wanted(exact, weight, **options)


def linear_cross_entropy_backward_tolerance(
    x: np.ndarray,
    weight: Any,
    labels: Any,
    lse: Any,
    d_out: Any,
    *,
    expected: Gradients | None = None,
    chip_errors: bool = True,
    **options: Any,
) -> Gradients:
    """The errors of the sums' gradient, which is rounded to x's dtype, go through each product."""
    expected = expected or linear_cross_entropy_backward(x, weight, labels, lse, d_out, **options)
    tokens, bias = np.size(labels), np.asarray(options.get("bias"))
    rate = sum_error(max(tokens, weight.shape[0]), 1, 0) + scaling_error(weight, over_rows=True)
    with np.errstate(all="ignore"):
        blocks = _sum_gradients(x, weight, labels, lse, d_out, chip_errors, **options)
        terms = ((rows, error + rate * np.abs(d)) for rows, d, error in blocks)
        errors = _products(np.abs(x), np.abs(wide(values(weight))), terms)
        sums = zip(
            errors, expected, (weight.shape[0], tokens, tokens), (x, weight, bias), strict=True
        )
        return tuple(
            None
            if exact is None
            else with_rounding(error + sum_error(n, 0, exact), exact, like.dtype)
            for error, exact, n, like in sums
        )


def _products(x: np.ndarray, w: np.ndarray, blocks: Iterator[tuple[slice, np.ndarray]]) -> tuple:
    tokens = x.reshape(np.prod(x.shape[:-1], dtype=int), x.shape[-1])
    dx, dweight, dbias = np.zeros(tokens.shape), np.zeros(w.shape), np.zeros(len(w))
    for rows, d in blocks:
        dx[rows] = d @ w
        dweight += d.T @ wide(tokens[rows])
        dbias += d.sum(axis=0)
    return dx.reshape(x.shape), dweight, dbias


def _wanted(gradients: tuple, weight: Any, bias: Any = None, **options: Any) -> Gradients:
    exist = {"x": True, "weight": not is_quantized(weight), "bias": bias is not None}
    flags = (exists and options.get(f"{name}_grad", True) for name, exists in exist.items())
    return tuple(each if flag else None for each, flag in zip(gradients, flags, strict=True))


def _sum_gradients(
    x: np.ndarray,
    weight: Any,
    labels: Any,
    lse: Any,
    d_out: Any,
    chip_errors: bool | None,
    *,
    d_lse: Any = None,
    bias: Any = None,
    ignore_index: int = -100,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    divisor: Any = None,
    **_: Any,
) -> Iterator[tuple[slice, np.ndarray, np.ndarray]]:
    """For some rows at a time: the gradient of `x @ weight.T + bias`, and its error."""
    flat, classes = np.ravel(labels).astype(np.int64)[:, None], weight.shape[0]
    columns = (wide(0 if each is None else each).reshape(-1, 1) for each in (lse, d_out, d_lse))
    lse, d_out, d_lse = (np.broadcast_to(each, flat.shape) for each in columns)
    d_loss = np.where(flat == ignore_index, 0, d_out * inverse(divisor))
    relative = function_error(bool(chip_errors)) + 8 * ROUNDOFF
    for rows, z, z_error in logits_of(x, weight, bias, softcap, chip_errors):
        g, p = d_loss[rows], np.exp(z - lse[rows])
        target = (1 - label_smoothing) * (
            np.arange(classes) == flat[rows]
        ) + label_smoothing / classes
        d, factors = (g + d_lse[rows]) * p - g * target, np.abs(g) + np.abs(d_lse[rows])
        shift = z_error + 2 * ROUNDOFF * (np.abs(finite(z)) + np.abs(lse[rows]))
        p_error = np.exp(z - lse[rows] + shift) * (1 + exp_error(bool(chip_errors))) - p
        error = factors * (p_error + underflow("float32") + relative * p) + relative * np.abs(
            g * target
        )
        if softcap:
            tanh, tanh_error = np.abs(z) / softcap, z_error / softcap
            slope, slope_error = 1 - tanh**2, (2 * tanh + tanh_error) * tanh_error + relative
            d, error = d * slope, error * (slope + slope_error) + np.abs(d) * slope_error
        yield rows, d, error + rounding_error(np.abs(d) + error, x.dtype) * (factors != 0)
