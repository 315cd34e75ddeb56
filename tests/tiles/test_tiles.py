"""The tile layer moves, turns and multiplies ragged matrices exactly, on every chip."""

from pathlib import Path

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.arrays import DTYPES
from nki_kernels.kernels.spans import span
from tests.matmul.helpers import MACHINES, random

SHAPES = [(1, 1), (5, 300), (301, 7), (129, 128)]


def kernel(name):
    return nk.load(f"{Path(__file__).with_name('kernels.py')}:{name}")


@pytest.fixture(params=["trn1", "trn2", "trn3"])
def one_core(request):
    with nk.using(target=request.param, lnc=1):
        yield


@pytest.mark.parametrize(("target", "lnc"), MACHINES)
@pytest.mark.parametrize("shape", [*SHAPES, (1301, 3)])
def test_a_copy_through_rotating_buffers(shape, target, lnc):
    x = random(shape)
    with nk.using(target=target, lnc=lnc):
        assert np.array_equal(kernel("copy")(x), x)


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(
    ("stored", "wanted"),
    [
        ("bfloat16", "bfloat16"),
        ("float32", "float32"),
        ("float32", "float16"),
        ("float8_e4m3", "float8_e4m3"),
        ("int8", "int8"),
    ],
)
@pytest.mark.parametrize("engine", ["tensor", "vector"])
def test_transposes(one_core, shape, stored, wanted, engine):
    x = random(shape, stored)
    assert np.array_equal(kernel("transpose")(x, wanted, engine), x.T.astype(wanted))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float8_e5m2"])
@pytest.mark.parametrize("engine", ["tensor", "vector"])
def test_a_transpose_keeps_nan_and_infinity_in_their_places(one_core, dtype, engine):
    x = random((130, 300), dtype)
    x[3, 5], x[129, 7], x[64, 299] = np.nan, np.inf, -np.inf
    got = kernel("transpose")(x, dtype, engine)
    np.testing.assert_array_equal(got.astype(np.float32), x.T.astype(np.float32))


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    ("engine", "carrier"), [("dma", "bfloat16"), ("tensor", "float32"), ("vector", "bfloat16")]
)
def test_tiles_transposed_together_keep_every_bit(one_core, dtype, engine, carrier):
    shape = (48, 2, 7, 33 * DTYPES[dtype].itemsize)
    x = np.random.default_rng(0).integers(0, 256, shape, np.uint8).view(DTYPES[dtype])
    x[np.isnan(x)] = np.inf
    got = kernel("swap_ends")(x, engine, carrier)
    assert got.tobytes() == x.swapaxes(0, 3).tobytes()


def test_views_with_a_step_are_transposed(one_core):
    x = random((8, 16))
    x[1, 4] = np.inf
    expected = x.copy()
    expected[:, 0::2] = x[:, 0::2].T
    assert np.array_equal(kernel("transpose_even_columns")(x), expected)


@pytest.mark.parametrize("shape", [(1, 130, 7), (5, 20, 200)])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_a_stack_is_loaded_transposed(one_core, shape, dtype):
    x = random(shape)
    assert np.array_equal(kernel("transpose_each")(x, dtype), x.swapaxes(1, 2))


def test_stacks(one_core):
    x = random((3, 130, 7))
    joined, apart = kernel("side_by_side")(x)
    assert np.array_equal(joined, np.hstack(x))
    assert np.array_equal(apart, x)


def test_block_matmul_sums_over_ragged_tiles_and_calls(one_core):
    x = random((300, 9), "int8").astype(np.float16)
    wide = x.astype(np.float64)
    assert np.array_equal(kernel("twice_the_gram_matrix")(x), 2 * wide.T @ wide)


def test_a_span_can_be_assigned_to():
    rows = span(0, 4)
    rows.stop, rows.size = 6, 6
    assert rows == span(0, 6)
