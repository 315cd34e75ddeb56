"""`nk.matmul_chain` against the reference."""

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.chips import CHIPS, MAX_INSTRUCTIONS
from nki_kernels.ops.rows.activation_backward import ACTIVATIONS
from nki_kernels.runtime.launches import recording
from nki_kernels.tuning.lookup import choosing
from tests.attention.helpers import BF16, DTYPES
from tests.checks.helpers import checked


def operands(m, k, h, n, dtype=BF16, batches=((), (), ())):
    rng = np.random.default_rng(0)
    shapes, scales = ((m, k), (k, h), (h, n)), (1, max(k, 1) ** -0.5, max(h, 1) ** -0.5)
    return [
        (scale * rng.standard_normal((*batch, *shape), np.float32)).astype(dtype)
        for batch, shape, scale in zip(batches, shapes, scales, strict=True)
    ]


def assert_matches_reference(arrays, activation=None):
    checked(nk.matmul_chain, *arrays, activation=activation)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_every_activation(activation):
    assert_matches_reference(operands(5, 40, 200, 7, np.float32), activation)


@pytest.mark.parametrize("lnc", [1, 2])
def test_ragged_edges(lnc):
    a, b0, b1 = (np.ones(shape, np.float16) for shape in ((130, 3), (3, 129), (129, 513)))
    with nk.using(target="trn2", lnc=lnc):
        assert (nk.matmul_chain(a, b0, b1) == 387).all()


@pytest.mark.parametrize("n", [1, 2, 513])
def test_two_cores_add_their_sums_unrounded(n):
    """The halves of the middle give 257 and -256, and bfloat16 would round the first to 256."""
    b1 = np.full((256, n), 2, BF16)
    b1[0], b1[128:] = 3, -2

    def divided(choice):
        return next(plan for plan in choice.legal() if plan.divide_hidden)

    with nk.using(target="trn2", lnc=2), choosing(divided):
        assert (nk.matmul_chain(np.ones((1, 1), BF16), np.ones((1, 256), BF16), b1) == 1).all()


@pytest.mark.slow
def test_a_middle_too_wide_for_sbuf_takes_several_launches():
    arrays = operands(16, 2, 360_001, 2, np.float32)
    with nk.using(target="trn1", lnc=1), recording() as record:
        assert_matches_reference(arrays, "relu")
    *parts, last = (call.source.name for call in record.calls)
    assert (set(parts), last) == ({"chain_kernel"}, "sum_kernel")


def test_a_vector():
    a, b0, b1 = operands(1, 30, 20, 10, batches=((), (2,), ()))
    assert_matches_reference([a[0], b0, b1], "silu")


@pytest.mark.parametrize("shape", [(0, 3, 4, 5), (2, 0, 4, 5), (2, 3, 0, 5), (2, 3, 4, 0)])
def test_empty_dimensions(shape):
    assert_matches_reference(operands(*shape, np.float32), "sigmoid")


@pytest.mark.simulator_only
def test_the_middle_stays_on_chip():
    arrays = operands(2048, 128, 1024, 128)
    with nk.using(target="trn2", lnc=1):
        report = nk.profile(nk.matmul_chain, *arrays)
    assert report.launches == 1
    assert report.hbm_bytes < 2048 * 1024 * 2, "all that moves is less than the middle alone"


@pytest.mark.slow
@pytest.mark.simulator_only
@pytest.mark.parametrize(("target", "lnc"), [("trn1", 1), ("trn2", 2)])
@pytest.mark.parametrize(
    "shape", [(16384, 4096, 14336, 4096), (2**22, 64, 64, 64), (3, 10**6, 130, 10**6)]
)
def test_large_problems_fit_the_chip(shape, target, lnc):
    specs = [nk.Spec(shape[i : i + 2], "bfloat16") for i in range(3)]
    with nk.using(target=target, lnc=lnc):
        report = nk.profile(nk.matmul_chain, *specs)
    assert report.instructions <= MAX_INSTRUCTIONS
    assert report.peak_sbuf_bytes <= CHIPS[target].sbuf_bytes


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"a": np.ones((2, 3))}, TypeError, "a has dtype float64"),
        ({"b1": np.ones((4, 5), np.float16)}, TypeError, "b1 has dtype float16 but a has bfloat16"),
        ({"a": np.ones((), BF16)}, ValueError, r"a has shape \(\)"),
        ({"b0": np.ones(3, BF16)}, ValueError, r"reshape it to \(K, H\)"),
        ({"b0": np.ones((7, 4), BF16)}, ValueError, "each of a's 3 columns"),
        ({"b1": np.ones((7, 5), BF16)}, ValueError, "each of b0's 4 columns"),
        ({"a": np.ones((2, 2, 3), BF16), "b1": np.ones((3, 4, 5), BF16)}, ValueError, "broadcast"),
        ({"b1": nk.Spec((4, 10**6 + 1), BF16)}, ValueError, "call nk.matmul twice"),
        ({"activation": "swish"}, ValueError, "'swish' is unknown"),
    ],
)
def test_bad_input(changes, error, words):
    arguments = dict(zip(("a", "b0", "b1"), operands(2, 3, 4, 5), strict=True))
    with pytest.raises(error, match=words):
        nk.matmul_chain(**arguments | changes)


@pytest.mark.parametrize("target", ["trn1", "trn2"])
@pytest.mark.parametrize("bad", [np.inf, np.nan])
@pytest.mark.parametrize("dtype", DTYPES)
def test_nan_and_infinity_stay_in_their_row(target, bad, dtype):
    a, weights = np.ones((4, 8, 16), dtype), np.ones((16, 16), dtype)
    expected = np.full(a.shape, 256.0)
    a[1, 2, 3] = expected[1, 2] = bad
    with nk.using(target=target):
        got = nk.matmul_chain(a, weights, weights)
    np.testing.assert_array_equal(got.astype(np.float64), expected)


def test_a_middle_past_float16_is_infinite():
    a, b0, b1 = (np.full((1, 1), value, np.float16) for value in (300, 300, 0.01))
    assert np.isinf(checked(nk.matmul_chain, a, b0, b1))
