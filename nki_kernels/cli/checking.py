"""Comparing an op's results with its float64 reference, element by element."""

import dataclasses
import importlib
import inspect
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from nki_kernels.runtime.settings import current
from nki_kernels.sim.inexact import chip_errors_chosen

PIECE_ELEMENTS = 1 << 22
"""A large problem is checked in pieces with about this many results, to bound time and memory."""

_COMPARED_AT_ONCE = 1 << 16
_SPEED_ONLY = ("plan", "mesh", "split_k", "splits")


@dataclass(frozen=True)
class Agreement:
    """How close one result is to the reference."""

    elements: int = 0
    wrong: int = 0
    max_error: float = 0.0
    tolerance_used: float = 0.0
    """The largest share of its tolerance that any element's error takes."""

    def __add__(self, other: "Agreement") -> "Agreement":
        return Agreement(
            self.elements + other.elements,
            self.wrong + other.wrong,
            max(self.max_error, other.max_error),
            max(self.tolerance_used, other.tolerance_used),
        )

    def __str__(self) -> str:
        error = f"largest error {self.max_error:.3g}"
        if self.wrong:
            return f"MISMATCH in {self.wrong:,} of {self.elements:,} elements, {error}"
        return f"matches the reference: {error}, within {self.tolerance_used:.0%} of the tolerance"

    def to_dict(self) -> dict[str, Any]:
        return {"ok": not self.wrong} | dataclasses.asdict(self)


def compare(got: np.ndarray, expected: np.ndarray, tolerance: Any) -> Agreement:
    """A NaN or an infinity is right only where the reference has the same, or has overflowed."""
    if got.shape != np.shape(expected):
        raise RuntimeError(f"a result has shape {got.shape}, and should have {np.shape(expected)}")
    limits = np.iinfo if got.dtype.kind in "iu" else ml_dtypes.finfo
    runs: Any = np.nditer(
        (got, expected, np.broadcast_to(tolerance, got.shape)),
        ("external_loop", "buffered", "zerosize_ok"),
        op_dtypes=(np.float64,) * 3,
        casting="unsafe",
        buffersize=min(got.size, _COMPARED_AT_ONCE),
    )
    largest = float(limits(got.dtype).max)
    return sum((_compare_run(*run, largest=largest) for run in runs), Agreement())


def _compare_run(
    got: np.ndarray, expected: np.ndarray, tolerance: np.ndarray, *, largest: float
) -> Agreement:
    with np.errstate(all="ignore"):
        same = (got == expected) | (np.isnan(got) & np.isnan(expected))
        same |= np.isinf(tolerance) & np.isfinite(expected) & (got == expected * np.inf)
        # An infinite tolerance lets a result overflow, and not be just any number.
        tolerance = np.where(np.abs(expected) > largest, np.abs(expected) / 2, tolerance)
        error = np.where(same, 0.0, np.abs(got - expected))
        error = np.where(np.isnan(error), np.inf, error)
        used = np.where(same, 0.0, error / tolerance)
        used = np.where(np.isnan(used), np.inf, used)
    return Agreement(got.size, int(np.sum(used > 1)), float(error.max()), float(used.max()))


def check(
    op: str,
    arguments: dict[str, Any],
    results: Sequence[np.ndarray],
    advance: Callable[[float], None] = lambda share: None,
) -> list[Agreement]:
    """Check what the named op gave for `arguments`. `advance` is told each share done."""
    arguments = {name: value for name, value in arguments.items() if name not in _SPEED_ONLY}
    agreements = [Agreement()] * len(results)
    for share, part, parts in _pieces(op, arguments, results):
        found = _check_piece(op, part, parts)
        agreements = [total + each for total, each in zip(agreements, found, strict=True)]
        advance(share)
    return agreements


def _check_piece(
    op: str, arguments: dict[str, Any], results: Sequence[np.ndarray]
) -> list[Agreement]:
    """Where our simulator computes exactly what a chip approximates, the bounds are tighter."""
    module = importlib.import_module(f"nki_kernels_reference.{op}")
    expected, tolerance = getattr(module, op)(**arguments), getattr(module, f"{op}_tolerance")
    known = {"expected": expected} if "expected" in inspect.signature(tolerance).parameters else {}
    chip_errors = current().mode != "simulator" or chip_errors_chosen()
    allowed = tolerance(**arguments, **known, chip_errors=chip_errors)
    triples = zip(results, as_results(expected), as_results(allowed), strict=True)
    return [compare(*triple) for triple in triples]


def as_results(returned: Any) -> tuple[Any, ...]:
    """What an op or a reference returns, as a tuple without the gradients that it has none of."""
    several = returned if isinstance(returned, tuple) else (returned,)
    return tuple(result for result in several if result is not None)


@dataclass(frozen=True)
class _Cut:
    """An axis of the results along which a problem falls into `units` independent ones."""

    axis: int = 0
    units: int = 1
    input_axes: dict[str, int] = dataclasses.field(default_factory=dict)
    """The same axis in each input that may have it, counted from the end."""
    weight: int = 1
    """Intermediate values for each element of the result."""


def _pieces(
    op: str, arguments: dict[str, Any], results: Sequence[np.ndarray]
) -> Iterator[tuple[float, dict[str, Any], list[np.ndarray]]]:
    cut = _CUTS[op](arguments, results[0].shape) if op in _CUTS and results[0].size else _Cut()
    count = min(cut.units, math.ceil(results[0].size * cut.weight / PIECE_ELEMENTS))
    if count <= 1:
        yield 1.0, arguments, list(results)
        return
    for index in range(count):
        span = (index * cut.units // count, (index + 1) * cut.units // count, cut.units)
        sliced = {
            name: _slice(arguments[name], axis, *span)
            for name, axis in cut.input_axes.items()
            if np.ndim(arguments.get(name, 0)) >= -axis and arguments[name].shape[axis] > 1
        }
        yield 1 / count, arguments | sliced, [_slice(result, cut.axis, *span) for result in results]


def _slice(array: np.ndarray, axis: int, start: int, stop: int, units: int) -> np.ndarray:
    each = array.shape[axis] // units
    return array[(slice(None),) * (axis % array.ndim) + (slice(start * each, stop * each),)]


def _cut_matmul(arguments: dict[str, Any], shape: tuple[int, ...]) -> _Cut:
    if min(arguments["a"].ndim, arguments["b"].ndim) < 2:
        return _Cut()
    axis = int(np.argmax(shape)) - len(shape)
    operands = {"a": axis, "b": axis}
    if axis == -2:
        operands = {"a": -1 if arguments.get("transpose_a") else -2}
    elif axis == -1:
        operands = {"b": -2 if arguments.get("transpose_b") else -1}
    return _Cut(axis, shape[axis], operands | dict.fromkeys(("scale", "bias", "residual"), axis))


def _cut_attention(arguments: dict[str, Any], shape: tuple[int, ...]) -> _Cut:
    batch, kv_heads, keys, _ = arguments["k"].shape
    if isinstance(arguments.get("segment_ids"), tuple):
        return _Cut()
    weight = max(1, keys // shape[3])
    arrays = ("q", "k", "v", "bias", "mask")
    if batch >= kv_heads:
        return _Cut(0, batch, dict.fromkeys(arrays, -4) | {"segment_ids": -2}, weight)
    return _Cut(1, kv_heads, dict.fromkeys(arrays, -3) | {"sinks": -1}, weight)


def _cut_rows(name: str) -> Callable[[dict[str, Any], tuple[int, ...]], _Cut]:
    return lambda _, shape: _Cut(-2, shape[-2], {name: -2}) if len(shape) > 1 else _Cut()


_CUTS = {
    "matmul": _cut_matmul,
    "attention": _cut_attention,
    "softmax": _cut_rows("x"),
    "matmul_chain": _cut_rows("a"),
}
