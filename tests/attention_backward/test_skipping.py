"""`nk.attention_backward` on padded and packed rows, whose hidden blocks it skips."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import nki_kernels as nk
from nki_kernels.ops.attention import backward_skipping
from nki_kernels.sharding.run import call_of
from tests.attention_backward.helpers import MACHINES, arguments, check, normal, operands, specs
from tests.varlen.test_skipping import padded_calls


@pytest.fixture
def always(monkeypatch):
    """Small problems aren't worth the ragged kernel's loops."""
    monkeypatch.setattr(backward_skipping, "_is_worthwhile", lambda ragged, dense: True)


def skips(*arrays, **options):
    return call_of(nk.attention_backward, *arrays, **options).op.positions is None


@pytest.mark.usefixtures("always")
@pytest.mark.parametrize(
    ("dtype", "options"),
    [
        ("bfloat16", {"key_spans": [[150, 200], [0, 0]], "causal": True, "sinks": normal(2)}),
        ("bfloat16", {"key_spans": [[0, 30], [9, 190]], "mask": np.arange(200) % 7 > 0}),
        ("float32", {"query_offset": [0, 60], "key_spans": [3, 200], "window": 50}),
        ("bfloat16", {"segment_ids": (np.arange(100) // 30, np.arange(200) // 50)}),
    ],
)
def test_what_is_declared(dtype, options):
    arrays = operands(2, 2, 1, 100, 200, 16, dtype=dtype)
    with nk.using(lnc=1):
        assert skips(*arguments(*arrays, **options), **options)
        check(*arrays, **options)


@pytest.mark.usefixtures("always")
def test_keys_outside_the_spans_are_never_read():
    q, k, v, d_out = operands(2, 2, 2, 9, 100, 16, dtype="bfloat16")
    q, k, v, out, lse, d_out = arguments(q, k, v, d_out, key_spans=[20, 70])
    clean = nk.attention_backward(q, k, v, out, lse, d_out, key_spans=[20, 70])
    for x in (k, v):
        x[:, :, :20] = x[:, :, 70:] = np.nan
    upstream = out.swapaxes(1, 2), lse, d_out.swapaxes(1, 2)
    found = nk.attention_backward(q, k, v, *upstream, key_spans=[20, 70], out_layout="NHD")
    assert all(map(np.array_equal, clean[:3], found[:3]))


def test_the_host_finds_padding_and_runs_of_ids():
    arrays, tokens = specs(1, 16, 4, 4096, 4096, 128), np.arange(4096)
    unread = nk.Spec((4096,), "int32")
    assert skips(*arrays, mask=tokens < 500)
    assert skips(*arrays, segment_ids=(tokens // 512 + 1) % 8, causal=True)
    assert not skips(*arrays, mask=tokens < 4090)
    assert not skips(*arrays, segment_ids=tokens % 4)
    assert not skips(*arrays, segment_ids=unread)
    assert skips(*arrays, segment_ids=unread, sorted_segments=True)


@pytest.mark.slow
@pytest.mark.usefixtures("always")
@settings(max_examples=15)
@given(padded_calls(), st.sampled_from(MACHINES))
def test_any_padded_call(call, machine):
    (q, k, v), options = call
    with nk.using(target=machine[0], lnc=machine[1]):
        check(q, k, v, normal(q.shape, q.dtype), **options)
