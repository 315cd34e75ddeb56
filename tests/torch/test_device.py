"""The path for "neuron" tensors, against a double of torch-neuronx."""

import numpy as np
import pytest
import torch

from nki_kernels.torch.tensors import DeviceArray
from tests.torch.helpers import assert_succeeded, python


@pytest.mark.simulator_only
@pytest.mark.parametrize(
    "how", ["eager", *(pytest.param(x, marks=pytest.mark.slow) for x in ("inlined", "layer"))]
)
def test_ops_launch_on_the_double_without_a_copy(how):
    if how == "layer":
        pytest.importorskip("transformers")
    assert_succeeded(python("-m", "tests.torch.device_job", how))


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x[1:, None, ::2],
        lambda x: x.reshape(-1, 4),
        lambda x: x.reshape((6, 4)),
        lambda x: x.transpose(),
        lambda x: x.transpose(0, 2, 1),
        lambda x: x.transpose((1, 0, 2)),
        lambda x: np.concatenate([x, x[:, :1]], axis=1),
        lambda x: np.stack([x, x], -1),
        lambda x: np.broadcast_to(x[:1], (5, 3, 4)),
        lambda x: np.zeros_like(x, dtype=np.int32, shape=(2,)),
        lambda x: np.full_like(x, -np.inf),
    ],
)
def test_the_stand_in_does_what_numpy_does(step):
    tensor = torch.arange(24.0).reshape(2, 3, 4)
    found, expected = step(DeviceArray(tensor)), step(tensor.numpy())
    np.testing.assert_array_equal(found.tensor.numpy(), expected, strict=True)
    for member in ("shape", "dtype", "ndim", "size", "nbytes"):
        assert getattr(found, member) == getattr(expected, member)


@pytest.mark.parametrize("step", [np.asarray, np.sum, np.exp])
def test_the_stand_in_gives_the_host_no_values(step):
    with pytest.raises(TypeError):
        step(DeviceArray(torch.ones(2)))
