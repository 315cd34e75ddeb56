"""Decoding against the reference, over shapes, options, plans and chips."""

import numpy as np
import pytest

import nki_kernels as nk
from tests.attention.helpers import BF16, DTYPES, TARGETS
from tests.decode.helpers import assert_matches_reference, step

LAYOUTS = pytest.mark.parametrize("page_size", [None, 16], ids=["contiguous", "paged"])


@LAYOUTS
@pytest.mark.parametrize(("target", "lnc"), TARGETS)
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_option_on_every_chip(page_size, target, lnc, dtype):
    arrays, table = step(
        [700, 2, 333], 704, 3, page_size=page_size, seen=202, heads=4, kv_heads=2, dtype=dtype
    )
    sinks = np.array([0, 1, -2, 5], np.float32)
    with nk.using(target=target, lnc=lnc):
        assert_matches_reference(arrays, **table, window=200, softcap=4, sinks=sinks, splits=2)


@LAYOUTS
@pytest.mark.parametrize("window", [1, 2, 127, 128, 129])
def test_window_starts_at_every_place_in_a_page(page_size, window):
    arrays, table = step([*range(400, 417), 512], 512, page_size=page_size, seen=window, dim=8)
    assert_matches_reference(arrays, **table, window=window)


@LAYOUTS
def test_more_queries_to_a_key_head_than_partitions(page_size):
    arrays, table = step([300, 20], 320, 13, page_size=page_size, heads=46, kv_heads=2)
    assert_matches_reference(arrays, **table, sinks=np.linspace(-3, 3, 46, dtype=np.float32))


@pytest.mark.parametrize("target", ["trn1", "trn2"])
def test_nan_in_unused_cache(target):
    q, k = np.ones((2, 1, 1, 64), BF16), np.full((2, 1, 128, 64), np.nan, BF16)
    k[0, :, :1] = k[1, :, :3] = 0.5
    with nk.using(target=target, lnc=1):
        assert (nk.decode_attention(q, k, k, [1, 3], scale=1) == 0.5).all()


@pytest.mark.parametrize("lnc", [1, 2])
def test_empty_splits(lnc):
    """The third sequence keeps the bucket whole, so the others' splits do run, on no key."""
    q, k = np.zeros((3, 1, 1, 4), np.float32), np.ones((3, 1, 512, 4), np.float32)
    v = k * np.arange(512, dtype=np.float32)[:, None]
    with nk.using(target="trn2", lnc=lnc):
        short = nk.decode_attention(q[:2], k[:2], v[:2], [3, 0], splits=4)
        out, lse = nk.decode_attention(q, k, v, [3, 0, 512], splits=4, return_lse=True)
    np.testing.assert_allclose(short[:, 0, 0, 0], [1, 0], 1e-6)
    np.testing.assert_allclose(out[:, 0, 0, 0], [1, 0, 255.5], 1e-6)
    np.testing.assert_allclose(lse.ravel(), [np.log(3), -np.inf, np.log(512)], 1e-6)


def test_half_the_head_is_not_dropped():
    q, k = np.zeros((1, 1, 1, 256), np.float32), np.zeros((1, 1, 2, 256), np.float32)
    q[..., 255], k[:, :, 1, 255] = 16, 1
    v = np.ones_like(k) * np.arange(2, dtype=np.float32)[:, None]
    out, lse = nk.decode_attention(q, k, v, [2], return_lse=True)
    np.testing.assert_allclose(out, 0.731059, 1e-5)
    np.testing.assert_allclose(lse, 1.313262, 1e-5)


@pytest.mark.parametrize(
    ("tokens", "length", "options", "want"),
    [
        (2, 5, {}, [1.5, 2]),
        (5, 2, {}, [0, 0, 0, 0, 0.5]),
        (8, 8, {"window": 4}, [0, 0.5, 1, 1.5, 2.5, 3.5, 4.5, 5.5]),
        (2, 2, {"softcap": 1}, [0, 0.5]),
        (1, 197, {}, [98]),
    ],
)
def test_equal_scores_average_the_visible_values(tokens, length, options, want):
    q, k = np.zeros((1, 1, tokens, 1), np.float32), np.ones((1, 1, 300, 1), np.float32)
    v = np.arange(300, dtype=np.float32).reshape(k.shape)
    np.testing.assert_allclose(
        nk.decode_attention(q, k, v, [length], **options).ravel(), want, 1e-6
    )


@pytest.mark.parametrize(("target", "lnc"), TARGETS[:3])
@pytest.mark.parametrize("logit", [-3e38, -1e4, 1e4, 3e38])
def test_any_finite_logit(target, lnc, logit):
    """One key stands out, in the second split, among others that are as far down as they go."""
    q, k = np.ones((1, 1, 1, 1), np.float32), np.full((1, 1, 512, 1), -3.3e38, np.float32)
    k[:, :, 300] = logit
    v = np.arange(512, dtype=np.float32).reshape(k.shape)
    with nk.using(target=target, lnc=lnc):
        out, lse = nk.decode_attention(q, k, v, [400], splits=2, return_lse=True)
    assert (out.item(), lse.item()) == (300, np.float32(logit))


def test_nan_in_a_used_slot_shows_in_its_sequence_alone():
    (q, k, v, lengths), _ = step([100, 100], 128)
    v[0, 0, 50] = np.nan
    out = nk.decode_attention(q, k, v, lengths).astype(np.float32)
    assert np.isnan(out[0]).all()
    assert np.isfinite(out[1]).all()


def test_sequences_may_share_pages():
    (q, k, v, lengths), options = step([64, 64], 64, page_size=16)
    options["block_table"][1, :2] = options["block_table"][0, :2]
    assert_matches_reference((q, k, v, lengths), **options)


@LAYOUTS
def test_repeats_bit_for_bit_and_leaves_its_inputs(page_size):
    arrays, table = step([500, 77], 512, 2, page_size=page_size, heads=4, kv_heads=2)
    for array in (*arrays, *table.values()):
        array.flags.writeable = False
    out, _ = nk.decode_attention(*arrays, **table, splits=3, return_lse=True)
    assert nk.decode_attention(*arrays, **table, splits=3).tobytes() == out.tobytes()


def test_a_cache_that_is_a_view():
    (q, k, v, lengths), _ = step([100, 37], 256, heads=2, kv_heads=2)
    k, v = (x.swapaxes(1, 2).copy().swapaxes(1, 2)[:, :, :130] for x in (k, v))
    assert_matches_reference((q, k, v, lengths.astype(np.uint64)))


@pytest.mark.parametrize("page_size", [None, 4])
def test_a_cache_without_slots(page_size):
    q, k = np.ones((2, 2, 1, 8), BF16), np.zeros((0, 1, 4, 8) if page_size else (2, 1, 0, 8), BF16)
    table = np.full((2, 3), -1) if page_size else None
    out, lse = nk.decode_attention(
        q, k, k, [0, 0], block_table=table, sinks=[1, 2], return_lse=True
    )
    assert not out.any()
    np.testing.assert_allclose(lse[:, :, 0], [[1, 2], [1, 2]], 1e-6)


@pytest.mark.parametrize("shape", [(0, 2, 1, 8), (2, 2, 0, 8), (2, 0, 1, 8)])
def test_no_queries(shape):
    k = np.ones((shape[0], min(shape[1], 1), 16, 8), BF16)
    out, lse = nk.decode_attention(np.ones(shape, BF16), k, k, [4] * shape[0], return_lse=True)
    assert (out.shape, out.dtype, lse.shape, lse.dtype) == (shape, BF16, shape[:3], np.float32)


@pytest.mark.slow
@LAYOUTS
def test_a_llama_layer_at_full_length(page_size):
    arrays, table = step([8192, 5000], 8192, dim=128, page_size=page_size, heads=32, kv_heads=8)
    assert_matches_reference(arrays, **table)
