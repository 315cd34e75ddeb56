"""`nk.quantize`. It prepares a weight once, on the host, and is no kernel."""

from typing import Any

import ml_dtypes
import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array, Spec, as_dtype
from nki_kernels.core.quantized import (
    CODE_DTYPES,
    Quantized,
    check_matrices,
    each_element,
    format_for,
    largest_of_blocks,
    scales_shape,
)
from nki_kernels.kernels.matmul.schedule import Format
from nki_kernels.kernels.spans import TILE, spans
from nki_kernels.runtime.settings import using

DTYPES = ("fp8", *CODE_DTYPES)


def quantize(
    weight: Array, dtype: Any = None, *, block: Any = None, scales: Array | float | None = None
) -> Quantized:
    """A weight in 8 bits, which every op takes where it takes a weight.

    Each scale maps the largest magnitude of its channel or block to the largest code, and each
    value goes to the nearest code.

    Args:
        weight: (..., out, in), as `nn.Linear` keeps it. With `scales`, its codes.
        dtype: "int8", or "fp8" for float8_e4m3, which every chip has. Also "float8_e5m2" and
            "float8_e4m3fn", which before trn3 gives float8_e4m3.
        block: 128 or (128, 128) for a scale for each such block. None gives each row its own.
        scales: Those of a checkpoint that is quantized already: see `nk.Quantized`.
    """
    if isinstance(weight, Quantized):
        raise TypeError("weight is quantized already: pass weight.dequantize() to do it anew")
    if scales is not None:
        return _published(check_matrices("weight", weight, CODE_DTYPES), dtype, block, scales)
    if getattr(getattr(weight, "dtype", None), "name", None) in CODE_DTYPES:
        raise TypeError(
            f"weight is {weight.dtype.name} already: pass its scales=, or pass it as floats"
        )
    weight = check_matrices("weight", weight, (*checks.FLOATS, "float64"))
    format = format_for(code_dtype(dtype), block)
    specs = Spec(weight.shape, format.dtype), Spec(scales_shape(weight.shape, format), "float32")
    if not isinstance(weight, np.ndarray):
        return Quantized.of(*specs, format)
    *batch, rows, columns = weight.shape
    codes = np.empty((*batch, columns, rows), specs[0].dtype).swapaxes(-1, -2)
    scales = np.ones(specs[1].shape, np.float32)
    for matrix in np.ndindex(*batch) if weight.size else ():
        for panel in spans(0, rows, TILE):
            codes[matrix][panel.slice], found = _panel(weight[matrix][panel.slice], format)
            scales[matrix][panel.start // format.block[0] :][: len(found)] = found
    return Quantized.of(codes, scales, format)


def code_dtype(dtype: Any) -> str:
    """The name of the codes' dtype, from what a caller may pass."""
    if dtype is None:
        raise TypeError(f"dtype is missing: pass {checks.one_of(DTYPES)}")
    name = checks.dtype_name("dtype", dtype, DTYPES)
    return "float8_e4m3" if name == "fp8" else name


def _published(codes: Array, dtype: Any, block: Any, scales: Any) -> Quantized:
    weight = Quantized(codes, scales, block)
    if dtype is None or code_dtype(dtype) in (codes.dtype.name, weight.format.dtype):
        return weight
    if (code_dtype(dtype), codes.dtype.name) != ("float8_e4m3", "float8_e4m3fn"):
        raise TypeError(f"dtype={dtype!r}, but the codes are {codes.dtype.name}: leave dtype out")
    with using(target="trn2"):
        return Quantized(codes, scales, block)


def _panel(rows: np.ndarray, format: Format) -> tuple[np.ndarray, np.ndarray]:
    """The codes and scales of up to 128 rows."""
    dtype = as_dtype(format.dtype)
    largest_code = 127 if dtype == np.int8 else float(ml_dtypes.finfo(dtype).max)
    with np.errstate(over="ignore"):
        values = rows.astype(np.float32)
    largest = largest_of_blocks(np.abs(values), format)
    if not np.isfinite(largest).all():
        raise ValueError("weight holds a value that is not finite in float32: no scale fits it")
    # An engine may flush a subnormal scale to zero.
    scales = np.maximum(largest / np.float32(largest_code), np.finfo(np.float32).tiny)
    values /= each_element(scales, values.shape, format)
    return (np.rint(values) if dtype == np.int8 else values).astype(dtype), scales
