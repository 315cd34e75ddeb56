"""Elementwise formulas on large arrays, without a float64 copy for each intermediate value."""

from collections.abc import Callable
from typing import Any

import numpy as np

ELEMENTS_AT_ONCE = 2**14


def elementwise(formula: Callable[..., np.ndarray], *arrays: Any, out: Any = None) -> np.ndarray:
    """`formula` of the broadcast arrays, which it is given as short float64 runs."""
    flags: Any = [["readonly"]] * len(arrays) + [["writeonly", "allocate"]]
    runs: Any = np.nditer(
        [*arrays, out],
        ["external_loop", "buffered", "zerosize_ok"],
        flags,
        [np.float64] * len(flags),
        buffersize=ELEMENTS_AT_ONCE,
    )
    with runs, np.errstate(all="ignore"):
        for *inputs, result in runs:
            result[...] = formula(*inputs)
        return runs.operands[-1]
