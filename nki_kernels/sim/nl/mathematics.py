"""The functions on tiles that are no operator, and so take several instructions."""

from typing import Any

from ..assignment import assign
from ..composites import activated, combined, copied, inverted, reduced, sine, tile_like
from ..faults import refuse
from ..isa.scalar_engine import activation, activation_reduce
from ..isa.selections import tensor_copy_predicated
from ..isa.tensor_engine import nc_matmul
from ..isa.vector_engine import tensor_scalar
from ..language import ndarray
from ..names import PSUM
from ..numerics import Operator
from ..tensor import NkiTensor

_WHOLE = 2.0**23
"""From here on, every float32 is a whole number."""


def matmul(x: NkiTensor, y: NkiTensor, transpose_x: bool = False) -> NkiTensor:
    if not transpose_x:
        refuse("AWS's compiler supports it only with transpose_x=True")
    product = ndarray((x.shape[1], y.shape[1]), "float32", PSUM)
    nc_matmul(product, x, y)
    return product


def where(condition: NkiTensor, x: Any, y: Any, dtype: str | None = None) -> NkiTensor:
    result = tile_like(condition, dtype or x.dtype)
    assign(result, y)
    chosen = combined(Operator("not_equal"), condition, 0.0, "uint8")
    tensor_copy_predicated(result, copied(x, result.dtype), chosen)
    return result


def negative(x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    return combined(Operator("multiply"), x, -1.0, dtype)


def mean(x: NkiTensor, axis: Any, dtype: str | None = None, keepdims: bool = False) -> NkiTensor:
    total = reduced(Operator("add"), x, axis, "float32", keepdims)
    return combined(Operator("multiply"), total, total.size / x.size, dtype or x.dtype)


def softmax(x: NkiTensor, axis: Any = -1, dtype: str | None = None) -> NkiTensor:
    shift = negative(reduced(Operator("maximum"), x, axis, "float32"))
    weights, total, result = tile_like(x, "float32"), tile_like(shift), tile_like(x, dtype)
    activation_reduce(weights, Operator("exp"), x, Operator("add"), total, bias=shift)
    tensor_scalar(result, weights, Operator("multiply"), inverted(total))
    return result


def all(x: NkiTensor, axis: Any, dtype: str | None = None) -> NkiTensor:
    return reduced(Operator("logical_and"), x, axis, dtype)


def var(x: NkiTensor, axis: Any, dtype: str | None = None, keepdims: bool = False) -> NkiTensor:
    """As AWS's page says, the reduced dimensions are always kept."""
    centre = _stretched(mean(x, axis, "float32", keepdims=True), x)
    deviations = combined(Operator("subtract"), x, centre, "float32")
    return mean(activated(Operator("square"), deviations), axis, dtype or x.dtype, keepdims=True)


def rms_norm(
    x: NkiTensor,
    w: NkiTensor,
    axis: Any,
    n: int,
    epsilon: float = 1e-6,
    dtype: str | None = None,
    compute_dtype: str | None = None,
) -> NkiTensor:
    squares = activated(Operator("square"), x, compute_dtype or "float32")
    scale = reduced(Operator("add"), squares, axis, "float32", keepdims=True)
    tensor_scalar(scale, scale, Operator("multiply"), 1 / n, op1=Operator("add"), operand1=epsilon)
    activation(scale, Operator("rsqrt"), scale)
    normalized = combined(Operator("multiply"), x, _stretched(scale, x), squares.dtype)
    return combined(Operator("multiply"), normalized, w, dtype or x.dtype)


def cos(x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    return sine(x, dtype, ahead=0.25)


def tan(x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    secant = inverted(cos(x, "float32"))
    return combined(Operator("multiply"), sine(x, "float32"), secant, dtype or x.dtype)


def trunc(x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    size = activated(Operator("abs"), x, "float32")
    nearest = combined(Operator("subtract"), combined(Operator("add"), size, _WHOLE), _WHOLE)
    below = combined(Operator("subtract"), nearest, combined(Operator("greater"), nearest, size))
    whole = where(combined(Operator("less"), size, _WHOLE), below, size)
    return combined(Operator("multiply"), whole, activated(Operator("sign"), x), dtype or x.dtype)


def floor(x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    whole = trunc(x, "float32")
    step = combined(Operator("greater"), whole, x)
    return combined(Operator("subtract"), whole, step, dtype or x.dtype)


def ceil(x: NkiTensor, dtype: str | None = None) -> NkiTensor:
    whole = trunc(x, "float32")
    step = combined(Operator("less"), whole, x)
    return combined(Operator("add"), whole, step, dtype or x.dtype)


def _stretched(kept: NkiTensor, like: NkiTensor) -> NkiTensor:
    """A view of a reduction's result, repeated along the dimensions that were reduced."""
    for dim in range(1, like.ndim):
        kept = kept if kept.shape[dim] == like.shape[dim] else kept.broadcast(dim, like.shape[dim])
    return kept
