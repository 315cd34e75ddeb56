"""`nk.attention` on padded and packed rows, whose hidden blocks it skips."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nki_kernels as nk
from nki_kernels.chips import TRN2
from nki_kernels.core.plans import cheapest
from nki_kernels.ops.attention import forward_plan, skipping, varlen_plan
from nki_kernels.ops.attention.varlen_table import ArrayReader
from nki_kernels.sharding.run import call_of
from tests.attention.helpers import BF16, DTYPES, TARGETS, assert_matches_reference, operands


@pytest.fixture
def always(monkeypatch):
    """Small problems aren't worth the ragged kernel's loops."""
    monkeypatch.setattr(skipping, "_is_worthwhile", lambda ragged, dense: True)


def skips(*arrays, **options):
    return isinstance(call_of(nk.attention, *arrays, **options).pins, nk.VarlenPlan)


@pytest.mark.usefixtures("always", "table")
@pytest.mark.parametrize(
    "options",
    [
        {"key_spans": [[150, 200], [0, 0]], "causal": True},
        {"key_spans": [[0, 30], [9, 190]], "mask": np.arange(200) % 7 > 0},
        {"query_offset": [0, 60], "key_spans": [3, 200], "window": 50},
        {"segment_ids": (np.arange(140) // 30, np.arange(200) // 50), "sorted_segments": True},
    ],
)
def test_what_is_declared(options):
    arrays = operands(140, 200, 16, batch=2)
    assert skips(*arrays, **options)
    assert_matches_reference(*arrays, **options)


LONG = 1100
WHOLE_ROWS = [
    ((LONG, LONG), {"key_spans": [[3, LONG], [400, LONG], [0, LONG - 9]], "causal": True}, 2),
    ((LONG, 1500), {"query_offset": [0, 300, 20], "key_spans": [0, 1490], "causal": True}, 2),
    ((LONG, 700), {"key_spans": [[5, 690], [0, 300], [0, 700]], "mask": np.arange(700) != 50}, 2),
    ((LONG, LONG), {"segment_ids": np.arange(LONG) // [[LONG], [LONG - 1], [600]]}, 1),
]


@pytest.mark.slow
@pytest.mark.usefixtures("always", "table")
@pytest.mark.parametrize(("lengths", "options", "whole"), WHOLE_ROWS)
def test_a_row_that_hides_little_is_one_entry(lengths, options, whole):
    arrays = operands(*lengths, 8, batch=3, heads=1, kv_heads=1)
    call = call_of(nk.attention, *arrays, **options)
    plan, batch = cheapest(call).plan, call.problem.batch
    buckets = varlen_plan.buckets_of(call.problem, TRN2, 2, plan).records("bfloat16", None)
    found, _ = skipping.lengths_of(call).entries(ArrayReader(), np.arange(40), batch, buckets)
    assert (buckets[-1].queries, np.count_nonzero(found == len(buckets) - 1)) == (1152, whole)
    assert_matches_reference(*arrays, **options)


@pytest.mark.slow
@pytest.mark.usefixtures("always", "in_kernel")
def test_padded_rows_that_start_with_a_triangle(monkeypatch):
    monkeypatch.setattr(varlen_plan, "TRIANGLES", (1024,))
    spans = [[200, 1300], [390, 1300], [500, 1300], [0, 1000], [5, 1300]]
    arrays = operands(1300, 1300, 4, batch=5)
    assert_matches_reference(*arrays, key_spans=spans, causal=True)


@pytest.mark.usefixtures("always")
def test_keys_outside_the_spans_are_never_read():
    q, k, v = operands(9, 200, 16)
    out = nk.attention(q, k, v, key_spans=[20, 130])
    for x in (k, v):
        x[:, :, :20] = x[:, :, 130:] = np.nan
    np.testing.assert_array_equal(nk.attention(q, k, v, key_spans=[20, 130]), out)


def test_declarations_become_masks_where_nothing_can_be_skipped():
    options = {"key_spans": [[2, 9], [0, 5]], "query_offset": [1, 4], "causal": True}
    assert_matches_reference(*operands(5, 9, batch=2), bias=np.ones((5, 9), BF16), **options)


def test_the_host_finds_padding_and_runs_of_ids():
    x, tokens, unread = nk.Spec((1, 32, 4096, 64), BF16), np.arange(4096), nk.Spec((4096,), "i4")
    assert skips(x, x, x, mask=tokens < 500)
    assert skips(x, x, x, segment_ids=(tokens // 500 + 1) % 9, causal=True)
    assert not skips(x, x, x, mask=tokens < 4090)
    assert not skips(x, x, x, segment_ids=tokens % 4)
    assert not skips(x, x, x, segment_ids=unread)
    assert skips(x, x, x, segment_ids=unread, sorted_segments=True)


def test_views_of_tokens_before_heads_are_read_in_place():
    qkv = np.random.default_rng(0).standard_normal((2, 130, 4, 16)).astype(BF16)
    views = [qkv[:, :, heads].swapaxes(1, 2) for heads in (np.s_[:2], np.s_[2:3], np.s_[3:])]
    assert_matches_reference(*views, causal=True)
    for view in views:
        stored, heads = forward_plan.by_token(view)
        assert stored.flags.c_contiguous
        assert np.shares_memory(stored[:, :, heads.slice], view)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key_spans": [4, 3]}, r"key_spans\[0\] is \(4, 3\)"),
        ({"key_spans": [0, 10]}, "from 0 to 9"),
        ({"key_spans": [[0, 1]] * 3}, r"key_spans has shape \(3, 2\)"),
        ({"query_offset": [5]}, r"query_offset\[0\] is 5: pass from 0 to 4"),
        ({"segment_ids": (np.arange(5), -np.arange(9)), "sorted_segments": True}, "the ids fall"),
    ],
)
def test_errors(options, message):
    with pytest.raises(ValueError, match=message):
        nk.attention(*operands(5, 9), causal=True, **options)


@st.composite
def padded_calls(draw):
    batch, queries, keys = (draw(st.integers(1, most)) for most in (2, 1100, 1300))
    keys = draw(st.sampled_from((keys, queries)))
    rng, side = np.random.default_rng(draw(st.integers(0, 99))), st.none() | st.integers(0, 700)

    def ids(length):
        return np.sort(rng.integers(-1, draw(st.sampled_from((0, 2, 40))), (batch, length)))

    makers = {
        "causal": lambda: True,
        "window": lambda: draw(st.tuples(side, side)),
        "query_offset": lambda: rng.integers(min(0, keys - queries), keys - queries + 1, batch),
        "mask": lambda: rng.random((batch, 1, 1, keys)) < 0.8,
        "segment_ids": lambda: (ids(queries), ids(keys)),
        "sinks": lambda: np.float32([1, -2]),
        "mesh": lambda: 2,
    }
    options = {name: make() for name, make in makers.items() if draw(st.booleans())}
    spans = np.sort(rng.integers(-keys // 3, keys * 4 // 3 + 1, (batch, 2))).clip(0, keys)
    arrays = operands(
        queries, keys, 8, batch=batch, heads=2, dtype=draw(st.sampled_from(DTYPES[:2]))
    )
    return arrays, options | {"key_spans": spans, "sorted_segments": True}


@pytest.mark.slow
@pytest.mark.usefixtures("always", "table")
@settings(max_examples=15)
@given(padded_calls(), st.sampled_from(TARGETS))
def test_any_padded_call(call, machine):
    with nk.using(target=machine[0], lnc=machine[1]):
        assert_matches_reference(*call[0], **call[1])


def nearly_whole_call(rng):
    """Rows on both sides of the limits within which one is a single entry."""
    queries = int(rng.integers(1025, 1401))
    keys = queries + int(rng.choice([0, 0, rng.integers(-140, 0), rng.integers(1, 300)]))
    margins = rng.choice([0, 0, 1, 5, 60, 130, 170], (2, 2, 2))
    makers = {
        "window": lambda: (None, int(rng.choice([0, 0, 1, 40, 200, 2000]))),
        "query_offset": lambda: rng.integers(min(0, keys - queries), keys - queries + 1, 2),
        "mask": lambda: rng.random((2, 1, 1, keys)) < 0.9,
        "sinks": lambda: np.float32([1]),
        "scale": lambda: 30.0,  # The guard fails.
        "segment_ids": lambda: tuple(
            np.arange(length) // (length - margins[1, :, :1]) for length in (queries, keys)
        ),
    }
    options = {name: make() for name, make in makers.items() if rng.random() < 0.45}
    options |= {"key_spans": [0, keys] + margins[0] * [1, -1], "sorted_segments": True}
    return operands(queries, keys, 8, batch=2, heads=1, kv_heads=1), options


@pytest.mark.slow
@pytest.mark.usefixtures("always", "table")
@pytest.mark.parametrize("seed", range(8))
def test_any_nearly_whole_row(seed):
    arrays, options = nearly_whole_call(np.random.default_rng(seed))
    target, lnc = TARGETS[seed % len(TARGETS)]
    with nk.using(target=target, lnc=lnc):
        assert_matches_reference(*arrays, **options)
