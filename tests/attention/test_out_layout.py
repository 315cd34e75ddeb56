"""With `out_layout="NHD"`, both passes give the bits that they give with heads first."""

import numpy as np
import pytest

import nki_kernels as nk
from tests.checks.cases import Random


def operands(queries, dtype="bfloat16"):
    shapes = (3, 2, queries, 16), (3, 1, 48, 16), (3, 1, 48, 24), (3, 2, queries, 24)
    return [Random(shape, dtype).make(seed) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize(
    ("queries", "options"),
    [
        (1, {}),
        (32, {"causal": True, "plan": {"exact": True}}),
        (32, {"mesh": nk.Mesh(keys=2, heads=2)}),  # The parts are merged.
        (5, {"causal": True, "query_offset": np.array([0, 7, 30])}),  # on the ragged kernel
    ],
)
def test_the_forward_pass(queries, options):
    q, k, v, _ = operands(queries)
    out, lse = nk.attention(q, k, v, return_lse=True, **options)
    by_token, same = nk.attention(q, k, v, return_lse=True, out_layout="NHD", **options)
    assert np.array_equal(by_token, out.swapaxes(1, 2))
    assert np.array_equal(same, lse)


@pytest.mark.parametrize(("dtype", "stack"), [("bfloat16", 3), ("float32", 1)])
def test_the_backward_pass(dtype, stack):
    """A stack of three heads lies in two sequences."""
    q, k, v, d_out = operands(32, dtype)
    options = {"causal": True, "sinks": np.ones(2, np.float32)}
    out, lse = nk.attention(q, k, v, return_lse=True, **options)
    options["plan"] = {"stack": stack}
    expected = nk.attention_backward(q, k, v, out, lse, d_out, **options)
    out, d_out = out.swapaxes(1, 2), d_out.swapaxes(1, 2)
    found = nk.attention_backward(q, k, v, out, lse, d_out, out_layout="NHD", **options)
    assert all(map(np.array_equal, found, expected))
