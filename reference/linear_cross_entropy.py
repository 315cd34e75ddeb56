"""The cross entropy of a linear layer in float64, and the error allowed in each token's."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .quantized import scaling_error, values
from .rounding import (
    ROUNDOFF,
    exp_error,
    finite,
    function_error,
    online_exp_error,
    sum_error,
    underflow,
    wide,
)

BLOCK_LOGITS = 2**20
"""About so many are held at a time."""


class Logits(NamedTuple):
    """Those of some `rows` of the flattened tokens, and what a kernel may err by in each."""

    rows: slice
    exact: np.ndarray
    error: np.ndarray

    @property
    def lse(self) -> np.ndarray:
        top = finite(self.exact.max(axis=1))
        return top + np.log(np.exp(self.exact - top[:, None]).sum(axis=1))


def logits_of(
    x: np.ndarray, weight: Any, bias: Any, softcap: float | None, chip_errors: bool | None
) -> Iterator[Logits]:
    """Without `chip_errors`, which a formula has no use for, the errors are left at 0."""
    tokens, w = x.reshape(np.prod(x.shape[:-1], dtype=int), x.shape[-1]), wide(values(weight))
    bias, step = wide(0 if bias is None else bias), max(64, BLOCK_LOGITS // len(w))
    for rows in (slice(start, start + step) for start in range(0, len(tokens), step)):
        sums, error = wide(tokens[rows]) @ w.T, np.zeros(())
        if chip_errors is not None:
            magnitudes = np.abs(wide(tokens[rows])) @ np.abs(w).T
            error = sum_error(w.shape[1] + 1, magnitudes, sums) + scaling_error(weight) * magnitudes
            error = error + 2 * ROUNDOFF * (np.abs(sums) + np.abs(finite(bias)))
        exact = sums + bias
        if softcap:
            slope = np.cosh(np.maximum(np.abs(exact) - error, 0) / softcap) ** -2
            exact = softcap * np.tanh(exact / softcap)
            own = (function_error(bool(chip_errors)) + 4 * ROUNDOFF) * np.abs(exact)
            error = slope * error + own + softcap * underflow("float32")
        yield Logits(rows, exact, error)


def inverse(divisor: Any) -> np.ndarray:
    return 1 / wide(1 if divisor is None else divisor).reshape(())


def linear_cross_entropy(x: np.ndarray, weight: Any, labels: Any, **options: Any) -> Any:
    """What `nk.linear_cross_entropy` computes."""
    return _by_token(x, weight, labels, None, **options)


def linear_cross_entropy_tolerance(
    x: np.ndarray, weight: Any, labels: Any, *, chip_errors: bool = True, **options: Any
) -> Any:
    """The error allowed in each loss, and in each lse. An ignored token's loss is exactly 0."""
    return _by_token(x, weight, labels, chip_errors, **options)


def _by_token(
    x: np.ndarray,
    weight: Any,
    labels: Any,
    chip_errors: bool | None,
    *,
    bias: Any = None,
    ignore_index: int = -100,
    softcap: float | None = None,
    label_smoothing: float = 0.0,
    divisor: Any = None,
    return_lse: bool = False,
    mesh: Any = None,
) -> Any:
    """The results, or with `chip_errors` their bounds."""
    flat = np.ravel(labels).astype(np.int64)
    out, lse = np.zeros((2, flat.size))
    with np.errstate(all="ignore"):
        for logits in logits_of(x, weight, bias, softcap, chip_errors):
            own = np.where(flat[logits.rows] == ignore_index, 0, flat[logits.rows])
            if chip_errors is None:
                lse[logits.rows] = logits.lse
                out[logits.rows] = logits.lse - _target(logits.exact, own, label_smoothing)
            else:
                out[logits.rows], lse[logits.rows] = _errors(
                    logits, own, label_smoothing, chip_errors
                )
        factor = inverse(divisor) if chip_errors is None else np.abs(inverse(divisor))
        out = np.where(flat == ignore_index, 0, out) * factor
    out, lse = out.reshape(x.shape[:-1]), lse.reshape(x.shape[:-1])
    return (out, lse) if return_lse else out


def _target(by_class: np.ndarray, labels: np.ndarray, smoothing: float) -> np.ndarray:
    """Each row's mean under its smoothed label."""
    at_label = (1 - smoothing) * by_class[np.arange(len(labels)), labels]
    return at_label + smoothing * by_class.mean(axis=1) if smoothing else at_label


def _errors(
    logits: Logits, labels: np.ndarray, smoothing: float, chip_errors: bool
) -> tuple[np.ndarray, np.ndarray]:
    """Of the loss and of the lse."""
    z, classes, lse = logits.exact, logits.exact.shape[1], logits.lse
    top = z.max(axis=1)
    shifted = z + logits.error + 2 * ROUNDOFF * finite(top[:, None] - z)
    lse_error = logits._replace(exact=shifted).lse - lse
    lse_error += online_exp_error(classes, chip_errors) + 2 * exp_error(chip_errors)
    lse_error += sum_error(classes + 8, 1, 1) + function_error(chip_errors) * (1 + lse - top)
    lse_error += 2 * ROUNDOFF * np.abs(lse)
    magnitudes = np.abs(finite(z))
    error = lse_error + _target(logits.error + 4 * ROUNDOFF * magnitudes, labels, smoothing)
    error += smoothing * sum_error(classes, magnitudes.mean(axis=1), finite(z).mean(axis=1))
    loss = np.abs(lse - _target(z, labels, smoothing))
    error += 2 * ROUNDOFF * np.abs(lse) + (function_error(chip_errors) + 4 * ROUNDOFF) * loss
    return finite(error), finite(lse_error)
