"""The sum of partial results, with a matmul's epilogue after it."""

import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array, as_dtype, with_rank
from nki_kernels.chips import PARTITIONS
from nki_kernels.core.axes import Axes, batch_axes
from nki_kernels.core.op import Arrays, Call, Op, Priced, Reduction
from nki_kernels.core.run import run
from nki_kernels.kernels.matmul.schedule import SumSchedule
from nki_kernels.kernels.spans import ceil_div
from nki_kernels.runtime.kernel import load

BLOCK_ELEMENTS = 2048
"""A block's elements in one partition: transfers of 8 KiB, and room for every rotating buffer."""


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
    checks.alike("parts", parts)
    shape, factor = tuple(parts[0].shape), 1.0
    if scale is not None and not getattr(scale, "ndim", 0):
        factor, scale = float(scale), None
    terms: Arrays = {"scale": scale, "bias": bias, "residual": residual}
    matrices = (1,) * (2 - len(shape)) + shape
    if all(term is None for term in terms.values()) and (size := math.prod(shape)):
        # Without terms the shape means nothing, so take the one with the longest transfers.
        columns = math.gcd(size, BLOCK_ELEMENTS)
        is_wider = columns > matrices[-1] and size >= PARTITIONS * columns
        matrices = (-1, columns if is_wider else matrices[-1])
    arguments = {n: None if x is None else with_rank(x, len(matrices)) for n, x in terms.items()}
    stacked = np.stack(parts).reshape(len(parts), *matrices)
    arguments |= {"parts": stacked, "factor": factor, "activation": activation}
    call = Call(SUM_PARTIALS, arguments, {"out": as_dtype(out_dtype).name})
    return run(call)["out"].reshape(shape)


def _operands(arguments: Mapping[str, Any]) -> Axes:
    out = (*batch_axes(arguments["parts"])[1:], "m", "n")
    return {"parts": ("terms", *out), "scale": out, "bias": out, "residual": out}


def _plan(call: Call) -> Priced:
    count, *batch, rows, columns = call.parts.shape
    row_tiles, width = ceil_div(rows, PARTITIONS), min(columns, BLOCK_ELEMENTS)
    height = min(BLOCK_ELEMENTS // width, 16, ceil_div(row_tiles, 2)) * PARTITIONS
    plan = SumSchedule(min(height, rows), width, call.factor, call.activation, call.dtypes["out"])
    tiles = math.prod(batch) * row_tiles * ceil_div(columns, BLOCK_ELEMENTS)
    return Priced(plan, 0, tiles * (2 * count + 12))


def _launch(call: Call, plan: SumSchedule) -> Arrays:
    kernel = load("nki_kernels.kernels.rows.merge_sums:sum_kernel")
    return {"out": kernel(call.parts, call.scale, call.bias, call.residual, plan)}


SUM_PARTIALS = Op(
    function=sum_partials,
    operands=_operands,
    results=lambda arguments: {"out": _operands(arguments)["residual"]},
    cuts=[{"batch": 1}, {"m": PARTITIONS}, {"n": BLOCK_ELEMENTS}],
    plans=_plan,
    launch=_launch,
)


def _partial(call: Call, results: Collection[str]) -> Call:
    return call.giving(**dict.fromkeys(results, "float32"))


def _merge(call: Call, terms: dict[str, list[Array]]) -> Arrays:
    return {name: sum_partials(parts, out_dtype=call.dtypes[name]) for name, parts in terms.items()}


SUM = Reduction(_partial, _merge)
