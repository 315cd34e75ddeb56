"""The gradient of a router's logits. The choice of experts has none."""

from typing import Any

import numpy as np

from .rounding import ROUNDOFF, function_error, sum_error, with_rounding
from .route import share_errors, shares, sigmoid


def route_backward(
    logits: Any,
    ids: Any,
    d_weights: Any,
    *,
    normalize: bool = True,
    scoring: str = "softmax",
    scale: float = 1.0,
    mesh: Any = None,
) -> np.ndarray:
    x, ids = np.asarray(logits, np.float64), np.asarray(ids)
    p, d_p = shares(x, ids, normalize, scoring), _by_expert(x, ids, d_weights)
    delta = (p * d_p).sum(1, keepdims=True) if normalize or scoring == "softmax" else 0
    return scale * p * (d_p - delta) * _log_slope(x, scoring)


def route_backward_tolerance(
    logits: Any,
    ids: Any,
    d_weights: Any,
    *,
    normalize: bool = True,
    scoring: str = "softmax",
    scale: float = 1.0,
    mesh: Any = None,
    chip_errors: bool = True,
) -> np.ndarray:
    """The shares' errors count twice: as a factor, and within the sum that is subtracted."""
    options: dict[str, Any] = {"normalize": normalize, "scoring": scoring}
    exact = route_backward(logits, ids, d_weights, scale=scale, **options)
    x, ids = np.asarray(logits, np.float64), np.asarray(ids)
    p, p_error = shares(x, ids, **options), share_errors(x, ids, chip_errors=chip_errors, **options)
    d_p = _by_expert(x, ids, d_weights)
    delta = delta_error = 0
    if normalize or scoring == "softmax":
        delta, magnitude = ((p * d).sum(1, keepdims=True) for d in (d_p, np.abs(d_p)))
        delta_error = (p_error * np.abs(d_p)).sum(1, keepdims=True)
        delta_error += sum_error(ids.shape[1] + 1, magnitude, delta)
    error = abs(scale) * _log_slope(x, scoring) * (p_error * np.abs(d_p - delta) + p * delta_error)
    error += (function_error(chip_errors) + 4 * ROUNDOFF) * np.abs(exact)
    return with_rounding(error, exact, np.asarray(logits).dtype)


def _by_expert(x: np.ndarray, ids: np.ndarray, values: Any) -> np.ndarray:
    sums = np.zeros(x.shape)
    np.add.at(sums, (np.arange(len(x))[:, None], ids), np.asarray(values, np.float64))
    return sums


def _log_slope(x: np.ndarray, scoring: str) -> Any:
    """The derivative of a score's logarithm."""
    return sigmoid(-x) if scoring == "sigmoid" else 1
