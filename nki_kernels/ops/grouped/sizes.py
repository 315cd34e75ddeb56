"""What the grouped ops share: the checks of their sizes, and where a part of a call lies."""

from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array
from nki_kernels.core.axes import Spans
from nki_kernels.core.op import Call, Positions
from nki_kernels.core.partition import split
from nki_kernels.kernels.grouped.schedule import Part

MAX_ROWS = 2**22
"""The kernels count rows in float32, and divide them by multiplying."""
MAX_GROUPS = 2048
"""The table of blocks is worked out on tiles with a column for each group."""


def check_sizes(group_sizes: Any, rows: int) -> dict[str, Any]:
    """The arguments of a call that say where its groups lie.

    A part of the call gets its own `group_sizes`, and finds its rows by `all_sizes` and `origin`.
    """
    if isinstance(group_sizes, list | tuple) and not group_sizes:
        group_sizes = np.zeros(0, np.int32)
    sizes = checks.array("group_sizes", group_sizes, checks.INTEGERS)
    checks.rank("group_sizes", sizes, "groups")
    for what, count, most in (("rows", rows, MAX_ROWS), ("groups", sizes.shape[0], MAX_GROUPS)):
        if count > most:
            raise ValueError(f"there are {count:,} {what}: cut the call into ones of {most:,}")
    if isinstance(sizes, np.ndarray):
        _check_values(sizes.tolist(), rows)
        sizes = sizes.astype(np.int32)
    sizes = checks.array("group_sizes", sizes, ["int32"])
    return {"group_sizes": sizes, "all_sizes": sizes, "origin": Part()}


def _check_values(sizes: list[int], rows: int) -> None:
    for group, size in enumerate(sizes):
        if size < 0:
            raise ValueError(f"group_sizes[{group}] is {size}: a group has 0 or more rows")
    if sum(sizes) > rows:
        raise ValueError(
            f"group_sizes add up to {sum(sizes)}, but there are {rows} rows: "
            "pass each group's own size, not cumulative ones"
        )


def sizes_for_kernel(call: Call) -> Array:
    """(1, groups): the sizes up to the last of this part's."""
    stop = call.origin.first_group + call.group_sizes.shape[0]
    return call.all_sizes[:stop].reshape(1, stop)


def rows_in_use(call: Call) -> tuple[int, int]:
    """The rows that are in a group, and the groups that have rows: all, if the host can't tell."""
    if isinstance(call.group_sizes, np.ndarray):
        return int(call.group_sizes.sum()), int(np.count_nonzero(call.group_sizes))
    return call.sizes["m"], call.sizes["experts"]


def _shifted(call: Call, spans: Spans) -> dict[str, Any]:
    row, group = call.origin.first_row, call.origin.first_group
    return {"origin": Part(row + spans["m"].start, group + spans["experts"].start)}


POSITIONS = Positions(
    axes=("experts", "m"),
    shifted=_shifted,
    reach=lambda call, spans: call.whole["m"],
    shares=lambda call, count: [{"m": rows} for rows in split(call.whole["m"], count)],
)
