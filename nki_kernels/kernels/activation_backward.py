"""The gradient through an activation: d_x = d_out * activation'(x), in float32, rounded once.

    for each tile of this core's share of the elements:
        load x and d_out; slope of x; multiply; store

The elements are taken flat, so that every shape fills the 128 partitions.
"""

from __future__ import annotations

import nki
import nki.isa as nisa
import nki.language as nl

from .tiles import TILE, Span, core_share, span, spans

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
    for piece in _own_pieces(x_hbm.shape[0]):
        x_sbuf = _load(_as_tile(x_hbm, piece))
        d_out_sbuf = _load(_as_tile(d_out_hbm, piece))
        d_x_sbuf = nl.ndarray(x_sbuf.shape, dtype=out_dtype, buffer=nl.sbuf)
        slope_sbuf = _slope(x_sbuf, activation)
        nisa.tensor_tensor(dst=d_x_sbuf, data1=d_out_sbuf, data2=slope_sbuf, op=nl.multiply)
        nisa.dma_copy(dst=_as_tile(d_x_hbm, piece), src=d_x_sbuf)
    return d_x_hbm


def _own_pieces(size: int) -> list[Span]:
    """This core's elements in multiples of 128. The last core also takes the few left over."""
    columns = core_share(size // TILE)
    pieces = spans(columns.start * TILE, columns.stop * TILE, TILE * TILE_COLUMNS)
    if size % TILE > 0 and nl.program_id(0) == nl.num_programs(0) - 1:
        pieces.append(span(size - size % TILE, size))
    return pieces


def _as_tile(flat_hbm: nl.NkiTensor, piece: Span) -> nl.NkiTensor:
    rows = TILE if piece.size >= TILE else 1
    return flat_hbm[piece.start : piece.stop].reshape_dim(0, (rows, piece.size // rows))


def _load(tile_hbm: nl.NkiTensor) -> nl.NkiTensor:
    tile_sbuf = nl.ndarray(tile_hbm.shape, dtype=tile_hbm.dtype, buffer=nl.sbuf)
    nisa.dma_copy(dst=tile_sbuf, src=tile_hbm)
    return tile_sbuf


def _float_like(tile_sbuf: nl.NkiTensor) -> nl.NkiTensor:
    return nl.ndarray(tile_sbuf.shape, dtype=nl.float32, buffer=nl.sbuf)


def _slope(x_sbuf: nl.NkiTensor, activation: str) -> nl.NkiTensor:
    if activation == "sigmoid":
        return _sigmoid_slope(x_sbuf, 1.0)
    if activation == "gelu_tanh":
        return _gelu_tanh_slope(x_sbuf)
    if activation == "tanh":
        # 1 - tanh(x)^2 = 4 sigmoid'(2x), and this form doesn't cancel for large x.
        slope_sbuf = _sigmoid_slope(x_sbuf, 2.0)
        nisa.tensor_scalar(dst=slope_sbuf, data=slope_sbuf, op0=nl.multiply, operand0=4.0)
        return slope_sbuf
    slope_sbuf = _float_like(x_sbuf)
    if activation == "relu":
        nisa.tensor_scalar(dst=slope_sbuf, data=x_sbuf, op0=nl.greater, operand0=0.0)
    elif activation == "gelu":
        nisa.activation(dst=slope_sbuf, op=nl.gelu_dx, data=x_sbuf)
    else:
        nisa.activation(dst=slope_sbuf, op=nl.silu_dx, data=x_sbuf)
    return slope_sbuf


def _sigmoid(x_sbuf: nl.NkiTensor, scale: float) -> nl.NkiTensor:
    result_sbuf = _float_like(x_sbuf)
    nisa.activation(dst=result_sbuf, op=nl.sigmoid, data=x_sbuf, scale=scale)
    return result_sbuf


def _sigmoid_slope(x_sbuf: nl.NkiTensor, scale: float) -> nl.NkiTensor:
    """sigmoid'(u) = sigmoid(u) * sigmoid(-u), at u = scale * x."""
    slope_sbuf = _sigmoid(x_sbuf, scale)
    rest_sbuf = _sigmoid(x_sbuf, -scale)
    nisa.tensor_tensor(dst=slope_sbuf, data1=slope_sbuf, data2=rest_sbuf, op=nl.multiply)
    return slope_sbuf


def _gelu_tanh_slope(x_sbuf: nl.NkiTensor) -> nl.NkiTensor:
    """sigmoid(u) * (1 + sigmoid(-u) * x * u'), where u is the sigmoid's argument."""
    near_sbuf = _float_like(x_sbuf)
    nisa.tensor_scalar(
        dst=near_sbuf,
        data=x_sbuf,
        op0=nl.maximum,
        operand0=-GELU_REACH,
        op1=nl.minimum,
        operand1=GELU_REACH,
    )
    u_sbuf = _odd_cubic(near_sbuf, GELU_CUBIC)
    slope_sbuf = _odd_cubic(near_sbuf, 3.0 * GELU_CUBIC)
    rest_sbuf = _sigmoid(u_sbuf, -1.0)
    nisa.tensor_tensor(dst=slope_sbuf, data1=slope_sbuf, data2=rest_sbuf, op=nl.multiply)
    nisa.scalar_tensor_tensor(
        dst=slope_sbuf,
        data=slope_sbuf,
        op0=nl.add,
        operand0=1.0,
        op1=nl.multiply,
        operand1=_sigmoid(u_sbuf, 1.0),
    )
    return slope_sbuf


def _odd_cubic(x_sbuf: nl.NkiTensor, cubic: float) -> nl.NkiTensor:
    """x * (GELU_LINEAR + cubic * x * x)."""
    result_sbuf = _float_like(x_sbuf)
    nisa.activation(dst=result_sbuf, op=nl.square, data=x_sbuf, scale=cubic**0.5)
    nisa.scalar_tensor_tensor(
        dst=result_sbuf,
        data=result_sbuf,
        op0=nl.add,
        operand0=GELU_LINEAR,
        op1=nl.multiply,
        operand1=x_sbuf,
    )
    return result_sbuf
