"""The gradient through an activation: d_x = d_out * activation'(x), in float32, rounded once.

    for each tile of this core's share of the elements:
        load x and d_out; slope of x; multiply; store

The elements are taken flat, so that every shape fills the 128 partitions.
"""

from __future__ import annotations

import nki
import nki.isa as nisa
import nki.language as nl

from ..pieces import pieces
from ..tiles import core_share, load_tile, new_tile

TILE_COLUMNS = 2048
# gelu_tanh(x) = x * sigmoid(x * (LINEAR + CUBIC * x * x))
GELU_LINEAR = 1.5957691216057308
GELU_CUBIC = 0.044715 * GELU_LINEAR
# Past this, gelu_tanh's slope is 0 or 1 in float32, while the cube would overflow.
GELU_REACH = 12.0


@nki.jit
def activation_backward_kernel(
    x_hbm: nl.NkiTensor, d_out_hbm: nl.NkiTensor, activation: str, out_dtype: str
) -> nl.NkiTensor:
    """`x_hbm` and `d_out_hbm` have one axis, of the same length."""
    d_x_hbm = nl.ndarray(x_hbm.shape, dtype=out_dtype, buffer=nl.shared_hbm)
    mine = core_share(x_hbm.shape[0])
    for piece in pieces(mine.start, mine.stop, TILE_COLUMNS):
        x_sbuf, d_out_sbuf = load_tile(piece.of(x_hbm)), load_tile(piece.of(d_out_hbm))
        d_x_sbuf = new_tile(x_sbuf.shape, out_dtype)
        slope_sbuf = activation_slope(x_sbuf, activation)
        nisa.tensor_tensor(dst=d_x_sbuf, data1=d_out_sbuf, data2=slope_sbuf, op=nl.multiply)
        nisa.dma_copy(dst=piece.of(d_x_hbm), src=d_x_sbuf)
    return d_x_hbm


def activation_slope(x: nl.NkiTensor, activation: str) -> nl.NkiTensor:
    """The derivative at `x`, in a fresh float32 tile."""
    if activation in ("gelu", "silu"):
        return _activated(nl.gelu_dx if activation == "gelu" else nl.silu_dx, x)
    if activation == "sigmoid":
        return _sigmoid_slope(x, 1.0)
    if activation == "gelu_tanh":
        return _gelu_tanh_slope(x)
    if activation == "tanh":
        # 1 - tanh(x)^2 = 4 sigmoid'(2x), and this form doesn't cancel for large x.
        slope = _sigmoid_slope(x, 2.0)
        nisa.tensor_scalar(dst=slope, data=slope, op0=nl.multiply, operand0=4.0)
        return slope
    slope = new_tile(x.shape)
    nisa.tensor_scalar(dst=slope, data=x, op0=nl.greater, operand0=0.0)
    return slope


def _sigmoid_slope(x: nl.NkiTensor, scale: float) -> nl.NkiTensor:
    """sigmoid'(u) = sigmoid(u) * sigmoid(-u), at u = scale * x."""
    slope, rest = _activated(nl.sigmoid, x, scale), _activated(nl.sigmoid, x, -scale)
    nisa.tensor_tensor(dst=slope, data1=slope, data2=rest, op=nl.multiply)
    return slope


def _gelu_tanh_slope(x: nl.NkiTensor) -> nl.NkiTensor:
    """sigmoid(u) * (1 + sigmoid(-u) * x * u'), where u is the sigmoid's argument."""
    near = new_tile(x.shape)
    nisa.tensor_scalar(
        dst=near, data=x, op0=nl.maximum, operand0=-GELU_REACH, op1=nl.minimum, operand1=GELU_REACH
    )
    u, slope = _odd_cubic(near, GELU_CUBIC), _odd_cubic(near, 3.0 * GELU_CUBIC)
    rest = _activated(nl.sigmoid, u, -1.0)
    nisa.tensor_tensor(dst=slope, data1=slope, data2=rest, op=nl.multiply)
    return _add_and_multiply(slope, 1.0, _activated(nl.sigmoid, u))


def _odd_cubic(x: nl.NkiTensor, cubic: float) -> nl.NkiTensor:
    """x * (GELU_LINEAR + cubic * x * x)."""
    return _add_and_multiply(_activated(nl.square, x, cubic**0.5), GELU_LINEAR, x)


def _activated(function: object, x: nl.NkiTensor, scale: float = 1.0) -> nl.NkiTensor:
    result = new_tile(x.shape)
    nisa.activation(dst=result, op=function, data=x, scale=scale)
    return result


def _add_and_multiply(tile: nl.NkiTensor, number: float, factor: nl.NkiTensor) -> nl.NkiTensor:
    """(tile + number) * factor, in place."""
    nisa.scalar_tensor_tensor(
        dst=tile, data=tile, op0=nl.add, operand0=number, op1=nl.multiply, operand1=factor
    )
    return tile
