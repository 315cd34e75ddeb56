"""Attention's scores, a bounded block at a time, and how far float32 may move each of them."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from .dropout import Dropout
from .rounding import ROUNDOFF, finite, function_error, sum_error

SCORES_AT_ONCE = 2**18
"""In a block, over all heads. No more elements of K or V are widened at a time either."""
SCORES_OF_A_HEAD = 2**14
"""In a block: few enough to stay in a cache, and for a causal mask to hide whole blocks."""
FEWEST_ROWS = 64
"""Rather than take fewer queries than this at a time, the keys are cut."""
ALL = slice(None)


def visible(
    queries: int,
    keys: int,
    *,
    causal: bool = False,
    window: Any = None,
    mask: Any = None,
    segment_ids: Any = None,
    sorted_segments: bool = False,
    key_spans: Any = None,
    query_offset: Any = None,
    rows: slice = ALL,
    columns: slice = ALL,
) -> np.ndarray:
    """Which keys the queries in `rows` see. It broadcasts to (batch, heads, rows, columns)."""
    offset = keys - queries if query_offset is None else np.reshape(query_offset, (-1, 1, 1, 1))
    key = np.arange(*columns.indices(keys))
    ahead = key - (np.arange(*rows.indices(queries))[:, None] + offset)
    keep = ahead <= 0 if causal else np.ones(ahead.shape, bool)
    if window is not None:
        left, right = window if isinstance(window, tuple | list) else (window - 1, 0)
        if left is not None:
            keep = keep & (ahead >= -left)
        if right is not None:
            keep = keep & (ahead <= right)
    if key_spans is not None:
        spans = np.reshape(key_spans, (-1, 1, 1, 2))
        keep = keep & (key >= spans[..., :1]) & (key < spans[..., 1:])
    if mask is not None:
        keep = keep & part_of(mask, rows, columns)
    if segment_ids is not None:
        pair = segment_ids if isinstance(segment_ids, tuple) else (segment_ids, segment_ids)
        q_ids, k_ids = np.atleast_2d(*pair)
        keep = keep & (q_ids[:, None, rows, None] == k_ids[:, None, None, columns])
    return keep


def part_of(array: Any, rows: slice, columns: slice) -> np.ndarray:
    """A view of a bias or mask for these queries and keys, along the axes that it has."""
    array = np.atleast_2d(array)
    height, width = array.shape[-2:]
    return array[..., ALL if height == 1 else rows, ALL if width == 1 else columns]


def rounded(x: np.ndarray, precision: Any) -> np.ndarray:
    """`x` with the values that it would have if it were stored as `precision`."""
    return x if precision is None else x.astype(precision).astype(x.dtype)


def by_group(x: np.ndarray, kv_heads: int) -> np.ndarray:
    """(batch, heads, rows, n) with the rows of the heads that share a key head as one matrix."""
    batch, heads, rows, width = x.shape
    return x.reshape(batch, kv_heads, heads // max(kv_heads, 1) * rows, width)


def grouped_matmul(x: np.ndarray, shared: np.ndarray) -> np.ndarray:
    """`x @ shared`, where `shared` has one head for each group of x's."""
    return (by_group(x, shared.shape[1]) @ shared).reshape(*x.shape[:3], shared.shape[3])


@dataclass
class Scores:
    """A call's score matrix. It is float64, or with a `precision` float32 rounded to that dtype."""

    q: np.ndarray
    k: np.ndarray
    scale: float
    softcap: float | None = None
    bias: Any = None
    sinks: Any = None
    precision: Any = None
    masks: dict[str, Any] = field(default_factory=dict)
    dropout: Dropout | None = None

    @classmethod
    def of(cls, q: np.ndarray, k: np.ndarray, **options: Any) -> "Scores":
        """From the options of `attention`. Those that change only the speed are passed over."""
        scale = options.pop("scale", None)
        terms = {
            name: options.pop(name, None) for name in ("softcap", "bias", "sinks", "precision")
        }
        rate, seed = options.pop("dropout", 0.0), options.pop("seed", None)
        terms["dropout"] = Dropout.of(rate, seed, *q.shape[:2]) if rate else None
        if origin := options.pop("origin", None):
            terms["dropout"] = terms["dropout"] and replace(terms["dropout"], origin=origin)
        masks = {name: x for name, x in options.items() if name not in ("plan", "mesh", "splits")}
        return cls(q, k, q.shape[3] ** -0.5 if scale is None else scale, masks=masks, **terms)

    def widened(self, x: Any) -> np.ndarray:
        return np.asarray(x).astype(np.float64 if self.precision is None else np.float32)

    @property
    def sink(self) -> np.ndarray:
        """Each head's, to broadcast over its rows: -inf where there is none."""
        return self.widened(-np.inf if self.sinks is None else self.sinks).reshape(-1, 1, 1)

    def strips(self) -> Iterator["Strip"]:
        batch, heads, queries, dim = self.q.shape
        per_head = min(max(SCORES_AT_ONCE // max(batch * heads, 1), FEWEST_ROWS), SCORES_OF_A_HEAD)
        shallowest = max(min(queries, FEWEST_ROWS), dim * self.k.shape[1] // max(heads, 1), 1)
        width = max(1, min(self.k.shape[2], per_head // shallowest))
        height = max(1, per_head // max(width, dim))
        for start in range(0, queries, height):
            yield Strip(self, slice(start, min(start + height, queries)), width)


@dataclass
class Block:
    """The scores of some queries against some keys."""

    scores: Scores
    rows: slice
    columns: slice

    @cached_property
    def keep(self) -> np.ndarray:
        sizes = self.scores.q.shape[2], self.scores.k.shape[2]
        return visible(*sizes, rows=self.rows, columns=self.columns, **self.scores.masks)

    @cached_property
    def q(self) -> np.ndarray:
        return self.scores.widened(self.scores.q[:, :, self.rows])

    @cached_property
    def k(self) -> np.ndarray:
        return self.scores.widened(self.scores.k[:, :, self.columns])

    @cached_property
    def scaled(self) -> np.ndarray:
        products = grouped_matmul(self.q, self.k.swapaxes(2, 3))
        return rounded(products * float(self.scores.scale), self.scores.precision)

    @cached_property
    def capped(self) -> np.ndarray:
        cap = self.scores.softcap
        return self.scaled if cap is None else float(cap) * np.tanh(self.scaled / float(cap))

    @cached_property
    def logits(self) -> np.ndarray:
        """What softmax is given: scaled, capped, biased, and -inf where a key is hidden."""
        logits, bias = self.capped, self.scores.bias
        if bias is not None:
            logits = logits + self.scores.widened(part_of(bias, self.rows, self.columns))
        return logits if self.keep.all() else np.where(self.keep, logits, -np.inf)

    @cached_property
    def _kept(self) -> np.ndarray:
        assert self.scores.dropout
        queries, keys = range(self.scores.q.shape[2]), range(self.scores.k.shape[2])
        return self.scores.dropout.keep(queries[self.rows], keys[self.columns])

    def dropped(self, x: np.ndarray) -> np.ndarray:
        """A number for each weight, after any dropout: 0, or divided by 1 - rate."""
        return x if self.scores.dropout is None else x * self._kept * self.scores.dropout.gain

    def capped_error(self, chip_errors: bool) -> np.ndarray:
        """Of the float32 sum q . k, its scale, and tanh, whose slope is at most 1."""
        magnitudes = grouped_matmul(np.abs(self.q * self.scores.scale), abs(self.k).swapaxes(2, 3))
        error = sum_error(self.q.shape[3] + 3, magnitudes, self.scaled)
        if self.scores.softcap is not None:
            error += (function_error(chip_errors) + 2 * ROUNDOFF) * np.abs(self.capped)
        return finite(error)

    def logit_range(self, chip_errors: bool) -> tuple[np.ndarray, np.ndarray]:
        """The least and the most that each float32 logit can be.

        Rounding keeps order, so it is applied to both ends. A huge bias then swallows the score
        at both, and the range stays narrow where an error relative to the logit would not.
        """
        error = self.capped_error(chip_errors)
        return rounded(self.logits - error, np.float32), rounded(self.logits + error, np.float32)


@dataclass
class Strip:
    """Some queries against every key. Each pass over it gives the blocks with a visible key."""

    scores: Scores
    rows: slice
    width: int

    def __iter__(self) -> Iterator[Block]:
        keys = self.scores.k.shape[2]
        starts = range(0, keys, self.width)
        blocks = (Block(self.scores, self.rows, slice(at, at + self.width)) for at in starts)
        if keys == self.width:
            return iter([self._whole])
        return (block for block in blocks if block.keep.any())

    @cached_property
    def _whole(self) -> Block:
        return Block(self.scores, self.rows, ALL)

    def zeros(self, columns: int = 1) -> np.ndarray:
        """Some numbers for each row."""
        shape = (*self.scores.q.shape[:2], self.rows.stop - self.rows.start, columns)
        return self.scores.widened(np.zeros(shape))

    @cached_property
    def max_and_sum(self) -> tuple[np.ndarray, np.ndarray]:
        """Each row's largest logit or sink, or 0 if it has none, and its sum of exp below that."""
        row_max = self.zeros() + self.scores.sink
        row_sum = np.exp(row_max - _unless_empty(row_max))
        for block in self:
            previous, row_max = row_max, np.maximum(row_max, block.logits.max(-1, keepdims=True))
            shift = _unless_empty(row_max)
            row_sum = row_sum * np.exp(previous - shift) + row_sums(np.exp(block.logits - shift))
        return _unless_empty(row_max), row_sum

    @property
    def lse(self) -> np.ndarray:
        row_max, row_sum = self.max_and_sum
        return row_max + np.log(row_sum)

    def weights(self, logits: np.ndarray) -> np.ndarray:
        """The share of its row that each logit has. In a row with no key that is 0."""
        row_max, row_sum = self.max_and_sum
        return np.exp(logits - row_max) / np.where(row_sum == 0, 1, row_sum)


def row_sums(x: np.ndarray) -> np.ndarray:
    return x.sum(axis=-1, keepdims=True)


def _unless_empty(row_max: np.ndarray) -> np.ndarray:
    return np.where(np.isneginf(row_max), 0, row_max)
