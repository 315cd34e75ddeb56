"""Quantized experts, in each of the ways that models lay out the gate and the other factor."""

import numpy as np
import pytest

import nki_kernels as nk
from tests.checks.cases import RandomQuantized
from tests.checks.helpers import checked
from tests.matmul.helpers import random


@pytest.mark.parametrize("block", [None, 128])
@pytest.mark.parametrize(
    ("hidden", "options"),
    [
        (1100, {}),
        (1100, {"interleaved": True}),
        (140, {"interleaved": True, "transposed": True}),
        (140, {"mesh": nk.Mesh(inner=2)}),
    ],
)
def test_every_layout(block, hidden, options):
    way = -1 if options.get("transposed") else 1
    shapes = (2, *(2 * 200, hidden)[::way]), (2, *(hidden, 200)[::way])
    weights = [
        RandomQuantized(shape, "bfloat16", size=0.05, block=block).make(0) for shape in shapes
    ]
    ids = np.array([[1, 0]], np.int32)
    checked(nk.moe, random((1, hidden)), *weights, ids, random((1, 2)), **options)
