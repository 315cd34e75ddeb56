"""Instructions that know which partition an element is in, or move values between partitions."""

import math
from collections.abc import Sequence

import numpy as np

from ..core import running
from ..faults import refuse
from ..names import ON_CHIP, SBUF
from ..numerics import BINARY, F32, REDUCTIONS, Operator
from ..tensor import NkiTensor
from ..values import read, rows, write
from .operands import compute, operator_name, require, same_size

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_UNCHANGED = 255


def _check_pattern(dst: NkiTensor, pattern: Sequence[Sequence[int]]) -> None:
    if len(pattern) > 4 or math.prod(count for _, count in pattern) * dst.shape[0] != dst.size:
        refuse(f"pattern {pattern} must have up to 4 pairs, and fill a partition of dst ({dst})")


def _affine(
    partitions: int, pattern: Sequence[Sequence[int]], offset: int, multiplier: int
) -> np.ndarray:
    values = offset + multiplier * np.arange(partitions)
    for step, count in pattern:
        values = values[..., None] + step * np.arange(count)
    return values.reshape(partitions, -1).astype(np.int32)


def iota(
    dst: NkiTensor,
    pattern: Sequence[Sequence[int]],
    offset: int = 0,
    channel_multiplier: int = 0,
    name: str | None = None,
) -> None:
    """offset + partition * channel_multiplier + the pattern's steps."""
    core = running()
    require((SBUF,), dst=dst)
    _check_pattern(dst, pattern)
    compute(core, "iota", "gpsimd", {"dst": dst}, {})
    if core.values:
        write(dst, _affine(dst.shape[0], pattern, offset, channel_multiplier))


def affine_select(
    dst: NkiTensor,
    pattern: Sequence[Sequence[int]],
    channel_multiplier: int,
    on_true_tile: NkiTensor,
    on_false_value: float,
    cmp_op: Operator = Operator("equal"),  # noqa: B008
    offset: int = 0,
    name: str | None = None,
) -> None:
    """Keep the elements whose `iota` value compares true with zero."""
    core = running()
    same_size(dst, on_true_tile=on_true_tile)
    _check_pattern(dst, pattern)
    compare = BINARY[operator_name("cmp_op", cmp_op, _COMPARISONS)]
    compute(core, "affine_select", "gpsimd", {"dst": dst}, {"on_true_tile": on_true_tile})
    if core.values:
        keep = compare(_affine(dst.shape[0], pattern, offset, channel_multiplier), 0)
        write(dst, np.where(keep, read(on_true_tile), F32(on_false_value)))


def tensor_partition_reduce(
    dst: NkiTensor, op: Operator, data: NkiTensor, name: str | None = None
) -> None:
    core = running()
    require((SBUF,), dst=dst, data=data)
    function = REDUCTIONS[operator_name("op", op, ("add", "max", "maximum"))][0]
    if dst.shape[0] != 1 or dst.size != data.size // data.shape[0]:
        refuse(f"dst ({dst}) must be one partition of data ({data})")
    compute(core, "tensor_partition_reduce", "gpsimd", {"dst": dst}, {"data": data})
    if core.values:
        write(dst, function.reduce(read(data), axis=0))


def nc_stream_shuffle(
    dst: NkiTensor, src: NkiTensor, shuffle_mask: Sequence[int], name: str | None = None
) -> None:
    """Within each 32 partitions, partition i takes partition shuffle_mask[i] of `src`."""
    core = running()
    require(ON_CHIP, dst=dst, src=src)
    if dst.dtype != src.dtype or dst.size // dst.shape[0] != src.size // src.shape[0]:
        refuse(f"dst ({dst}) and src ({src}) must have one dtype and row length")
    if len(shuffle_mask) != 32:
        refuse(f"shuffle_mask must have 32 entries, not {len(shuffle_mask)}")
    compute(core, "nc_stream_shuffle", "vector", {"dst": dst}, {"src": src})
    if core.values:
        result, source = rows(dst).copy(), rows(src)
        for row in range(len(result)):
            origin = row // 32 * 32 + shuffle_mask[row % 32]
            if shuffle_mask[row % 32] != _UNCHANGED and origin < len(source):
                result[row] = source[origin]
        write(dst, result)
