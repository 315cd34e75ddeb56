"""`nk.varlen_attention`: its results, with the table of work built on either side."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, reject, settings
from hypothesis import strategies as st

import nki_kernels as nk
from bench.traces import observing
from nki_kernels.core.split import estimate
from nki_kernels.ops.attention import cache, varlen_checks, varlen_launch, varlen_plan
from nki_kernels.runtime.launches import intercepting
from nki_kernels.runtime.profiling import launches_of
from nki_kernels.runtime.settings import current
from nki_kernels.sharding.run import call_of
from tests.attention.helpers import BF16
from tests.checks.cases import RefusedError
from tests.checks.helpers import checked
from tests.checks.strategies.varlen import ragged_batches
from tests.varlen.helpers import bounds, packed, paged


def attend(*arrays, **options):
    return checked(nk.varlen_attention, *arrays, return_lse=True, **options)


def test_each_sequence_averages_its_own_keys():
    zeros, counts = np.zeros((7, 1, 1), np.float32), np.arange(7, dtype="f4").reshape(7, 1, 1)
    out = nk.varlen_attention(zeros[:5], zeros, counts, [0, 2, 2, 4], [0, 4, 5, 7], causal=True)
    assert out.ravel().tolist() == [1, 1.5, 5, 5.5, 0]


@pytest.mark.usefixtures("table")
@pytest.mark.parametrize("options", [{"causal": True}, {}, {"window": (70, 5)}])
def test_any_lengths_and_spare_rows_of_nan(options):
    out, lse = attend(*packed([0, 1, 530, 9, 3], [4, 1, 600, 4, 0], spare=5), **options)
    assert not out[-8:].any()
    assert np.isneginf(lse[:, -8:]).all()


@pytest.mark.usefixtures("table")
@pytest.mark.parametrize(("layout", "page_size"), [("HND", 16), ("NHD", 7)])
def test_prefill_and_decode_in_one_paged_batch(layout, page_size):
    arrays, pages = paged([1, 140, 0], [300, 150, 9], page_size, layout, heads=4, kv_heads=2)
    attend(*arrays, **pages, causal=True, plan={"buckets": 1})


@pytest.mark.parametrize("options", [{}, {"softcap": 2.0}, {"plan": {"exact": True}}])
def test_the_scales_of_an_fp8_cache(options):
    arrays, pages = paged([3], [40], stored=ml_dtypes.float8_e4m3, heads=4, kv_heads=2)
    attend(*arrays, **pages, k_scale=[0.25, 0.7], v_scale=0.5, **options)


def test_pages_before_the_window_may_be_gone():
    arrays, pages = paged([4], [100])
    pages["block_table"][0, :5] = -1
    attend(*arrays, **pages, window=17)


def test_a_pool_that_takes_several_gathers(monkeypatch):
    monkeypatch.setattr(cache, "MAX_INDEX", 384)
    arrays, pages = paged([5, 130], [100, 150], page_size=64)
    attend(*arrays, **pages, causal=True)


def test_turns_that_take_some_of_the_heads(monkeypatch):
    monkeypatch.setattr(varlen_plan, "TURN_TILES", 8)
    arrays, pages = paged([9], [20], stored=ml_dtypes.float8_e5m2, heads=12, kv_heads=3, dim=5)
    sinks = np.arange(12, dtype="f4")
    attend(*arrays, **pages, sinks=sinks, k_scale=[1, 2, 3], v_scale=[3, 2, 1])
    attend(*packed([9, 2], heads=8, kv_heads=2, dim=5), dropout=0.5, seed=1)


@pytest.mark.usefixtures("table")
def test_entries_that_do_not_fill_a_turn(monkeypatch):
    monkeypatch.setattr(varlen_plan, "TURN_TILES", 16)
    attend(*packed([200, 256, 130], dim=4), causal=True, plan={"query_block": 256, "buckets": 1})


def test_which_entries_a_long_sequence_makes():
    """The second has a prefix, so no triangle, and its last three tiles make a block."""
    queries, keys = [2200, 2348, 3000], [2200, 2400, 3000]
    q, k = (nk.Spec((sum(lengths), 1, 8), BF16) for lengths in (queries, keys))
    found = []
    with intercepting(lambda call: found.append(call.arguments) or call.arguments["q"]):
        nk.varlen_attention(q, k, k, bounds(queries), bounds(keys), causal=True)
    counts = zip(found[0]["launch"].buckets, found[0]["counts"][0], strict=True)
    heights = [bucket.queries for bucket, count in counts for _ in range(count)]
    assert heights == [128] * 2 + [512] * 5 + [2048, 3072]


@pytest.mark.slow
@pytest.mark.usefixtures("table")
@pytest.mark.parametrize("factor", [1, 100], ids=["guarded", "computed again"])
def test_sequences_that_start_with_a_triangle(factor):
    q, *others = packed([2200, 3, 2348, 3000], [2200, 3, 2400, 3000], dim=4, spare=2)
    attend(q * BF16(factor), *others, causal=True)


def test_large_scores_are_computed_again():
    q, *others = packed([130, 20])
    attend(q * BF16(100), *others, causal=True, plan={"exact": False})


def test_a_core_computes_again_what_the_other_stored(monkeypatch):
    """The exact path's turns are shorter, so it shares the rows out otherwise."""
    monkeypatch.setattr(varlen_plan, "TURN_TILES", 48)
    q, *others = packed([128] * 4, heads=1, dim=4)
    with nk.using(lnc=2):
        attend(q * BF16(100), *others, plan={"exact": False})


def test_dropout_has_the_mask_of_attention_on_the_packed_tokens():
    q, k, v, cu, _ = packed([20, 30], dtype=np.float32)
    dense = (x.swapaxes(0, 1)[None] for x in (q, k, v))
    same = nk.attention(*dense, segment_ids=np.repeat([0, 1], [20, 30]), dropout=0.5, seed=3)
    out = nk.varlen_attention(q, k, v, cu, cu, dropout=0.5, seed=3)
    np.testing.assert_allclose(out, same[0].swapaxes(0, 1), atol=1e-5)


def test_parts_of_one_projection_are_read_in_place():
    qkv = np.random.default_rng(0).standard_normal((30, 4, 16)).astype(BF16)
    arrays = qkv[:, :2], qkv[:, 2:3], qkv[:, 3:], [0, 10, 30], [0, 10, 30]
    attend(*arrays)
    assert np.shares_memory(varlen_launch.Rows(arrays[1][None], "NHD").stored()[0], qkv)


@pytest.mark.parametrize(("queries", "keys"), [([], []), ([0], [3]), ([3], [0])])
def test_empty_batches(queries, keys):
    attend(*packed(queries, keys), sinks=np.float32([1, 2]))


@pytest.mark.usefixtures("in_kernel")
def test_wrong_lengths_that_nobody_checks_stay_inside_the_tensors(monkeypatch):
    monkeypatch.setattr(varlen_checks, "_check_lengths", lambda *given: None)
    q, k, v, *_ = packed([150])
    out = nk.varlen_attention(q, k, v, [7, 90, 20, 2**30], [-5, 100, 2**31 - 1, 3], causal=True)
    expected = nk.varlen_attention(q, k, v, [0, 90, 90, 150], [0, 100, 150, 150], causal=True)
    np.testing.assert_array_equal(out, expected)
    pool, table = k.reshape(15, 1, 10, 16), np.array([[99, -3, 2]])
    assert np.isfinite(
        nk.varlen_attention(q, pool, pool, [0, 150], [0, 999], block_table=table)
    ).all()


def test_batches_share_a_kernel():
    q, pool = nk.Spec((256, 2, 16), BF16), nk.Spec((999, 1, 16, 16), BF16)
    keys = set()
    for queries, cached in ([1], [5]), ([200, 1, 1], [200, 1000, 3]), ([1] * 64, [700] * 64):
        table = np.zeros((len(cached), -(-max(cached) // 16)), np.int32)
        arrays = q, pool, pool, bounds(queries), bounds(cached)
        (call,) = launches_of(nk.varlen_attention, *arrays, block_table=table, causal=True).calls
        keys.add(call.key)
    assert len(keys) == 1


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"cu_seqlens_q": [1, 4, 9]}, "cu_seqlens_q starts at 1"),
        ({"cu_seqlens_q": [0, 5, 4]}, "falls from 5 to 4 at index 2"),
        ({"cu_seqlens_q": [0, 4, 10]}, "ends at 10, past the 9 tokens of q"),
        ({"cu_seqlens_k": [0, 20]}, r"pass both as \(sequences \+ 1,\)"),
        ({"cu_seqlens_k": [0, 20, 99]}, "sequence 1 79 keys, and it has room for 48"),
        ({"cu_seqlens_k": [0.0, 1.0, 2.0]}, "cu_seqlens_k has dtype float64"),
        ({"max_seqlen_k": 19}, "max_seqlen_k is 19, but sequence 0 has 20"),
        ({"block_table": [[0, 4], [1, 1]]}, r"block_table\[0, 1\] is 4, outside"),
        ({"cache_layout": "NHD"}, r"\(tokens, heads, dim\).*\(pages, page_size, kv_heads, dim\)"),
        ({"block_table": None}, "or pass a block_table"),
        ({"k_scale": 2.0}, "k_scale is for an fp8 cache"),
        ({"dropout": 0.1}, "dropout is for training"),
        ({"plan": {"buckets": 3}}, "pass 1, 2, 4 or 8"),
    ],
)
def test_errors(change, message):
    arrays, pages = paged([4, 5], [20, 5])
    named = dict(zip(("q", "k", "v", "cu_seqlens_q", "cu_seqlens_k"), arrays, strict=True))
    with pytest.raises((TypeError, ValueError), match=message):
        nk.varlen_attention(**named | pages | change)


def test_a_table_with_more_entries_than_a_kernel_can_number():
    q, pool, cu = nk.Spec((9, 1, 8), BF16), nk.Spec((9, 1, 1, 8), BF16), nk.Spec((1025,), "i4")
    with pytest.raises(ValueError, match="over 16,777,216 entries"):
        nk.profile(
            nk.varlen_attention, q, pool, pool, cu, cu, block_table=nk.Spec((1024, 2**15), "i4")
        )


def test_sequences_too_long_for_a_launch_are_refused():
    x = nk.Spec((2**21, 1, 128), BF16)
    with pytest.raises(ValueError, match=r"give long sequences to nk\.attention"):
        nk.profile(nk.varlen_attention, x, x, x, [0, 2**21], [0, 2**21], causal=True)


@pytest.mark.slow
@settings(max_examples=60)
@given(st.data())
def test_any_batch_with_the_table_built_in_the_kernel(data):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(varlen_launch, "can_read", lambda *arrays: False)
        try:
            data.draw(ragged_batches(effort=8)).run()
        except RefusedError:
            reject()


@pytest.mark.slow
@pytest.mark.simulator_only
@pytest.mark.parametrize(
    ("target", "dtype", "dim", "stored"),
    [("trn2", BF16, 128, None), ("trn2", BF16, 64, "float8_e4m3"), ("trn1", "float32", 576, None)],
)
def test_a_kernel_stays_within_its_plans_instructions_and_sbuf(target, dtype, dim, stored):
    """The compiler unrolls the body of every loop once, whether or not it runs."""
    q, pool = nk.Spec((512, 4, dim), dtype), nk.Spec((999, 2, 16, dim), stored or dtype)
    arguments, issued = (q, pool, pool, [0, 512], [0, 2048]), []
    options = {"block_table": np.arange(128)[None], "causal": True, "return_lse": True}
    options["plan"] = {"buckets": 1}
    with nk.using(target=target, lnc=1), nk.worst_case(), observing(lambda *x: issued.append(x[0])):
        report = nk.profile(nk.varlen_attention, *arguments, **options)
        planned = estimate(call_of(nk.varlen_attention, *arguments, **options))
        assert report.peak_sbuf_bytes <= current().chip.sbuf_bytes
    assert len(issued) <= planned.instructions
