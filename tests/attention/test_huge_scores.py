"""Scores so large that float32 keeps nothing of log(count) in their lse, and factors as small."""

import itertools

import numpy as np
import pytest

import nki_kernels as nk
from tests.attention.helpers import BF16, DTYPES, operands
from tests.core.helpers import launches

HUGE = (-1e9, 1e9, -3e7, float(np.finfo(np.float32).min))


def tied(keys, score, queries=1):
    """Every score is `score`, and value j is j."""
    q, k = np.ones((1, 1, queries, 1), np.float32), np.full((1, 1, keys, 1), score, np.float32)
    return q, k, np.arange(keys, dtype=np.float32).reshape(k.shape)


def test_a_mesh_counts_the_keys_under_a_huge_bias():
    q, k, v = tied(3, 0)
    assert nk.attention(q, k, v, bias=np.float32([-1e9]), mesh=nk.Mesh(keys=2)) == 1


@pytest.mark.parametrize("score", HUGE)
def test_a_mesh_counts_tied_keys_and_the_sink(score):
    out, lse = nk.attention(*tied(5, score), sinks=[score], return_lse=True, mesh=nk.Mesh(keys=3))
    np.testing.assert_allclose([out.item(), lse.item()], [10 / 6, score + np.log(6)], rtol=1e-6)


@pytest.mark.parametrize("score", HUGE)
def test_launches_cut_along_the_keys_count_them_inside_a_mesh(score):
    q, k, v = tied(10_000, score)
    with nk.using(lnc=1, max_instructions=120):
        assert len(launches(nk.attention, q, k, v)) > 2
        out = nk.attention(q, k, v, mesh=nk.Mesh(keys=2))
    np.testing.assert_allclose(out, 4999.5, rtol=1e-5)


@pytest.mark.parametrize("score", HUGE)
def test_decode_counts_tied_keys_across_launches(score):
    arrays = (*tied(12_288, score), [9_000])
    with nk.using(lnc=1, max_instructions=300):
        assert len(launches(nk.decode_attention, *arrays)) > 1
        np.testing.assert_allclose(nk.decode_attention(*arrays), 4499.5, rtol=1e-5)


@pytest.mark.parametrize("score", HUGE)
@pytest.mark.parametrize("cut", [{"splits": 2}, {"mesh": nk.Mesh(keys=2)}], ids=["splits", "mesh"])
def test_decode_counts_tied_keys(score, cut):
    with nk.using(target="trn2", lnc=2):
        out = nk.decode_attention(*tied(256, score), [150], **cut)
    np.testing.assert_allclose(out, 74.5, rtol=1e-6)


@pytest.mark.parametrize("score", HUGE)
@pytest.mark.parametrize(
    "cut",
    [{}, {"mesh": nk.Mesh(keys=3)}, {"plan": {"block": 128, "max_instructions": 200}}],
    ids=["whole", "mesh", "launches"],
)
def test_backward_counts_tied_keys_and_the_sink(score, cut):
    """Far along the window, a row's keys and its sink are in different parts."""
    q, k, v = tied(270, score, queries=270)
    options = {"window": 3, "sinks": np.float32([score])}
    out, lse = nk.attention(q, k, v, return_lse=True, **options)
    grads = nk.attention_backward(q, k, v, out, lse, np.ones_like(out), **options, **cut)
    np.testing.assert_allclose(grads.dv.ravel()[2:-2], 3 / 4, rtol=1e-5)


@pytest.mark.parametrize("score", [-1e9, -1e8, 3e7])
def test_backward_weighs_huge_scores_that_differ_as_the_forward_did(score):
    q, k, v = tied(3, score)
    k[0, 0, 0] = np.nextafter(k[0, 0, 0], -np.inf)
    out, lse = nk.attention(q, k, v, return_lse=True)
    weights = np.exp(k - k.max())
    dv = nk.attention_backward(q, k, v, out, lse, np.ones_like(out)).dv
    np.testing.assert_allclose(dv, weights / weights.sum(), atol=1e-6)


@pytest.mark.parametrize("dtype", [BF16, np.float32])
def test_backward_on_a_slice_of_the_keys_takes_the_maximum_and_the_sum(dtype):
    q, k, v = (x.astype(dtype) for x in tied(4, -(2.0**30)))
    out, row_stats = np.full_like(q, 1.5), np.float32([[[[-(2.0**30), 4]]]])
    grads = nk.attention_backward(q, k[:, :, :3], v[:, :, :3], out, row_stats, np.ones_like(out))
    assert grads.dv.ravel().tolist() == [0.25] * 3
    assert grads.dk.ravel().tolist() == [-0.375, -0.125, 0.125]


@pytest.mark.parametrize(("scale", "softcap"), [(1e-10, 1e37), (-1e-10, 1e33), (1e-30, 1e20)])
def test_a_far_cap_changes_nothing_however_small_the_scale(scale, softcap):
    q, k, v = operands(3, 40, dim=4, dtype=np.float32)
    q /= np.float32(scale)

    def results(**options):
        out, lse = nk.attention(q, k, v, scale=scale, return_lse=True, **options)
        dq, dk, dv, *_ = nk.attention_backward(q, k, v, out, lse, out, scale=scale, **options)
        step = nk.decode_attention(q, k, v, [40], scale=scale, **options)
        return out, lse, dq / scale, dk, dv, step

    for capped, plain in zip(results(softcap=softcap), results(), strict=True):
        np.testing.assert_allclose(capped, plain, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("dtype", "bias_dtype"), list(itertools.product(DTYPES, DTYPES)))
@pytest.mark.parametrize("grad_dtype", [None, "float16"])
def test_the_dtype_of_the_bias_changes_no_other_gradient(dtype, bias_dtype, grad_dtype):
    q, k, v = operands(20, 30, dim=8, dtype=dtype)
    bias = np.random.default_rng(0).integers(-8, 8, (1, 1, 20, 30)).astype(np.float32) / 4
    out, lse = nk.attention(q, k, v, bias=bias, return_lse=True)
    saved = (q, k, v, out, lse, out)
    got = nk.attention_backward(*saved, bias=bias.astype(bias_dtype), grad_dtype=grad_dtype)
    want = nk.attention_backward(*saved, bias=bias, grad_dtype=grad_dtype)
    np.testing.assert_array_equal(np.concatenate(got[:3], 2), np.concatenate(want[:3], 2))
    np.testing.assert_allclose(got.dbias.astype(float), want.dbias, rtol=2**-7, atol=1e-6)
