"""The reference agrees with independent formulas, and its tolerance catches real faults."""

import numpy as np
import pytest
from scipy import special

from nki_kernels.ops.rows.activation_backward import ACTIVATIONS
from nki_kernels_reference import matmul as reference
from tests.matmul.helpers import BF16, operands

FORMULAS = {
    "relu": lambda x: x * (x > 0),
    "gelu": lambda x: x * special.ndtr(x),
    "gelu_tanh": lambda x: x * special.expit(1.5957691216057308 * x + 0.07135481627260025 * x**3),
    "silu": lambda x: x * special.expit(x),
    "sigmoid": special.expit,
    "tanh": lambda x: 2 * special.expit(2 * x) - 1,
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_the_order_of_the_epilogue(name):
    x = np.linspace(-400, 400, 2001).reshape(-1, 1)
    got = reference.matmul(x, np.ones((1, 1)), scale=0.05, bias=[1.0], activation=name, residual=2)
    np.testing.assert_allclose(got, FORMULAS[name](0.05 * x + 1) + 2, atol=1e-12)


def test_large_operands_give_the_same_sum_in_panels(monkeypatch):
    a, b, options = operands(3, 2500, 4, layout=(True, True), batches=((2,), ()))
    monkeypatch.setattr(reference, "PANEL_ELEMENTS", 100)
    expected = np.einsum("bkm,nk->bmn", a.astype(float), b.astype(float))
    np.testing.assert_allclose(reference.matmul(a, b, **options), expected, atol=1e-10)


def test_the_tolerance_admits_one_rounding_and_no_more():
    a, b, _ = operands(64, 512, 64)
    expected, allowed = reference.matmul(a, b), reference.matmul_tolerance(a, b)

    def share_within(got):
        return np.mean(np.abs(got.astype(float) - expected) <= allowed)

    def rounded(ks):
        return (a[:, ks].astype(np.float32) @ b[ks].astype(np.float32)).astype(BF16)

    assert share_within(rounded(slice(None))) == 1
    assert share_within(rounded(slice(256)) + rounded(slice(256, None))) < 0.9
    assert share_within(rounded(slice(511))) < 0.3


def test_the_tolerance_tells_float32_from_fewer_bits():
    a, b, _ = operands(64, 512, 64, "float32")
    error = np.abs(reference.matmul(a, b, compute_dtype="float16") - reference.matmul(a, b))
    assert np.mean(error <= reference.matmul_tolerance(a, b)) < 0.3


def test_an_int32_result_is_allowed_no_error():
    assert not reference.matmul_tolerance(*operands(4, 5, 6, "int8")[:2]).any()
