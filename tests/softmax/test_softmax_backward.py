"""The gradient through softmax. Its values are checked with every op's, in tests/checks."""

import pytest

import nki_kernels as nk
from tests.sharding.helpers import normal


def test_unequal_shapes_are_refused():
    with pytest.raises(ValueError, match=r"out has shape \(2, 3\) and d_out \(3,\)"):
        nk.softmax_backward(normal(0, (2, 3)), normal(0, (3,)))
