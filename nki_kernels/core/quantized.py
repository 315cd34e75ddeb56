"""A weight in 8 bits: its codes and scales, as one array that can be cut like any other."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NoReturn

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array, Spec, as_dtype
from nki_kernels.kernels.matmul.schedule import Format
from nki_kernels.kernels.spans import TILE, ceil_div
from nki_kernels.runtime.settings import current

CODE_DTYPES = ("float8_e4m3", "float8_e4m3fn", "float8_e5m2", "int8")
LARGEST_E4M3 = 240.0


class Quantized:
    """A weight of shape (..., out, in) whose values are 8-bit `codes` times float32 `scales`.

    `nk.quantize` makes one from floats. The constructor takes what a checkpoint holds, and copies
    the codes once into the order that the tensor engine reads. Before trn3, which alone has
    float8_e4m3fn, it also converts those to float8_e4m3.

    Args:
        codes: (..., out, in), in fp8 or int8.
        scales: One for each output channel, (..., out, 1) or (..., out), or one for each matrix.
            With `block`, (..., ceil(out / 128), ceil(in / 128)).
        block: 128 or (128, 128), if square blocks of that size share a scale.
    """

    codes: Array
    """With the weight's shape. It is the transposed view of memory that holds (..., in, out)."""
    scales: Array
    """(..., rows, columns): one for each block of the format."""
    format: Format

    def __init__(self, codes: Array, scales: Array | float, block: Any = None) -> None:
        codes = check_matrices("codes", codes, CODE_DTYPES)
        wanted = format_for(codes.dtype.name, block)
        scales = _checked_scales(scales, scales_shape(codes.shape, wanted))
        if isinstance(codes, np.ndarray):
            if wanted.dtype != codes.dtype.name:
                codes, scales = _as_e4m3(codes, scales, wanted)
            codes = np.ascontiguousarray(codes.swapaxes(-1, -2)).swapaxes(-1, -2)
        else:
            codes = Spec(codes.shape, wanted.dtype)
        self.codes, self.scales, self.format = codes, scales, wanted

    @classmethod
    def of(cls, codes: Array, scales: Array, format: Format) -> Quantized:
        """From arrays that are in order already. The codes may be given as bytes."""
        weight = cls.__new__(cls)
        weight.codes, weight.scales, weight.format = codes, scales, format
        return weight

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.codes.shape)

    @property
    def dtype(self) -> np.dtype:
        """That of the codes."""
        return as_dtype(self.format.dtype)

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    @property
    def size(self) -> int:
        return self.codes.size

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.scales.nbytes

    def dequantize(self, dtype: Any = "float32") -> np.ndarray:
        """The values as a plain array. They are exact in float64."""
        wide = np.result_type(as_dtype(dtype), np.float32)
        scales = each_element(np.asarray(self.scales, wide), self.shape, self.format)
        values = np.asarray(self.codes).view(self.dtype).astype(wide) * scales
        return values.astype(as_dtype(dtype), order="C")

    def map(self, function: Callable[[Array], Array]) -> Quantized:
        """With a function applied to the codes and to the scales, which keeps their matrices."""
        return Quantized.of(function(self.codes), function(self.scales), self.format)

    def __getitem__(self, index: Any) -> Quantized:
        """A view. A slice may begin within a block, which the format then records."""
        *batch, rows, columns = _index_of_each_axis(index, self.ndim)
        cuts = zip((rows, columns), self.shape[-2:], self.format.block, self.format.offset)  # noqa: B905
        blocks, offset = zip(*(_blocks_within(*cut) for cut in cuts), strict=True)
        codes, scales = self.codes[(*batch, rows, columns)], self.scales[(*batch, *blocks)]
        return Quantized.of(codes, scales, replace(self.format, offset=offset))

    def reshape(self, *shape: Any) -> Quantized:
        """The same rows, in other matrices. Blocks are cut where a matrix would end within one."""
        codes, format, scales = self.codes.reshape(*shape), self.format, self.scales
        if codes.ndim < 2 or codes.shape[-1] != self.shape[-1]:
            raise ValueError(f"{self} can't take shape {codes.shape}: keep its last axis")
        if not math.prod(codes.shape[:-1]):  # With no rows, no scale matters.
            format = replace(format, offset=(0, format.offset[1]))
            scales = np.zeros_like(scales, shape=scales_shape(codes.shape, format))
        elif codes.shape[-2] != self.shape[-2]:
            height = math.gcd(format.block[0], format.offset[0], self.shape[-2], codes.shape[-2])
            scales = _repeated_rows(scales, format.block[0] // height)
            first = format.offset[0] // height
            scales = scales[..., first : first + self.shape[-2] // height, :]
            format = Format(format.dtype, (height, format.block[1]), (0, format.offset[1]))
        return Quantized.of(codes, scales.reshape(scales_shape(codes.shape, format)), format)

    def __array__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise TypeError("only an op's weight may be quantized, and dequantize() gives its values")

    def __repr__(self) -> str:
        block = f", block={self.format.block}" if self.format.in_blocks else ""
        return f"Quantized({self.shape}, {self.format.dtype!r}{block})"


def check_matrices(name: str, value: Any, dtypes: tuple[str, ...]) -> Array:
    array = checks.array(name, value, dtypes)
    if array.ndim < 2:
        raise ValueError(f"{name} has shape {tuple(array.shape)}: reshape it to (..., out, in)")
    return array


def format_for(dtype: str, block: Any) -> Format:
    """That of a whole weight, on the current chip."""
    if dtype == "float8_e4m3fn" and current().chip.generation < 4:
        dtype = "float8_e4m3"
    if block is None:
        return Format(dtype)
    if np.shape(block) not in ((), (2,)) or np.any(np.asarray(block) != TILE):
        raise ValueError(
            f"block={block!r} is not supported: pass {TILE} for blocks of {TILE} x {TILE}, "
            "or None for a scale for each output channel"
        )
    return Format(dtype, (TILE, TILE))


def scales_shape(shape: tuple[int, ...], format: Format) -> tuple[int, ...]:
    axes = zip(shape[-2:], format.block, format.offset, strict=True)
    return (*shape[:-2], *(ceil_div(offset + n, size) if size else 1 for n, size, offset in axes))


def each_element(scales: np.ndarray, shape: tuple[int, ...], format: Format) -> np.ndarray:
    """A number for each block, repeated so that it broadcasts to a weight of this shape."""
    for axis, size, offset in zip((-2, -1), format.block, format.offset, strict=True):
        if size > 1:
            scales = scales.take((offset + np.arange(shape[axis])) // size, axis)
    return scales


def largest_of_blocks(magnitudes: np.ndarray, format: Format) -> np.ndarray:
    """The maximum within each block of a whole weight."""
    if not format.in_blocks:
        return magnitudes.max(axis=-1, keepdims=True, initial=0)
    for axis in (-1, -2):
        starts = np.arange(0, magnitudes.shape[axis], format.block[axis])
        magnitudes = np.maximum.reduceat(magnitudes, starts, axis)
    return magnitudes


def _checked_scales(value: Any, shape: tuple[int, ...]) -> Array:
    scales = checks.array("scales", value, (*checks.FLOATS, "float64"))
    given, batch = tuple(scales.shape), shape[:-2]
    if given in (batch, (*batch, 1, 1)) or scales.size == 1:
        given = (*batch, 1, 1) if scales.size != 1 else ()
    elif given == shape[:-1] and shape[-1] == 1:
        given = shape
    elif given != shape:
        raise ValueError(
            f"scales has shape {given}: pass shape {shape}, or one scale for each matrix. "
            "Scales of blocks need block=128"
        )
    if not isinstance(scales, np.ndarray):
        return Spec(shape, "float32")
    with np.errstate(over="ignore"):
        scales = np.broadcast_to(scales.reshape(given), shape).astype(np.float32, order="C")
    if not np.isfinite(scales).all():
        raise ValueError("scales holds a value that is not finite in float32: pass finite scales")
    return scales


def _as_e4m3(codes: np.ndarray, scales: np.ndarray, format: Format) -> tuple[Array, Array]:
    """Halve the codes of each block that passes 240, and double its scale.

    The two types spell the numbers up to 240 alike. Halving is exact from 2^-5 up.
    """
    values = np.arange(256, dtype=np.uint8).view(codes.dtype).astype(np.float32)
    spellings = np.stack([values, values / 2]).astype(as_dtype(format.dtype))
    bits = codes.view(np.uint8)
    halved = largest_of_blocks((np.abs(values) > LARGEST_E4M3)[bits], format).astype(np.uint8)
    return spellings[each_element(halved, codes.shape, format), bits], scales * (1 + halved)


def _index_of_each_axis(index: Any, rank: int) -> list[Any]:
    parts = list(index) if isinstance(index, tuple) else [index]
    at = next((i for i, part in enumerate(parts) if part is Ellipsis), len(parts))
    taken = sum(part is not None and part is not Ellipsis for part in parts)
    parts[at : at + 1] = [slice(None)] * (rank - taken)
    if not all(isinstance(part, slice) and part.step in (None, 1) for part in parts[-2:]):
        raise IndexError("the last two axes of a Quantized take only slices with no step")
    return parts


def _blocks_within(part: slice, length: int, size: int, offset: int) -> tuple[slice, int]:
    """The blocks that a slice of an axis touches, and how far into the first it begins."""
    if not size:
        return slice(None), 0
    indices = range(offset, offset + length)[part]
    first, offset = divmod(indices.start, size)
    return slice(first, first + ceil_div(offset + len(indices), size)), offset


def _repeated_rows(scales: Array, times: int) -> Array:
    if times == 1:
        return scales
    *batch, rows, columns = scales.shape
    repeated = np.broadcast_to(scales[..., None, :], (*batch, rows, times, columns))
    return repeated.reshape(*batch, rows * times, columns)
