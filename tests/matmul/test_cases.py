"""Small inputs with known answers, of kinds that have broken other kernels."""

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.arrays import DTYPES
from tests.matmul.helpers import BF16, LAYOUTS, MACHINES, checked_matmul, operands, random


@pytest.fixture(params=MACHINES, ids=lambda machine: f"{machine[0]}-lnc{machine[1]}")
def machine(request):
    with nk.using(target=request.param[0], lnc=request.param[1]):
        yield request.param


def two_halves(first, second, dtype):
    return np.repeat([[first], [second]], 128, axis=0).astype(dtype)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_ragged_edges(machine, layout):
    a, b, options = operands(130, 129, 513, BF16.name, layout, make=np.ones)
    assert np.array_equal(nk.matmul(a, b, **options), np.full((130, 513), 129))


def test_bias_is_added_once_to_the_whole_sum(machine):
    bias = np.arange(8, dtype=np.float32)
    got = nk.matmul(np.ones((128, 256), np.float32), np.ones((256, 8), np.float32), bias=bias)
    assert np.array_equal(got, np.broadcast_to(256 + bias, (128, 8)))


@pytest.mark.parametrize("divide", ["m", "n", "batch"])
def test_two_cores_store_each_element_once(divide):
    a, b, _ = operands(301, 128, 8, "float32")
    with nk.using(target="trn2", lnc=2):
        checked_matmul(a, b, plan=nk.MatmulPlan(divide=divide))


def test_split_partials_are_not_rounded(machine):
    b = two_halves(2, -2, BF16)
    b[0] = 3
    assert nk.matmul(np.ones((1, 256), BF16), b, split_k=2) == 1


def test_split_partials_do_not_overflow(machine):
    a = np.full((1, 256), 32, np.float16)
    assert nk.matmul(a, two_halves(32, -32, np.float16), split_k=2) == 0


def test_activation_comes_after_the_splits_are_added(machine):
    a, b = np.ones((1, 256), np.float32), two_halves(1, -2, np.float32)
    assert nk.matmul(a, b, activation="relu", split_k=2) == 0


@pytest.mark.parametrize(("split_k", "block_k"), [(3, 512), (5, 384), (7, 256)])
def test_the_second_core_may_have_more_chunks_than_the_first(split_k, block_k):
    a, b, _ = operands(1, 1921, 1)
    plan = nk.MatmulPlan(block_k=block_k, prefetch=4)
    with nk.using(target="trn2", lnc=2):
        checked_matmul(a, b, split_k=split_k, plan=plan, out_dtype="float32")


def test_more_splits_than_k(machine):
    checked_matmul(*operands(5, 3, 7)[:2], split_k=64)
    checked_matmul(*operands(5, 300, 7)[:2], split_k=10**12)


def test_float32_is_not_multiplied_in_fewer_bits(machine):
    a = np.full((1, 1), 1 + 2**-20, np.float32)
    assert nk.matmul(a, np.ones((1, 1), np.float32)) == a
    assert nk.matmul(a, np.ones((1, 1), np.float32), compute_dtype="bfloat16") == 1


@pytest.mark.parametrize("split_k", [1, 3])
def test_int8_sums_past_float32s_integers(machine, split_k):
    a, b = np.full((2, 5001), -127, np.int8), np.full((5001, 3), 127, np.int8)
    got = nk.matmul(a, b, split_k=split_k)
    assert got.dtype == np.int32
    assert np.array_equal(got, np.full((2, 3), -127 * 127 * 5001))


def test_relu_is_exact_past_float32s_integers(machine):
    a, b = np.ones((1, 1), np.int8), np.zeros((1, 5), np.int8)
    bias = np.array([-(2**31), -1, 1, 2**24 + 1, 2**31 - 1], np.int32)
    got = nk.matmul(a, b, bias=bias, activation="relu")
    assert got.tolist() == [[0, 0, 1, 2**24 + 1, 2**31 - 1]]


@pytest.mark.parametrize("dtype", ["float16", "float8_e5m2"])
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_nan_and_infinity_stay_in_their_row_and_column(machine, bad, dtype):
    a, b, options = operands(70, 40, 50, dtype, (False, True))
    a[3, 5] = b[7, 9] = bad
    got = checked_matmul(a, b, **options)
    assert np.count_nonzero(~np.isfinite(got)) == 70 + 50 - 1


def test_a_value_that_overflows_compute_dtype_stays_in_its_row(machine):
    a, b, _ = operands(40, 40, 8, "float32")
    a[3, 5] = 1e6
    assert np.count_nonzero(~np.isfinite(checked_matmul(a, b, compute_dtype="float16"))) == 8


def test_e4m3fn_on_trn3():
    a, b, _ = operands(130, 600, 70, "float8_e4m3fn")
    a[0, 0] = 448
    with nk.using(target="trn3"):
        checked_matmul(a, b)


@pytest.mark.parametrize(
    ("a_shape", "b_shape"),
    [
        ((0, 4), (4, 3)),
        ((2, 4), (4, 0)),
        ((2, 0), (0, 3)),
        ((0, 2, 4), (4, 3)),
        ((2, 2, 0), (1, 0, 3)),
        ((0,), (0,)),
        ((5,), (5,)),
        ((5,), (2, 5, 3)),
        ((2, 3, 5), (5,)),
        ((1, 1, 3, 5), (5, 2)),
    ],
)
def test_empty_dimensions_and_vectors_are_as_in_numpy(a_shape, b_shape):
    a, b = random(a_shape, "float32"), random(b_shape, "float32")
    assert checked_matmul(a, b).shape == np.matmul(a, b).shape
    checked_matmul(a, b, residual=random(np.matmul(a, b).shape, "float32"), scale=2)


def test_an_empty_sum_still_gets_its_epilogue():
    bias = np.array([-1, 2], np.float32)
    a, b = np.ones((3, 0), np.float32), np.ones((0, 2), np.float32)
    assert np.array_equal(nk.matmul(a, b, bias=bias, activation="relu"), [[0, 2]] * 3)


def test_strided_and_read_only_inputs():
    a, b = random((300, 140))[::-2, 3::2], random((90, 69)).T
    bias = random((180,))[::2]
    residual = np.broadcast_to(random((1, 90)), (150, 90))
    for array in (a, b, bias):
        array.flags.writeable = False
    checked_matmul(a, b, bias=bias, residual=residual)


def test_big_endian_inputs():
    a, b, _ = operands(3, 4, 5, "float32")
    assert np.array_equal(nk.matmul(a.astype(">f4"), b), nk.matmul(a, b))


@pytest.mark.parametrize(
    ("dtypes", "expected"),
    [
        ("float16", "float16"),
        ("int8", "int32"),
        ("float8_e4m3", "bfloat16"),
        (("float8_e5m2", "float16"), "float16"),
        (("bfloat16", "float16"), "float32"),
    ],
)
def test_the_dtype_of_the_result(dtypes, expected):
    assert nk.matmul(*operands(2, 3, 4, dtypes)[:2]).dtype == DTYPES[expected]


def test_leading_dimensions_merge_before_a_pinned_plan_is_judged(machine):
    a, b, _ = operands(4, 8, 5, batches=((2, 3), (2, 3)))
    checked_matmul(a, b, plan=nk.MatmulPlan(block_items=3))
