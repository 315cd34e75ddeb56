"""The gradient through RoPE in float64."""

from typing import Any

import numpy as np

from .rope import error_of_products, for_heads, in_layout, quarter_turn, sum_of_products


def rope_backward(
    d_out: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    *,
    interleaved: bool = False,
    layout: str = "HND",
    out_layout: str | None = None,
    mesh: Any = None,
) -> np.ndarray:
    """`d_out * cos - quarter_turn(d_out * sin)` in the columns that the tables have."""
    d_out = in_layout(d_out, out_layout or layout)
    return in_layout(sum_of_products(d_out, _products(d_out, cos, sin, interleaved)), layout)


def rope_backward_tolerance(
    d_out: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    *,
    interleaved: bool = False,
    layout: str = "HND",
    out_layout: str | None = None,
    mesh: Any = None,
    chip_errors: bool = True,
) -> np.ndarray:
    """As for `rope`."""
    d_out = in_layout(d_out, out_layout or layout)
    return in_layout(
        error_of_products(d_out, _products(d_out, cos, sin, interleaved), cos.dtype), layout
    )


def _products(d_out: np.ndarray, cos: np.ndarray, sin: np.ndarray, interleaved: bool) -> tuple:
    part = d_out[..., : cos.shape[-1]].astype(np.float64)
    return part * for_heads(cos), -quarter_turn(part * for_heads(sin), interleaved)
