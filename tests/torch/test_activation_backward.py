"""The kernel for activations' gradients, against PyTorch's autograd in float64."""

import numpy as np
import pytest
import torch

import nki_kernels as nk
from nki_kernels.ops.rows import activation_backward as op
from nki_kernels.ops.rows.activation_backward import ACTIVATIONS as NAMES
from tests.torch.helpers import ACTIVATIONS


def slope(activation, x):
    leaf = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    return torch.autograd.grad(ACTIVATIONS[activation](leaf).sum(), leaf)[0].numpy()


@pytest.mark.parametrize(("target", "lnc"), [("trn1", 1), ("trn2", 2), ("trn3", 2)])
@pytest.mark.parametrize("activation", NAMES)
def test_slopes_hold_from_zero_to_huge_inputs(activation, target, lnc):
    x = np.append(np.linspace(-20, 20, 400), [0, 1e30, -1e30]).astype(np.float32)
    with nk.using(target=target, lnc=lnc):
        found = op.activation_backward(x, np.full_like(x, 3), activation)
    np.testing.assert_allclose(found, 3 * slope(activation, x), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("shape", [(0, 3), (1,), (128,), (3, 43), (1030, 515)])
def test_every_element_is_covered_also_across_launches(shape):
    x, d_out = np.random.default_rng(0).standard_normal((2, *shape), np.float32)
    with nk.using(max_instructions=40):
        found = op.activation_backward(x, d_out, "relu", out_dtype="float16")
    np.testing.assert_array_equal(found, (d_out * (x > 0)).astype(np.float16), strict=True)


@pytest.mark.slow
def test_the_largest_launch_is_under_the_instruction_cap():
    x = nk.Spec((2**30,), "float32")
    with nk.using(lnc=1):
        assert nk.profile(op.activation_backward, x, x, "gelu_tanh").instructions < 100_000
