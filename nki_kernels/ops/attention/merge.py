"""Attention over all keys, from attention over disjoint ranges of them."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array, as_dtype
from nki_kernels.chips import PARTITIONS
from nki_kernels.core.axes import Axes, in_layout
from nki_kernels.core.op import Arrays, Call, Op, Priced, Reduction
from nki_kernels.core.run import run
from nki_kernels.kernels.rows.records import MergePlan
from nki_kernels.kernels.spans import ceil_div
from nki_kernels.ops.rows.swap_heads import swapped
from nki_kernels.runtime.kernel import load

BLOCK_ELEMENTS = 4096
"""Of a block in one partition, which makes its transfers long."""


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
    checks.alike("outs", outs)
    checks.alike("lses", lses)
    *rows, dim = outs[0].shape
    if len(lses) != len(outs) or list(lses[0].shape) not in (rows, [*rows, 2]):
        raise ValueError(
            f"lses must be {len(outs)} arrays of shape {tuple(rows)}, one for each out"
        )
    if lses[0].dtype != np.float32:
        raise TypeError(f"lses are {lses[0].dtype}: pass them as float32")
    flat = (len(outs), outs[0].size // max(dim, 1))
    arguments = {
        "outs": np.stack(outs).reshape(*flat, dim),
        "lses": np.stack(lses).reshape(*flat, 1 + (lses[0].ndim > len(rows))),
        "row_stats": statistics == "row_stats",
    }
    made = run(
        Call(MERGE_ATTENTION, arguments, {"out": as_dtype(out_dtype).name, "lse": "float32"})
    )
    return made["out"].reshape(*rows, dim), made["lse"].reshape((*rows, *made["lse"].shape[1:]))


def row_results(rows: tuple[str, ...], arguments: Mapping[str, Any]) -> Axes:
    """The results of attention. With `row_stats`, `lse` holds each row's maximum and sum."""
    out = in_layout(rows, "NHD") if arguments.get("out_layout") == "NHD" else rows
    return {"out": (*out, "v_dim"), "lse": (*rows, 2) if arguments.get("row_stats") else rows}


def _plan(call: Call) -> Priced:
    count, rows, dim = call.outs.shape
    depth = max(1, min(BLOCK_ELEMENTS // max(dim, count), rows // (4 * PARTITIONS)))
    blocks = ceil_div(rows, PARTITIONS * depth) + 1
    plan = MergePlan(depth, call.dtypes["out"], "row_stats" if call.row_stats else "lse")
    return Priced(plan, 0, blocks * (count * (depth + 1) + 24))


def _launch(call: Call, plan: MergePlan) -> Arrays:
    kernel = load("nki_kernels.kernels.rows.merge_attention:merge_kernel")
    out, lse = kernel(call.outs, call.lses, plan)
    return {"out": out, "lse": lse}


MERGE_ATTENTION = Op(
    function=merge_attention,
    operands=lambda _: {"outs": ("terms", "rows", "v_dim"), "lses": ("terms", "rows", "stats")},
    results=lambda arguments: row_results(("rows",), arguments),
    cuts=[{"rows": PARTITIONS}],
    plans=_plan,
    launch=_launch,
)


def _partial(call: Call, results: Collection[str]) -> Call:
    return call.given(row_stats=True).giving(out="float32", lse="float32")


def _merge(call: Call, terms: dict[str, list[Array]]) -> Arrays:
    form = "row_stats" if call.row_stats else "lse"
    # The statistics keep their heads first in any layout, and are the less to move.
    is_swapped = call.arguments.get("out_layout") == "NHD"
    lses = [swapped(each) for each in terms["lse"]] if is_swapped else terms["lse"]
    out, lse = merge_attention(terms["out"], lses, out_dtype=call.dtypes["out"], statistics=form)
    if "lse" not in call.dtypes:
        return {"out": out}
    if is_swapped:
        lse = swapped(lse.reshape(*lse.shape[:3], -1))
        lse = lse if call.row_stats else lse.reshape(lse.shape[:3])
    return {"out": out, "lse": lse}


def _filled(call: Call, terms: dict[str, list[Array]], count: int) -> dict[str, list[Array]]:
    """An empty term has a sum of 0, under the maximum of a real one."""
    outs, lses = terms["out"], terms["lse"]
    if len(outs) == count:
        return terms
    row_max, more = lses[0][..., :1], count - len(outs)
    empty = np.concatenate([row_max, call.zeros(row_max.shape, "float32")], axis=row_max.ndim - 1)
    zeros = call.zeros(outs[0].shape, "float32")
    return {"out": outs + [zeros] * more, "lse": lses + [empty] * more}


LOG_SUM_EXP = Reduction(_partial, _merge, merged_with={"out": "lse"}, filled=_filled)
