"""nk.attention against the float64 reference, over shapes, options, plans and chips."""

import numpy as np
import pytest

import nki_kernels as nk
from nki_kernels.ops.attention.problem import Band
from nki_kernels_reference import attention as reference
from tests.attention.helpers import (
    BF16,
    DTYPES,
    TARGETS,
    assert_matches_reference,
    operands,
)


@pytest.fixture(params=TARGETS, ids=lambda target: f"{target[0]}-lnc{target[1]}")
def target(request):
    with nk.using(target=request.param[0], lnc=request.param[1]):
        yield


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_option_at_once(target, dtype):
    q, k, v = operands(200, 330, 72, heads=4, kv_heads=2, v_dim=40, dtype=dtype)
    rng = np.random.default_rng(1)
    assert_matches_reference(
        q,
        k,
        v.swapaxes(2, 3),
        plan=nk.AttentionPlan(key_block=128),
        scale=0.2,
        causal=True,
        window=150,
        softcap=4.0,
        bias=rng.standard_normal((4, 200, 330), np.float32),
        mask=rng.random((200, 330)) < 0.8,
        segment_ids=(np.arange(130, 330) // 90, np.arange(330) // 90),
        sinks=np.array([0, 1, -2, 5], np.float32),
        transpose_v=True,
    )


@pytest.mark.parametrize("window", [None, 700, (300, 1100)])
def test_rows_wider_than_psum(target, window):
    assert_matches_reference(*operands(130, 4700), causal=window is None, window=window)


@pytest.mark.parametrize("softcap", [None, 2.0])
def test_the_widest_steps(softcap):
    plan = nk.AttentionPlan(key_block=8192)
    assert_matches_reference(*operands(520, 8000, 8), plan=plan, causal=True, softcap=softcap)


@pytest.mark.parametrize("window", [1, 2, 127, 128, 129, (0, 0), (0, None), (129, 127), (3, 300)])
@pytest.mark.parametrize("lengths", [(300, 300), (140, 397), (397, 140)])
def test_band_edges_anywhere_in_a_tile(window, lengths):
    assert_matches_reference(*operands(*lengths, 8, dtype=np.float32), window=window)


@pytest.mark.parametrize(("low", "high"), [(None, 0), (None, -130), (170, None), (-9, -3), (5, 4)])
def test_a_band_is_the_mask_of_its_diagonals(low, high):
    q, k, v = operands(260, 200, 8, dtype=np.float32)
    ahead = np.arange(200) - np.arange(260)[:, None]
    mask = (ahead >= (-999 if low is None else low)) & (ahead <= (999 if high is None else high))
    out, lse = nk.attention(q, k, v, window=Band(low, high), return_lse=True)
    want_out, want_lse = reference.attention(q, k, v, mask=mask, return_lse=True)
    np.testing.assert_allclose(out, want_out, atol=2e-6)
    np.testing.assert_allclose(lse, want_lse, atol=2e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("causal", [False, True])
def test_the_error_is_at_most_twice_plain_attentions(dtype, causal):
    q, k, v = operands(384, 640, 64, heads=2, dtype=dtype)
    exact = reference.attention(q, k, v, causal=causal)
    plain = reference.attention(q, k, v, causal=causal, precision=dtype)
    ours = nk.attention(q, k, v, causal=causal, plan=nk.AttentionPlan(key_block=256))
    assert np.abs(ours.astype(np.float64) - exact).max() <= 2 * np.abs(plain - exact).max()


@pytest.mark.parametrize("queries", [1, 5])
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("shape", [(9,), (2, 1, 1, 9), (4, 1, 9)])
def test_few_queries_of_a_group_and_a_batch(queries, causal, shape):
    q, k, v = operands(queries, 9, batch=2, heads=4, kv_heads=2)
    bias = np.random.default_rng(0).standard_normal(shape, np.float32)
    assert_matches_reference(q, k, v, causal=causal, bias=bias)


def test_lse_of_more_jobs_than_wait_for_one_log():
    plan = nk.AttentionPlan(head_block=1)
    assert_matches_reference(*operands(3, 5, heads=43, kv_heads=43), plan=plan)


@pytest.mark.parametrize(("heads", "kv_heads"), [(1, 1), (3, 1), (3, 3), (6, 3), (20, 1), (70, 1)])
def test_two_cores_cover_any_heads(heads, kv_heads):
    with nk.using(target="trn2", lnc=2):
        q, k, v = operands(140, 140, 8, heads=heads, kv_heads=kv_heads)
        assert_matches_reference(q, k, v, causal=True)


@pytest.mark.parametrize(
    ("batch", "heads", "queries", "keys"), [(0, 2, 3, 4), (1, 0, 3, 4), (1, 2, 0, 4), (1, 2, 3, 0)]
)
def test_empty_axes(batch, heads, queries, keys):
    q, k, v = operands(queries, keys, batch=batch, heads=heads, kv_heads=heads, v_dim=5)
    out, lse = nk.attention(q, k, v, causal=True, mask=np.ones(keys, bool), return_lse=True)
    assert (out.shape, out.dtype) == ((batch, heads, queries, 5), BF16)
    assert not out.any()
    np.testing.assert_array_equal(lse, np.full((batch, heads, queries), -np.inf, np.float32))


def test_float32_output_rounds_to_the_usual_one():
    q, k, v = operands(70, 200)
    wide = nk.attention(q, k, v, out_dtype="float32")
    assert wide.dtype == np.float32
    assert (wide != wide.astype(BF16)).any()
    np.testing.assert_array_equal(wide.astype(BF16), nk.attention(q, k, v))


@pytest.mark.needs_cores(2)
def test_a_mesh_keeps_the_output_dtype():
    q, k, v = operands(70, 300, dtype=np.float16)
    out = nk.attention(q, k, v, out_dtype="float32", mesh=nk.Mesh(keys=2))
    assert out.dtype == np.float32
    np.testing.assert_allclose(out, reference.attention(q, k, v), atol=3e-4)


@pytest.mark.parametrize("exact", [False, True])
def test_read_only_views_give_what_copies_give(exact):
    q, k, v = (x.transpose(0, 2, 1, 3) for x in operands(2, 2, heads=150, kv_heads=150))
    mask = np.broadcast_to(np.arange(150)[::-1] % 3 > 0, (1, 2, 150, 150))
    for array in (q, k, v):
        array.flags.writeable = False
    want = nk.attention(q.copy(), k.copy(), v.copy(), mask=mask.copy(), plan={"exact": exact})
    np.testing.assert_array_equal(nk.attention(q, k, v, mask=mask, plan={"exact": exact}), want)


@pytest.mark.parametrize(
    "ids", [(-1, 0), (2**24, 2**24 + 1), (2**40, 2**41), (-(2**63), 2**63 - 1)]
)
def test_any_two_ids_are_told_apart(ids):
    q, k, v = operands(6, 6)
    assert_matches_reference(q, k, v, segment_ids=np.array([ids * 3]))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("heads", "kv_heads", "length", "dim", "options"),
    [
        (1, 1, 8192, 128, {}),
        (4, 1, 4096, 128, {"causal": True}),
        (12, 12, 1024, 64, {"causal": True}),
        (1, 1, 16384, 128, {"window": 1024}),
    ],
)
def test_full_size(heads, kv_heads, length, dim, options):
    q, k, v = operands(length, length, dim, heads=heads, kv_heads=kv_heads)
    assert_matches_reference(q, k, v, **options)
