"""Writing a cache in place: every layout and view, on meshes, and what is refused."""

import numpy as np
import pytest
from numpy.lib.stride_tricks import as_strided

import nki_kernels as nk
from nki_kernels.arrays import as_dtype
from nki_kernels.core.run import run
from nki_kernels.ops.attention import cache
from nki_kernels.runtime.launches import recording
from nki_kernels.sharding.run import call_of
from tests.checks.helpers import assert_agrees

TABLE = np.array([[5, 0, -1], [1, 4, 2]])


def normal(*shape, dtype="bfloat16"):
    return np.random.default_rng(shape).standard_normal(shape).astype(as_dtype(dtype))


def append(k_cache, v_cache, k, v, positions, **options):
    before = {"k_cache": k_cache.copy(), "v_cache": v_cache.copy()}
    nk.append_kv(k_cache, v_cache, k, v, positions, **options)
    arguments = before | {"k": k, "v": v, "positions": positions} | options
    assert_agrees("append_kv", arguments, (k_cache, v_cache))


@pytest.mark.parametrize("layout", ["HND", "NHD"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3"])
@pytest.mark.parametrize("mesh", [None, nk.Mesh(batch=2, heads=2)])
def test_pages(layout, dtype, mesh):
    k_pool, v_pool = (normal(*cache.by_head((6, 2, 8, d), layout), dtype=dtype) for d in (16, 6))
    scales = {"k_scale": [0.25, 0.003], "v_scale": 0.5} if dtype != "bfloat16" else {}
    options = {"block_table": TABLE, "cache_layout": layout, "mesh": mesh, **scales}
    append(k_pool, v_pool, normal(2, 2, 9, 16), normal(2, 2, 9, 6), [7, 15], **options)


VIEWS = {
    "first slots": lambda x: x[0, :, :, :20],
    "later slots": lambda x: x[1, :, :, 5:25],
    "some heads": lambda x: x[0, :, 1:],
    "every other slot": lambda x: x[0, :, :, ::2],
    "half the dim": lambda x: x[0, ..., 4:],
    "backward": lambda x: x[0, :, :, ::-1],
    "strided dim": lambda x: x[0, ..., ::2],
}


@pytest.mark.parametrize("view", VIEWS)
def test_a_view_is_written_and_nothing_around_it(view):
    k_all, v_all = normal(2, 2, 3, 40, 8), normal(2, 2, 3, 40, 8)
    k_cache, v_cache, expected = VIEWS[view](k_all), VIEWS[view](v_all), k_all.copy()
    k = normal(2, k_cache.shape[1], 3, k_cache.shape[3])
    append(k_cache, v_cache, k, -k, [0, 17])
    VIEWS[view](expected)[...] = k_cache
    assert np.array_equal(k_all, expected)


def test_keys_and_values_that_share_their_pages():
    pool, k = normal(6, 2, 8, 2, 16), normal(2, 2, 1, 16)
    append(pool[:, 0], pool[:, 1], k, -k, [9, 23], block_table=TABLE, cache_layout="NHD")


def test_slices_share_a_kernel():
    whole, k = normal(1, 1, 64, 8), normal(1, 1, 1, 8)
    with recording() as record:
        for first, stop in ((0, 64), (0, 9), (3, 30)):
            append(whole[:, :, first:stop], whole.copy()[:, :, first:stop], k, k, [8])
    assert len({call.key for call in record.calls}) == 1


def test_a_pool_of_several_slabs(monkeypatch):
    monkeypatch.setattr(cache, "MAX_BYTES", 2 * 2 * 8 * 16 * 2)
    k = normal(2, 2, 9, 16)
    with recording() as record:
        append(normal(6, 2, 8, 16), normal(6, 2, 8, 16), k, -k, [7, 15], block_table=TABLE)
    assert record.calls[0].arguments["layout"].k.slab == 2


@pytest.mark.parametrize("table", [None, np.array([[0], [99], [-1], [2]], np.int32)])
def test_unchecked_positions_write_only_inside_the_cache(table):
    whole, k = np.zeros((4, 1, 16, 4), np.float32), np.ones((4, 1, 2, 4), np.float32)
    call = call_of(nk.append_kv, whole[:, :, 4:12], whole.copy()[:, :, 4:12], k, k, [0] * 4)
    positions = [7, 2**31 - 1, -1, 8]
    if table is not None:
        call = call.given(k_cache=whole[:, :, 4:12], v_cache=whole.copy()[:, :, 4:12], lead=0)
        positions = [7, 0, 0, 8]
    run(call.given(positions=np.array(positions, np.int32), block_table=table))
    assert np.argwhere(whole[..., 0]).tolist() == [[0, 0, 11]]


READ_ONLY = np.broadcast_to(normal(1, 2, 8, 16), (6, 2, 8, 16))


@pytest.mark.parametrize(
    ("changes", "error", "words"),
    [
        ({"positions": [0, 24]}, ValueError, r"positions\[1\] is 24.*full at 24 slots"),
        ({"positions": [-1, 0]}, ValueError, r"positions\[0\] is -1"),
        ({"positions": [16, 0]}, ValueError, r"block_table\[0, 2\] is -1"),
        ({"block_table": [[6], [1]]}, ValueError, r"block_table\[0, 0\] is 6"),
        ({"block_table": [[1], [1]]}, ValueError, "two new tokens go to slot 3 of page 1"),
        ({"block_table": None}, ValueError, "or pass a block_table"),
        ({"cache_layout": "NHD"}, ValueError, "for this NHD cache"),
        ({"cache_layout": "nhd"}, ValueError, "use HND or NHD"),
        ({"k_scale": 0.5}, ValueError, "k_scale is for an fp8 cache"),
        ({"v_cache": READ_ONLY}, ValueError, "v_cache is read-only"),
        ({"v": normal(2, 2, 1, 16, dtype="float32")}, TypeError, "v has dtype float32"),
    ],
)
def test_refused_with_nothing_written(changes, error, words):
    pool, k = np.zeros_like(READ_ONLY), normal(2, 2, 1, 16)
    arguments = {"k_cache": pool, "v_cache": pool.copy(), "k": k, "v": k, "positions": [3, 3]}
    with pytest.raises(error, match=words):
        nk.append_kv(**arguments | {"block_table": TABLE} | changes)
    assert not pool.any()


@pytest.mark.parametrize("steps", [(0, 16, 1), (64, 16, 1), (128, 15, 1), (-64, 16, 1), (1, 2, 15)])
def test_a_cache_that_overlaps_itself_is_refused(steps):
    memory, k = np.zeros(600, np.float32), normal(1, 2, 1, 16, dtype="float32")
    v_cache = as_strided(memory[64:], (1, 2, 8, 16), (0, *(4 * step for step in steps)))
    with pytest.raises(ValueError, match="v_cache is broadcast or its strides overlap"):
        nk.append_kv(np.zeros(v_cache.shape, np.float32), v_cache, k, k, [3])
    assert not memory.any()


def test_caches_overlap_only_if_the_new_tokens_do():
    pool, k = normal(1, 2, 8, 16), normal(1, 2, 1, 16)
    for v_cache in (pool, pool[..., :4]):
        with pytest.raises(ValueError, match="k_cache and v_cache share memory"):
            nk.append_kv(pool, v_cache, k, -k[..., : v_cache.shape[3]], [3])
    with pytest.raises(ValueError, match="k_cache and v_cache share memory"):
        nk.append_kv(pool, pool[..., :4], k, k[..., 4:8], [3])
    append(pool, pool[..., :4], k, k[..., :4], [3])


@pytest.mark.parametrize("shape", [(0, 2, 1, 8), (2, 0, 1, 8), (2, 2, 0, 8)])
def test_no_tokens(shape):
    k_cache = normal(*shape[:2], 4, 8)
    append(k_cache, k_cache.copy(), normal(*shape), normal(*shape), [0] * shape[0])
