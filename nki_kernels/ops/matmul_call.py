"""The arguments of `nk.matmul`, checked and brought to one form."""

import numbers
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from nki_kernels.arrays import Array, Spec
from nki_kernels.chips import Chip
from nki_kernels.ops import checks
from nki_kernels.plan.activations import ACTIVATIONS
from nki_kernels.plan.matmul import MatmulPlan
from nki_kernels.plan.matmul_problem import MatmulProblem, Term

FLOAT8S = ("float8_e4m3", "float8_e4m3fn", "float8_e5m2")
OPERAND_DTYPES = (*checks.FLOATS, *FLOAT8S, "int8")
COMPUTE_DTYPES = ("bfloat16", "float16", "tfloat32", "float32")
TERMS = ("scale", "bias", "residual")
TERM_DTYPES = (*checks.FLOATS, "int32", "int16", "int8", "uint16", "uint8")
NARROWED = {"float64": "float32", "int64": "int32"}
"""numpy's default dtypes, which the chip lacks. Small terms are narrowed, as a number is."""


@dataclass(frozen=True)
class MatmulCall:
    """Every array has the same rank, of at least 3, and the leading dimensions broadcast."""

    a: Array
    b: Array
    transpose_a: bool
    transpose_b: bool
    factor: float
    """The scale if that is a number, and otherwise 1."""
    scale: Array | None
    bias: Array | None
    activation: str | None
    residual: Array | None
    out_dtype: str
    compute_dtype: str | None
    pins: MatmulPlan

    @property
    def arrays(self) -> dict[str, Array]:
        named = {name: getattr(self, name) for name in ("a", "b", *TERMS)}
        return {name: array for name, array in named.items() if array is not None}

    @property
    def shape(self) -> tuple[int, ...]:
        """Of the result."""
        batch = np.broadcast_shapes(self.a.shape[:-2], self.b.shape[:-2])
        m = self.a.shape[-1 if self.transpose_a else -2]
        return (*batch, m, self.b.shape[-2 if self.transpose_b else -1])

    @property
    def depth(self) -> int:
        return self.a.shape[-2 if self.transpose_a else -1]

    @property
    def epilogue(self) -> dict[str, Any]:
        """As keywords of `nk.matmul`."""
        number = None if self.factor == 1 else self.factor
        scale = number if self.scale is None else self.scale
        names = ("bias", "activation", "residual", "out_dtype")
        return {"scale": scale} | {name: getattr(self, name) for name in names}

    def problem(self) -> MatmulProblem:
        def described(term: Array | None) -> Term | None:
            if term is None:
                return None
            *batch, rows, columns = term.shape
            per: Any = "row" if columns == 1 else "column" if rows == 1 else "element"
            return Term(per, "int32" if _is_integer(term) else term.dtype.name, max(batch) > 1)

        return MatmulProblem(
            m=self.shape[-2],
            k=self.depth,
            n=self.shape[-1],
            a_dtype=self.a.dtype.name,
            b_dtype=self.b.dtype.name,
            out_dtype=self.out_dtype,
            compute_dtype=self.compute_dtype,
            transpose_a=self.transpose_a,
            transpose_b=self.transpose_b,
            a_batch=tuple(self.a.shape[:-2]),
            b_batch=tuple(self.b.shape[:-2]),
            scale=described(self.scale) or (None if self.factor == 1 else "number"),
            bias=described(self.bias),
            activation=self.activation,
            residual=described(self.residual),
        )


def checked_call(
    chip: Chip,
    a: Any,
    b: Any,
    *,
    transpose_a: Any = False,
    transpose_b: Any = False,
    scale: Any = None,
    bias: Any = None,
    activation: Any = None,
    residual: Any = None,
    out_dtype: Any = None,
    compute_dtype: Any = None,
    split_k: Any = None,
    plan: Any = None,
) -> tuple[MatmulCall, tuple[int, ...]]:
    """The call, and the shape in which the caller gets its result."""
    a, b = checks.array("a", a, OPERAND_DTYPES), checks.array("b", b, OPERAND_DTYPES)
    transpose_a = checks.flag("transpose_a", transpose_a) and a.ndim > 1
    transpose_b = checks.flag("transpose_b", transpose_b) and b.ndim > 1
    compute_dtype = _compute_dtype(a.dtype.name, b.dtype.name, compute_dtype)
    _check_pair(chip, a.dtype.name, b.dtype.name, compute_dtype)
    full_shape = _full_shape(a, b, transpose_a, transpose_b)
    # As in numpy, a vector is a matrix of one row or column, and the result drops that axis.
    kept = [True] * (len(full_shape) - 2) + [a.ndim > 1, b.ndim > 1]
    shape = tuple(size for size, keep in zip(full_shape, kept, strict=True) if keep)

    is_number = isinstance(scale, numbers.Number | str | np.generic) or (
        isinstance(scale, np.ndarray) and scale.ndim == 0
    )
    terms = {"scale": None if is_number else scale, "bias": bias, "residual": residual}
    rank = max(3, len(full_shape))
    for name, term in terms.items():
        if term is not None:
            terms[name] = _with_rank(_term(name, term, shape, kept), rank)
    call = MatmulCall(
        a=_with_rank(a, rank),
        b=_with_rank(b if b.ndim > 1 else b.reshape(b.shape[0], 1), rank),
        transpose_a=transpose_a,
        transpose_b=transpose_b,
        factor=checks.number("scale", scale) if is_number else 1.0,
        activation=None
        if activation is None
        else checks.choice("activation", activation, ACTIVATIONS),
        out_dtype=_out_dtype(a.dtype.name, b.dtype.name, out_dtype),
        compute_dtype=compute_dtype,
        pins=_pins(plan, split_k),
        **terms,
    )
    # The default dtype must not depend on a value, so there even a scale of 1 counts.
    scaled = scale is not None and (out_dtype is None or not is_number or call.factor != 1)
    if call.out_dtype == "int32" and (cause := _cause_of_fractions(call, scaled)):
        if out_dtype is not None:
            raise TypeError(
                f"{cause} gives fractions, which out_dtype='int32' can't hold: "
                f"leave it out, or set it to {checks.one_of(checks.FLOATS)}"
            )
        call = replace(call, out_dtype="float32")
    return call, shape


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
    if name == "bias" and term.ndim == 1 and kept[-1] and term.shape != shape[-1:]:
        raise ValueError(
            f"bias has shape {tuple(term.shape)} but the result has {shape[-1]} columns: "
            f"pass shape ({shape[-1]},)"
        )
    checks.broadcastable(name, term, shape)
    sizes = iter(_with_rank(term, len(shape)).shape)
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
    lost = narrow != term if _is_integer(term) else np.isinf(narrow) & np.isfinite(term)
    if lost.any():
        raise ValueError(f"{name} holds {term[lost][0]}: pass values that fit {dtype}")
    return narrow


def _is_integer(array: Array) -> bool:
    return array.dtype.kind in "iu"


def _with_rank(array: Array, rank: int) -> Array:
    return array.reshape((1,) * (rank - array.ndim) + tuple(array.shape))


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


def _cause_of_fractions(call: MatmulCall, scaled: bool) -> str | None:
    """The part of the epilogue, if any, that an exact int32 result can't go through."""
    causes = {
        "scale": scaled,
        f"activation={call.activation!r}": call.activation not in (None, "relu"),
        "a float bias": call.bias is not None and not _is_integer(call.bias),
        "a float residual": call.residual is not None and not _is_integer(call.residual),
    }
    return next((cause for cause, present in causes.items() if present), None)


def _pins(plan: Any, split_k: Any) -> MatmulPlan:
    pins = checks.plan(plan, MatmulPlan)
    if split_k is None:
        return pins
    split_k = checks.integer("split_k", split_k)
    if pins.split_k not in (None, split_k):
        raise ValueError(f"split_k={split_k} contradicts plan={pins}: give it in one place")
    return replace(pins, split_k=split_k)
