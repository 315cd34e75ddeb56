"""A matmul as the planner sees it: shapes, dtypes and layouts, without values."""

import math
from dataclasses import dataclass
from typing import Any, Literal, Self, TypeAlias

from nki_kernels.arrays import Array
from nki_kernels.chips import PARTITIONS, Chip
from nki_kernels.core.costs import itemsize
from nki_kernels.core.op import Call
from nki_kernels.kernels.matmul.schedule import Format
from nki_kernels.ops.matmul.weights import format_of

PAIRED_DEPTH = 2 * PARTITIONS
INT32_DEPTH = 2**31 // 128**2
"""From this K on, a sum of int8 products can overflow int32."""


@dataclass(frozen=True)
class Term:
    """A tensor of the epilogue, and whether it has a value for each row, column or element."""

    per: Literal["row", "column", "element"]
    dtype: str
    batched: bool = False
    """Whether it differs between the matrices of the batch."""

    @classmethod
    def of(cls, term: Array) -> Self | None:
        if not hasattr(term, "shape"):
            return None
        *batch, rows, columns = term.shape
        per: Any = "row" if columns == 1 else "column" if rows == 1 else "element"
        dtype = "int32" if term.dtype.kind in "iu" else term.dtype.name
        return cls(per, dtype, math.prod(batch) > 1)


Batch: TypeAlias = tuple[int, ...]


@dataclass(frozen=True)
class MatmulProblem:
    """`a` is `a_batch` matrices of `m` x `k`, and `b` is `b_batch` matrices of `k` x `n`.

    The two batch shapes have one length, and broadcast. No size is zero.
    """

    m: int
    k: int
    n: int
    a_dtype: str = "bfloat16"
    b_dtype: str = "bfloat16"
    out_dtype: str = "bfloat16"
    compute_dtype: str | None = None
    transpose_a: bool = False
    transpose_b: bool = False
    a_batch: Batch = (1,)
    b_batch: Batch = (1,)
    scale: Term | Literal["number"] | None = None
    bias: Term | None = None
    activation: str | None = None
    residual: Term | None = None
    b_format: Format | None = None
    """That of a quantized `b`. Then `b_dtype` is that of `a`."""

    @classmethod
    def of(cls, call: Call) -> Self:
        return cls(
            m=call.sizes["m"],
            k=call.sizes["k"],
            n=call.sizes["n"],
            a_dtype=call.a.dtype.name,
            b_dtype=(call.a if format_of(call.b) else call.b).dtype.name,
            out_dtype=call.dtypes["out"],
            compute_dtype=call.compute_dtype,
            transpose_a=call.transpose_a,
            transpose_b=call.transpose_b,
            a_batch=tuple(call.a.shape[:-2]),
            b_batch=tuple(call.b.shape[:-2]),
            scale=Term.of(call.scale) or (None if call.scale in (None, 1) else "number"),
            bias=Term.of(call.bias),
            activation=call.activation,
            residual=Term.of(call.residual),
            b_format=format_of(call.b),
        )

    @property
    def batch(self) -> Batch:
        return tuple(map(max, self.a_batch, self.b_batch))

    @property
    def items(self) -> int:
        return math.prod(self.batch)

    @property
    def is_integer(self) -> bool:
        return self.a_dtype == "int8"

    @property
    def sum_dtype(self) -> str:
        return sum_dtype(self.a_dtype, self.out_dtype, self.k)

    @property
    def terms(self) -> list[Term]:
        return [term for term in (self.scale, self.bias, self.residual) if isinstance(term, Term)]

    def suits_pairs(self, chip: Chip) -> bool:
        """Whether an 8-bit operand needs transposing, and the DMA could do it two at a time."""
        sizes = itemsize(self.a_dtype), itemsize(self.b_dtype)
        needed = (sizes[0] == 1 and not self.transpose_a) or (sizes[1] == 1 and self.transpose_b)
        return needed and chip.generation >= 3 and max(sizes) <= 2 and self.k % PAIRED_DEPTH == 0

    def engine_dtypes(self, chip: Chip) -> tuple[str, str]:
        """The dtypes in which the tensor engine gets `a` and `b`."""
        a, b = (self._engine_dtype(dtype, chip) for dtype in (self.a_dtype, self.b_dtype))
        return a, b

    def rate_dtype(self, chip: Chip) -> str:
        """The one of those two that sets the tensor engine's rate."""
        return max(self.engine_dtypes(chip), key=itemsize)

    def _engine_dtype(self, stored: str, chip: Chip) -> str:
        if stored == "float32":
            return self.compute_dtype or stored
        # bfloat16 holds every 8-bit value, and fp8 is no faster without double-row mode.
        if stored == "int8" or (stored.startswith("float8") and not chip.has_double_row):
            return "bfloat16"
        return stored


def sum_dtype(operands: str, out_dtype: str, k: int) -> str:
    """That of partial sums. Those of int8 are exact, unless that could overflow a float result."""
    exact = operands == "int8" and (out_dtype == "int32" or k < INT32_DEPTH)
    return "int32" if exact else "float32"
