"""How far a kernel's output and lse can be from the exact ones, for a strip of queries.

If each weight p is off by d, out is off by sum(d * (v - out)) / (1 + sum(d)), and lse by
log(1 + sum(d)).
"""

import math
from typing import Any

import numpy as np

from .attention_scores import Block, Strip, grouped_matmul, row_sums
from .rounding import (
    LARGEST_EXPONENT,
    ROUNDOFF,
    finite,
    function_error,
    online_exp_error,
    roundoff,
    sum_error,
    underflow,
    with_rounding,
)

_NEGLIGIBLE_WEIGHT = 2.0**-32
"""Of a row's largest weight: what a kernel that subtracts no maximum may lose of each."""
_COARSEST_MERGE = 2.0**-10
"""Parts may be merged by their float32 lse only while its rounding is less than this."""


class StripErrors:
    """Sums those terms over a strip's keys."""

    def __init__(self, strip: Strip, v: np.ndarray, chip_errors: bool) -> None:
        self.strip, self.chip_errors, self.keys = strip, chip_errors, v.shape[2]
        sink = strip.scores.sink
        self.least_sum, self.most_sum = self.weight_range(sink, sink)
        self.d_sum = self.most_sum - strip.weights(sink)
        self.out, self.p_abs_v, self.d_abs_v = (strip.zeros(v.shape[3]) for _ in range(3))
        self.largest_v = np.zeros((*v.shape[:2], 1, v.shape[3]))
        self.largest_shift = strip.zeros()
        for block in strip:
            self.add(block, v[:, :, block.columns].astype(np.float64))

    def add(self, block: Block, v: np.ndarray) -> None:
        low, high = block.logit_range(self.chip_errors)
        p = self.strip.weights(block.logits)
        p_low, p_high = self.weight_range(low, high)
        d = np.maximum(p_high - p, p - p_low)
        self.out += grouped_matmul(block.dropped(p), v)
        self.p_abs_v += grouped_matmul(block.dropped(p_high), np.abs(v))
        self.d_abs_v += grouped_matmul(block.dropped(d), np.abs(v))
        self.least_sum += row_sums(p_low)
        self.most_sum += row_sums(p_high)
        self.d_sum += row_sums(d)
        self.largest_v = np.maximum(self.largest_v, np.abs(v).max(axis=2, keepdims=True))
        shifts = finite(np.maximum(high - block.logits, block.logits - low))
        self.largest_shift = np.maximum(self.largest_shift, shifts.max(axis=3, keepdims=True))

    def weight_range(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least and the most that a kernel's weights can be, as shares of the exact row sum."""
        strip, error = self.strip, self.weight_error(high)
        p_low, p_high = strip.weights(low - error), strip.weights(high + error)
        largest = strip.weights(strip.max_and_sum[0])
        lost = max(underflow(strip.scores.q.dtype), _NEGLIGIBLE_WEIGHT) * largest
        return np.maximum(p_low - lost, 0), p_high + np.minimum(p_high, lost)

    def weight_error(self, logits: np.ndarray) -> np.ndarray:
        """The error in the log of a weight: from its rounding, exp, rescaling and merges."""
        row_max = self.strip.max_and_sum[0]
        rounding = -math.log1p(-roundoff(self.strip.scores.q.dtype))
        merge = np.minimum(2 * ROUNDOFF * np.abs(row_max), _COARSEST_MERGE)
        merge += math.log1p(self.keys) * function_error(self.chip_errors)
        subtraction = 2 * ROUNDOFF * finite(np.abs(logits - row_max))
        return subtraction + (rounding + online_exp_error(self.keys, self.chip_errors) + merge)

    @property
    def division_error(self) -> float:
        """The relative error of the row's sum, and of dividing by it."""
        return sum_error(self.keys + 4, 1, 1)

    def of_out(self, dtype: Any) -> np.ndarray:
        size = np.abs(self.out)
        error = self.d_abs_v + self.d_sum * size + sum_error(self.keys + 1, self.p_abs_v, self.out)
        error = error / self.least_sum + self.division_error * size
        # Where the scores are too large to tell the weights, out is still a mean of the values.
        any_mean = 1.01 * grouped_matmul(self.strip.zeros() + 1, self.largest_v)
        if dropout := self.strip.scores.dropout:
            error, any_mean = error + 2 * ROUNDOFF * size, any_mean * dropout.gain
        error = np.where(self.most_sum == 0, 0, np.fmin(error, size + any_mean))
        return with_rounding(error, self.out, dtype)

    def of_lse(self) -> np.ndarray:
        lse = self.strip.lse
        by_weights = np.maximum(np.log(self.most_sum), -np.log(self.least_sum))
        by_logits = self.largest_shift + 2 * self.weight_error(self.strip.max_and_sum[0])
        # A kernel that subtracts no maximum takes a log as large as lse itself.
        logarithm = np.maximum(math.log1p(self.keys), np.minimum(np.abs(lse), LARGEST_EXPONENT))
        error = np.fmin(by_weights, by_logits) + self.division_error
        error += function_error(self.chip_errors) * logarithm + 2 * ROUNDOFF * np.abs(lse)
        return with_rounding(error, lse, np.float32)
