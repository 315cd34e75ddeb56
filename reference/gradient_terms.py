"""The terms that the gradients of attention are sums of, for a block of scores at a time.

With p = exp(logits - lse), d_p = d_out @ v.T and delta = d_out . out - d_lse:

    d_scores = p * (d_p - delta)                 dv = p.T @ d_out
    d_products = scale * slope * d_scores        dq = d_products @ k, dk = d_products.T @ q

where slope is the softcap's. Dropout acts on d_p, and on the p of dv.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from .attention_scores import Block, Scores, Strip, grouped_matmul, rounded, row_sums
from .rounding import ROUNDOFF, finite


@dataclass
class BackwardCall:
    scores: Scores
    v: np.ndarray
    out: np.ndarray | None
    lse: np.ndarray | None
    d_out: np.ndarray
    d_lse: Any
    renormalize: bool | None

    @property
    def has_row_stats(self) -> bool:
        """Whether `lse` holds each row's maximum and sum, which need no first pass."""
        return self.lse is not None and np.ndim(self.lse) == 4

    @property
    def finds_delta(self) -> bool:
        """Whether the op's first pass sums the weights' mean gradient, and doesn't trust `out`."""
        if self.has_row_stats:
            return False
        is_float32 = self.scores.q.dtype == np.float32
        return is_float32 if self.renormalize is None else bool(self.renormalize)

    @property
    def finds_row_sums(self) -> bool:
        by_default = self.renormalize is None and self.scores.bias is not None
        return self.finds_delta or (by_default and not self.has_row_stats)


@dataclass
class Rows:
    """The terms of the gradients for a strip of queries."""

    call: BackwardCall
    strip: Strip

    def own(self, array: Any) -> np.ndarray:
        """These rows of an array that has a vector or a number for each query."""
        part = self.call.scores.widened(np.asarray(array)[:, :, self.strip.rows])
        return part if part.ndim == 4 else part[..., None]

    @cached_property
    def d_out(self) -> np.ndarray:
        return self.own(self.call.d_out)

    @cached_property
    def lse(self) -> np.ndarray:
        given = self.own(self.call.lse)
        return finite(given[..., :1] + np.log(given[..., 1:]) if self.call.has_row_stats else given)

    @cached_property
    def miss(self) -> np.ndarray:
        """How far the given lse is from that of these keys."""
        return np.abs(self.strip.lse - self.lse)

    @cached_property
    def is_renormalized(self) -> np.ndarray:
        """The rows that are whole but for the rounding of lse, which a huge bias makes large."""
        return self.call.finds_row_sums & (self.miss <= 4 * ROUNDOFF * np.abs(self.lse))

    @cached_property
    def per_unit(self) -> np.ndarray:
        """1, but from 2^24 on a difference from lse counts in units of lse's last place."""
        return 1 / np.maximum(np.ldexp(ROUNDOFF, np.frexp(self.lse)[1]), 1)

    def weights(self, logits: np.ndarray) -> np.ndarray:
        if self.call.out is None or self.call.lse is None:
            return self.strip.weights(logits)
        if self.call.has_row_stats:
            row_max, row_sum = np.split(self.own(self.call.lse), 2, axis=3)
            return np.where(row_sum > 0, np.exp(logits - row_max) / row_sum, 0)
        given = np.exp((logits - self.lse) * self.per_unit)
        if not self.call.finds_row_sums:
            return given
        return np.where(self.is_renormalized, self.strip.weights(logits), given)

    def d_weights(self, block: Block) -> np.ndarray:
        values = self.call.scores.widened(self.call.v[:, :, block.columns])
        products = grouped_matmul(self.d_out, values.swapaxes(2, 3))
        return rounded(block.dropped(products), self.call.scores.precision)

    @cached_property
    def mean_gradient(self) -> np.ndarray:
        """Of the weights, under the weights: what d_out . out is for an exact `out`."""
        mean, precision = self.strip.zeros(), self.call.scores.precision
        for block in self.strip:
            p = rounded(self.strip.weights(block.logits), precision)
            mean += row_sums(p * self.d_weights(block))
        return mean

    @cached_property
    def delta(self) -> np.ndarray:
        if self.call.out is None or self.call.lse is None:
            delta = self.mean_gradient
        else:
            delta = row_sums(self.d_out * self.own(self.call.out))
        return delta if self.call.d_lse is None else delta - self.own(self.call.d_lse)

    def terms(self, block: Block) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The weights, and the gradients of the scores and of the products."""
        scores = self.call.scores
        p = rounded(self.weights(block.logits), scores.precision)
        d_scores = rounded(p * (self.d_weights(block) - self.delta), scores.precision)
        d_products = d_scores * float(scores.scale)
        if scores.softcap is not None:
            d_products = rounded(d_products * softcap_slope(block), scores.precision)
        return block.dropped(p), d_scores, d_products


def softcap_slope(block: Block) -> np.ndarray:
    return 1 - (finite(block.capped) / block.scores.softcap) ** 2
