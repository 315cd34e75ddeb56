"""New tiles of constants, or of random numbers."""

from collections.abc import Sequence

import ml_dtypes

from ...arrays import DTYPES
from ..assignment import assign
from ..composites import combined, copied, tile_like
from ..faults import refuse
from ..isa import generators
from ..isa.partitions import affine_select
from ..isa.vector_engine import memset, tensor_scalar
from ..language import ndarray
from ..names import SBUF, MemoryRegion
from ..numerics import FLOATS, INTEGERS, Operator
from ..tensor import NkiTensor


def full(
    shape: Sequence[int], fill_value: float, dtype: str, buffer: MemoryRegion = SBUF, name: str = ""
) -> NkiTensor:
    tile = ndarray(shape, dtype, buffer, name)
    memset(tile, int(fill_value) if dtype in INTEGERS else fill_value)
    return tile


def zeros(
    shape: Sequence[int], dtype: str, buffer: MemoryRegion = SBUF, name: str = ""
) -> NkiTensor:
    return full(shape, 0, dtype, buffer, name)


def ones(
    shape: Sequence[int], dtype: str, buffer: MemoryRegion = SBUF, name: str = ""
) -> NkiTensor:
    return full(shape, 1, dtype, buffer, name)


def zeros_like(
    x: NkiTensor, dtype: str | None = None, buffer: MemoryRegion | None = None, name: str = ""
) -> NkiTensor:
    return zeros(x.shape, dtype or x.dtype, buffer or SBUF, name)


def shared_identity_matrix(n: int, dtype: str = "uint8", dst: NkiTensor | None = None) -> NkiTensor:
    tile = ndarray((n, n), dtype) if dst is None else dst
    memset(tile, 1)
    affine_select(tile, [[-1, n]], 1, tile, 0)
    return tile


def rand(
    shape: Sequence[int], dtype: str, buffer: MemoryRegion = SBUF, name: str = ""
) -> NkiTensor:
    """Uniform from 0 up to 1, in steps that the dtype holds, so that none rounds to 1."""
    result, drawn = ndarray(shape, dtype, buffer, name), ndarray(shape, "uint32")
    if dtype not in FLOATS:
        refuse(f"dtype must be a float, not {dtype}")
    steps = 2 ** (1 + ml_dtypes.finfo(DTYPES["float16" if dtype == "tfloat32" else dtype]).nmant)
    generators.rng(drawn)
    tensor_scalar(drawn, drawn, Operator("bitwise_and"), steps - 1)
    assign(result, combined(Operator("multiply"), drawn, 1 / steps, dtype))
    return result


def random_seed(seed: NkiTensor) -> None:
    generators.set_rng_seed(seed)


def dropout(x: NkiTensor, rate: float | NkiTensor, dtype: str | None = None) -> NkiTensor:
    result = tile_like(x)
    generators.dropout(result, x, rate)
    return result if dtype in (None, x.dtype) else copied(result, dtype)
