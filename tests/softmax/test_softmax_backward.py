"""The gradient through softmax, against its formula."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nki_kernels as nk
from nki_kernels.cli.checking import check
from nki_kernels_reference.softmax import softmax
from tests.checks.helpers import checked
from tests.sharding.helpers import MACHINES, normal


def arguments(shape, dtype="float32"):
    out = softmax(3 * normal(0, shape)) if all(shape) else np.zeros(shape)
    return out.astype(dtype), normal(1, shape, dtype)


@given(
    st.sampled_from([(1,), (4097,), (0, 3), (3, 0), (300, 7), (2, 3, 65, 130), (5, 9000)]),
    st.sampled_from(["float32", "bfloat16", "float16"]),
    st.sampled_from([None, 3, nk.Mesh(batch=2, m=2)]),
    st.sampled_from([None, 27]),
    MACHINES,
)
def test_any_rows_match_the_formula(shape, dtype, mesh, limit, machine):
    with nk.using(**machine, max_instructions=limit):
        checked(nk.softmax_backward, *arguments(shape, dtype), mesh=mesh)


def test_a_sum_that_misses_a_block_is_noticed():
    out, d_out = arguments((2, 5000), "bfloat16")
    p, d_p = out.astype(np.float64), d_out.astype(np.float64)
    wrong = p * (d_p - (p * d_p)[:, :4096].sum(axis=1, keepdims=True))
    (found,) = check("softmax_backward", {"out": out, "d_out": d_out}, [wrong.astype(out.dtype)])
    assert found.wrong


def test_unequal_shapes_are_refused():
    with pytest.raises(ValueError, match=r"out has shape \(2, 3\) and d_out \(3,\)"):
        nk.softmax_backward(normal(0, (2, 3)), normal(0, (3,)))
