"""The tile layer moves, turns and multiplies ragged matrices exactly, on every chip."""

from pathlib import Path

import numpy as np
import pytest

import nki_kernels as nk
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


def test_the_vector_engine_keeps_a_nan_in_its_place(one_core):
    x = random((130, 40), "float32")
    x[3, 5] = np.nan
    assert np.array_equal(kernel("transpose")(x, "float32", "vector"), x.T, equal_nan=True)


def test_stacks(one_core):
    x = random((3, 130, 7))
    joined, apart = kernel("side_by_side")(x)
    assert np.array_equal(joined, np.hstack(x))
    assert np.array_equal(apart, x)


def test_block_matmul_sums_over_ragged_tiles_and_calls(one_core):
    x = random((300, 9), "int8").astype(np.float16)
    wide = x.astype(np.float64)
    assert np.array_equal(kernel("twice_the_gram_matrix")(x), 2 * wide.T @ wide)
