"""RoPE as its formula in float64, and the error allowed around it."""

from typing import Any

import numpy as np

from .rounding import ROUNDOFF, rounding_error, with_rounding


def rope(
    x: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    *,
    interleaved: bool = False,
    layout: str = "HND",
    out_layout: str | None = None,
    mesh: Any = None,
) -> np.ndarray:
    """`x * cos + quarter_turn(x) * sin` in the columns that the tables have, and x in the rest."""
    x = in_layout(x, layout)
    return in_layout(sum_of_products(x, _products(x, cos, sin, interleaved)), out_layout or layout)


def rope_tolerance(
    x: np.ndarray,
    cos: np.ndarray,
    sin: np.ndarray,
    *,
    interleaved: bool = False,
    layout: str = "HND",
    out_layout: str | None = None,
    mesh: Any = None,
    chip_errors: bool = True,
) -> np.ndarray:
    """A rounding of each product, and one of their sum. The other columns are exact."""
    x = in_layout(x, layout)
    return in_layout(
        error_of_products(x, _products(x, cos, sin, interleaved), cos.dtype), out_layout or layout
    )


def _products(x: np.ndarray, cos: np.ndarray, sin: np.ndarray, interleaved: bool) -> tuple:
    part = x[..., : cos.shape[-1]].astype(np.float64)
    return part * for_heads(cos), quarter_turn(part, interleaved) * for_heads(sin)


def in_layout(x: np.ndarray, layout: str) -> np.ndarray:
    """From heads before tokens to this layout, or back."""
    return x.swapaxes(1, 2) if layout == "NHD" else x


def for_heads(table: np.ndarray) -> np.ndarray:
    return table[..., None, :, :].astype(np.float64)


def quarter_turn(x: np.ndarray, interleaved: bool) -> np.ndarray:
    """Each pair (a, b) as (-b, a)."""
    if interleaved:
        return np.stack((-x[..., 1::2], x[..., ::2]), axis=-1).reshape(x.shape)
    a, b = np.split(x, 2, axis=-1)
    return np.concatenate((-b, a), axis=-1)


def sum_of_products(x: np.ndarray, products: tuple) -> np.ndarray:
    first, second = products
    return np.concatenate((first + second, x[..., first.shape[-1] :].astype(np.float64)), axis=-1)


def error_of_products(x: np.ndarray, products: tuple, table_dtype: Any) -> np.ndarray:
    """They are rounded to the dtype that x and the tables share, or else to float32."""
    dtype, exact = x.dtype if x.dtype == table_dtype else np.float32, np.add(*products)
    sizes = np.abs(products)
    error = (rounding_error(sizes * (1 + ROUNDOFF), dtype) + 2 * ROUNDOFF * sizes).sum(axis=0)
    bound = np.zeros(x.shape)
    bound[..., : exact.shape[-1]] = with_rounding(error, exact, x.dtype)
    return bound
