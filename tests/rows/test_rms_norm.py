"""`nk.rms_norm` and its gradients at their edges. Drawn calls are in tests/checks."""

import numpy as np
import pytest

import nki_kernels as nk
from tests.attention.helpers import TARGETS
from tests.checks.cases import Random
from tests.checks.helpers import checked


def normal(*shape, dtype="float32", seed=0):
    return Random(shape, dtype).make(seed).copy()


@pytest.mark.parametrize("shape", [(1, 4096), (300, 600), (1100, 8)], ids=str)
def test_squares_past_float16_give_ones(shape):
    out = nk.rms_norm(np.full(shape, 8000, np.float16), np.ones(shape[1], np.float16))
    assert (out == 1).all()


def test_a_small_weight_is_not_lost_in_its_offset():
    x, weight = np.ones((2, 8), np.float32), np.full(8, 2**-12, np.float16)
    np.testing.assert_allclose(nk.rms_norm(x, weight, eps=0, offset=1), 1 + 2**-12, rtol=5e-5)


@pytest.mark.parametrize(
    "shape", [(5, 1000), (600, 20), (64, 1024)], ids=["folded", "flat", "parts"]
)
def test_a_row_outside_the_range_of_rsqrt_affects_no_other(shape):
    x = normal(*shape)
    x[0], x[1], x[2, 3], x[3, 3] = 0, 1e16, np.inf, np.nan
    out = checked(nk.rms_norm, x, normal(shape[1]), eps=0)
    assert (out[0] == 0).all()
    assert np.isnan(out[1:4]).all()
    assert np.isfinite(out[4:]).all()


def test_a_row_longer_than_sbuf():
    x, residual = normal(2, 1, 900_077)
    checked(nk.rms_norm, x, normal(900_077, seed=1), offset=1, residual=residual)


@pytest.mark.parametrize("shape", [(37, 2048), (2200, 24), (2200, 100), (3, 13_000)], ids=str)
def test_residuals_are_added_in_every_layout(shape):
    (x, d_out, residual), weight = normal(3, *shape, dtype="bfloat16"), normal(shape[1])
    checked(nk.rms_norm, x, weight, residual=residual)
    checked(nk.rms_norm_backward, x, weight, d_out, d_residual=residual)


@pytest.mark.slow
@pytest.mark.simulator_only
@pytest.mark.parametrize("target", TARGETS, ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_every_width_fits_sbuf(target, dtype):
    for columns in (4096, 5000, 6000, 7100, 8192, 9000, 10_000, 11_000, 16384):
        x, weight = nk.Spec((600, columns), dtype), nk.Spec((columns,), dtype)
        with nk.using(target=target[0], lnc=1):
            assert nk.profile(nk.rms_norm, x, weight, offset=1, residual=x).launches == 1
            assert (
                nk.profile(nk.rms_norm_backward, x, weight, x, offset=1, d_residual=x).launches == 1
            )


def test_the_weights_gradient_is_summed_over_launches_and_devices():
    x, d_out = (normal(2, 700, 24, dtype="bfloat16", seed=seed) for seed in (0, 1))
    with nk.using(max_instructions=50):
        checked(nk.rms_norm_backward, x, normal(24, dtype="bfloat16"), d_out, mesh=nk.Mesh(batch=2))


def test_no_rows_give_a_gradient_of_zeros():
    with nk.using(max_instructions=40):
        dx, dweight = nk.rms_norm_backward(normal(0, 9000), normal(9000), normal(0, 9000))
    assert (dx.shape, dweight.tolist()) == ((0, 9000), [0] * 9000)


@pytest.mark.parametrize(
    ("x", "weight", "options", "message"),
    [
        ((2, 8), (7,), {}, r"weight has shape \(7,\): for x of shape \(2, 8\) it must be \(8,\)"),
        ((2, 8), (2, 8), {}, r"must be \(8,\)"),
        ((), (1,), {}, "no axis to normalize over"),
        ((2**22 + 1,), (2**22 + 1,), {}, "rows of at most 4194304"),
        ((8,), (8,), {"residual": np.zeros(1, "f4")}, r"residual has shape \(1,\): give it"),
        ((8,), (8,), {"eps": -1e-6}, "eps=-1e-06 is negative"),
        ((8,), (8,), {"offset": np.nan}, "offset=nan is not finite"),
    ],
)
def test_bad_arguments_are_refused(x, weight, options, message):
    with pytest.raises(ValueError, match=message):
        nk.rms_norm(np.zeros(x, np.float16), np.zeros(weight, np.float16), **options)


def test_a_gradient_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"d_out has shape \(3,\): give it the shape of x"):
        nk.rms_norm_backward(normal(2, 3), normal(3), normal(3))
