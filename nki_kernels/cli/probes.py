"""A small case for each use of an instruction that has no precedent in AWS's nki-library.

On a chip, a probe that fails names the use. `python -m bench precedents` finds uses that lack one.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from nki_kernels.arrays import Array, Spec
from nki_kernels.cli.checking import Agreement, compare
from nki_kernels.runtime.kernel import load
from nki_kernels_reference.activation_backward import activation_backward
from nki_kernels_reference.matmul import ACTIVATIONS

SIZE = 32
EXPONENT_BITS = 0x7F800000
FILLER = 576.0
"""32 of its squares put a sum of 32 small products between 2 ** 23 and 2 ** 24."""
FUNCTION_TOLERANCE = 1e-4
"""A chip's activation functions are piecewise polynomials."""


@dataclass(frozen=True)
class Probe:
    """One function of kernels/probes.py. To `verify` and `compile` it is a case like any other."""

    title: str
    kernel: tuple[Any, ...]
    """The function's name, and its arguments after the first."""
    expected: Callable[[np.ndarray], np.ndarray] = lambda x: x
    dtype: str = "float32"
    tolerance: float = 0.0

    op = "probe"

    @property
    def name(self) -> str:
        return f"{self.op}/{self.title}"

    @property
    def arguments(self) -> dict[str, Any]:
        return {"x": Spec((SIZE, SIZE), self.dtype)}

    def function(self, x: Array) -> Array:
        return load("nki_kernels.kernels.probes:probe_kernel")(x, self.kernel[0], self.kernel[1:])

    def values(self) -> dict[str, Any]:
        """Numbers that every float holds, as it does their products and sums."""
        whole = np.random.default_rng(0).integers(-128, 128, (SIZE, SIZE))
        return {
            "x": (whole if "int8" in self.dtype else whole / 32).astype(self.arguments["x"].dtype)
        }

    def check(self, values: dict[str, Any], result: Any) -> Agreement:
        return compare(result, self.expected(values["x"].astype(np.float64)), self.tolerance)


def _function(name: str, expected: Callable[[np.ndarray], np.ndarray]) -> Probe:
    return Probe(name.replace("_", "-"), ("function", name), expected, tolerance=FUNCTION_TOLERANCE)


def _masked(x: np.ndarray) -> np.ndarray:
    return np.where(x < 0, x, -8)


def _flipped_exponent(x: np.ndarray) -> np.ndarray:
    return (~x.astype(np.float32).view(np.int32) & EXPONENT_BITS).view(np.float32)


def _low_halves(x: np.ndarray) -> np.ndarray:
    sums = (64 * x).T @ (64 * x) + SIZE * FILLER**2
    return np.where(sums % 2**16 >= 2**15, x, 0)


def _regrouped(x: np.ndarray) -> np.ndarray:
    return x.reshape(4, -1, SIZE).swapaxes(0, 1).reshape(x.shape)


def _fields(x: np.ndarray) -> np.ndarray:
    fraction, exponent = np.frexp(np.abs(x))
    return np.where(x == 0, 1, exponent + 126 + 2 * fraction)


PROBES = (
    Probe("int8-load", ("converting_load", "bfloat16"), dtype="int8"),
    Probe("int8-load-as-int32", ("converting_load", "int32"), dtype="int8"),
    Probe("uint8-load", ("converting_load", "bfloat16"), dtype="uint8"),
    Probe("fp8-load", ("converting_load", "float32"), dtype="float8_e4m3"),
    Probe("int8-vector-copy", ("converting_copy", "vector"), dtype="int8"),
    Probe("int8-scalar-copy", ("converting_copy", "scalar"), dtype="int8"),
    Probe("copied-words", ("copied_words",)),
    Probe("tfloat32-matmul", ("tfloat32_matmul",), lambda x: x.T @ x),
    Probe("tfloat32-copies", ("tfloat32_copies",), np.transpose),
    Probe("transpose", ("exact_transpose",), np.transpose, "bfloat16"),
    _function("relu", ACTIVATIONS["relu"]),
    _function("tanh", ACTIVATIONS["tanh"]),
    _function("gelu_apprx_tanh", ACTIVATIONS["gelu_tanh"]),
    _function("gelu_dx", lambda x: activation_backward(x, np.ones_like(x), "gelu")),
    Probe("masked-fill", ("masked_fill",), _masked),
    Probe("masked-maximum", ("masked_maximum",), lambda x: _masked(x) + _masked(x).max(1)[:, None]),
    Probe("reversed-subtract", ("reversed_subtract",), lambda x: (1 - x) * x - 2 * x),
    Probe("float-bits", ("float_bits", EXPONENT_BITS, EXPONENT_BITS), _flipped_exponent),
    Probe("float-fields", ("float_fields",), _fields),
    Probe("gpsimd-multiply", ("gpsimd_multiply",), np.square, "bfloat16"),
    Probe("gpsimd-subtract", ("gpsimd_subtract",), lambda x: 32 * x),
    Probe("multiplied-bits", ("multiplied_bits",), lambda x: 2 * x, "uint8"),
    Probe("paired-bytes", ("paired_bytes",), np.transpose, "uint8"),
    Probe("gpsimd-int8", ("gpsimd_multiply",), np.square, "int8"),
    Probe("gpsimd-fp8", ("gpsimd_multiply",), np.square, "float8_e4m3"),
    Probe("summed-product", ("summed_product",), lambda x: np.square(x).sum(1, keepdims=True)),
    Probe("counted", ("counted",), lambda x: (x < x[:, :1]).sum(1, keepdims=True)),
    Probe("not-equal", ("not_equal",), lambda x: x < 0),
    Probe("scaled-in-psum", ("scaled_in_psum",), lambda x: x.T @ x * x[:, :1], tolerance=2**-15),
    Probe("regrouped-rows", ("regrouped_rows",), _regrouped),
    Probe("partition-maximum", ("partition_maximum",), lambda x: x.max(0, keepdims=True)),
    Probe("low-halves", ("low_halves", FILLER), _low_halves, "bfloat16"),
    Probe("running-sums", ("running_sums",), lambda x: 2 * x.cumsum(1)),
    Probe("scalar-offset", ("scalar_offset",), lambda x: x[SIZE // 2 :]),
    Probe("offset-transposes", ("offset_transposes",), np.transpose, "bfloat16"),
    Probe("batched-gather", ("batched_gather",), lambda x: x.reshape(128, 8)),
    Probe("skipped-sums", ("skipped_sums",), lambda x: np.vstack([x[:1], 2 * x[1:] + x[:-1]])),
    Probe("two-banks", ("two_banks", "vector"), lambda x: np.tile(x.T @ x, 32)),
    Probe("two-banks-scalar", ("two_banks", "scalar"), lambda x: np.tile(x.T @ x, 32)),
    Probe("shared-bank", ("shared_bank",), lambda x: x.T @ x),
    Probe("nested-loops", ("nested_loops",), lambda x: 2 * x),
    Probe("nested-barrier", ("nested_barrier",), lambda x: 2 * x),
    Probe("empty-loop", ("empty_loop",), lambda x: 2 * x),
)
