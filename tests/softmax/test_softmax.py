"""`nk.softmax` against the reference."""

import numpy as np
import pytest
import scipy.special

import nki_kernels as nk
from nki_kernels.chips import CHIPS, MAX_INSTRUCTIONS
from nki_kernels.ops.rows.softmax_plan import SoftmaxPlan
from nki_kernels.tuning.lookup import choosing
from nki_kernels_reference import softmax as reference
from tests.attention.helpers import BF16, TARGETS
from tests.checks.helpers import checked

LAYOUTS = {
    "flat": SoftmaxPlan(folded=False, stack=1, chunk=2**20),
    "folded": SoftmaxPlan(folded=True, stack=2, chunk=2**20),
    "chunked": SoftmaxPlan(folded=True, stack=1, chunk=256),
}


def logits(shape, dtype=np.float32, seed=0):
    return (4 * np.random.default_rng(seed).standard_normal(shape, np.float32)).astype(dtype)


def assert_matches_reference(x):
    checked(nk.softmax, x)


@pytest.mark.parametrize("columns", [250_001, 3_000_077], ids=["a partition", "all of SBUF"])
def test_rows_longer_than_sbuf(columns):
    x = logits((2, columns))
    x[0, -1] = x[1, 0] = 25
    assert_matches_reference(x)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("target", "lnc"), TARGETS[:3])
def test_extreme_rows_leave_the_others_alone(layout, target, lnc):
    x = logits((7, 900))
    x[0], x[1], x[2, :899], x[3, 400], x[3, 0] = -np.inf, -3.4028235e38, -np.inf, 3e38, -3e38
    x[4, 5], x[5, 700] = np.nan, np.inf
    with nk.using(target=target, lnc=lnc), choosing(lambda _: LAYOUTS[layout]):
        out = nk.softmax(x)
    np.testing.assert_allclose(
        out[:4], [[0] * 900, [1 / 900] * 900, *np.eye(900)[[899, 400]]], 1e-6
    )
    assert np.isnan(out[4:6]).any(axis=1).all()
    np.testing.assert_allclose(out[6], reference.softmax(x[6]), 1e-5)


def test_several_launches():
    with choosing(lambda _: SoftmaxPlan(folded=False, stack=1, chunk=50)):
        assert_matches_reference(logits((300, 50)))


@pytest.mark.slow
@pytest.mark.simulator_only
@pytest.mark.parametrize("target", ["trn1", "trn3"])
@pytest.mark.parametrize("shape", [(2**16, 8192), (300, 2**21), (1, 2**29), (2**24, 3)])
def test_large_problems_fit_the_chip(shape, target):
    with nk.using(target=target, lnc=1):
        report = nk.profile(nk.softmax, nk.Spec(shape, "float32"))
    assert report.instructions <= MAX_INSTRUCTIONS
    assert report.peak_sbuf_bytes <= CHIPS[target].sbuf_bytes


@pytest.mark.parametrize("shape", [(0, 5), (5, 0), (0,)])
def test_empty(shape):
    out = nk.softmax(np.zeros(shape, BF16))
    assert (out.shape, out.dtype) == (shape, BF16)


def test_a_view_that_is_read_only():
    x = logits((40, 30)).T[::-1, ::2]
    x.flags.writeable = False
    assert_matches_reference(x)


@pytest.mark.parametrize(
    ("x", "error", "words"),
    [
        (np.ones(3), TypeError, "x has dtype float64"),
        (np.ones(3, np.int32), TypeError, "x has dtype int32"),
        (None, TypeError, "x is a NoneType"),
        (np.float32(1), ValueError, "no axis"),
        (nk.Spec((1, 2**29 + 1), "float16"), ValueError, "at most 536870912"),
    ],
)
def test_bad_input(x, error, words):
    with pytest.raises(error, match=words):
        nk.softmax(x)


def test_the_reference_is_scipys():
    x = logits((3, 4, 50))
    np.testing.assert_allclose(reference.softmax(x), scipy.special.softmax(x.astype(float), -1))
