"""Bad arguments are refused by name, before any kernel runs."""

import numpy as np
import pytest

import nki_kernels as nk
from tests.matmul.helpers import random

A, B = random((4, 6)), random((6, 8))
INT8 = {"a": random((4, 6), "int8"), "b": random((6, 8), "int8"), "out_dtype": "int32"}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"b": B.T}, ValueError, "K is 6 in a but 8 in b.*transpose_b"),
        ({"a": random((2, 4, 6)), "b": random((3, 6, 8))}, ValueError, "don't broadcast"),
        ({"a": np.float32(1), "b": random((6, 8), "float32")}, ValueError, r"a has shape \(\)"),
        ({"a": np.ones((4, 6))}, TypeError, "a has dtype float64"),
        ({"b": None}, TypeError, "b is a NoneType"),
        ({"b": [[1], [2, 3]]}, TypeError, "b is a list"),
        ({"a": np.ma.ones((4, 6), np.float32)}, TypeError, "masked array"),
        ({"a": random((4, 6), "float32")}, TypeError, "float32.*bfloat16.*compute_dtype"),
        ({"a": INT8["a"]}, TypeError, "int8.*bfloat16.*can't multiply"),
        ({"a": random((4, 6), "float8_e4m3fn")}, TypeError, "trn2 lacks"),
        ({"transpose_a": "False"}, TypeError, "transpose_a='False'"),
        ({"activation": "swish"}, ValueError, "activation='swish'.*gelu_tanh"),
        ({"activation": np.tanh}, ValueError, "activation="),
        ({"bias": random((7,))}, ValueError, r"bias has shape \(7,\).*8 columns"),
        ({"bias": np.ones((4, 8))}, TypeError, "bias has dtype float64"),
        ({"bias": np.ones(8, bool)}, TypeError, "bias has dtype bool"),
        ({"bias": np.full(8, 1e39)}, ValueError, r"bias holds 1e\+39.*float32"),
        ({"bias": np.full(8, 2**31)}, ValueError, "bias holds 2147483648.*int32"),
        ({"scale": random((4, 8))}, ValueError, "scale has shape.*every element"),
        ({"scale": random((4,))}, ValueError, r"scale has shape \(4,\)"),
        ({"scale": random((2, 4, 1))}, ValueError, "scale has shape"),
        ({"scale": float("nan")}, ValueError, "scale=nan"),
        ({"scale": 1e39}, ValueError, "finite in float32"),
        ({"scale": "2"}, TypeError, "scale='2'"),
        ({"scale": 2j}, TypeError, "scale=2j"),
        ({"residual": random((4,))}, ValueError, r"residual has shape \(4,\)"),
        ({"residual": random((2, 4, 8))}, ValueError, "residual has shape"),
        ({"out_dtype": "int32"}, TypeError, "out_dtype='int32'"),
        ({"out_dtype": np.float64}, TypeError, "out_dtype='float64'"),
        ({"out_dtype": "half float"}, TypeError, "out_dtype='half float'"),
        ({"compute_dtype": "float16"}, TypeError, "casts float32 inputs"),
        ({"compute_dtype": "int8"}, TypeError, "compute_dtype='int8'"),
        ({"split_k": 0}, ValueError, "split_k=0"),
        ({"split_k": 2.5}, TypeError, "split_k=2.5"),
        ({"split_k": 2, "plan": nk.MatmulPlan(split_k=3)}, ValueError, "contradicts"),
        ({"plan": (128, 512)}, TypeError, "nk.MatmulPlan"),
        ({"plan": {"tile": 128}}, ValueError, "no field 'tile'.*block_m"),
        ({"plan": nk.MatmulPlan(divide="none")}, ValueError, "LNC 2"),
        ({"plan": nk.MatmulPlan(divide="m", split_k=2)}, ValueError, "contradicts itself"),
        (INT8 | {"scale": 0.5}, TypeError, "scale gives fractions.*out_dtype"),
        (INT8 | {"activation": "gelu"}, TypeError, "gelu.*out_dtype"),
        (INT8 | {"bias": random((8,))}, TypeError, "float bias"),
    ],
)
def test_refused(changes, error, message):
    with nk.using(target="trn2", lnc=2), pytest.raises(error, match=message):
        nk.matmul(**{"a": A, "b": B} | changes)


@pytest.mark.parametrize(
    ("fields", "error"),
    [
        ({"block_m": 0}, ValueError),
        ({"block_n": 1.5}, TypeError),
        ({"prefetch": True}, TypeError),
        ({"prefetch": 10**30}, ValueError),
        ({"resident": "both"}, ValueError),
    ],
)
def test_a_bad_field_of_a_plan(fields, error):
    with pytest.raises(error, match=next(iter(fields))):
        nk.MatmulPlan(**fields)
