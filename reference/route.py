"""Each token's top k experts and their weights, and how far a float32 router may be from that."""

from typing import Any

import numpy as np

from .rounding import ROUNDOFF, exp_error, function_error, sum_error, underflow

TINY_SUM = 1e-20
"""Added to a sum of sigmoids, as DeepSeek-V3 does."""


def route(
    logits: Any,
    top_k: int,
    *,
    normalize: bool = True,
    scoring: str = "softmax",
    scale: float = 1.0,
    mesh: Any = None,
    **ranking: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """The weights and the ids. `ranking` is `bias`, `groups` and `top_groups`."""
    x = np.asarray(logits, np.float64)
    ids, _ = _chosen(x, top_k, 0.0, **ranking)
    return scale * np.take_along_axis(shares(x, ids, normalize, scoring), ids, 1), ids


def route_tolerance(
    logits: Any,
    top_k: int,
    *,
    normalize: bool = True,
    scoring: str = "softmax",
    scale: float = 1.0,
    chip_errors: bool = True,
    mesh: Any = None,
    **ranking: Any,
) -> tuple[np.ndarray, np.ndarray]:
    """Ids are exact, but in a row where a sigmoid's error could change the ranking."""
    x = np.asarray(logits, np.float64)
    ids, in_doubt = _chosen(x, top_k, function_error(chip_errors), **ranking)
    errors = np.take_along_axis(share_errors(x, ids, normalize, scoring, chip_errors), ids, 1)
    bounds = abs(scale) * np.where(in_doubt, 1, errors) + underflow("float32")
    return bounds, np.broadcast_to(in_doubt * x.shape[1], ids.shape)


def sigmoid(x: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -x))


def shares(x: np.ndarray, ids: np.ndarray, normalize: bool, scoring: str) -> np.ndarray:
    """Every expert's weight before the scale. If they are normalized, only the chosen have one."""
    x = _counted(x, ids, normalize)
    with np.errstate(invalid="ignore"):
        if scoring == "softmax":
            scores = np.exp(x - x.max(1, keepdims=True, initial=-np.inf))
            return scores / scores.sum(1, keepdims=True)
        scores = sigmoid(x)
    return scores / (scores.sum(1, keepdims=True) + TINY_SUM) if normalize else scores


def share_errors(
    x: np.ndarray, ids: np.ndarray, normalize: bool, scoring: str, chip_errors: bool
) -> np.ndarray:
    """A share has its own score's error, and that of the sum which divides it."""
    exact, x = shares(x, ids, normalize, scoring), _counted(x, ids, normalize)
    own, flushed = np.full(x.shape, function_error(chip_errors)), underflow("float32")
    if scoring == "softmax":
        with np.errstate(invalid="ignore"):
            below_top = np.nan_to_num(x.max(1, keepdims=True, initial=-np.inf) - x, posinf=0)
        own = exp_error(chip_errors) + ROUNDOFF * below_top
    elif normalize:
        flushed /= TINY_SUM
    of_sum = (exact * own).sum(1, keepdims=True) + sum_error(x.shape[1], 1, 1)
    return np.nan_to_num(exact * (own + of_sum + 4 * ROUNDOFF)) + flushed


def _counted(x: np.ndarray, ids: np.ndarray, normalize: bool) -> np.ndarray:
    is_chosen = np.zeros(x.shape, bool)
    np.put_along_axis(is_chosen, ids, True, 1)
    return np.where(is_chosen, x, -np.inf) if normalize else x


def _chosen(
    x: np.ndarray,
    top_k: int,
    sigmoid_error: float,
    bias: Any = None,
    groups: int = 1,
    top_groups: int | None = None,
) -> tuple[np.ndarray, np.ndarray]:
    """The ids, and for each row whether keys with such a relative error might give others."""
    keys, error = x, np.zeros((len(x), 1))
    if bias is not None or groups > 1:
        with np.errstate(invalid="ignore"):
            keys = sigmoid(x) + np.asarray(0 if bias is None else bias, np.float64)
        largest = np.nan_to_num(np.abs(keys), posinf=0).max(1, keepdims=True, initial=0)
        error = sigmoid_error + 2 * ROUNDOFF * largest
    keys, in_doubt = _ordered(keys), np.zeros(error.shape, bool)
    if groups > 1:
        size = x.shape[1] // groups
        totals = np.sort(keys.reshape(len(x), groups, size))[:, :, -2:].sum(2)
        best, gaps = _largest(_ordered(totals), top_groups or groups)
        in_doubt = gaps[:, -1:] < 4 * error
        kept = (best[:, :, None] == np.arange(x.shape[1]) // size).any(1)
        keys = np.where(kept, keys, -np.inf)
    ids, gaps = _largest(keys, top_k)
    return ids, in_doubt | (gaps < 2 * error).any(1, keepdims=True)


def _ordered(keys: np.ndarray) -> np.ndarray:
    """NaN ranks first, as in `torch.topk`, and -inf with the lowest float32."""
    return np.maximum(np.where(np.isnan(keys), np.inf, keys), np.finfo(np.float32).min)


def _largest(keys: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """The places of each row's largest, ties to the lower, and how far each is above the next."""
    order = np.argsort(-keys, axis=1, kind="stable")
    with np.errstate(invalid="ignore"):
        gaps = -np.diff(np.take_along_axis(keys, order, 1), axis=1, append=-np.inf)
    return order[:, :count], gaps[:, :count]
