"""Comparing an op's results with its float64 reference, element by element."""

import dataclasses
import importlib
import inspect
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import ml_dtypes
import numpy as np

from nki_kernels.core.axes import dimension_of, followed
from nki_kernels.core.op import Op
from nki_kernels.core.partition import split
from nki_kernels.ops.attention.cache import CACHES
from nki_kernels.ops.registry import OPS
from nki_kernels.runtime.settings import current
from nki_kernels.sim.inexact import chip_errors_chosen

ALL = slice(None)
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
        may_overflow = np.isinf(tolerance) & (np.abs(expected) > largest / 2)
        tolerance = np.where(may_overflow, np.abs(expected) / 2, tolerance)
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
    piece_elements: int = 1 << 22,
) -> list[Agreement]:
    """Check what the named op gave for `arguments`. `advance` is told each share done.

    A large problem is checked in pieces of about so many results, to bound time and memory.
    """
    arguments = {name: value for name, value in arguments.items() if name not in _SPEED_ONLY}
    agreements = [Agreement()] * len(results)
    for share, part, parts in _pieces(OPS[op], arguments, results, piece_elements):
        found = _check_piece(op, part, parts)
        agreements = [total + each for total, each in zip(agreements, found, strict=True)]
        advance(share)
    return agreements


def check_caches(
    before: dict[str, Any], after: dict[str, Any], results: Sequence[np.ndarray]
) -> list[Agreement]:
    """`qkv_projection` doesn't return its caches, which must hold the k and v that it does."""
    is_nhd = before.get("out_layout") == "NHD"
    k, v = (x.swapaxes(1, 2) if is_nhd else x for x in results[1:3])
    shared = before.keys() & inspect.signature(formula("append_kv")).parameters.keys()
    arguments = {name: before[name] for name in shared} | {"k": k, "v": v}
    return check("append_kv", arguments, [after[name] for name in CACHES])


def _check_piece(
    op: str, arguments: dict[str, Any], results: Sequence[np.ndarray]
) -> list[Agreement]:
    """Where our simulator computes exactly what a chip approximates, the bounds are tighter."""
    expected, tolerance = formula(op)(**arguments), formula(op, "_tolerance")
    known = {"expected": expected} if "expected" in inspect.signature(tolerance).parameters else {}
    chip_errors = current().mode != "simulator" or chip_errors_chosen()
    allowed = tolerance(**arguments, **known, chip_errors=chip_errors)
    triples = zip(results, as_results(expected), as_results(allowed), strict=True)
    return [compare(*triple) for triple in triples]


def formula(op: str, suffix: str = "") -> Callable[..., Any]:
    return getattr(importlib.import_module(f"nki_kernels_reference.{op}"), op + suffix)


def as_results(returned: Any) -> tuple[Any, ...]:
    """What an op or a reference returns, as a tuple without the gradients that it has none of."""
    several = returned if isinstance(returned, tuple) else (returned,)
    return tuple(result for result in several if result is not None)


def _pieces(
    op: Op, arguments: dict[str, Any], results: Sequence[np.ndarray], piece_elements: int
) -> Iterator[tuple[float, dict[str, Any], list[np.ndarray]]]:
    """Shares of a problem along its longest axis whose parts are problems of their own."""
    count = math.ceil(sum(result.size for result in results) / piece_elements)
    units, names, result_axes = _independent(op, arguments, results) if count > 1 else (1, (), [])
    if (count := min(count, units)) <= 1:
        yield 1.0, arguments, list(results)
        return
    operand_axes = op.axes_of(arguments)

    def cut(array: np.ndarray, axes: Sequence[str | None], span: range) -> np.ndarray:
        index = [
            slice(span.start * size // units, span.stop * size // units) if axis in names else ALL
            for axis, size in zip(axes, array.shape, strict=True)
        ]
        return array[tuple(index)]

    for span in split(range(units), count):
        part = {name: cut(arguments[name], axes, span) for name, axes in operand_axes.items()}
        made = [cut(result, axes, span) for result, axes in zip(results, result_axes, strict=True)]
        yield 1 / count, arguments | part, made


def _independent(
    op: Op, arguments: dict[str, Any], results: Sequence[np.ndarray]
) -> tuple[int, Collection[str], list[tuple[str | None, ...]]]:
    """How many parts that axis has at most, its names, and the axes of the results."""
    wanted = op.wanted(arguments)[: len(results)]
    are_arrays = not any(
        isinstance(arguments.get(name), list | tuple | Integral) for name in op.operands(arguments)
    )
    if not are_arrays or [op.shape_of(name, arguments) for name in wanted] != [
        x.shape for x in results
    ]:
        return 1, (), []
    sizes, names = op.sizes_of(arguments), op.results(arguments)
    axes = [followed(x.shape, names[name]) for name, x in zip(wanted, results, strict=True)]
    found: list[tuple[int, Collection[str]]] = [(1, ())]
    for axis in sizes.keys() - set(op.positions.axes if op.positions else ()):
        counter = op.groups.get(axis, axis)
        if dimension_of(axis) in op.mesh and all({axis, counter} & set(each) for each in axes):
            found.append((sizes[counter], (axis, counter)))
    return *max(found), axes
