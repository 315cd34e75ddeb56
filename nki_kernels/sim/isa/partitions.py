"""Instructions that know which partition an element is in, or move values between partitions."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from ...chips import PARTITIONS
from ..core import running
from ..faults import breach, refuse
from ..names import ON_CHIP, SBUF
from ..numerics import BINARY, BITWISE_REDUCTIONS, F32, INTEGERS, Operator, rounded
from ..tensor import NkiTensor
from ..values import bits, copied, read, rows, unwritten, write, write_bits
from .operands import ROWS_FROM, compute, of_dtype, operator_name, require, row_length, same_size

_COMPARISONS = ("equal", "not_equal", "less", "less_equal", "greater", "greater_equal")
_ACROSS: dict[str, Callable] = {"add": np.sum, "average": np.mean, "max": np.max, "maximum": np.max}
_QUADRANT = 32
_UNCHANGED = 255


def _check_pattern(dst: NkiTensor, pattern: Sequence[Sequence[int]], *terms: int) -> None:
    for term in (*terms, *(step for step, _ in pattern)):
        if not isinstance(term, int | np.integer) or not -(2**31) <= term < 2**31:
            refuse(f"offset, channel_multiplier and the steps must fit int32, unlike {term!r}")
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
    _check_pattern(dst, pattern, offset, channel_multiplier)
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
    _check_pattern(dst, pattern, offset, channel_multiplier)
    compare = BINARY[operator_name("cmp_op", cmp_op, _COMPARISONS)]
    compute(core, "affine_select", "gpsimd", {"dst": dst}, {"on_true_tile": on_true_tile})
    if core.values:
        keep = compare(_affine(dst.shape[0], pattern, offset, channel_multiplier), 0)
        kept = rounded(copied(on_true_tile, dst), dst.dtype)
        write(dst, np.where(keep, kept, rounded(F32(on_false_value), dst.dtype)))


def tensor_partition_reduce(
    dst: NkiTensor, op: Operator, data: NkiTensor, name: str | None = None
) -> None:
    core = running()
    require((SBUF,), dst=dst, data=data)
    fold = operator_name("op", op, _ACROSS, BITWISE_REDUCTIONS)
    if fold not in _ACROSS:
        of_dtype(INTEGERS, dst=dst, data=data)
    if dst.shape[0] != 1 or dst.size != row_length(data):
        refuse(f"dst ({dst}) must be one partition of data ({data})")
    compute(core, "tensor_partition_reduce", "gpsimd", {"dst": dst}, {"data": data})
    if core.values and fold in _ACROSS:
        write(dst, _ACROSS[fold](read(data), axis=0))
    elif core.values:
        write_bits(dst, BITWISE_REDUCTIONS[fold].reduce(bits(data), axis=0))


def nc_stream_shuffle(
    dst: NkiTensor, src: NkiTensor, shuffle_mask: Sequence[int], name: str | None = None
) -> None:
    """Within each 32 partitions, partition i takes partition shuffle_mask[i] of `src`."""
    core = running()
    require(ON_CHIP, dst=dst, src=src)
    if dst.dtype != src.dtype or row_length(dst) != row_length(src):
        refuse(f"dst ({dst}) and src ({src}) must have one dtype and row length")
    if len(shuffle_mask) != _QUADRANT or set(shuffle_mask) - {*range(_QUADRANT), _UNCHANGED}:
        refuse(f"shuffle_mask must have 32 entries from 0 to 31, or {_UNCHANGED}: {shuffle_mask}")
    issued = compute(core, "nc_stream_shuffle", "vector", {"dst": dst}, {"src": src})
    active = max(dst.shape[0], src.shape[0])
    for role, region in (("dst", issued.writes[0]), ("src", issued.reads[0])):
        if active > ROWS_FROM.get(region.first_partition, 0):
            breach(
                "partition-start",
                f"{role} can't start at partition {region.first_partition} with {active} active",
            )
    if core.values:
        quadrant, lane = np.divmod(np.arange(dst.shape[0]), _QUADRANT)
        origin = np.take(shuffle_mask, lane)
        moved = origin != _UNCHANGED
        result, given = rows(dst).copy(), rows(src)
        source = unwritten(PARTITIONS, result)
        source[: len(given)] = given
        result[moved] = source[(quadrant * _QUADRANT + origin)[moved]]
        write(dst, result)
