"""The shapes and dtypes that scale, bias and residual may have, on each way to a result."""

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.ops.matmul import matmul_plan
from nki_kernels.ops.matmul.problem import INT32_DEPTH
from tests.matmul.helpers import checked_matmul, operands, random

M, K, N = 130, 256, 9
WAYS = [{}, {"split_k": 2}, {"mesh": nk.Mesh(m=2, k=2)}, {"plan": {"block_n": 4}}]


@pytest.mark.parametrize("way", WAYS, ids=str)
@pytest.mark.parametrize("shape", [(), (N,), (M, 1), (2, 1, N), (M, N), (2, M, N)], ids=str)
def test_bias_and_residual_broadcast(shape, way):
    a, b, _ = operands(M, K, N, batches=((2,), ()))
    terms = {"bias": random(shape), "residual": random(shape, "float32", seed=2)}
    checked_matmul(a, b, activation="relu", **terms, **way)


@pytest.mark.parametrize("operand", ["bfloat16", "int8"])
@pytest.mark.parametrize("dtype", ["float64", "int64", "int32", "int16", "int8", "uint8"])
def test_dtypes_of_terms(operand, dtype):
    a, b, _ = operands(M, K, N, operand)
    column, row = (np.linspace(1, 100, size).astype(dtype) for size in (N, M))
    checked_matmul(a, b, bias=column, residual=row[:, None])
    checked_matmul(a, b, scale=row[:, None], bias=column)
    assert nk.profile(nk.matmul, a, b, bias=nk.Spec((N,), dtype)).launches == 1


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({"bias": [2**25 + 1] * 3, "activation": "relu", "residual": -1}, "int32"),
        ({"scale": 1}, "float32"),
        ({"scale": 1, "out_dtype": "int32"}, "int32"),
        ({"scale": 1e-3, "activation": "gelu"}, "float32"),
        ({"bias": 0.5}, "float32"),
        ({"residual": random((2, 3))}, "float32"),
    ],
)
def test_int8_gives_float32_when_the_epilogue_gives_fractions(options, dtype):
    a, b, _ = operands(2, 5, 3, "int8")
    assert checked_matmul(a, b, **options).dtype == dtype


@pytest.mark.parametrize("mesh", [None, nk.Mesh(k=2)])
def test_a_float_result_of_int8_does_not_overflow(mesh):
    a = np.full((1, INT32_DEPTH), -128, np.int8)
    assert nk.matmul(a, a, transpose_b=True, out_dtype="float32", mesh=mesh).item() == 2**31


def test_a_dict_pins_what_a_plan_does():
    a, b, _ = operands(M, K, N)
    pins = {"block_n": 4, "prefetch": 3}
    assert matmul_plan(a, b, plan=pins) == matmul_plan(a, b, plan=nk.MatmulPlan(**pins))


@pytest.mark.parametrize("name", ["scale", "bias", "residual"])
@pytest.mark.parametrize("shape", [(1,), (1, 1)])
def test_one_value_broadcasts_everywhere(name, shape):
    a = np.ones((3, 4), np.float32)
    out = nk.matmul(a, a.T, **{name: np.full(shape, 2, np.float32)})
    np.testing.assert_array_equal(out, np.full((3, 3), 8 if name == "scale" else 6, np.float32))
