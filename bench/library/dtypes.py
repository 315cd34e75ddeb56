"""Stands in for the SDK's `neuron_dtypes` in the library's tests."""

from typing import Any

import numpy as np
from ml_dtypes import finfo

__all__ = [
    "finfo",
    "float4_e2m1fn_x4",
    "float8_e4m3fn_x4",
    "float8_e5m2_x4",
    "is_float_type",
    "sizeinbytes",
    "static_cast",
]

# The tables name the MX dtypes, though no case here uses them.
float4_e2m1fn_x4 = "float4_e2m1fn_x4"
float8_e4m3fn_x4 = "float8_e4m3fn_x4"
float8_e5m2_x4 = "float8_e5m2_x4"


def static_cast(values: Any, dtype: Any) -> np.ndarray:
    return np.asarray(values).astype(dtype)


def sizeinbytes(dtype: Any) -> int:
    return np.dtype(dtype).itemsize


def is_float_type(dtype: Any) -> bool:
    return "float" in np.dtype(dtype).name
