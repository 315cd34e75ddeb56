"""Buckets, what a launch reads, and problems that take several launches."""

import itertools
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import nki_kernels as nk
from bench.traces import observing
from nki_kernels.chips import CHIPS, MAX_INSTRUCTIONS
from nki_kernels.core.run import run
from nki_kernels.ops.attention import decode_problem as planner
from nki_kernels.runtime.launches import recording
from nki_kernels.runtime.profiling import launches_of
from nki_kernels.sharding.run import call_of
from nki_kernels.sim.core import running
from nki_kernels.tuning.lookup import choosing
from tests.attention.helpers import DTYPES, TARGETS
from tests.decode.helpers import assert_matches_reference, step

LAYOUTS = pytest.mark.parametrize("page_size", [None, 16], ids=["contiguous", "paged"])


def shapes(batch, heads, kv_heads, capacity, dim=128, tokens=1, page_size=None, dtype="bfloat16"):
    """q, k_cache and v_cache without values, and the options that go with them."""
    slots = page_size or capacity
    cache = nk.Spec((batch * capacity // slots, kv_heads, slots, dim), dtype)
    table = {"block_table": nk.Spec((batch, capacity // slots), "int32")} if page_size else {}
    return (nk.Spec((batch, heads, tokens, dim), dtype), cache, cache), table


@pytest.fixture
def small_launches():
    with nk.using(max_instructions=230):
        yield


def test_buckets_cover_their_lengths_with_little_to_spare():
    lengths = np.arange(1, 70_000)
    buckets = np.array([planner.bucket(length) for length in lengths.tolist()])
    assert sorted(set(buckets))[:7] == [128, 256, 512, 1024, 1536, 2048, 3072]
    assert (lengths <= buckets).all()
    assert (buckets <= np.maximum(1024, 1.5 * lengths)).all()


@LAYOUTS
@pytest.mark.parametrize(
    ("window", "lengths"), [(None, [513, 700, 1024]), (200, [300, 1025, 4000, 4096])]
)
def test_one_compiled_kernel_serves_a_bucket(page_size, window, lengths):
    arrays, table = shapes(2, 2, 1, 4096, page_size=page_size)
    kernels = {
        call.key
        for pair in itertools.product(lengths, [0, 77])
        for call in launches_of(nk.decode_attention, *arrays, pair, window=window, **table).calls
    }
    assert len(kernels) == 1


@pytest.mark.simulator_only
@LAYOUTS
@pytest.mark.parametrize(("lengths", "window"), [([1000, 3], None), ([65536, 900], 1000)])
def test_only_the_bucket_or_the_window_is_read(page_size, lengths, window):
    arrays, table = shapes(2, 4, 1, 65536, page_size=page_size)
    report = nk.profile(nk.decode_attention, *arrays, lengths, window=window, **table)
    assert report.hbm_bytes < 2 * 1100 * 2 * 128 * 2


@LAYOUTS
@pytest.mark.parametrize("window", [None, 100])
def test_lengths_that_the_host_cannot_read(monkeypatch, page_size, window):
    """The launch then covers the whole capacity, which is how this test runs it on values."""
    specs, table = shapes(2, 2, 1, 2048, page_size=page_size)
    unknown, full = (
        launches_of(nk.decode_attention, *specs, lengths, window=window, **table).calls[0].key
        for lengths in (nk.Spec((2,), "int32"), [2048, 2048])
    )
    assert unknown == full
    monkeypatch.setattr(planner, "bucket", lambda length: 2048)
    arrays, table = step([5, 130], 2048, page_size=page_size, seen=window)
    assert_matches_reference(arrays, window=window, **table)


@LAYOUTS
@pytest.mark.parametrize("left", [None, 99])
def test_unchecked_lengths_never_read_outside_the_cache(page_size, left):
    (q, k, v, _), table = step([512] * 3, 512, page_size=page_size)
    lengths = np.array([2**30, -5, 512], np.int32)
    call = call_of(nk.decode_attention, q, k, v, [512] * 3, **table)
    out = run(call.given(lengths=lengths, left=left))["out"]
    assert np.isfinite(out).all()
    assert not out[1].any()


@pytest.mark.usefixtures("small_launches")
@LAYOUTS
def test_a_large_batch_takes_launches_of_one_shape(page_size):
    arrays, table = step([*range(100, 129)], 128, page_size=page_size, heads=4, kv_heads=2)
    with recording() as record:
        assert_matches_reference(arrays, **table, sinks=[1, 2, 3, 4])
    assert len(record.calls) > 1
    assert len({call.key for call in record.calls}) == 1


@pytest.mark.usefixtures("small_launches")
@LAYOUTS
@pytest.mark.parametrize("window", [None, 5000])
def test_a_long_sequence_takes_launches_that_are_merged(page_size, window):
    arrays, table = step([6000, 10], 6400, 2, 8, page_size=page_size, heads=2, kv_heads=2)
    with nk.using(lnc=1), recording() as record:
        assert_matches_reference(arrays, **table, window=window, sinks=[5, 9])
    assert any("merge" in call.source.name for call in record.calls)


@pytest.mark.simulator_only
@given(
    st.tuples(st.integers(1, 9), st.sampled_from((1, 4, 9, 40)), st.sampled_from((1, 2, 8))),
    st.tuples(st.sampled_from((128, 1040, 4096)), st.sampled_from((2, 128, 256))),
    st.tuples(st.sampled_from((1, 16)), st.sampled_from((None, 16)), st.sampled_from(DTYPES)),
    st.sampled_from(TARGETS),
    st.integers(0, 20),
)
def test_the_planners_instruction_count_is_an_upper_bound(heads, sizes, layout, target, pick):
    batch, group, kv_heads = heads if heads[1] < 9 else (1, heads[1], 1)
    arrays, table = shapes(batch, group * kv_heads, kv_heads, *sizes, *layout)
    options = {"window": 1000, "softcap": 3.0, "sinks": np.zeros(group * kv_heads, np.float32)}
    options = options if pick % 2 else {}
    limit = 1500

    def any_plan(choice):
        return choice.legal()[pick % len(choice.legal())]

    with choosing(any_plan), nk.using(target=target[0], lnc=target[1], max_instructions=limit):
        lengths = nk.Spec((batch,), "int32")
        report = nk.profile(
            nk.decode_attention, *arrays, lengths, return_lse=True, **options, **table
        )
    assert report.instructions <= limit


@pytest.mark.simulator_only
def test_on_chip_memory_does_not_grow_with_length():
    def peak(capacity):
        arrays, _ = shapes(1, 4, 1, capacity)
        with nk.using(lnc=1), choosing(lambda c: next(p for p in c.legal() if p.run == 16)):
            return nk.profile(nk.decode_attention, *arrays, [capacity]).peak_sbuf_bytes

    assert peak(32768) == peak(65536)


@pytest.mark.slow
@pytest.mark.simulator_only
@pytest.mark.parametrize(("target", "lnc"), [("trn1", 1), ("trn2", 2)])
@pytest.mark.parametrize(
    "shape",
    [(4, 32, 32, 32768), (1, 8, 8, 2**20), (600, 8, 1, 256), (2, 128, 8, 32768, 256, 16, 16)],
)
def test_large_problems_fit_the_chip(shape, target, lnc):
    """The limit is on what is compiled, and a run-time loop's body is compiled once."""
    (arrays, table), compiled = shapes(*shape), Counter()

    def count(*_):
        core = running()
        compiled[core] += not any(each.loop.count for each in core.loops.running)

    with nk.using(target=target, lnc=lnc), observing(count):
        report = nk.profile(nk.decode_attention, *arrays, nk.Spec(shape[:1], "int32"), **table)
    assert 0 < max(compiled.values()) <= MAX_INSTRUCTIONS
    assert report.peak_sbuf_bytes <= CHIPS[target].sbuf_bytes
