"""The values of a weight in 8 bits, and what a kernel may err by in applying its scales.

The formula of an op that is given such a weight is that op's formula on its values.
"""

from typing import Any

import numpy as np

from .rounding import ROUNDOFF, as_dtype, roundoff, sum_error


def is_quantized(weight: Any) -> bool:
    return hasattr(weight, "scales")


def values(weight: Any) -> Any:
    """Each code times the scale of its block, exactly, in float64. A plain weight is unchanged."""
    if not is_quantized(weight):
        return weight
    form = weight.format
    rows, columns = (
        (offset + np.arange(length)) // size if size else np.zeros(1, int)
        for length, size, offset in zip(weight.shape[-2:], form.block, form.offset, strict=True)
    )
    exact = weight.codes.view(as_dtype(form.dtype)).astype(np.float64)
    exact *= weight.scales[..., rows[:, None], columns]
    return exact


def scaling_error(weight: Any, over_rows: bool = False) -> float:
    """The relative error of each product with a weight, which is summed over its last axis.

    A scale that varies along the sum goes into one of the factors, which is rounded to bfloat16.
    So does every scale if the sum is `over_rows`. Any other multiplies sums in float32.
    """
    if not is_quantized(weight):
        return 0.0
    return 2 * ROUNDOFF + roundoff("bfloat16") * bool(over_rows or weight.format.block[1])


def product_errors(
    factor: np.ndarray, error: Any, terms: int, weight: Any, over_rows: bool = False
) -> np.ndarray:
    """What each product of an inexact `factor` adds to a sum's error, for a unit of the weight."""
    most = np.abs(factor) + error
    return error + sum_error(terms, most, 0) + scaling_error(weight, over_rows) * most
