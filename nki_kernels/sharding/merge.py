"""Launching the kernels that turn partial results into one. Arrays or `Spec`s serve."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from nki_kernels.arrays import Array, as_dtype
from nki_kernels.chips import MAX_INSTRUCTIONS, PARTITIONS
from nki_kernels.kernels.matmul.schedule import SumSchedule
from nki_kernels.plan.arithmetic import ceil_div
from nki_kernels.runtime.kernel import load
from nki_kernels.sharding.partition import split

BLOCK_ELEMENTS = 2048
"""A block's elements in one partition: transfers of 8 KiB, and room for every rotating buffer."""
MAX_COLUMNS = 2**22
"""A tile of float32 rows this long spans 2 GiB of HBM. At 4 GiB its addresses would wrap."""


@dataclass(frozen=True)
class _MergePlan:
    depth: int
    out_dtype: str
    statistics: str


def sum_partials(
    parts: Sequence[Array],
    *,
    scale: Array | float | None = None,
    bias: Array | None = None,
    activation: str | None = None,
    residual: Array | None = None,
    out_dtype: Any = "float32",
) -> Array:
    """`activation(scale * sum(parts) + bias) + residual`, summed in order and rounded once.

    The sum is float32, or exact for int32 parts. The other arguments are those of `matmul`.
    """
    _check_alike("parts", parts)
    shape, dtype = tuple(parts[0].shape), as_dtype(out_dtype)
    if 0 in shape:
        return np.zeros_like(parts[0], dtype=dtype)
    factor = 1.0
    if scale is not None and not getattr(scale, "ndim", 0):
        factor, scale = float(scale), None
    terms: list[Array] = [scale, bias, residual]
    if all(term is None for term in terms):
        # Without terms the shape means nothing, so take the one with the longest transfers.
        size = math.prod(shape)
        columns = math.gcd(size, BLOCK_ELEMENTS)
        wide = columns > shape[-1] and size >= PARTITIONS * columns
        stacked = np.stack(parts).reshape(len(parts), -1, columns if wide else shape[-1])
    else:
        stacked = np.stack(parts).reshape(len(parts), *_with_rank(shape, 2))
        terms = [
            t if t is None else t.reshape(_with_rank(t.shape, stacked.ndim - 1)) for t in terms
        ]
    return _sum(stacked, terms, (factor, activation or "", dtype.name)).reshape(shape)


def merge_attention(
    outs: Sequence[Array],
    lses: Sequence[Array],
    *,
    out_dtype: Any = "float32",
    statistics: str = "lse",
) -> tuple[Array, Array]:
    """The output and log-sum-exp of attention over all keys, from those over disjoint ranges.

    Each of `outs` is (..., dim) and each of `lses` float32: (..., 2) for a row's max and sum, or
    (...) for its lse, which loses the count of keys at large scores. `statistics` says which to
    return, "row_stats" or "lse". A row that sees no key of a range has zeros there.
    """
    _check_alike("outs", outs)
    _check_alike("lses", lses)
    shape, dtype = tuple(outs[0].shape), as_dtype(out_dtype)
    if len(lses) != len(outs) or tuple(lses[0].shape) not in (shape[:-1], (*shape[:-1], 2)):
        raise ValueError(f"lses must be {len(outs)} arrays of shape {shape[:-1]}, one for each out")
    if lses[0].dtype != np.float32:
        raise TypeError(f"lses are {lses[0].dtype}: pass them as float32")
    lse_shape = shape[:-1] if statistics == "lse" else (*shape[:-1], 2)
    if 0 in shape:
        return np.zeros_like(outs[0], dtype=dtype), np.zeros_like(lses[0], shape=lse_shape)
    count, rows, dim = len(outs), math.prod(shape[:-1]), shape[-1]
    all_outs, all_lses = (
        np.stack(outs).reshape(count, rows, dim),
        np.stack(lses).reshape(count, rows, -1),
    )
    depth = max(1, min(2 * BLOCK_ELEMENTS // max(dim, count), rows // (4 * PARTITIONS)))
    instructions = ceil_div(rows, PARTITIONS * depth) * (count * (depth + 1) + 20)
    kernel = load("nki_kernels.kernels.rows.merge_attention:merge_kernel")
    merged = [
        kernel(
            all_outs[:, s.start : s.stop],
            all_lses[:, s.start : s.stop],
            _MergePlan(depth, dtype.name, statistics),
        )
        for s in split(range(rows), ceil_div(2 * instructions, MAX_INSTRUCTIONS))
    ]
    out, lse = merged[0] if len(merged) == 1 else map(np.concatenate, zip(*merged, strict=True))
    return out.reshape(shape), lse.reshape(lse_shape)


def merge_named_attention(out_dtype: Any) -> Callable[..., dict[str, Array]]:
    """`merge_attention` as the merge of a layout whose results are "out" and "lse"."""

    def run_merge(partials: dict[str, list[Array]], cut: dict[str, Array]) -> dict[str, Array]:
        out, lse = merge_attention(partials["out"], partials["lse"], out_dtype=out_dtype)
        return {"out": out, "lse": lse}

    return run_merge


def _sum(stacked: Array, terms: list[Array], finish: tuple[float, str, str]) -> Array:
    """One launch, or for a result past the limits of one, its two halves."""
    count, *batch, rows, columns = stacked.shape
    tiles = [*batch, ceil_div(rows, PARTITIONS), ceil_div(columns, BLOCK_ELEMENTS)]
    if columns > MAX_COLUMNS:
        axis = len(tiles) - 1
    elif math.prod(tiles) * (2 * count + 12) > MAX_INSTRUCTIONS and max(tiles) > 1:
        axis = tiles.index(max(tiles))
    else:
        width = min(columns, BLOCK_ELEMENTS)
        height = min(BLOCK_ELEMENTS // width, 16, ceil_div(tiles[-2], 2)) * PARTITIONS
        kernel = load("nki_kernels.kernels.rows.merge_sums:sum_kernel")
        return kernel(stacked, *terms, SumSchedule(min(height, rows), width, *finish))
    halves = []
    for half in split(range(stacked.shape[1 + axis]), 2):
        index = (*[slice(None)] * axis, slice(half.start, half.stop))
        cut = [t if t is None or t.shape[axis] == 1 else t[index] for t in terms]
        halves.append(_sum(stacked[(slice(None), *index)], cut, finish))
    return np.concatenate(halves, axis=axis)


def _with_rank(shape: tuple[int, ...], rank: int) -> tuple[int, ...]:
    return (1,) * (rank - len(shape)) + tuple(shape)


def _check_alike(name: str, arrays: Sequence[Array]) -> None:
    kinds = {(tuple(array.shape), array.dtype.name) for array in arrays}
    if len(kinds) != 1:
        raise ValueError(f"{name} must be one or more arrays of one shape and dtype, not {kinds}")
