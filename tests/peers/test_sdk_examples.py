"""The kernels under `nki/examples/` in the Neuron SDK, against numpy."""

import os
from unittest import mock

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.sim.check import check

pytestmark = pytest.mark.simulator_only


@pytest.fixture
def load(examples, lnc):
    """The examples don't divide their work, so at LNC 2 both cores write the same results."""

    def load(reference):
        # One example sets the target in the environment when it is imported.
        with mock.patch.dict(os.environ):
            kernel = nk.load(f"{examples}/{reference}")
        if lnc == 1:
            return kernel

        def warning_of_the_race(*args):
            with pytest.warns(nk.KernelWarning, match="both write the same values"):
                return kernel(*args)

        return warning_of_the_race

    return load


def normal(*shape, seed=0):
    return np.random.default_rng((seed, *shape)).standard_normal(shape, np.float32)


@pytest.mark.parametrize(
    ("reference", "shape"),
    [
        ("getting_started_baremetal.py:nki_tensor_add_kernel", (4, 3)),
        ("getting_started_jax.py:nki_tensor_add_kernel", (4, 3)),
        ("getting_started_torch.py:nki_tensor_add_kernel", (4, 3)),
        ("simulate/nki_simulate_example.py:add_kernel", (128, 512)),
        ("tensor_addition/tensor_addition_nki_kernels.py:nki_tensor_add", (256, 1024)),
    ],
)
def test_addition(load, reference, shape):
    a, b = normal(*shape), normal(*shape, seed=1)
    np.testing.assert_array_equal(load(reference)(a, b), a + b)


def test_exponential(load):
    x = normal(128, 512)
    np.testing.assert_allclose(load("layout-pass.py:tensor_exp_kernel_")(x), np.exp(x), rtol=1e-6)


def test_split(load):
    x = normal(4, 5)
    even, odd = load("index-case-1.py:tensor_split_kernel_")(x)
    np.testing.assert_array_equal(even, x[:, ::2])
    np.testing.assert_array_equal(odd, x[:, 1::2])


@pytest.mark.parametrize(
    ("reference", "pool"),
    [
        ("index-case-3.py:tensor_maxpool_kernel_", np.max),
        ("average_pool2d/average_pool2d_nki_kernels.py:tensor_avgpool_kernel", np.mean),
    ],
)
def test_pooling(load, reference, pool):
    x = normal(2, 6, 8)
    expected = pool(x.reshape(2, 3, 2, 4, 2), axis=(2, 4))
    np.testing.assert_allclose(load(reference)(x, 2), expected, atol=1e-6)


def test_transpose(load):
    x = np.arange(60, dtype=np.int8).reshape(5, 12)
    actual = load("transpose2d/transpose2d_nki_kernels.py:tensor_transpose2D_kernel_")(x, (3, 4))
    np.testing.assert_array_equal(actual, x.reshape(5, 3, 4).transpose(0, 2, 1).reshape(5, 12))


@pytest.mark.parametrize(
    ("version", "m", "k", "n"),
    [
        ("basic", 64, 128, 512),
        ("tiled", 256, 256, 1024),
        ("hoist_load", 256, 256, 1024),
        ("block_free_dimension", 256, 256, 1024),
        ("fully_optimized", 2048, 2048, 1024),
    ],
)
def test_matmul(load, version, m, k, n):
    a, b = normal(k, m), normal(k, n, seed=1)
    file = "matrix_multiplication/matrix_multiplication_nki_kernels.py"
    np.testing.assert_allclose(load(f"{file}:nki_matmul_{version}_")(a, b), a.T @ b, atol=1e-3)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_mamba(load, version):
    channels, length, states = 128, 1024, 3
    delta, u = np.abs(normal(1, channels, length)), normal(1, channels, length, seed=1)
    a = -np.abs(normal(channels, states))
    b, c = normal(1, states, length), normal(1, states, length, seed=1)
    state, expected = np.zeros((channels, states)), np.zeros((channels, length))
    for t in range(length):
        step = delta[0, :, t, None]
        state = np.exp(step * a) * state + step * u[0, :, t, None] * b[0, :, t]
        expected[:, t] = state @ c[0, :, t]
    actual = load(f"fused_mamba/mamba_nki_kernels.py:mamba_v{version}")(delta, u, a, b, c)
    np.testing.assert_allclose(actual[0], expected, atol=1e-4)


def test_the_layout_violation_is_refused(examples, lnc):
    kernel = nk.load(f"{examples}/layout-violation.py:tensor_exp_kernel_")
    with pytest.raises(nk.KernelError, match=r"layout-violation.py:\d+: load: .*256"):
        kernel(normal(256, 512))


def test_the_checker_finds_only_the_two_broken_examples(examples):
    found = {os.path.basename(finding.path) for finding in check(examples).findings}
    assert found == {"layout-loop.py", "layout-dynamic-loop.py"}
