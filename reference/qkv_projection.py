"""The projection to queries, keys and values in float64, and the errors allowed around it."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .matmul import matmul
from .quantized import product_errors, values
from .rms_norm import inverse_rms, inverse_rms_error
from .rope import for_heads, in_layout, quarter_turn, rope
from .rounding import ROUNDOFF, roundoff, sum_error, underflow, with_rounding


class Value(NamedTuple):
    """What a step gives, and how far from that a kernel's float32 value may be."""

    exact: np.ndarray
    error: np.ndarray


def qkv_projection(
    x: np.ndarray, wq: np.ndarray, wk: np.ndarray, wv: np.ndarray, **options: Any
) -> tuple[np.ndarray, ...]:
    """q is `rope(rms_norm(rms_norm(x) @ wq.T + q_bias))`, k is alike, and v has only x's norm.

    The options are those of `nk.qkv_projection`. Nothing is rounded.
    """
    with np.errstate(all="ignore"):
        return tuple(value.exact for value in _results(x, (wq, wk, wv), False, options))


def qkv_projection_tolerance(
    x: np.ndarray,
    wq: np.ndarray,
    wk: np.ndarray,
    wv: np.ndarray,
    *,
    chip_errors: bool = True,
    **options: Any,
) -> tuple[np.ndarray, ...]:
    """A rounding of the normed x and a sum's error, carried through each step, and a rounding."""
    with np.errstate(all="ignore"):
        results = _results(x, (wq, wk, wv), chip_errors, options)
        return tuple(with_rounding(error, exact, x.dtype) for exact, error in results)


def _results(x: np.ndarray, weights: tuple, chip_errors: bool, options: dict) -> Iterator[Value]:
    norm = options.get("eps", 1e-6), options.get("norm_offset", 0.0), chip_errors
    h, saved = Value(x.astype(np.float64), np.zeros(x.shape)), []
    if options.get("norm_weight") is not None:
        h = _rounded(_normed(h, options["norm_weight"], *norm), x, norm[0])
    for name, weight in zip("qkv", weights, strict=True):
        heads = _projected(h, weight, options.get(f"{name}_bias"), options["head_dim"])
        saved += [heads] * (options.get("save", False) and name != "v")
        if (head_norm := options.get(f"{name}_norm_weight")) is not None:
            heads = _normed(heads, head_norm, *norm)
        heads = Value(*(each.swapaxes(1, 2) for each in heads))
        if name != "v" and options.get("cos") is not None:
            heads = _rotated(
                heads, options["cos"], options["sin"], options.get("interleaved", False)
            )
        yield Value(*(in_layout(each, options.get("out_layout", "HND")) for each in heads))
    yield from saved


def _normed(x: Value, weight: np.ndarray, eps: float, offset: float, chip_errors: bool) -> Value:
    """The root mean square moves by no more than that of the errors."""
    r, gain = inverse_rms(x.exact, eps), offset + weight.astype(np.float64)
    moved = r * np.sqrt(np.sum(x.error**2, axis=-1, keepdims=True) / max(len(weight), 1))
    own = inverse_rms_error(len(weight), chip_errors) + 4 * ROUNDOFF
    unit = np.abs(x.exact) * r
    error = np.where(moved < 1, (x.error * r + unit * moved) / (1 - moved), np.inf)
    error = np.minimum(error, unit + len(weight) ** 0.5)  # No element of a unit row is larger.
    error = (error + own * (unit + error)) * np.abs(gain) + ROUNDOFF * abs(offset) * unit
    return Value(x.exact * r * gain, error + underflow(np.float32) * (np.abs(gain) + r))


def _rounded(h: Value, x: np.ndarray, eps: float) -> Value:
    """To x's dtype, before the division by the root mean square or after it."""
    tiny = np.maximum(underflow(x.dtype), underflow(np.float32) * inverse_rms(x, eps))
    return Value(h.exact, h.error + roundoff(x.dtype) * (np.abs(h.exact) + h.error) + tiny)


def _projected(h: Value, weight: np.ndarray, bias: np.ndarray | None, dim: int) -> Value:
    """As (batch, tokens, heads, dim)."""
    terms = h.exact.shape[2] + 1
    each, weight = product_errors(*h, terms, weight), values(weight)
    product = matmul(h.exact, weight, transpose_b=True)
    error = matmul(each, np.abs(weight), transpose_b=True) + sum_error(terms, 0, product)
    exact = product if bias is None else product + bias.astype(np.float64)
    error += 2 * ROUNDOFF * (np.abs(product) + np.abs(exact)) + terms * underflow(np.float32)
    shape = (*exact.shape[:2], len(weight) // dim, dim)
    return Value(exact.reshape(shape), error.reshape(shape))


def _rotated(x: Value, cos: np.ndarray, sin: np.ndarray, interleaved: bool) -> Value:
    """In float32."""
    rotary, error = cos.shape[-1], x.error.copy()
    own = (x.error + 3 * ROUNDOFF * (np.abs(x.exact) + x.error))[..., :rotary]
    turned = np.abs(quarter_turn(own, interleaved) * for_heads(sin))
    error[..., :rotary] = own * np.abs(for_heads(cos)) + turned + 2 * underflow(np.float32)
    return Value(rope(x.exact, cos, sin, interleaved=interleaved), error)
