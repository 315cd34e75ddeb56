"""The arguments of `nk.matmul`, checked and brought to one form."""

import numbers
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from nki_kernels import checks
from nki_kernels.arrays import Array, Spec, with_rank
from nki_kernels.chips import Chip
from nki_kernels.ops.matmul.plan import MatmulPlan
from nki_kernels.ops.matmul.weights import check_weight, format_of
from nki_kernels.ops.rows.activation_backward import ACTIVATIONS

FLOAT8S = ("float8_e4m3", "float8_e4m3fn", "float8_e5m2")
OPERAND_DTYPES = (*checks.FLOATS, *FLOAT8S, "int8")
COMPUTE_DTYPES = ("bfloat16", "float16", "tfloat32", "float32")
TERMS = ("scale", "bias", "residual")
TERM_DTYPES = (*checks.FLOATS, "int32", "int16", "int8", "uint16", "uint8")
NARROWED = {"float64": "float32", "int64": "int32"}
"""numpy's default dtypes, which the chip lacks. Small terms are narrowed, as a number is."""


def check_matmul(
    chip: Chip, given: Mapping[str, Any]
) -> tuple[dict[str, Any], str, MatmulPlan, tuple[int, ...]]:
    """The arguments, the result's dtype, the pins, and the shape in which the caller gets it.

    Every array gets the same rank, of at least 2. `scale` is an array, a number or None.
    """
    a, b = checks.array("a", given["a"], OPERAND_DTYPES), given["b"]
    b = check_weight("b", b, a, "a") if format_of(b) else checks.array("b", b, OPERAND_DTYPES)
    dtypes = a.dtype.name, (a if format_of(b) else b).dtype.name
    transpose_a = checks.flag("transpose_a", given.get("transpose_a", False)) and a.ndim > 1
    transpose_b = checks.flag("transpose_b", given.get("transpose_b", False)) and b.ndim > 1
    compute_dtype = _compute_dtype(*dtypes, given.get("compute_dtype"))
    _check_pair(chip, *dtypes, compute_dtype)
    full_shape = _full_shape(a, b, transpose_a, transpose_b)
    # As in numpy, a vector is a matrix of one row or column, and the result drops that axis.
    kept = [True] * (len(full_shape) - 2) + [a.ndim > 1, b.ndim > 1]
    shape = tuple(size for size, keep in zip(full_shape, kept, strict=True) if keep)
    epilogue = _epilogue(given, shape, kept)
    arguments = epilogue | {
        "a": with_rank(a, len(kept)),
        "b": with_rank(b if b.ndim > 1 else b.reshape(b.shape[0], 1), len(kept)),
        "transpose_a": transpose_a,
        "transpose_b": transpose_b,
        "compute_dtype": compute_dtype,
    }
    out_dtype = _out_dtype(*dtypes, given.get("out_dtype"))
    if out_dtype == "int32":
        out_dtype = _integer_result(epilogue, is_asked_for=given.get("out_dtype") is not None)
    return arguments, out_dtype, _pins(given.get("plan"), given.get("split_k")), shape


def _epilogue(given: Mapping[str, Any], shape: tuple[int, ...], kept: list[bool]) -> dict[str, Any]:
    epilogue = {name: given.get(name) for name in (*TERMS, "activation")}
    for name, value in epilogue.items():
        if value is None:
            continue
        if name == "activation":
            checks.choice(name, value, ACTIVATIONS)
        elif name == "scale" and _is_number(value):
            epilogue[name] = checks.number(name, value)
        else:
            epilogue[name] = _term(name, value, shape, kept)
    return epilogue


def _full_shape(a: Array, b: Array, transpose_a: bool, transpose_b: bool) -> tuple[int, ...]:
    for name, operand in (("a", a), ("b", b)):
        if operand.ndim == 0:
            raise ValueError(f"{name} has shape (): pass a matrix, or give a number as scale")
    m, a_depth = (1, *a.shape)[-2:][:: -1 if transpose_a else 1]
    b_depth, n = (*b.shape, 1) if b.ndim == 1 else b.shape[-2:][:: -1 if transpose_b else 1]
    shapes = f"a has shape {tuple(a.shape)} and b has shape {tuple(b.shape)}"
    if a_depth != b_depth:
        raise ValueError(
            f"{shapes}, so K is {a_depth} in a but {b_depth} in b: make them equal, or set "
            "transpose_a if a is stored (K, M) and transpose_b if b is stored (N, K)"
        )
    try:
        return (*np.broadcast_shapes(a.shape[:-2], b.shape[:-2]), m, n)
    except ValueError:
        raise ValueError(
            f"{shapes}, whose leading dimensions don't broadcast: make each pair equal or one 1"
        ) from None


def _term(name: str, value: Any, shape: tuple[int, ...], kept: list[bool]) -> Array:
    """A tensor of the epilogue, which broadcasts to the result, with any dropped axis put back."""
    term = checks.array(name, value, (*TERM_DTYPES, *NARROWED))
    if name == "bias" and term.ndim == 1 and kept[-1] and term.shape not in (shape[-1:], (1,)):
        raise ValueError(
            f"bias has shape {tuple(term.shape)} but the result has {shape[-1]} columns: "
            f"pass shape ({shape[-1]},)"
        )
    checks.broadcastable(name, term, shape)
    sizes = iter(with_rank(term, len(shape)).shape)
    full = term.reshape([next(sizes) if keep else 1 for keep in kept])
    if 1 in full.shape[-2:]:
        return _narrowed(name, full) if full.dtype.name in NARROWED else full
    if name == "scale":
        m, n = full.shape[-2:]
        raise ValueError(
            f"scale has shape {tuple(term.shape)}, a value for every element: "
            f"pass one for each row, ({m}, 1), or for each column, (1, {n})"
        )
    return checks.array(name, full, TERM_DTYPES)


def _narrowed(name: str, term: Array) -> Array:
    dtype = NARROWED[term.dtype.name]
    if not isinstance(term, np.ndarray):
        return Spec(term.shape, dtype)
    with np.errstate(all="ignore"):
        narrow = term.astype(dtype)
    lost = narrow != term if _holds_integers(term) else np.isinf(narrow) & np.isfinite(term)
    if lost.any():
        raise ValueError(f"{name} holds {term[lost][0]}: pass values that fit {dtype}")
    return narrow


def _is_number(value: Any) -> bool:
    is_scalar = isinstance(value, np.ndarray) and value.ndim == 0
    return is_scalar or isinstance(value, numbers.Number | str | np.generic)


def _holds_integers(array: Array) -> bool:
    return array.dtype.kind in "iu"


def _compute_dtype(a: str, b: str, value: Any) -> str | None:
    """What float32 operands are cast to, or None if there is nothing to cast."""
    if value is None:
        return None
    name = checks.dtype_name("compute_dtype", value, COMPUTE_DTYPES)
    if "float32" in (a, b):
        return None if name == "float32" else name
    if name not in (a, b):
        raise TypeError(
            f"compute_dtype={name!r} casts float32 inputs, but a is {a} and b is {b}: leave it out"
        )
    return None


def _check_pair(chip: Chip, a: str, b: str, compute_dtype: str | None) -> None:
    """The tensor engine multiplies any two floats of 16 bits or fewer, with a few exceptions."""
    for name, dtype in (("a", a), ("b", b)):
        if dtype == "float8_e4m3fn" and chip.generation < 4:
            raise TypeError(
                f"{name} has dtype float8_e4m3fn, which {chip.name} lacks: "
                "convert it to float8_e4m3 (at most 240) or bfloat16, or target trn3"
            )
    wide = "float32" in (a, b) and compute_dtype in (None, "tfloat32")
    if a != b and (wide or "int8" in (a, b) or {a, b} == {"float8_e4m3", "float8_e4m3fn"}):
        cast = (
            ", or set compute_dtype to bfloat16 or float16" if wide and "int8" not in (a, b) else ""
        )
        raise TypeError(
            f"a has dtype {a} and b has {b}, which the chip can't multiply: "
            f"convert them to one dtype with .astype(){cast}"
        )


def _out_dtype(a: str, b: str, value: Any) -> str:
    if value is not None:
        integers = ("int32",) if a == "int8" else ()
        return checks.dtype_name("out_dtype", value, (*checks.FLOATS, *integers))
    if a == "int8":
        return "int32"
    wide = {a, b}.difference(FLOAT8S) or {"bfloat16"}
    return wide.pop() if len(wide) == 1 else "float32"


def _integer_result(epilogue: dict[str, Any], is_asked_for: bool) -> str:
    """int32 if the epilogue keeps sums exact, and otherwise float32."""
    scale, activation = epilogue["scale"], epilogue["activation"]
    causes = {
        # The default dtype must not depend on a value, so there even a scale of 1 counts.
        "scale": scale is not None and not (is_asked_for and _is_number(scale) and scale == 1),
        f"activation={activation!r}": activation not in (None, "relu"),
    }
    for name in ("bias", "residual"):
        causes[f"a float {name}"] = epilogue[name] is not None and not _holds_integers(
            epilogue[name]
        )
    cause = next((cause for cause, present in causes.items() if present), None)
    if cause and is_asked_for:
        raise TypeError(
            f"{cause} gives fractions, which out_dtype='int32' can't hold: "
            f"leave it out, or set it to {checks.one_of(checks.FLOATS)}"
        )
    return "float32" if cause else "int32"


def _pins(plan: Any, split_k: Any) -> MatmulPlan:
    pins = checks.plan(plan, MatmulPlan)
    if split_k is None:
        return pins
    split_k = checks.integer("split_k", split_k)
    if pins.split_k not in (None, split_k):
        raise ValueError(f"split_k={split_k} contradicts plan={pins}: give it in one place")
    return replace(pins, split_k=split_k)
