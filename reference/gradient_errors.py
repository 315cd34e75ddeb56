"""How far a kernel's value of each term in `gradient_terms` can be from the exact one."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .attention_scores import Block, grouped_matmul, row_sums
from .gradient_terms import Rows, softcap_slope
from .rounding import (
    LARGEST_EXPONENT,
    NOISE_ROUNDINGS,
    ROUNDOFF,
    exp_error,
    finite,
    roundoff,
    sum_error,
    underflow,
)

_NEARLY_WHOLE = 2.0**-7
"""A kernel may renormalize a row whose weights sum to within this of 1."""
_NOISE = (NOISE_ROUNDINGS + 4) * ROUNDOFF
"""Of each term's magnitude: a float32 sum's noise, and the few operations that make the term."""


@dataclass
class RowErrors(Rows):
    """`forward_errors` are those of `out` and `lse`, where the call holds the exact ones."""

    chip_errors: bool
    forward_errors: tuple[np.ndarray, np.ndarray] | None

    @cached_property
    def is_nearly_whole(self) -> np.ndarray:
        """The rows that a kernel may renormalize or leave."""
        slack = _NEARLY_WHOLE + 16 * ROUNDOFF * np.abs(self.lse)
        return self.call.finds_row_sums & (self.miss <= slack)

    @cached_property
    def lse_error(self) -> Any:
        if self.forward_errors is None:
            return 0.0
        error = self.own(self.forward_errors[1])
        return np.minimum(error, _NEARLY_WHOLE) if self.call.finds_row_sums else error

    def power_range(self, low: np.ndarray, high: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The least and the most that exp(logit - lse) can be, for logits in this range."""
        if self.call.has_row_stats:
            row_max, row_sum = np.split(self.own(self.call.lse), 2, axis=3)
            low, high = (x - row_max - finite(np.log(row_sum)) for x in (low, high))
        else:
            low, high = low - self.lse, high - self.lse
        if (self.per_unit < 1).any() and not self.call.has_row_stats:
            low, high = np.minimum(low, low * self.per_unit), np.maximum(high, high * self.per_unit)
        error = exp_error(self.chip_errors) + self.lse_error
        error = error + 2 * ROUNDOFF * finite(np.abs(high))
        return np.exp(low - error), np.exp(np.minimum(high + error, LARGEST_EXPONENT))

    @cached_property
    def row_sum_range(self) -> tuple[np.ndarray, np.ndarray]:
        sink = self.call.scores.sink
        least, most = self.power_range(sink, sink)
        for block in self.strip:
            low, high = self.power_range(*block.logit_range(self.chip_errors))
            least, most = least + row_sums(low), most + row_sums(high)
        error = sum_error(self.call.v.shape[2] + 4, 1, 1)
        return least * (1 - error), most * (1 + error)

    def weight_error(self, logits: np.ndarray, low: np.ndarray, high: np.ndarray) -> np.ndarray:
        """Of the weights in float32, whether a kernel renormalizes them or not."""
        low, high = self.power_range(low, high)
        if self.call.finds_row_sums:
            least, most = self.row_sum_range
            below, above = finite(low / most), np.where(high > 0, np.fmin(high / least, 1), 0)
            rows = [self.is_renormalized, self.is_nearly_whole]
            low = np.select(rows, [below, np.minimum(low, below)], low)
            high = np.select(rows, [above, np.maximum(high, above)], high)
        p = self.weights(logits)
        return np.maximum(high - p, p - low)

    def d_weights_error(self, block: Block, d_weights: np.ndarray) -> np.ndarray:
        values = np.abs(self.call.v[:, :, block.columns].astype(np.float64))
        magnitudes = grouped_matmul(np.abs(self.d_out), values.swapaxes(2, 3))
        return sum_error(values.shape[3] + 1, block.dropped(magnitudes), d_weights)

    @cached_property
    def delta_error(self) -> np.ndarray:
        products = self.d_out * self.own(self.call.out)
        given = row_sums(products)
        error = sum_error(products.shape[3] + 1, row_sums(np.abs(products)), given)
        if self.forward_errors is not None:
            error += row_sums(np.abs(self.d_out) * self.own(self.forward_errors[0]))
        if self.call.finds_delta:
            found = np.abs(self.mean_gradient - given) + self.mean_gradient_error()
            error = np.where(self.is_nearly_whole, np.maximum(error, found), error)
        return error + ROUNDOFF * np.abs(self.delta)

    def mean_gradient_error(self) -> np.ndarray:
        error, magnitudes = self.strip.zeros(), self.strip.zeros()
        for block in self.strip:
            p, d_weights = self.weights(block.logits), self.d_weights(block)
            off = self.weight_error(block.logits, *block.logit_range(self.chip_errors))
            error += row_sums(off * np.abs(d_weights))
            error += row_sums((p + off) * self.d_weights_error(block, d_weights))
            magnitudes += row_sums((p + off) * np.abs(d_weights))
        return error + sum_error(self.call.v.shape[2] + 2, magnitudes, self.mean_gradient)

    def sink_error(self) -> np.ndarray:
        sink = self.call.scores.sink
        p, off = self.weights(sink), self.weight_error(sink, sink, sink)
        return (off + _NOISE * p) * np.abs(self.delta) + (p + off) * self.delta_error

    def term_errors(self, block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Of each of `terms` as a matmul takes it, with its share of the noise of that sum."""
        scores = self.call.scores
        p, d_weights = self.weights(block.logits), self.d_weights(block)
        off = self.weight_error(block.logits, *block.logit_range(self.chip_errors))
        # Renormalizing rounds the weights a second time.
        for _ in range(1 + (self.call.finds_row_sums or self.call.has_row_stats)):
            off = self.stored(p, off)
        gap = np.abs(d_weights - self.delta)
        gap_error = self.d_weights_error(block, d_weights) + self.delta_error
        if scores.dropout:  # Each side of the difference may be multiplied by p, and rounded.
            gap_error = gap_error + 3 * ROUNDOFF * (np.abs(d_weights) + np.abs(self.delta))
        d_scores = p * gap
        unrounded = off * gap + (p + off) * gap_error + _NOISE * d_scores
        d_scores_error = d_products_error = self.stored(d_scores, unrounded)
        if scores.softcap is not None:
            slope = softcap_slope(block)
            tanh_error = block.capped_error(self.chip_errors) / scores.softcap
            slope_error = np.minimum(2 * tanh_error + 4 * ROUNDOFF, 1)
            d_products_error = d_scores_error * (slope + slope_error) + d_scores * slope_error
            d_products_error += np.minimum(d_scores, underflow(scores.q.dtype))
        p_error = block.dropped(off + _NOISE * p)
        return p_error, d_scores_error, abs(scores.scale) * d_products_error

    def stored(self, magnitude: np.ndarray, error: np.ndarray) -> np.ndarray:
        """The error after one more rounding to the inputs' dtype."""
        dtype, most = self.call.scores.q.dtype, magnitude + error
        return error + np.maximum(roundoff(dtype) * most, np.minimum(most, underflow(dtype)))
