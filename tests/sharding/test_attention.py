"""Attention, its gradients and decoding on a mesh give the plain calls' answers."""

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels_reference.attention import attention
from tests.checks.helpers import checked
from tests.sharding.helpers import normal

pytestmark = pytest.mark.needs_cores(10)


def assert_close(got, expected):
    assert got.shape == expected.shape
    np.testing.assert_allclose(got, expected, atol=5e-5, rtol=5e-5)


def check_forward(q, k, v, options, mesh):
    checked(nk.attention, q, k, v, return_lse=True, mesh=mesh, **options)


def check_backward(q, k, v, options, mesh):
    out, lse = (np.float32(x) for x in attention(q, k, v, return_lse=True, **options))
    checked(nk.attention_backward, q, k, v, out, lse, normal(7, out.shape), mesh=mesh, **options)


@pytest.mark.usefixtures("many_rounds")
@pytest.mark.parametrize("check", [check_forward, check_backward])
@pytest.mark.parametrize(("batch", "heads", "kv_heads"), [(3, 1, 1), (1, 4, 2), (1, 3, 1)])
def test_rounds_change_no_answer(check, batch, heads, kv_heads):
    q, k = normal(0, (batch, heads, 30, 8)), normal(1, (batch, kv_heads, 30, 8))
    options = {"causal": True, "sinks": normal(2, (heads,)), "bias": normal(3, (1, 1, 1, 30))}
    assert nk.layout(nk.attention, q, k, k, mesh=nk.Mesh(keys=3), **options).rounds > 1
    check(q, k, k, options, nk.Mesh(keys=3))


def test_sixteen_bit_results_are_rounded_once():
    """Each half's mean, 128.5 and -127.5, would lose the half in bfloat16."""
    q, k = np.zeros((1, 1, 1, 1), "bfloat16"), np.zeros((1, 1, 4, 1), "bfloat16")
    v = np.array([128, 129, -127, -128], "bfloat16").reshape(k.shape)
    out = nk.attention(q, k, v, mesh=nk.Mesh(keys=2))
    assert (out.dtype, out.item()) == (q.dtype, 0.5)


def test_rows_without_keys_stay_zero():
    q, k = np.zeros((1, 1, 5, 1), np.float32), np.zeros((1, 1, 2, 1), np.float32)
    v = np.float32([1, 2]).reshape(k.shape)
    out, lse = nk.attention(q, k, v, causal=True, return_lse=True, mesh=nk.Mesh(keys=4))
    assert_close(out.ravel(), np.array([0, 0, 0, 1, 1.5]))
    assert_close(lse.ravel(), np.array([-np.inf] * 3 + [0, np.log(2)]))


def test_devices_share_the_filled_part_of_a_cache():
    q, cache = nk.Spec((1, 1, 1, 64), "bfloat16"), nk.Spec((1, 1, 8192, 64), "bfloat16")
    layout = nk.layout(nk.decode_attention, q, cache, cache, np.int32([1000]), mesh=nk.Mesh(keys=4))
    assert [shard.spans["keys"].start for shard in layout.shards] == [0, 256, 512, 768]


def test_a_mesh_of_one_is_the_plain_call():
    q = normal(0, (1, 2, 40, 8))
    np.testing.assert_array_equal(nk.attention(q, q, q, mesh=nk.Mesh()), nk.attention(q, q, q))


def test_a_dimension_that_attention_lacks_is_refused():
    q, mesh = normal(0, (1, 1, 4, 8)), nk.Mesh(m=2)
    for op, args in (
        (nk.attention, ()),
        (nk.attention_backward, (q, q[..., 0], q)),
        (nk.decode_attention, (np.int32([4]),)),
    ):
        with pytest.raises(ValueError, match="lacks: use batch, heads, keys"):
            op(q, q, q, *args, mesh=mesh)
