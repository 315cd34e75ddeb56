"""A mixture of experts in float64, and the error allowed around it."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from .gating import Gating, product_error
from .quantized import scaling_error, values
from .rounding import as_dtype, overflowed, rounding_error, sum_error, with_rounding

AT_ONCE = 2**20
"""Elements of an expert's middle, whose rows are taken some at a time."""


@dataclass(frozen=True)
class Estimate:
    """Exact values, and how far from them a kernel's may be."""

    value: np.ndarray
    error: np.ndarray

    @classmethod
    def exactly(cls, value: Any) -> "Estimate":
        return cls(np.asarray(value, np.float64), np.zeros(np.shape(value)))

    @property
    def transposed(self) -> "Estimate":
        return Estimate(self.value.T, self.error.T)

    def __getitem__(self, index: Any) -> "Estimate":
        return Estimate(self.value[index], self.error[index])

    def __mul__(self, other: "Estimate") -> "Estimate":
        error = product_error(self.value, self.error, other.value, other.error)
        return Estimate(self.value * other.value, error)

    def times(self, other: "Estimate", bias: Any = 0.0) -> "Estimate":
        """The matrix product, summed in float32."""
        own_most, other_most = (np.abs(x.value) + x.error for x in (self, other))
        value = self.value @ other.value + bias
        carried = self.error @ other_most + np.abs(self.value) @ other.error
        magnitudes = own_most @ other_most + np.abs(bias)
        return Estimate(value, carried + sum_error(len(other.value) + 2, magnitudes, value))

    def rounded(self, dtype: Any) -> "Estimate":
        """What is kept in `dtype`, and is infinite past its range."""
        off = rounding_error(np.abs(self.value) + self.error, dtype)
        return Estimate(overflowed(self.value, dtype), self.error + off)

    def as_term(self, dtype: Any) -> "Estimate":
        """An expert's term of a result in `dtype`. Those of float16 are kept in float32."""
        return self.rounded("float32" if as_dtype(dtype) == np.float16 else dtype)

    def bound(self, dtype: Any) -> np.ndarray:
        """For a result. One whose terms may have overflowed has no bound."""
        return with_rounding(
            np.nan_to_num(self.error, nan=np.inf, posinf=np.inf), self.value, dtype
        )


class Sums:
    """For each token, a float32 sum of up to so many terms."""

    def __init__(self, start: np.ndarray, terms: int) -> None:
        self.value, self.magnitude, self.terms = start.copy(), np.abs(start), terms
        self.error = np.zeros(start.shape)

    def add(self, tokens: np.ndarray, rows: Estimate) -> None:
        np.add.at(self.value, tokens, rows.value)
        np.add.at(self.error, tokens, rows.error)
        np.add.at(self.magnitude, tokens, np.abs(rows.value) + rows.error)

    @property
    def total(self) -> Estimate:
        return Estimate(self.value, self.error + sum_error(self.terms, self.magnitude, self.value))


@dataclass(frozen=True)
class Layer:
    """The experts as they are stored, with the arguments of `moe` that say how."""

    w_gate_up: Any
    w_down: Any
    gate_up_bias: Any = None
    down_bias: Any = None
    transposed: bool = False
    interleaved: bool = False
    held_ids: Any = None
    activation: str = "silu"
    limit: float | None = None
    alpha: float = 1.0
    up_offset: float = 0.0

    @property
    def gating(self) -> Gating:
        return Gating(self.activation, self.limit, self.alpha, self.up_offset)

    @property
    def sizes(self) -> tuple[int, int]:
        """Hidden and inner."""
        return self.w_down.shape[1:][:: -1 if self.transposed else 1]

    @property
    def halves(self) -> tuple[slice, slice]:
        inner = self.sizes[1]
        return np.s_[0::2, 1::2] if self.interleaved else np.s_[:inner, inner:]

    def choosers(self, ids: Any) -> Iterator[tuple[int, tuple[np.ndarray, ...]]]:
        """Each expert in use, with the tokens and the slots that choose it."""
        held = range(self.w_down.shape[0]) if self.held_ids is None else self.held_ids
        for expert, number in enumerate(held):
            if (chosen := np.asarray(ids) == int(number)).any():
                yield expert, np.nonzero(chosen)

    def matrices(self, expert: int, backward: bool = False) -> list[Estimate]:
        """As (hidden, 2 x inner) and (inner, hidden)."""
        hidden, inner = self.sizes
        shapes = [(2 * inner, hidden), (hidden, inner)]
        found = []
        for weight, shape in zip((self.w_gate_up, self.w_down), shapes, strict=True):
            exact = np.asarray(values(weight[expert]), np.float64)
            exact = exact.reshape(shape[::-1]) if self.transposed else exact.reshape(shape).T
            found.append(
                Estimate(exact, scaling_error(weight, backward != self.transposed) * np.abs(exact))
            )
        return found

    def biases(self, expert: int) -> list[np.ndarray]:
        sizes = 2 * self.sizes[1], self.sizes[0]
        return [
            np.zeros(size) if bias is None else np.asarray(bias[expert], np.float64).reshape(size)
            for bias, size in zip((self.gate_up_bias, self.down_bias), sizes, strict=True)
        ]

    def gated(self, gate: Estimate, up: Estimate, chip_errors: bool) -> Estimate:
        error = self.gating.error(gate.value, gate.error, up.value, up.error, chip_errors)
        return Estimate(self.gating(gate.value, up.value), error)


def moe(x: Any, *operands: Any, out_dtype: Any = None, save: bool = False, **options: Any) -> Any:
    """It takes the arguments of `nk.moe`, and rounds nothing. The middle may overflow."""
    exact = [each.value for each in _estimates(x, *operands, save=save, **options)]
    return tuple(exact) if save else exact[0]


def moe_tolerance(
    x: Any,
    *operands: Any,
    out_dtype: Any = None,
    save: bool = False,
    chip_errors: bool = True,
    **options: Any,
) -> Any:
    """The middle is rounded to x's dtype, and each expert's term and their sum to the result's."""
    dtype = x.dtype if out_dtype is None else out_dtype
    options |= {"save": save, "dtype": dtype, "chip_errors": chip_errors}
    out, *saved = _estimates(x, *operands, **options)
    return (
        (out.bound(dtype), *(each.bound(x.dtype) for each in saved)) if save else out.bound(dtype)
    )


@np.errstate(all="ignore")
def _estimates(
    x: Any,
    w_gate_up: Any,
    w_down: Any,
    expert_ids: Any,
    expert_weights: Any,
    *,
    residual: Any = None,
    mesh: Any = None,
    save: bool = False,
    dtype: Any = "float32",
    chip_errors: bool = False,
    **options: Any,
) -> list[Estimate]:
    layer, ids = Layer(w_gate_up, w_down, **options), np.asarray(expert_ids)
    start = np.zeros(x.shape) if residual is None else np.asarray(residual, np.float64)
    out, weights = Sums(start, ids.shape[1] + 2), Estimate.exactly(expert_weights)
    saved = [Estimate.exactly(np.zeros((*ids.shape, layer.sizes[1]))) for _ in range(2 * save)]
    step = max(AT_ONCE // max(*layer.sizes, 1), 16)
    for expert, (tokens, slots) in layer.choosers(ids):
        (gate_up, down), biases = layer.matrices(expert), layer.biases(expert)
        for first in range(0, len(tokens), step):
            pairs = tokens[first : first + step], slots[first : first + step]
            both = Estimate.exactly(x[pairs[0]]).times(gate_up, biases[0])
            gate, up = (both[:, half] for half in layer.halves)
            middle = layer.gated(gate, up, chip_errors).rounded(x.dtype)
            term = middle.times(down, biases[1]).as_term(dtype)
            out.add(pairs[0], term * weights[pairs][:, None])
            for whole, rows in zip(saved, (gate, up), strict=False):
                whole.value[pairs], whole.error[pairs] = rows.value, rows.error
    return [out.total, *saved]
